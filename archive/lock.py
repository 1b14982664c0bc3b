"""Who writes to a campaign's folder, and what they are doing. The system frees the lock when its holder dies.

It is a lock on an open file description, since that kind can be looked at without being taken.
"""

import contextlib
import os
import struct
from pathlib import Path
from typing import NamedTuple

NAME = ".lock"
RUN, VISIT, SERVE, REBIN = "run", "visit", "serve", "rebin"
_PURPOSE_BYTES, _PHASE_BYTES = 16, 240  # written in place, which takes no room on a full disk
_FLOCK = struct.Struct("hhqqi4x")


class Holder(NamedTuple):
    purpose: str
    phase: str


def take(fd: int, purpose: str) -> bool:
    """Whether the lock was free. It is held until `fd` is closed."""
    import fcntl

    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except (BlockingIOError, PermissionError):
        return False
    _write(fd, purpose, 0, _PURPOSE_BYTES + _PHASE_BYTES)
    return True


def note_phase(folder: Path, phase: str) -> None:
    with contextlib.suppress(OSError), (folder / NAME).open("r+b") as file:
        _write(file.fileno(), phase, _PURPOSE_BYTES, _PHASE_BYTES)


def _write(fd: int, text: str, at: int, size: int) -> None:
    with contextlib.suppress(OSError):
        os.pwrite(fd, text.encode(errors="replace")[:size].ljust(size), at)


def holder(folder: Path) -> Holder | None:
    """None also on a system that cannot tell, where an archive may be read though no campaign can run."""
    try:
        import fcntl

        with (folder / NAME).open("rb") as file:
            found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
            purpose, phase = (file.read(n).decode(errors="replace").strip() for n in (_PURPOSE_BYTES, _PHASE_BYTES))
    except (ImportError, AttributeError, OSError):
        return None
    return None if _FLOCK.unpack(found)[0] == fcntl.F_UNLCK else Holder(purpose or VISIT, phase)
