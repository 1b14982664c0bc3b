"""The Linux calls that confine a process without root: namespaces, mounts, Landlock and seccomp.

Each raises OSError where the system refuses it.
"""

import ctypes
import errno
import os
import platform
import signal
import socket
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)

_NEW_MOUNT, _NEW_IPC, _NEW_USER, _NEW_PID, _NEW_NET = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_BIND, _MS_REC, _MS_PRIVATE = 2, 4, 8, 0x1000, 0x4000, 0x40000
_PR_SET_PDEATHSIG, _PR_CAPBSET_DROP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 24, 36, 38


def _call(function: Any, *arguments: object) -> int:
    result = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def die_with_parent() -> None:
    _call(_libc.prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def adopt_orphans() -> None:
    """From now on, a descendant whose parent ends becomes this process's child."""
    _call(_libc.prctl, _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def enter_namespaces(own_pids: bool = True) -> None:
    """The caller must have one thread. Its next child is process 1, whose death ends all the others."""
    user, group = os.geteuid(), os.getegid()
    _call(_libc.unshare, _NEW_USER | (_NEW_PID if own_pids else 0) | _NEW_NET | _NEW_MOUNT | _NEW_IPC)
    if Path("/proc/self/setgroups").exists():  # older gVisor has none, and needs none
        Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def make_read_only(except_for: Iterable[str]) -> None:
    """Landlock does not govern chmod, chown or times; read-only mounts do."""

    def set_attributes(path: str, recursive: bool, add: int, clear: int) -> None:
        attributes = struct.pack("QQQQ", add, clear, _MS_PRIVATE, 0)
        _call(_libc.syscall, 442, -100, os.fsencode(path), 0x8000 if recursive else 0, attributes, len(attributes))

    set_attributes("/", True, 1, 0)
    for path in except_for:
        _call(_libc.mount, os.fsencode(path), os.fsencode(path), None, _MS_BIND | _MS_REC, None)
        set_attributes(path, False, 0, 1)


def mount_scratch(path: str, size_bytes: int) -> None:
    """Cover `path` with a bounded folder in memory, which vanishes with the namespace."""
    options = f"size={size_bytes},nr_inodes=65536,mode=700".encode()
    _call(_libc.mount, b"tmpfs", os.fsencode(path), b"tmpfs", _MS_NOSUID | _MS_NODEV, options)


def mount_own_proc() -> None:
    _call(_libc.mount, b"proc", b"/proc", b"proc", _MS_NOSUID | _MS_NODEV | _MS_NOEXEC, None)


def drop_privileges() -> None:
    for capability in range(64):
        _libc.prctl(_PR_CAPBSET_DROP, *map(ctypes.c_long, (capability, 0, 0, 0)))  # fails where there is none to drop
    _call(_libc.capset, ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))
    _call(_libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def restrict_files(readable: Iterable[str], writable: Iterable[str]) -> None:
    """With Landlock, allow these paths and what is below them, and nothing else. Missing ones are passed over."""
    create, add_rule, restrict = 444, 445, 446
    version = _call(_libc.syscall, create, None, 0, 1)
    execute, write_file, read_file, read_folder, truncate = 1, 2, 4, 8, 1 << 14
    handled = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    scopes = 0b11 if version >= 6 else 0  # abstract sockets and signals stay within the sandbox
    attributes = struct.pack("QQQ", handled, 0, scopes)
    ruleset = _call(_libc.syscall, create, attributes, len(attributes), 0)
    rules = [(path, execute | read_file | read_folder) for path in readable] + [(path, handled) for path in writable]
    for path, rights in rules:
        try:
            target = os.open(path, os.O_PATH)
        except OSError:
            continue
        if not os.path.isdir(path):
            rights &= execute | write_file | read_file | truncate
        _call(_libc.syscall, add_rule, ruleset, 1, struct.pack("=Qi", rights, target), 0)
        os.close(target)
    _call(_libc.syscall, restrict, ruleset, 0)
    os.close(ruleset)


# Numbers on x86-64 and on arm64.
_SYSCALLS = {
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203), "setpgid": (109, 154), "setsid": (112, 157),
    "prctl": (157, 167), "ptrace": (101, 117), "process_vm_readv": (310, 270), "process_vm_writev": (311, 271),
    "io_uring_setup": (425, 425), "pidfd_getfd": (438, 438), "keyctl": (250, 219), "add_key": (248, 217),
    "request_key": (249, 218), "unshare": (272, 97), "setns": (308, 268), "bpf": (321, 280), "shmget": (29, 194),
    "timer_create": (222, 107), "memfd_create": (319, 279),
}  # fmt: skip
_SECCOMP = (317, 277)
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}


def filter_syscalls(on_card: bool, allow_connect: bool = False) -> None:
    """With seccomp: no connections, no reach into other processes, and no way out of the process group."""
    if platform.machine() not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"no filter for {platform.machine()}")
    column, architecture = _ARCHITECTURES[platform.machine()]
    load, equal, at_least, mask, give = 0x20, 0x15, 0x35, 0x54, 0x06
    allow, fail = (give, 0, 0, 0x7FFF0000), 0x50000
    deny = (give, 0, 0, fail | errno.EPERM)
    first_argument, second_argument = (load, 0, 0, 16), (load, 0, 0, 24)
    # GPU drivers open Unix sockets as they start. Datagram ones could send without connecting.
    local_only = [
        first_argument, (equal, 0, 5, socket.AF_UNIX), second_argument, (mask, 0, 0, 0xF),
        (equal, 2, 0, socket.SOCK_DGRAM), (equal, 1, 0, socket.SOCK_RAW), allow, deny,
    ]  # fmt: skip
    pretend = [(give, 0, 0, fail)]  # build tools ask for groups of their own, and stop if they are refused
    rules = {name: [deny] for name in _SYSCALLS}
    rules |= {"socket": local_only, "socketpair": local_only, "setpgid": pretend, "setsid": pretend}
    rules["prctl"] = [first_argument, (equal, 1, 0, _PR_SET_PDEATHSIG), allow, deny]
    if on_card:
        del rules["memfd_create"]
        rules["connect"] = [(give, 0, 0, fail | errno.ENOENT)]  # what CUDA expects to hear where there is no MPS
    if allow_connect:
        del rules["connect"]
    program = [(load, 0, 0, 4), (equal, 1, 0, architecture), deny, (load, 0, 0, 0), (at_least, 0, 1, 1 << 30), deny]
    for name, rule in rules.items():
        program += [(equal, 0, len(rule), _SYSCALLS[name][column]), *rule]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    set_filter, every_thread = 1, 1
    filtered = struct.pack("HP", len(program), ctypes.addressof(code))
    if _call(_libc.syscall, _SECCOMP[column], set_filter, every_thread, filtered):
        raise OSError(errno.EBUSY, "a thread could not be filtered")


def read_memory(pid: int, addresses: Any, width: int) -> bytes:
    """Read `width` bytes at each of up to 1,024 addresses (a numpy array) in another process."""
    vectors = addresses.astype("u8").repeat(2)
    vectors[1::2] = width
    into = ctypes.create_string_buffer(len(addresses) * width)
    local = struct.pack("PN", ctypes.addressof(into), len(into))
    if _call(_libc.process_vm_readv, pid, local, 1, vectors.tobytes(), len(addresses), 0) != len(into):
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))
    return into.raw
