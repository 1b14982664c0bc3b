"""Whether the disks have room. Work on a full one fails in ways that would pass for the candidate's own."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path

from device_agents.daemon.station import Away

CACHE_RESERVE = 256 << 20  # torch.compile's precompiled header takes about 150 MB
SCRATCH_RESERVE = 32 << 20
_FILES_RESERVE = 200
_LEAST_REST_S = 3.0  # time to end the processes that were there when it ran short
_REST_AFTER_A_FAILURE_S = 30.0


def free_bytes(folder: Path) -> float:
    """Infinite where the file system does not say. A folder that has been removed counts as its parent."""
    for place in (folder, *folder.parents):
        with contextlib.suppress(OSError):
            disk = os.statvfs(place)
            if disk.f_files and disk.f_favail < _FILES_RESERVE:
                return 0
            return disk.f_bavail * disk.f_frsize if disk.f_blocks else float("inf")
    return float("inf")


class Space:
    """It goes by what the system says, and never by what a candidate or its compiler prints."""

    def __init__(self, cache: Path, scratch: Path) -> None:
        self._cache, self._scratch = cache, scratch
        self._why, self._until = "", 0.0

    def shortage(self) -> str:
        """Why there is no room to work, or nothing."""
        for folder, reserve in ((self._cache, CACHE_RESERVE), (self._scratch.parent, SCRATCH_RESERVE)):
            if free_bytes(folder) < reserve and self._held_by_candidates(folder) + free_bytes(folder) < reserve:
                self._rest(f"the disk of {folder} is nearly full; it needs {reserve >> 20} MB free", _LEAST_REST_S)
                break
        return self._why if time.monotonic() < self._until else ""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around work. A quota shows only when a write of ours fails."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._rest(
                f"it could not write to {error.filename or 'its disk'}: {error.strerror}", _REST_AFTER_A_FAILURE_S
            )
            raise Away(self._why) from None

    def _rest(self, why: str, seconds: float) -> None:
        self._why, self._until = why, max(self._until, time.monotonic() + seconds)

    def _held_by_candidates(self, folder: Path) -> int:
        """With no private mounts their folders are on disk, and one that fills it must not escape its verdict so."""
        held = 0
        for root, _, names in (place for own in self._scratch.glob("tmp*") for place in os.walk(own)):
            for name in names:
                with contextlib.suppress(OSError):
                    facts = os.lstat(os.path.join(root, name))
                    held += facts.st_blocks * 512 * (facts.st_dev == folder.stat().st_dev)
        return held
