"""What was asked about one task on one kind of device, and what came back."""

import dataclasses
import json
import secrets
from typing import Any, NamedTuple

from sqlite_utils import Database

from archive.records import Call, Question
from archive.rows import Rows, as_json
from archive.summary import Scope, Tally

_REPLY_FIELDS = [item.name for item in dataclasses.fields(Call) if item.name != "question"]
_ASKED = ("kind", "mutator", "language", "plan", "guidance", "island")


class Answer(NamedTuple):
    """What became of a reply that was to hold a kernel. `speedup` is its tuned form's, if it has one."""

    kind: str
    model: str
    told: bool
    tokens_in: int | None
    tokens_out: int | None
    cost_usd: float | None
    id: str
    state: str
    note: str
    reason: str | None
    message: str | None
    speedup: float | None
    reward: float | None
    tuned: str | None


def _columns(question: Question) -> dict[str, Any]:
    plain = {name: getattr(question, name) for name in _ASKED}
    return plain | {"parents": as_json(question.parents), "prompt": as_json(question.messages)}


def _question(row: dict[str, Any], id: str | None) -> Question:
    parents, messages = tuple(json.loads(row["parents"])), json.loads(row["prompt"])
    return Question(**{name: row[name] for name in _ASKED}, parents=parents, messages=messages, id=id)


def _call(row: dict[str, Any]) -> Call:
    return Call(_question(row, row["question"]), **{name: row[name] for name in _REPLY_FIELDS})


def find_question(db: Database, id: str) -> tuple[Scope, Question] | None:
    row = next(iter(db.query("SELECT * FROM questions WHERE id = ?", [id.encode(errors="replace").decode()])), None)
    return None if row is None else ((row["task"], row["device"]), _question(row, row["id"]))


class Dialogue:
    def __init__(self, db: Database, tally: Tally, scope: Scope) -> None:
        self._db, self._tally, self._scope = db, tally, scope
        self._questions, self._calls = (Rows(db, t, task=scope[0], device=scope[1]) for t in ("questions", "llm_calls"))

    def hand_out(self, question: Question) -> Question:
        """Keep it, so that it can be answered at any later time."""
        id = f"q{secrets.token_hex(4)}"
        self._questions.add(id=id, **_columns(question))
        return dataclasses.replace(question, id=id)

    @property
    def handed_out(self) -> int:
        return int(self._questions.select(columns="count(*) AS n")[0]["n"])

    def record(self, call: Call, about: str | None = None) -> int:
        """Store a reply before it is used. `about` is the proposal that a forecast concerns."""
        tally, tokens = self._tally, (call.tokens_in or 0) + (call.tokens_out or 0)
        reply = {name: getattr(call, name) for name in _REPLY_FIELDS}
        with self._db.atomic():
            number = self._calls.add(**_columns(call.question), **reply, question=call.question.id, proposal=about)
            tally.yields.add(call.question.kind, call.model, calls=1, tokens=tokens, cost_usd=call.cost_usd)
        tally.llm_calls += 1
        tally.tokens += tokens
        if call.cost_usd is not None:
            tally.cost_usd = (tally.cost_usd or 0.0) + call.cost_usd
        return number

    def mark_read(self, number: int, proposal: str = "") -> None:
        self._calls.update(number, proposal=proposal)

    def call(self, number: int) -> Call:
        return _call(self._calls.select("number = :number", number=number)[0])

    def unread(self, language: str) -> list[tuple[int, Call]]:
        """Replies that were stored, but not used before the run ended."""
        rows = self._calls.select("proposal IS NULL AND +language = :language", language=language)
        return [(row["number"], _call(row)) for row in rows]

    def replies_to(self, question: str) -> list[tuple[int, str, str | None]]:
        """The number, text and proposal of each."""
        sql = "SELECT number, reply, proposal FROM llm_calls WHERE question = ? ORDER BY number"
        return self._db.execute(sql, [question]).fetchall()

    def forecast_of(self, proposal: str) -> Call | None:
        """The latest reply that forecasts it."""
        rows = self._calls.select("proposal = :id AND kind = 'forecast' ORDER BY +number", id=proposal)
        return _call(rows[-1]) if rows else None

    def ported(self, language: str) -> set[str]:
        """The attempts that have been offered for carrying into this language here."""
        condition = "language = :language AND kind = 'port'"
        rows = (r for t in (self._calls, self._questions) for r in t.select(condition, "parents", language=language))
        return {json.loads(row["parents"])[0] for row in rows}

    def answers(self, count: int, language: str) -> list[Answer]:
        """The latest, oldest first."""
        sql = """
            SELECT c.kind, c.model, c.question IS NOT NULL, c.tokens_in, c.tokens_out, c.cost_usd, p.id, p.state,
                   p.note, p.reason, substr(p.message, 1, 400), coalesce(t.speedup, p.speedup), p.reward, p.tuned
            FROM llm_calls c CROSS JOIN proposals p ON p.id = c.proposal AND p.llm_call = c.number
            LEFT JOIN proposals t ON t.id = p.tuned
            WHERE c.task = ? AND c.device = ? AND c.language = ? ORDER BY c.number DESC LIMIT ?
            """
        return list(map(Answer._make, self._db.execute(sql, [*self._scope, language, count])))[::-1]
