"""The operator families of a task, read from what its reference calls. Names, comments and sizes play no part."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator

from device_agents import parsing

# Each family has a weight, for how much it decides a kernel's design, and its calls, in lower case without underscores.
# A family's place here is its bit in a book of lessons, so new ones go at the end.
_FAMILIES = {
    "attention": (5, r"\w*scaleddotproduct\w*|multiheadattention|transformer\w*"),
    "depthwise": (5, r""),
    "transposed-convolution": (5, r"(lazy)?convtranspose\dd"),
    "convolution": (4, r"(lazy)?conv(transpose)?\dd|convolution"),
    "matmul": (4, r"matmul|b?mm|b?addb?mm|(lazy|bi)?linear|tensordot|multidot|(lstm|gru|rnn)(cell)?"),
    "matvec": (4, r"mv|addmv|v?dot|vecdot"),
    "scan": (4, r"cum(sum|prod|max|min)|logcumsumexp"),
    "pooling": (3, r"\w*pool\dd\w*"),
    "norm": (3, r"\w*(batch|layer|group|instance|rms|response|vector)norm\w*|norm(alize)?|(var|std)(mean)?"),
    "softmax": (3, r"(log)?softmax|softmin|logsumexp|crossentropy(loss)?"),
    "loss": (3, r"\w+loss|\w*crossentropy\w*|kldiv|cosinesimilarity"),
    "triangular": (3, r"triu|tril"),
    "diagonal": (3, r"diag(embed|flat)?"),
    "reduction": (2, r"(nan)?(sum|mean)|prod|(a|arg)?(max|min)|aminmax|any|all"),
    "gather": (2, r"gather|embedding(bag)?|indexselect|indexadd|scatter\w*|take(alongdim)?"),
    "transcendental": (2, r"exp(2|m1)?|log(2|10|1p)?|tanh|(log)?sigmoid|erfc?|[gsc]?elu|silu|mish|softplus|sin|cos"),
    "elementwise": (1, r"(leaky|p)?relu6?|hard\w+|softsign|clamp\w*|clip|where|add|sub|mul|div|abs|neg|r?sqrt|pow"
                       r"|square|maximum|minimum|maskedfill"),
}  # fmt: skip
WEIGHTS = {name: weight for name, (weight, _) in _FAMILIES.items()}
BITS = {name: 1 << place for place, name in enumerate(_FAMILIES)}
_INPUT_MAKERS = ("get_inputs", "get_init_inputs")
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow)


def weight_of(traits: Iterable[str]) -> int:
    return sum(WEIGHTS[name] for name in traits)


def to_bits(traits: Iterable[str]) -> int:
    return sum(BITS[name] for name in traits)


def from_bits(bits: int) -> tuple[str, ...]:
    """The weightiest first."""
    return tuple(sorted((name for name, bit in BITS.items() if bits & bit), key=lambda name: -WEIGHTS[name]))


@functools.lru_cache(maxsize=256)
def traits_of(source: str) -> frozenset[str]:
    """Empty for a source that does not parse."""
    try:
        tree = parsing.module(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return frozenset()
    imported = {
        alias.asname or alias.name: alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "torch"
        for alias in node.names
    }
    found: set[str] = set()
    rooted = False
    for function in ast.walk(tree):
        if not isinstance(function, ast.FunctionDef) or function.name in _INPUT_MAKERS:
            continue
        for node in ast.walk(function):
            if isinstance(node, ast.Call):
                operator = _operator(node.func, imported)
                found.update(_of_call(node, operator))
                rooted |= operator in ("sqrt", "rsqrt")
            elif isinstance(node, ast.BinOp | ast.AugAssign) and function.name != "__init__":
                if isinstance(node.op, ast.MatMult):
                    found.add("matmul")
                elif isinstance(node.op, _ARITHMETIC):
                    found.add("elementwise")
    if rooted and "reduction" in found:  # a norm that is spelt out
        found.add("norm")
    return frozenset(found)


def _operator(callee: ast.expr, imported: dict[str, str]) -> str:
    """PyTorch's name for what is called. Empty for a builtin, and for a name that the task's author chose."""
    match callee:
        case ast.Name(id=name):
            return imported.get(name, "")
        case ast.Attribute(value=ast.Name(id="self" | "math")):
            return ""
        case ast.Attribute(value=ast.Attribute(value=ast.Attribute(attr="aten") | ast.Name(id="aten"), attr=name)):
            return name  # its overload follows
        case ast.Attribute(attr=name):
            return name
    return ""


def _of_call(call: ast.Call, operator: str) -> Iterator[str]:
    name = operator.replace("_", "").lower()
    families = [family for family, (_, calls) in _FAMILIES.items() if name and re.fullmatch(calls, name)]
    if "convolution" in families and _is_depthwise(call):
        families = ["depthwise"]
    yield from families
    if name == "einsum":
        yield _of_einsum(call)
    if "attention" in families:
        yield from ("matmul", "softmax")


def _is_depthwise(call: ast.Call) -> bool:
    """Whether its groups are spelt as its input channels are: a layer's first argument, or a size of the input."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    groups = keywords.get("groups", call.args[6] if len(call.args) == 7 else None)
    first = keywords.get("in_channels", call.args[0] if call.args else None)
    if groups is None or first is None:
        return False
    try:
        channels = ast.unparse(first)
        return channels != "1" and ast.unparse(groups) in (channels, f"{channels}.shape[1]", f"{channels}.size(1)")
    except RecursionError:
        return False


def _of_einsum(call: ast.Call) -> str:
    match call.args:
        case [ast.Constant(value=str(equation)), *_] if "->" in equation:
            left, _, result = equation.partition("->")
            operands = [set(filter(str.isalpha, operand)) for operand in left.split(",")]
            if set().union(*operands) <= set(result):
                return "elementwise"
            if len(operands) == 1:
                return "reduction"
            if len(operands) == 2 and (operands[0] <= operands[1] or operands[1] <= operands[0]):
                return "matvec"
    return "matmul"
