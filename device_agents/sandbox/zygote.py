"""A warm process that has imported torch, holds no secret, and forks a confined child on request.

It never runs an operator or opens a card, since neither OpenMP nor GPU runtimes survive a fork. Each child has a
keeper, which enters the namespaces, reports the child's id and exit status, and ends it when the agent lets go.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import NoReturn

from device_agents.records import from_plain
from device_agents.sandbox import linux, wire
from device_agents.sandbox.policy import Policy, confine, installed_software, noting
from device_agents.sandbox.role import silence


def main() -> None:
    """Arguments: the descriptor of the agent's socket, then modules to import before any fork."""
    channel = socket.socket(fileno=int(sys.argv[1]))
    for module in sys.argv[2:]:
        importlib.import_module(module)
    software = installed_software()
    gc.freeze()
    silence(1, 2)  # only a failure to start is ever read
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        wire.send(channel, {})
        while True:
            request = wire.receive(channel, accept_fds=True)
            if os.fork() == 0:
                channel.close()
                _run_to_exit(_keep, request, software)
            for fd in request["fds"]:
                os.close(fd)
    os._exit(0)


def _run_to_exit(function: Callable[..., None], *arguments: object) -> NoReturn:
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _succeeds(function: Callable[[], None]) -> bool:
    """In a process that is then thrown away."""
    if (pid := os.fork()) == 0:
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _try_own_proc() -> None:
    linux.enter_namespaces()
    if not _succeeds(linux.mount_own_proc):
        raise OSError


def _keep(request: wire.Message, software: list[str]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    lifeline_fd, channel_fd, log_fd = request["fds"]
    gaps: list[str] = []
    # A driver finds its threads in /proc by their numbers, so those of a namespace with no /proc of its own fail it.
    own_pids = not request["policy"]["device_files"] or _succeeds(_try_own_proc)
    with noting(gaps, "no user namespaces: a candidate can change the modes of your files, or fill the disk"):
        linux.enter_namespaces(own_pids)
    alive, held = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(lifeline_fd)
        os.close(alive)
        _run_to_exit(_become, request, software, gaps, channel_fd, log_fd)
    for fd in (channel_fd, log_fd, held):
        os.close(fd)
    lifeline = socket.socket(fileno=lifeline_fd)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    with contextlib.suppress(OSError):
        alive = os.pidfd_open(pid)  # unlike the pipe, it is not held open by the child's own children
    with contextlib.suppress(OSError):
        wire.send(lifeline, {"pid": pid})
        watch = select.poll()
        watch.register(lifeline, select.POLLIN)
        watch.register(alive, select.POLLIN)
        watch.poll()
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)
    # The child is reaped only once the agent has let go, so its id cannot pass to another process before that.
    ending = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert ending is not None
    with contextlib.suppress(OSError):
        wire.send(lifeline, {"status": ending.si_status * (1 if ending.si_code == os.CLD_EXITED else -1)})
        lifeline.recv(1)
    os.waitpid(pid, 0)


def _become(request: wire.Message, software: list[str], gaps: list[str], channel_fd: int, log_fd: int) -> None:
    linux.die_with_parent()
    os.setpgid(0, 0)
    os.dup2(log_fd, 1)
    os.dup2(log_fd, 2)
    os.close(log_fd)
    os.set_inheritable(channel_fd, bool(request["command"]))
    channel = socket.socket(fileno=channel_fd)
    gaps += confine(from_plain(Policy, request["policy"]), software, in_namespaces=not gaps)
    if request["policy"]["device_files"] and os.getpid() != 1:
        gaps.append("no process namespace: before Linux 6.12, a candidate can signal your other processes")
    tempfile.tempdir = None
    wire.send(channel, {"gaps": gaps})
    if command := request["command"]:
        os.execvp(command[0], [*command, request["role"], str(channel_fd)])
    importlib.import_module(request["role"]).serve(channel)
