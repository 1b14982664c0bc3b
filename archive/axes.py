"""One axis of the grid: a figure, and the edges that cut it into levels. It is data, and never code."""

import bisect
import dataclasses
import difflib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from archive.descriptors import AXES, figures, levels
from archive.descriptors.counting import occurrences
from archive.records import Levels
from device_agents.records import Measurement

MOST_LEVELS = 16
_MOST_TEXTS = 32
_LONGEST_TEXT = 200
_LARGEST_EDGE = 1e30
_KEYS = ("name", "of", "count", "edges", "labels")
_FIGURES = (*AXES, *figures.MEASURED, "lines")
_FAMILIES = (figures.PARAMETER, figures.COUNTER)


@dataclasses.dataclass(frozen=True)
class Axis:
    """The figure is `of`, or else how often the texts in `count` occur. `labels` word each level for a prompt."""

    name: str
    of: str
    edges: tuple[float, ...]
    count: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return len(self.edges) + 1

    @property
    def measured(self) -> bool:
        return figures.is_measured(self.of)

    def level(self, source: str, measurement: Measurement | None, parsed: Levels | None = None) -> int:
        """How many edges the figure reaches; 0 if there is no such figure. `parsed` saves parsing the source."""
        if self.of in AXES:
            value = getattr(parsed or levels(source), self.of)
        else:
            value = occurrences(source, self.count) if self.count else figures.figure(self.of, source, measurement)
        return 0 if value is None else bisect.bisect_right(self.edges, value)

    def to_dict(self) -> dict[str, Any]:
        """All that `axis_from` needs, so that an archive does not depend on the built-in edges of the day."""
        return {key: list(v) if isinstance(v, tuple) else v for key in _KEYS if (v := getattr(self, key))}


BUILT_IN = {
    axis.name: axis
    for axis in (
        *(Axis(name, name, (1, 2, 3)) for name in AXES),
        Axis("roofline", "roofline_share", (0.1, 0.3, 0.6)),
        Axis("launches", "launches", (2, 3, 5)),
        Axis("registers", "registers", (33, 65, 129)),  # past each, a multiprocessor holds fewer threads
        Axis("occupancy", "occupancy", (0.25, 0.5, 0.75)),
    )
}


def axis_from(spec: str | Mapping[str, Any] | Axis) -> Axis:
    """A built-in's name, or a definition as farm.yaml has it. Raises ValueError, which names the cause."""
    if isinstance(spec, Axis):
        return spec
    if isinstance(spec, str):
        spec = {"name": spec}
    if not isinstance(spec, Mapping):
        raise ValueError("an axis is a built-in's name, or a mapping such as {name: size, of: lines, edges: [50, 100]}")
    given = {str(key).strip().lower(): value for key, value in spec.items() if value is not None}
    for key in given:
        if key not in _KEYS:
            raise ValueError(f'unknown key "{key:.40}" in an axis; {_nearest(key, _KEYS)}')
    name = given.get("name")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w .-]{0,39}", name := name.strip().lower()):
        raise ValueError("an axis needs a name of up to 40 letters, digits, spaces, dots and dashes")
    if name not in BUILT_IN and not given.keys() & {"of", "count"}:
        own = f'One of your own needs "of" or "count", and "edges", as in {{name: {name}, of: lines, edges: [50]}}'
        raise ValueError(f'unknown axis "{name}"; {_nearest(name, BUILT_IN)} {own}')
    try:
        return _defined(name, given)
    except ValueError as error:
        raise ValueError(f'axis "{name}": {error}') from None


def _defined(name: str, given: Mapping[str, Any]) -> Axis:
    if "of" in given and "count" in given:
        raise ValueError('it takes "of" or "count", not both')
    count = _texts(given["count"], "count") if "count" in given else ()
    of = "" if count else _figure(given["of"]) if "of" in given else BUILT_IN[name].of
    usual = next((axis.edges for axis in BUILT_IN.values() if axis.of == of), None)
    edges = _edges(given.get("edges", usual))
    if of in AXES and not set(edges) <= {1, 2, 3}:
        raise ValueError(f"{of} runs from 0 to 3, so its edges are among 1, 2 and 3")
    labels = _texts(given["labels"], "labels") if "labels" in given else ()
    if labels and len(labels) != len(edges) + 1:
        raise ValueError(f"its edges make {len(edges) + 1} levels, so it needs as many labels, and not {len(labels)}")
    return Axis(name, of, edges, count, labels)


def _figure(given: object) -> str:
    family, dot, member = (given if isinstance(given, str) else "").strip().partition(".")
    name = family.lower() + dot + member
    if name in _FIGURES or (name.startswith(_FAMILIES) and 0 < len(member) <= _LONGEST_TEXT and member.isprintable()):
        return name
    known = [*_FIGURES, *(f"{each}NAME" for each in _FAMILIES)]
    raise ValueError(f"unknown figure {name!r:.60}; {_nearest(name, known)}")


def _edges(given: object) -> tuple[float, ...]:
    values = given if isinstance(given, list | tuple) else [given]
    if given is None or not 0 < len(values) < MOST_LEVELS:
        raise ValueError(f'"edges" must list 1 to {MOST_LEVELS - 1} numbers, at each of which a new level starts')
    edges = tuple(map(_edge, values))
    if any(low >= high for low, high in itertools.pairwise(edges)):
        raise ValueError('"edges" must rise from each to the next')
    return edges


def _edge(given: object) -> float:
    try:  # YAML reads 1e6 as a text
        if not isinstance(given, bool) and isinstance(given, int | float | str) and abs(float(given)) < _LARGEST_EDGE:
            return int(value) if (value := float(given)).is_integer() else value
    except (ValueError, OverflowError):
        pass
    raise ValueError('"edges" must be finite numbers')


def _texts(given: object, key: str) -> tuple[str, ...]:
    values: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not 0 < len(values) <= _MOST_TEXTS or not all(isinstance(text, str) and text.strip() for text in values):
        raise ValueError(f'"{key}" must be a text, or a list of up to {_MOST_TEXTS} texts; put numbers in quotes')
    texts = tuple(" ".join(text.split()) for text in values)
    if not all(len(text) <= _LONGEST_TEXT and text.isprintable() for text in texts):
        raise ValueError(f'each text in "{key}" must be at most {_LONGEST_TEXT} printable characters')
    return texts


def _nearest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name[:60], list(known), n=1)
    return f'did you mean "{close[0]}"?' if close else f"choose from {', '.join(known)}."
