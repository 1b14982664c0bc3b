"""The forecasters' record on a campaign's own results: it recalibrates each, weighs them, and tells which to trust."""

import collections
import enum
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from surrogate import odds
from surrogate.cases import Forecast

REMEMBERED = 200  # results. A forecaster that is no longer asked gets a new trial once its own have aged out.
_FAIR_TRIAL, _SHORT_TRIAL = 16, 5
_LEAST_CORRELATION = 0.15
_DISASTER = -1.0  # a mean log score this far under the base rate's needs no fair trial
_FLOOR = 0.02  # of the base rate in each forecast, so that no outcome is impossible

_FIRST_GUESS = np.append(0.9 * odds.curve(-0.05, 0.25), 0.1)
_GUESS_WEIGHT = 4.0
_BLUR = np.eye(len(_FIRST_GUESS))
_BLUR[:-1, :-1] = [odds.curve(middle, 0.04 + 0.2 * abs(middle)) for middle in odds.MIDDLES]

# A recalibration sharpens or flattens a forecast, tilts it toward slower or faster, and scales its odds of failure.
_WAYS = np.array([*itertools.product((1.0, 0.7, 0.5, 1.4), (0.0, -1.0, 1.0, -2.5, 2.5, -5.0), (0.0, -1.5, 1.5))])
_TILTS = np.column_stack([_WAYS[:, 1:2] * np.clip(odds.MIDDLES, -1, 1), _WAYS[:, 2]])
_RELUCTANCE = 2 * abs(np.log(_WAYS[:, 0])) + 0.4 * abs(_WAYS[:, 1]) + 0.7 * abs(_WAYS[:, 2])


class Standing(enum.Enum):
    ON_TRIAL = enum.auto()
    PROVEN = enum.auto()
    USELESS = enum.auto()


class _Result(NamedTuple):
    cell: int
    speedup: float  # 0 for a failure
    usual: float  # the chance that the base rate gave it
    given: dict[str, float]  # and that each forecaster did, as it was recalibrated at the time
    expected: dict[str, float]


class TrackRecord:
    def __init__(self) -> None:
        self._results: collections.deque[_Result] = collections.deque(maxlen=REMEMBERED)
        self._fit: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(len(_WAYS)))
        self._usual = _FIRST_GUESS
        self._weights: dict[tuple[str, ...], np.ndarray] = {}
        self._standings: dict[str, Standing] = {}

    def add(self, forecasts: Mapping[str, Forecast], speedup: float | None) -> None:
        """`speedup` is over the anchor, and None for a failure."""
        cell, given = odds.cell_of(speedup), {}
        for name, forecast in forecasts.items():
            chances = self._recalibrated(forecast, slice(None))[:, cell]
            given[name] = float(chances[self._way(name)])
            self._fit[name] = self._fit[name] * (1 - 2 / REMEMBERED) + np.log(chances)
        expected = {name: forecast.expected for name, forecast in forecasts.items()}
        self._results.append(_Result(cell, speedup or 0.0, float(self._usual[cell]), given, expected))
        seen = _BLUR[[result.cell for result in self._results]].sum(axis=0)
        self._usual = (seen + _GUESS_WEIGHT * _FIRST_GUESS) / (len(self._results) + _GUESS_WEIGHT)
        self._weights, self._standings = {}, {}

    def _way(self, name: str) -> int:
        return int((self._fit[name] - _RELUCTANCE).argmax())

    def _recalibrated(self, forecast: Forecast, ways: slice) -> np.ndarray:
        own = (1 - _FLOOR) * odds.odds_of(forecast, self._usual) + _FLOOR * self._usual
        chances = self._usual * (own / self._usual) ** _WAYS[ways, :1] * np.exp(_TILTS[ways])
        return np.asarray(chances / chances.sum(axis=1, keepdims=True))

    def combine(self, forecasts: Mapping[str, Forecast]) -> np.ndarray:
        """The odds: a mixture of the recalibrated forecasts, or with none, the base rate."""
        if not (names := sorted(forecasts)):
            return self._usual
        ways = (slice(way, way + 1) for way in map(self._way, names))
        members = [self._recalibrated(forecasts[name], way)[0] for name, way in zip(names, ways, strict=True)]
        return np.asarray(self.weights(names) @ np.array(members))

    def weights(self, names: Iterable[str]) -> np.ndarray:
        """The mixture that would have done best where all of them forecast."""
        if (key := tuple(names)) not in self._weights:
            rows = [[*map(r.given.get, key)] for r in self._results if r.given.keys() >= {*key}]
            chances, weights = np.array(rows).reshape(-1, len(key)), np.full(len(key), 1 / len(key))
            for _ in range(30 * (len(key) > 1)):
                credit = (chances * weights / (chances @ weights)[:, None]).sum(axis=0) + 1
                weights = credit / credit.sum()
            self._weights[key] = weights
        return self._weights[key]

    def standing(self, name: str) -> Standing:
        """It is proven if it beats the base rate, or puts results in order better than chance would."""
        if name not in self._standings:
            self._standings[name] = self._assess([r for r in self._results if name in r.given], name)
        return self._standings[name]

    @staticmethod
    def _assess(results: list[_Result], name: str) -> Standing:
        if len(results) < _SHORT_TRIAL:
            return Standing.ON_TRIAL
        lead = sum(math.log(r.given[name] / r.usual) for r in results) / len(results)
        order = _correlation([r.expected[name] for r in results], [r.speedup for r in results])
        if len(results) < _FAIR_TRIAL:
            return Standing.USELESS if lead < _DISASTER and order <= 0 else Standing.ON_TRIAL
        useful = lead > 0 or order > max(_LEAST_CORRELATION, 1.5 / math.sqrt(len(results)))
        return Standing.PROVEN if useful else Standing.USELESS


def _correlation(xs: list[float], ys: list[float]) -> float:
    """Spearman's, and 0 where either side is all ties."""
    a, b = (np.sign(np.subtract.outer(values, values)).sum(axis=1) for values in (xs, ys))
    return float(a @ b / (math.sqrt((a @ a) * (b @ b)) or 1.0))
