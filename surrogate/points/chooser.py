"""Rank offered points by the gain that measuring each is expected to bring."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from surrogate.points.encoding import Encoding, Group, Point
from surrogate.points.priors import Prior
from surrogate.points.process import Process

_MOST_FITTED = 128
_MOST_PENDING = 32
_LEARNING_STEPS = 2  # for each choice that follows a new result
_RANKED = 0.4  # the part of a score that is its rank; the rest is its share of the best speed
_FAILED = 0.25  # the quantile of the scores that a failure gets, so that it digs no pit beside a fast point
_ROUND = 0.1  # how much better powers of two are expected to score, until measurements say otherwise
_SPREAD, _SPREAD_FROM_PRIORS = 0.25, 0.15  # of scores around what is expected
_GUESS_WORTH = 3  # measurements that those spreads count for
_TIE = 0.95  # of the best speed
_PLATEAU = 4  # ties with the best
_MARGIN = 0.25  # by which a score must beat the best to be a gain, on a plateau
_FAVOURITE_TIES = 8  # first measurements whose ties show no plateau, as the priors' best points are meant to be alike
_INWARD = 0.4  # against the ends of ranges, where doubt is greatest at first but users seldom put the optimum
_INWARD_UNTIL = 12  # measurements
_JITTER = 0.02  # breaks near ties between offers, by the seed


class Chooser:
    """Each of `priors` holds another device's speeds. Their best points are in `favourites`, to be offered."""

    def __init__(
        self, choices: Sequence[Sequence[Any]], rng: random.Random, priors: Sequence[Mapping[Point, float | None]] = ()
    ) -> None:
        self._encoding = Encoding(choices)
        self._random = np.random.default_rng(rng.getrandbits(64))
        self._priors = [Prior(each, self._encoding, rng) for each in priors if any(each.values())]
        groups = self._encoding.groups + [Group("prior", (), 1, 1 / len(self._priors)) for _ in self._priors]
        self._speed, self._failure = Process(groups), Process(groups)
        self._learnt_from = 0
        self.favourites = list(dict.fromkeys(point for prior in self._priors for point in prior.favourites))

    def gains(self, offered: Sequence[Point], speeds: Mapping[Point, float], pending: Sequence[Point]) -> np.ndarray:
        """Higher is better. `speeds` are in the order of measurement, with zero for a failure."""
        jitter = _JITTER * self._random.standard_normal(len(offered))
        if not self._encoding.groups:
            return jitter
        known, pending = _worth_fitting(speeds), pending[-_MOST_PENDING:]
        count, fitted = len(known), len(known) + len(pending)
        shares = np.array([speeds[point] for point in known])
        shares /= shares.max(initial=0) or 1
        rows, expected = self._describe([*known, *pending, *offered])
        if not fitted:
            return expected + jitter
        steps = _LEARNING_STEPS if len(speeds) > max(self._learnt_from, 2) else 0
        self._learnt_from = len(speeds)

        surprises = self._scores(shares, expected[:count]) - expected[:count]
        level, spread = self._level_and_spread(surprises)
        surprises = (surprises - level) / spread
        self._speed.learn(rows[:count], surprises, steps)
        mean, doubt = self._speed.forecast(rows[:fitted], surprises, rows)
        mean += expected / spread
        to_beat = mean[:fitted].max() + self._margin(speeds) / spread
        gains = _log_improvement(mean[fitted:] - to_beat, doubt[fitted:]) + jitter
        if not self._priors and count < _INWARD_UNTIL:
            gains -= _INWARD * (1 - count / _INWARD_UNTIL) * self._encoding.extremeness(rows[fitted:])
        if not shares.all():
            gains += 2 * np.log(self._chance_of_working(rows[:count], shares > 0, rows[fitted:], steps))
        return gains

    def _describe(self, points: Sequence[Point]) -> tuple[np.ndarray, np.ndarray]:
        """Each point's row, and its score as expected before anything is measured on this device."""
        rows = self._encoding.rows(points)
        if not self._priors:
            return rows, _ROUND * self._encoding.roundness(rows)
        theirs = np.column_stack([prior.shares(points, rows) for prior in self._priors])
        return np.hstack([rows, 4 * theirs - 2], dtype=np.float32), theirs.mean(axis=1)

    def _scores(self, shares: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """What the process is fitted to. Ranks keep slow points apart, and shares keep the size of a lead."""
        worked = shares > 0
        if not worked.any():
            return shares
        if self._priors:
            scores = shares * (expected[worked].max() or 1)
        else:
            scores = (1 - _RANKED) * shares + _RANKED * (shares[:, None] >= shares).mean(axis=1)
        return np.where(worked, scores, np.quantile(scores[worked], _FAILED))

    def _level_and_spread(self, surprises: np.ndarray) -> tuple[float, float]:
        level = float(surprises.mean()) if len(surprises) else 0.0
        guess = _SPREAD_FROM_PRIORS if self._priors else _SPREAD
        squares = np.square(surprises - level).sum() + _GUESS_WORTH * guess**2
        return level, math.sqrt(squares / (len(surprises) + _GUESS_WORTH))

    def _margin(self, speeds: Mapping[Point, float]) -> float:
        """Many points tie when some parameters hardly matter. Then only a clear gain is worth a measurement."""
        values = np.fromiter(speeds.values(), float, len(speeds))
        counted = values[_FAVOURITE_TIES:] if self._priors else values
        ties = int((counted > _TIE * values.max(initial=0)).sum()) - 1
        return _MARGIN * min(max(ties, 0) / _PLATEAU, 1)

    def _chance_of_working(self, rows: np.ndarray, worked: np.ndarray, asked: np.ndarray, steps: int) -> np.ndarray:
        """Never so low that a region is closed for good."""
        labels = 2 * (worked - worked.mean())
        self._failure.learn(rows, labels, steps)
        return np.clip(worked.mean() + self._failure.forecast(rows, labels, asked).mean / 2, 0.05, 1)


def _worth_fitting(speeds: Mapping[Point, float]) -> list[Point]:
    """The fastest, the latest, and an even spread of the others."""
    points = list(speeds)
    if len(points) <= _MOST_FITTED:
        return points
    quarter = _MOST_FITTED // 4
    ranked = sorted(points[:-quarter], key=speeds.__getitem__, reverse=True)
    spread = np.linspace(quarter, len(ranked) - 1, 2 * quarter).astype(int)
    return ranked[:quarter] + [ranked[index] for index in spread] + points[-quarter:]


_Z = np.linspace(-20, 6, 521)
_LOG_GAIN = np.log([z * math.erfc(-z / math.sqrt(2)) / 2 + math.exp(-z * z / 2) / math.sqrt(2 * math.pi) for z in _Z])


def _log_improvement(lead: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    """The logarithm of a normal variable's expected excess over zero: from a table, and its limits beyond that."""
    z = lead / doubt
    within = np.clip(z, _Z[0], _Z[-1])
    beyond = np.log(np.maximum(z / _Z[-1], 1)) - np.where(z < within, (z**2 - within**2) / 2, 0)
    return np.log(doubt) + np.interp(within, _Z, _LOG_GAIN) + beyond
