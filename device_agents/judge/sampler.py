"""Sample where this process's threads are, with the kernel's own timer. It needs no hardware counters, and no tool."""

import collections
import contextlib
import ctypes
import mmap
import os
import platform
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
_SOFTWARE, _CPU_CLOCK, _SAMPLE_IP, _RECORD_SAMPLE = 1, 0, 1, 9
_NOT_IN_KERNEL = 0x60  # exclude_kernel and exclude_hv, which is what lets an ordinary user sample
_HEAD_OFFSET = 1024  # of `data_head` in `perf_event_mmap_page`
_RING_BYTES = max(64 << 10, mmap.PAGESIZE)  # some 4,000 samples; once it is full, the kernel drops the rest
_MOST_THREADS = 512
_TICK_S = 0.01  # the process's clock is up to this far behind for each running thread
_libc = ctypes.CDLL(None)


@dataclass
class Thread:
    """`periods` is the time that it ran. Those that no address accounts for were spent in the operating system."""

    periods: float
    addresses: collections.Counter[int] = field(default_factory=collections.Counter)


@contextlib.contextmanager
def sampled(period_ns: int) -> Iterator[list[Thread]]:
    """Gives a list that is filled on leaving. It stays empty if the system refuses, or if work went unseen."""
    threads: list[Thread] = []
    with contextlib.ExitStack() as stack:
        try:
            rings = [_open(int(name), period_ns, stack) for name in os.listdir("/proc/self/task")[:_MOST_THREADS]]
        except (OSError, KeyError):
            rings = []
        started_s, before = time.process_time(), [_position(*ring) for ring in rings]
        yield threads
        used_s, after = time.process_time() - started_s, [_position(*ring) for ring in rings]
        found = [
            Thread((ran_ns - since_ns) / period_ns, _addresses(ring[mmap.PAGESIZE + start : mmap.PAGESIZE + end]))
            for (_, ring), (since_ns, start), (ran_ns, end) in zip(rings, before, after, strict=True)
        ]
        seen_s = sum(thread.periods for thread in found) * period_ns / 1e9
        # Threads that were started meanwhile have no sampler.
        if used_s < 1.5 * seen_s + _TICK_S and all(end < _RING_BYTES - 64 for _, end in after):
            threads += found


def _open(thread: int, period_ns: int, stack: contextlib.ExitStack) -> tuple[int, mmap.mmap]:
    attributes = struct.pack("IIQQQQQ16x", _SOFTWARE, 64, _CPU_CLOCK, period_ns, _SAMPLE_IP, 0, _NOT_IN_KERNEL)
    call, *where = map(ctypes.c_long, (_PERF_EVENT_OPEN[platform.machine()], thread, -1, -1, 0))
    fd = _libc.syscall(call, ctypes.create_string_buffer(attributes), *where)
    if fd < 0:
        raise OSError("perf_event_open was refused")
    stack.callback(os.close, fd)
    return fd, stack.enter_context(mmap.mmap(fd, mmap.PAGESIZE + _RING_BYTES))


def _position(fd: int, ring: mmap.mmap) -> tuple[int, int]:
    """The nanoseconds that the thread has run, and the bytes that have been written."""
    return struct.unpack("Q", os.read(fd, 8))[0], struct.unpack_from("Q", ring, _HEAD_OFFSET)[0]


def _addresses(records: bytes) -> collections.Counter[int]:
    found, at = collections.Counter[int](), 0
    while at + 16 <= len(records):
        kind, _, size, address = struct.unpack_from("IHHQ", records, at)
        if kind == _RECORD_SAMPLE:
            found[address] += 1
        at += max(size, 8)
    return found
