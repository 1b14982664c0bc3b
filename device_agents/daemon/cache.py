"""Keep the disk cache within bounds, beside running work and other agents that share it.

A binary is read in one go, so it can be removed at any time. Headers and exported libraries are opened some time after
they are looked up, so those used of late stay. Inductor's files depend on each other, and go only while no agent
has work in hand: work holds `work.lock` shared, and passes `gate.lock` first, which a trim shuts to get its turn.
"""

import collections
import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from device_agents.daemon import debris, space

_GRACE_S = {"binaries": 0, "inductor": 0, "headers": 3600, "exported": 3600}
_KEPT_BINARIES = 500  # few are loaded twice, and those are loaded often
_WORKING_SET = 1 << 30  # a full disk takes no more than this away, or each task would be built over and over
_CONDEMNED = "inductor.damaged"
_LOW_WATER = 0.8  # so that a full cache is not trimmed again at once
_PATIENCE_S = 20.0
_LOCKS = ("gate.lock", "work.lock")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    """Files that go together."""

    part: str
    paths: tuple[Path, ...]

    def weigh(self) -> tuple[float, int]:
        """When it was last used, and its bytes on disk."""
        used, size = 0.0, 0
        for top in self.paths:
            for path in (top, *(Path(root, name) for root, _, names in _walk(top) for name in names)):
                with contextlib.suppress(OSError):
                    facts = path.lstat()
                    read = 0 if os.path.isdir(path) else facts.st_atime  # listing a folder is no use of it
                    used, size = max(used, facts.st_mtime, read), size + facts.st_blocks * 512
        return used, size

    def remove(self) -> None:
        for path in self.paths:
            if path.is_dir() and not path.is_symlink():  # renamed first, so that nobody finds half of it
                shutil.rmtree(path.rename(path.with_name(f"removed-{secrets.token_hex(8)}")))
            else:
                path.unlink(missing_ok=True)


def _walk(top: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    return iter(()) if top.is_symlink() else os.walk(top)


def _entries(folder: Path) -> Iterator[_Entry]:
    for part in ("binaries", "headers", "exported"):
        by_key = collections.defaultdict(list)
        for path in (folder / part).glob("*"):
            by_key[path.name.partition(".")[0]].append(path)
        yield from (_Entry(part, tuple(paths)) for paths in by_key.values())
    for root, _, names in os.walk(folder / "inductor"):
        if names:
            yield _Entry("inductor", tuple(Path(root, name) for name in names))


def trim(folder: Path, limit_bytes: int, patience_s: float = _PATIENCE_S) -> int:
    """Remove what was least recently used: of the binaries always, and of the rest if the cache is over the limit.

    On a disk that is nearly full the limit is lower. Returns the bytes freed.
    """
    weighed = sorted(((*entry.weigh(), entry) for entry in _entries(folder)), key=lambda each: each[0])
    total, freed = sum(size for _, size, _ in weighed), 0
    for _, size, entry in [each for each in weighed if each[2].part == "binaries"][:-_KEPT_BINARIES]:
        with contextlib.suppress(OSError):
            entry.remove()
            freed += size
    limit = min(limit_bytes, max(_WORKING_SET, total - freed + space.free_bytes(folder) - 2 * space.CACHE_RESERVE))
    if total - freed <= limit:
        return freed
    with contextlib.ExitStack() as locks:
        alone: bool | None = None
        for used, size, entry in weighed:
            if total - freed <= _LOW_WATER * limit:
                break
            if entry.part == "inductor":
                if alone is None:
                    alone = locks.enter_context(_alone(folder, patience_s))
                if not alone:
                    continue
            if entry.weigh()[0] != used or time.time() - used < _GRACE_S[entry.part]:
                continue
            with contextlib.suppress(OSError):  # another agent was first, or it is another user's
                entry.remove()
                freed += size
                if entry.part == "inductor" and entry.paths[0].parent != folder / "inductor":
                    entry.paths[0].parent.rmdir()
    return freed


def condemn(folder: Path) -> None:
    """Something among Inductor's files is damaged, so they are all to go."""
    with contextlib.suppress(OSError):
        (folder / _CONDEMNED).touch()


def mend(folder: Path, patience_s: float = _PATIENCE_S) -> None:
    """Remove what is damaged or abandoned."""
    debris.sweep(folder)
    if (folder / _CONDEMNED).exists():
        with _alone(folder, patience_s) as alone, contextlib.suppress(OSError):
            if alone:
                _Entry("inductor", tuple((folder / "inductor").glob("*"))).remove()
                (folder / _CONDEMNED).unlink()


@contextlib.contextmanager
def _alone(folder: Path, patience_s: float) -> Iterator[bool]:
    """Gives whether all agents' work has made way in time."""
    with contextlib.ExitStack() as locks:
        yield all(locks.enter_context(_locked(folder, name, fcntl.LOCK_EX, patience_s)) for name in _LOCKS)


@contextlib.contextmanager
def _locked(folder: Path, name: str, kind: int, patience_s: float) -> Iterator[bool]:
    """Gives whether the lock was had in time. Nobody waits for ever, since its holder may have been stopped."""
    deadline, held = time.monotonic() + patience_s, False
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a folder that cannot be locked cannot be trimmed either
            file = stack.enter_context((folder / name).open("a+b"))
            while not held:
                try:
                    fcntl.flock(file, kind | fcntl.LOCK_NB)
                    held = True
                except BlockingIOError:
                    if time.monotonic() >= deadline:
                        break
                    time.sleep(0.05)
        yield held


@contextlib.contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Inductor's files stay for the length of the block."""
    gate, work = _LOCKS
    with contextlib.ExitStack() as stack:
        with _locked(folder, gate, fcntl.LOCK_SH, 3 * _PATIENCE_S):
            stack.enter_context(_locked(folder, work, fcntl.LOCK_SH, 3 * _PATIENCE_S))
        yield


def keep_trimmed(folder: Path, limit_bytes: int) -> None:
    """For ever: once a minute, or less often where that would take over a hundredth of the time."""
    while True:
        started = time.monotonic()
        try:
            mend(folder)
            if freed := trim(folder, limit_bytes):
                _log.info("removed %.0f MB from the cache in %s", freed / 2**20, folder)
        except OSError as error:
            _log.warning("cannot trim the cache in %s: %s", folder, error)
        time.sleep(min(max(60, 100 * (time.monotonic() - started)), 1800))
