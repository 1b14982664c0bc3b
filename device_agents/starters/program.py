"""The Python around a starter's kernels: `prepare`, for what depends on weights alone, and `run_kernels`."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Protocol

from device_agents.inductor.wrapper import Program
from device_agents.starters.graph import Argument, Call, Node, Number, View
from device_agents.starters.stages import Stage

_CACHE = '''\
PREPARED = torch.utils.weak.WeakIdKeyDictionary()


def prepared(device, *weights):
    """What `prepare` gives, worked out again only when a weight changes. One made in inference mode has no version."""
    state = [device, *[(w.data_ptr(), object() if w.is_inference() else w._version) for w in weights]]
    owner = weights[0] if weights else prepare
    if (kept := PREPARED.get(owner)) is None or kept[0] != state:
        held = [w.detach() for w in weights]  # so that their addresses are not used again
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            kept = PREPARED[owner] = (state, prepare(device, *held), held)
    return kept[1]'''


class Writer:
    """Gathers the statements of both functions. Constants go to `prepare` when they are first named."""

    def __init__(self) -> None:
        self.body: list[str] = []
        self._prepare: list[str] = []
        self._names: dict[Node, str] = {}
        self._contiguous: set[Node] = set()

    def value(self, node: Node) -> str:
        """An expression with the node's shape."""
        if isinstance(node, Number):
            return f"({node.value!r})" if math.isfinite(node.value) else f"float('{node.value}')"
        if isinstance(node, View):
            return f"{self.value(node.root)}.reshape({node.shape})"
        if isinstance(node, Argument):
            return node.name
        if node not in self._names:
            assert isinstance(node, Call) and node.constant
            text = node.text.format(*map(self.value, node.args))
            self._prepare.append(f"{self._name(node, 'c')} = {text}")
        return self._names[node]

    def pointer(self, node: Node) -> str:
        """A contiguous tensor with the node's elements, in any shape."""
        root = node.root
        name = self.value(root)
        if isinstance(root, Call) and root not in self._contiguous:
            self._contiguous.add(root)
            (self._prepare if root.constant else self.body).append(f"{name} = {name}.contiguous()")
        return name

    def assign(self, node: Node, text: str) -> str:
        """Returns the buffer's name."""
        self.body.append(f"{self._name(node, 'buf')} = {text}")
        return self._names[node]

    def allocate(self, node: Node) -> str:
        return self.assign(node, f"torch.empty({node.shape}, dtype={node.dtype}, device=device)")

    def call(self, node: Call) -> None:
        self.assign(node, node.text.format(*map(self.value, node.args)))

    def _name(self, node: Node, prefix: str) -> str:
        return self._names.setdefault(node, f"{prefix}{len(self._names)}")

    def result(self, outputs: Sequence[Node]) -> str:
        """Each is a new tensor."""
        texts = []
        for at, node in enumerate(outputs):
            root = node.root
            shared = isinstance(root, Argument) or root.constant or (isinstance(root, Call) and root.aliases)
            if shared or any(root is other.root for other in outputs[:at]):
                texts.append(f"{self.value(node)}.clone(memory_format=torch.contiguous_format)")
            else:
                texts.append(self.value(node) + ".contiguous()" * isinstance(root, Call))
        return f"return [{', '.join(texts)}]"

    def functions(self, names: Sequence[str], inputs: int) -> tuple[list[str], list[int]]:
        """The source of both, and the places of the arguments that `run_kernels` takes."""
        before, during = (set(re.findall(r"(?<![\w.])\w+", "\n".join(lines))) for lines in (self._prepare, self.body))
        taken = [at for at, name in enumerate(names) if at < inputs or name in before | during]
        body, parts = _with_deletions(self.body), []
        if constants := "".join(f"{name}, " for node, name in self._names.items() if node.constant and name in during):
            given = ", ".join(["device", *(name for name in names[inputs:] if name in before)])
            parts += [_function(f"prepare({given})", [*self._prepare, f"return {constants.strip()}"]), _CACHE]
            body.insert(0, f"{constants}= prepared({given})")
        parameters = ", ".join([*names[:inputs], "/", *(names[at] for at in taken[inputs:])])
        return [*parts, _function(f"run_kernels({parameters})", [f"device = {names[0]}.device", *body])], taken


class Kernels(Protocol):
    """A language's side of a starter."""

    families: dict[str, None]  # of the templates that it has used

    def launch(self, stages: Sequence[Stage], later: Collection[Node], writer: Writer) -> None:
        """Write kernels for consecutive stages, and the statements that run them. `later` is needed after them."""

    def imports(self) -> list[str]: ...

    def definitions(self) -> list[str]:
        """Module-level source: the parameters, the kernels, and their helpers."""


def write(
    steps: Sequence[Stage | Call], outputs: Sequence[Node], kernels: Kernels, names: Sequence[str], inputs: int
) -> Program:
    writer, run = Writer(), list[Stage]()
    for at, step in enumerate((*steps, None)):
        if isinstance(step, Stage):
            run.append(step)
            continue
        if run:
            read = [node for each in steps[at:] for node in (each.inputs if isinstance(each, Stage) else each.args)]
            kernels.launch(run, {node.root for node in (*read, *outputs)}, writer)
        if step:
            writer.call(step)
        run = []
    writer.body.append(writer.result(outputs))
    functions, taken = writer.functions(names, inputs)
    return Program([], "\n\n\n".join(functions), taken)


def _function(signature: str, lines: Sequence[str]) -> str:
    return "\n    ".join([f"def {signature}:", *lines])


def _with_deletions(body: Sequence[str]) -> list[str]:
    """Each buffer is freed after its last use, so that the next finds its memory in the cache."""
    last = {name: at for at, line in enumerate(body) for name in re.findall(r"\bbuf\d+\b", line)}
    lines = []
    for at, line in enumerate(body):
        done = [name for name, place in last.items() if place == at < len(body) - 2]
        lines += [line, *[f"del {', '.join(done)}"] * bool(done)]
    return lines
