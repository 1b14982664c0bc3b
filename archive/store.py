"""One task on one kind of device, in an archive. Every method that writes has committed when it returns."""

import collections
import functools
import json
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from sqlite_utils import Database

from archive import queries, yields
from archive.dialogue import Dialogue
from archive.fingerprint import fingerprint
from archive.forecasts import Forecasts
from archive.grid import levels
from archive.hints import Hints
from archive.records import BEST, Attempt, Cell, Levels, Proposal, Waiting, cell_text, title_of
from archive.rows import Rows, as_json, names_in
from archive.summary import Scope, Tally
from device_agents.languages import default_language, detect_language, languages_in
from device_agents.records import Depth, Measurement, Ratio, Reason, TaskInfo

_fingerprint = functools.lru_cache(maxsize=512)(fingerprint)
_REMEMBERED = 128  # attempts, since every prompt and verdict reads the same few parents
_WAITING = "id, source, mutator, parents, note, operator, island, library_only"
_CLEAR_LEAD = 1.1  # of one recorded speed-up over another, which were not taken side by side


def _waiting(
    id: str, source: str, mutator: str, parents: str, note: str, operator: str, island: int | None, library_only: int
) -> Waiting:
    proposal = Proposal(source, mutator, tuple(json.loads(parents)), note, operator, island)
    return Waiting(id, proposal, bool(library_only))


def _verdict_columns(m: Measurement) -> dict[str, Any]:
    return {
        "outdated": False,
        "accepted": m.accepted,
        "reason": m.reason.value,
        "message": m.message,
        "depth": m.depth.value,
        "latency_ms": m.latency_ms,
        "speedup": m.fitness,
        "speedup_low": min((ratio.low for ratio in m.speedup.values()), default=None),
        **{f"speedup_{name}": m.speedup[name].value if name in m.speedup else None for name in ("eager", "compile")},
        "measurement": as_json(m),
    }


class Store:
    def __init__(self, db: Database, tally: Tally, scope: Scope, backend: str) -> None:
        self._db, self.tally, self.scope = db, tally, scope
        self._usual_language = default_language(backend)
        self._proposals, self._promotions = self.rows("proposals"), self.rows("promotions")
        self.dialogue, self.forecasts = Dialogue(db, tally, scope), Forecasts(db, tally, scope)
        grid = queries.grid(db)
        assert grid is not None
        self._grid_number, self.grid = grid

    def rows(self, table: str, language: str | None = None) -> Rows:
        own = {"language": language} if language else {}
        return Rows(self._db, table, task=self.scope[0], device=self.scope[1], **own)

    def _attempts(self, condition: str, **parameters: Any) -> list[Attempt]:
        return [queries.attempt_from(row) for row in self._proposals.select(condition, **parameters)]

    @property
    def holders(self) -> dict[str, Attempt]:
        return self.tally.holders[self.scope]

    def judged(self, language: str) -> int:
        return self.tally.judged[self.scope][language]

    def at_once(self) -> AbstractContextManager[object]:
        """Writes within it share one commit. Nothing may be awaited there."""
        return self._db.atomic()

    def hints(self) -> list[str]:
        return Hints(self._db).in_force(self.scope[0])

    def judged_since_the_best(self) -> int:
        """Since the title last changed hands."""
        since = self._promotions.select("title = :best", "max(created_at) AS at", best=BEST)[0]["at"]
        condition = "language = :language AND judged_at > :at"
        counts = (
            self._proposals.select(condition, "count(*) AS n", language=language, at=since or 0)[0]["n"]
            for language in self.tally.judged[self.scope]
        )
        return sum(counts)

    def elites(self, language: str) -> list[Attempt]:
        return [each for title, each in self.holders.items() if title != BEST and each.language == language]

    def winners(self, count: int) -> list[Attempt]:
        """This task's fastest elites: `count` for each language on each kind of device, this one included."""
        found = []
        for (task, _), holders in self.tally.holders.items():
            elites = [each for title, each in holders.items() if title != BEST] if task == self.scope[0] else []
            seen: collections.Counter[str | None] = collections.Counter()
            for elite in sorted(elites, key=lambda each: -(each.measurement.fitness or 0)):
                seen[elite.language] += 1
                found += [elite] if seen[elite.language] <= count else []
        return found

    def language_of(self, source: str) -> str:
        """A candidate that calls only libraries, or builds in a way of its own, counts under the device's usual one."""
        return detect_language(source) if languages_in(source) else self._usual_language

    def row(self, id: str) -> dict[str, Any]:
        """Of any proposal, on any device."""
        cursor = self._db.execute("SELECT * FROM proposals WHERE id = ?", [id])
        return dict(zip(names_in(cursor), cursor.fetchone(), strict=True))

    def attempt(self, id: str) -> Attempt:
        known = self.tally.lately_read
        known[id] = attempt = known.pop(id, None) or queries.attempt_from(self.row(id))
        if len(known) > _REMEMBERED:
            del known[next(iter(known))]
        return attempt

    def _update(self, id: str, **columns: Any) -> None:
        self.tally.lately_read.pop(id, None)
        self._proposals.update(id, **columns)

    def untuned(self, attempt: Attempt) -> Attempt:
        """The template that it is a tuned point of, or else itself."""
        return self.attempt(attempt.parents[0]) if attempt.operator == "tuning" else attempt

    def unrepaired(self, id: str) -> dict[str, Any]:
        """The row of the first try that this proposal mends, or else its own."""
        row = self.row(id)
        return self.unrepaired(json.loads(row["parents"])[0]) if row["mutator"] == "repair" else row

    def fastest(self, count: int, language: str | None = None) -> list[Attempt]:
        """By their recorded speed-up, which for most is only a screen's."""
        condition = "language = :language AND " * bool(language) + "speedup IS NOT NULL ORDER BY speedup DESC LIMIT :n"
        return self._attempts(condition, n=count, language=language)

    def recent(self, count: int, language: str) -> list[Attempt]:
        """The latest to be judged, oldest first."""
        condition = "language = :language AND judged_at IS NOT NULL ORDER BY judged_at DESC LIMIT :n"
        return self._attempts(condition, n=count, language=language)[::-1]

    def made_by(self, mutator: str) -> list[Attempt]:
        return self._attempts("+state = 'judged' AND mutator = :mutator ORDER BY +number", mutator=mutator)

    def unchallenged(self) -> list[Attempt]:
        """Those that lead their cell on a screen alone, as after a re-binning or a kill. The fastest comes first."""
        condition = "depth = 'screen' AND cell IS NOT NULL AND speedup IS NOT NULL GROUP BY language, cell"
        leaders = [self.attempt(row["id"]) for row in self._proposals.select(condition, "id, max(speedup)")]

        def leads(each: Attempt) -> bool:
            holder = self.holders.get(title_of(each.cell or (), each.language or ""))
            return not holder or (each.measurement.fitness or 0) > _CLEAR_LEAD * (holder.measurement.fitness or 0)

        return sorted(filter(leads, leaders), key=lambda each: -(each.measurement.fitness or 0))

    def twin_of(self, source: str) -> str | None:
        """The proposal that this one would duplicate."""
        condition = "fingerprint = :print AND state != 'duplicate' LIMIT 1"
        return next((row["id"] for row in self._proposals.select(condition, "id", print=_fingerprint(source))), None)

    def skipped_twin(self, source: str) -> Waiting | None:
        twin = self.twin_of(source)
        return self.unjudged(twin) if twin and self.row(twin)["state"] == "skipped" else None

    def propose(self, proposal: Proposal, library_only: bool = False) -> Waiting | None:
        """Store a proposal. It waits to be judged unless it is a duplicate."""
        id, state = self.enter(proposal, library_only=library_only)
        return Waiting(id, proposal, library_only) if state == "pending" else None

    def propose_reply(self, proposal: Proposal, call: int, model: str, complaint: str | None) -> str:
        """Store what was read from a reply, and return its id. With a `complaint`, it is unparsable."""
        with self._db.atomic():
            id, _ = self.enter(proposal, complaint, library_only=False, llm_call=call, model=model)
            self.dialogue.mark_read(call, id)
        return id

    def enter(self, proposal: Proposal, complaint: str | None = None, **columns: Any) -> tuple[str, str]:
        """Its id, and its state."""
        id = secrets.token_hex(5)
        twin = None if complaint else self.twin_of(proposal.source)
        state = "unparsable" if complaint else "duplicate" if twin else "pending"
        self._proposals.add(
            **vars(proposal)
            | {"parents": as_json(proposal.parents), "operator": proposal.operator or proposal.mutator},
            id=id,
            state=state,
            message=complaint or (twin and f"the same code as {twin}"),
            language=None if complaint or proposal.mutator == "baseline" else self.language_of(proposal.source),
            fingerprint=None if complaint else _fingerprint(proposal.source),
            **columns,
        )
        self.tally.unjudged[state] += 1
        return id, state

    def waiting(self) -> list[Waiting]:
        return [_waiting(**row) for row in self._proposals.select("state = 'pending' ORDER BY +number", _WAITING)]

    def pending(self, id: str) -> Waiting | None:
        return self._waiting_in(id, "pending")

    def unjudged(self, id: str) -> Waiting | None:
        """If it is pending, or a gate has skipped it."""
        return self._waiting_in(id, "pending", "skipped")

    def _waiting_in(self, id: str, *states: str) -> Waiting | None:
        state, *row = self._db.execute(f"SELECT state, {_WAITING} FROM proposals WHERE id = ?", [id]).fetchone()
        return _waiting(*row) if state in states else None

    def was_cut_short(self, id: str) -> bool:
        """Of a told answer, which is owed a full check: its own, or its tuned form's."""
        row = self.row(id)
        return bool(row["accepted"] and row["depth"] == Depth.SCREEN and not row["tuned"])

    def set_aside(self, id: str, why: str, for_good: bool = False) -> None:
        """It is left unjudged: until the next run, or `for_good`, which is quarantine."""
        if self.pending(id):  # a template has its verdict before it is tuned
            state = "quarantined" if for_good else "set aside"
            self._update(id, state=state, message=why)
            self.tally.unjudged.update({"pending": -1, state: 1})

    def owe_repair(self, id: str, by: str | None) -> None:
        """`by` is who should be asked for it. None lets it go."""
        self._update(id, repair_by=by)

    def take_repair(self, language: str, by: Sequence[str]) -> Attempt | None:
        """The latest failure that is owed a repair by one of these. It is then owed none."""
        sql = f"""
            SELECT id FROM proposals INDEXED BY owed_repairs WHERE task = ? AND device = ? AND language = ?
            AND repair_by IS NOT NULL AND repair_by IN ({", ".join("?" * len(by))}) ORDER BY number DESC LIMIT 1
            """
        if found := self._db.execute(sql, [*self.scope, language, *by]).fetchone():
            self.owe_repair(found[0], None)
        return found and self.attempt(found[0])

    def cell_for(self, source: str, measurement: Measurement) -> Cell | None:
        return self.grid.cell(source, measurement) if measurement.accepted and measurement.own_kernel else None

    def titles_for(self, source: str, measurement: Measurement) -> list[str]:
        """Those that it may challenge for. The best comes first."""
        cell = self.cell_for(source, measurement)
        return [BEST] if cell is None else [BEST, title_of(cell, self.language_of(source))]

    def likely_titles(self, waiting: Waiting, built: Measurement | None) -> list[str]:
        """Before it is measured. On a measured axis it most often lands where its parent did, unless `built` tells."""
        parents = waiting.proposal.parents
        theirs = self.attempt(parents[0]).measurement if parents else Measurement(Reason.OK)
        evidence = theirs.evidence | (built.evidence if built else {})
        guess = Measurement(Reason.OK, own_kernel=theirs.own_kernel or not waiting.library_only, evidence=evidence)
        return self.titles_for(waiting.proposal.source, guess)

    def templates(self) -> list[Attempt]:
        return queries.templates(self._db, self.scope)

    def telling_attempts(self, device: str, fastest: int, latest: int) -> list[Attempt]:
        """This task's fastest and latest on any one kind of device."""
        return queries.telling_attempts(self._db, (self.scope[0], device), fastest, latest)

    def record_verdict(self, id: str, source: str, m: Measurement, won: Mapping[str, Ratio | None]) -> Attempt:
        """Store a first verdict or a later one, with the titles that it won and its gain over each one's holder."""
        before, cell = self.row(id), self.cell_for(source, m)
        first = before["state"] != "judged"
        columns = _verdict_columns(m) | ({"judged_at": time.time()} if first else {})
        columns |= dict.fromkeys(Levels._fields) if cell is None else levels(source)._asdict()
        # A measured axis may read differently the next time, but an elite stays in the cell that it won.
        if cell is None or not any(title != BEST and each.id == id for title, each in self.holders.items()):
            columns["cell"] = None if cell is None else cell_text(cell)
        with self._db.atomic():
            self._update(id, state="judged", **columns)
            accepted = m.accepted - bool(before["accepted"])
            self.tally.yields.add(before["operator"], before["model"] or "", judged=int(first), accepted=accepted)
            if won:
                self._promote(before, m, won)
            elif accepted < 0:
                self._take_back(before)
        (self.tally.unjudged if first else self.tally.outcomes)[before["state" if first else "reason"]] -= 1
        self.tally.outcomes[m.reason.value] += 1
        self.tally.judged[self.scope][before["language"]] += first
        if won or any(each.id == id for each in self.holders.values()):
            self._read_the_holders()
        return self.attempt(id)

    def record_info(self, info: TaskInfo) -> None:
        """What this run has learnt of the task since it began, such as the baselines' times."""
        runs = self.rows("runs")
        runs.update(runs.select(columns="max(number) AS last")[0]["last"], info=as_json(info))

    def software(self) -> dict[str, str]:
        """The versions that were last seen on its kind of device."""
        rows = self.rows("software").select("1 ORDER BY number DESC LIMIT 1")
        return json.loads(rows[0]["versions"]) if rows else {}

    def record_software(self, versions: Mapping[str, str], changed: bool) -> None:
        """If some have `changed`, every verdict so far is outdated."""
        with self._db.atomic():
            self.rows("software").add(versions=as_json(versions))
            if changed:
                sql = "UPDATE proposals SET outdated = 1 WHERE state = 'judged' AND task = ? AND device = ?"
                self._db.execute(sql, self.scope)
        self.tally.lately_read.clear()
        self._read_the_holders()

    def _read_the_holders(self) -> None:
        self.tally.revision += 1
        self.tally.holders[self.scope] = queries.holders(self._db, *self.scope)

    def record_tuning(self, template: str, tuned: str) -> None:
        self._update(template, tuned=tuned)

    def points_of(self, template: str) -> list[dict[str, Any]]:
        """The rows of the points at which it was tuned."""
        sql = """
            SELECT * FROM proposals INDEXED BY tuned_points
            WHERE task = ? AND device = ? AND parents = ? AND operator = 'tuning' ORDER BY number
            """
        return list(self._db.query(sql, [*self.scope, as_json([template])]))

    def lead(self, id: str) -> Ratio | None:
        """Its speed over that of the best of its time, if the two were timed side by side."""
        sql = """
            SELECT (SELECT gain FROM promotions WHERE attempt = p.id AND +title = ? ORDER BY number DESC), measurement
            FROM proposals p WHERE id = ?
            """
        won, measurement = self._db.execute(sql, [BEST, id]).fetchone()
        gain = won and json.loads(won)  # a confirmation races no rival
        return Ratio(**gain) if gain else queries.measurement_from(measurement).versus.get(BEST)

    def _author(self, row: dict[str, Any]) -> dict[str, Any]:
        return self.row(json.loads(row["parents"])[0]) if row["operator"] == "tuning" else row

    def _take_back(self, row: dict[str, Any]) -> None:
        """What it had been credited with, before it failed a later check."""
        author, reward = self._author(row), row["reward"] or 0.0
        titles = [each["title"] for each in self._promotions.select("attempt = :id", "title", id=row["id"])]
        self._update(author["id"], reward=max((author["reward"] or 0.0) - reward, 0.0))
        self._update(row["id"], reward=0.0)
        if author["tuned"] == row["id"]:
            self._update(author["id"], tuned=None)
        bests = titles.count(BEST)
        self.tally.yields.add(
            author["operator"], author["model"] or "", reward=-reward, bests=-bests, elites=bests - len(titles)
        )

    def _promote(self, row: dict[str, Any], m: Measurement, won: Mapping[str, Ratio | None]) -> None:
        for title, gain in won.items():
            over = self.holders[title].id if title in self.holders else None
            self._promotions.add(grid=self._grid_number, title=title, attempt=row["id"], over=over, gain=as_json(gain))
        best = self.holders[BEST].measurement.fitness if BEST in self.holders else None
        reward = yields.reward(won, m.fitness or 0.0, best or 1.0)
        author = self._author(row)
        for each in (row, author):
            self._update(each["id"], reward=(each["reward"] or 0.0) + reward)
        titles = {"elites": len(won.keys() - {BEST}), "bests": int(BEST in won and row["mutator"] != "baseline")}
        self.tally.yields.add(author["operator"], author["model"] or "", reward=reward, **titles)
