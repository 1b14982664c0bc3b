"""Pause a live run, or give it a hint, a kernel or a model."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from device_agents.records import InputError
from evolve import visit
from evolve.config import Config, load_config
from evolve.desk_commands import ConfigFile, Folder, Json, verdict_text
from evolve.driver import drive
from evolve.operator_file import read_kernel
from evolve.progress import LogLines, printable
from evolve.verdicts import Verdict

_LONGEST_HINT = 1000


def steer(
    out: str | os.PathLike[str],
    *,
    pause: bool | None = None,
    hint: str | None = None,
    clear_hints: bool = False,
    kernel: str | os.PathLike[str] | None = None,
    model: str | None = None,
    api_base: str | None = None,
    task: str | None = None,
    config: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Pause a live run, or with `pause=False` let it go on, or add a `model` to it. Live or not, a `hint` goes into
    later kernel prompts, and a `kernel` file is judged at once.

    Hints are for every task, unless `task` names one. Returns `live`, `paused` and the `hints` in force, with the
    run's `models` or the `kernel`'s verdict if one was added.
    """
    if hint is not None and not 0 < len(hint := " ".join(hint.split())) <= _LONGEST_HINT:
        raise InputError(f"a hint must have from 1 to {_LONGEST_HINT:,} characters, and this has {len(hint):,}")
    if (api_base or model is not None) and not (model := (model or "").strip()):
        raise InputError("to add a model, give its name: --model PROVIDER/NAME")
    if task is not None and not task.strip():
        raise InputError("--task is empty; leave it out to mean every task")
    home, say = Path(out).expanduser(), LogLines().say
    source = None if kernel is None else read_kernel(kernel, "kernel")
    settings = Config() if kernel is None else load_config(config)
    request = {"pause": pause, "hint": hint, "clear_hints": clear_hints, "model": model, "api_base": api_base}
    adding = {"do": "add", "source": source, "name": kernel and Path(kernel).name, "task": task}
    judged = {} if kernel is None else {"kernel": drive(visit.put(home, adding, settings, say))}
    return drive(visit.put(home, {"do": "steer", "task": task, **request}, settings, say)) | judged


def steer_command(
    out: Folder,
    pause: Annotated[bool | None, typer.Option("--pause/--go-on", help="Of a live run.")] = None,
    hint: Annotated[str | None, typer.Option(metavar="TEXT", help="Add this to the model's prompts.")] = None,
    clear_hints: Annotated[bool, typer.Option("--clear-hints", help="Withdraw the earlier ones.")] = False,
    kernel: Annotated[Path | None, typer.Option(metavar="FILE", help="Judge a kernel of yours into it.")] = None,
    model: Annotated[str | None, typer.Option(help="Add this one to a live run, as PROVIDER/NAME.")] = None,
    api_base: Annotated[str | None, typer.Option(metavar="URL", help="That model's server.")] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="The task of the hints or the kernel.")] = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Pause a live run or let it go on, or add a hint, a kernel or a model. With no flag, show how it stands."""
    state = steer(
        out, pause=pause, hint=hint, clear_hints=clear_hints, kernel=kernel, model=model, api_base=api_base, task=task,
        config=config,
    )  # fmt: skip
    lines = ["The run is paused." if state["paused"] else "The run is live." if state["live"] else "No run is live."]
    lines += [printable(line) for line in (*(f"Hint: {text}" for text in state["hints"]), *state.get("models", ()))]
    lines += [verdict_text(str(kernel), Verdict(**state["kernel"]))] if kernel else []
    print(json.dumps(state) if as_json else "\n".join(lines))
    raise typer.Exit(int(bool(kernel) and not state["kernel"]["accepted"]))
