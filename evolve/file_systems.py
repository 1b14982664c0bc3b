"""Whether a folder's file system can be trusted with an archive: it is local, and it has room."""

import errno
import os
import re
import tempfile
import time
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
LEAST_FREE_BYTES = 64 << 20
_LOOK_EVERY_S = 0.5
_NETWORKED = re.compile(
    r"nfs4?|cifs|smb3|smbfs|9p|afs|ceph|lustre|gpfs|beegfs|panfs|wekafs"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|rclone|s3fs|gcsfuse|juicefs)"
)


def network_type(folder: Path) -> str | None:
    """Such as "nfs4", where SQLite's locks and shared memory are unsafe. The folder need not exist yet."""
    try:
        lines = MOUNTS.read_bytes().splitlines()
    except OSError:
        return None
    path, found = folder.resolve(), None
    for _, point, kind, *_ in (line.split(b" ") for line in lines):
        mount = Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)))
        if path.is_relative_to(mount):  # a later mount is inside an earlier one, or hides it
            found = os.fsdecode(kind)
    return found if found and _NETWORKED.fullmatch(found) else None


class Room:
    """Whether a folder's disk can take more results. Looking at it often is cheap."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._look_at, self._lack = folder, 0.0, ""

    def lacking(self) -> str:
        """The cause, or nothing while there is room."""
        if time.monotonic() >= self._look_at:
            self._look_at, self._lack = time.monotonic() + _LOOK_EVERY_S, self._look()
        return self._lack

    def _look(self) -> str:
        try:
            disk = os.statvfs(self._folder)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES:
                return f"under {LEAST_FREE_BYTES >> 20} MB is free"
            with tempfile.TemporaryFile(dir=self._folder, buffering=0) as probe:  # a quota shows only in a write
                probe.write(bytes(4096))
        except OSError as error:
            return str(error.strerror) if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        return ""
