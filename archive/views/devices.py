"""One task's fastest kernels, on each kind of device and in each language."""

from collections.abc import Sequence
from typing import Any

from plotly import graph_objects as go
from sqlite_utils import Database

from archive.records import BEST
from archive.views import canvas
from archive.views.subjects import Subject, holders, subjects


def side_by_side(db: Database, task: str | None) -> go.Figure:
    found = subjects(db, task)
    return devices_of(db, found) if found else canvas.nothing("Devices", "No run has begun.")


def devices_of(db: Database, found: Sequence[Subject]) -> go.Figure:
    """Of the first one's task."""
    title = f"{found[0].title} on each device"
    found = sorted((each for each in found if each.task == found[0].task), key=lambda each: each.device.kind)
    fastest: dict[str, dict[int, dict[str, Any]]] = {}
    for place, subject in enumerate(found):
        # The best has beaten the others side by side, whatever their own figures say.
        for kernel in sorted(holders(db, subject), key=lambda each: each["title"] != BEST):
            if kernel["language"]:
                fastest.setdefault(kernel["language"], {}).setdefault(place, kernel)
    baselines = {at: min(each.info.baseline_ms.values()) for at, each in enumerate(found) if each.info.baseline_ms}
    if not (fastest or baselines):
        return canvas.nothing(title, "No kernel has been timed yet.")
    made = canvas.figure(title, ["Time in ms (lower is better)", "Speed-up over that device's faster baseline"])
    times, speedups = {"texttemplate": "%{y:.3~g}"}, {"texttemplate": "%{y:.2f}x", "showlegend": False}
    bars = {"x": list(baselines), "hoverinfo": "name+y"} | _series("faster baseline", canvas.GREY)
    made.add_trace(go.Bar(y=list(baselines.values()), **bars, **times), 1, 1)
    made.add_trace(go.Bar(y=[1] * len(baselines), **bars, **speedups), 1, 2)
    for index, language in enumerate(sorted(fastest)):
        kernels = list(fastest[language].values())
        bars = {"x": list(fastest[language])} | _series(language, canvas.colour(index)) | canvas.about(kernels)
        made.add_trace(go.Bar(y=[each["latency_ms"] for each in kernels], **bars, **times), 1, 1)
        made.add_trace(go.Bar(y=[each["speedup"] for each in kernels], **bars, **speedups), 1, 2)
    return made.update_traces(**canvas.OUTSIDE).update_xaxes(**canvas.ticks([each.device.kind for each in found]))


def _series(name: str, colour: str) -> dict[str, Any]:
    return dict.fromkeys(("name", "legendgroup", "offsetgroup"), canvas.plain(name)) | {"marker_color": colour}
