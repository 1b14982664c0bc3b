"""Rewrites that remove arithmetic. They round differently, so the result is one more seed for the judge."""

import math
from collections.abc import Sequence

from device_agents.starters.graph import (
    Attention,
    Axis,
    Call,
    Conv,
    Map,
    Matmul,
    Node,
    Number,
    Pool,
    Reduce,
    Span,
    apply,
    call,
    matmul,
    ordered,
    reduce,
    rewritten,
    view,
)


def simplify(outputs: Sequence[Node]) -> tuple[list[Node], str] | None:
    """The graph with less than half the multiplications, and how. None if there is no such graph."""
    notes: dict[str, None] = {}

    def rule(node: Node) -> Node | None:
        for note, attempt in _RULES.items():
            if found := attempt(node):
                notes[note] = None
                return found
        return None

    simpler = rewritten(outputs, rule)
    return (simpler, ", ".join(notes)) if 2 * _work(simpler) < _work(outputs) else None


def _work(outputs: Sequence[Node]) -> int:
    total = 0
    for node in ordered(outputs):
        if isinstance(node, Matmul):
            total += node.size * node.args[0].shape[-1]
        elif isinstance(node, Conv):
            places = min(each.size // each.shape[1] for each in (node, node.args[0])[: 1 + _is_transposed(node)])
            total += places * node.args[1].size
        elif isinstance(node, Attention):
            total += 2 * node.size * node.args[1].shape[1]
    return total


def _is_transposed(node: Conv) -> bool:
    return any(axis.transposed for axis in node.axes)


def _summed(node: Node) -> Node | None:
    return _sum_of(node.args[0], node.span) if isinstance(node, Reduce) and node.op == "sum" else None


def _sum_of(x: Node, span: Span) -> Node | None:
    """The sum over `span`, taken before the product that `x` is an affine function of. Its shape is arbitrary."""
    x = x.root
    if _is_whole_product(x):
        (a, b), (batch, m, n) = x.args, x.shape
        if span == (batch * m, n, 1):
            return matmul(a, reduce("sum", b, [2]))
        return matmul(reduce("sum", a, [1]), b) if span == (batch, m, n) else None
    if isinstance(x, Conv) and x.groups == 1 and span == (x.shape[0] * x.shape[1], math.prod(x.shape[2:]), 1):
        return _sum_of_convolution(x)
    if not isinstance(x, Map) or x.op not in ("add", "sub", "mul") or (dims := _dims_of(x.shape, span)) is None:
        return None
    kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    for at, main in enumerate(x.args):
        other = x.args[1 - at]
        sizes = [*[1] * (len(x.shape) - len(other.shape)), *other.shape]
        varies = math.prod(sizes[dim] for dim in dims)
        if main.size != x.size or (x.op == "mul" and varies > 1) or not (total := _sum_of(main, span)):
            continue
        if x.op != "mul" and isinstance(other, Number):
            other = Number((), (), other.value * span.along)
        elif x.op != "mul":
            other = reduce("sum", view(other, *sizes), dims) * (span.along // varies)
        return apply(x.op, *[view(total, *kept), other][:: -1 if at else 1])
    return None


def _dims_of(shape: Sequence[int], span: Span) -> range | None:
    before = [math.prod(shape[:dim]) for dim in range(len(shape) + 1)]
    if span.outer not in before or span.outer * span.along not in before:
        return None
    return range(before.index(span.outer), before.index(span.outer * span.along))


def _sum_of_convolution(conv: Conv) -> Node:
    """Each tap meets a fixed set of inputs. So sum those, an axis at a time, and weigh the sums."""
    x, weight = conv.args
    samples, inner = x.shape[0], 1
    for axis in reversed(conv.axes):
        if axis != Axis():
            reads = [[at for at, _ in axis.pairs(tap)] for tap in range(axis.kernel)]
            ranges = [
                (each[0], each[-1] + 1, each[1] - each[0] if len(each) > 1 else 1) if each else (0,) for each in reads
            ]
            table = f"[[at in range(*r) for r in {ranges}] for at in range({axis.size})]"
            mask = call(f"torch.tensor({table}, device=device).float()", (axis.size, axis.kernel))
            if inner == 1:
                x = matmul(view(x, -1, axis.size), mask)
            else:
                spread = f"torch.kron({{0}}, torch.eye({inner}, device=device))"
                x = matmul(view(x, -1, axis.size * inner), call(spread, (axis.size * inner, axis.kernel * inner), mask))
        inner *= axis.kernel
    rows = weight.size // weight.shape[0]
    return matmul(view(x, samples, rows), call("{0}.flatten(1).T", (rows, weight.shape[0]), weight))


def _pooled(node: Node) -> Node | None:
    if isinstance(node, Pool) and node.op == "sum" and all(_lies_within(axis) for axis in node.axes):
        return _pool_of(node.args[0], node)
    return None


def _lies_within(axis: Axis) -> bool:
    return axis.padding == 0 and (axis.out - 1) * axis.stride + axis.kernel <= axis.size


def _pool_of(x: Node, pool: Pool) -> Node | None:
    """Window sums of a convolution are one convolution, with a wider kernel and a longer stride."""
    area = math.prod(axis.size for axis in pool.axes)
    x = x.root
    if x.shape[:2] != pool.shape[:2] or math.prod(x.shape[2:]) != area:
        return None
    if isinstance(x, Conv):
        return _pooled_convolution(x, pool)
    if not isinstance(x, Map) or x.op not in ("add", "sub", "mul"):
        return None
    for at, main in enumerate(x.args):
        other = x.args[1 - at]
        sizes = [*[1] * (len(x.shape) - len(other.shape)), *other.shape]
        if main.size == x.size and math.prod(sizes[2:]) == 1 and (sums := _pool_of(main, pool)):
            count = 1 if x.op == "mul" else math.prod(axis.kernel for axis in pool.axes)
            other = (
                Number((), (), other.value * count) if isinstance(other, Number) else view(other, *sizes[:2], 1) * count
            )
            return apply(x.op, *[view(sums, *pool.shape[:2], -1), other][:: -1 if at else 1])
    return None


def _pooled_convolution(conv: Conv, pool: Pool) -> Node | None:
    x, weight = conv.args
    axes = []
    for dim, (ours, window) in enumerate(zip(conv.axes, pool.axes, strict=True), 2):
        if ours.out != window.size or (ours.transposed and window.stride % ours.stride):
            return None
        # Where each pair of a tap and a place in the window reads, from the window's first input.
        reads = [
            (tap, reach // ours.stride if ours.transposed else reach)
            for tap in range(ours.kernel)
            for place in range(window.kernel)
            for reach in [_reach(ours, tap, place)]
            if not ours.transposed or reach % ours.stride == 0
        ]
        if not reads:
            return None
        lowest, highest = min(at for _, at in reads), max(at for _, at in reads)
        counts = [[float(reads.count((tap, at))) for at in range(lowest, highest + 1)] for tap in range(ours.kernel)]
        shape = (*weight.shape[:dim], highest + 1 - lowest, *weight.shape[dim + 1 :])
        weight = call(
            f"({{0}}.movedim({dim}, -1) @ torch.tensor({counts}, device=device)).movedim(-1, {dim})", shape, weight
        )
        stride = window.stride // ours.stride if ours.transposed else window.stride * ours.stride
        axes.append(Axis(ours.size, window.out, highest + 1 - lowest, stride, -lowest))
    return Conv((x, weight), pool.shape, tuple(axes), conv.groups)


def _reach(axis: Axis, tap: int, out: int) -> int:
    shift = tap * axis.dilation - axis.padding
    return out - shift if axis.transposed else out * axis.stride + shift


def _scaled(node: Node) -> Node | None:
    """A product with a diagonal matrix scales rows or columns."""
    if not _is_whole_product(node) or node.shape[0] > 1:
        return None
    for at, side in enumerate(node.args):
        root = side.root
        if (
            isinstance(root, Call)
            and root.text == "torch.ops.aten.diag_embed.default({0})"
            and root.shape == side.shape[1:]
        ):
            return node.args[1 - at] * view(root.args[0], *((1, -1) if at else (-1, 1)))
    return None


def _chained(node: Node) -> Node | None:
    """Two products with weights, and perhaps a bias between them, are one."""
    if not _is_by_a_weight(node):
        return None
    left, second, bias = node.args[0].root, node.args[1], None
    if isinstance(left, Map) and left.op == "add" and left.args[1].constant and left.args[1].shape == second.shape[1:2]:
        left, bias = left.args[0].root, left.args[1]
    if not _is_by_a_weight(left) or left.shape != node.args[0].shape or left.size != node.args[0].root.size:
        return None
    product = matmul(left.args[0], matmul(left.args[1], second))
    return product if bias is None else product + matmul(view(bias, 1, 1, -1), second)


def _is_whole_product(node: Node) -> bool:
    return isinstance(node, Matmul) and node.lowest is None and node.highest is None


def _is_by_a_weight(node: Node) -> bool:
    return _is_whole_product(node) and node.shape[0] == 1 and node.args[1].constant


_RULES = {
    "sum before the product": _summed,
    "pool folded into the convolution": _pooled,
    "diagonal product as a scaling": _scaled,
    "products of weights joined": _chained,
}
