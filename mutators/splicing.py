"""Make a file from code blocks that each hold only a part of it."""

import ast
import re
from collections.abc import Sequence

from mutators.edits import Unusable
from mutators.reply_checks import module_level_names, parse, parse_or_none, unbound_names

_ENTRY_POINT = 'extern "C"'
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.FunctionDef, ast.ClassDef)


def is_cpp(text: str) -> bool:
    """Whether this is C++ with an entry point, as opposed to Python that holds some in a string."""
    return _ENTRY_POINT in text and not re.search(r"^(import|from) \w|^\w+ = r?(\"\"\"|''')", text, re.MULTILINE)


def join_blocks(last: str, earlier: Sequence[str]) -> str:
    """Put in front of `last` those earlier blocks that define what it uses. Drafts and examples are left out."""
    for block in reversed(earlier):
        if not (missing := unbound_names(last)):
            break
        if is_cpp(block) and "SOURCE" in missing:
            last = f"SOURCE = {_literal(block)}\n\n{last}"
        elif (other := parse_or_none(block)) and any(missing & module_level_names(node) for node in other.body):
            last = f"{block}\n\n{last}"
    return last


def splice(parent: str, blocks: Sequence[str]) -> str | None:
    """The parent with its C++ string, or its module-level definitions, replaced. None if no block is such a part."""
    source, used = parent, False
    final_cpp = next((block for block in reversed(blocks) if is_cpp(block)), None)
    for block in blocks:
        if (tree := parse_or_none(source)) is None:
            break
        spliced = _with_cpp(source, tree, block) if block is final_cpp else _with_definitions(source, tree, block)
        if spliced is not None:
            source, used = spliced, True
    if used and final_cpp:
        _check_entry_points(parent, source, final_cpp)
    return source if used else None


def _literal(cpp: str) -> str:
    quotes = next((quotes for quotes in ('"""', "'''") if quotes not in cpp), None)
    return f"r{quotes}\n{cpp}{quotes}" if quotes else repr(cpp)


def _with_cpp(source: str, tree: ast.Module, cpp: str) -> str | None:
    holders = [
        (node, node.targets[0].id)
        for node in tree.body
        if isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Name)
        and isinstance(node.value, ast.Constant)
        and _ENTRY_POINT in str(node.value.value)
    ]
    if len(holders) != 1:
        raise Unusable("The reply holds only C++, and the parent has no single place for it. Send the whole file.")
    node, name = holders[0]
    lines = source.split("\n")
    lines[_span(node)] = [f"{name} = {_literal(cpp)}"]
    return "\n".join(lines)


def _check_entry_points(parent: str, source: str, cpp: str) -> None:
    called = {node.attr for node in ast.walk(parse(source)) if isinstance(node, ast.Attribute)}
    before, after = (set(re.findall(r"\b(?:void|int|int64_t|float|double) (\w+) ?\(", text)) for text in (parent, cpp))
    if lost := sorted(called & before - after):
        raise Unusable(f"The reply holds only C++, which lacks `{lost[0]}` that the Python calls. Send the whole file.")


def _with_definitions(source: str, tree: ast.Module, block: str) -> str | None:
    part = parse_or_none(block)
    if part is None or not all(isinstance(node, _DEFINITIONS) for node in part.body):
        return None
    owners = {name: node for node in tree.body if _defines(node) for name in module_level_names(node)}
    lines, block_lines = source.split("\n"), block.split("\n")
    replacements: dict[ast.stmt, list[str]] = {}
    additions: list[str] = []
    last = None
    for node in part.body:
        text = block_lines[_span(node)]
        old = next((owners[name] for name in sorted(module_level_names(node)) if name in owners), None)
        if old is None or not _defines(node):
            additions += [] if len(text) == 1 and text[0] in lines else text
        elif module_level_names(old) != module_level_names(node) or _methods(old) & {"__init__"} - _methods(node):
            raise Unusable("The reply holds only a part of a definition. Send the whole file, or edits.")
        else:
            replacements[old], additions, last = additions + text, [], old
    if last is None:
        return None
    replacements[last] += additions
    for old in sorted(replacements, key=lambda node: -node.lineno):
        lines[_span(old)] = replacements[old]
    return "\n".join(lines)


def _defines(node: ast.stmt) -> bool:
    return isinstance(node, _DEFINITIONS) and not isinstance(node, ast.Import | ast.ImportFrom)


def _methods(node: ast.stmt) -> set[str]:
    body = node.body if isinstance(node, ast.ClassDef) else []
    return {child.name for child in body if isinstance(child, ast.FunctionDef)}


def _span(node: ast.stmt) -> slice:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return slice(first - 1, node.end_lineno)
