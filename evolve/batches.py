"""Labelled cases in the order of learning: a batch is forecast from the results of earlier batches alone."""

import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from archive.fingerprint import fingerprint
from device_agents.records import InputError
from evolve.history import read_labelled
from evolve.labelled_file import read_file
from surrogate.cases import Kernel, Labelled
from surrogate.learned import Learner

ARCHIVE_BATCH = 20
_HEARTBEAT_S = 30.0
_SQLITE = b"SQLite format 3\0"

Batch = list[Labelled]
PathLike = str | os.PathLike[str]


def paths_of(given: PathLike | Sequence[PathLike]) -> list[Path]:
    """One or several, each once."""
    paths = [Path(path).expanduser() for path in ([given] if isinstance(given, str | os.PathLike) else given)]
    return list({os.path.realpath(path): path for path in paths}.values())


def read_batches(data: PathLike | Sequence[PathLike], size: int | None = None) -> list[Batch]:
    """The cases of archives and JSON Lines files, with each batch as a pool of its own.

    Pools are cut at `size` cases. By default an archive's are cut at `ARCHIVE_BATCH`, and a file's are left whole.
    Files may share a pool; archives never do.
    """
    batches: list[Batch] = []
    filling: dict[tuple[Path | None, str], Batch] = defaultdict(list)
    for path in (paths := paths_of(data)):
        archive = path if _is_an_archive(path) else None
        most = size or (ARCHIVE_BATCH if archive else None)
        for item in read_labelled(path) if archive else read_file(path):
            batch = filling[archive, item.pool]
            if not batch:
                batches.append(batch)
            batch.append(item)
            if len(batch) == most:
                del filling[archive, item.pool]
    if not batches:
        raise InputError(f"no candidate in {', '.join(map(str, paths))} was judged beside a measured kernel yet")
    return [_sealed(batch, f"{batch[0].pool}, batch {number}") for number, batch in enumerate(batches, 1)]


def _is_an_archive(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):  # a pipe cannot be read twice
        return path.is_dir()
    with path.open("rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE


def _sealed(batch: Batch, pool: str) -> Batch:
    """An anchor from the same batch would give its own result away, so that anchor's anchor takes its place."""
    anchors: dict[str, Kernel] = {}
    sealed = []
    for item in batch:
        case = item.case
        if case.anchor.id and (earlier := anchors.get(case.anchor.id)):
            speedup = item.speedup and item.speedup * (case.anchor.speed or 1) / (earlier.speed or 1)
            item = Labelled(replace(case, anchor=earlier), speedup)  # what was recorded is over the other anchor
        anchors[case.candidate.id] = item.case.anchor
        sealed.append(replace(item, pool=pool))
    return sealed


def replay(batches: Sequence[Batch], say: Callable[[str], None]) -> Iterator[tuple[Batch, Learner]]:
    """Each batch, with a learner that has seen those before it, less the timing of any kernel still to be forecast."""
    learner, key, said_at = Learner(), functools.cache(fingerprint), time.monotonic()
    last = {
        (item.case.setting.device, key(item.case.candidate.source)): number
        for number, batch in enumerate(batches)
        for item in batch
    }
    for number, batch in enumerate(batches):
        yield batch, learner
        for item in batch:
            case = item.case
            # A file has only ratios, and a ratio tells of both kernels. An archive's kernels have ids and own speeds.
            told = [case.candidate] if case.anchor.id else [case.candidate, case.anchor]
            if all(last.get((case.setting.device, key(kernel.source)), 0) <= number for kernel in told):
                learner.observe(case.setting, _measured(item))
        if time.monotonic() - said_at > _HEARTBEAT_S:
            said_at = time.monotonic()
            say(f"so far {number + 1:,} of {len(batches):,} batches")


def _measured(item: Labelled) -> Kernel:
    if item.speedup is None:
        return replace(item.case.candidate, failure="rejected")
    return replace(item.case.candidate, speed=item.speedup * (item.case.anchor.speed or 1))
