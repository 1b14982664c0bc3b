"""Read names, numbers and declarators from tree-sitter's C++ nodes."""

import operator
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tree_sitter import Node

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": lambda a, b: max(-(2**63), min(a * b, 2**63)),
    "/": lambda a, b: a // (b or 1),
    "%": lambda a, b: a % (b or 1),
    "&": operator.and_,
    "|": operator.or_,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
}


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


def integer(literal: str) -> int | None:
    """The value of an integer or Boolean literal."""
    found = re.fullmatch(r"(-?(?:0x[\da-f]{1,16}|\d{1,19}))[ul]*", literal.lower())
    return int(found[1], 16 if "x" in found[1] else 10) if found else {"true": 1, "false": 0}.get(literal)


def child(node: Node | None, name: str) -> Node | None:
    return node.child_by_field_name(name) if node else None


def declarators(node: Node | None) -> Iterator[Node]:
    """From the outermost, such as `*x[4] = ...`, to the name."""
    while node:
        yield node
        inner = node.named_children[0] if node.type == "reference_declarator" and node.named_children else None
        node = child(node, "declarator") or inner


def parameters(function: Node) -> list[Node]:
    lists = [child(part, "parameters") for part in declarators(child(function, "declarator"))]
    return next((found.named_children for found in lists if found), [])


def plain_name(text: str) -> str:
    """Without spaces or template arguments."""
    while ("<" in text or ">>" in text) and (shorter := re.sub(r"<[^<>]*>", "", text.replace(">>", "> >"))) != text:
        text = shorter
    return text.replace(" ", "")


class Declarator(NamedTuple):
    """What `*x[4]` says. `sizes` has one entry for each pair of brackets."""

    name: str
    is_pointer: bool
    sizes: list[Node | None]


def read_declarator(node: Node | None) -> Declarator:
    if node and node.type == "init_declarator":
        node = node.child_by_field_name("declarator") or node
    if node and node.type == "identifier":
        return Declarator(text_of(node), False, [])
    last, is_pointer, sizes = None, False, []
    for last in declarators(node):
        if (shape := last.type) == "array_declarator":
            sizes.append(child(last, "size"))
        is_pointer |= shape == "pointer_declarator"
    return Declarator(text_of(last), is_pointer, sizes)


class Declaration(NamedTuple):
    type_name: str
    is_const: bool
    declared: list[tuple[Node, Node | None]]  # each declarator, with its initial value


def read_declaration(node: Node) -> Declaration:
    is_const = b"const" in (node.text or b"") and any(
        part.type == "type_qualifier" and "const" in text_of(part) for part in node.named_children
    )
    declared = [(part, child(part, "value")) for part in node.children_by_field_name("declarator")]
    return Declaration(text_of(child(node, "type")), is_const, declared)


class Parameter(NamedTuple):
    type_name: str
    declarator: Node | None
    name: str
    is_reference: bool


def read_parameters(function: Node) -> list[Parameter]:
    found = []
    for node in parameters(function):
        declarator = child(node, "declarator")
        name = text_of([node, *declarators(declarator)][-1])
        found.append(Parameter(text_of(child(node, "type")), declarator, name, "&" in text_of(declarator)))
    return found


class Call(NamedTuple):
    """A method's `name` starts with a dot."""

    name: str
    callee: Node | None
    receiver: Node | None
    arguments: list[Node]


def read_call(node: Node) -> Call:
    callee, listed = child(node, "function"), child(node, "arguments")
    receiver = child(callee, "argument")
    name = "." + plain_name(text_of(child(callee, "field"))) if receiver else plain_name(text_of(callee))
    return Call(name, callee, receiver, listed.named_children if listed else [])


def read_binary(node: Node) -> tuple[Node | None, str, Node | None]:
    """The left side, the operator and the right side, also of an assignment."""
    part = node.child_by_field_name
    symbol = part("operator")
    return part("left"), symbol.type if symbol else "", part("right")
