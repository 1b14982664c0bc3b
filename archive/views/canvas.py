"""What all figures share: their look, and labels that stay text."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

from plotly import graph_objects as go
from plotly.subplots import make_subplots

SPEEDUP = "speed-up over the faster baseline"
OUTSIDE = {"textposition": "outside", "cliponaxis": False}  # for the text of bars
GREY = "#9aa0a6"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b")


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def plain(text: object, most: int = 100) -> str:
    """One line that Plotly shows as it is. Left alone, Plotly reads tags, TeX between dollars, and `%{...}`."""
    line = "".join(char for char in " ".join(str(text).split()) if char.isprintable())
    line = line if len(line) <= most else f"{line[: most - 1]}…"
    return html.escape(line, quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def hover(kernel: Mapping[str, Any]) -> str:
    """From the columns in `subjects.KERNEL`."""
    figures = f"{kernel['speedup']:.2f}x" + (f", {kernel['latency_ms']:.4g} ms" if kernel["latency_ms"] else "")
    origin = ", ".join(filter(None, (kernel["language"], kernel["operator"], kernel["model"])))
    check = "before an upgrade" if kernel["outdated"] else kernel["depth"]
    lines = (f"{kernel['id']}: {figures} ({check})", origin, kernel["note"])
    return "<br>".join(plain(line) for line in lines if line)


def about(kernels: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For a trace with a mark for each kernel. `customdata` has their ids, for whatever handles a click."""
    return {"hovertext": list(map(hover, kernels)), "hoverinfo": "text", "customdata": [each["id"] for each in kernels]}


def figure(title: str, panels: Sequence[str] = (), **layout: Any) -> go.Figure:
    """With `panels`, which are their titles, it has that many side by side."""
    made = make_subplots(1, len(panels), subplot_titles=panels, **layout) if panels else go.Figure()
    made.update_annotations(font_size=13)
    made.update_layout(modebar_remove=["sendChartToCloud"])  # a button that would upload the figure
    return made.update_layout(template="plotly_white", title=plain(title, 120), height=460, hoverlabel_align="left")


def nothing(title: str, why: str) -> go.Figure:
    """A figure with no traces, which says why."""
    made = figure(title).update_layout(height=220, xaxis_visible=False, yaxis_visible=False)
    return made.add_annotation(text=why, xref="paper", yref="paper", x=0.5, y=0.5, showarrow=False, font_size=14)


def ticks(labels: Sequence[str]) -> dict[str, Any]:
    """For an axis whose marks stand at 0, 1 and so on. Plotly would merge equal labels, and parse some as dates."""
    return {"tickvals": list(range(len(labels))), "ticktext": [plain(label, 40) for label in labels], "zeroline": False}
