"""Give a stopped campaign other axes."""

import contextlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from archive import lock, queries
from archive.axes import BUILT_IN
from archive.grid import Axis, Grid
from archive.summary import Summary, summarise
from archive.writer import Writer
from device_agents.records import InputError
from evolve import folder, terminal
from evolve.config import load_config
from evolve.progress import printable

_NO_AXES = ("none", "[]")


def rebin(
    out: str | os.PathLike[str],
    axes: str | Sequence[str | Mapping[str, Any]] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
) -> Summary:
    """Sort a stopped campaign's attempts into another grid, which later runs keep. Nothing is measured or deleted.

    `axes` are names and definitions, or names with commas; by default they are the configuration's `search.axes`. A
    name is looked up there, then among the built-in axes, and then among those that the archive has had.
    """
    home, configured = Path(out).expanduser(), load_config(config).search.grid
    with queries.reading(home) as db:
        earlier = [Grid.from_json(text) for (text,) in db.execute("SELECT axes FROM grids ORDER BY number")]
    grid = configured if axes is None else _chosen(axes, earlier, configured)
    if grid is None:
        now = ",".join(earlier[-1].names if earlier else ()) or "none"
        raise InputError(f"name the new axes with --axes, or as search.axes in farm.yaml; the archive's are {now}")
    path = home / queries.FILE_NAME if home.is_dir() else home
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(folder.locked(path.parent, lock.REBIN))
        except folder.Taken as taken:
            remedy = "try again when its `ask` or `tell` is done" if taken.briefly else f"stop it first: {taken}"
            raise InputError(f"a live campaign cannot be re-binned; {remedy}") from None
        Writer(path, None, grid).close()
        return summarise(stack.enter_context(queries.reading(path)))


def _chosen(axes: str | Sequence[str | Mapping[str, Any]], earlier: list[Grid], configured: Grid | None) -> Grid:
    known: dict[str, Axis] = {axis.name: axis for grid in earlier for axis in grid.axes} | BUILT_IN
    known |= {axis.name: axis for axis in configured.axes} if configured else {}
    if isinstance(axes, str):
        axes = [] if axes.strip().lower() in _NO_AXES else [name for name in axes.split(",") if name.strip()]
    specs = [axes] if isinstance(axes, Mapping) else axes
    try:
        return Grid(known.get(spec.strip().lower(), spec) if isinstance(spec, str) else spec for spec in specs)
    except ValueError as error:
        raise InputError(f"--axes: {error}") from None


def rebin_command(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="A stopped campaign's folder.")],
    axes: Annotated[
        str | None,
        typer.Option(metavar="A,B,C", help=f"Of {', '.join(BUILT_IN)} and your own, or none. By default, search.axes."),
    ] = None,
    config: Annotated[Path | None, typer.Option("--config", help="By default, ./farm.yaml if there is one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines alone on standard output.")] = False,
) -> None:
    """Sort a campaign's attempts into a grid of other axes. Nothing is measured again or deleted."""
    summary = rebin(out, axes, config=config)
    if as_json:
        print(json.dumps(summary.to_dict()), flush=True)
    else:
        with queries.reading(out.expanduser()) as db:
            now = queries.grid(db)
        print(printable(f"The grid's axes are now: {', '.join(now[1].names if now else ()) or 'none'}."))
        Console(width=None if sys.stdout.isatty() else 200).print(terminal.summary_table(summary))
