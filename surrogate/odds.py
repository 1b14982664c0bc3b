"""Forecasts on one fine scale, where they can be mixed, and asked about a gain of a few percent.

Odds are an array with a chance for each cell of the speed-up's logarithm, and last, the chance of failure.
"""

import math

import numpy as np

from surrogate import bins
from surrogate.cases import Forecast

_NEAR = np.arange(-15, 16) / 50
EDGES = np.unique([*np.log(bins.EDGES), *_NEAR, -2.0, -1.0, -0.5, -0.42, 0.42, 0.5, 1.0, 2.0])
MIDDLES = np.array([EDGES[0] - 0.5, *(EDGES[1:] + EDGES[:-1]) / 2, EDGES[-1] + 0.5])
_BIN = np.array([bins.bin_of(math.exp(middle)) for middle in MIDDLES])


def below(z: np.ndarray) -> np.ndarray:
    """Student's distribution with four degrees of freedom, as timings have far more outliers than a normal one."""
    u = z / np.sqrt(4 + z * z)
    return np.asarray(0.5 + u * (3 - u * u) / 4)


def between(cumulative: np.ndarray) -> np.ndarray:
    return np.maximum(np.diff(cumulative, prepend=0.0, append=1.0), 1e-12)


def curve(centre: float, spread: float) -> np.ndarray:
    """A chance for each cell."""
    return between(below((EDGES - centre) / spread))


def cell_of(speedup: float | None) -> int:
    return len(MIDDLES) if speedup is None else int(np.searchsorted(EDGES, math.log(speedup), side="right"))


def odds_of(forecast: Forecast, usual: np.ndarray) -> np.ndarray:
    """Within a bin, chances follow the forecast's own curve, or else the `usual` odds."""
    shape = curve(forecast.centre, forecast.spread) if forecast.centre is not None and forecast.spread else usual[:-1]
    cells = shape * (np.array(forecast.probabilities) / np.bincount(_BIN, shape))[_BIN]
    return np.append((1 - forecast.failure) * cells, forecast.failure)


def forecast_of(odds: np.ndarray) -> Forecast:
    cells = odds[:-1] / odds[:-1].sum()
    return Forecast(tuple(np.bincount(_BIN, cells).tolist()), float(odds[-1]), float(cells @ MIDDLES))


def chance_of(odds: np.ndarray, speedup: float) -> float:
    """Of passing with at least this speed-up."""
    beyond = np.cumsum(odds[-2::-1])[::-1]
    at = math.log(speedup) if speedup > 0 else -math.inf
    return float(np.interp(at, [EDGES[0] - 1, *EDGES, EDGES[-1] + 3], [*beyond, 0.0]))
