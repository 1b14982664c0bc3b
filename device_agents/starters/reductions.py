"""PyTorch's reductions, norms, losses and scans on the graph. Each takes the operator's own arguments."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from device_agents.starters import pointwise
from device_agents.starters.graph import (
    Map,
    Node,
    Number,
    Reduce,
    Scan,
    apply,
    call,
    reduce,
    select,
    span_of,
    view,
)

Dims = int | Sequence[int] | None

_LONG_ROW = 2048  # a shorter one stays in L1, where a second pass costs less than merging blocks
_EXACT_INDICES = 2**24
_NONE, _MEAN = 0, 1  # of a loss's `reduction`


def _dims(x: Node, dims: Dims) -> list[int]:
    return [dims] if isinstance(dims, int) else list(dims or range(len(x.shape)))


def fold(op: str, x: Node, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return reduce(op, x, _dims(x, dim))


def mean(x: Node, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Node:
    total = fold("sum", x, dim)
    return total / (x.size // total.size)


def moments(x: Node, dim: Dims) -> tuple[Node, Node]:
    total = fold("sum", x, dim)
    if isinstance(total, Reduce) and total.args == (x,) and total.span.inner == 1 and total.span.along > _LONG_ROW:
        return dataclasses.replace(total, op="mean"), dataclasses.replace(total, op="variance")
    centre = mean(x, dim)
    gap = x - centre
    return centre, mean(gap * gap, dim)


def variance(x: Node, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Node | None:
    spread = moments(x, dim)[1]
    count, lost = x.size // spread.size, 1 if correction is None else correction
    return spread * (count / (count - lost)) if count > lost else None


def norm(x: Node, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Node | None:
    if ord in (None, 2):
        return apply("sqrt", fold("sum", x * x, dim))
    return fold("sum" if ord == 1 else "max", apply("abs", x), dim) if ord in (1, math.inf) else None


def softmax(x: Node, dim: int, half_to_float: bool = False) -> Node:
    weights = apply("exp", x - fold("max", x, dim))
    return weights / fold("sum", weights, dim)


def safe_softmax(x: Node, dim: int, dtype: Any = None) -> Node:
    """A row that is wholly masked gives zeros."""
    peak = fold("max", x, dim)
    weights = apply("exp", x - pointwise.clamp(peak, torch.finfo(torch.float32).min))
    return weights / pointwise.clamp(fold("sum", weights, dim), 1)


def log_softmax(x: Node, dim: int, half_to_float: bool = False) -> Node:
    shifted = x - fold("max", x, dim)
    return shifted - apply("log", fold("sum", apply("exp", shifted), dim))


def logsumexp(x: Node, dim: Dims, keepdim: bool = False) -> Node:
    if (peak := fold("max", x, dim)) is x:
        return x
    peak = select(math.inf, apply("abs", peak), peak, 0)
    return apply("log", fold("sum", apply("exp", x - peak), dim)) + peak


def extreme(op: str, x: Node, dim: int | None = None, keepdim: bool = False) -> tuple[Node, Node | None]:
    """The value, and the first place where it stands. NaN beats every number."""
    x, dim = (view(x, -1), 0) if dim is None else (x, dim % max(len(x.shape), 1))
    best = fold(op, x, dim)
    if best is x or x.shape[dim] > _EXACT_INDICES:
        return best, None
    count = x.shape[dim]
    places = view(call(f"torch.arange({count}.0, device=device)", [count]), -1, *[1] * (len(x.shape) - dim - 1))
    is_a_number = select(pointwise.clamp(x, 1, 1), 0, count, places)
    beaten = select(best, x, count, places) if op == "max" else select(x, best, count, places)
    first = fold("min", select(pointwise.clamp(best, 1, 1), 0, beaten, is_a_number), dim)
    return best, call("{0}.long()", first.shape, first, dtype=torch.int64)


def _affine(x: Node, weight: Node | None, bias: Node | None, *shape: int) -> Node:
    x = x if weight is None else x * view(weight, *shape)
    return x if bias is None else x + view(bias, *shape)


def _standardised(x: Node, eps: float) -> Node:
    """Over the last dimension."""
    centre, spread = moments(x, -1)
    return (x - centre) * (1 / apply("sqrt", spread + eps))


def layer_norm(x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float) -> tuple[Node]:
    return (_affine(_standardised(view(x, -1, math.prod(shape)), eps), weight, bias, -1),)


def group_norm(
    x: Node, weight: Node | None, bias: Node | None, samples: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Node]:
    standard = _standardised(view(x, samples, groups, -1), eps)
    return (_affine(view(standard, samples, channels, area), weight, bias, channels, 1),)


def batch_norm(
    x: Node, weight: Node | None, bias: Node | None, centre: Node | None, spread: Node | None, training: bool,
    momentum: float, eps: float,
) -> tuple[Node] | None:  # fmt: skip
    """In training mode with one sample, it is how PyTorch writes an instance norm."""
    x = view(x, *x.shape[:2], -1)
    if centre is None or spread is None:
        return (_affine(_standardised(x, eps), weight, bias, -1, 1),) if x.shape[0] == 1 else None
    scale = _affine(1 / apply("sqrt", spread + eps), weight, None, -1)
    return None if training else (_affine(x - view(centre, -1, 1), scale, bias, -1, 1),)


def _loss(each: Node, reduction: int) -> Node:
    return each if reduction == _NONE else mean(each) if reduction == _MEAN else fold("sum", each)


def nll_loss(logs: Node, target: Node, weight: Node | None, reduction: int, ignored: int) -> tuple[Node] | None:
    """After a log-softmax, only the picked column is worked out. PyTorch picks it, and so checks the labels."""
    match logs:
        case Map((Map((x, peak), op="sub"), total), (rows, _), "sub") if peak.shape == total.shape == (rows, 1):
            if weight is not None or x.shape != logs.shape or isinstance(x, Number):
                return None
            text = f"torch.nn.functional.nll_loss({{0}}, {{1}}, reduction='none', ignore_index={ignored})"
            counted = call(f"{{0}} != {ignored}", [rows], target, dtype=torch.bool)
            each = select(counted, 0, call(text, [rows], x, target) + view(peak, rows) + view(total, rows), 0)
            if reduction == _MEAN:
                return (fold("sum", each) / fold("sum", select(counted, 0, 1, 0)),)
            return (_loss(each, reduction),)
    return None


def scan(op: str, x: Node, dim: int, dtype: Any = None) -> Node:
    if not x.shape or x.shape[dim] == 1:
        return x
    return Scan((x,), x.shape, op, span_of(x.shape, dim % len(x.shape), dim % len(x.shape)))


OPERATORS: dict[str, Callable[..., Any]] = {
    "sum": functools.partial(fold, "sum"),
    "amax": functools.partial(fold, "max"),
    "amin": functools.partial(fold, "min"),
    "mean": mean,
    "max.default": functools.partial(fold, "max"),
    "min.default": functools.partial(fold, "min"),
    "max.dim": functools.partial(extreme, "max"),
    "min.dim": functools.partial(extreme, "min"),
    "argmax": lambda *args, **named: extreme("max", *args, **named)[1],
    "argmin": lambda *args, **named: extreme("min", *args, **named)[1],
    "var.correction": variance,
    "std.correction": lambda *args, **named: (found := variance(*args, **named)) and apply("sqrt", found),
    "linalg_vector_norm": norm,
    "norm": norm,
    "_softmax": softmax,
    "_safe_softmax": safe_softmax,
    "_log_softmax": log_softmax,
    "logsumexp": logsumexp,
    "native_layer_norm": layer_norm,
    "native_group_norm": group_norm,
    "native_batch_norm": batch_norm,
    "cudnn_batch_norm": batch_norm,
    "miopen_batch_norm": batch_norm,
    "_native_batch_norm_legit_no_training": lambda *args: batch_norm(*args[:5], False, *args[5:]),  # type: ignore[call-arg]
    "nll_loss_forward": nll_loss,
    "mse_loss": lambda x, y, reduction=_MEAN: _loss((gap := x - y) * gap, reduction),
    "smooth_l1_loss": lambda x, y, reduction=_MEAN, beta=1.0: _loss(pointwise.smooth_l1(x - y, beta), reduction),
    "huber_loss": lambda x, y, reduction=_MEAN, delta=1.0: _loss(pointwise.smooth_l1(x - y, delta) * delta, reduction),
    "cumsum": functools.partial(scan, "sum"),
    "cumprod": functools.partial(scan, "product"),
}
