"""The chances that each forecaster gave, against how often the thing then happened."""

import collections
import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from plotly import graph_objects as go
from sqlite_utils import Database

from archive.views import canvas
from archive.views.subjects import subjects

LATEST = 10_000  # results
_BUCKETS = 10
_TITLE = "The surrogate's calibration"
_EVENTS = ("Accepted, and at least as fast as its anchor", "Rejected")

Pair = tuple[float, bool]  # the chance that was given, and whether it happened


def calibration(db: Database, task: str | None, device: str | None) -> go.Figure:
    scopes = [each.scope for each in subjects(db, task, device)]
    sql = """
        SELECT passage FROM forecasts WHERE task || ' ' || device IN (SELECT value FROM json_each(?))
        AND decision != 'skipped' AND json_extract(passage, '$.outcome') NOT NULL ORDER BY number DESC LIMIT ?
        """
    pairs: dict[tuple[str, int], list[Pair]] = collections.defaultdict(list)
    results = 0
    for (text,) in db.execute(sql, [json.dumps(list(map(" ".join, scopes))), LATEST]):
        passage = json.loads(text)
        speedup = passage["outcome"]["speedup"]
        given = passage["forecasts"] | {"combined": passage["combined"]}
        forecasts = {name: each for name, each in given.items() if each}
        results += bool(forecasts)
        for name, forecast in forecasts.items():
            pairs[name, 0].append((_chance_of_no_loss(forecast), speedup is not None and speedup >= 1))
            pairs[name, 1].append((forecast["failure"], speedup is None))
    if not results:
        return canvas.nothing(_TITLE, "No forecast has been followed by a measurement.")
    made, names = canvas.figure(_TITLE, _EVENTS), sorted({name for name, _ in pairs})
    for (name, event), each in sorted(pairs.items()):
        style = dict.fromkeys(("name", "legendgroup"), canvas.plain(name)) | {"showlegend": not event}
        made.add_trace(_curve(each).update(line_color=canvas.colour(names.index(name)), **style), 1, event + 1)
    diagonal = {"color": canvas.GREY, "dash": "dot", "width": 1}
    made.add_shape(type="line", x0=0, y0=0, x1=1, y1=1, line=diagonal, row="all", col="all")
    made.update_xaxes(title="chance given", range=[-0.05, 1.05], tickformat=".0%")
    made.update_yaxes(range=[-0.05, 1.05], tickformat=".0%")
    note = f"On the latest {results:,} results. The diagonal is perfect, and a larger dot has more results"
    return made.update_layout(title_subtitle_text=note, yaxis_title="how often it happened", margin_t=120)


def _chance_of_no_loss(forecast: dict[str, Any]) -> float:
    """The speed-up bins are given acceptance, and their middle edge is at 1."""
    bins = forecast["probabilities"]
    return float((1 - forecast["failure"]) * sum(bins[len(bins) // 2 :]))


def _curve(pairs: Sequence[Pair]) -> go.Scatter:
    buckets: dict[int, list[Pair]] = collections.defaultdict(list)
    for pair in pairs:
        buckets[min(int(pair[0] * _BUCKETS), _BUCKETS - 1)].append(pair)
    groups = [buckets[at] for at in sorted(buckets)]
    return go.Scatter(
        x=[fmean(chance for chance, _ in group) for group in groups],
        y=[fmean(happened for _, happened in group) for group in groups],
        customdata=list(map(len, groups)),
        mode="lines+markers",
        marker_size=[6 + 16 * (len(group) / len(pairs)) ** 0.5 for group in groups],
        line_width=1,
        hovertemplate="given %{x:.0%}, and it happened in %{y:.0%} of %{customdata:,}",
    )
