"""Tune a kernel's parameters: the mutator offers allowed points, and the forecaster chooses among them."""

import contextlib
import functools
import heapq
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import threadpoolctl

from mutators.parameters import read_template
from mutators.space import Point, Space
from mutators.tuning import Offers
from surrogate.points.chooser import Chooser

Speeds = Mapping[Point, float | None]

_LEADERS = 3  # the fastest points, whose neighbours are offered
_RUNNERS_UP = 64  # points that nearly won one choice, and are offered for the next
_CLIMBERS = 3  # the first of those, whose neighbours are offered too
_MOST_VALUES = 16_000  # in the points weighed for one choice, so a space of many parameters has fewer weighed


class PointTuner:
    """Proposes allowed points, none twice. What it proposes depends only on `rng` and on what it has been told.

    Each of `priors` holds the speeds of points on another device, on any scale, with None for a failure.
    """

    def __init__(self, space: Space, rng: random.Random, priors: Sequence[Speeds] = ()) -> None:
        self._offers, self._rng = Offers(space, rng), rng
        self._most_offered = max(_MOST_VALUES // len(space.choices), _RUNNERS_UP)
        with _one_thread():
            self._chooser = Chooser(list(space.choices.values()), rng, priors)
        self._favourites = list(filter(space.allows, self._chooser.favourites))
        self._speeds: dict[Point, float] = {}
        self._pending: dict[Point, None] = {}
        self._runners_up: list[Point] = []

    def skip(self, point: Point) -> None:
        """It will not be proposed, and no result is awaited for it."""
        self._offers.taken.add(point)
        self._pending.pop(point, None)

    def observe(self, point: Point, speed: float | None) -> None:
        """Higher is better, on any one scale. None is a failure. The point need not be among the choices."""
        self.skip(point)
        self._speeds[point] = speed if speed and 0 < speed < math.inf else 0.0

    def next(self) -> Point | None:
        """None when no new allowed point can be found. Points whose results are awaited are kept at a distance."""
        offers, speeds = self._offers, self._speeds
        leaders = [point for point in heapq.nlargest(_LEADERS, speeds, key=speeds.__getitem__) if speeds[point]]
        kept = [point for point in self._runners_up + self._favourites if point not in offers.taken]
        offered = list(dict.fromkeys(offers.around(leaders + kept[:_CLIMBERS]) + kept + offers.anywhere()))
        if not offered:
            return None
        if len(offered) > self._most_offered:
            offered = self._rng.sample(offered, self._most_offered)
        with _one_thread():
            gains = self._chooser.gains(offered, speeds, list(self._pending))
        point, *self._runners_up = (offered[index] for index in np.argsort(-gains, kind="stable")[: _RUNNERS_UP + 1])
        offers.taken.add(point)
        self._pending[point] = None
        return point


class Tuner:
    """For a candidate's declared space. Tell it the candidate's own fitness first, then ask and tell."""

    def __init__(self, source: str, rng: random.Random, priors: Sequence[Speeds] = ()) -> None:
        self._template, self._rng, self._priors = read_template(source), rng, priors
        self.size = self._template.space.size if self._template else 0  # before constraints

    def next(self) -> tuple[str, str] | None:
        """A note on how it differs from the declared point, and a source. None when there is no new allowed point."""
        return self._template.at(point) if self._template and (point := self._points.next()) else None

    def observe(self, source: str, fitness: float | None) -> None:
        """None is a failure. A source that declares another space is ignored."""
        if self._template and (point := self._template.point_of(source)):
            self._points.observe(point, fitness)

    def skip(self, source: str) -> None:
        """It will not be proposed, and no result is awaited for it."""
        if self._template and (point := self._template.point_of(source)):
            self._points.skip(point)

    @functools.cached_property
    def _points(self) -> PointTuner:
        """Built on first use, as most templates are only asked for their size."""
        assert self._template
        points = PointTuner(self._template.space, self._rng, self._priors)
        points.skip(self._template.point)
        return points


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def _one_thread() -> contextlib.AbstractContextManager[Any]:
    """Kernels may be timed on the same processor, and a sum's rounding depends on the number of threads."""
    return _thread_pools().limit(limits=1, user_api="blas")
