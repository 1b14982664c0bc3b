"""One key for all candidates that differ only in comments, docstrings and layout.

The two mistakes cost differently: a missed duplicate wastes one measurement, but a false one hides a new kernel. So a
string is normalised only when it clearly holds code.
"""

import ast
import hashlib
import re

from archive.syntax import embedded_python, is_docstring, parse_python, tokens_of

_DEEPEST = 970  # a node counts 3 and a list 2; a deeper tree is hashed as text
_MAY_BE_IDLE = {ast.Pass, ast.Expr}
_C_DIRECTIVE = re.compile(r"\n # (?:include|define|pragma) ")
_C_PROTOTYPE = re.compile(r"[\w\"][^ ]* [^(]+ \( .*\) ; ")


def fingerprint(source: str) -> str:
    """A hash of the candidate's Python and of the C, C++ or Triton in its strings. Never raises."""
    tree = parse_python(source)
    try:
        canonical = "text " + source if tree is None else _canonical(tree)
    except (RecursionError, ValueError):
        canonical = "text " + source
    return hashlib.sha256(canonical.encode(errors="surrogatepass")).hexdigest()[:32]


def _canonical(node: object, depth: int = 0) -> str:
    """Unlike `ast.dump`, this leaves out empty fields, so that a stored fingerprint outlives a Python upgrade."""
    if type(node) is ast.Name:
        return f"Name(id={node.id!r})"
    if type(node) is ast.Constant:
        return repr(_canonical_code(node.value) or node.value) if isinstance(node.value, str) else repr(node.value)
    if type(node) is list:
        return ",".join(
            [_canonical(item, depth + 2) for item in node if type(item) not in _MAY_BE_IDLE or not _is_idle(item)]
        )
    if type(node) is ast.JoinedStr:
        return _canonical_template(node)
    if not isinstance(node, ast.AST):
        return repr(node)
    if depth > _DEEPEST:
        raise RecursionError
    parts = []
    for name in node._fields:
        value = getattr(node, name, None)
        if name != "ctx" and value is not None and value != [] and (text := _canonical(value, depth + 3)):
            parts.append(f"{name}={text}")
    return f"{type(node).__name__}({' '.join(parts)})"


def _is_idle(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Pass) or is_docstring(statement)


def _canonical_template(node: ast.JoinedStr) -> str:
    """An f-string is read whole, with a name in each hole, since a comment may run across the holes."""
    text = "".join(
        str(part.value) if isinstance(part, ast.Constant) else f"_{hashlib.sha256(_encoded(part)).hexdigest()[:16]}_"
        for part in node.values
    )
    return repr(_canonical_code(text) or text)


def _encoded(node: ast.AST) -> bytes:
    return _canonical(node).encode(errors="surrogatepass")


def _canonical_code(text: str) -> str | None:
    if (tree := embedded_python(text)) is not None:
        return "python " + _canonical(tree)
    if ";" not in text and "#" not in text:
        return None
    tokens = " ".join(tokens_of(text)) + " "
    has_function = all(f" {mark} " in tokens for mark in "(){;}")
    is_code = has_function or _C_DIRECTIVE.search(tokens) or _C_PROTOTYPE.fullmatch(tokens)
    return "c " + tokens if is_code else None
