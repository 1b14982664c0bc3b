"""Write each best into its campaign's folder, and choose among an archive's tasks and devices."""

from pathlib import Path
from typing import Any

from archive import queries
from archive.records import BEST
from archive.summary import Scope
from archive.writer import Writer
from device_agents.records import InputError
from evolve import folder
from evolve.pool import is_wanted
from evolve.standalone import standalone


def write_best(out: Path, writer: Writer, scope: Scope) -> None:
    """`best.py` is for the first task and device. With several, each also has a file of its own."""
    tally = writer.tally
    if best := tally.holders[scope].get(BEST):
        task, device, info = writer.subject(scope)
        text = best.source if task.harness else standalone(best, task.name, info, device)
        file = folder.best_file(out, task)
        if scope == next(iter(tally.names)):
            folder.write_whole(file, text)
        if len(tally.names) > 1:
            folder.write_whole(folder.kernel_file(out, task, device).with_suffix(file.suffix), text)


def matching(scopes: list[dict[str, Any]], task: str | None, device: str | None) -> list[dict[str, Any]]:
    """With no `task`, those of the first."""
    if not scopes:
        return []
    name = Path(task.removeprefix("example:")).name.removesuffix(".py") if task else scopes[0]["name"]
    ours = [scope for scope in scopes if scope["name"] == name]
    if not ours:
        raise InputError(f'there is no task "{name}"; the tasks are {", ".join({s["name"]: 0 for s in scopes})}')
    chosen = [scope for scope in ours if is_wanted(queries.subject(scope)[1], device)]
    if not chosen or (device and len(chosen) > 1 and all(scope["device"] != device for scope in chosen)):
        kinds = "; ".join(scope["device"] for scope in ours)
        raise InputError(f'--device "{device}" must fit exactly one of: {kinds}')
    return sorted(chosen, key=lambda scope: scope["device"] != device)
