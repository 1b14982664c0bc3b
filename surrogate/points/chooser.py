"""Rank offered points by the gain that measuring each is expected to bring."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from surrogate.points.encoding import Encoding, Group, Point
from surrogate.points.priors import Prior
from surrogate.points.process import Forecast, Process

_MOST_FITTED = 128
_MOST_PENDING = 64
STEPS = 3
POWER = 1.0
INIT = 1
PSHARE = 1.0
PSPREAD = 0.15
SPREAD = 0.25
XI = 0.0
PRE = 0
PMEAN = 1.0
SHRINK = 3
JITTER = 0.02
FAILQ = 0.0


class Chooser:
    def __init__(
        self, choices: Sequence[Sequence[Any]], rng: random.Random, priors: Sequence[Mapping[Point, float | None]] = ()
    ) -> None:
        self._encoding = Encoding(choices)
        self._random = np.random.default_rng(rng.getrandbits(64))
        self._priors = [Prior(each, self._encoding, rng) for each in priors if any(each.values())]
        groups = self._encoding.groups + [Group("prior", (), 1, PSHARE / len(self._priors)) for _ in self._priors]
        self._speed, self._failure = Process(groups), Process(groups)
        self._learnt_from = 0
        self.favourites = list(dict.fromkeys(point for prior in self._priors for point in prior.favourites))

    def gains(self, offered: Sequence[Point], speeds: Mapping[Point, float], pending: Sequence[Point]) -> np.ndarray:
        known = _worth_fitting(speeds)
        pending = pending[-_MOST_PENDING:]
        if not self._encoding.groups or (not self._priors and len(known) + len(pending) < INIT):
            return self._random.random(len(offered))
        rows, expected = self._describe([*known, *pending, *offered])
        count, fitted = len(known), len(known) + len(pending)
        values = np.array([speeds[point] for point in known])
        worked = values > 0
        values = (values / (values.max(initial=0) or 1)) ** POWER
        if self._priors and worked.any():
            values *= expected[:count][worked].max() or 1
        if worked.any():
            values[~worked] = np.quantile(values[worked], FAILQ)
        left = values - expected[:count]
        level = left.mean() if count else 0.0
        spread = math.sqrt(
            (np.square(left - level).sum() + SHRINK * (PSPREAD if self._priors else SPREAD) ** 2) / (count + SHRINK)
        )
        if count < 4 and not self._priors:
            level = min(level, 0.6)
        left = (left - level) / spread
        steps = STEPS if len(speeds) > self._learnt_from and count > 2 else 0
        self._learnt_from = len(speeds)
        self._speed.learn(rows[:count], left, steps)
        mean, doubt = self._speed.forecast(rows[:fitted], left, rows)
        mean = mean + (expected + level) / spread
        if not count and not pending:
            return mean[fitted:] + JITTER * self._random.standard_normal(len(offered))
        gains = _improvement(Forecast(mean[fitted:], doubt[fitted:]), mean[:fitted].max() + XI)
        if not worked.all():
            rate = worked.mean()
            labels = (worked - rate) * 2
            self._failure.learn(rows[:count], labels, steps)
            chance = self._failure.forecast(rows[:count], labels, rows[fitted:]).mean / 2 + rate
            gains *= np.clip(chance, 0.05, 1) ** 2
        return gains * np.exp(JITTER * self._random.standard_normal(len(offered)))

    def _describe(self, points: Sequence[Point]) -> tuple[np.ndarray, np.ndarray]:
        rows = self._encoding.rows(points)
        if not self._priors:
            return rows, np.zeros(len(points))
        shares = np.column_stack([prior.shares(points, rows) for prior in self._priors]) ** POWER
        return np.hstack([rows, (shares - 0.5) / 0.25], dtype=np.float32), PMEAN * shares.mean(axis=1)


def _worth_fitting(speeds: Mapping[Point, float]) -> list[Point]:
    """The fastest, the latest, and an even spread of the others."""
    points = list(speeds)
    if len(points) <= _MOST_FITTED:
        return points
    quarter = _MOST_FITTED // 4
    ranked = sorted(points[:-quarter], key=speeds.__getitem__, reverse=True)
    spread = np.linspace(quarter, len(ranked) - 1, 2 * quarter).astype(int)
    return ranked[:quarter] + [ranked[index] for index in spread] + points[-quarter:]


def _improvement(forecast: Forecast, best: float) -> np.ndarray:
    z = (forecast.mean - best) / forecast.doubt
    return forecast.doubt * np.exp(np.interp(z, _Z, _LOG_GAIN)) + np.maximum(
        forecast.mean - best - _Z[-1] * forecast.doubt, 0
    )


_Z = np.linspace(-20, 6, 521)
_LOG_GAIN = np.log([z * math.erfc(-z / math.sqrt(2)) / 2 + math.exp(-z * z / 2) / math.sqrt(2 * math.pi) for z in _Z])
