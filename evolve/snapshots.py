"""Copy a campaign's archive, whole and consistent, while a run may be writing to it."""

import contextlib
import json
import os
import sqlite3
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from archive import queries
from device_agents.records import InfrastructureError, InputError


def snapshot(out: str | os.PathLike[str], to: str | os.PathLike[str]) -> Path:
    """Write the archive as it is now into the new folder `to`, which every command then takes as a campaign."""
    home = Path(to).expanduser()
    with queries.reading(Path(out).expanduser()) as db:
        try:
            if home.exists() and (not home.is_dir() or any(home.iterdir())):
                raise InputError(f"{home} already exists; a snapshot needs a new or empty folder")
            home.mkdir(parents=True, exist_ok=True)
            drafts = tempfile.TemporaryDirectory(dir=home, prefix=".draft")
        except OSError as error:
            raise InputError(f"cannot write to {home}: {error.strerror}") from None
        with drafts:
            draft = Path(drafts.name) / queries.FILE_NAME
            try:
                with contextlib.closing(sqlite3.connect(draft)) as copy:
                    db.conn.backup(copy)  # in one step, and so from one moment
                    copy.execute("PRAGMA journal_mode = DELETE")
            except sqlite3.OperationalError as error:
                raise InfrastructureError(f"cannot copy the archive to {home}: {error}") from None
            queries.require_sound(draft, named=Path(out))
            draft.replace(home / queries.FILE_NAME)
    return home


def snapshot_command(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="A campaign's folder.")],
    to: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines alone on standard output.")] = False,
) -> None:
    """Copy a live or finished campaign's archive safely."""
    file = snapshot(out, to) / queries.FILE_NAME
    print(json.dumps({"file": str(file)}) if as_json else f"Wrote {file}")
