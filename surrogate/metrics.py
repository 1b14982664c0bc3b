"""How good forecasts are, and how much of a pool's best speed-up they find."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from surrogate.bins import BINS, bin_of
from surrogate.cases import Forecast, Labelled

SHARES = (0.1, 0.25, 0.5)
COVERAGES = (0.1, 0.25, 0.5, 0.75, 1.0)
IGNORANCE = Forecast((1 / len(BINS),) * len(BINS), failure=0.5)
_BUCKETS = 10
_DIGITS = 12  # figures that differ only by rounding are ties


def brier(probabilities: Sequence[float], bin: int) -> float:
    """Half the squared distance from certainty in the true `bin`: 0 at best, 1 at worst."""
    return sum((p - (k == bin)) ** 2 for k, p in enumerate(probabilities)) / 2


def crps(probabilities: Sequence[float], bin: int) -> float:
    """The mean squared error of the cumulative chance at each edge, so a near miss costs less: 0 to 1."""
    return fmean((below - (k >= bin)) ** 2 for k, below in enumerate(itertools.accumulate(probabilities[:-1])))


def accuracy(probabilities: Sequence[float], bin: int, within: int = 0) -> float:
    """1 if the likeliest bin is `within` so many of the true one, else 0. Bins that tie share the credit."""
    top = max(probabilities)
    return fmean(abs(k - bin) <= within for k, p in enumerate(probabilities) if math.isclose(p, top))


def calibration_error(pairs: Sequence[tuple[Sequence[float], int]]) -> float:
    """The mean gap between the likeliest bin's chance and how often it is right, in ten buckets. 0 for no pairs."""
    gaps = [0.0] * _BUCKETS
    for probabilities, bin in pairs:
        top = max(probabilities)
        gaps[min(int(round(top * _BUCKETS, _DIGITS)), _BUCKETS - 1)] += top - accuracy(probabilities, bin)
    return sum(map(abs, gaps)) / max(1, len(pairs))


def risk_curve(answers: Sequence[tuple[float, float]]) -> list[float]:
    """From pairs of confidence and loss: the mean loss of the most confident one, two and so on. Its mean is the area.

    Ties give the expectation over their orders.
    """
    losses = [fmean(tied) for tied in _ranked(answers) for _ in tied]
    return [total / count for count, total in enumerate(itertools.accumulate(losses), 1)]


def recovered(pool: Sequence[tuple[float, float]], share: float) -> float | None:
    """From pairs of priority and speed: the best speed in the top `share`, rounded up, over the best of all.

    Ties give the expectation over their orders. None if no speed is above 0.
    """
    best = max((speed for _, speed in pool), default=0.0)
    if best <= 0:
        return None
    left, found = _count(share, len(pool)), 0.0
    for tied in _ranked(pool):
        if len(tied) >= left:
            return _expected_best([max(found, speed) for speed in tied], left) / best
        left, found = left - len(tied), max(found, *tied)
    return 1.0


def _count(share: float, total: int) -> int:
    return max(1, math.ceil(round(share * total, 6)))


def _ranked(pairs: Sequence[tuple[float, float]]) -> list[list[float]]:
    """The second items, grouped by equal first items, highest first."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[float(f"{key:.{_DIGITS}g}")].append(value)
    return [groups[key] for key in sorted(groups, reverse=True)]


def _expected_best(speeds: Sequence[float], drawn: int) -> float:
    """The mean, over every way to draw so many without replacement, of the highest."""
    expected, none_yet = 0.0, 1.0
    for passed, speed in enumerate(sorted(speeds, reverse=True)):
        chance = none_yet * drawn / (len(speeds) - passed)
        expected, none_yet = expected + chance * speed, none_yet - chance
    return expected


@dataclass(frozen=True)
class Scores:
    """One forecaster's figures; None where no case supports one. Those of the bins cover the `accepted` cases.

    `risk` is the share of wrong bins, by coverage. `recovered` is by share measured, averaged over `pools`.
    """

    cases: int
    answered: int
    accepted: int
    pools: int
    accuracy: float | None
    within_one: float | None
    brier: float | None
    crps: float | None
    calibration_error: float | None
    failure_brier: float | None
    risk_area: float | None
    risk: dict[float, float | None]
    recovered: dict[float, float | None]
    recovered_at_random: dict[float, float | None]

    def to_dict(self) -> dict[str, Any]:
        return {
            name: {f"{share:g}": figure for share, figure in value.items()} if isinstance(value, dict) else value
            for name, value in asdict(self).items()
        }


def score(labelled: Sequence[Labelled], forecasts: Sequence[Forecast | None]) -> Scores:
    """Score one forecast per case. None is a deferral, and is never dropped.

    A deferral counts as a wrong bin, as `IGNORANCE` in Brier and CRPS, as the least confident of all, and as the first
    to be measured in its pool. Only the calibration error leaves it out, since it states no confidence.
    """
    pairs = list(zip(labelled, forecasts, strict=True))
    timed = [(forecast, bin_of(item.speedup)) for item, forecast in pairs if item.speedup is not None]
    stated = [(forecast.probabilities, bin) for forecast, bin in timed if forecast]
    filled = [((forecast or IGNORANCE).probabilities, bin) for forecast, bin in timed]
    curve = risk_curve([(f.confidence, 1 - accuracy(f.probabilities, bin)) if f else (-1, 1) for f, bin in timed])
    pools = _pools(pairs)
    return Scores(
        cases=len(pairs),
        answered=sum(forecast is not None for forecast in forecasts),
        accepted=len(timed),
        pools=len(pools),
        accuracy=_mean([accuracy(f.probabilities, bin) if f else 0 for f, bin in timed]),
        within_one=_mean([accuracy(f.probabilities, bin, within=1) if f else 0 for f, bin in timed]),
        brier=_mean([brier(*pair) for pair in filled]),
        crps=_mean([crps(*pair) for pair in filled]),
        calibration_error=calibration_error(stated) if stated else None,
        failure_brier=_mean([((f or IGNORANCE).failure - (item.speedup is None)) ** 2 for item, f in pairs]),
        risk_area=_mean(curve),
        risk={share: curve[_count(share, len(curve)) - 1] if curve else None for share in COVERAGES},
        recovered=_recovered(pools),
        recovered_at_random=_recovered([[(0, speed) for _, speed in pool] for pool in pools]),
    )


def _pools(pairs: Sequence[tuple[Labelled, Forecast | None]]) -> list[list[tuple[float, float]]]:
    """Priorities and speeds, for the pools that offer a choice: two or more cases, and not failures alone."""
    pools = defaultdict(list)
    for item, forecast in pairs:
        anchor = item.case.anchor.speed or 1.0
        pools[item.pool].append((anchor * forecast.expected if forecast else math.inf, anchor * (item.speedup or 0)))
    return [pool for pool in pools.values() if len(pool) > 1 and any(speed > 0 for _, speed in pool)]


def _recovered(pools: Sequence[Sequence[tuple[float, float]]]) -> dict[float, float | None]:
    return {share: _mean([recovered(pool, share) or 0 for pool in pools]) for share in SHARES}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
