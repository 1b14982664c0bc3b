"""Give every core a share of a reduction that has few results."""

import math

from device_agents.starters import graph
from device_agents.starters.graph import Node, Reduce, Span

_PIECES_PER_CORE = 8
_SHORTEST_PIECE = 4096
_COLUMNS_PER_CORE = 1024


def split(node: Node, cores: int) -> Node | None:
    """The same reduction, done in pieces and then over the pieces."""
    if not isinstance(node, Reduce) or node.op in ("mean", "variance"):
        return None
    outer, along, inner = node.span
    if outer * math.ceil(inner / _COLUMNS_PER_CORE) >= cores:
        return None
    most = min(_PIECES_PER_CORE * cores, along * inner // _SHORTEST_PIECE, along // 2)
    pieces = next((count for count in range(most, 1, -1) if along % count == 0), None)
    if pieces is None:
        return None
    partial = Reduce(node.args, (outer, pieces, inner), node.op, Span(outer * pieces, along // pieces, inner))
    return graph.reduce(node.op, partial, [1])
