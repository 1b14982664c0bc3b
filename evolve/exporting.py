"""Choose a kernel from an archive, and write it out."""

from pathlib import Path
from typing import Any

from archive import queries
from archive.records import BEST
from archive.summary import Scope
from archive.writer import Writer
from device_agents.languages import LANGUAGES
from device_agents.records import InputError
from evolve import folder
from evolve.pool import is_wanted
from evolve.standalone import is_export, standalone


def write_best(out: Path, writer: Writer, scope: Scope) -> None:
    """`best.py` is for the first task and device. With several, each also has a file of its own."""
    tally = writer.tally
    if best := tally.holders[scope].get(BEST):
        task, device, info = writer.subject(scope)
        text = standalone(best, task.name, info, device)
        if scope == next(iter(tally.names)):
            folder.write_whole(out / folder.BEST_FILE, text)
        if len(tally.names) > 1:
            folder.write_whole(folder.kernel_file(out, task, device), text)


def export_kernel(out: Path, target: Path, task: str | None, device: str | None, language: str | None) -> None:
    if target.suffix != ".py":
        raise InputError(f"the exported kernel is a Python file, so its name must end in .py: {target}")
    if target.is_file() and target.stat().st_size and not is_export(target):
        raise InputError(f"{target} exists and is not an earlier export; remove it, or choose another name")
    with queries.reading(out) as db:
        scopes = matching(queries.scopes(db), task, device)
        standing = [(scope, queries.holders(db, scope["task"], scope["device"])) for scope in scopes]
    for scope, holders in standing:
        fitting = [each for each in holders.values() if language in (None, each.language)]
        if fitting:
            best = max(fitting, key=lambda each: (each is holders.get(BEST), each.measurement.fitness or 0))
            subject, where, info = queries.subject(scope)
            text = standalone(best, subject.name, info, where)
            try:
                return folder.write_whole(target, text)
            except OSError as error:
                raise InputError(f"cannot write {target}: {error.strerror}") from None
    raise InputError(
        f"the campaign in {out} has no {f'{LANGUAGES[language].label} elite' if language else 'result'} yet"
    )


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
