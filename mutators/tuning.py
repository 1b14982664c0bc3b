"""Tune one structure's parameters in a handful of noisy measurements, with a small Gaussian process."""

import itertools
import math
import random
from collections.abc import Sequence

import numpy as np

from mutators.parameters import read_template
from mutators.space import Point, Space, are_numbers

_ANYWHERE, _NEARBY = 96, 48  # points that are weighed for each choice
_REMEMBERED = 64  # the most measurements that the process is fitted to
_NOISE = 0.05  # these two are shares of the best speed
_SPREAD = 0.4
_ROUGHNESS = 1.0  # points that differ fully in every parameter have a correlation of exp(-this * sqrt(parameters))


class PointTuner:
    """Proposes the point with the greatest expected improvement, and none twice."""

    def __init__(self, space: Space, rng: random.Random) -> None:
        self._space, self._rng = space, rng
        self._seen: set[Point] = set()
        self._speeds: dict[Point, float] = {}

    def skip(self, point: Point) -> None:
        self._seen.add(point)

    def observe(self, point: Point, fitness: float | None) -> None:
        """None is a failure, which makes similar points less attractive."""
        self.skip(point)
        self._speeds[point] = fitness or 0.0

    def next(self) -> Point | None:
        """None when no new allowed point can be found."""
        space, rng = self._space, self._rng
        points = list(itertools.islice((each for each in space.sample(rng) if each not in self._seen), _ANYWHERE))
        known = sorted(self._speeds, key=lambda each: -self._speeds[each])[:_REMEMBERED]
        for operator in ("step", "jump", "several") * (_NEARBY // 3) if known else ():
            if (near := space.move(operator, known[0], rng)) and near not in self._seen:
                points.append(near)
        if not points:
            return None
        point = points[int(self._improvement(points, known).argmax()) if known else 0]
        self.skip(point)
        return point

    def _improvement(self, points: Sequence[Point], known: Sequence[Point]) -> np.ndarray:
        speeds = np.array([self._speeds[each] for each in known]) / (self._speeds[known[0]] or 1.0)
        prior = min(float(speeds.mean()), 1 - _SPREAD)  # a declared point is usually better than one at random
        covariance = _SPREAD**2 * self._correlation([*known, *points], known)
        among, across = covariance[: len(known)], covariance[len(known) :]
        inverse = np.linalg.inv(among + _NOISE**2 * np.eye(len(known)))
        means = prior + covariance @ inverse @ (speeds - prior)
        lead = means[len(known) :] - means[: len(known)].max()
        doubt = np.sqrt(np.maximum(_SPREAD**2 - (across @ inverse * across).sum(axis=1), 1e-12))
        z = lead / doubt
        chance = np.array([0.5 * math.erfc(-each / math.sqrt(2)) for each in z])
        return lead * chance + doubt * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)

    def _correlation(self, rows: Sequence[Point], columns: Sequence[Point]) -> np.ndarray:
        """Numbers are as far apart as their ranks, and other values are equal or not. `rows` begins with `columns`."""
        distance = np.zeros((len(rows), len(columns)))
        for choices, values in zip(self._space.choices.values(), zip(*rows, strict=True), strict=True):
            levels = list(dict.fromkeys([*choices, *values]))
            ordered = are_numbers(levels)
            rank = {value: index for index, value in enumerate(sorted(levels) if ordered else levels)}
            ranks = np.array([rank[value] for value in values])
            apart = abs(ranks[:, None] - ranks[: len(columns)])
            distance += apart / max(len(levels) - 1, 2) if ordered else 0.5 * (apart > 0)
        return np.exp(-_ROUGHNESS * distance / math.sqrt(len(self._space.choices)))


class Tuner:
    """For a candidate's declared space. Tell it the candidate's own fitness first, then ask and tell in turn."""

    def __init__(self, source: str, rng: random.Random) -> None:
        self._template = template = read_template(source)
        self._points = PointTuner(template.space, rng) if template else None
        self.size = template.space.size if template else 0  # before constraints
        if template and self._points:
            self._points.skip(template.point)

    def next(self) -> tuple[str, str] | None:
        """A note on how it differs from the declared point, and a source. None when there is no new allowed point."""
        point = self._points.next() if self._points else None
        return self._template.at(point) if self._template and point else None

    def observe(self, source: str, fitness: float | None) -> None:
        """None is a failure. A source that declares another space is ignored."""
        if self._template and self._points and (point := self._template.point_of(source)):
            self._points.observe(point, fitness)
