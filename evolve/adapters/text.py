"""What the adapters share: reading JSON, and writing a task's source."""

import ast
import io
import json
import symtable
import tokenize
from collections.abc import Iterable, Mapping
from typing import Any

from device_agents import parsing
from device_agents.declarations import Workload
from device_agents.records import InputError


def from_json(text: str, where: str, first_line: int = 1) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{where}, line {first_line + error.lineno - 1}: not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{where} is nested too deeply, or has too long a number") from None
    if not isinstance(value, dict):
        raise InputError(f"{where}, line {first_line}: expected a JSON object, not {type(value).__name__}")
    return value


def parsed(source: str, where: str) -> ast.Module:
    try:
        return parsing.module(source)
    except SyntaxError as error:
        raise InputError(f"{where}, line {error.lineno}: not valid Python: {error.msg}") from None
    except (ValueError, MemoryError, RecursionError):
        raise InputError(f"{where} cannot be parsed as Python") from None


def global_names(source: str) -> set[str]:
    """Those that it binds or reads."""
    scopes, names = [symtable.symtable(source, "<task>", "exec")], set()
    while scopes:
        scope = scopes.pop()
        names |= {each.get_name() for each in scope.get_symbols() if each.is_global()}
        scopes += scope.get_children()
    return names


def renamed(source: str, names: Mapping[str, str]) -> str:
    """Wherever they stand as names, but not as attributes or in strings."""
    lines, before = source.split("\n"), ""
    found = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        found += [token] if token.type == tokenize.NAME and token.string in names and before != "." else []
        before = token.string
    for token in reversed(found):
        row, column = token.start
        lines[row - 1] = lines[row - 1][:column] + names[token.string] + lines[row - 1][token.end[1] :]
    return "\n".join(lines)


def literal(value: Any) -> str:
    return ast.unparse(_constant(value))


def _constant(value: Any) -> ast.expr:
    """Unlike `repr`, this spells infinity as a literal."""
    if isinstance(value, dict):
        return ast.Dict([*map(_constant, value)], [*map(_constant, value.values())])
    if isinstance(value, list | tuple):
        return (ast.List if isinstance(value, list) else ast.Tuple)([*map(_constant, value)])
    return ast.Constant(value)


def assignments(values: Mapping[str, Any]) -> str:
    return "".join(f"{name} = {literal(value)}\n" for name, value in values.items())


def merged(workloads: Iterable[Workload]) -> list[Workload]:
    """Equal sizes count once. They are searched if any of them was, with the sum of those weights."""
    groups: dict[str, list[Workload]] = {}
    for each in workloads:
        groups.setdefault(each.key, []).append(each)
    chosen = ([each for each in group if not each.held_back] or group for group in groups.values())
    return [Workload(group[0].sizes, sum(each.weight for each in group), group[0].held_back) for group in chosen]


def listing(workloads: Iterable[Workload]) -> str:
    return "WORKLOADS = [\n" + "".join(f"    {literal(vars(each))},\n" for each in workloads) + "]\n"
