"""What the MCP tools read from an archive, cut to a size that suits an agent's context."""

import contextlib
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from archive import lineage as ancestry
from archive import queries
from archive.lessons import LessonBook, default_path
from archive.records import BEST, Attempt
from archive.summary import summarise
from device_agents.languages import default_language
from device_agents.records import InputError, Problem
from evolve import folder
from evolve.config import Config, parse_languages
from evolve.exporting import matching
from mutators.bottleneck import NAMES, diagnose

View = dict[str, Any]

_CODE_CHARS = 24_000  # of all the sources or diffs in one result
_MESSAGE_CHARS = 4000
_NOTE_CHARS = 200
_EVIDENCE_CHARS = 6000
_MOST_ROWS = 20


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}\n[{len(text) - most} more characters]"


def bounded(value: Any, items: int = 40, chars: int = _MESSAGE_CHARS, depth: int = 6) -> Any:
    """Plain data, with shorter lists, texts and numbers."""
    if isinstance(value, str):
        return clipped(value, chars).encode(errors="replace").decode()
    if isinstance(value, float):
        return float(f"{value:.4g}")
    if not isinstance(value, Mapping | list | tuple):
        return value
    if not depth:
        return "[left out]"
    if isinstance(value, Mapping):
        return {k: bounded(v, items, chars, depth - 1) for k, v in itertools.islice(value.items(), 4 * items)}
    more = [f"[{len(value) - items} more]"] if len(value) > items else []
    return [bounded(each, items, chars, depth - 1) for each in value[:items]] + more


def verdict(fields: Mapping[str, Any]) -> View:
    """A verdict's fields. Its evidence, which a kernel's author can inflate, is thinned until it fits."""
    view = bounded({name: value for name, value in fields.items() if name != "evidence"})
    if "evidence" in fields:
        forms = (bounded(fields["evidence"], items, 40 * items) for items in (12, 6, 3, 1))
        view["evidence"] = next((form for form in forms if len(str(form)) <= _EVIDENCE_CHARS), {})
    return view


def _scope(db: Database, task: str | None, device: str | None) -> dict[str, Any]:
    for scope in matching(queries.scopes(db), task, device):
        return scope
    raise InputError("the campaign has no result yet")


def _problem(scope: dict[str, Any], language: str | None) -> Problem:
    task, device, info = queries.subject(scope)
    return Problem(task, info, device, language or default_language(device.backend))


def _language(given: str | None) -> str | None:
    try:
        names = parse_languages(given or ())
    except ValueError as error:
        raise InputError(str(error)) from None
    if len(names) > 1:
        raise InputError(f"name one language, not {len(names)}")
    return next(iter(names), None)


def _row(attempt: Attempt) -> View:
    m = attempt.measurement
    row = {
        "id": attempt.id, "operator": attempt.operator or attempt.mutator, "note": clipped(attempt.note, _NOTE_CHARS),
        "language": attempt.language, "cell": attempt.cell, "reason": m.reason.value, "latency_ms": m.latency_ms,
        "speedup": {name: ratio.value for name, ratio in m.speedup.items()},
    }  # fmt: skip
    return bounded(row)


def status(out: Path) -> View:
    with queries.reading(out) as db:
        summary, scopes = summarise(db), queries.scopes(db)
    view: View = summary.to_dict() | {"campaign": str(out.absolute())}
    view["yields"].sort(key=lambda each: -each["reward"])
    if len(summary.results) < 2:
        del view["results"]
    for task, device, info in map(queries.subject, scopes[:1]):
        view |= {"best_file": str(folder.best_file(out.absolute(), task))} if summary.best else {}
        view |= {"baseline_ms": info.baseline_ms, "warnings": [*info.warnings, *device.sandbox_gaps]}
    return bounded(view, _MOST_ROWS)


def elites(out: Path, task: str | None, device: str | None, language: str | None, count: int, sources: bool) -> View:
    wanted = _language(language)
    with queries.reading(out) as db:
        scope, grid = _scope(db, task, device), queries.grid(db)
        holders = queries.holders(db, scope["task"], scope["device"])
    best = holders.pop(BEST, None)
    found = [each for each in holders.values() if wanted in (None, each.language)]
    found.sort(key=lambda each: (each != best, -(each.measurement.fitness or 0)))
    rows, room = [], _CODE_CHARS
    for each in found[:count]:
        rows.append(_row(each))
        if sources:  # a part of a kernel is of no use
            fits = len(each.source) <= room
            rows[-1]["source"] = each.source if fits else "[no room here; call kernel with this id]"
            room -= len(each.source) * fits
    return {
        "task": scope["name"], "device": scope["device"], "axes": grid[1].names if grid else (),
        "best": best and best.id, "total": len(found), "elites": rows,
    }  # fmt: skip


def lineage(out: Path, id: str | None, count: int, diffs: int) -> View:
    with queries.reading(out) as db:
        steps = ancestry.lineage(db, id or None, count)
    rows = [_row(s.attempt) | bounded({"parent": s.parent, "mate": s.mate, "gain": s.gain}) for s in steps]
    shown = [(row, step) for row, step in zip(rows, steps, strict=True) if step.diff][::-1][:diffs]
    room = _CODE_CHARS
    for place, (row, step) in enumerate(sorted(shown, key=lambda pair: len(pair[1].diff))):
        row["diff"] = clipped(step.diff, room // (len(shown) - place))  # what a short one leaves goes to the others
        room -= len(row["diff"])
    return {"from_seed": steps[0].parent is None, "steps": rows}


def attempt_and_problem(
    out: Path, id: str | None, task: str | None = None, device: str | None = None
) -> tuple[Attempt, Problem]:
    """With no `id`, the best of that task on that device."""
    with queries.reading(out) as db:
        attempt = ancestry.find(db, id) if id else ancestry.best(db, _scope(db, task, device))
        scope = db.execute("SELECT task, device FROM proposals WHERE id = ?", [attempt.id]).fetchone()
        return attempt, _problem(queries.scopes(db, scope)[0], attempt.language)


def stored_verdict(attempt: Attempt, problem: Problem) -> View:
    m, bottleneck = attempt.measurement, diagnose(problem, attempt)
    fields = {
        "task": problem.task.name, "device": attempt.device, "parents": attempt.parents, "accepted": m.accepted,
        "message": m.message, "depth": m.depth.value, "roofline_share": m.roofline_share, "notes": m.notes,
        "interval": {name: (ratio.low, ratio.high) for name, ratio in m.speedup.items()},
        "bottleneck": bottleneck and bottleneck._asdict(), "evidence": m.evidence,
    }  # fmt: skip
    return _row(attempt) | verdict(fields)


def kernel(out: Path, id: str | None, offset: int) -> View:
    attempt, problem = attempt_and_problem(out, id)
    end = offset + _CODE_CHARS
    page = {"source": attempt.source[offset:end], "next_offset": end if end < len(attempt.source) else None}
    return ({"id": attempt.id} if offset else stored_verdict(attempt, problem)) | page


def lessons(
    out: Path | None, config: Config, language: str | None, bottleneck: str | None, text: str | None, count: int
) -> View:
    wanted = _language(language)
    if out:
        with (
            contextlib.suppress(InputError),
            queries.reading(out) as db,
        ):  # the book is of use before a campaign is opened
            scope = _scope(db, None, None)
            config = config.resumed(json.loads(scope["settings"]) or {})
            wanted = wanted or _problem(scope, ancestry.best(db, scope).language).language
    named = "-".join((bottleneck or "").lower().replace("_", " ").split())
    if named and named not in NAMES:
        raise InputError(f"unknown bottleneck {bottleneck!r:.40}; choose from {', '.join(NAMES)}")
    if (setting := config.search.lessons) is False:
        return {"language": wanted, "lessons": [], "warnings": ["search.lessons is off in the configuration"]}
    warnings: list[str] = []
    with contextlib.closing(LessonBook(default_path() if setting is True else setting, warnings.append)) as book:
        found = [each.line() for each in book.search(wanted, named, text, count)]
    return {"language": wanted, "lessons": found, "warnings": warnings}
