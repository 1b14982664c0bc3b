"""The part of a candidate's Python that can run, given its PARAMS, and the strings that this part uses."""

import ast
import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from archive.syntax import embedded_python, is_docstring, parse_python

_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_LEAVES = {ast.Name, ast.Constant}
_BRANCHES = (ast.If, ast.IfExp)


@dataclass
class LiveCode:
    """`nodes` are those that ModelNew can reach, also inside strings of Python. `texts` are the other strings."""

    params: dict[str, Any] = field(default_factory=dict)
    nodes: list[ast.AST] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)  # such as `softmax` in `lib.softmax(...)`

    @property
    def c_source(self) -> str:
        """The strings that look like C, as one text."""
        return "\n".join(text for text in self.texts if ("{" in text and ";" in text) or "#define" in text)


def live_code(source: str) -> LiveCode:
    """Empty if the source does not parse, unless it is a user's marked file, which may be in C."""
    tree = parse_python(source)
    if tree is None:
        return LiveCode(texts=[source] if "EVOLVE" in source else [])
    code = LiveCode(_params(tree))
    code.nodes = _reachable(tree, code.params)
    strings = [
        node
        for node in code.nodes
        if (type(node) is ast.Constant and type(node.value) is str) or type(node) is ast.JoinedStr
    ]
    for node in sorted(strings, key=lambda node: (node.lineno, node.col_offset)):
        text = _text(node, code.params)
        if (embedded := embedded_python(text)) is not None:
            code.nodes += _reachable(embedded, code.params)
        elif text:
            code.texts.append(text)
    code.attributes = {node.attr for node in code.nodes if type(node) is ast.Attribute}
    return code


def walk(node: ast.AST, params: Mapping[str, Any]) -> Iterator[ast.AST]:
    """Like `ast.walk`, in the order of the text, without docstrings or the branches that `params` rule out."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        if type(node) in _LEAVES:
            continue
        if type(node) is ast.Attribute:
            pending.append(node.value)
            continue
        children: Sequence[ast.AST]
        if isinstance(node, _BRANCHES) and (test := known_value(node.test, params)) is not None:
            taken = node.body if test else node.orelse
            children = taken if isinstance(taken, list) else [taken]
        elif isinstance(node, ast.JoinedStr):
            children = [part for part in node.values if isinstance(part, ast.FormattedValue)]
        else:
            children = _children(node)
        pending += [child for child in reversed(children) if type(child) is not ast.Expr or not is_docstring(child)]


def _children(node: ast.AST) -> list[ast.AST]:
    """A quicker `ast.iter_child_nodes`, which leaves out the nodes for `+`, `Load` and their kin."""
    found: list[ast.AST] = []
    for value in map(vars(node).get, node._fields):
        if isinstance(value, list):
            found += [item for item in value if isinstance(item, ast.AST)]
        elif isinstance(value, ast.AST) and value._fields:
            found.append(value)
    return found


def known_value(node: ast.expr, params: Mapping[str, Any]) -> Any:
    """The value of a constant, a parameter or a simple test of one. None if it is not known."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) | ast.Subscript(ast.Name("PARAMS"), ast.Constant(str(name))):
            return params.get(name)
        case ast.UnaryOp(ast.Not(), operand) if (value := known_value(operand, params)) is not None:
            return not value
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
            sides = known_value(left, params), known_value(right, params)
            with contextlib.suppress(TypeError):
                return None if None in sides else _COMPARISONS[type(comparison)](*sides)
    return None


def highest(*reached: object) -> int:
    """The level of an axis, given what shows each of levels 1 to 3."""
    return max((level for level, evidence in enumerate(reached, 1) if evidence), default=0)


def _params(tree: ast.Module) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name("PARAMS")], ast.Dict() as value) | ast.AnnAssign(
                ast.Name("PARAMS"), _, ast.Dict() as value
            ):
                with contextlib.suppress(ValueError, TypeError):
                    params = {str(name): item for name, item in ast.literal_eval(value).items()}
    return params


def _text(node: ast.Constant | ast.JoinedStr, params: Mapping[str, Any]) -> str:
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    values = (known_value(part.value if isinstance(part, ast.FormattedValue) else part, params) for part in node.values)
    return "".join("unknown" if value is None else str(value) for value in values)


def _reachable(tree: ast.Module, params: Mapping[str, Any]) -> list[ast.AST]:
    """A definition counts once its name is used. With no ModelNew to start from, they all do."""
    definitions: dict[str, list[ast.AST]] = defaultdict(list)
    pending: list[ast.AST] = []
    for statement in tree.body:
        match statement:
            case ast.ClassDef(name, bases):
                definitions[name] += bases
                for member in statement.body:
                    on_demand = isinstance(member, ast.FunctionDef) and not member.name.startswith(("__", "forward"))
                    definitions[f".{member.name}" if on_demand and hasattr(member, "name") else name].append(member)
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                registers = any("torch" in ast.unparse(item) for item in getattr(statement, "decorator_list", ()))
                (pending if registers else definitions[name]).append(statement)
            case _:
                pending.append(statement)
    for name in ["ModelNew"] if "ModelNew" in definitions else list(definitions):
        pending += definitions.pop(name)
    nodes: list[ast.AST] = []
    while pending:
        start = pending.pop()
        for node in () if is_docstring(start) else walk(start, params):
            nodes.append(node)
            if type(node) is ast.Name:
                pending += definitions.pop(node.id, ())
            elif type(node) is ast.Attribute:
                pending += definitions.pop(f".{node.attr}", ())
    return nodes
