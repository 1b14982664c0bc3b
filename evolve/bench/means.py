"""What a suite's rows add up to."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from device_agents.judge.workloads import mean_ratio
from device_agents.records import Ratio
from evolve.bench.row import BASELINE, EVEN, Outcome, Row

THRESHOLDS = (1.0, 1.5, 2.0, 3.0, 5.0, 10.0)


@dataclass(frozen=True)
class Means:
    """Over some finished tasks. `counted` is how many are in each mean, and `fast_p` is by what is beaten, then p."""

    tasks: int
    geomean: dict[str, Ratio]
    counted: dict[str, int]
    fast_p: dict[str, dict[str, float]]


@dataclass(frozen=True)
class Totals:
    """`headline` leaves out the tasks where algebra removes most of the work."""

    device: str
    tasks: int
    outcomes: dict[str, int]
    algebra: int
    headline: Means
    all: Means
    seconds: float
    cost_usd: float | None
    evaluations: int


def _means(rows: Sequence[Row]) -> Means:
    """A failed task leaves its user with the baseline, so it counts as 1.0 and as a miss."""
    failed = [EVEN for row in rows if row.outcome is Outcome.FAILED]
    keys = dict.fromkeys([BASELINE] * bool(rows) + [key for row in rows for key in row.speedup])
    ratios = {key: [row.speedup[key] for row in rows if key in row.speedup] + failed for key in keys}
    return Means(
        len(rows),
        {key: mean_ratio(each, [1.0] * len(each)) for key, each in ratios.items()},
        {key: len(each) for key, each in ratios.items()},
        {
            key: {f"{p:g}": sum(ratio.value > p for ratio in ratios.get(key, ())) / len(rows) for p in THRESHOLDS}
            for key in (BASELINE, "eager")
            if rows
        },
    )


def add_up(rows: Sequence[Row]) -> Totals:
    finished = [row for row in rows if row.outcome is not Outcome.PENDING]
    counts = collections.Counter(row.outcome for row in rows)
    costs = [row.cost_usd for row in rows if row.cost_usd is not None]
    return Totals(
        next((row.device for row in rows if row.device), ""),
        len(rows),
        {outcome.value: counts[outcome] for outcome in Outcome},
        sum(bool(row.algebra) for row in rows),
        _means([row for row in finished if not row.algebra]),
        _means(finished),
        sum(row.seconds for row in rows),
        sum(costs) if len(costs) == len(rows) else None,
        sum(row.evaluations for row in rows),
    )
