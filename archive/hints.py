"""What a user has asked the model to bear in mind, for one task or for all."""

import time

from sqlite_utils import Database

from archive.rows import storable

SHOWN = 4  # the latest, so that prompts stay bounded


class Hints:
    """A `task` is an id, or None for every task."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, text: str, task: str | None) -> None:
        with self._db.atomic():
            self._db.table("hints").insert(storable({"task": task, "text": text, "created_at": time.time()}))

    def withdraw(self, task: str | None) -> None:
        """That task's own, or with None, all. They stay in the table."""
        sql = "UPDATE hints SET withdrawn_at = :now WHERE withdrawn_at IS NULL AND (:task IS NULL OR task = :task)"
        with self._db.atomic():
            self._db.execute(sql, {"now": time.time(), "task": task})

    def in_force(self, task: str | None) -> list[str]:
        """Oldest first."""
        sql = """
            SELECT text FROM hints WHERE withdrawn_at IS NULL AND (task IS NULL OR task = ?)
            GROUP BY text ORDER BY max(number) DESC LIMIT ?
            """
        return [text for (text,) in self._db.execute(sql, [task, SHOWN])][::-1]
