"""What `c_flow` learns about C or C++, and the records that it follows values with."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tree_sitter import Node

Kind = Literal["integer", "pointer", "scalar", "vector", "auto"]
_RANK: dict[Kind, int] = {"integer": 0, "auto": 1, "scalar": 2, "vector": 3, "pointer": 4}  # a result takes the highest


class Value(NamedTuple):
    """What is known about an expression. Two with one `shape` are computed alike, whatever their names."""

    kind: Kind = "auto"
    shape: int = 0
    sources: frozenset["Variable"] = frozenset()
    constant: int | None = None
    loaded: Literal["scalar", "vector", "tile", None] = None  # straight from memory, perhaps broadcast
    product: Literal["scalar", "broadcast", "tile", None] = None  # a loaded scalar times another, a vector or a tile
    clamped: bool = False  # went through `min` or `?:`, as the end of a tile does
    function: Node | None = None  # a lambda
    place: "Variable | None" = None  # in a work-group kernel: where it points or was read, unless in global memory
    access: Literal["wide", "atomic", None] = None  # in a work-group kernel: how it reaches that memory


value_of: Callable[[tuple[Any, ...]], Value] = functools.partial(tuple.__new__, Value)
"""A Value from all of its fields, in half the time of `Value(...)` and a quarter of that of `_replace`."""


@dataclass(eq=False, slots=True)
class Variable:
    """A local array counts as one variable, with `elements` above 1. `depth` is the number of loops around it."""

    kind: Kind
    depth: int
    value: Value = field(default_factory=Value)
    elements: int = 1


@dataclass
class Loop:
    """One loop's own body, with the functions that it calls, but without the loops inside it."""

    depth: int
    counters: frozenset[Variable] = frozenset()
    strided: bool = False
    from_zero: bool = False
    is_tile: bool = False  # covers one block of an outer loop's range
    has_inner: bool = False
    operations: int = 0
    calls: set[str] = field(default_factory=set)
    uses_vectors: bool = False
    accumulators: dict[Variable, Value] = field(default_factory=dict)
    stored: list[Value] = field(default_factory=list)


@dataclass
class Facts:
    """Everything that can run. A call is named as written, such as `kf::exp`, or `.exp` for a method."""

    loops: list[Loop] = field(default_factory=list)
    calls: set[str] = field(default_factory=set)
    pragmas: list[str] = field(default_factory=list)
    arrays: list[Variable] = field(default_factory=list)
    allocates: bool = False
    uses_vectors: bool = False
    sweeps: int = 0  # the most loop nests that one entry point runs one after another


def combine(label: str, operands: list[Value], multiplies: bool = False) -> Value:
    """The result of the operation called `label`."""
    if len(operands) == 2 and not (multiplies and operands[0].loaded):
        return _pair(label, operands[0], operands[1])
    kind: Kind = operands[0].kind if operands else "auto"
    sources: frozenset[Variable] = frozenset()
    product, clamped = None, label.endswith(("min", "?"))
    for operand in operands:
        if _RANK[operand.kind] > _RANK[kind]:
            kind = operand.kind
        sources |= operand.sources
        product, clamped = product or operand.product, clamped or operand.clamped
    factors = [operand for operand in operands if operand.loaded] if multiplies else []
    if len(factors) > 1 and factors[0].sources != factors[1].sources:
        ways = {factor.loaded for factor in factors[:2]}
        product = "broadcast" if len(ways) == 2 else "scalar" if ways == {"scalar"} else product
    shape = hash((label, *sorted([operand.shape for operand in operands])))
    return Value(kind, shape, sources, None, None, product, clamped)


def _pair(label: str, left: Value, right: Value) -> Value:
    """`combine` for two operands that are no product of loads, as those of nearly every operator are."""
    kind, first, sources, _, _, product, clamped, _, _, _ = left
    if kind != right.kind and _RANK[right.kind] > _RANK[kind]:
        kind = right.kind
    shape = hash((label, first, right.shape) if first < right.shape else (label, right.shape, first))
    sources = sources | right.sources if right.sources else sources
    clamped = clamped or right.clamped or label.endswith(("min", "?"))
    return value_of((kind, shape, sources, None, None, product or right.product, clamped, None, None, None))


def varying(value: Value) -> Value:
    """The same, but no longer known to be a constant."""
    return value if value.constant is None else value_of((*value[:3], None, *value[4:]))


def of_kind(kind: Kind, value: Value) -> Value:
    return value if value.kind == kind else value_of((kind, *value[1:]))
