"""Read YAML into a pydantic model, with errors that name the line and the nearest key."""

import difflib
import re
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic
import yaml

from device_agents.records import InputError

_API_KEY = re.compile(r"api[-_ ]?key", re.IGNORECASE)

_Location = tuple[str | int, ...]
_Model = typing.TypeVar("_Model", bound=pydantic.BaseModel)


def validated(root: type[_Model], text: str, name: str, context: dict[str, Any]) -> _Model:
    """`text`, which is the file `name`, as a `root`. Raises InputError, in one line."""
    data, lines = _parse(text, name)
    try:
        return root.model_validate({} if data is None else data, context=context)
    except pydantic.ValidationError as refusal:
        # A misspelt key also shows as a missing one, and the misspelling is the better clue.
        error = min(refusal.errors(), key=lambda e: (e["type"] == "missing", _line_of(e["loc"], lines)))
        raise InputError(f"{name}, line {_line_of(error['loc'], lines)}: {_explain(error, root)}") from None


def _parse(text: str, name: str) -> tuple[Any, dict[_Location, int]]:
    """The file's data, and the line of each key. No error quotes the text, which might hold a secret."""
    lines: dict[_Location, int] = {}
    try:
        _index(yaml.compose(text, yaml.SafeLoader), (), lines, name, set())
        return yaml.safe_load(text), lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"not valid YAML: {error.problem}"
        if "\t" in "".join(text.split("\n")[line - 1 : line]):
            problem = "YAML does not allow a tab here; use spaces"
        raise InputError(f"{name}, line {line}: {problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None


def _index(node: yaml.Node | None, location: _Location, lines: dict[_Location, int], name: str, seen: set[int]) -> None:
    if id(node) in seen:  # an alias, which may hold itself
        return
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            lines[*location, position] = item.start_mark.line + 1
            _index(item, (*location, position), lines, name, seen)
    elif isinstance(node, yaml.MappingNode):
        for key_node, value in node.value:
            key, line = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?", key_node.start_mark.line + 1
            if _API_KEY.search(key):
                raise InputError(
                    f"{name}, line {line}: API keys do not belong in this file; remove it, and set the provider's"
                    " environment variable, such as OPENAI_API_KEY or ANTHROPIC_API_KEY"
                )
            if first := lines.get((*location, key)):
                raise InputError(f'{name}, line {line}: duplicate key "{key}"{_within(location)}; see line {first}')
            lines[*location, key] = line
            _index(value, (*location, key), lines, name, seen)


def _line_of(location: _Location, lines: Mapping[_Location, int]) -> int:
    return next((lines[location[:end]] for end in range(len(location), 0, -1) if location[:end] in lines), 1)


def _dotted(location: _Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def _within(location: _Location) -> str:
    return f" in {_dotted(location)}" if location else ""


def _sections(kind: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """The path and the keys of each section in `kind`, outermost first. The entries of a list share its path."""
    if fields := getattr(kind, "model_fields", None):
        yield path, list(fields)
        for key, field in fields.items():
            yield from _sections(field.annotation, (*path, key))
    for inner in typing.get_args(kind):
        yield from _sections(inner, path)


def _keys(location: _Location, root: type) -> list[str]:
    return dict(_sections(root))[tuple(part for part in location if isinstance(part, str))]


def _explain(error: Mapping[str, Any], root: type) -> str:
    location, kind, value = error["loc"], error["type"], error["input"]
    if kind in ("extra_forbidden", "invalid_key"):
        key, section = str(location[-1]), location[:-1]
        return f'unknown key "{key}"{_within(section)}; {_suggest(key, section, root)}'
    if kind == "missing":
        return f'{_dotted(location[:-1])} needs the key "{location[-1]}"'
    if kind == "model_type":
        keys = ", ".join(_keys(location, root))
        return f"{_dotted(location) or 'the file'} must hold `key: value` lines, for {keys}"
    if kind == "tuple_type":
        return f'{_dotted(location)} must be a list, with "- " before each entry'
    expected = "expected a path" if kind == "path_type" else error["msg"].removeprefix("Value error, ")
    expected = re.sub(r", unable to .*|, got a .*", "", expected.replace("Input should be", "expected"))
    if kind == "value_error" and isinstance(value, list | dict) and not expected.startswith("expected"):
        return f"{_dotted(location)}: {expected}"
    got = "a list" if isinstance(value, list) else "a mapping" if isinstance(value, dict) else f"{value!r:.60}"
    return f"{_dotted(location)}: {expected}; got {got}"


def _suggest(key: str, section: _Location, root: type) -> str:
    here = _keys(section, root)
    homes = [path for path, keys in _sections(root) if key in keys]
    if close := difflib.get_close_matches(key.lower(), here, n=1, cutoff=0.8 if any(homes) else 0.6):
        return f'did you mean "{close[0]}"?'
    if outer := [".".join(path) for path in homes if path and path[:-1] not in filter(None, homes)]:
        return f"it belongs under {' or '.join(outer)}"
    return "it belongs at the top level" if homes else f"the keys are {', '.join(here)}"
