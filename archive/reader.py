"""An archive as a notebook sees it."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

from archive import queries
from archive.lineage import lineage
from archive.summary import Summary, summarise
from archive.yields import Yield

if TYPE_CHECKING:
    import pandas


def _cell(text: object) -> tuple[int, ...] | None:
    return tuple(int(level) for level in text.split(",") if level) if isinstance(text, str) else None


class Archive:
    """Read-only, and safe beside a live run. Each method reads the file afresh. docs/archive.md lists the columns."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._db = queries.connect_read_only(self._path)

    def attempts(self) -> "pandas.DataFrame":
        """One row for each judged candidate, oldest first."""
        return self._frame("SELECT * FROM attempts ORDER BY judged_at")

    def elites(self) -> "pandas.DataFrame":
        """The attempts that hold a cell of the grid, fastest first."""
        return self._frame("SELECT * FROM elites ORDER BY speedup DESC")

    def lineage(self, id: str | None = None) -> "pandas.DataFrame":
        """An attempt's first parents, from the seed to itself; by default, the best's. At most the last 1,000.

        `gain` is a step's speed-up over the nearest timed ancestor, `diff` its change to `parent`, and `mate` the
        second parent of a crossover. Raises InputError unless `id` is that of a judged candidate.
        """
        import pandas

        rows = [
            {"id": step.attempt.id, "parent": step.parent, "mate": step.mate}
            | {name: getattr(step.attempt, name) for name in ("mutator", "operator", "note", "language", "cell")}
            | {"reason": m.reason.value, "latency_ms": m.latency_ms, "speedup": m.fitness, "gain": step.gain}
            | {"diff": step.diff, "source": step.attempt.source}
            for step in lineage(self._db, id)
            for m in [step.attempt.measurement]
        ]
        return pandas.DataFrame(rows).astype(dict.fromkeys(("latency_ms", "speedup", "gain"), "float64"))

    def yields(self) -> "pandas.DataFrame":
        """One row for each operator and model: what it has cost, and what it has brought."""
        import pandas

        columns = [field.name for field in dataclasses.fields(Yield)]
        rows = [dataclasses.astuple(each) for each in self.summary().yields]
        return pandas.DataFrame(rows, columns=columns).astype({"cost_usd": "float64"})

    def summary(self) -> Summary:
        return summarise(self._db)

    def _frame(self, sql: str) -> "pandas.DataFrame":
        import pandas

        frame = pandas.read_sql_query(sql, self._db.conn)
        frame["parents"] = frame["parents"].map(lambda text: tuple(json.loads(text)))
        frame["cell"] = pandas.Series(map(_cell, frame["cell"]), dtype=object)
        frame["judged_at"] = pandas.to_datetime(frame["judged_at"], unit="s", utc=True)
        kinds = dict.fromkeys(("latency_ms", "speedup", "speedup_eager", "speedup_compile"), "float64")
        return frame.astype(kinds | dict.fromkeys(("memory", "algorithm", "parallelism"), "Int64") | {"accepted": bool})

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        summary = self.summary()
        return f"<Archive {self._path}: {summary.task}, {summary.evaluations} attempts, {summary.cells} elites>"
