"""What a run leaves in its folder for those who are not at its terminal: a log that rotates, and its phase."""

import collections
import contextlib
import logging
import logging.handlers
import time
from collections.abc import Iterator
from pathlib import Path

from archive import lock
from archive.summary import Summary
from evolve.progress import LogLines, Progress, printable

FILE_NAME = "run.log"
MOST_BYTES, OLDER_FILES = 5_000_000, 3
_LONGEST_LINE = 4000


class _File(logging.handlers.RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk costs the line, and no more."""


class _Lines(LogLines):
    """Those that come before the folder is ours wait for it."""

    def __init__(self) -> None:
        super().__init__()
        self.file: _File | None = None
        self._waiting: collections.deque[str] = collections.deque(maxlen=200)

    def say(self, line: str) -> None:
        self._waiting.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {printable(line[:_LONGEST_LINE])}")
        while self.file and self._waiting:
            self.file.handle(logging.makeLogRecord({"msg": self._waiting.popleft()}))


class RunLog(Progress):
    """Passes everything on to `shown`."""

    def __init__(self, shown: Progress) -> None:
        self._shown, self._lines = shown, _Lines()
        self._folder: Path | None = None

    @contextlib.contextmanager
    def kept_in(self, folder: Path) -> Iterator[None]:
        """While the folder's lock is held."""
        file = _File(folder / FILE_NAME, maxBytes=MOST_BYTES, backupCount=OLDER_FILES, encoding="utf-8", delay=True)
        self._folder, self._lines.file = folder, file
        try:
            yield
        finally:
            self._folder = self._lines.file = None
            with contextlib.suppress(OSError):
                file.close()

    def say(self, line: str) -> None:
        self._shown.say(line)
        self.note(line)

    def note(self, line: str) -> None:
        """For the log alone."""
        self._lines.say(line)

    def plan(self, budget: int | None, time_s: float | None) -> None:
        self._shown.plan(budget, time_s)

    def phase(self, text: str) -> None:
        self._shown.phase(text)
        self.note(text)
        if self._folder:
            lock.note_phase(self._folder, text)

    def update(self, summary: Summary) -> None:
        self._shown.update(summary)
        self._lines.update(summary)
