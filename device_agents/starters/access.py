"""Where an operand lies, for each point of a kernel's loops."""

import math
from collections.abc import Sequence

from device_agents.starters.graph import Shape, Span

Pattern = tuple[tuple[int, int], ...]  # extents with their strides, innermost first, merged wherever they can be
Loops = Sequence[tuple[str, int]]  # variables with their extents, outermost first


def pattern(operand: Shape, result: Shape) -> Pattern:
    """How a contiguous operand is broadcast to the result."""
    pieces: list[tuple[int, int]] = []
    stride = 1
    for extent, own in zip(reversed(result), [*reversed(operand), *[1] * len(result)], strict=False):
        if extent > 1 and pieces and bool(pieces[-1][1]) == (own > 1):
            pieces[-1] = (pieces[-1][0] * extent, pieces[-1][1])
        elif extent > 1:
            pieces.append((extent, stride * (own > 1)))
        stride *= own
    return tuple(pieces)


def reduced(span: Span) -> Pattern:
    """How a reduction's result is broadcast back."""
    return pattern((span.outer, 1, span.inner), span)


def run_length(patterns: Sequence[Pattern], extent: int) -> int:
    """The longest divisor of `extent` along which every operand is either contiguous or the same."""
    return math.gcd(extent, *(each[0][0] for each in patterns if each))


def terms(operand: Pattern, loops: Loops) -> list[tuple[str, int, int | None, int]] | None:
    """The offset as a sum of `variable / divisor % modulus * stride`, innermost first. None if there is no such sum."""
    pieces, found = list(operand), []
    for variable, extent in reversed(loops):
        divisor = 1
        while divisor < extent:
            size, stride = pieces.pop(0)
            left = extent // divisor
            if size % left and left % size:
                return None
            if size > left:
                pieces.insert(0, (size // left, stride * left))
            if stride:
                found.append((variable, divisor, size if size < left else None, stride))
            divisor *= min(size, left)
    return found


def offset(operand: Pattern, loops: Loops, divide: str = "/") -> str:
    """In C++; or in Python, with "//" to divide. The loops must fit, as `terms` tells."""
    found = terms(operand, loops)
    assert found is not None
    parts = [
        variable + f" {divide} {divisor}" * (divisor > 1) + f" % {modulus}" * bool(modulus) + f" * {step}" * (step > 1)
        for variable, divisor, modulus, step in reversed(found)
    ]
    return " + ".join(parts) or "0"
