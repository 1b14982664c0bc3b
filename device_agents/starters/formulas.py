"""Write a kernel's elementwise nodes as statements, in any language that has the primitives."""

from collections.abc import Callable, Collection, Mapping, Sequence

from device_agents.starters.graph import Map, Node

COSTLY = {"div", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid"}


def needed(wanted: Sequence[Node], computed: Collection[Node]) -> list[Map]:
    """Those of the `computed` nodes that `wanted` depend on, in order."""
    found: set[Map] = set()
    waiting = [node.root for node in wanted]
    while waiting:
        if isinstance(node := waiting.pop(), Map) and node in computed and node not in found:
            found.add(node)
            waiting += [arg.root for arg in node.args]
    return sorted(found, key=lambda node: node.serial)


def statements(
    nodes: Sequence[Map], names: Mapping[Node, str], primitives: Mapping[str, str], leaf: Callable[[Node, Node], str]
) -> list[tuple[str, str]]:
    """A name and an expression for each node. `leaf(operand, reader)` gives an operand that is not among them."""
    own = set(nodes)
    return [
        (
            names[node],
            primitives[node.op].format(*(names[a.root] if a.root in own else leaf(a, node) for a in node.args)),
        )
        for node in nodes
    ]
