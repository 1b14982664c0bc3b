"""Which way to move in the grid, from how recent moves between cells went, and from where it is empty or weak."""

import collections
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from archive.records import Attempt, Cell
from archive.selection.weights import moved, speed

_HISTORY = 128
_RECENCY = 0.97  # a move's weight, for each later move
_NEARNESS = 0.5  # and for each step between its origin and the cell in question
_DOUBT = 0.5  # the weight of an imagined move that changed nothing, so that a faint record says little
_GAIN = math.log2(1.02)  # less is noise
_REACH = 3
_DOWNWARD_PULL = 0.5  # low levels are often empty because they are slow


class _Move(NamedTuple):
    origin: Cell
    end: Cell
    change: float  # doublings of speed, within -1 and 1


@dataclass
class _Path:
    steps: list[tuple[int, int]]  # axis and sign
    moves: int = 0
    tried: float = 0.0
    gains: float = 0.0
    changes: float = 0.0

    def add(self, change: float, weight: float) -> None:
        """A negative weight takes a move out again."""
        self.moves += 1 if weight > 0 else -1
        self.tried += weight
        self.gains += weight * (change > _GAIN)
        self.changes += weight * change


class Gradient:
    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = shape
        self._moves: collections.deque[_Move] = collections.deque()
        self._paths: dict[tuple[Cell, Cell], _Path] = {}  # the moves, added up by origin and end
        self._learnt: dict[Cell, list[float]] = {}  # since the last move

    def observe(self, child: Attempt, parent: Attempt) -> None:
        if parent.cell is None or child.cell is None or not (child.measurement.fitness and parent.measurement.fitness):
            return
        pairs = enumerate(zip(parent.cell, child.cell, strict=True))
        if steps := [(axis, 1 if b > a else -1) for axis, (a, b) in pairs if a != b]:
            self._learnt.clear()
            for path in self._paths.values():
                path.tried, path.gains = path.tried * _RECENCY, path.gains * _RECENCY
                path.changes *= _RECENCY
            change = max(-1.0, min(math.log2(speed(child) / speed(parent)), 1.0))
            self._moves.appendleft(_Move(parent.cell, child.cell, change))
            self._paths.setdefault((parent.cell, child.cell), _Path(steps)).add(change, 1.0)
            if len(self._moves) > _HISTORY:
                origin, end, change = self._moves.pop()
                self._paths[origin, end].add(change, -(_RECENCY**_HISTORY))
                if not self._paths[origin, end].moves:
                    del self._paths[origin, end]

    def at(self, cell: Cell, strengths: Mapping[Cell, float] | None) -> list[float]:
        """For each axis, 0.4 F + 0.4 R + 0.2 E, or 0 where that points out of the grid.

        F is the mean change in speed times the step's sign, R the rate of gains going up less that going down, and E
        the pull of empty and weak cells. `strengths` has each filled cell's speed as a share of the best's;
        without it, the slopes are history's alone.
        """
        if cell not in self._learnt:
            self._learnt[cell] = self._from_history(cell)
        slopes = []
        for axis, levels in enumerate(self._shape):
            slope = self._learnt[cell][axis] + (0.0 if strengths is None else 0.2 * self._pull(cell, axis, strengths))
            slopes.append(slope if 0 <= cell[axis] + (1 if slope > 0 else -1) < levels else 0.0)
        return slopes

    def _from_history(self, cell: Cell) -> list[float]:
        tried: dict[tuple[int, int], float] = collections.defaultdict(float)
        gains, changes = tried.copy(), tried.copy()
        for (origin, _), path in self._paths.items():
            nearness = _NEARNESS ** sum(map(abs, map(operator.sub, cell, origin)))
            for step in path.steps:
                tried[step] += nearness * path.tried
                gains[step] += nearness * path.gains
                changes[step] += nearness * path.changes
        slopes = []
        for axis in range(len(self._shape)):
            up, down = (axis, 1), (axis, -1)
            f = (changes[up] - changes[down]) / (tried[up] + tried[down] + _DOUBT)
            r = gains[up] / (tried[up] + _DOUBT) - gains[down] / (tried[down] + _DOUBT)
            slopes.append(0.4 * f + 0.4 * r)
        return slopes

    def has_gained_at(self, axis: int, level: int) -> bool:
        return any(move.end[axis] == level != move.origin[axis] and move.change > _GAIN for move in self._moves)

    def _pull(self, cell: Cell, axis: int, strengths: Mapping[Cell, float]) -> float:
        """Only nearby cells along the axis count, since a grid may be too large to visit."""
        pull = total = 0.0
        for steps in range(max(-_REACH, -cell[axis]), min(_REACH + 1, self._shape[axis] - cell[axis])):
            if steps:
                weakness = 1 - strengths.get(moved(cell, axis, steps), 0.0)
                pull += weakness / steps * (1 if steps > 0 else _DOWNWARD_PULL)
                total += 1 / abs(steps)
        return pull / total if total else 0.0
