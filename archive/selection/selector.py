"""One interface to the strategies that choose a parent."""

import functools
import math
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from archive.records import Attempt, Cell
from archive.selection.gradient import Gradient
from archive.selection.islands import Islands
from archive.selection.weights import (
    choose_evenly,
    choose_greedily,
    choose_mate,
    choose_parent,
    choose_target,
    moved,
    speed,
)

STRATEGIES = ("uniform", "fitness", "greedy", "islands", "gradient")
DEFAULT_FOR_PARAMETERS = "greedy"
"""Set by benchmarks/ablation.py."""

_HINT_SLOPE = 0.2
_LEARNT_SLOPE = 0.05  # the part of that which history must give: an empty cell is no evidence
_FLAT_WEIGHT = 0.25  # of a parent with no gradient; its norm, up to 1, is added


class Choice(NamedTuple):
    parent: Attempt
    target: Cell
    hints: list[tuple[int, int]]  # an axis and +1 or -1, the strongest first
    island: int | None  # to be stored on the child


class Selector:
    """For one language on one grid. Its memory is bounded, and is rebuilt by observing the recent attempts again."""

    def __init__(self, strategy: str, shape: Sequence[int], rng: random.Random, islands: int = 4) -> None:
        if strategy not in STRATEGIES:
            raise ValueError(f"unknown selection {strategy!r}; choose one of {', '.join(STRATEGIES)}")
        if islands < 1:
            raise ValueError(f"there must be at least one island, not {islands}")
        self._shape, self._rng = tuple(shape), rng
        self._draw = {"uniform": choose_evenly, "greedy": choose_greedily}.get(strategy, choose_parent)
        self._islands = Islands(islands) if strategy == "islands" else None
        self._gradient = Gradient(self._shape) if strategy == "gradient" else None

    def observe(self, child: Attempt, parent: Attempt | None) -> None:
        """Note a verdict. `parent` is the child's first."""
        if self._islands:
            self._islands.observe(child)
        if self._gradient and parent and (parent.device, parent.language) == (child.device, child.language):
            self._gradient.observe(child, parent)

    def choose(self, pool: Sequence[Attempt]) -> Choice:
        """`pool` holds accepted attempts, the fastest among them. An island may give a parent that is not in it."""
        top = max(map(speed, pool))
        strengths = {each.cell: speed(each) / top for each in sorted(pool, key=speed) if each.cell is not None}
        island, hints = None, list[tuple[int, int]]()
        if self._gradient:
            parent, hints = self._by_gradient(self._gradient, pool, strengths)
        elif self._islands:
            island = self._rng.randrange(self._islands.count)
            parent = self._draw(self._islands.members(island, pool) or pool, self._rng)
        else:
            parent = self._draw(pool, self._rng)
        if hints and parent.cell is not None:
            target = functools.reduce(lambda cell, hint: moved(cell, *hint), hints, parent.cell)
        else:
            target = choose_target(parent.cell, strengths, self._shape, self._rng)
        return Choice(parent, target, hints, island)

    def mate(self, first: Attempt, pool: Sequence[Attempt]) -> Attempt | None:
        """A second parent that is strong in another way, if there is one."""
        return choose_mate(first, pool, self._shape, self._rng)

    def _by_gradient(
        self, gradient: Gradient, pool: Sequence[Attempt], strengths: Mapping[Cell, float]
    ) -> tuple[Attempt, list[tuple[int, int]]]:
        # Drawing by fitness and rejecting by norm multiplies the two weights, and needs the gradient of only a few.
        while True:
            parent = self._draw(pool, self._rng)
            slopes = [] if parent.cell is None else gradient.at(parent.cell, strengths)
            if self._rng.random() * (_FLAT_WEIGHT + 1) < _FLAT_WEIGHT + math.hypot(*slopes):
                learnt = [] if parent.cell is None else gradient.at(parent.cell, None)
                steep = sorted(enumerate(slopes), key=lambda each: -abs(each[1]))
                hints = [(axis, 1 if slope > 0 else -1) for axis, slope in steep if abs(slope) >= _HINT_SLOPE]
                here = parent.cell or ()
                return parent, [
                    (axis, sign)
                    for axis, sign in hints
                    if sign * learnt[axis] >= _LEARNT_SLOPE
                    if sign > 0 or gradient.has_gained_at(axis, here[axis] - 1)  # a step down is no reason for the next
                ]
