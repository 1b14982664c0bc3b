"""Group the graph's nodes into kernels. Each takes a run of consecutive nodes, so no order between them is broken."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from device_agents.starters import access
from device_agents.starters.access import Loops, Pattern
from device_agents.starters.graph import (
    Argument,
    Call,
    Conv,
    Map,
    Node,
    Number,
    Pool,
    Reduce,
    Scan,
    Span,
    Transpose,
    View,
    ordered,
)

_MOST_NODES = 200  # in one kernel


@dataclass
class Stage:
    """One kernel. `outputs` are those of its nodes that something else needs."""

    nodes: list[Node]
    outputs: list[Node] = field(default_factory=list)

    def reads(self) -> list[tuple[Node, Node]]:
        """Each operand that comes from memory, with the node that reads it."""
        own = set(self.nodes)
        return [
            (arg, node)
            for node in self.nodes
            for arg in node.args
            if arg.root not in own and not isinstance(arg, Number)
        ]

    @property
    def inputs(self) -> list[Node]:
        return list(dict.fromkeys(arg.root for arg, _ in self.reads()))

    def takes(self, node: Node) -> bool:
        raise NotImplementedError


def pattern_of(arg: Node, reader: Node) -> Pattern:
    return access.pattern(arg.shape, reader.shape if isinstance(reader, Map) else arg.shape)


class Headed(Stage):
    """A template, such as a product or a convolution, and the elementwise nodes that it applies to its results."""

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def loops(self) -> Loops:
        """Templates give their results by row or plane, `i`, and by place within it, `j`."""
        inner = math.prod(self.head.shape[2:]) if isinstance(self.head, Conv | Pool) else self.head.shape[-1]
        return [("i", self.head.size // inner), ("j", inner)]

    def takes(self, node: Node) -> bool:
        if not isinstance(node, Map) or node.size != self.head.size or isinstance(self.head, Transpose):
            return False
        patterns, inner = [pattern_of(arg, node) for arg in node.args], self.loops[-1][1]
        return access.run_length(patterns, inner) == inner and all(
            access.terms(p, self.loops) is not None for p in patterns
        )


class Sweep(Stage):
    """Elementwise nodes, and reductions or one scan over the same span: softmax, a norm, a loss.

    A node is either full, with a value for each element, or reduced, with one for each row or column.
    """

    @property
    def size(self) -> int:
        first = self.nodes[0]
        return first.args[0].size if isinstance(first, Reduce) else first.size

    @property
    def span(self) -> Span:
        """With nothing to reduce, it is all one row of columns."""
        return next((node.span for node in self.nodes if isinstance(node, Reduce | Scan)), Span(1, 1, self.size))

    @property
    def along_rows(self) -> bool:
        """Whether vectors run along the reduced dimension. Otherwise they run across it."""
        return self.span.inner == 1 and self.span.along > 1

    def is_full(self, node: Node) -> bool:
        return node.size == self.size

    def loops(self, full: bool = True, samples: int = 1) -> Loops:
        """`j` is the vector loop, and `r` is reduced. The first loop's extent is a multiple of `samples`."""
        outer, along, inner = self.span
        patterns = [
            pattern_of(arg, node) for arg, node in self.reads() if self._reads_in_full(node) or not self.along_rows
        ]
        if self.along_rows:
            length = access.run_length(patterns, along)
            return [("o", outer), *([("r", along // length), ("j", length)] if full else [])]
        length = access.run_length(patterns, inner // samples if along == 1 else inner)
        if along == 1:
            return [("o", inner // length), ("j", length)]
        return [("o", outer), *([("r", along)] if full else []), ("i", inner // length), ("j", length)]

    def _reads_in_full(self, node: Node) -> bool:
        return isinstance(node, Reduce) or self.is_full(node)

    def takes(self, node: Node) -> bool:
        if not isinstance(node, Map | Reduce | Scan) or isinstance(self.nodes[-1], Scan):
            return False
        wider = Sweep([*self.nodes, node])
        span = wider.span
        if isinstance(node, Reduce | Scan):
            if node.span != span or node.args[0].size != self.size:
                return False
        elif node.size not in (self.size, self.size // span.along):
            return False
        for arg in (arg for arg in node.args if arg.root in self.nodes):
            broadcast = isinstance(node, Map) and pattern_of(arg, node) == access.reduced(span)
            if self.is_full(arg) != self._reads_in_full(node) and not broadcast:
                return False
        return wider.can_index()

    def can_index(self, samples: int = 1) -> bool:
        loops = {full: self.loops(full, samples) for full in (True, False)}
        return all(access.terms(pattern_of(a, n), loops[self._reads_in_full(n)]) is not None for a, n in self.reads())


def partition(outputs: Sequence[Node]) -> list[Stage | Call]:
    """The steps that each call takes, in order. Constants are not among them."""
    nodes = [n for n in ordered(outputs) if not n.constant and not isinstance(n, View | Argument)]
    steps: list[Stage | Call] = []
    for node in nodes:
        last = steps[-1] if steps else None
        if isinstance(node, Call):
            steps.append(node)
        elif isinstance(last, Stage) and len(last.nodes) < _MOST_NODES and last.takes(node):
            last.nodes.append(node)
        else:
            steps.append(Sweep([node]) if isinstance(node, Map | Reduce | Scan) else Headed([node]))
    readers = collections.defaultdict(set)
    for node in nodes:
        for arg in node.args:
            readers[arg.root].add(node)
    returned = {node.root for node in outputs}
    for stage in (step for step in steps if isinstance(step, Stage)):
        stage.outputs = [node for node in stage.nodes if node in returned or readers[node] - set(stage.nodes)]
    return steps
