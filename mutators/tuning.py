"""Offer the allowed points that are worth weighing for a tuner's next measurement, at a bounded cost for each."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence

from mutators.space import Point, Space

_ANYWHERE = 768  # points offered from all over the space; a smaller space is offered whole
_POOL = 8192  # allowed points that are kept of a space too large to list
_MOST_CHECKS = 512  # of new points against the constraints, for one part of one offer
_MOST_VALUES = 32  # of one parameter, among a point's neighbours
_BLENDS = 48
_REMEMBERED = 256  # neighbourhoods
_LAST_RESORT = 16  # times the space's `most_tries`, before it counts as exhausted


class Offers:
    """Never offers a point in `taken`, to which the caller adds."""

    def __init__(self, space: Space, rng: random.Random) -> None:
        self.taken: set[Point] = set()
        self._space, self._rng = space, rng
        self._choices = list(space.choices.values())
        self._checks = min(_MOST_CHECKS, space.most_tries // 12 + 1)
        self._neighbours: dict[Point, list[Point]] = {}
        self._unvisited = space.search(rng)
        self._pool: Sequence[Point] = space.listed
        self._whole = bool(space.listed)
        if not self._whole:
            found = self._visit(space.most_tries)
            self._pool = found if self._whole else self._draw(4 * self._checks)

    def anywhere(self) -> list[Point]:
        """Empty only when no new allowed point can be found."""
        if not self._whole:
            self._pool = [*self._pool[-_POOL:], *self._draw(self._checks // 2 + 1)]
        found = self._from_pool()
        if not found:
            self._pool = self._new(self._pool)
            for _ in range(_LAST_RESORT):
                if not self._pool and not self._whole:
                    self._pool = self._new(self._visit(self._space.most_tries))
            found = self._from_pool()
        return found

    def around(self, centres: Iterable[Point]) -> list[Point]:
        """Points that differ little from these. The first centres are served first."""
        found: list[Point] = []
        checks = 2 * self._checks
        for centre in centres:
            if centre not in self._neighbours and checks > 0:
                near = list(dict.fromkeys(self._near(centre)))
                if len(near) > checks:
                    near = self._rng.sample(near, checks)
                checks -= len(near)
                self._neighbours[centre] = list(filter(self._space.allows, near))
            found += self._neighbours.get(centre, ())
        if len(self._neighbours) > _REMEMBERED:
            self._neighbours.clear()
        return self._new(found)

    def _new(self, points: Iterable[Point]) -> list[Point]:
        return list(itertools.filterfalse(self.taken.__contains__, points))

    def _from_pool(self) -> list[Point]:
        return self._new(self._pool if len(self._pool) <= _ANYWHERE else self._rng.choices(self._pool, k=_ANYWHERE))

    def _near(self, centre: Point) -> Iterator[Point]:
        rng = self._rng
        for index, values in enumerate(self._choices):
            for value in values if len(values) <= _MOST_VALUES else _some_values(values, centre[index], rng):
                yield (*centre[:index], value, *centre[index + 1 :])
        # Values that constraints tie together can only be changed together, as another allowed point has them.
        for other in rng.choices(self._pool, k=_BLENDS) if self._pool else ():
            share = rng.uniform(0.1, 0.6)
            yield tuple([b if rng.random() < share else a for a, b in zip(centre, other, strict=True)])

    def _draw(self, checks: int) -> list[Point]:
        """At random, and where that finds few, by searches that each stop at their first point."""
        drawn = zip(*(self._rng.choices(values, k=checks) for values in self._choices), strict=True)
        found = list(filter(self._space.allows, drawn))
        if len(found) * 16 < checks:
            left = 4 * checks
            while left > 0:
                for point in itertools.islice(self._space.search(self._rng), min(left, checks)):
                    left -= 1
                    if point:
                        found.append(point)
                        break
                left -= len(self._choices)
        return found

    def _visit(self, steps: int) -> list[Point]:
        visited = list(itertools.islice(self._unvisited, steps))
        self._whole = len(visited) < steps
        return list(filter(None, visited))


def _some_values(values: Sequence[object], current: object, rng: random.Random) -> list[object]:
    """Those listed beside the current one, and a few from anywhere."""
    at, reach = values.index(current) if current in values else 0, _MOST_VALUES // 4
    return [*values[max(at - reach, 0) : at + reach + 1], *rng.sample(values, _MOST_VALUES // 2)]
