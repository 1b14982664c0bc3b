"""What a killed process or a power cut leaves in the disk cache."""

import contextlib
import os
import shutil
import struct
import time
from pathlib import Path

_DRAFTS = ("headers/draft-*", "*/removed-*", "binaries/tmp*", "exported/tmp*", "inductor/tmp*", "inductor/cc??????.*")
_ABANDONED_S = 3600
_LINKED_S = 10


def sweep(folder: Path) -> None:
    """Remove abandoned drafts, and Inductor's torn libraries.

    Inductor tells which vector instructions it may use by whether such a library loads, so a torn one would slow the
    baseline without a word.
    """
    for path in (path for pattern in _DRAFTS for path in folder.glob(pattern)):
        with contextlib.suppress(OSError):
            if _age_s(path) > _ABANDONED_S:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    with contextlib.suppress(OSError):  # another agent is trimming
        for path in list((folder / "inductor").rglob("*.so")):
            with contextlib.suppress(OSError):
                if _age_s(path) > _LINKED_S and _is_torn(path):
                    path.unlink()


def _age_s(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def _is_torn(library: Path) -> bool:
    """A linker puts the table of sections last."""
    facts = library.stat()
    with library.open("rb") as file:
        header = file.read(64)
    with contextlib.suppress(OSError):  # this is no use of it, and the cache is trimmed by use
        os.utime(library, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return True
    start, each, count = struct.unpack_from("=Q10xHH", header, 40)
    return bool(facts.st_size < start + each * count)
