"""See every descendant off before the agent exits.

Each would end by itself, but only afterwards, and in a container with no init it would then stay as a zombie.
"""

import contextlib
import os
import signal
import time

from device_agents.sandbox import procfs

_PATIENCE_S = 5.0  # a process that is stuck in a driver cannot be killed


def end_all() -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while (left := procfs.family(os.getpid())[1:]) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)
