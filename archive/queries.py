"""Reading an archive, for its writer and its readers alike."""

import contextlib
import functools
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from archive import migrations
from archive.grid import Grid
from archive.records import Attempt
from device_agents.records import Device, InputError, Measurement, Task, TaskInfo, from_plain

FILE_NAME = "archive.db"


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """SQLite finds most damage only when it reads that part of the file."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        raise damaged(path, str(error)) from None


def damaged(path: Path, sign: str) -> InputError:
    return InputError(
        f"{path / FILE_NAME if path.is_dir() else path} is damaged ({sign}); it was left as it is. Go on from a "
        "snapshot, or start a new campaign from its best.py with --start"
    )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Database]:
    with naming_damage(path), contextlib.closing(connect_read_only(path)) as db:
        yield db


def require_sound(path: Path, named: Path | None = None) -> None:
    """Read all of the file, and raise InputError if it is damaged, or is not one that this release may write to."""
    with naming_damage(named or path), contextlib.closing(connect_read_only(path)) as db:
        if (finding := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise damaged(named or path, finding.splitlines()[-1])


def connect_read_only(path: Path) -> Database:
    """`path` is an archive or a campaign's folder. An older format is upgraded in memory, not on disk."""
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"there is no campaign at {path}; start one with: kernelfarm run TASK --out DIR")
    uri = f"{path.resolve().as_uri()}?mode=ro"
    try:
        db = Database(sqlite3.connect(uri, uri=True, timeout=30, check_same_thread=False), execute_plugins=False)
    except sqlite3.Error as error:
        raise InputError(f"cannot open {path}: {error}") from None
    try:
        if migrations.version_of(db, path) == len(migrations.MIGRATIONS):
            return db
        copy = Database(sqlite3.connect(":memory:", check_same_thread=False), execute_plugins=False)
        db.conn.backup(copy.conn)
    except BaseException:
        db.close()
        raise
    db.close()
    migrations.migrate(copy, path)
    return copy


@functools.lru_cache(maxsize=256)
def measurement_from(text: str) -> Measurement:
    """Remembered, since every prompt reads the same few parents and recent tries."""
    return from_plain(Measurement, json.loads(text))


def attempt_from(row: dict[str, Any]) -> Attempt:
    return Attempt(
        **{name: row[name] for name in ("id", "source", "mutator", "note", "language", "device", "operator", "island")},
        measurement=measurement_from(row["measurement"]),
        cell=None if row["cell"] is None else tuple(int(level) for level in row["cell"].split(",") if level),
        parents=tuple(json.loads(row["parents"])),
        model=row["model"] or "",
        reward=row["reward"] or 0.0,
        call=row["llm_call"],
        outdated=bool(row["outdated"]),
    )


def grid(db: Database) -> tuple[int, Grid] | None:
    """The archive's grid and its number. None until a run has chosen one."""
    row = db.execute("SELECT number, axes FROM grids ORDER BY number DESC LIMIT 1").fetchone()
    return row and (row[0], Grid.from_json(row[1]))


def last_settings(db: Database) -> dict[str, Any]:
    row = db.execute("SELECT settings FROM runs ORDER BY number DESC LIMIT 1").fetchone()
    return (row and json.loads(row[0])) or {}


def holders(db: Database, task: str, device: str) -> dict[str, Attempt]:
    """By title, the attempt that was last promoted to it and still stands."""
    rows = db.query(
        "SELECT h.title, p.* FROM holders h CROSS JOIN proposals p ON p.id = h.attempt "
        "WHERE h.task = ? AND h.device = ?",
        [task, device],
    )
    return {row["title"]: attempt_from(row) for row in rows}


def templates(db: Database, scope: tuple[str, str]) -> list[Attempt]:
    """A scope's attempts that may declare parameters, in the order in which they were proposed."""
    sql = "SELECT * FROM proposals WHERE state = 'judged' AND task = ? AND device = ? AND instr(source, 'CHOICES')"
    return [attempt_from(row) for row in db.query(f"{sql} ORDER BY number", scope)]


def telling_attempts(db: Database, scope: tuple[str, str], fastest: int, latest: int) -> list[Attempt]:
    """A scope's fastest attempts and its latest, oldest first."""
    sql = "SELECT * FROM proposals WHERE task = ? AND device = ? AND {} DESC LIMIT ?"
    rows = [
        *db.query(sql.format("speedup NOT NULL ORDER BY speedup"), [*scope, fastest]),
        *db.query(sql.format("+state = 'judged' ORDER BY number"), [*scope, latest]),
    ]
    return [attempt_from(row) for _, row in sorted({row["number"]: row for row in rows}.items())]


def scopes(db: Database, only: tuple[str, str] | None = None) -> list[dict[str, Any]]:
    """Each task on each kind of device, as its latest run saw it. The first is the one that `best.py` is for."""
    sql = f"""
        SELECT r.*, t.name, t.source, d.specification
        FROM (
            SELECT min(number) AS first, max(number) AS last, run, task, device FROM runs
            {"WHERE task = ? AND device = ?" if only else ""} GROUP BY run, task, device
        ) g
        JOIN runs r ON r.number = g.last JOIN tasks t ON t.id = r.task JOIN devices d ON d.kind = r.device
        ORDER BY g.run DESC, g.first
        """
    latest: dict[tuple[str, str], dict[str, Any]] = {}
    for row in db.query(sql, list(only or ())):
        latest.setdefault((row["task"], row["device"]), row)
    return list(latest.values())


def subject(scope: dict[str, Any]) -> tuple[Task, Device, TaskInfo]:
    device, info = from_plain(Device, json.loads(scope["specification"])), json.loads(scope["info"])
    return Task(scope["name"], scope["source"]), device, from_plain(TaskInfo, info)
