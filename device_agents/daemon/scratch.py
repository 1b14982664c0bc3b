"""An agent's scratch folder, which it holds by a lock, so that a later agent can tell when it was abandoned."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _MARK = "kernelfarm-", "held-by-an-agent"


@contextlib.contextmanager
def scratch_folder(given: Path | None = None) -> Iterator[Path]:
    """A new folder, or the `given` one, removed at the end. Those that killed agents left beside it go first."""
    folder = given or Path(tempfile.mkdtemp(prefix=_PREFIX))
    held = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # with no lock there is no mark, and others leave the folder alone
            fcntl.flock(held, fcntl.LOCK_SH)  # a coordinator holds its own agent's too
            (folder / _MARK).touch()
        for other in folder.parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                _remove_if_abandoned(other)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(held)


def _remove_if_abandoned(folder: Path) -> None:
    opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(opened).st_uid == os.geteuid() and (folder / _MARK).exists():
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(opened)
