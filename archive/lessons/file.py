"""The book's SQLite file, which campaigns share. Its format is numbered steps, never edited after a release."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

APPLICATION_ID = 0x4B464C53  # "KFLS"
WAIT_S = 0.25

_COUNTS = "tried INTEGER NOT NULL DEFAULT 0, rejected INTEGER NOT NULL DEFAULT 0, log_gain REAL NOT NULL DEFAULT 0"
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE subjects (
            number INTEGER PRIMARY KEY, language TEXT NOT NULL, task TEXT NOT NULL, device TEXT NOT NULL,
            backend TEXT NOT NULL, traits INTEGER NOT NULL, weight INTEGER NOT NULL, best REAL NOT NULL DEFAULT 0,
            worst REAL NOT NULL DEFAULT 0, UNIQUE (task, device, language))""",
        f"""CREATE TABLE changes (
            number INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, language TEXT NOT NULL, device TEXT NOT NULL,
            bottleneck TEXT NOT NULL, note TEXT NOT NULL, traits INTEGER NOT NULL, {_COUNTS},
            reason TEXT NOT NULL DEFAULT '', score REAL NOT NULL DEFAULT 0)""",
        f"""CREATE TABLE findings (
            subject INTEGER NOT NULL REFERENCES subjects, change INTEGER NOT NULL REFERENCES changes,
            bottleneck TEXT NOT NULL, {_COUNTS}, score REAL NOT NULL DEFAULT 0, PRIMARY KEY (subject, change)
        ) WITHOUT ROWID""",
        """CREATE TABLE counted (
            subject INTEGER NOT NULL REFERENCES subjects, attempt TEXT NOT NULL, change INTEGER, log_gain REAL,
            PRIMARY KEY (subject, attempt)
        ) WITHOUT ROWID""",
        "CREATE INDEX subjects_by_language ON subjects (language)",
        "CREATE INDEX findings_by_score ON findings (subject, score)",
        "CREATE INDEX findings_by_bottleneck ON findings (subject, bottleneck, score)",
    ),
)


class UnusableError(Exception):
    """The file is not one that this release may read or write."""


@contextlib.contextmanager
def transaction(path: Path, *, write: bool) -> Iterator[sqlite3.Connection]:
    """One short transaction on the current format. A file that is missing or empty reads as a book with no lessons.

    No connection is kept, so the file may be deleted, replaced or upgraded under a running campaign. The journal is
    SQLite's default, since a write-ahead log fails in a home folder that is shared over a network.
    """
    present = path.exists()
    if present and not path.is_file():
        raise UnusableError("it is not a file")
    if write and not present:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    if write or present:
        address = f"{path.absolute().as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(address, WAIT_S, isolation_level=None, uri=True)) as db:
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            version = _version(db)
            if write or version:
                _migrate(db, version)
                yield db
                db.execute("COMMIT")
                return
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        _migrate(db, 0)
        yield db


def _version(db: sqlite3.Connection) -> int:
    application, version, tables = (
        db.execute(query).fetchone()[0]
        for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
    )
    if not (application or version or tables):
        return 0
    if application != APPLICATION_ID or version < 1:
        raise UnusableError("it is a database, but not a book of lessons")
    if version > len(MIGRATIONS):
        raise UnusableError(f"it has format {version}, and this kernelfarm reads up to {len(MIGRATIONS)}; upgrade")
    return int(version)


def _migrate(db: sqlite3.Connection, version: int) -> None:
    for number, step in enumerate(MIGRATIONS[version:], version + 1):
        for statement in (*step, f"PRAGMA application_id = {APPLICATION_ID}", f"PRAGMA user_version = {number}"):
            db.execute(statement)
