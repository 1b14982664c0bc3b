"""The MAP-Elites grid: the cell in which a candidate lands, and how a prompt asks for one."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from archive.axes import Axis, axis_from
from archive.descriptors import AXES, figures, levels, meanings
from archive.records import Cell, Levels
from device_agents.records import InputError, Measurement

__all__ = ["DEFAULT_GRID", "Axis", "Grid", "axis_from", "levels"]

_MOST_AXES = 8
_MOST_CELLS = 4096  # in each language; every elite is held in memory, and the first in a cell gets the full check

_ON_A_CARD = {
    "registers": "registers for each thread",
    "shared_bytes": "bytes of shared memory for each work-group",
    "occupancy": "occupancy, as a share of the threads that a multiprocessor can hold",
}


@dataclasses.dataclass(frozen=True, init=False)
class Grid:
    """With no axes it has the single cell `()`. Raises ValueError for a bad axis, or too many."""

    axes: tuple[Axis, ...]

    def __init__(self, axes: Iterable[Axis | str | Mapping[str, Any]]) -> None:
        given = list(axes)
        if len(given) > _MOST_AXES:
            raise ValueError(f"a grid has at most {_MOST_AXES} axes, and not {len(given)}")
        object.__setattr__(self, "axes", tuple(map(axis_from, given)))
        if twice := [name for name in self.names if self.names.count(name) > 1]:
            raise ValueError(f'the axis "{twice[0]}" is listed twice')
        if (cells := math.prod(self.shape)) > _MOST_CELLS:
            raise ValueError(f"a grid has at most {_MOST_CELLS} cells, and these axes make {cells}; use fewer edges")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def needs_counters(self) -> bool:
        """Whether a candidate must be profiled to be placed."""
        return any(axis.of.startswith(figures.COUNTER) for axis in self.axes)

    def cell(self, source: str, measurement: Measurement | None, parsed: Levels | None = None) -> Cell | None:
        """None only if an axis is measured and there is no measurement. `parsed` saves parsing the source again."""
        if measurement is None and any(axis.measured for axis in self.axes):
            return None
        return tuple(axis.level(source, measurement, parsed) for axis in self.axes)

    def describe(self, cell: Cell, language: str, origin: Cell = ()) -> str:
        """For a prompt: what a kernel does to land in `cell`, in a line for each aim that `origin` lacks."""
        places = enumerate(zip(self.axes, cell, strict=False))
        aims = (
            (axis, _aim(axis, level, language)) for at, (axis, level) in places if _is_a_step(axis, origin[at:], level)
        )
        return "\n".join(f"- {axis.name.capitalize()}: {aim}." for axis, aim in aims if aim)

    def hint(self, axis_index: int, direction: int, cell: Cell, language: str) -> str:
        """A sentence that asks for one step from `cell`, up (+1) or down (-1). Empty if there is nothing to ask."""
        axis = self.axes[axis_index]
        level = cell[axis_index] + direction
        if not 0 <= level < axis.size:
            return ""
        if axis.of == "launches" and direction > 0 and not axis.labels:
            return f"{axis.name.capitalize()}: try splitting the work into more kernels, each of them simpler."
        aim = _aim(axis, level, language)
        return aim and f"{axis.name.capitalize()}: move toward this: {aim}."

    def to_json(self) -> str:
        return json.dumps([axis.to_dict() for axis in self.axes])

    @classmethod
    def from_json(cls, text: str) -> "Grid":
        """An archive's grid. Raises InputError if it is damaged, or is from a release with other figures."""
        try:
            return cls(json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"the archive's grid cannot be read, and may need a newer kernelfarm: {error}") from None


def _is_a_step(axis: Axis, origin: Cell, level: int) -> bool:
    """A higher ceiling on launches is met already."""
    return not origin or (level < origin[0] if axis.of == "launches" and not axis.labels else level != origin[0])


def _aim(axis: Axis, level: int, language: str) -> str:
    """Empty for what is an outcome and no choice, such as a time, and for what the language has no say in."""
    if axis.labels:
        return axis.labels[level].rstrip(".")
    low, high = (None, *axis.edges, None)[level : level + 2]
    if axis.of in AXES:
        return "; or ".join(meanings(language)[axis.of][int(low or 0) : int(high or 4)])
    if axis.count:
        return f"uses of {' or '.join(f'`{text}`' for text in axis.count)}: {_whole_range(low, high)}"
    if axis.of == "launches":  # nobody wants more of them for their own sake, so the aim is a ceiling
        most = math.ceil(high) - 1 if high else 0
        return f"at most {most} in each call, counting kernels and library operators" if most > 0 else ""
    if axis.of.startswith(figures.PARAMETER):
        return f"PARAMS[{json.dumps(axis.of.removeprefix(figures.PARAMETER))}] {_range(low, high)}"
    if axis.of == "lines":
        return f"statements in all: {_whole_range(low, high)}"
    if axis.of in _ON_A_CARD and language != "cpp":
        return f"{_ON_A_CARD[axis.of]}: {(_range if axis.of == 'occupancy' else _whole_range)(low, high)}"
    return ""


def _range(low: float | None, high: float | None) -> str:
    return " and ".join([f"at least {low}"] * (low is not None) + [f"under {high}"] * (high is not None))


def _whole_range(low: float | None, high: float | None) -> str:
    least = max(0, math.ceil(low or 0))
    if high is None:
        return f"{least} or more"
    most = math.ceil(high) - 1
    return f"{least} to {most}" if most > least else str(least or "none")


DEFAULT_GRID = Grid(["memory", "algorithm", "parallelism", "launches"])
