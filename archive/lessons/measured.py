"""Measured lessons: counting a try, and finding the ones that bear on a problem in a bounded number of look-ups.

A subject is a task in one language on one kind of device. A change is a note under one bottleneck, in one language on
one kind of device, with its totals over all tasks. A finding is one subject's share of those totals.
"""

import hashlib
import json
import math
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from archive.lessons.lesson import NOTE_LIMIT, Lesson
from archive.lessons.traits import BITS, WEIGHTS, from_bits, to_bits, traits_of, weight_of
from device_agents.languages import one_line
from device_agents.records import MIN_GAIN, Problem, Reason

_NOISE = 2 * math.log(MIN_GAIN)  # parent and child were timed apart, so each may be off
_REJECTION = -0.25  # weighs like a loss of about a fifth of the speed
_SLIPS = (Reason.INVALID, Reason.COMPILE_ERROR, Reason.RUNTIME_ERROR)  # these say little about the idea
_SUBJECTS_READ = 2000
_SUBJECTS_ASKED = 10
_COLUMNS = "c.note, c.language, c.bottleneck, c.device, c.reason"


@dataclass(frozen=True)
class Trial:
    """A change that was judged. It has a `gain`, or else a `reason` for its rejection."""

    problem: Problem
    bottleneck: str
    attempt: str
    note: str
    gain: float | None
    reason: str


def _score(tried: int, rejected: int, log_gain: float, reason: str) -> float:
    """Positive for a gain, negative for a setback, and 0 for what teaches neither."""
    mean = (log_gain + rejected * _REJECTION * (reason not in _SLIPS)) / tried
    return mean if abs(mean) > _NOISE else 0.0


def count(db: sqlite3.Connection, trials: Iterable[Trial]) -> None:
    """Add each try to its change and its finding, unless it has been counted. A later rejection undoes a gain."""
    db.create_function("score", 4, _score)
    for trial in trials:
        _count(db, trial)


def _count(db: sqlite3.Connection, trial: Trial) -> None:
    problem, traits = trial.problem, traits_of(trial.problem.task.source)
    device = one_line(problem.device.kind)
    identity = [problem.language, device, trial.bottleneck, trial.note.casefold().rstrip(". ")]
    values: dict[str, Any] = {
        "language": problem.language, "task": problem.task.id, "device": device, "backend": problem.device.backend,
        "traits": to_bits(traits), "weight": weight_of(traits), "attempt": trial.attempt, "note": trial.note,
        "bottleneck": trial.bottleneck, "key": hashlib.sha256(json.dumps(identity).encode()).digest()[:16],
        "reason": trial.reason, "rejected": trial.gain is None, "log_gain": math.log(trial.gain or 1),
    }  # fmt: skip

    def run(statement: str) -> sqlite3.Cursor:
        return db.execute(statement, values)

    def add(table: str, *columns: str) -> int:
        return run(f"INSERT OR IGNORE INTO {table} ({', '.join(columns)}) VALUES (:{', :'.join(columns)})").rowcount

    add("subjects", "language", "task", "device", "backend", "traits", "weight")
    subject = "SELECT number FROM subjects WHERE (task, device, language) = (:task, :device, :language)"
    values["subject"] = run(subject).fetchone()[0]
    this_try = "(subject, attempt) = (:subject, :attempt)"
    values["new"] = add("counted", "subject", "attempt")
    if values["new"]:
        add("changes", "key", "language", "device", "bottleneck", "note", "traits")
        values["change"], earlier = run("SELECT number, reason FROM changes WHERE key = :key").fetchone()
        if not trial.reason or (earlier and trial.reason in _SLIPS):
            values["reason"] = earlier
        add("findings", "subject", "change", "bottleneck")
    else:
        values["change"], counted = run(f"SELECT change, log_gain FROM counted WHERE {this_try}").fetchone()
        if counted is None or not trial.reason:
            return
        values["log_gain"] = -counted  # it has failed a later check
    run(f"UPDATE counted SET change = :change, log_gain = iif(:rejected, NULL, :log_gain) WHERE {this_try}")
    counts = """tried = tried + :new, rejected = rejected + :rejected, log_gain = log_gain + :log_gain,
        score = score(tried + :new, rejected + :rejected, log_gain + :log_gain, :reason)"""
    run(f"UPDATE changes SET {counts}, reason = :reason, traits = traits & :traits WHERE number = :change")
    run(f"UPDATE findings SET {counts} WHERE (subject, change) = (:subject, :change)")
    run("""UPDATE subjects SET best = (SELECT max(score) FROM findings WHERE subject = :subject),
        worst = (SELECT min(score) FROM findings WHERE subject = :subject) WHERE number = :subject""")


def _lesson(row: tuple[Any, ...], here: str | None = None) -> Lesson:
    note, language, bottleneck, device, reason, traits, tried, rejected, log_gain = row
    return Lesson(
        text=one_line(str(note), NOTE_LIMIT),
        language=one_line(str(language)),
        bottlenecks=(one_line(str(bottleneck)),) if bottleneck else (),
        traits=from_bits(traits),
        tried=tried,
        gain=math.exp(log_gain / (tried - rejected)) if tried > rejected else None,
        rejected=rejected,
        reason=one_line(str(reason)) if rejected else "",
        device=one_line(str(device)),
        this_device=None if here is None else device == here,
    )


def bearing_on(
    db: sqlite3.Connection, problem: Problem, bottleneck: str | None, limit: int, *, gains: bool
) -> list[Lesson]:
    """The most telling gains, or setbacks, of the subjects most like this one. Its own tries are left out."""
    traits, here = traits_of(problem.task.source), one_line(problem.device.kind)
    sign, order, extreme = (1, "DESC", "best") if gains else (-1, "ASC", "worst")
    values = {
        "language": problem.language, "task": problem.task.id, "device": here, "backend": problem.device.backend,
        "weight": weight_of(traits), "bottleneck": bottleneck or "",
    }  # fmt: skip
    # Likeness is the weight of the traits that two tasks share over that of all which either has. It is never quite 0,
    # since a lesson under the same bottleneck may hold for any task.
    shared = " + ".join([f"{WEIGHTS[name]} * (traits & {BITS[name]} != 0)" for name in sorted(traits)]) or "0"
    subjects = db.execute(
        f"""SELECT number, shared, (0.1 + 1.0 * shared / max(1, weight + :weight - shared))
                * (1 + 2 * (backend = :backend) + 2 * (device = :device)) AS fit
            FROM (SELECT *, {shared} AS shared FROM subjects WHERE language = :language
                  ORDER BY number DESC LIMIT {_SUBJECTS_READ})
            WHERE {sign} * {extreme} > 0 AND (task != :task OR device != :device)
            ORDER BY fit DESC, abs({extreme}) DESC, number DESC LIMIT {_SUBJECTS_ASKED}""",
        values,
    ).fetchall()
    fits: dict[int, float] = {}
    related: set[int] = set()
    for subject, in_common, fit in subjects:
        # Nearly every task has some elementwise step, so that alone makes no two alike.
        alike = in_common > WEIGHTS["elementwise"] or 0 < in_common == values["weight"]
        for condition in ["AND bottleneck = :bottleneck"] * bool(bottleneck) + [""] * alike:
            strongest = f"""SELECT change FROM findings WHERE subject = :subject {condition}
                AND score {">" if gains else "<"} 0 ORDER BY score {order}, change {order} LIMIT :limit"""
            for (change,) in db.execute(strongest, values | {"subject": subject, "limit": limit + 1}):
                related |= {change} if alike else set()
                fits[change] = max(fits.get(change, 0), fit * (2 if condition else 1))
    rows = db.execute(
        f"""SELECT c.number, {_COLUMNS}, c.traits, c.tried - coalesce(f.tried, 0), c.rejected - coalesce(f.rejected, 0),
                c.log_gain - coalesce(f.log_gain, 0)
            FROM changes c LEFT JOIN findings f ON f.change = c.number AND f.subject =
                (SELECT number FROM subjects WHERE (task, device, language) = (:task, :device, :language))
            WHERE c.number IN (SELECT value FROM json_each(:changes))""",
        values | {"changes": json.dumps(list(fits))},
    )
    ranked = []
    for change, *row in rows:
        reason, _, tried, rejected, log_gain = row[4:]
        if (score := sign * _score(tried, rejected, log_gain, reason)) > 0:
            # The root keeps a huge gain on an unlike task from outranking all else. Repeats add trust.
            ranked.append((fits[change] * math.sqrt(min(score, 1)) * tried / (tried + 1), change, tuple(row)))
    lessons: dict[str, Lesson] = {}
    strangers = [change for _, change, _ in sorted(ranked, reverse=True) if change not in related]
    for _, change, best in sorted(ranked, reverse=True):
        if len(lessons) == limit:
            break
        if change in strangers[gains:]:  # of unlike tasks, only the one greatest gain is worth the space
            continue
        lesson = _lesson(best, here)
        lessons.setdefault(lesson.text.casefold().rstrip(". "), lesson)
    return list(lessons.values())


def matching(
    db: sqlite3.Connection, language: str | None, bottleneck: str | None, words: list[str], limit: int
) -> list[Lesson]:
    """The greatest gains first. Each word must be in the note, in any case, or be part of a trait's name."""
    conditions, values = ["1"], list[Any]()
    for column, wanted in (("language", language), ("bottleneck", bottleneck)):
        if wanted:
            conditions.append(f"{column} = ?")
            values.append(wanted)
    for word in words:
        conditions.append(f"(instr({'lower' if word.isascii() else 'casefold'}(note), ?) OR traits & ?)")
        values += [word, to_bits(name for name in BITS if word in name)]
    db.create_function("casefold", 1, str.casefold)
    query = f"""SELECT {_COLUMNS}, traits, tried, rejected, log_gain FROM changes c WHERE {" AND ".join(conditions)}
        ORDER BY score DESC, number DESC LIMIT ?"""
    return [_lesson(row) for row in db.execute(query, [*values, limit])]
