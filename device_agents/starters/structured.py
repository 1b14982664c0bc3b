"""PyTorch's products, convolutions, pools and attention on the graph. Each takes the operator's own arguments."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from device_agents.starters import reductions
from device_agents.starters.graph import (
    Attention,
    Axis,
    Conv,
    Matmul,
    Node,
    Pool,
    call,
    matmul,
    transpose,
    view,
)

_MOST_TAPS = 1024  # their loops are unrolled, or their table is on the stack


def addmm(bias: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    product = matmul(a, b) * alpha
    return product + bias * beta if beta else product


def triangle(side: str, x: Node, diagonal: int = 0) -> Node | None:
    """Of a product, whose blocks on the other side are then never computed."""
    product = x.root
    if not isinstance(product, Matmul) or x.shape[-2:] != product.shape[-2:] or getattr(product, side) is not None:
        return None
    changes: dict[str, Any] = {side: diagonal}
    return dataclasses.replace(product, **changes)


def permute(x: Node, dims: Sequence[int]) -> Node | None:
    dims = [dim % len(dims) for dim in dims]
    moved = [dim for dim in dims if x.shape[dim] > 1]
    if moved == sorted(moved):
        return x
    for kept in range(len(moved)):  # two runs of dimensions that change places are a batch of transposes
        batch, rest = moved[:kept], moved[kept:]
        cut = rest.index(min(rest))
        if cut and batch + rest[cut:] + rest[:cut] == sorted(moved):
            rows, columns = (math.prod(x.shape[dim] for dim in run) for run in (rest[cut:], rest[:cut]))
            return transpose(view(x, -1, rows, columns))
    return None


def swap(x: Node, first: int = 0, second: int = -1) -> Node | None:
    dims = list(range(len(x.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


def _each(values: int | Sequence[int], count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def _three(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return (*[Axis()] * (3 - len(axes)), *axes)


def convolution(
    x: Node, weight: Node, bias: Node | None, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    transposed: bool, output_padding: Sequence[int], groups: int, *, shape: Sequence[int],
) -> Node | None:  # fmt: skip
    kernel = weight.shape[2:]
    if not weight.constant or len(kernel) > 3 or math.prod(kernel) > _MOST_TAPS or len(x.shape) != len(weight.shape):
        return None
    settings = (_each(each, len(kernel)) for each in (stride, padding, dilation))
    axes = [Axis(*each) for each in zip(x.shape[2:], shape[2:], kernel, *settings, strict=True)]
    sizes = (shape[1], x.shape[1] // groups, *kernel)
    if transposed:
        # Along an axis of stride 1, it is an ordinary convolution with the taps reversed.
        plain = [at + 2 for at, axis in enumerate(axes) if axis.stride == 1]
        text = f"{{0}}.unflatten(0, ({groups}, -1)).transpose(1, 2).flatten(0, 1).flip({plain})"
        weight = call(text, sizes, weight)
        axes = [
            a._replace(transposed=True) if a.stride > 1 else a._replace(padding=(a.kernel - 1) * a.dilation - a.padding)
            for a in axes
        ]
    weight = view(weight, *sizes[:2], *(axis.kernel for axis in _three(axes)))
    result = Conv((x, weight), tuple(shape), _three(axes), groups)
    return result if bias is None else result + view(bias, -1, *[1] * len(kernel))


def _pool(op: str, rank: int, x: Node, shape: Sequence[int], *settings: Any) -> Pool | None:
    kernel, stride, padding, dilation = settings
    columns = (_each(each, rank) for each in (kernel, stride or kernel, padding, dilation))
    axes = _three([Axis(*each) for each in zip(x.shape[-rank:], shape[-rank:], *columns, strict=True)])
    if math.prod(axis.kernel for axis in axes) > _MOST_TAPS:
        return None
    samples = shape[0] if len(shape) > rank + 1 else 1
    return Pool((x,), (samples, math.prod(shape[:-rank]) // samples, *shape[-rank:]), op, axes)


def max_pool(
    rank: int, x: Node, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False,
    *, shape: Sequence[int],
) -> tuple[Node | None]:  # fmt: skip
    return (_pool("max", rank, x, shape, kernel, stride, padding, dilation),)


def avg_pool(
    rank: int, x: Node, kernel: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor: int | None = None, *, shape: Sequence[int],
) -> Node | None:  # fmt: skip
    if (sums := _pool("sum", rank, x, shape, kernel, stride, padding, 1)) is None or divisor:
        return sums and sums / (divisor or 1)
    counts = []
    for axis in sums.axes:
        padded = axis._replace(size=axis.size + 2 * axis.padding, padding=0) if count_include_pad else axis
        counts.append(collections.Counter(out for tap in range(axis.kernel) for _, out in padded.pairs(tap)))
    if all(len(set(each.values())) == 1 for each in counts):
        return sums / math.prod(each[0] for each in counts)
    ones = f"torch.ones({(1, *x.shape[-rank:])}, device=device)"
    pooled = f"torch.nn.functional.avg_pool{rank}d({ones}, {kernel}, {stride or kernel}, {padding}, {ceil_mode}, "
    return sums * call(f"{pooled}{count_include_pad}) / {pooled}True, 1)", (1, *shape[-rank:]))


def adaptive_avg_pool(x: Node, sizes: Sequence[int], *, shape: Sequence[int]) -> Node | None:
    rank = len(sizes)
    if math.prod(sizes) == 1:
        return reductions.mean(x, range(-rank, 0))
    if any(size % out for size, out in zip(x.shape[-rank:], sizes, strict=True)):
        return None
    kernel = [size // out for size, out in zip(x.shape[-rank:], sizes, strict=True)]
    return x if math.prod(kernel) == 1 else avg_pool(rank, x, kernel, shape=shape)


def attention(
    q: Node, k: Node, v: Node, dropout_p: float = 0, is_causal: bool = False, return_debug_mask: bool = False,
    attn_mask: Node | None = None, scale: float | None = None,
) -> tuple[Node] | None:  # fmt: skip
    if dropout_p or attn_mask is not None or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return None
    q, k, v = (view(each, -1, *each.shape[-2:]) for each in (q, k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return (Attention((q, k, v), (*q.shape[:2], v.shape[-1]), scale, is_causal),)


def _efficient_attention(q: Node, k: Node, v: Node, mask: Node | None, keep: bool, *more: Any, **named: Any) -> Any:
    return attention(q, k, v, *more, attn_mask=mask, **named)  # type: ignore[misc]


OPERATORS: dict[str, Callable[..., Any]] = {
    "mm": matmul,
    "bmm": matmul,
    "mv": lambda a, x: matmul(a, view(x, -1, 1)),
    "dot": lambda a, b: reductions.fold("sum", a * b),
    "addmm": addmm,
    "baddbmm": addmm,
    "triu": functools.partial(triangle, "lowest"),
    "tril": functools.partial(triangle, "highest"),
    "t": swap,
    "transpose": swap,
    "permute": permute,
    "_scaled_dot_product_flash_attention_for_cpu": attention,
    "_scaled_dot_product_efficient_attention": _efficient_attention,
}

# These are also given the `shape` of their result.
WINDOWS: dict[str, Callable[..., Any]] = {
    "convolution": convolution,
    **{f"max_pool{rank}d_with_indices": functools.partial(max_pool, rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": functools.partial(avg_pool, rank) for rank in (2, 3)},
    **{f"_adaptive_avg_pool{rank}d": adaptive_avg_pool for rank in (2, 3)},
}
