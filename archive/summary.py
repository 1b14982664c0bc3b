"""A campaign in figures."""

import collections
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from archive import lock, queries
from archive.gate_reports import SurrogateSummary, add_up, read_reports
from archive.records import BEST, Attempt
from archive.views.markup import render
from archive.yields import Yield, Yields
from device_agents.records import Depth, Reason


@dataclass(frozen=True)
class Best:
    """The fastest attempt. Speed-ups are by baseline, "eager" and "compile", and `interval` bounds each at 99%."""

    id: str
    mutator: str
    language: str | None
    latency_ms: float | None
    speedup: dict[str, float]
    interval: dict[str, tuple[float, float]]
    roofline_share: float | None
    own_kernel: bool
    confirmed: bool
    outdated: bool = False  # its figures are from before a change of driver, compiler or PyTorch
    judged_by: str = "kernelfarm"  # or "your harness"
    workloads: list[dict[str, Any]] = field(default_factory=list)  # the figures of each, if the task lists any
    sol_score: float | None = None

    @classmethod
    def of(cls, attempt: Attempt) -> "Best":
        m = attempt.measurement
        return cls(
            attempt.id,
            attempt.mutator,
            attempt.language,
            m.latency_ms,
            {name: ratio.value for name, ratio in m.speedup.items()},
            {name: (ratio.low, ratio.high) for name, ratio in m.speedup.items()},
            m.roofline_share,
            m.own_kernel,
            m.depth is Depth.CONFIRM and not attempt.outdated,
            attempt.outdated,
            m.evidence.get("judged_by", "kernelfarm"),
            [{k: v for k, v in row.items() if k not in ("call", "key")} for row in m.evidence.get("workloads", ())],
            m.evidence.get("sol_score"),
        )


@dataclass(frozen=True)
class Result:
    """One task on one kind of device. `elites` counts the cells that each language holds."""

    task: str
    device: str
    evaluations: int
    elites: dict[str, int]
    best: Best | None


@dataclass(frozen=True)
class Summary:
    """Counts are for the whole campaign. `task`, `device` and `best` are those of the first of its `results`."""

    task: str = ""
    device: str = ""
    evaluations: int = 0
    accepted: int = 0
    cells: int = 0
    llm_calls: int = 0
    best: Best | None = None
    results: list[Result] = field(default_factory=list)
    outcomes: dict[str, int] = field(default_factory=dict)  # judged candidates, by reason
    unjudged: dict[str, int] = field(default_factory=dict)  # the other proposals, by state
    device_seconds: float = 0.0  # for which a device had work of some run, added up over devices
    tokens: int = 0
    cost_usd: float | None = None  # None while no call has had a price
    yields: list[Yield] = field(default_factory=list)
    surrogate: SurrogateSummary = field(default_factory=SurrogateSummary)
    stopped: str | None = None  # why the latest run ended; None if it is live, or was killed
    live: str | None = None  # what a run or a `serve` is doing now, such as "searching" or "paused"

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _repr_html_(self) -> str:
        return render("summary", summary=self, path=None)


Scope = tuple[str, str]  # a task's id, and a kind of device


class Tally:
    """All that a summary needs: read once, and then kept up by the writer, so that showing it costs little."""

    def __init__(self, db: Database) -> None:
        self.outcomes: collections.Counter[str] = collections.Counter()
        self.unjudged: collections.Counter[str] = collections.Counter()
        self.judged: dict[Scope, collections.Counter[str | None]] = collections.defaultdict(collections.Counter)
        columns = "state, task, device, language, reason"
        for state, task, device, language, reason, count in db.execute(
            f"SELECT {columns}, count(*) FROM proposals GROUP BY {columns}"
        ):
            if state == "judged":
                self.outcomes[reason] += count
                self.judged[task, device][language] += count
            else:
                self.unjudged[state] += count
        sql = "SELECT count(*), total(tokens_in) + total(tokens_out), sum(cost_usd) FROM llm_calls"
        self.llm_calls, self.tokens, self.cost_usd = db.execute(sql).fetchone()
        self.device_s = db.execute("SELECT total(device_s) FROM runs").fetchone()[0]
        self.yields, self.gates = Yields(db), read_reports(db)
        self.names = {(row["task"], row["device"]): row["name"] for row in queries.scopes(db)}  # of tasks, in order
        self.lately_read: dict[str, Attempt] = {}  # by the writer's stores, which drop what they change
        self.revision = 0  # it rises whenever holders may have changed
        self.holders = {scope: queries.holders(db, *scope) for scope in self.names}

    def _result(self, scope: Scope) -> Result:
        holders = self.holders[scope]
        elites = collections.Counter(str(each.language) for title, each in holders.items() if title != BEST)
        best = Best.of(holders[BEST]) if BEST in holders else None
        return Result(self.names[scope], scope[1], self.judged[scope].total(), dict(sorted(elites.items())), best)

    def summary(self, stopped: str | None = None) -> Summary:
        results = list(map(self._result, self.names))
        first = results[0] if results else Result("", "", 0, {}, None)
        return Summary(
            task=first.task,
            device=first.device,
            evaluations=self.outcomes.total(),
            accepted=self.outcomes[Reason.OK],
            cells=sum(sum(result.elites.values()) for result in results),
            llm_calls=self.llm_calls,
            best=first.best,
            results=results,
            outcomes=dict((+self.outcomes).most_common()),
            unjudged=dict(+self.unjudged),
            device_seconds=self.device_s,
            tokens=int(self.tokens),
            cost_usd=self.cost_usd,
            yields=self.yields.all(),
            surrogate=add_up(self.gates),
            stopped=stopped,
        )


def summarise(db: Database) -> Summary:
    file = db.execute("PRAGMA database_list").fetchone()[2]
    holder = lock.holder(Path(file).parent) if Path(file).name == queries.FILE_NAME else None
    purpose, phase = holder or ("", "")
    with queries.naming_damage(Path(file)), db.atomic():  # one snapshot, though a run may be writing
        latest = db.execute("SELECT stopped FROM runs ORDER BY number DESC LIMIT 1").fetchone()
        summary = Tally(db).summary(latest[0] if latest and purpose != lock.RUN else None)
    live = {lock.RUN: phase or "starting", lock.SERVE: "serving ask and tell"}.get(purpose)
    return dataclasses.replace(summary, live=live)
