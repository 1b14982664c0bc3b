"""An archive's results, as forecasters learn from them and are scored on them."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from sqlite_utils import Database

from archive import queries
from archive.records import Attempt
from archive.store import Store
from device_agents.records import Problem, from_plain
from surrogate.cases import Case, Kernel, Labelled, Setting
from surrogate.learned import FASTEST, OWN, Learner
from surrogate.tickets import COMBINED, Passage

_MOST_SCOPES = 64  # of one prior


def teach_task(learner: Learner, store: Store) -> None:
    """What the campaign has measured of this store's task, on any device."""
    for task, device in sorted(store.tally.names, key=lambda scope: scope == store.scope):
        if task == store.scope[0]:
            for attempt in store.telling_attempts(device, FASTEST, OWN - FASTEST):
                learner.observe(Setting(task, device), Kernel.of(attempt))


def teach_prior(learner: Learner, path: Path, tasks: set[str]) -> None:
    """From another campaign's archive: these `tasks` on any device, and others as far as there is room."""
    with queries.reading(path) as db:
        scopes = sorted(queries.scopes(db), key=lambda row: row["task"] not in tasks)
        for row in reversed(scopes[:_MOST_SCOPES]):
            scope = row["task"], row["device"]
            for attempt in queries.telling_attempts(db, scope, FASTEST, OWN - FASTEST):
                learner.observe(Setting(*scope), Kernel.of(attempt))


def read_labelled(path: str | os.PathLike[str]) -> list[Labelled]:
    """Each judged candidate that has a timed anchor, in the order of the verdicts on each task and device.

    The anchor is the one that it was forecast against, or else its nearest timed ancestor on the same device.
    """
    with queries.reading(Path(path).expanduser()) as db, db.atomic():
        return [each for scope in queries.scopes(db) for each in _labelled(db, scope)]


def _labelled(db: Database, scope: dict[str, str]) -> Iterator[Labelled]:
    task, device, info = queries.subject(scope)
    setting, pool = Setting.of(Problem(task, info, device, "")), f"{task.name} ({task.id[:6]}) on {device.kind}"
    sql = """
        SELECT p.*, f.passage FROM proposals p LEFT JOIN forecasts f ON f.proposal = p.id
        WHERE p.state = 'judged' AND p.task = ? AND p.device = ? ORDER BY p.judged_at
        """
    attempts: dict[str, Attempt] = {}
    for row in db.query(sql, [scope["task"], scope["device"]]):
        attempt, ancestor = queries.attempt_from(row), None
        passage = from_plain(Passage, json.loads(row["passage"] or "null"))
        for id in [passage.anchor] if passage else attempt.parents[:1]:
            while (ancestor := attempts.get(id)) and not ancestor.measurement.fitness:
                id = next(iter(ancestor.parents), "")
        attempts[attempt.id], kernel = attempt, Kernel.of(attempt)
        if ancestor and (kernel.speed or kernel.failure):
            anchor = Kernel.of(ancestor)
            recorded = {}
            if passage and passage.anchor == ancestor.id:
                recorded = passage.forecasts | ({COMBINED: passage.combined} if passage.combined else {})
            speedup = kernel.speed / anchor.speed if kernel.speed and anchor.speed else None
            yield Labelled(
                Case(setting, anchor, Kernel(kernel.source, rough=kernel.rough, id=kernel.id)), speedup, pool, recorded
            )
