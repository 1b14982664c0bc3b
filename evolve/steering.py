"""Pause a live run, or give its model a hint."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from device_agents.records import InputError
from evolve import visit
from evolve.config import Config
from evolve.driver import drive
from evolve.progress import LogLines, printable

_LONGEST_HINT = 1000


def steer(
    out: str | os.PathLike[str],
    *,
    pause: bool | None = None,
    hint: str | None = None,
    clear_hints: bool = False,
    task: str | None = None,
) -> dict[str, Any]:
    """Pause a live run, or with `pause=False` let it go on. A `hint` goes into later kernel prompts, live or not.

    Hints are for every task, unless `task` names one. Returns `live`, `paused`, and the `hints` in force.
    """
    if hint is not None and not 0 < len(hint := " ".join(hint.split())) <= _LONGEST_HINT:
        raise InputError(f"a hint must have from 1 to {_LONGEST_HINT:,} characters, and this has {len(hint):,}")
    request = {"do": "steer", "pause": pause, "hint": hint, "clear_hints": clear_hints, "task": task}
    return drive(visit.put(Path(out).expanduser(), request, Config(), LogLines().say))


def steer_command(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="A campaign's folder.")],
    pause: Annotated[bool | None, typer.Option("--pause/--go-on", help="Of a live run.")] = None,
    hint: Annotated[str | None, typer.Option(metavar="TEXT", help="Add this to the model's prompts.")] = None,
    clear_hints: Annotated[bool, typer.Option("--clear-hints", help="Withdraw the earlier ones.")] = False,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="The hints are for this task alone.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines alone on standard output.")] = False,
) -> None:
    """Pause a live run or let it go on, or give the model a hint. With no flag, show both."""
    state = steer(out, pause=pause, hint=hint, clear_hints=clear_hints, task=task)
    if as_json:
        return print(json.dumps(state))
    print("The run is paused." if state["paused"] else "The run is live." if state["live"] else "No run is live.")
    for text in state["hints"]:
        print(printable(f"Hint: {text}"))
