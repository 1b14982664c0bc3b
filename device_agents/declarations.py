"""What a task says of itself in module-level literals, read without running it. Standard library only."""

import ast
import difflib
import hashlib
import math
import re
from dataclasses import dataclass, field
from typing import Any

from device_agents import parsing

MOST_WORKLOADS, MOST_SEARCHED = 64, 8
_HELD_BACK_EVERY = 4
_WORKLOAD_KEYS = ("sizes", "weight", "held_back")
_MARKER = re.compile(r"^\W*(?:EVOLVE-BLOCK-(START|END)|\[EVOLVE_(START|END)\])\W*$", re.IGNORECASE)


def assigns(statement: ast.stmt, name: str) -> bool:
    match statement:
        case ast.Assign([ast.Name(target)]) | ast.AnnAssign(ast.Name(target), _, ast.expr()):
            return target == name
    return False


def _require_no_other_change(source: str, name: str, plain: list[ast.stmt]) -> None:
    for node in ast.walk(parsing.module(source)) if name in source else ():
        match node:
            case ast.Name(id, ast.Store()) | ast.Attribute(ast.Name(id), "append" | "extend" | "insert"):
                if id == name and all(node.lineno != each.lineno for each in plain):
                    raise ValueError(f"line {node.lineno}: {name} must be written out as a literal, in one statement")


def declared(source: str, name: str) -> Any:
    """None if it is not assigned. Raises ValueError if it is no literal."""
    found: list[Any] = [each for each in parsing.module(source).body if assigns(each, name)] if name in source else []
    if name == "WORKLOADS":
        _require_no_other_change(source, name, found)
    try:
        return parsing.literal(found[-1].value) if found else None
    except (ValueError, TypeError):
        raise ValueError(f"line {found[-1].lineno}: {name} must be written out as a literal") from None


@dataclass(frozen=True)
class Workload:
    """`sizes` are values for the task's constants. One that is `held_back` is kept from the model and from fitness."""

    sizes: dict[str, Any]
    weight: float = 1.0
    held_back: bool = False

    @property
    def label(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self.sizes.items() if len(repr(value)) <= 40)
        return ", ".join(shown) or "its own sizes"

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(sorted(self.sizes.items())).encode()).hexdigest()[:12]

    @property
    def bulk(self) -> int:
        """A rough order of size."""
        parts = [n for value in self.sizes.values() for n in (value if isinstance(value, tuple | list) else [value])]
        return math.prod(n for n in parts if type(n) is int and n > 0)


def workloads_in(source: str) -> tuple[Workload, ...]:
    """Raises ValueError. If no entry says whether it is held back, one in four is."""
    entries = declared(source, "WORKLOADS") or []
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError('WORKLOADS must be a list such as [{"sizes": {"rows": 64}, "weight": 3}]')
    if len(entries) > MOST_WORKLOADS:
        raise ValueError(f"WORKLOADS has {len(entries):,} entries, and the limit is {MOST_WORKLOADS}")
    stated = any("held_back" in entry for entry in entries) or len(entries) < _HELD_BACK_EVERY
    found = tuple(
        _workload(entry, f"WORKLOADS[{at}]", not stated and at % _HELD_BACK_EVERY == 2)
        for at, entry in enumerate(entries)
    )
    if found and not 0 < (searched := sum(not each.held_back for each in found)) <= MOST_SEARCHED:
        raise ValueError(
            f'from 1 to {MOST_SEARCHED} of WORKLOADS can be searched, not {searched}; give the rest "held_back": True'
        )
    return found


def _workload(entry: dict[Any, Any], where: str, held_back: bool) -> Workload:
    for key in entry.keys() - set(_WORKLOAD_KEYS):
        nearest = difflib.get_close_matches(str(key).lower(), _WORKLOAD_KEYS, 1)
        advice = f'did you mean "{nearest[0]}"?' if nearest else f'a constant goes in "sizes": {{"{key}": ...}}'
        raise ValueError(f'unknown key "{key}" in {where}; {advice}')
    each = Workload(entry.get("sizes", {}), entry.get("weight", 1.0), entry.get("held_back", held_back))
    if not isinstance(each.sizes, dict) or not all(isinstance(name, str) for name in each.sizes):
        raise ValueError(f'{where}["sizes"] must be a dictionary of constants, such as {{"rows": 64}}')
    if type(each.weight) not in (int, float) or not 0 < each.weight < math.inf:
        raise ValueError(f'{where}["weight"] must be a number above zero, not {each.weight!r}')
    if not isinstance(each.held_back, bool):
        raise ValueError(f'{where}["held_back"] must be True or False, not {each.held_back!r}')
    return each


def has_markers(text: str) -> bool:
    return any(map(_MARKER.match, text.split("\n")))


def regions(text: str) -> list[str]:
    """Fixed text with its markers, and the editable text between them, by turns. Raises ValueError."""
    found: list[list[str]] = [[]]
    for number, line in enumerate(text.split("\n"), 1):
        marker, inside = _MARKER.match(line), len(found) % 2 == 0
        if marker and ((marker[1] or marker[2]).upper() == "END") != inside:
            raise ValueError(f"line {number}: {'a block starts within another' if inside else 'no block is open here'}")
        if marker and inside:
            found.append([])
        found[-1].append(line + "\n")
        if marker and not inside:
            found.append([])
    if len(found) % 2 == 0:
        raise ValueError("the last block has no end marker")
    found[-1][-1] = found[-1][-1][:-1]
    return ["".join(lines) for lines in found]


@dataclass(frozen=True)
class Harness:
    """A user's marked `source`, which is saved as `file` beside `files`, and the shell commands that judge it."""

    file: str
    source: str
    test: str
    timing: str
    build: str = ""
    files: dict[str, str] = field(default_factory=dict)

    def trespass(self, candidate: str) -> str | None:
        """What it has changed outside the markers, if anything."""
        try:
            ours, theirs = regions(candidate)[::2], regions(self.source)[::2]
        except ValueError as error:
            return f"the markers are broken: {error}"
        if len(ours) != len(theirs):
            return f"the file has {len(theirs) - 1} marked blocks, and this has {len(ours) - 1}; keep every marker"
        for new, old in zip(ours, theirs, strict=True):
            if changes := [line for line in difflib.unified_diff(_lines(old), _lines(new), n=0) if line[0] in "+-"][2:]:
                return "only the text between the markers may change, and this is outside them:\n" + changes[0][:200]
        return None

    def filled_with(self, parent: str, text: str) -> str:
        """`text` may be a whole file, the marked blocks alone, or the inside of the only one."""
        try:
            old, new = regions(parent), regions(text)
        except ValueError:
            return text
        if len(new) == 1 and len(old) == 3:
            new = ["", text.rstrip("\n") + "\n", ""]
        if len(new) != len(old) or not all(_MARKER.match(line) for fixed in new[::2] for line in _lines(fixed)):
            return text
        return "".join(new[at] if at % 2 else old[at] for at in range(len(old)))


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.split("\n") if line.strip()]
