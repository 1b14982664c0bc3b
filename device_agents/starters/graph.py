"""A task as a graph of the few operations that have templates. Whatever else it does stays a `Call` to PyTorch.

Every value is taken to be contiguous, so a `View` changes only its shape.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Union

import torch

Shape = tuple[int, ...]
Operand = Union["Node", float]

# What a `Map` may do, as PyTorch writes it. `select(a, b, c, d)` is c where a > b, and d elsewhere.
FUNCTIONS = ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid")
PRIMITIVES = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}",
    "maximum": "torch.maximum(*map(torch.as_tensor, ({0}, {1})))",
    "minimum": "torch.minimum(*map(torch.as_tensor, ({0}, {1})))",
    "select": "torch.where({0} > {1}, {2}, {3})",
    **{name: f"torch.{name}({{0}})" for name in FUNCTIONS},
}  # fmt: skip

_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    args: tuple["Node", ...]
    shape: Shape
    dtype: torch.dtype = field(default=torch.float32, kw_only=True)
    serial: int = field(default_factory=_serials.__next__, init=False)
    constant: bool = field(init=False)  # it depends on no input, so it is worked out once for each set of weights

    def __post_init__(self) -> None:
        object.__setattr__(self, "constant", all(arg.constant for arg in self.args))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def root(self) -> "Node":
        return self.args[0] if isinstance(self, View) else self

    def __add__(self, other: Operand) -> "Node":
        return self if other == 0 else apply("add", self, other)

    def __sub__(self, other: Operand) -> "Node":
        return self if other == 0 else apply("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Node":
        return self if other == 1 else apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Node":
        if isinstance(other, Node):
            return self * (1 / other) if other.size < self.size else apply("div", self, other)
        return self * (1 / other) if 1e-30 < abs(other) < 1e30 else apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("div", other, self)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True, eq=False, repr=False)
class Argument(Node):
    name: str
    is_weight: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "constant", self.is_weight)


@dataclass(frozen=True, eq=False, repr=False)
class Number(Node):
    value: float


@dataclass(frozen=True, eq=False, repr=False)
class Call(Node):
    """`text` is Python, with `{0}`, `{1}`, … for the arguments. Its result may have any strides."""

    text: str
    aliases: bool = False  # the result may share an argument's memory


class View(Node):
    pass


class Transpose(Node):
    """Of the last two dimensions."""


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """One of `PRIMITIVES`, with broadcasting. A boolean argument counts as 0 or 1."""

    op: str


class Span(NamedTuple):
    """A tensor seen as three dimensions, of which the middle one is reduced or scanned."""

    outer: int
    along: int
    inner: int


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    op: str  # "sum", "max" or "min"; or, for long rows alone, "mean" and "variance", which share a pass
    span: Span


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    op: str  # "sum" or "product"
    span: Span
    reverse: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Node):
    """[batch, m, k] by [batch, k, n]. The result is zero outside the diagonals from `lowest` to `highest`."""

    lowest: int | None = None
    highest: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Node):
    """Of queries, keys and values, each [heads, length, width]."""

    scale: float
    causal: bool


class Axis(NamedTuple):
    """Tap k of output o reads input `o * stride + k * dilation - padding`. If transposed, the two change places."""

    size: int = 1
    out: int = 1
    kernel: int = 1
    stride: int = 1
    padding: int = 0  # before the first input; it may be negative
    dilation: int = 1
    transposed: bool = False

    def pairs(self, tap: int) -> list[tuple[int, int]]:
        """Each input that this tap reads, with its output."""
        few, many = (self.size, self.out) if self.transposed else (self.out, self.size)
        found = [(at, at * self.stride + tap * self.dilation - self.padding) for at in range(few)]
        return [(at, to) if self.transposed else (to, at) for at, to in found if 0 <= to < many]


@dataclass(frozen=True, eq=False, repr=False)
class Conv(Node):
    """Of [samples, channels, …] by constant weights [out, in / groups, depth, height, width], transposed or not."""

    axes: tuple[Axis, ...]  # depth, height and width
    groups: int


@dataclass(frozen=True, eq=False, repr=False)
class Pool(Node):
    """Of [samples, channels, …]. Padding takes no part."""

    op: str  # "sum" or "max"
    axes: tuple[Axis, ...]


def call(text: str, shape: Sequence[int], *args: Node, dtype: torch.dtype = torch.float32) -> Node:
    return Call(args, tuple(shape), text, dtype=dtype)


def view(x: Node, *shape: int) -> Node:
    """One size may be -1."""
    shape = tuple(x.size // -math.prod(shape) if size == -1 else size for size in shape)
    return x.root if x.root.shape == shape else View((x.root,), shape, dtype=x.dtype)


def apply(op: str, *operands: Operand) -> Node:
    args = tuple(each if isinstance(each, Node) else Number((), (), float(each)) for each in operands)
    shape = tuple(torch.broadcast_shapes(*(arg.shape for arg in args)))
    if all(arg.constant for arg in args):
        tensors = (call("{0}.float()", arg.shape, arg) if arg.dtype != torch.float32 else arg for arg in args)
        return call(PRIMITIVES[op], shape, *tensors)
    return Map(args, shape, op)


def span_of(shape: Shape, first: int, last: int) -> Span:
    return Span(math.prod(shape[:first]), math.prod(shape[first : last + 1]), math.prod(shape[last + 1 :]))


def reduce(op: str, x: Node, dims: Iterable[int]) -> Node:
    """The dimensions are kept, with size 1. Those that are not neighbours take a node each."""
    wanted = {dim % len(x.shape) for dim in dims if x.shape and x.shape[dim] > 1}
    while wanted:
        first = last = max(wanted)
        while first - 1 in wanted or (first > 0 and x.shape[first - 1] == 1):
            first -= 1
        wanted -= set(range(first, last + 1))
        shape, span = (*x.shape[:first], *[1] * (last + 1 - first), *x.shape[last + 1 :]), span_of(x.shape, first, last)
        if x.constant:
            method = {"sum": "sum", "max": "amax", "min": "amin"}[op]
            x = call(f"{{0}}.{method}({tuple(range(first, last + 1))}, keepdim=True)", shape, x)
        else:
            x = Reduce((x,), shape, op, span)
    return x


def transpose(x: Node) -> Node:
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    if 1 in shape[-2:]:
        return view(x, *shape)
    return Call((x,), shape, "{0}.mT", aliases=True) if x.constant else Transpose((x,), shape)


def matmul(a: Node, b: Node) -> Node:
    """Of two matrices, or of two batches of them."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    shape = (*a.shape[:-1], n)
    if a.constant and b.constant:
        return call("{0} @ {1}", shape, a, b)
    if n == 1:
        return reduce("sum", a * transpose(b), [-1])
    return view(Matmul((view(a, -1, m, k), view(b, -1, k, n)), (a.size // (m * k), m, n)), *shape)


def ordered(outputs: Iterable[Node]) -> list[Node]:
    """All that the outputs need, each after its arguments."""
    seen, waiting = set(), list(outputs)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.args
    return sorted(seen, key=lambda node: node.serial)


def rewritten(outputs: Sequence[Node], rule: Callable[[Any], Node | None]) -> list[Node]:
    """The graph with `rule` applied to each node, from the inputs on. It gives None for a node that it leaves."""
    new: dict[Node, Node] = {}
    for node in ordered(outputs):
        args = tuple(new[arg] for arg in node.args)
        copy = view(args[0], *node.shape) if isinstance(node, View) else dataclasses.replace(node, args=args)
        new[node] = view(rule(copy) or copy, *node.shape)
    return [new[node] for node in outputs]


maximum, minimum, select = (functools.partial(apply, name) for name in ("maximum", "minimum", "select"))
