"""An archive as a notebook sees it."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

from archive import queries
from archive.lineage import lineage
from archive.summary import Summary, summarise
from archive.views import markup
from archive.yields import Yield
from device_agents.records import InputError

if TYPE_CHECKING:
    import pandas
    from plotly.graph_objects import Figure


def _cell(text: object) -> tuple[int, ...] | None:
    return tuple(int(level) for level in text.split(",") if level) if isinstance(text, str) else None


class Archive:
    """Read-only, and safe beside a live run. Each method reads the file afresh. docs/archive.md lists the columns.

    Each `plot_` method returns a Plotly figure, which says so if there is nothing to draw. `task` is a name or a hash,
    and `device` a kind. An unknown name raises InputError. docs/notebooks.md explains the figures.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._db = queries.connect_read_only(self._path)
        whole = self._path.resolve()
        self._folder = whole.parent if whole.name == queries.FILE_NAME else whole

    def attempts(self) -> "pandas.DataFrame":
        """One row for each judged candidate, oldest first."""
        return self._frame("SELECT * FROM attempts ORDER BY judged_at")

    def elites(self) -> "pandas.DataFrame":
        """The attempts that hold a cell of the grid, fastest first."""
        return self._frame("SELECT * FROM elites ORDER BY speedup DESC")

    def llm_calls(self, *, text: bool = True) -> "pandas.DataFrame":
        """One row for each reply, oldest first. `text=False` leaves out `prompt` and `reply`, which are most of it."""
        import pandas

        sql = f"""
            SELECT c.created_at AS replied_at, c.model, c.kind, c.language, c.task, t.name AS task_name, c.device,
                   c.tokens_in, c.tokens_out, c.cost_usd, c.seconds, c.truncated, p.id AS proposal, p.state, p.reason,
                   p.speedup {", c.prompt, c.reply" if text else ""}
            FROM llm_calls c LEFT JOIN tasks t ON t.id = c.task LEFT JOIN proposals p ON p.id = c.proposal
            ORDER BY c.number
            """
        frame = pandas.read_sql_query(sql, self._db.conn)
        frame["replied_at"] = pandas.to_datetime(frame["replied_at"], unit="s", utc=True)
        kinds = dict.fromkeys(("cost_usd", "seconds", "speedup"), "float64")
        return frame.astype(kinds | dict.fromkeys(("tokens_in", "tokens_out"), "Int64") | {"truncated": bool})

    def lineage(self, id: str | None = None) -> "pandas.DataFrame":
        """An attempt's first parents, from the seed to itself; by default, the best's. At most the last 1,000.

        `gain` is a step's speed-up over the nearest timed ancestor, `diff` its change to `parent`, and `mate` the
        second parent of a crossover. Raises InputError unless `id` is that of a judged candidate.
        """
        import pandas

        from archive.views.steps import Lineage

        rows = [
            {"id": step.attempt.id, "parent": step.parent, "mate": step.mate}
            | {name: getattr(step.attempt, name) for name in ("mutator", "operator", "note", "language", "cell")}
            | {"reason": m.reason.value, "latency_ms": m.latency_ms, "speedup": m.fitness, "gain": step.gain}
            | {"diff": step.diff, "source": step.attempt.source}
            for step in lineage(self._db, id)
            for m in [step.attempt.measurement]
        ]
        return Lineage(pandas.DataFrame(rows).astype(dict.fromkeys(("latency_ms", "speedup", "gain"), "float64")))

    def yields(self) -> "pandas.DataFrame":
        """One row for each operator and model: what it has cost, and what it has brought."""
        import pandas

        columns = [field.name for field in dataclasses.fields(Yield)]
        rows = [dataclasses.astuple(each) for each in self.summary().yields]
        return pandas.DataFrame(rows, columns=columns).astype({"cost_usd": "float64"})

    def summary(self) -> Summary:
        return summarise(self._db)

    def plot_grid(
        self,
        x: str | None = None,
        y: str | None = None,
        *,
        task: str | None = None,
        device: str | None = None,
        language: str | None = None,
    ) -> "Figure":
        """A heat map of one task's elites on one device, along two axes. A square has the fastest over the rest."""
        from archive.views.heat_map import heat_map

        with self._db.atomic():  # one snapshot, though a run may be writing
            return heat_map(self._db, x, y, task, device, language)

    def plot_progress(
        self, by: str = "measurements", *, task: str | None = None, device: str | None = None
    ) -> "Figure":
        """The best speed-up of each task on each device, `by` "measurements", "time" or "money"."""
        from archive.views.progress import progress

        with self._db.atomic():
            return progress(self._db, by, task, device)

    def plot_roofline(self, *, task: str | None = None, device: str | None = None) -> "Figure":
        """One task's baselines and fastest kernels, against what one device allows."""
        from archive.views.roofline import roofline

        with self._db.atomic():
            return roofline(self._db, task, device)

    def plot_devices(self, *, task: str | None = None) -> "Figure":
        """One task's best time and speed-up, on each kind of device and in each language."""
        from archive.views.devices import side_by_side

        with self._db.atomic():
            return side_by_side(self._db, task)

    def plot_calibration(self, *, task: str | None = None, device: str | None = None) -> "Figure":
        """The chances that each forecaster gave, against what was then measured."""
        from archive.views.calibration import calibration

        with self._db.atomic():
            return calibration(self._db, task, device)

    def plot_comparison(
        self,
        other: "Archive | str | os.PathLike[str]",
        by: str = "measurements",
        *,
        task: str | None = None,
        device: str | None = None,
    ) -> "Figure":
        """This campaign's progress and another's, on the tasks that they share. Raises InputError if there is none."""
        from archive.views.progress import comparison

        if isinstance(other, str | os.PathLike):
            with Archive(other) as opened:
                return self.plot_comparison(opened, by, task=task, device=device)
        if not isinstance(other, Archive):
            raise InputError(f"a campaign is compared with another, or with its path, and not with {other!r:.40}")
        ours, theirs = (each._folder for each in (self, other))
        shared = ours.parent if ours == theirs else os.path.commonpath([ours.parent, theirs.parent])
        with self._db.atomic(), other._db.atomic():
            sides = [(os.path.relpath(ours, shared), self._db), (os.path.relpath(theirs, shared), other._db)]
            return comparison(sides, by, task, device)

    def _frame(self, sql: str) -> "pandas.DataFrame":
        import pandas

        frame = pandas.read_sql_query(sql, self._db.conn)
        frame["parents"] = frame["parents"].map(lambda text: tuple(json.loads(text)))
        frame["cell"] = pandas.Series(map(_cell, frame["cell"]), dtype=object)
        frame["judged_at"] = pandas.to_datetime(frame["judged_at"], unit="s", utc=True)
        kinds = dict.fromkeys(("latency_ms", "speedup", "speedup_eager", "speedup_compile"), "float64")
        kinds |= dict.fromkeys(("memory", "algorithm", "parallelism"), "Int64")
        return frame.astype(kinds | dict.fromkeys(("accepted", "outdated"), bool))

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        summary = self.summary()
        return f"<Archive {self._path}: {summary.task}, {summary.evaluations} attempts, {summary.cells} elites>"

    def _repr_html_(self) -> str:
        return markup.render("summary", summary=self.summary(), path=self._path)
