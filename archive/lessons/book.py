"""The book of lessons: the starter set, and a file of measured ones whose troubles never reach a campaign."""

import itertools
import math
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from archive.lessons import measured
from archive.lessons.file import UnusableError, transaction
from archive.lessons.lesson import NOTE_LIMIT, Lesson
from archive.lessons.starter_set import fitting, starters
from archive.records import Attempt
from device_agents.languages import LANGUAGES, one_line
from device_agents.records import InputError, Problem

RETRY_S = 30.0
_WAITING_LIMIT = 200
_SEARCH_LIMIT = 1000
_QUERY_LIMIT = 200
# SQLite lets any value into any column, so a file that was edited by hand can also fail in our arithmetic.
_FAULTS = (sqlite3.Error, OSError, UnusableError, TypeError, ValueError, ArithmeticError)


def default_path() -> Path:
    """$KERNELFARM_LESSONS, or `kernelfarm/lessons.db` in the user's data folder."""
    if chosen := os.environ.get("KERNELFARM_LESSONS"):
        return Path(os.path.expanduser(chosen))
    data = os.environ.get("XDG_DATA_HOME", "")
    return Path(data if os.path.isabs(data) else os.path.expanduser("~/.local/share")) / "kernelfarm" / "lessons.db"


class LessonBook:
    """With no `path` it has the starter set alone. The file is made by the first lesson that is recorded.

    Whatever is wrong with the file, `warn` is called once and nothing is raised. Threads may share a book.
    It goes to the file at most once in `rest_s` for new lessons, and as often for the same question.
    """

    def __init__(self, path: Path | None, warn: Callable[[str], None] = lambda line: None, rest_s: float = 0.0) -> None:
        self._path, self._warn, self._warned, self._rest_s = path, warn, False, rest_s
        self._written_at = self._read_at = -math.inf
        self._recalled: dict[tuple[object, ...], list[Lesson]] = {}
        self._waiting: deque[measured.Trial] = deque(maxlen=_WAITING_LIMIT)
        self._shut_until = {"read": 0.0, "write": 0.0}
        self._lock = threading.RLock()

    def record(self, problem: Problem, bottleneck: str | None, parent: Attempt, child: Attempt, note: str) -> None:
        """Keep what the change in `note` did to a timed parent that had this bottleneck. A child counts once."""
        note, before, after = one_line(note, NOTE_LIMIT), parent.measurement.fitness, child.measurement.fitness
        if not any(map(str.isalnum, note)) or not before:
            return
        gain = (after or 0) / before if child.measurement.accepted else None
        if gain is not None and not 0 < gain < math.inf:
            return
        reason = "" if gain else str(child.measurement.reason)
        with self._lock:
            self._waiting.append(measured.Trial(problem, bottleneck or "", child.id, note, gain, reason))
            if time.monotonic() >= self._written_at + self._rest_s or 2 * len(self._waiting) >= _WAITING_LIMIT:
                self._flush()

    def recall(self, problem: Problem, bottleneck: str | None, limit: int = 6) -> list[Lesson]:
        """Up to `limit` for a prompt: starters, which have a right to half, then measured gains, then setbacks."""
        if limit <= 0:
            return []
        general = fitting(problem, bottleneck, limit)
        room = limit - min(len(general), (limit + 1) // 2)

        def read(db: sqlite3.Connection) -> list[Lesson]:
            gains = measured.bearing_on(db, problem, bottleneck, room, gains=True)
            setbacks = measured.bearing_on(db, problem, bottleneck, min(2, room // 2), gains=False)
            return gains[: room - len(setbacks)] + setbacks

        with self._lock:
            if time.monotonic() >= self._read_at + self._rest_s:
                self._read_at, self._recalled = time.monotonic(), {}
            if (
                key := (problem.task.id, problem.device.kind, problem.language, bottleneck, limit)
            ) not in self._recalled:
                self._recalled[key] = self._use("read", read) or []
            found = self._recalled[key]
        return general[: limit - len(found)] + found

    def search(
        self, language: str | None = None, bottleneck: str | None = None, text: str | None = None, limit: int = 20
    ) -> list[Lesson]:
        """Measured lessons, best first, in turn with starters. Each word of `text` must be in their text or traits."""
        language, bottleneck = (one_line(name or "").lower() for name in (language, bottleneck))
        if language and language not in LANGUAGES:
            raise InputError(f'unknown language "{language}"; the languages are {", ".join(LANGUAGES)}')
        if not 0 <= limit <= _SEARCH_LIMIT:
            raise InputError(f"the limit must be from 0 to {_SEARCH_LIMIT}, not {limit}")
        if len(text or "") > _QUERY_LIMIT:
            raise InputError(f"the text to search for has more than {_QUERY_LIMIT} characters")
        words = one_line(text or "").casefold().split()
        general: dict[str, Lesson] = {}
        for name in [language] if language else LANGUAGES:
            for lesson in (starter.lesson for starter in starters(name)):
                searched = " ".join([lesson.text.casefold(), *lesson.traits])
                if (not bottleneck or bottleneck in lesson.bottlenecks) and all(word in searched for word in words):
                    general.setdefault(lesson.text, lesson)
        found = self._use("read", lambda db: measured.matching(db, language, bottleneck, words, limit)) or []
        return [lesson for pair in itertools.zip_longest(found, general.values()) for lesson in pair if lesson][:limit]

    def close(self) -> None:
        """Try once more to write what a lock on the file held up."""
        with self._lock:
            if self._shut_until["write"] < math.inf:
                self._shut_until["write"] = 0.0
            self._flush()

    def _flush(self) -> None:
        def write(db: sqlite3.Connection) -> list[Lesson]:
            measured.count(db, self._waiting)
            return []

        if self._waiting and self._use("write", write) is not None:
            self._waiting.clear()
            self._written_at = time.monotonic()

    def _use(self, way: str, action: Callable[[sqlite3.Connection], list[Lesson]]) -> list[Lesson] | None:
        """None if the file cannot be used in this way now."""
        with self._lock:
            if self._path is None or time.monotonic() < self._shut_until[way]:
                return None
            try:
                with transaction(self._path, write=way == "write") as db:
                    return action(db)
            except _FAULTS as error:
                self._give_way(way, error)
                return None

    def _give_way(self, way: str, error: Exception) -> None:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL):
            self._shut_until[way], outcome = time.monotonic() + RETRY_S, "they will be tried again later"
        elif code == sqlite3.SQLITE_READONLY and way == "write":
            self._shut_until[way], outcome = math.inf, "they are still read, but no new ones are kept"
        else:
            self._shut_until = dict.fromkeys(self._shut_until, math.inf)
            outcome = "the file was left as it is, and only the starter lessons are used"
        if not self._warned:
            self._warned = True
            self._warn(one_line(f"cannot {way} the lessons in {self._path} ({error}); {outcome}", 1000))
