"""Write a campaign as one HTML file that works offline."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from archive.report import is_report, page
from device_agents.records import InputError
from evolve.folder import write_whole
from mutators.bottleneck import diagnose


def report(
    out: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    task: str | None = None,
    compare: str | os.PathLike[str] | None = None,
) -> Path:
    """Write the live or finished campaign in `out` to `file`, which is new or an earlier report.

    `task`, a name or a hash, gives all of the page's room to one task. `compare` is another campaign, which is set
    beside this one on the tasks that they share.
    """
    target = Path(file).expanduser()
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report is a web page, so its name must end in .html: {target}")
    try:
        if target.exists() and not (target.is_file() and (not target.stat().st_size or is_report(target))):
            raise InputError(f"{target} exists and is not an earlier report; remove it, or choose another name")
        if not target.parent.is_dir():
            raise InputError(f"cannot write {target}: there is no folder {target.parent}")
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    text = page(Path(out).expanduser(), task, None if compare is None else Path(compare).expanduser(), diagnose)
    try:
        write_whole(target, text)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    return target


def report_command(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="A campaign's folder.")],
    file: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.html", help="The file to write.")],
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one of several tasks.")] = None,
    compare: Annotated[Path | None, typer.Option(metavar="DIR", help="Another campaign, to set beside it.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines alone on standard output.")] = False,
) -> None:
    """Write a live or finished campaign as one HTML file that works offline."""
    written = report(out, file, task=task, compare=compare)
    print(json.dumps({"file": str(written)}) if as_json else f"Wrote {written}")
