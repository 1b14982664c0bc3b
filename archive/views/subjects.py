"""The tasks and devices that a view is about, and the kernels that hold their titles."""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlite_utils import Database

from archive import queries
from device_agents.records import Device, InputError, TaskInfo

_MOST_LISTED = 12


@dataclass(frozen=True)
class Subject:
    """One task on one kind of device. `title` is the task's `name`, with its hash if another task has that name."""

    task: str
    name: str
    title: str
    device: Device
    info: TaskInfo

    @property
    def scope(self) -> tuple[str, str]:
        return self.task, self.device.kind

    @property
    def label(self) -> str:
        return f"{self.title} on {self.device.kind}"


def _folded(name: object) -> str:
    return " ".join(str(name).split()).casefold()


def choose(what: str, given: object, known: Iterable[str]) -> str:
    """The known name that is meant, whatever its case and spacing. Raises InputError if there is none."""
    names = list(dict.fromkeys(known))
    for name in sorted(names, key=lambda name: name != given):
        if _folded(name) == _folded(given):
            return name
    listed = ", ".join(names[:_MOST_LISTED] + ["..."] * (len(names) > _MOST_LISTED))
    raise InputError(f"unknown {what} {given!r:.60}; " + (f"choose from {listed}" if names else "there is none"))


def subjects(db: Database, task: str | None = None, device: str | None = None) -> list[Subject]:
    """In the order of `queries.scopes`. `task` is a name or a hash. Raises InputError for one that matches nothing."""
    rows = queries.scopes(db)
    uses = collections.Counter({row["task"]: row["name"] for row in rows}.values())
    found = []
    for row in rows:
        title = row["name"] if uses[row["name"]] == 1 else f"{row['name']} ({row['task']})"
        found.append(Subject(row["task"], row["name"], title, *queries.subject(row)[1:]))
    if task is not None:
        by_hash = [each for each in found if each.task == _folded(task)]
        found = by_hash or _named(found, "task", task, lambda each: each.name)
    return found if device is None else _named(found, "device", device, lambda each: each.device.kind)


def _named(among: Sequence[Subject], what: str, given: str, name: Callable[[Subject], str]) -> list[Subject]:
    meant = choose(what, given, map(name, among))
    return [each for each in among if name(each) == meant]


KERNEL = """
    p.id, p.operator, p.model, p.language, substr(p.note, 1, 200) AS note, p.depth, p.outdated, p.latency_ms, p.speedup
    """
"""The columns of a proposal `p` that a hover shows."""


def holders(db: Database, subject: Subject) -> list[dict[str, Any]]:
    """The timed holder of each title, fastest first, without its source."""
    sql = f"""
        SELECT h.title, p.cell, p.mutator, p.speedup_low, json_extract(p.measurement, '$.roofline_share') AS share,
               {KERNEL}
        FROM holders h CROSS JOIN proposals p ON p.id = h.attempt
        WHERE h.task = ? AND h.device = ? AND p.speedup NOT NULL ORDER BY p.speedup DESC, p.number
        """
    return list(db.query(sql, subject.scope))
