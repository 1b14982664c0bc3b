"""Write a shipment as one file that defines a custom operator, and read it back without running it."""

import ast
import json
import re
from pathlib import Path

import device_agents
from archive import queries
from archive.records import BEST
from device_agents import parsing
from device_agents.declarations import assigns
from device_agents.embedding import without_loaders
from device_agents.records import InputError, Task
from evolve import folder
from evolve.arguments import PathLike
from evolve.exporting import matching
from evolve.progress import speedups
from evolve.shipment import FORMAT, Shipment, gather
from evolve.sources import MAX_SOURCE_BYTES, read_source
from evolve.standalone import MARK, is_export

MOST_BYTES = 32 << 20
_TITLE = f"a torch.library operator, {MARK}."
_RUNTIME = ("kernels", "operators", "checks")
_USAGE = """\
ModelNew takes Model's arguments and loads its state_dict. It uses a kernel only on the shapes, dtypes, layouts and
processors above, and is otherwise Model. `op` is the operator itself: it takes the inputs, then the weights.
To test this file, run it with python or pytest. To time it again: kernelfarm verify FILE"""
_ENDING = """\
OPERATORS = operators_from(EVIDENCE, TASKS, KERNELS)
op = OPERATORS[0].op
Model = module_from(TASKS[0]).Model


class ModelNew(Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        settings = settings_of(Model, args, kwargs)
        self._operator_places = [at for at, each in enumerate(OPERATORS) if each.settings == settings]

    def forward(self, *args, **kwargs):
        result = None if kwargs else through(OPERATORS, self._operator_places, self, args)
        return super().forward(*args, **kwargs) if result is None else result


def test_kernels():
    print("\\n".join(check(OPERATORS)) or "There is no kernel to test: nothing beat the baseline.")


if __name__ == "__main__":
    test_kernels()
elif __name__ == "<run_path>" or __name__ not in sys.modules:  # torch.compile imports a function's module by name
    __name__ = ModelNew.__module__ = f"kernelfarm_{EVIDENCE['operator']}"
    vars(sys.modules.setdefault(__name__, types.ModuleType(__name__))).update(globals())
"""


def export(out: Path, target: Path, task: str | None, device: str | None, language: str | None) -> None:
    with queries.reading(out) as db:
        scopes = matching(queries.scopes(db), task, device)[:1]
        harness = queries.subject(scopes[0])[0].harness if scopes else None
        best = queries.holders(db, scopes[0]["task"], scopes[0]["device"]).get(BEST) if harness else None
        sql = "SELECT 1 FROM proposals WHERE source = ? AND mutator != 'baseline'"  # a version of one's own has no mark
        small = harness and target.is_file() and target.stat().st_size <= MAX_SOURCE_BYTES
        is_ours = small and db.execute(sql, [target.read_text(errors="replace")]).fetchone()
    if not harness and target.suffix != ".py":
        raise InputError(f"the exported kernel is a Python file, so its name must end in .py: {target}")
    if target.is_file() and target.stat().st_size and not (is_ours or is_export(target)):
        raise InputError(f"{target} exists and is not an earlier export; remove it, or choose another name")
    if harness and not best:
        raise InputError(f"the campaign in {out} has no result yet")
    try:
        folder.write_whole(target, best.source if best else written(gather(out, task, device, language)))
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None


def written(shipment: Shipment) -> str:
    imports, code = ["import json"], []
    for name in _RUNTIME:
        source = (Path(device_agents.__file__).with_name("exported") / f"{name}.py").read_text(encoding="utf-8")
        found = [node for node in parsing.module(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
        imports += [line for line in map(ast.unparse, found) if "device_agents" not in line]
        code.append("\n".join(source.split("\n")[found[-1].end_lineno :]).strip())
    evidence = re.sub(
        r"\[\n[-\d\s.,e+]+\]", lambda found: " ".join(found[0].split()), json.dumps(shipment.evidence, indent=1)
    )
    data = [f"EVIDENCE = json.loads({_quoted(evidence)})"]
    for name, texts in (("TASKS", shipment.tasks), ("KERNELS", shipment.sources)):
        data.append(f"{name} = [\n" + "".join(f"{_quoted(text)},\n" for text in texts) + "]")
    opening = _header(shipment) + "\n" + "\n".join(dict.fromkeys(imports))
    return "\n\n\n".join([opening, *data, *code, _ENDING])


def _quoted(text: str) -> str:
    escaped = re.sub(r'\\|"(?=""|"?\Z)', r"\\\g<0>", text)
    return '"""\\\n' + re.sub(r"[\x00-\x08\x0b-\x1f\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], escaped) + '"""'


def _header(shipment: Shipment) -> str:
    lines = [f"{shipment.evidence['task']}: {_TITLE}", ""]
    for each in shipment.kernels:
        inputs = ", ".join(f"{dtype}{shape}" for dtype, shape, _ in each["call"]["inputs"])
        what = "torch.compile, which nothing beat" if each["is_baseline"] else f"attempt {each['id']}"
        state = "from before an upgrade" if each["outdated"] else "confirmed" if each["confirmed"] else "not confirmed"
        lines.append(f"{'Backward' if each['backward'] else 'Forward'} on {each['device']['kind']}, for {inputs}:")
        lines.append(f"    {what}, {each['latency_ms']:.4g} ms, {speedups(each['speedup'])} ({state})")
    lines += ["Nothing beat the baseline, so this file wraps it."] * (not shipment.kernels)
    return "".join(f"# {re.sub(r'[^ -~]', '?', line)}".rstrip() + "\n" for line in [*lines, "", *_USAGE.split("\n")])


def shipment_in(source: str, name: str) -> Shipment | None:
    """None unless it is an exported operator."""
    if _TITLE not in source.partition("\n")[0]:
        return None
    try:
        body = parsing.module(source).body
        evidence, tasks, sources = (
            next(each for each in body if assigns(each, key)).value  # type: ignore[attr-defined]
            for key in ("EVIDENCE", "TASKS", "KERNELS")
        )
        found = Shipment(
            json.loads(parsing.literal(evidence.args[0])), parsing.literal(tasks), parsing.literal(sources)
        )
        if found.evidence["format"] > FORMAT:
            raise InputError(f"{name} was exported by a newer kernelfarm; upgrade this one")
        _ = [(Task("", found.tasks[each["task"]]).id, found.sources[each["source"]]) for each in found.kernels]
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError, RuntimeError):
        raise InputError(f"{name} is an export whose EVIDENCE, TASKS or KERNELS are damaged; export it again") from None
    return found


def read_kernel(path: PathLike, what: str, backward: bool = False) -> str:
    """A candidate file, without any copies of the loaders. Of an exported operator, its first kernel."""
    return without_loaders(kernel_in(read_source(path, what), str(path), backward))


def kernel_in(source: str, name: str, backward: bool) -> str:
    if (shipment := shipment_in(source, name)) is None:
        return source
    if (kernel := next((each for each in shipment.kernels if each["backward"] == backward), None)) is None:
        raise InputError(f"{name} is an export with no {'backward' if backward else 'forward'} kernel")
    return shipment.sources[kernel["source"]]
