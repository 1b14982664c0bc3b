"""Put a candidate together: the task's `Model`, Inductor's program, and a `ModelNew` that knows when it applies."""

import ast
import inspect
import keyword
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from device_agents.inductor.capture import NoSeedError, Output, Trace, size_conditions
from device_agents.inductor.wrapper import Program, free_names

_CASE_NAMES = ("SIGNATURE", "PREPARED", "fits", "run_kernels", "prepare", "prepared")
_HELPERS = ("packed_matmul", "pack_panels", "pack_filters", "filters_at_points")
_OWN_NAMES = {"SOURCE", "PARAMS", "CHOICES", "CONSTRAINTS", "lib", *_CASE_NAMES, *_HELPERS}
_RESERVED = re.compile(rf"torch|triton|aten|device|inf|nan|math|float|map|range|(buf|c|s)\d+|{'|'.join(_OWN_NAMES)}")
_PER_CASE = re.compile(rf"(?<![\w.])({'|'.join(_CASE_NAMES)}|ModelNew(?=\())\b|\bas_compiled\b")

Case = tuple[str, torch.nn.Module, Sequence[Any], Trace, Program]  # a task's source, model and inputs come first

_FITS = '''\
def fits(tensors):
    """Whether these are what the kernels were made for, and need no gradient."""
    if [(t.shape, t.dtype, t.device.type) for t in tensors if isinstance(t, torch.Tensor)] != SIGNATURE:
        return False
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))'''


_FITS_ANY_SIZE = '''\
def fits(tensors):
    """Whether these are what the kernels were made for, and need no gradient. None in SIGNATURE is any size."""
    for t, (shape, dtype, device) in zip(tensors, SIGNATURE):
        if not isinstance(t, torch.Tensor) or (t.dim(), t.dtype, t.device.type) != (len(shape), dtype, device):
            return False
        for ours, size in zip(shape, t.shape):
            if ours is not None and ours != size:
                return False
    if not ({conditions}):
        return False
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))'''


def argument_names(model: torch.nn.Module, inputs: Sequence[Any], traced: Trace) -> list[str]:
    """A distinct identifier for each of the graph's arguments."""
    tensors = [path for path, value in _given(model.forward, inputs, True) if isinstance(value, torch.Tensor)]
    names: list[str] = []
    for path in [*tensors, *traced.weights]:
        name = re.sub(r"\W+", "_", path).strip("_")
        while not name or _RESERVED.fullmatch(name) or name[0].isdigit() or keyword.iskeyword(name) or name in names:
            name = f"t_{name}"
        names.append(name)
    return names


def assemble(task: str, model: torch.nn.Module, inputs: Sequence[Any], traced: Trace, program: Program) -> str:
    return assemble_cases([(task, model, inputs, traced, program)], program.imports, [])


def assemble_cases(cases: Sequence[Case], own_imports: Sequence[str], shared: Sequence[str]) -> str:
    """One task at several sizes, after the `shared` code. Each case hands what it does not fit to the one before."""
    imports, parts = _reference(cases[0][0])
    parts, base = [*parts, *shared], "Model"
    for number, case in reversed([*enumerate(cases)]):
        text = "\n\n\n".join(_case(*case)).replace("class ModelNew(Model):", f"class ModelNew({base}):")
        parts.append(_PER_CASE.sub(rf"\g<0>_{number}", text) if number else text)
        base = f"ModelNew_{number}"
    maths = ["import math"] * any(case[3].smallest and "math." in "".join(size_conditions(case[3])) for case in cases)
    return "\n\n\n".join(["\n".join(dict.fromkeys([*imports, *maths, "import torch", *own_imports])), *parts]) + "\n"


def _case(task: str, model: torch.nn.Module, inputs: Sequence[Any], traced: Trace, program: Program) -> list[str]:
    fits = _FITS_ANY_SIZE.format(conditions=" and ".join(size_conditions(traced))) if traced.smallest else _FITS
    signature = ""
    for at, t in ((at, traced.arguments[at]) for at in program.taken):
        shape = tuple(None if (at, dim) in traced.smallest else int(size) for dim, size in enumerate(t.shape))
        signature += f"    ({shape}, {t.dtype}, {t.device.type!r}),\n"
    return [program.code, f"SIGNATURE = [\n{signature}]", fits, _model_new(task, model, inputs, traced, program)]


def _model_new(task: str, model: torch.nn.Module, inputs: Sequence[Any], traced: Trace, program: Program) -> str:
    namespace: dict[str, Any] = {"__name__": "task"}
    with torch.random.fork_rng(devices=[]):
        exec(task, namespace)
        settings = namespace["get_init_inputs"]()
    lines, tests = ["class ModelNew(Model):"], []
    constructor = type(model).__init__.__get__(model)
    if baked := [(path, value) for path, value in _given(constructor, settings, False) if _is_literal(value)]:
        declared, passed = _parameters(constructor)
        lines.append(f"    def __init__({declared}):\n        super().__init__({passed})")
        lines.append(f"        self.as_compiled = {' and '.join(_equals(*pair) for pair in baked)}\n")
        tests.append("self.as_compiled")
    modes = (torch.nn.modules.batchnorm._NormBase, torch.nn.modules.dropout._DropoutNd, torch.nn.RReLU)
    if "training" in task or any(isinstance(part, modes) or hasattr(part, "dropout") for part in model.modules()):
        tests.append("not self.training")

    given = list(_given(model.forward, inputs, True))
    for path, value in given:
        if not isinstance(value, torch.Tensor):
            if not _is_literal(value):
                raise NoSeedError(f"the input {path} is a {type(value).__name__}; expected a tensor or a literal")
            tests.append(_equals(path, value))
    paths = [path for path, value in given if isinstance(value, torch.Tensor)] + [*map(_attribute, traced.weights)]
    declared, passed = _parameters(model.forward)
    lines += [
        f"    def forward({declared}):",
        f"        tensors = [{', '.join(paths[index] for index in program.taken)}]",
        f"        if not ({' and '.join([*tests, 'fits(tensors)'])}):" if tests else "        if not fits(tensors):",
        f"            return super().forward({passed})",
        "        outputs = run_kernels(*[t.contiguous() for t in tensors])",
        f"        return {_result(traced.result)}",
    ]
    return "\n".join(lines)


def _signature(method: Callable[..., Any]) -> inspect.Signature:
    """Without annotations, whose names the candidate may lack."""
    parameters = inspect.signature(method).parameters.values()
    if all(p.default is p.empty or _is_literal(p.default) for p in parameters) and not any(
        p.name in ("tensors", "outputs") for p in parameters
    ):
        return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return inspect.signature(lambda *args, **kwargs: None)


def _parameters(method: Callable[..., Any]) -> tuple[str, str]:
    """How to declare a method like this one, and how to pass its arguments on."""
    signature = _signature(method)
    forms = {"VAR_POSITIONAL": "*{0}", "VAR_KEYWORD": "**{0}", "KEYWORD_ONLY": "{0}={0}"}
    passed = [forms.get(p.kind.name, "{0}").format(p.name) for p in signature.parameters.values()]
    return ", ".join(filter(None, ["self", str(signature)[1:-1]])), ", ".join(passed)


def _given(method: Callable[..., Any], values: Sequence[Any], lengths: bool) -> Iterator[tuple[str, Any]]:
    """An expression for each argument, or for each part of one that holds tensors, with its value."""

    def parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list | tuple | dict) and not _is_literal(value):
            if lengths:
                yield f"len({path})", len(value)
            for key in value if isinstance(value, dict) else range(len(value)):
                yield from parts(f"{path}[{key!r}]", value[key])
        else:
            yield path, value

    bound = _signature(method).bind(*values)
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        yield from parts(name, value)


def _is_literal(value: Any) -> bool:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True


def _equals(path: str, value: Any) -> str:
    return f"{path} is None" if value is None else f"{path} == {value!r}"


def _attribute(dotted: str) -> str:
    path = "self"
    for name in dotted.split("."):
        path = f"{path}.{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"getattr({path}, {name!r})"
    return path


def _result(value: Any) -> str:
    if isinstance(value, Output):
        return f"outputs[{value.index}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_result, value))}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(map(_result, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_result(item)}' for key, item in value.items())}}}"
    if not _is_literal(value):
        raise NoSeedError(f"forward() returns a {type(value).__name__}; expected tensors or literals")
    return repr(value)


def _reference(task: str) -> tuple[list[str], list[str]]:
    """The imports and the other statements that `Model` needs, without docstrings."""
    needed: set[str] = {"Model"}
    statements = [node for node in ast.parse(task).body if not _is_main_or_text(node)]
    kept: list[ast.stmt] = []
    while fresh := [node for node in statements if node not in kept and (not _binds(node) or _binds(node) & needed)]:
        kept += fresh
        needed |= free_names(fresh)
    if clashes := _OWN_NAMES & {name for node in kept for name in _binds(node)}:
        raise NoSeedError(f"the task defines {', '.join(sorted(clashes))}, which the seed needs; rename it")
    imports: list[str] = []
    others: list[str] = []
    for statement in (node for node in statements if node in kept):
        for node in ast.walk(statement):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
        is_import = isinstance(statement, ast.Import | ast.ImportFrom)
        (imports if is_import else others).append(ast.unparse(statement))
    return imports, others


def _is_main_or_text(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return ast.unparse(node.test) == "__name__ == '__main__'"
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _binds(node: ast.stmt) -> set[str]:
    """The names that a definition gives. Anything else gives none, and is kept for its effect."""
    match node:
        case ast.ClassDef(name) | ast.FunctionDef(name):
            return {name}
        case ast.Import(aliases) | ast.ImportFrom(_, aliases) if getattr(node, "module", "") != "__future__":
            return {(alias.asname or alias.name).split(".")[0] for alias in aliases} - {"*"}
        case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
            names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
            return {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return set()
