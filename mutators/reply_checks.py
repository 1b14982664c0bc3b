"""The checks that a file must pass before any device time is spent on it. Nothing here runs the file."""

import ast
import builtins
import re
import warnings
from typing import Any

from device_agents import parsing
from mutators.edits import Unusable
from mutators.reply_parts import is_marker

MAX_SOURCE_BYTES = 1_000_000

_DOTS = r"(?:\.\.\.|…)"
_KEPT = r"(?:unchanged|(?:the )?same(?: as \w+)?|as (?:before|above)|omitted|goes here)"
_CODE = r"(?:code|file|source|kernels?|class|functions?|methods?|implementation)"
_ELISION = re.compile(
    rf"{_DOTS} ?(?:(?:#|//).*)?"
    rf"|\w+ = (?:r?\"\"\" ?{_DOTS} ?\"\"\"|{_DOTS})(?: *#.*)?"
    rf"|(?:(?:#|//|/\*) ?)?[(\[<]?{_DOTS}.*\b(?:{_KEPT}|existing|previous|rest of the {_CODE})\b.*"
    rf"|(?:#|//|/\*)[ (\[<]*(?:(?:the )?(?:rest|remainder)(?: of (?:the )?{_CODE})?"
    rf"|(?:existing|previous|other) {_CODE})"
    rf"(?: (?:is|are|stays?|remains?))?(?: {_KEPT}| ?{_DOTS})[ .…)\]>*/]*"
    rf"|(?:#|//|/\*)[ (\[<]*(?:the )?rest of (?:the )?(?:code|file)[ .…)\]>*/]*",
    re.I,
)
_BUILT_IN = {*dir(builtins), "__file__"}
_BIND_NOTHING = {ast.Attribute, ast.Call, ast.BinOp, ast.Assign, ast.Subscript, ast.Tuple}  # the commonest
_WITHOUT_NAMES = {"ctx", "op", "ops", "attr", "name", "type_comment"}
_FIELDS = {
    kind: [name for name in kind._fields if name not in _WITHOUT_NAMES]
    for kind in vars(ast).values()
    if isinstance(kind, type) and issubclass(kind, ast.AST) and kind is not ast.Constant
}
"""For each type of node, the fields under which a name may be read or bound."""


def check_candidate(source: str, parent: str | None) -> str:
    """Return `source`, or raise Unusable with what is wrong with it."""
    check_size(source)
    written = source.split("\n")
    inherited = set(map(str.strip, (parent or "").split("\n")))
    new = [(number, line) for number, line in enumerate(map(str.strip, written), 1) if line not in inherited]
    for number, line in new:
        if len(line) < 200 and (line[:1] in "#/" or "..." in line or "…" in line) and _ELISION.fullmatch(line):
            raise Unusable(f"Line {number} leaves code out: `{line}`. Write the code in full, or send edits.")
    tree = parse(source)
    for number, line in new:
        if is_marker(written[number - 1]):
            raise Unusable(f"Line {number} of the file is a stray edit marker: `{line}`.")
    if not defines_model(tree):
        raise Unusable("The file does not define the class `ModelNew` at module level.")
    if "Model" in unbound_names(source):
        raise Unusable("The file uses `Model`, which is not in scope. Derive `ModelNew` from `nn.Module`.")
    return source


def check_size(source: str) -> None:
    if len(source) > MAX_SOURCE_BYTES or len(source.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise Unusable(f"The file is larger than the limit of {MAX_SOURCE_BYTES:,} bytes.")


@parsing.remembered(16, parsing.LONGEST_SHARED)
def parse(source: str) -> ast.Module:
    """Raises Unusable for anything that Python would not compile. The tree is shared, so it must not be changed."""
    check_size(source)
    try:
        tree = parsing.shared_module(source)
        with warnings.catch_warnings(action="ignore"):
            try:
                compile(tree, "candidate.py", "exec", dont_inherit=True)
            except RecursionError:  # text may be nested more deeply than a tree
                compile(source, "candidate.py", "exec", dont_inherit=True)
        return tree
    except SyntaxError as error:
        lines = source.split("\n")
        place = f" at line {error.lineno}:\n{lines[min(error.lineno, len(lines)) - 1][:300]}" if error.lineno else "."
        raise Unusable(f"The file is not valid Python: {error.msg[:300]}{place}") from None
    except ValueError:
        raise Unusable("The file holds a NUL byte or a character that is not valid Unicode.") from None
    except (RecursionError, MemoryError):
        raise Unusable("The file is nested too deeply for Python to compile.") from None


def parse_or_none(source: str) -> ast.Module | None:
    try:
        return parse(source)
    except Unusable:
        return None


def defines_model(tree: ast.Module) -> bool:
    return any("ModelNew" in module_level_names(statement) for statement in reversed(tree.body))


def module_level_names(statement: ast.stmt) -> set[str]:
    """The names that a statement binds in the module, also under `if`, `try` and `with`."""
    names: set[str] = set()
    pending: list[ast.AST] = [statement]
    while pending:
        node = pending.pop()
        names.update(filter(None, [_name_bound_by(node)]))
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.comprehension):
            pending += ast.iter_child_nodes(node)
    return names


@parsing.remembered(16, parsing.LONGEST_SHARED)
def unbound_names(source: str) -> frozenset[str]:
    """Names that the file reads and binds nowhere, in any scope. Empty if it may bind names unseen, or is not valid."""
    read: set[str] = set()
    bound: set[str | None] = set()
    nodes: list[Any] = [parse_or_none(source)]
    for node in nodes:
        if type(node) is ast.Name and type(node.ctx) is ast.Load:
            read.add(node.id)
        elif type(node) is list:
            nodes += node
        elif (fields := _FIELDS.get(type(node))) is not None:
            if type(node) not in _BIND_NOTHING:
                bound.add(_name_bound_by(node))
            for name in fields:
                nodes.append(getattr(node, name, None))
    if "*" in bound or read & {"exec", "globals"}:
        return frozenset()
    return frozenset(read - bound - _BUILT_IN)


def _name_bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(ctx=ast.Store()):
            return node.id
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.arg():
            return node.arg
    return getattr(node, "name", None)
