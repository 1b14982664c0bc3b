"""Turn Inductor's wrapper module into kernels and one function, `run_kernels`, that uses torch's public calls."""

import ast
import builtins
import re
import symtable
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from device_agents.inductor import cpp, triton
from device_agents.inductor.capture import NoSeedError

_PUBLIC_KERNELS = {"mm", "bmm", "addmm", "baddbmm", "addmv", "convolution"}
_NOT_NEEDED = re.compile(
    r"assert_(size_stride|alignment)\w*\(|args\.clear\(|torch\.\w+\.set_device\("
    r"|\w+ = (get_raw_stream|copy_\w*misaligned)\("
)
_LARGEST_CONSTANT = 4096


@dataclass(frozen=True)
class Program:
    """`run_kernels` takes the inputs, then after a `/` the weights that it reads. `taken` gives their places."""

    imports: list[str]
    code: str
    taken: list[int]


def convert(code: str, names: Sequence[str], inputs: int, constants: Mapping[str, torch.Tensor]) -> Program:
    """`names` are for the graph's arguments, of which the first `inputs` are not weights. Raises `NoSeedError`."""
    module = ast.parse(code)
    call = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == "call")
    unpacked = [name.id for name in ast.walk(call.body[0]) if isinstance(name, ast.Name) and name.id != "args"]
    if not names or len(unpacked) != len(names):
        raise NoSeedError(f"TorchInductor's code takes {len(unpacked)} tensors, where the model has {len(names)}")
    native, kernels, header = _kernels(module)
    editor = _Editor(dict(zip(unpacked, names, strict=True)), native, kernels, names[0])
    body = editor.visit(ast.Module(call.body[1:], [])).body
    used = {node.id for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name)}
    taken = [index for index, name in enumerate(names) if index < inputs or name in used]
    weights = [names[index] for index in taken[inputs:]]
    parameters = [*names[:inputs], "/", *weights] if inputs else weights
    function = ast.parse(f"def run_kernels({', '.join(parameters)}): pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    function.body = body

    parts = [_constant(name, value) for name, value in constants.items() if name in used]
    if kernels:
        found = kernels.values()
        parts.append(
            f"PARAMS = { {key: value for kernel in found for key, value in kernel.params.items()} }\n"
            f"CHOICES = { {key: value for kernel in found for key, value in kernel.choices.items()} }\n"
            f"CONSTRAINTS = {[rule for kernel in found for rule in kernel.constraints]}"
        )
    own = [*(kernel.function for kernel in kernels.values()), function]
    support = _support(header, own, {"lib", "PARAMS", *constants})
    imports = [ast.unparse(node) for node in support if isinstance(node, ast.Import | ast.ImportFrom)]
    parts += [ast.unparse(node) for node in support if not isinstance(node, ast.Import | ast.ImportFrom)]
    if kernels:
        imports.append("import triton")
    if native:
        imports.append("from device_agents.native import load_cpp")
        source = cpp.unit({name.removeprefix("cpp_"): text for name, text in native.items()}, _lanes())
        parts.append(f"SOURCE = r'''\n{source}'''\nlib = load_cpp(SOURCE, torch_headers=True)")
    parts += [ast.unparse(ast.fix_missing_locations(node)) for node in own]
    return Program(imports, "\n\n\n".join(parts), taken)


def _lanes() -> int | None:
    from torch._inductor import config
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    with config.patch({"cpp.vec_isa_ok": True}):
        return pick_vec_isa().bit_width() // 32 or None


def _kernels(module: ast.Module) -> tuple[dict[str, str], dict[str, triton.Kernel], list[ast.stmt]]:
    native: dict[str, str] = {}
    kernels: dict[str, triton.Kernel] = {}
    header: list[ast.stmt] = []
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), kind), [*_, text])):
                if kind == "cpp_pybinding":
                    native[name] = ast.literal_eval(text)
                elif kind == "triton":
                    kernels[name] = triton.read(name, ast.literal_eval(text), len(kernels))
                    header += kernels[name].header
                else:
                    raise NoSeedError(f"TorchInductor wrote a kind of kernel that is not known here: {kind}")
            case _:
                header.append(statement)
    return native, kernels, header


def _constant(name: str, value: torch.Tensor) -> str:
    return f"{name} = {tensor_literal(value, repr(value.device.type))}"


def tensor_literal(value: torch.Tensor, device: str) -> str:
    """Python that makes it again, on the device that the expression `device` gives. Raises `NoSeedError`."""
    if value.numel() > _LARGEST_CONSTANT or not value.is_contiguous():
        raise NoSeedError(f"forward() uses a constant tensor of shape {tuple(value.shape)}; make it a buffer")
    values = re.sub(r"\b(inf|nan)\b", r"torch.\1", repr(value.tolist()))
    return f"torch.tensor({values}, dtype={value.dtype}, device={device})"


def free_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The module-level names that `nodes` read."""
    scopes = [symtable.symtable(ast.unparse(ast.fix_missing_locations(node)), "<seed>", "exec") for node in nodes]
    names = set()
    while scopes:
        scope = scopes.pop()
        names |= {name.get_name() for name in scope.get_symbols() if name.is_global() and name.is_referenced()}
        scopes += scope.get_children()
    return names


def _support(header: list[ast.stmt], own: list[ast.FunctionDef], given: set[str]) -> list[ast.stmt]:
    """The imports, aliases and helper functions of `header` that `own` needs."""
    given = given | {function.name for function in own} | set(vars(builtins))
    needed = free_names(own) - given
    kept: list[ast.stmt] = []
    for statement in reversed(header):
        match statement:
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                statement.names = [alias for alias in aliases if (alias.asname or alias.name) in needed]
                bound = {alias.asname or alias.name for alias in statement.names}
            case ast.Assign([ast.Name(name)]) | ast.FunctionDef(name):
                bound = {name} & needed
            case _:
                continue
        if bound:
            kept.append(statement)
            needed = (needed - bound) | (free_names([statement]) - given)
    if needed:
        raise NoSeedError(f"TorchInductor's code needs names that it does not define: {', '.join(sorted(needed))}")
    return kept[::-1]


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Editor(ast.NodeTransformer):
    def __init__(
        self, names: dict[str, str], native: dict[str, str], kernels: dict[str, triton.Kernel], first: str
    ) -> None:
        self.names, self.native, self.kernels, self.first = names, native, kernels, first

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Module | ast.With):
            node.body = self._essential(node.body)
        return super().generic_visit(node)

    def _essential(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Without the checks, and without each `del` that frees nothing."""
        kept: list[ast.stmt] = []
        for statement in body:
            if isinstance(statement, ast.Delete):
                aliased = kept and statement.lineno == kept[-1].lineno
                statement.targets = [name for name in statement.targets if ast.unparse(name) not in self.names]
                if statement.targets and not aliased:
                    kept.append(statement)
            elif not _NOT_NEEDED.match(ast.unparse(statement)):
                while isinstance(statement, ast.Return) and kept and isinstance(kept[-1], ast.Delete):
                    kept.pop()
                kept.append(statement)
        return kept or [ast.Pass()]

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.native:
            return _expression(f"lib.{node.id.removeprefix('cpp_')}")
        return ast.Name(self.names.get(node.id, node.id), node.ctx)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        self.generic_visit(node)
        match node.value:
            case ast.Call(ast.Attribute(ast.Name(name), "run"), arguments) if name in self.kernels:
                return self.kernels[name].launch(arguments)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match ast.unparse(node.func).split("."), [ast.unparse(argument) for argument in node.args]:
            case ["empty_strided_cpu" | "empty_strided_cpu_pinned"], [size, stride, dtype]:
                return _expression(f"torch.empty_strided({size}, {stride}, dtype={dtype})")
            case ["empty_strided_cuda" | "empty_strided_xpu"], [size, stride, dtype]:
                return _expression(f"torch.empty_strided({size}, {stride}, dtype={dtype}, device={self.first}.device)")
            case ["reinterpret_tensor"], [tensor, size, stride, offset]:
                shift = "" if offset == "0" else f", {tensor}.storage_offset() + {offset}"
                return _expression(f"{tensor}.as_strided({size}, {stride}{shift})")
            case ["torch", module, "_DeviceGuard"], _:
                return _expression(f"torch.{module}.device_of({self.first})")
            case ["extern_kernels", name], _ if name in _PUBLIC_KERNELS:
                node.func = _expression(f"torch.{name}")
                node.keywords = [word for word in node.keywords if ast.unparse(word) not in ("alpha=1", "beta=1")]
        return node
