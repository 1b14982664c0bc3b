"""What a click on a kernel shows, for as many kernels as the page has room for, the most wanted first."""

import heapq
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sqlite_utils import Database

from archive import lineage, queries
from archive.records import Attempt
from archive.report.pack import Pack, clip
from archive.views.subjects import Subject
from device_agents.records import Problem, Ratio, Task

Diagnose = Callable[[Problem, Attempt], tuple[str, str, str] | None]
"""Gives a bottleneck's name, the finding and the advice."""

MOST_KERNELS = 4000
MOST_OTHERS = 1000  # that hold no title
MOST_STEPS = 200  # of one lineage
LONGEST = {"source": 200_000, "reply": 50_000, "diff": 30_000}  # characters
_AS_STORED = ("id", "task", "mutator", "language", "depth", "outdated", "reason", "speedup", "speedup_low")
_MOST_READ = 300_000_000  # characters of source, before they are cut
_MOST_FACTS = 120
_MOST_REPAIRS = 10  # untimed steps to look past, for one to compare with
_DIFFING_S = 3.0  # of processor time, after which each diff is one hunk
_LAST = 100_000  # a rank
_STEP = 20  # an elite's parent is wanted as much as an elite that ranks this many times lower


class Kernels:
    def __init__(self, db: Database, found: Sequence[Subject], diagnose: Diagnose) -> None:
        self._db, self._diagnose = db, diagnose
        self._subjects = {each.scope: each for each in found}
        self._read, self._diffing_s = 0, 0.0

    def pack(self, holders: Mapping[str, int], extras: Sequence[str], into: Pack) -> None:
        """Add the `holders`, whose ranks start at 1, and their ancestors, and then the `extras` and theirs."""
        ranks = dict.fromkeys(extras, _LAST) | dict(holders)
        wanted = [(rank, order, 0, id) for order, (id, rank) in enumerate(ranks.items())]
        heapq.heapify(wanted)
        parents: dict[str, str | None] = {}
        depths: dict[str, int] = {}
        others = 0
        while wanted and into.used < 1 and len(parents) < MOST_KERNELS and self._read < _MOST_READ:
            cost, order, depth, id = heapq.heappop(wanted)
            if depths.get(id, MOST_STEPS) <= depth:
                continue
            depths[id] = depth
            if id not in parents:
                others += id not in holders
                if others > MOST_OTHERS and id not in holders:
                    continue
                record = self._record(id)
                into.add("kernels", id, record)
                parents[id] = record["parent"]
            if parent := parents[id]:
                rank = cost // (1 + _STEP * depth)
                heapq.heappush(wanted, (rank * (1 + _STEP * (depth + 1)), order, depth + 1, parent))

    def _record(self, id: str) -> dict[str, Any]:
        (row,) = self._db.query("SELECT * FROM proposals WHERE id = ?", [id])
        attempt = queries.attempt_from(row)
        m, parent = attempt.measurement, lineage.parent_of(self._db, attempt)
        timed = self._timed(parent)
        self._read += len(attempt.source)
        return {
            **{name: row[name] for name in _AS_STORED},
            **{name: clip(row[name] or "", 200) for name in ("operator", "model", "device")},
            "note": clip(attempt.note or "", 1000),
            "cell": attempt.cell,
            "latency_ms": m.latency_ms,
            "share": m.roofline_share,
            "parent": parent and parent.id,
            "mate": (*attempt.parents, None, None)[1],
            "gain": lineage.gain(timed, attempt),
            "rough": "screen" in (m.depth, timed and timed.measurement.depth),
            "source": _excerpt(attempt.source, "source"),
            "diff": parent and self._diff(parent, attempt),
            "call": self._call(attempt.call),
            "over": _ratios(m.speedup),
            "versus": _ratios(m.versus),
            "message": clip(m.message, 4000),
            "notes": [clip(note, 1000) for note in m.notes[:20]],
            "bottleneck": self._bottleneck(self._subjects.get((row["task"], row["device"])), attempt),
            "facts": _listed(m.evidence),
        }

    def _timed(self, attempt: Attempt | None) -> Attempt | None:
        """Itself, or its nearest ancestor that was timed."""
        for _ in range(_MOST_REPAIRS):
            if attempt is None:
                break
            self._read += len(attempt.source)
            if attempt.measurement.fitness:
                return attempt
            attempt = lineage.parent_of(self._db, attempt)
        return None

    def _diff(self, before: Attempt, after: Attempt) -> dict[str, Any]:
        if before.source == after.source:
            return _excerpt("", "diff")
        old, new = (each.source.count("\n") + 1 for each in (before, after))
        coarse = old * new > lineage.MOST_PAIRS or self._diffing_s > _DIFFING_S
        start = time.thread_time()
        text = lineage.diff(before, after, 0 if coarse else lineage.MOST_PAIRS)
        self._diffing_s += time.thread_time() - start
        return _excerpt(text.split("\n", 2)[-1], "diff") | {"coarse": coarse}  # without the names of its two sides

    def _call(self, number: int | None) -> dict[str, Any] | None:
        sql = "SELECT kind, tokens_in, tokens_out, cost_usd, seconds, truncated, reply FROM llm_calls WHERE number = ?"
        row = next(self._db.query(sql, [number]), None)
        return row and row | {"reply": _excerpt(row["reply"] or "", "reply")}

    def _bottleneck(self, subject: Subject | None, attempt: Attempt) -> tuple[str, str, str] | None:
        if subject is None or attempt.language is None:
            return None
        return self._diagnose(Problem(Task(subject.name, ""), subject.info, subject.device, attempt.language), attempt)


def _excerpt(text: str, kind: str) -> dict[str, Any]:
    return {"text": text[: LONGEST[kind]], "cut": max(0, len(text) - LONGEST[kind])}


def _ratios(ratios: Mapping[str, Ratio]) -> list[tuple[str, float, float, float]]:
    return [(clip(name, 100), r.value, r.low, r.high) for name, r in itertools.islice(ratios.items(), 10)]


def _listed(evidence: Mapping[str, Any]) -> list[tuple[str, Any]]:
    facts = list(itertools.islice(_facts("", evidence), _MOST_FACTS + 1))
    return facts if len(facts) <= _MOST_FACTS else [*facts[:-1], ("…", "the archive has more")]


def _facts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each plain value, under its dotted path."""
    if isinstance(value, list) and not any(isinstance(each, dict | list) for each in value):
        value = ", ".join(map(str, value[:100]))
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _facts(clip(f"{path}.{key}" if path else str(key), 200), each)
    elif value not in (None, ""):
        yield path, clip(value, 400) if isinstance(value, str) else value
