"""The one writer of an archive."""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from archive import migrations, queries
from archive.dialogue import find_question
from archive.grid import DEFAULT_GRID, Grid
from archive.hints import Hints
from archive.journal import Journalled
from archive.rebinning import rebin
from archive.records import Question
from archive.rows import as_json, storable
from archive.store import Store
from archive.summary import Scope, Tally
from device_agents.records import Device, Task, TaskInfo

_DEVICE_TIME_EVERY_S = 5.0
_QUICK_TO_CHECK_BYTES = 200 << 20  # a visit, which should be brief, does not check a larger archive


class Writer:
    """Writes through a `Store` for each task on each kind of device. The caller holds the folder's lock.

    With `settings` it writes a run. With none it is a visit, which leaves the record of runs as it is.
    A `grid` that differs from the archive's re-bins it.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any] | None, grid: Grid | None = None) -> None:
        if path.exists() and (settings is not None or path.stat().st_size < _QUICK_TO_CHECK_BYTES):
            queries.require_sound(path)
        self._db = db = Journalled(path)
        try:
            migrations.migrate(db, path)
            db.open_log()
            self._resume(settings, grid)
        except BaseException:
            db.close()
            raise

    def _resume(self, settings: Mapping[str, Any] | None, grid: Grid | None) -> None:
        db = self._db
        with db.atomic():  # what a fault of ours set aside gets another chance
            db.execute("UPDATE proposals SET state = 'pending', message = NULL WHERE state = 'set aside'")
        known = queries.grid(db)
        self.rebinned = known is not None and grid is not None and grid.to_json() != known[1].to_json()
        if known is None or self.rebinned:
            rebin(db, DEFAULT_GRID if grid is None else grid)
        self._run = db.execute("SELECT 1 + coalesce(max(run), 0) FROM runs").fetchone()[0]
        self._settings = as_json(settings)
        self._opened: list[Scope] = []
        self.tally, self.hints = Tally(db), Hints(db)
        self._earlier_device_s, self._noted_device_s, self._device_time_due = self.tally.device_s, 0.0, 0.0

    def store(self, task: Task, device: Device, info: TaskInfo) -> Store:
        db, scope = self._db, (task.id, device.kind)
        if not info.baseline_ms and queries.scopes(db, scope):  # this run may end before it times them
            info = dataclasses.replace(info, baseline_ms=self.subject(scope)[2].baseline_ms)
        with db.atomic():
            db.table("tasks").insert(storable({"id": task.id, "name": task.name, "source": task.source}), ignore=True)
            db.table("tasks").update(task.id, storable({"source": task.source}))  # its instructions may be new
            db.table("devices").upsert({"kind": device.kind, "specification": as_json(device)}, pk="kind")
            run = {"run": self._run, "task": task.id, "device": device.kind, "started_at": time.time()}
            db.table("runs").insert(run | {"info": as_json(info), "settings": self._settings})
        self._opened.append(scope)
        names = self.tally.names | {scope: db.table("tasks").get(task.id)["name"]}
        self.tally.names = {each: names[each] for each in (*self._opened, *names)}
        self.tally.holders.setdefault(scope, {})
        return Store(db, self.tally, scope, device.backend)

    def visit(self, scope: Scope) -> Store:
        """The store of a task and device that some run has opened."""
        return Store(self._db, self.tally, scope, self.subject(scope)[1].backend)

    def scopes(self) -> list[dict[str, Any]]:
        return queries.scopes(self._db)

    def subject(self, scope: Scope) -> tuple[Task, Device, TaskInfo]:
        return queries.subject(queries.scopes(self._db, scope)[0])

    def last_settings(self) -> dict[str, Any]:
        return queries.last_settings(self._db)

    def question(self, id: str) -> tuple[Scope, Question] | None:
        return find_question(self._db, id)

    def note_device_time(self, seconds: float, at_once: bool = False) -> None:
        """This run's total so far. It is written every few seconds, on the run's first row."""
        self.tally.device_s = self._earlier_device_s + seconds
        if at_once or (time.monotonic() >= self._device_time_due and seconds != self._noted_device_s):
            self._device_time_due, self._noted_device_s = time.monotonic() + _DEVICE_TIME_EVERY_S, seconds
            sql = "UPDATE runs SET device_s = ? WHERE number = (SELECT min(number) FROM runs WHERE run = ?)"
            with self._db.atomic():
                self._db.execute(sql, [seconds, self._run])

    def close(self, stopped: str = "") -> None:
        try:
            with self._db.atomic():
                ending = storable({"now": time.time(), "stopped": stopped, "run": self._run})
                self._db.execute("UPDATE runs SET ended_at = :now, stopped = :stopped WHERE run = :run", ending)
        finally:
            self._db.close()
