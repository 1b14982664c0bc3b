"""How an attempt came to be: its line of first parents, and what each step changed and gained."""

import difflib
from dataclasses import dataclass
from typing import Any

from sqlite_utils import Database

from archive import queries
from archive.records import BEST, Attempt
from device_agents.records import InputError

LONGEST = 1000  # steps
MOST_PAIRS = 4_000_000  # of lines to compare: difflib's time can grow with their product, or faster


@dataclass(frozen=True)
class Step:
    """An attempt, with the `parent` that it changed and, for a crossover, the `mate` that it drew on.

    `gain` is its recorded speed-up over that of its nearest timed ancestor, so a repair is compared with the last
    kernel that worked. It is None where either has no time, or they were timed on different kinds of device.
    """

    attempt: Attempt
    parent: str | None
    mate: str | None
    gain: float | None
    diff: str


def best(db: Database, scope: dict[str, Any] | None) -> Attempt:
    """The best of one of `queries.scopes`. Raises InputError if there is none."""
    if scope and (found := queries.holders(db, scope["task"], scope["device"]).get(BEST)):
        return found
    raise InputError("the campaign has no result yet")


def find(db: Database, id: str | None = None) -> Attempt:
    """A judged attempt; by default, the best that `best.py` holds. Raises InputError if there is none."""
    if id is None:
        return best(db, next(iter(queries.scopes(db)), None))
    plain = id.strip().lower()
    for row in db.query("SELECT * FROM proposals WHERE id = ?", [plain]) if plain.isascii() else ():
        if row["state"] == "judged":
            return queries.attempt_from(row)
        why = f" ({row['message']})" if row["message"] else ""
        raise InputError(f"{plain} was not judged: it is {row['state']}{why}")
    raise InputError(f"the campaign has no attempt {id!r:.40}; an id is ten hexadecimal digits, as the elites show")


def lineage(db: Database, id: str | None = None, most: int = LONGEST) -> list[Step]:
    """From the seed to the attempt, or else the last `most` steps, of which the first then has a `parent`."""
    line = [find(db, id)]
    while len(line) <= most and (older := parent_of(db, line[-1])):
        line.append(older)
    steps: list[Step] = []
    timed: Attempt | None = None
    for each in reversed(line):
        parent, mate = (*each.parents, None, None)[:2]
        steps.append(Step(each, parent, mate, gain(timed, each), diff(steps[-1].attempt, each) if steps else ""))
        timed = each if each.measurement.fitness else timed
    return steps[-most:]


def parent_of(db: Database, attempt: Attempt) -> Attempt | None:
    """Its first parent, if it has one and that was judged."""
    sql = "SELECT * FROM proposals WHERE id = ? AND state = 'judged'"
    return next(map(queries.attempt_from, db.query(sql, attempt.parents[:1])), None) if attempt.parents else None


def gain(before: Attempt | None, after: Attempt) -> float | None:
    if before and before.device == after.device and before.measurement.fitness and after.measurement.fitness:
        return after.measurement.fitness / before.measurement.fitness
    return None


def diff(before: Attempt, after: Attempt, most_pairs: int = MOST_PAIRS) -> str:
    """A unified diff of their sources. For two that are too long to compare, it is one hunk that spans all changes."""
    old, new = ([f"{line}\n" for line in each.source.removesuffix("\n").split("\n")] for each in (before, after))
    if len(old) * len(new) <= most_pairs:
        return "".join(difflib.unified_diff(old, new, before.id, after.id, n=2))
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    gone, come = old[head : len(old) - tail], new[head : len(new) - tail]
    hunk = f"@@ -{head + bool(gone)},{len(gone)} +{head + bool(come)},{len(come)} @@\n"
    return "".join([f"--- {before.id}\n+++ {after.id}\n", hunk, *(f"-{x}" for x in gone), *(f"+{x}" for x in come)])


def _shared(one: list[str], other: list[str]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
