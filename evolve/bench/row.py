"""One task's line of the table, from its archive and its last race."""

import dataclasses
import enum
import json
from dataclasses import dataclass, field

from sqlite_utils import Database

from archive import queries
from archive.records import BEST, Attempt
from archive.summary import Scope
from device_agents.baselines import BASELINES
from device_agents.records import Measurement, Ratio
from evolve.bench.clock import Clock

BASELINE = "baseline"
EVEN = Ratio(1.0, 1.0, 1.0)
RIVALS = {"seed": "inductor", "starter": "starter"}  # a column, and the mutator whose fastest attempt it is for
_ALGEBRA_SHARE = 2.0


class Outcome(enum.StrEnum):
    KERNEL = "kernel"
    LIBRARY = "library-only"
    FALLBACK = "fallback"
    FAILED = "failed"
    PENDING = "pending"  # it has had no turn, or its turn was cut short through no fault of its own


@dataclass(frozen=True)
class Row:
    """`speedup` is by "baseline", each of PyTorch's modes and each of `RIVALS`. `algebra` is why it is set apart."""

    task: str
    outcome: Outcome
    cause: str = ""
    campaign: str = ""  # its folder, within the suite's
    device: str = ""
    best: str = ""
    latency_ms: float | None = None
    speedup: dict[str, Ratio] = field(default_factory=dict)
    roofline_share: float | None = None
    found_by: str = ""
    algebra: str = ""
    seconds: float = 0.0
    cost_usd: float | None = 0.0  # None where a model has no price
    evaluations: int = 0
    evaluations_per_hour: float | None = None
    first_win_s: float | None = None
    notes: tuple[str, ...] = ()


def rivals(db: Database, scope: Scope) -> dict[str, Attempt]:
    sql = """
        SELECT * FROM proposals WHERE task = ? AND device = ? AND mutator = ? AND accepted AND speedup NOT NULL
        ORDER BY speedup DESC LIMIT 1
        """
    found = ((key, row) for key, mutator in RIVALS.items() for row in db.query(sql, [*scope, mutator]))
    return {key: queries.attempt_from(row) for key, row in found}


def row_of(name: str, db: Database, scope: Scope, best: Attempt, race: Measurement, clock: Clock) -> Row:
    judged = db.execute(
        "SELECT count(*) FROM proposals WHERE state = 'judged' AND task = ? AND device = ?", scope
    ).fetchone()[0]
    sql = "SELECT count(*), sum(cost_usd) FROM llm_calls WHERE task = ? AND device = ?"
    calls, cost_usd = db.execute(sql, scope).fetchone()
    row = Row(
        name,
        Outcome.FAILED,
        device=scope[1],
        best=best.id,
        seconds=clock.spent_s(),
        cost_usd=cost_usd if calls else 0.0,
        evaluations=judged,
        evaluations_per_hour=3600 * judged / clock.spent_s() if clock.spent_s() else None,
    )
    if not race.accepted:
        return dataclasses.replace(row, cause=f"its best failed in the last race ({race.reason}): {race.message}")
    fallback = best.mutator == "baseline"
    measured = min((race.speedup[each] for each in BASELINES if each in race.speedup), key=lambda ratio: ratio.value)
    won_at = None if fallback else _first_win_at(db, scope)
    return dataclasses.replace(
        row,
        outcome=Outcome.FALLBACK if fallback else Outcome.KERNEL if best.measurement.own_kernel else Outcome.LIBRARY,
        latency_ms=race.latency_ms,
        speedup={BASELINE: EVEN if fallback else measured} | race.speedup | race.versus,
        roofline_share=race.roofline_share,
        found_by=_found_by(db, best.id),
        algebra=_algebra(db, best.id, race.roofline_share),
        first_win_s=None if won_at is None else clock.spent_s(until=won_at),
        notes=race.notes,
    )


def _first_win_at(db: Database, scope: Scope) -> float | None:
    """One that later failed a check, or was no faster when it was confirmed, did not beat the baseline."""
    sql = """
        SELECT min(m.created_at) FROM promotions m CROSS JOIN proposals p ON p.id = m.attempt
        WHERE m.task = ? AND m.device = ? AND m.title = ? AND p.mutator != 'baseline' AND p.accepted
        AND (p.depth != 'confirm' OR p.speedup_low > 1)
        """
    return db.execute(sql, [*scope, BEST]).fetchone()[0]


def _found_by(db: Database, id: str) -> str:
    """The last model to have a hand in its line of first parents, or else the seed at the root."""
    while True:
        sql = "SELECT model, note, mutator, parents FROM proposals WHERE id = ?"
        model, note, mutator, parents = db.execute(sql, [id]).fetchone()
        if model or not json.loads(parents):
            return model or (f"starter: {note}" if mutator == "starter" else note or mutator)
        id = json.loads(parents)[0]


def _algebra(db: Database, id: str, roofline_share: float | None) -> str:
    sql = """
        WITH RECURSIVE line(id) AS (
            SELECT ? UNION SELECT j.value FROM line JOIN proposals p ON p.id = line.id, json_each(p.parents) j
        )
        SELECT note FROM line JOIN proposals USING (id) WHERE mutator = 'starter' AND instr(note, 'algebra:')
        """
    if found := db.execute(sql, [id]).fetchone():
        return found[0]
    if roofline_share and roofline_share > _ALGEBRA_SHARE:
        return f"it runs {roofline_share:.1f} times as fast as the roofline of the task's own operations"
    return ""
