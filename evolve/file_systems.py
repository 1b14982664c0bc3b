"""Tell whether a folder is on a network file system, where SQLite's locks and shared memory cannot be trusted."""

import os
import re
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
_NETWORKED = re.compile(
    r"nfs4?|cifs|smb3|smbfs|9p|afs|ceph|lustre|gpfs|beegfs|panfs|wekafs"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|rclone|s3fs|gcsfuse|juicefs)"
)


def network_type(folder: Path) -> str | None:
    """Such as "nfs4". The folder need not exist yet."""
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
