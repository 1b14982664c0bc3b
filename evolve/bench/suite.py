"""Read a suite: a JSON list of task files, each with the constants to replace in it."""

import difflib
import json
import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from device_agents.constants import constants
from device_agents.records import InputError, Task
from evolve.sources import read_source
from evolve.tasks import load_task, parse_sets

_KEYS = ("task", "set")
_EXAMPLE = '{"task": "level1/23_Softmax.py", "set": {"dim": "1536"}}'


class _Object(tuple[tuple[str, Any], ...]):
    """A JSON object's pairs, of which a dictionary would silently drop one that is given twice."""


@dataclass(frozen=True)
class Entry:
    """`path` is under the tasks' folder. `name` adds the sizes to it, where the suite has that file more than once."""

    name: str
    path: str
    sets: dict[str, object]
    place: str  # in the suite, for errors

    def load(self, root: Path) -> Task:
        """Raises InputError."""
        known = constants(load_task(root / self.path).source)
        sets: dict[str, object] = {}
        for name, value in self.sets.items():
            alike = [each for each in known if each.lower() == name.lower()]
            name = alike[0] if len(alike) == 1 else name
            if name in sets:
                raise InputError(f'{self.place}: "{name}" is set twice')
            # JSON has no tuples, and a task may add this one to another.
            sets[name] = tuple(value) if isinstance(value, list) and isinstance(known.get(name), tuple) else value
        return load_task(root / self.path, sets)


def read_suite(file: Path) -> list[Entry]:
    """Raises InputError, which names the line or the entry. No task file is opened."""
    label = f"suite {file}"
    try:
        items = json.loads(read_source(file, "suite"), object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        raise InputError(f"{label}, line {error.lineno}, column {error.colno}: not JSON: {_cause(error)}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{label} is nested too deeply, or holds a number that is too long") from None
    if not isinstance(items, list) or not items:
        raise InputError(f"{label} must be a list of one or more entries, such as [{_EXAMPLE}]")
    places = [f"{label}, entry {number}" for number in range(1, len(items) + 1)]
    read = [_entry(item, place) for item, place in zip(items, places, strict=True)]
    versions: dict[str, dict[str, int]] = {}
    for at, (path, sets) in enumerate(read):
        if (first := versions.setdefault(path, {}).setdefault(_spelt(sets), at)) != at:
            raise InputError(f"{places[at]}: {path} is also entry {first + 1}, with the same sizes; remove one")
    return [
        Entry(path.removesuffix(".py") + f" ({_spelt(sets)})" * bool(sets and versions[path].keys() - {_spelt(sets)}),
              path, sets, place)
        for (path, sets), place in zip(read, places, strict=True)
    ]  # fmt: skip


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if "escape" in error.msg:
        return r"a lone backslash; write a path with / or \\"
    if before.endswith(",") and after.startswith(("]", "}")):
        return "remove the comma before this bracket"
    if after.startswith(("#", "//", "/*", "```")):
        return "it allows no comments or Markdown fences; remove this one"
    return error.msg if error.doc.strip() else "the file is empty"


def _spelt(sets: dict[str, object]) -> str:
    return ", ".join(f"{name}={sets[name]!r}" for name in sorted(sets))


def _entry(item: Any, place: str) -> tuple[str, dict[str, object]]:
    if not isinstance(item, _Object):
        raise InputError(f"{place} must be an object, such as {_EXAMPLE}")
    fields = _once([(key.strip().lower(), value) for key, value in item], place)
    for key in fields:
        if key not in _KEYS:
            close = difflib.get_close_matches(key, _KEYS, n=1)
            advice = f'did you mean "{close[0]}"?' if close else 'the keys are "task" and "set"'
            raise InputError(f'{place}: unknown key "{key:.60}"; {advice}')
    path, given = fields.get("task"), fields.get("set")
    if not isinstance(path, str) or not path.strip():
        raise InputError(f'{place} needs "task", the path of a file, as in {_EXAMPLE}')
    if not path.strip().isprintable():
        raise InputError(rf"{place}: the path {path!r:.100} holds a control character; write a path with / or \\")
    if given is not None and not isinstance(given, _Object):
        raise InputError(f'{place}: "set" must be an object, as in {_EXAMPLE}')
    sets: dict[str, object] = {}
    for name, value in _once([(key.strip(), value) for key, value in given or ()], place).items():
        if not name.isidentifier():
            raise InputError(f'{place}: "{name:.60}" in "set" is not the name of a constant')
        try:
            sets |= parse_sets([f"{name}={value if isinstance(value, str) else repr(_plain(value))}"])
        except (InputError, RecursionError) as error:
            raise InputError(f"{place}: {str(error).removeprefix('--'):.300}") from None
    return posixpath.normpath(path.strip().replace("\\", "/")), sets


def _once(pairs: Sequence[tuple[str, Any]], place: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f'{place}: the key "{key:.60}" is given twice')
        found[key] = value
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, _Object):
        return {key: _plain(each) for key, each in value}
    return [*map(_plain, value)] if isinstance(value, list) else value


def tasks_folder(given: Path, entries: Sequence[Entry]) -> Path:
    """`given`, or the KernelBench/ folder of that checkout. Raises InputError if neither has any of the tasks."""
    given = Path(os.path.expanduser(given))
    if not os.path.isdir(given):
        raise InputError(f"--tasks {given} is not a folder")
    held = {root: sum(os.path.exists(root / each.path) for each in entries) for root in (given, given / "KernelBench")}
    if not any(held.values()):
        raise InputError(f"--tasks {given} holds none of the suite's tasks, of which the first is {entries[0].path}")
    return max(held, key=held.__getitem__)


def chosen(entries: Sequence[Entry], only: Sequence[str], every: int = 1) -> list[Entry]:
    """Those whose path or name holds one of `only`, in any case, and of these each `every`th from the first."""

    def holds(entry: Entry, text: str) -> bool:
        return text.strip().replace("\\", "/").lower() in f"{entry.path}\n{entry.name}".lower()

    for text in only:
        if not any(holds(entry, text) for entry in entries):
            raise InputError(f'--only: no task has "{text}" in its path, which reads like {entries[0].path}')
    return [entry for entry in entries if not only or any(holds(entry, text) for text in only)][::every]
