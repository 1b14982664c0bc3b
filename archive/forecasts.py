"""What the gates of one task on one kind of device have forecast and decided."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from sqlite_utils import Database

from archive.gate_reports import GateReport
from archive.rows import Rows, as_json
from archive.summary import Scope, Tally

Passage = Mapping[str, Any]
"""What a gate keeps of one proposal, as JSON holds it. The archive reads its `id`, `decision` and `chance`."""

_RECENTLY_SKIPPED = 64


class Forecasts:
    """A gate is named by its `language` and `lane`. A proposal's state follows its gate's decision to skip it."""

    def __init__(self, db: Database, tally: Tally, scope: Scope) -> None:
        self._db, self._tally, self._scope = db, tally, scope

    def _rows(self, language: str, lane: str) -> Rows:
        return Rows(self._db, "forecasts", task=self._scope[0], device=self._scope[1], language=language, lane=lane)

    def save(self, language: str, lane: str, passages: Sequence[Passage], report: GateReport) -> None:
        key, moved = (*self._scope, language, lane), 0
        with self._db.atomic():
            for each in passages:
                row = [each["id"], *key, each["decision"], each["chance"], time.time(), json.dumps(each)]
                self._db.execute(f"REPLACE INTO forecasts VALUES (NULL{', ?' * len(row)})", row)
                states = ["skipped", "pending"][:: 1 if each["decision"] == "skipped" else -1]
                changed = self._db.execute(
                    "UPDATE proposals SET state = ? WHERE state = ? AND id = ?", [*states, row[0]]
                )
                moved += changed.rowcount * (1 if states[0] == "skipped" else -1)
            self._db.execute("REPLACE INTO gates VALUES (?, ?, ?, ?, ?)", [*key, as_json(report)])
        self._tally.unjudged.update({"skipped": moved, "pending": -moved})
        self._tally.gates[key] = report

    def report(self, language: str, lane: str) -> GateReport | None:
        return self._tally.gates.get((*self._scope, language, lane))

    def of(self, id: str) -> Passage | None:
        if not self._tally.gates:  # passages are saved with their gate's report
            return None
        row = self._db.execute("SELECT passage FROM forecasts WHERE proposal = ?", [id]).fetchone()
        return row and json.loads(row[0])

    def latest(self, language: str, lane: str, count: int) -> list[Passage]:
        """Those that have been decided on, oldest first."""
        rows = self._rows(language, lane).select("+decision != 'waiting' ORDER BY number DESC LIMIT :n", n=count)
        return [json.loads(row["passage"]) for row in reversed(rows)]

    def best_skipped(self, language: str, lane: str) -> str | None:
        """The most promising of those that were skipped lately."""
        still = "(SELECT state FROM proposals WHERE id = proposal) = 'skipped'"
        condition = f"decision = 'skipped' AND {still} ORDER BY number DESC LIMIT :n"
        rows = self._rows(language, lane).select(condition, "proposal, chance", n=_RECENTLY_SKIPPED)
        return max(rows, key=lambda row: row["chance"])["proposal"] if rows else None

    def unasked(self, language: str, mutators: Sequence[str]) -> str | None:
        """A proposal that waits, or else was skipped, and has no LLM's forecast: the least often asked about."""
        sql = f"""
            SELECT id FROM (
                SELECT id, state, number FROM proposals p
                WHERE state IN ('pending', 'skipped') AND task = ? AND device = ? AND language = ?
                AND +mutator IN ({", ".join("?" * len(mutators))}) AND operator != 'tuning' AND NOT EXISTS (
                    SELECT 1 FROM forecasts WHERE proposal = p.id AND json_extract(passage, '$.forecasts.llm') NOT NULL
                ) ORDER BY state, number DESC LIMIT {_RECENTLY_SKIPPED}
            ) p LEFT JOIN (
                SELECT json_extract(parents, '$[1]') AS about, count(*) AS asked FROM questions
                WHERE kind = 'forecast' GROUP BY about
            ) ON about = p.id ORDER BY asked, state, number DESC LIMIT 1
            """
        found = self._db.execute(sql, [*self._scope, language, *mutators]).fetchone()
        return found and found[0]
