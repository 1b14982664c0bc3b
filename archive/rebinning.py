"""Move an archive to another grid. Nothing is measured again, and nothing is deleted."""

import json
import time
from collections.abc import Iterator
from typing import Any

from sqlite_utils import Database

from archive.grid import Grid
from archive.records import BEST, Levels, cell_text, title_of
from device_agents.records import Depth, Measurement, from_plain

_BATCH = 200  # attempts in memory at once


def rebin(db: Database, grid: Grid) -> None:
    """Make `grid` the archive's, whole or not at all. The caller holds the folder's lock.

    Each cell goes to its fastest attempt among those that have had the full check, though the best always takes its
    own. A cell that holds only screened attempts is left vacant.
    """
    with db.atomic():
        now = time.time()
        bests = {id for (id,) in db.execute("SELECT attempt FROM holders WHERE title = ?", [BEST])}
        leaders: dict[tuple[str, str, str], tuple[tuple[bool, float], str]] = {}
        for row in _placeable(db):
            m = from_plain(Measurement, json.loads(row["measurement"]))
            parsed = None if row["memory"] is None else Levels(*(row[name] for name in Levels._fields))
            cell = grid.cell(row["source"], m, parsed) if m.own_kernel else None
            if (text := None if cell is None else cell_text(cell)) != row["cell"]:
                db.execute("UPDATE proposals SET cell = ? WHERE number = ?", [text, row["number"]])
            if cell is not None and m.depth is not Depth.SCREEN and m.fitness is not None:
                place = (row["task"], row["device"], title_of(cell, row["language"]))
                rank = (row["id"] in bests, m.fitness)
                if place not in leaders or rank > leaders[place][0]:
                    leaders[place] = rank, row["id"]
        number = db.execute("INSERT INTO grids (axes, created_at) VALUES (?, ?)", [grid.to_json(), now]).lastrowid
        sql = "INSERT INTO promotions (task, device, title, attempt, grid, created_at) VALUES (?, ?, ?, ?, ?, ?)"
        for place, (_, id) in leaders.items():
            db.execute(sql, [*place, id, number, now])


def _placeable(db: Database) -> Iterator[dict[str, Any]]:
    """The accepted attempts, oldest first. No query is left open, so the caller may change them as it goes."""
    sql = "SELECT * FROM proposals WHERE number > ? AND +state = 'judged' AND +accepted ORDER BY number LIMIT ?"
    last = 0
    while rows := list(db.query(sql, [last, _BATCH])):
        yield from rows
        last = rows[-1]["number"]
