"""The archive's format: numbered steps, each applied once and never edited after a release."""

import sqlite3
from collections.abc import Callable
from pathlib import Path

from sqlite_utils import Database

from device_agents.records import InputError

APPLICATION_ID = 0x4B46524D  # "KFRM"


def _to_version_1(db: Database) -> None:
    db.table("tasks").create({"id": str, "name": str, "source": str}, pk="id")
    db.table("devices").create({"kind": str, "specification": str}, pk="kind")
    scope = {"task": str, "device": str}
    scope_keys = [("task", "tasks", "id"), ("device", "devices", "kind")]
    db.table("runs").create(
        {
            "number": int, "run": int, **scope, "info": str, "settings": str, "started_at": float, "ended_at": float,
            "stopped": str, "device_s": float,
        },
        pk="number",
        foreign_keys=scope_keys,
    )  # fmt: skip
    hint = {"number": int, "task": str, "text": str, "created_at": float, "withdrawn_at": float}
    db.table("hints").create(hint, pk="number", foreign_keys=scope_keys[:1])
    software = {"number": int, **scope, "versions": str, "created_at": float}
    db.table("software").create(software, pk="number", foreign_keys=scope_keys)
    db.table("grids").create({"number": int, "axes": str, "created_at": float}, pk="number")
    asked = {"language": str, "kind": str, "mutator": str, "parents": str, "plan": int, "guidance": int, "island": int}
    db.table("questions").create(
        {"number": int, "id": str, **scope, **asked, "created_at": float, "prompt": str},
        pk="number",
        foreign_keys=scope_keys,
    )
    db.table("llm_calls").create(
        {
            "number": int, **scope, **asked, "question": str, "model": str, "truncated": int, "tokens_in": int,
            "tokens_out": int, "cost_usd": float, "seconds": float, "created_at": float, "proposal": str,
            "prompt": str, "reply": str, "raw": str,
        },
        pk="number",
        foreign_keys=scope_keys,
    )  # fmt: skip
    db.table("proposals").create(
        {
            "number": int, "id": str, **scope, "state": str, "mutator": str, "operator": str, "model": str,
            "parents": str, "note": str, "language": str, "island": int, "fingerprint": str, "library_only": int,
            "llm_call": int, "created_at": float, "judged_at": float,
            "accepted": int, "reason": str, "depth": str, "latency_ms": float, "speedup": float, "speedup_eager": float,
            "speedup_compile": float, "speedup_low": float, "memory": int, "algorithm": int, "parallelism": int,
            "cell": str, "reward": float, "tuned": str, "repair_by": str, "outdated": int, "message": str,
            "measurement": str, "source": str,
        },
        pk="number",
        not_null={"id", "state", "mutator", "source"},
        defaults={"outdated": 0},
        foreign_keys=[*scope_keys, ("llm_call", "llm_calls", "number")],
    )  # fmt: skip
    db.table("promotions").create(
        {
            "number": int, **scope, "grid": int, "title": str, "attempt": str, "over": str, "gain": str,
            "created_at": float,
        },
        pk="number",
        foreign_keys=scope_keys,
    )  # fmt: skip
    own = {"number": int, **scope, "language": str, "created_at": float}
    db.table("plans").create(
        own
        | {"text": str, "expected": float, "origin": str, "tries": int, "failures": int, "gain": float, "state": str},
        pk="number",
        foreign_keys=scope_keys,
    )
    db.table("guidance").create(
        own
        | {"parent": int, "state": str, "uses": int, "gain": float, "best": float}
        | dict.fromkeys(("regions", "note", "schedule"), str),
        pk="number",
        foreign_keys=scope_keys,
    )
    gate = {**scope, "language": str, "lane": str}
    db.table("forecasts").create(
        {"number": int, "proposal": str, **gate, "decision": str, "chance": float, "changed_at": float, "passage": str},
        pk="number",
        foreign_keys=scope_keys,
    )
    db.table("gates").create(gate | {"report": str}, pk=tuple(gate), foreign_keys=scope_keys)
    counts = dict.fromkeys(("calls", "tokens", "judged", "accepted", "elites", "bests"), int)
    db.table("yields").create(
        {"operator": str, "model": str, **counts, "cost_usd": float, "reward": float}, pk=("operator", "model")
    )
    db.table("proposals").create_index(["id"], unique=True)
    db.table("proposals").create_index(["task", "device"])
    db.table("proposals").create_index(["task", "device", "fingerprint"])
    db.table("proposals").create_index(["state", "task", "device", "language", "reason"])
    db.table("proposals").create_index(["task", "device", "speedup"])
    db.table("proposals").create_index(["task", "device", "language", "speedup"])
    db.table("proposals").create_index(["task", "device", "language", "judged_at"])
    db.table("proposals").create_index(["task", "device", "mutator"])
    db.execute("CREATE INDEX owed_repairs ON proposals (task, device, language) WHERE repair_by IS NOT NULL")
    db.execute("CREATE INDEX tuned_points ON proposals (task, device, parents) WHERE operator = 'tuning'")
    db.table("forecasts").create_index(["proposal"], unique=True)
    db.table("forecasts").create_index([*gate])
    db.table("forecasts").create_index([*gate, "decision"])
    db.table("questions").create_index(["id"], unique=True)
    db.table("llm_calls").create_index(["proposal", "task", "device"])
    db.table("llm_calls").create_index(["question"])
    db.table("promotions").create_index(["task", "device", "title"])
    db.table("promotions").create_index(["attempt"])
    db.table("llm_calls").create_index(["tokens_in", "tokens_out", "cost_usd"])  # so that totals read no prompt
    for table in ("llm_calls", "plans"):
        db.table(table).create_index(["task", "device", "language"])
    for table in ("plans", "guidance"):
        db.table(table).create_index(["task", "device", "language", "state"])
    db.create_view(
        "attempts",
        """
        SELECT p.id, p.mutator, p.operator, p.parents, p.note, p.accepted, p.reason, p.message, p.depth, p.latency_ms,
               p.speedup, p.speedup_eager, p.speedup_compile, p.cell, p.memory, p.algorithm, p.parallelism, p.language,
               p.outdated, p.task, t.name AS task_name, p.device, p.judged_at, p.source, c.model, c.prompt, c.reply
        FROM proposals p LEFT JOIN tasks t ON t.id = p.task LEFT JOIN llm_calls c ON c.number = p.llm_call
        WHERE p.state = 'judged'
        """,
    )
    db.create_view(
        "holders",
        """
        SELECT m.task, m.device, m.title, m.attempt, max(m.number) AS promotion
        FROM promotions m CROSS JOIN proposals p ON p.id = m.attempt
        WHERE p.accepted AND CASE m.title
            WHEN 'best' THEN p.depth != 'confirm' OR p.speedup_low > 1
            ELSE m.grid = (SELECT max(number) FROM grids) END
        GROUP BY m.task, m.device, m.title
        """,
    )
    db.create_view(
        "elites", "SELECT a.* FROM holders h CROSS JOIN attempts a ON a.id = h.attempt WHERE h.title != 'best'"
    )


MIGRATIONS: tuple[Callable[[Database], None], ...] = (_to_version_1,)


def version_of(db: Database, path: Path) -> int:
    """0 for an empty file. Raises InputError, having changed nothing, for a file that this release cannot use."""
    try:
        application = db.execute("PRAGMA application_id").fetchone()[0]
        version = db.execute("PRAGMA user_version").fetchone()[0]
        empty = not db.table_names()
    except sqlite3.OperationalError as error:
        raise InputError(
            f"cannot read {path} ({error}); if its folder is read-only, read a copy of the folder"
        ) from None
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} is damaged, or is not a kernelfarm archive ({error}); it was left as it is") from None
    if empty and not version:
        return 0
    if application != APPLICATION_ID:
        raise InputError(f"{path} is a database, but not a kernelfarm archive; it was left as it is")
    if version > len(MIGRATIONS):
        raise InputError(
            f"{path} has format {version}, and this kernelfarm reads up to {len(MIGRATIONS)}; upgrade kernelfarm"
        )
    return int(version)


def migrate(db: Database, path: Path) -> None:
    """Bring the file to the current format. Each step is applied whole or not at all."""
    for version in range(version_of(db, path), len(MIGRATIONS)):
        with db.atomic():
            MIGRATIONS[version](db)
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {version + 1}")
