"""The descriptor rules for Triton."""

import ast
from collections.abc import Iterable, Mapping
from typing import Any

from archive.descriptors.live_code import LiveCode, highest, known_value, walk
from archive.records import Levels

LEVELS = {
    "memory": (
        "scalar loads, with no blocks from tl.arange",
        "one-dimensional blocks, loaded and stored with tl.arange offsets",
        "two-dimensional tiles (offsets with [:, None]) or block pointers",
        "pipelined loads: num_stages of 2 or more, tensor descriptors, or cache modifiers",
    ),
    "algorithm": (
        "a direct port, with one operation in each kernel",
        "several operations fused in one kernel",
        "reformulated so that one loop gathers several statistics, as in online softmax or Welford's variance",
        "tiled around tl.dot, flash-style, or a scan",
    ),
    "parallelism": (
        "independent elements on a one-dimensional grid",
        "independent elements on a grid of two or three dimensions",
        "each program's threads cooperate, in a reduction, scan or tl.dot",
        "programs cooperate through atomics, or are persistent and stride by tl.num_programs",
    ),
}

_SCANS_AND_PRODUCTS = {"dot", "dot_scaled", "cumsum", "cumprod", "associative_scan"}
_ONE_PASS = {"welford", "welford_reduce", "welford_combine", "online_softmax_reduce", "online_softmax_combine"}
_REDUCTIONS = {"sum", "max", "min", "max2", "min2", "argmax", "argmin", "reduce", "prod", "sort", "max_with_index"}
_DESCRIPTORS = {"make_tensor_descriptor", "TensorDescriptor", "from_tensor"}
_NOT_ARITHMETIC = {"load", "store", "to", "cast", "broadcast_to", "reshape", "trans", "full", "zeros"}


def classify(code: LiveCode) -> Levels:
    """The lowest cell if there is no Triton kernel."""
    kernels = [node for node in code.nodes if isinstance(node, ast.FunctionDef) and _is_jitted(node)]
    if not kernels:
        return Levels(0, 0, 0)
    keywords = [node for node in code.nodes if isinstance(node, ast.keyword) and node.arg]
    constants = _constexpr_arguments(kernels, keywords, code.params)
    nodes = [node for kernel in kernels for node in walk(kernel, constants)]
    own = {kernel.name for kernel in kernels}
    calls = {_called(node) for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") not in own}
    flows = [_Flow(kernel, constants) for kernel in kernels]

    stages = [known_value(keyword.value, constants) for keyword in keywords if keyword.arg == "num_stages"]
    stages.append(code.params.get("num_stages"))
    modifiers = any(isinstance(node, ast.keyword) and node.arg == "cache_modifier" for node in nodes)
    pipelined = modifiers or any(isinstance(count, int) and count > 1 for count in stages)
    grid_axes = {_axis(node) for node in nodes if isinstance(node, ast.Call) and _called(node) == "program_id"}
    return Levels(
        memory=highest(
            "arange" in calls,
            "make_block_ptr" in calls or any(map(_adds_an_axis, nodes)),
            pipelined or _DESCRIPTORS & (calls | code.attributes),
        ),
        algorithm=highest(
            any(flow.operations > 1 for flow in flows),
            calls & _ONE_PASS or any(flow.statistics > 1 for flow in flows),
            calls & _SCANS_AND_PRODUCTS,
        ),
        parallelism=highest(
            len(grid_axes) > 1,
            calls & (_REDUCTIONS | _ONE_PASS | _SCANS_AND_PRODUCTS),
            "num_programs" in calls or any(name.startswith("atomic_") for name in calls),
        ),
    )


class _Flow:
    """Follows loaded values through one kernel, to tell arithmetic on data from arithmetic on offsets."""

    def __init__(self, kernel: ast.FunctionDef, constants: Mapping[str, Any]) -> None:
        self._constants = constants
        self._data: set[str] = set()
        assignments = self._assignments(kernel)
        for names, value, _ in assignments:
            if self._is_data(value):
                self._data |= names
        nodes = list(walk(kernel, constants))
        self.operations = sum(map(self._is_operation, nodes))
        loops = [node for node in nodes if isinstance(node, ast.For | ast.While)]
        self.statistics = max(map(self._carried, loops), default=0)

    def _assignments(self, scope: ast.AST) -> list[tuple[set[str], ast.expr, bool]]:
        """The names, the value, and whether it is an update such as `+=`."""
        return [
            (_names(node.targets if isinstance(node, ast.Assign) else [node.target]), node.value, hasattr(node, "op"))
            for node in walk(scope, self._constants)
            if isinstance(node, ast.Assign | ast.AugAssign)
        ]

    def _is_data(self, expression: ast.AST) -> bool:
        return any(
            getattr(node, "id", None) in self._data or (isinstance(node, ast.Call) and _called(node) == "load")
            for node in ast.walk(expression)
        )

    def _is_operation(self, node: ast.AST) -> bool:
        is_maths = isinstance(node, ast.Call) and _called(node) not in _NOT_ARITHMETIC
        return (is_maths or isinstance(node, ast.BinOp | ast.AugAssign)) and self._is_data(node)

    def _carried(self, loop: ast.AST) -> int:
        """How many data variables the loop reads before it writes them."""
        read_first: set[str] = set()
        written: set[str] = set()
        for names, value, is_update in self._assignments(loop):
            read_first |= (_names([value]) | (names if is_update else set())) - written
            written |= names
        return len(read_first & written & self._data)


def _constexpr_arguments(
    kernels: list[ast.FunctionDef], keywords: list[ast.keyword], params: Mapping[str, Any]
) -> dict[str, Any]:
    """PARAMS, and the kernels' arguments that every launch sets by keyword to the same known value."""
    constants = dict(params)
    for name in {argument.arg for kernel in kernels for argument in kernel.args.args}:
        values = {repr(v): v for v in (known_value(word.value, params) for word in keywords if word.arg == name)}
        if values:
            constants[name] = values.popitem()[1] if len(values) == 1 else None
    return constants


def _names(expressions: Iterable[ast.expr]) -> set[str]:
    return {node.id for expression in expressions for node in ast.walk(expression) if isinstance(node, ast.Name)}


def _called(node: ast.expr) -> str:
    function = node.func if isinstance(node, ast.Call) else node
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _is_jitted(function: ast.FunctionDef) -> bool:
    return any(_called(decorator) == "jit" for decorator in function.decorator_list)


def _axis(call: ast.Call) -> str:
    return "".join(map(ast.unparse, [*call.args, *(keyword.value for keyword in call.keywords)]))


def _adds_an_axis(node: ast.AST) -> bool:
    parts = node.slice.elts if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple) else []
    return any(isinstance(part, ast.Constant) and part.value is None for part in parts)
