"""The rows of one table that belong to one task, device and perhaps language."""

import json
import sqlite3
import time
from collections.abc import Mapping
from typing import Any

from sqlite_utils import Database

from device_agents.records import fields_of


def as_json(value: Any) -> str:
    return json.dumps(value, default=fields_of)


def storable(row: Mapping[str, Any]) -> dict[str, Any]:
    """Models and compilers can produce lone surrogates, which SQLite's driver refuses."""
    return {
        name: value.encode(errors="replace").decode() if isinstance(value, str) and not value.isascii() else value
        for name, value in row.items()
    }


def names_in(cursor: sqlite3.Cursor) -> tuple[str, ...]:
    return next(zip(*cursor.description, strict=True))


class Rows:
    """Names and conditions are ours, and values are always parameters. Outside a transaction, a write commits."""

    def __init__(self, db: Database, table: str, **scope: str) -> None:
        self._db, self._table, self._scope = db, table, scope
        self._ours = " AND ".join(f"{name} = :{name}" for name in scope)

    def add(self, **values: Any) -> int:
        row = storable(self._scope | {"created_at": time.time()} | values)
        sql = f"INSERT INTO {self._table} ({', '.join(row)}) VALUES ({', '.join(f':{name}' for name in row)})"
        return int(self._db.execute(sql, row).lastrowid or 0)

    def update(self, key: int | str, **values: Any) -> None:
        """`key` is a row's number, or its id."""
        columns, by = ", ".join(f"{name} = :{name}" for name in values), "id" if isinstance(key, str) else "number"
        self._db.execute(f"UPDATE {self._table} SET {columns} WHERE {by} = :key", storable(values | {"key": key}))

    def select(self, condition: str = "1", columns: str = "*", **parameters: Any) -> list[dict[str, Any]]:
        """`condition` may end in ORDER BY and LIMIT."""
        sql = f"SELECT {columns} FROM {self._table} WHERE {self._ours} AND {condition}"
        cursor = self._db.execute(sql, storable(self._scope | parameters))
        names = names_in(cursor)
        return [dict(zip(names, row, strict=True)) for row in cursor]
