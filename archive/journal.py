"""The writer's connection. A commit survives a kill at once, a power cut a moment later, and a full disk for a while.

SQLite's own way to survive a power cut is to flush its log within each commit. Here a thread makes that flush, so that
the search never waits for the disk, and commits that come together share one.
"""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from sqlite_utils import Database

_CACHE_KB = 24_000  # enough for the indexes of 100,000 candidates
_REST_S = 0.05  # between flushes
_RESERVE_BYTES = 16 << 20  # as much of the log as its first block of shared memory can index


class Journalled(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(sqlite3.connect(path, timeout=60, cached_statements=512), execute_plugins=False)
        self._path, self._due, self._closing = path, threading.Event(), threading.Event()
        self._flusher: threading.Thread | None = None
        self._failure: OSError | None = None

    def open_log(self) -> None:
        self.execute("PRAGMA synchronous = FULL")
        if self.execute("PRAGMA journal_mode = WAL").fetchone()[0] != "wal":
            return  # this file system cannot have one
        self.execute("PRAGMA synchronous = NORMAL")
        self.execute(f"PRAGMA cache_size = -{_CACHE_KB}")
        self.execute("SELECT count(*) FROM sqlite_master").fetchall()  # the first read makes the file
        log = os.open(f"{self._path.resolve()}-wal", os.O_WRONLY)  # SQLite holds no lock on it that closing would drop
        with contextlib.suppress(OSError):
            os.posix_fallocate(log, 0, _RESERVE_BYTES)  # room for the work in hand, should the disk fill
        self._flusher = threading.Thread(target=self._flush, args=(log,), name="kernelfarm archive", daemon=True)
        self._flusher.start()

    def _flush(self, log: int) -> None:
        try:
            while self._due.wait() and not self._closing.is_set():
                self._due.clear()
                os.fdatasync(log)
                if self._closing.wait(_REST_S):
                    break
            os.fdatasync(log)
        except OSError as error:
            self._failure = error
        finally:
            os.close(log)

    @contextlib.contextmanager
    def atomic(self) -> Iterator[Self]:
        """A write outside it is flushed with the next one inside. Raises OSError once a flush has failed."""
        with super().atomic():
            yield self
        self._due.set()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closing.set()
        self._due.set()
        if self._flusher:
            self._flusher.join()
            # One plain file can be copied, and read from a read-only disk. An open reader prevents this, harmlessly.
            with contextlib.suppress(sqlite3.Error):
                self.execute("PRAGMA busy_timeout = 100")
                self.execute("PRAGMA journal_mode = DELETE")
        super().close()
