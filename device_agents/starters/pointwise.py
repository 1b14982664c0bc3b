"""PyTorch's elementwise operators in terms of the graph's primitives. Each takes the operator's own arguments."""

import functools
import math
from collections.abc import Callable
from typing import Any

from device_agents.starters.graph import FUNCTIONS, Node, Operand, apply, maximum, minimum, select


def clamp(x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    x = x if low is None else maximum(low, x)
    return x if high is None else minimum(high, x)


def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * apply("sigmoid", x * (x * x * (0.044715 * math.sqrt(8 / math.pi)) + math.sqrt(8 / math.pi)))
    half = x * 0.5
    return half * apply("erf", x * math.sqrt(0.5)) + half


def mish(x: Node) -> Node:
    """tanh(log(1 + e)) is a quotient of polynomials in e, and has rounded to 1 long before e overflows."""
    e = apply("exp", minimum(20, x))
    n = e * (e + 2)
    return x * (n / (n + 2))


def softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = x * beta
    return select(scaled, threshold, x, apply("log1p", apply("exp", scaled)) / beta)


def elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return select(x, 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


def hardsigmoid(x: Node) -> Node:
    return clamp(x + 3, 0, 6) / 6


def power(x: Operand, exponent: Operand) -> Node | None:
    if not isinstance(x, Node) or isinstance(exponent, Node) or abs(exponent) not in (0.5, 1, 2, 3, 4):
        return None
    size = abs(exponent)
    result = apply("sqrt", x) if size == 0.5 else functools.reduce(Node.__mul__, [x] * int(size))
    return 1 / result if exponent < 0 else result


def divide(x: Node, y: Operand, rounding_mode: str | None = None) -> Node | None:
    """A divisor that serves many elements is inverted once. A subnormal one is first scaled, or that would overflow."""
    if rounding_mode:
        return None
    if not isinstance(y, Node) or y.size >= x.size:
        return x / y
    scale = select(2.0**-100, apply("abs", y), 2.0**32, 1)
    return x * scale / (y * scale)


def xlogy(x: Operand, y: Operand) -> Node | None:
    """Zero where x is, unless y is NaN."""
    if not (isinstance(x, Node) and isinstance(y, Node)):
        return None
    return select(apply("abs", x), 0, apply("log", y) * x, clamp(apply("abs", y), 0, 0) + x)


def smooth_l1(gap: Node, beta: float) -> Node:
    gap = apply("abs", gap)
    return select(beta, gap, gap * gap * (0.5 / beta), gap - 0.5 * beta) if beta else gap


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(apply, name) for name in (*FUNCTIONS, "maximum", "minimum")},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": divide,
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "pow": power,
    "xlogy": xlogy,
    "where": lambda condition, a, b: select(condition, 0, a, b),
    "masked_fill": lambda x, mask, value: select(mask, 0, value, x),
    "clamp": lambda x, min=None, max=None: clamp(x, min, max),
    "clamp_min": lambda x, low: clamp(x, low),
    "clamp_max": lambda x, high: clamp(x, None, high),
    "hardtanh": lambda x, low=-1, high=1: clamp(x, low, high),
    "relu": lambda x: clamp(x, 0),
    "leaky_relu": lambda x, slope=0.01: select(x, 0, x, x * slope),
    "elu": elu,
    "celu": lambda x, alpha=1: elu(x, alpha, 1, 1 / alpha),
    "gelu": gelu,
    "silu": lambda x: x * apply("sigmoid", x),
    "mish": mish,
    "softplus": softplus,
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda x: x * hardsigmoid(x),
}
