"""The best kernel against what was spent to find it, in one campaign or two."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from plotly import graph_objects as go
from sqlite_utils import Database

from archive.records import BEST
from archive.views import canvas
from archive.views.subjects import KERNEL, Subject, choose, subjects
from device_agents.records import InputError

MOST_DOTS = 1500  # in one figure
MOST_STEPS = 500
_AXES = {"measurements": "candidates judged", "time": "hours of running", "money": "dollars paid for LLM calls"}
_UNPRICED = "No LLM call has a known price."


@dataclass(frozen=True)
class _Meter:
    """How much had been spent by each of the sorted `times`."""

    times: numpy.ndarray
    spent: numpy.ndarray

    def at(self, moments: Sequence[float]) -> list[float]:
        return list(numpy.append(0, self.spent)[numpy.searchsorted(self.times, moments, side="right")].tolist())


def _table(db: Database, sql: str, parameters: Sequence[str] = (), columns: int = 1) -> numpy.ndarray:
    """An array for each column, in the order of the first. A null becomes NaN."""
    rows = numpy.array(db.execute(sql, parameters).fetchall(), dtype=float).reshape(-1, columns)
    return rows[numpy.argsort(rows[:, 0], kind="stable")].T


def _clock(db: Database) -> _Meter:
    """Hours since the first run began, less the break before each later one. A killed run has no recorded end."""
    starts = _table(db, "SELECT min(started_at) FROM runs GROUP BY run")[0]
    sql = """
        SELECT judged_at FROM proposals WHERE judged_at NOT NULL UNION ALL SELECT created_at FROM promotions
        UNION ALL SELECT ended_at FROM runs WHERE ended_at NOT NULL
        """
    times = numpy.union1d(starts, _table(db, sql)[0])
    waits = numpy.diff(times, prepend=times[:1])
    return _Meter(times, numpy.where(numpy.isin(times, starts), 0, waits).cumsum() / 3600)


def _thinned(count: int, most: int) -> list[int]:
    """Evenly spaced indices, with the first and the last."""
    return list(numpy.linspace(0, count - 1, min(count, max(most, 2))).round().astype(int).tolist())


class _History:
    """Of one subject. Measurements and money are its own, and the `clock` is the whole campaign's."""

    def __init__(self, db: Database, subject: Subject, by: str, clock: _Meter | None, attempts: numpy.ndarray) -> None:
        self._db, self.subject = db, subject
        judged, speedups, numbers = attempts
        self._timed = numbers[~numpy.isnan(speedups)].astype(int)
        self.meter = clock or _Meter(judged, numpy.arange(1, len(judged) + 1))
        if by == "money":
            sql = "SELECT created_at, cost_usd FROM llm_calls WHERE task = ? AND device = ? AND cost_usd NOT NULL"
            times, costs = _table(db, sql, subject.scope, 2)
            self.meter = _Meter(times, costs.cumsum())
        self._end = numpy.inf if by == "money" else judged.max(initial=0)

    def line(self, most: int, **style: Any) -> go.Scatter | None:
        """Each holder of the title of best, less those that failed a later check, and on to the last that was spent."""
        sql = f"""
            SELECT m.created_at, {KERNEL} FROM promotions m CROSS JOIN proposals p ON p.id = m.attempt
            WHERE m.task = ? AND m.device = ? AND m.title = ? AND p.accepted AND p.speedup NOT NULL
            AND (p.depth != 'confirm' OR p.speedup_low > 1) ORDER BY m.number
            """
        bests = list(self._db.query(sql, [*self.subject.scope, BEST]))
        if not bests:
            return None
        bests = [bests[at] for at in _thinned(len(bests), most)]
        bests.append(bests[-1] | {"created_at": max(self._end, bests[-1]["created_at"])})
        x, y = self.meter.at([each["created_at"] for each in bests]), [each["speedup"] for each in bests]
        sizes = [7] * (len(bests) - 1) + [0]
        symbols = ["x" if each["outdated"] else "circle" for each in bests]
        marks = {
            "mode": "lines+markers",
            "line_shape": "hv",
            "marker": {"size": sizes, "opacity": 1, "symbol": symbols},
        }
        return go.Scatter(x=x, y=y, **marks, **canvas.about(bests), **style)

    def dots(self, most: int, **style: Any) -> go.Scatter:
        numbers = ", ".join(map(str, self._timed[_thinned(len(self._timed), most)]))
        rows = list(self._db.query(f"SELECT p.judged_at, {KERNEL} FROM proposals p WHERE number IN ({numbers})"))
        x, y = self.meter.at([each["judged_at"] for each in rows]), [each["speedup"] for each in rows]
        return go.Scatter(x=x, y=y, mode="markers", opacity=0.35, showlegend=False, **canvas.about(rows), **style)

    @property
    def timed(self) -> int:
        return len(self._timed)


class Campaign:
    """An archive at one moment, whose clock and attempts are read once for any number of figures."""

    def __init__(self, db: Database, name: str = "") -> None:
        self.db, self.name = db, name
        sql = "SELECT judged_at, speedup, number FROM proposals WHERE task = ? AND device = ? AND judged_at NOT NULL"
        self._attempts = functools.cache(lambda scope: _table(db, sql, scope, 3))

    @functools.cached_property
    def _clock(self) -> _Meter:
        return _clock(self.db)

    def histories(self, found: Sequence[Subject], by: str) -> list[_History]:
        clock = self._clock if by == "time" else None
        return [_History(self.db, each, by, clock, self._attempts(each.scope)) for each in found]


def _drawn(title: str, by: str, histories: Sequence[_History], traces: Sequence[go.Scatter | None]) -> go.Figure:
    if by == "money" and not any(len(each.meter.times) for each in histories):
        return canvas.nothing(title, _UNPRICED)
    shown = [trace for trace in traces if trace is not None and len(trace.x)]
    if not shown:
        return canvas.nothing(title, "No kernel has been timed yet.")
    unit = _AXES[by]
    if by == "time" and max(max(trace.x) for trace in shown) < 2:
        unit = "minutes of running"
        for trace in shown:
            trace.x = [60 * hours for hours in trace.x]
    made = canvas.figure(title).add_traces(shown).add_hline(1, line={"color": canvas.GREY, "dash": "dot", "width": 1})
    return made.update_layout(
        xaxis={"title": unit, "rangemode": "tozero"},
        yaxis={"title": canvas.SPEEDUP, "rangemode": "tozero", "ticksuffix": "x", "ticklabelstandoff": 8},
    )


def progress(db: Database, by: str, task: str | None, device: str | None) -> go.Figure:
    by = choose("measure of progress", by, _AXES)
    return progress_of(Campaign(db), subjects(db, task, device), by)


def progress_of(campaign: Campaign, found: Sequence[Subject], by: str, most_dots: int = MOST_DOTS) -> go.Figure:
    histories = campaign.histories(found, by)
    traces: list[go.Scatter | None] = []
    dots = 0
    for index, each in enumerate(histories):
        style = {"name": canvas.plain(each.subject.label, 60), "legendgroup": str(index)}
        cloud = each.dots(most_dots // len(histories), marker={"color": canvas.colour(index), "size": 5}, **style)
        line = each.line(MOST_STEPS // len(histories), line_color=canvas.colour(index), **style)
        traces += [cloud, line]
        dots += len(cloud.x)
    alone = len(histories) == 1
    made = _drawn(f"Progress of {histories[0].subject.label}" if alone else "Progress", by, histories, traces)
    if made.data:
        timed = sum(each.timed for each in histories)
        sample = f"{dots:,} of the {timed:,} timed candidates" if dots < timed else "the timed candidates"
        crossed = any("x" in (trace.marker.symbol or ()) for trace in made.data)
        sample += ". A cross was measured before an upgrade" * crossed
        made.update_layout(title_subtitle_text=f"Lines follow the best, and dots are {sample}", showlegend=not alone)
    return made


def comparison(campaigns: Sequence[tuple[str, Database]], by: str, task: str | None, device: str | None) -> go.Figure:
    """Of two named campaigns, on the tasks that they share. The second's lines are dashed."""
    by = choose("measure of progress", by, _AXES)
    found = in_common([subjects(db, task, device) for _, db in campaigns])
    return comparison_of([Campaign(db, name) for name, db in campaigns], found, by)


def in_common(found: Sequence[Sequence[Subject]]) -> list[list[Subject]]:
    """Each campaign's subjects whose task all of them have. Raises InputError if there is none."""
    shared = set.intersection(*({each.task for each in side} for side in found))
    if not shared:
        raise InputError("the two campaigns have no task in common, so their speed-ups cannot be compared")
    return [[each for each in side if each.task in shared] for side in found]


def comparison_of(campaigns: Sequence[Campaign], found: Sequence[Sequence[Subject]], by: str) -> go.Figure:
    scopes = list(dict.fromkeys(each.scope for side in found for each in side))
    histories: list[_History] = []
    traces = []
    for side, campaign in enumerate(campaigns):
        for each in campaign.histories(found[side], by):
            label = campaign.name if len(scopes) == 1 else f"{campaign.name}: {each.subject.label}"
            if by == "money" and not len(each.meter.times):
                label = f"{label} (no priced call)"
            shade = canvas.colour(side if len(scopes) == 1 else scopes.index(each.subject.scope))
            style = {"name": canvas.plain(label), "line_color": shade, "line_dash": "dash" if side else "solid"}
            histories.append(each)
            traces.append(each.line(MOST_STEPS // len(scopes), **style))
    title = f"Two campaigns for {found[0][0].label}" if len(scopes) == 1 else "Two campaigns"
    return _drawn(title, by, histories, traces).update_layout(showlegend=True)
