"""Weighted draws that need no history: of a parent, of a mate and of a target cell."""

import functools
import random
import re
from collections.abc import Collection, Sequence

from archive.records import Attempt, Cell
from device_agents.records import Depth

_EXPLORE = 0.2
_GREED = 6.0  # an attempt that is 12% slower is chosen half as often
_FROM_THE_BEST = 0.6
_MATE_GREED = 3.0  # a mate gives only a part of the child
_SLOWEST_MATE = 1 / 3  # of the first parent's speed
PARAMS = re.compile(r"^PARAMS\b[^=\n]*=\s*\{[^{}]*\}", re.MULTILINE)


def speed(attempt: Attempt) -> float:
    """Its fitness. One that was not timed counts as the baseline."""
    return max(attempt.measurement.fitness or 1.0, 1e-6)


def moved(cell: Cell, axis: int, steps: int) -> Cell:
    return (*cell[:axis], cell[axis] + steps, *cell[axis + 1 :])


@functools.lru_cache(maxsize=256)
def structure_of(source: str) -> int:
    """Equal, within one process, for sources that differ only in their PARAMS."""
    return hash(PARAMS.sub("", source))


def choose_evenly(pool: Sequence[Attempt], rng: random.Random) -> Attempt:
    return rng.choice(pool)


def choose_parent(pool: Sequence[Attempt], rng: random.Random) -> Attempt:
    """Mostly the fast ones, and sometimes any."""
    if rng.random() < _EXPLORE:
        return rng.choice(pool)
    return rng.choices(pool, [speed(attempt) ** _GREED for attempt in pool])[0]


def choose_greedily(pool: Sequence[Attempt], rng: random.Random) -> Attempt:
    """Mostly the fastest of all, and otherwise the fastest of some structure: never a slower setting of one."""
    if rng.random() < _FROM_THE_BEST:  # a screen may have been lucky, so a full timing outranks it
        return max(pool, key=lambda each: (each.measurement.depth is not Depth.SCREEN, speed(each)))
    return choose_parent(list({structure_of(each.source): each for each in sorted(pool, key=speed)}.values()), rng)


def choose_mate(first: Attempt, pool: Sequence[Attempt], shape: Sequence[int], rng: random.Random) -> Attempt | None:
    """A fast kernel of another structure and cell, for preference one that is far along where `first` is not."""
    ours = first.cell or (0,) * len(shape)

    def difference(theirs: Cell) -> float:
        spans = ((a / (n - 1), b / (n - 1)) for a, b, n in zip(ours, theirs, shape, strict=True) if n > 1)
        return 0.1 + sum(abs(b - a) + 2 * max(b - a, 0) * (1 - a) for a, b in spans)

    others = [
        (each, speed(each) ** _MATE_GREED * difference(each.cell))
        for each in pool
        if each.cell is not None and each.cell != first.cell and speed(each) >= _SLOWEST_MATE * speed(first)
        if structure_of(each.source) != structure_of(first.source)
    ]
    return rng.choices([each for each, _ in others], [weight for _, weight in others])[0] if others else None


def choose_target(origin: Cell | None, filled: Collection[Cell], shape: Sequence[int], rng: random.Random) -> Cell:
    """The parent's own cell, or a neighbour; an empty one, or one a step up, for preference."""
    here = tuple(min(1, levels - 1) for levels in shape) if origin is None else origin
    near = [moved(here, axis, step) for axis, n in enumerate(shape) for step in (-1, 1) if 0 <= here[axis] + step < n]
    if not near or rng.random() < 0.5:
        return here
    return rng.choices(near, [(1 if cell in filled else 3) * (3 if cell > here else 1) for cell in near])[0]
