"""A campaign's folder: whose it is, who may write to it, and writing a file whole or not at all."""

import asyncio
import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from archive import lock, queries
from device_agents.constants import constants
from device_agents.records import Device, InputError, Task
from evolve.adapters.backward import forward_of

BEST_FILE = "best.py"
KERNELS = "kernels"
_MOST_TRIES = 6000


def best_file(folder: Path, task: Task) -> Path:
    return (folder / BEST_FILE).with_suffix(Path(task.harness.file).suffix if task.harness else ".py")


def require_usable(folder: Path, tasks: Sequence[Task]) -> None:
    """Raise InputError, having changed nothing, unless `folder` is new or holds a campaign on some of these tasks."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, and a campaign needs a folder")
    if not (folder / queries.FILE_NAME).exists():
        for best in (best_file(folder, task) for task in tasks):
            if best.exists():
                raise InputError(
                    f"{folder} holds a {best.name} but no {queries.FILE_NAME}; move it, or choose another --out"
                )
        return
    with queries.reading(folder) as db:
        known = queries.scopes(db)
    require_not_emptied(folder, known)
    ids, by_name = {task.id for task in tasks}, {task.name: task for task in tasks}
    for run in known:
        if run["task"] not in ids and (task := by_name.get(run["name"])):
            theirs, ours = constants(run["source"]), constants(task.source)
            changed = [f"{name}={value!r}" for name, value in theirs.items() if ours.get(name, value) != value]
            changed = [text for text in changed if len(text) < 80 and not text.startswith("INSTRUCTIONS")]
            if task.harness and (before := Task(run["name"], run["source"]).harness):
                old, new = (each.files | {each.file: each.source} for each in (before, task.harness))
                changed = [f"another {name}" for name in old | new if old.get(name) != new.get(name)][:5]
            raise _taken(
                folder, f"{run['name']} with {', '.join(changed)}" if changed else f"{run['name']} as it was then"
            )
    # The two passes of one task may share a folder, so that they can be exported together.
    forward_ids = {(forward_of(task) or task).id for task in tasks}
    stored = (Task(run["name"], run["source"]) for run in known)
    if known and forward_ids.isdisjoint((forward_of(task) or task).id for task in stored):
        raise _taken(folder, known[0]["name"])


def require_not_emptied(folder: Path, scopes: Sequence[object]) -> None:
    if not scopes and (folder / BEST_FILE).exists():
        raise queries.damaged(folder, f"it is empty, though there is a {BEST_FILE}")


def _taken(folder: Path, by: str) -> InputError:
    return InputError(f"{folder} holds the campaign of another task ({by}); choose another --out")


def kernel_file(folder: Path, task: Task, device: Device) -> Path:
    """Where a campaign of several tasks or devices keeps this one's best."""
    home = folder / KERNELS / task.name
    home.mkdir(parents=True, exist_ok=True)
    return home / f"{re.sub(r'[^a-z0-9]+', '_', device.kind.lower()).strip('_')[:200]}.py"


class Taken(InputError):
    """Another process is the folder's writer. One that is there `briefly` only came to ask or tell."""

    def __init__(self, folder: Path, purpose: str) -> None:
        self.briefly = purpose == lock.VISIT
        if purpose == lock.SERVE:
            super().__init__(f"`kernelfarm serve` is already running in {folder}; Ctrl-C or SIGTERM ends it")
        else:
            super().__init__(f"a campaign is already running in {folder}; see it with: kernelfarm status {folder}")


@contextlib.contextmanager
def locked(folder: Path, purpose: str = lock.RUN) -> Iterator[None]:
    """Be the folder's one writer."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(folder / lock.NAME, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        if not lock.take(fd, purpose):
            raise Taken(folder, holder.purpose if (holder := lock.holder(folder)) else lock.VISIT)
        yield
    finally:
        os.close(fd)


async def take(
    stack: contextlib.AsyncExitStack, folder: Path, say: Callable[[str], None], purpose: str = lock.RUN
) -> None:
    """Hold the lock until `stack` closes. A `tell` that has it is waited for."""
    for tries in itertools.count(1):
        try:
            return stack.enter_context(locked(folder, purpose))
        except Taken as taken:
            if not taken.briefly or tries > _MOST_TRIES:
                raise
            if tries == 10:
                say("waiting for an answer that is being judged")
        await asyncio.sleep(0.1)


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
