"""The grid, seen along two of its axes."""

from typing import Any

from plotly import graph_objects as go
from sqlite_utils import Database

from archive import queries
from archive.axes import Axis
from archive.descriptors import AXES
from archive.records import BEST
from archive.views import canvas
from archive.views.subjects import choose, holders, subjects
from device_agents.languages import LANGUAGES
from device_agents.records import InputError


def heat_map(
    db: Database, x: str | None, y: str | None, task: str | None, device: str | None, language: str | None
) -> go.Figure:
    found, stored = subjects(db, task, device), queries.grid(db)
    if not (found and stored):
        return canvas.nothing("Elites", "No run has begun.")
    grid = stored[1]
    places = _places(grid.names, x, y)
    language = None if language is None else choose("language", language, LANGUAGES)
    title = f"Elites of {found[0].label}" + (f", in {language}" if language else "")
    squares: dict[tuple[int, ...], list[dict[str, Any]]] = {}
    for elite in holders(db, found[0]):
        if elite["title"] != BEST and language in (None, elite["language"]):
            cell = elite["cell"].split(",")
            squares.setdefault(tuple(0 if at is None else int(cell[at]) for at in places), []).append(elite)
    if not squares:
        return canvas.nothing(title, "No kernel holds a cell yet.")
    across, up = (None if at is None else grid.axes[at] for at in places)
    rows = [[squares.get((i, j)) for i in range(len(level_names(across)))] for j in range(len(level_names(up)))]
    trace = go.Heatmap(
        z=[[each and each[0]["speedup"] for each in row] for row in rows],
        text=[[f"{each[0]['speedup']:.2f}x" if each else "" for each in row] for row in rows],
        hovertext=[[each and _hover(each) for each in row] for row in rows],
        customdata=[[each and each[0]["id"] for each in row] for row in rows],
        texttemplate="%{text}",
        hoverinfo="text",
        hoverongaps=False,
        zmin=0,
        zmax=max(1, *(each[0]["speedup"] for each in squares.values())),
        xgap=3,
        ygap=3,
        colorscale="Blues",
        colorbar={"title": {"text": canvas.SPEEDUP, "side": "right"}, "ticksuffix": "x"},
    )
    rest = [name for at, name in enumerate(grid.names) if at not in places]
    made = canvas.figure(title).add_trace(trace)
    return made.update_layout(
        title_subtitle_text=canvas.plain(f"The fastest over {', '.join(rest)}") if rest else None,
        plot_bgcolor="#f1f3f4",
        xaxis=_layout(across),
        yaxis=_layout(up),
    )


def _places(names: tuple[str, ...], *given: str | None) -> list[int | None]:
    """Where each axis is in a cell. One that is not given is the first that is left, or None."""
    chosen = [None if name is None else names.index(choose("axis", name, names)) for name in given]
    if chosen[0] is not None and chosen[0] == chosen[1]:
        raise InputError(f"x and y are both {names[chosen[0]]}; choose two different axes")
    spare = (at for at in range(len(names)) if at not in chosen)
    return [next(spare, None) if at is None else at for at in chosen]


def _hover(elites: list[dict[str, Any]]) -> str:
    among = f", the fastest of {len(elites)} elites here" if len(elites) > 1 else ""
    return f"{canvas.hover(elites[0])}<br>cell ({canvas.plain(elites[0]['cell'])}){among}"


def level_names(axis: Axis | None) -> list[str]:
    if axis is None:
        return [""]
    if axis.labels:
        return list(axis.labels)
    if axis.of in AXES:
        spans = zip((0, *axis.edges), (*axis.edges, 4), strict=True)
        return [" or ".join(AXES[axis.of][int(low) : int(high)]) for low, high in spans]
    between = (f"{low:g} to under {high:g}" for low, high in zip(axis.edges, axis.edges[1:], strict=False))
    return [f"under {axis.edges[0]:g}", *between, f"{axis.edges[-1]:g} or more"]


def _layout(axis: Axis | None) -> dict[str, Any]:
    borders = {"tick0": 0.5, "dtick": 1, "showgrid": True, "gridcolor": "white", "gridwidth": 3}
    title = canvas.plain(axis.name) if axis else None
    return canvas.ticks(level_names(axis)) | {"title": title, "showgrid": False, "minor": borders}
