"""How near the baselines and the fastest kernels come to what the device allows."""

from typing import Any

from plotly import graph_objects as go
from sqlite_utils import Database

from archive.records import BEST
from archive.views import canvas
from archive.views.subjects import Subject, holders, subjects

_MOST_KERNELS = 10


def roofline(db: Database, task: str | None, device: str | None) -> go.Figure:
    found = subjects(db, task, device)
    return roofline_of(db, found[0]) if found else canvas.nothing("Roofline", "No run has begun.")


def roofline_of(db: Database, subject: Subject) -> go.Figure:
    title, info, rates = f"Roofline of {subject.label}", subject.info, subject.device
    if not info.roofline_ms:
        return canvas.nothing(title, "The device has no measured roofline for this task.")
    timed: dict[str, dict[str, Any]] = {}
    for each in sorted(holders(db, subject), key=lambda each: each["title"] != BEST):
        if each["mutator"] != "baseline" and each["latency_ms"]:
            timed.setdefault(each["id"], each | {"share": each["share"] or info.roofline_ms / each["latency_ms"]})
    kernels = sorted(list(timed.values())[:_MOST_KERNELS], key=lambda each: -each["share"])
    has_roof = bool(info.flops and info.bytes_moved and rates.bandwidth_gb_s and rates.peak_gflop_s)
    made = canvas.figure(title, ["", ""] if has_roof else [""], horizontal_spacing=0.2)
    _shares(made, subject, info.roofline_ms, kernels, column=1 + has_roof)
    if has_roof:
        _roof(made, subject, info.roofline_ms, kernels)
    operations = f" and {info.flops:,} counted operations" if info.flops else ""
    least = f"{info.bytes_moved:,} bytes{operations} take at least {info.roofline_ms:.4g} ms"
    return made.update_layout(title_subtitle_text=least, showlegend=has_roof, legend={"orientation": "h", "y": -0.2})


def _shares(made: go.Figure, subject: Subject, least_ms: float, kernels: list[dict[str, Any]], column: int) -> None:
    baselines = subject.info.baseline_ms
    names = [
        *(f"{each['language']} {each['id']}" + " (best)" * (each["title"] == BEST) for each in kernels),
        *baselines,
    ]
    own = [each["share"] for each in kernels]
    theirs = [least_ms / ms for ms in baselines.values()]
    bars = {"orientation": "h", "texttemplate": "%{x:.0%}", "showlegend": False} | canvas.OUTSIDE
    for trace in (
        go.Bar(x=own, y=list(range(len(own))), marker_color=canvas.colour(0), **canvas.about(kernels), **bars),
        go.Bar(x=theirs, y=list(range(len(own), len(names))), marker_color=canvas.GREY, **_times(baselines), **bars),
    ):
        made.add_trace(trace, 1, column)
    made.add_vline(1, line={"color": "black", "dash": "dash", "width": 1}, row=1, col=column)
    span = [0, 1.1 * max([1, *own, *theirs])]
    made.update_xaxes(title="share of the roofline", tickformat=".0%", range=span, row=1, col=column)
    made.update_yaxes(**canvas.ticks(names), autorange="reversed", row=1, col=column)
    made.update_layout(barmode="overlay")


def _times(times_ms: dict[str, float]) -> dict[str, Any]:
    return {"hovertext": [f"{canvas.plain(name)}: {ms:.4g} ms" for name, ms in times_ms.items()], "hoverinfo": "text"}


def _roof(made: go.Figure, subject: Subject, least_ms: float, kernels: list[dict[str, Any]]) -> None:
    """The task's own limit is marked too: it passes the roof if its data fit a cache, or are of a narrower type."""
    info, bandwidth, peak = subject.info, subject.device.bandwidth_gb_s, subject.device.peak_gflop_s
    assert bandwidth and peak
    intensity, ridge = info.flops / info.bytes_moved, peak / bandwidth
    x = [min(intensity, ridge) / 8, ridge, max(intensity, ridge) * 8]
    y = [min(peak, bandwidth * each) for each in x]
    made.add_trace(go.Scatter(x=x, y=y, mode="lines", name="main memory and peak rate", line_color="black"), 1, 1)
    limit = {"this task's limit": least_ms}
    for name, times_ms, marker, hover in (
        ("this task's limit", [least_ms], {"color": "black", "symbol": "x"}, _times(limit)),
        ("baselines", list(info.baseline_ms.values()), {"color": canvas.GREY}, _times(info.baseline_ms)),
        ("kernels", [each["latency_ms"] for each in kernels], {"color": canvas.colour(0)}, canvas.about(kernels)),
    ):
        y = [info.flops / ms / 1e6 for ms in times_ms]
        trace = go.Scatter(x=[intensity] * len(y), y=y, mode="markers", name=name, marker=marker | {"size": 9}, **hover)
        made.add_trace(trace, 1, 1)
    made.update_xaxes(title="operations for each byte", type="log", dtick=1, row=1, col=1)
    made.update_yaxes(title="GFLOP/s", type="log", dtick=1, row=1, col=1)
