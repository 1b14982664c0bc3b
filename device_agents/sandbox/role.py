"""The child's side of a conversation with the agent."""

import contextlib
import importlib
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from device_agents.records import Reason
from device_agents.sandbox import wire
from device_agents.sandbox.policy import PACKAGE


class Finding(Exception):
    """A fault in the code under test, already put in words."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


def answer_calls(channel: socket.socket, target: Any) -> None:
    """Run the methods of `target` that the agent names, until it hangs up. Exceptions become findings.

    Its `tidy`, if it has one, is given the name of each method that has returned.
    """
    send, receive, tidy = wire.send, wire.receive, getattr(target, "tidy", None)
    everywhere = os.sched_getaffinity(0)
    while True:
        try:
            request = receive(channel, accept_fds=True)
        except (EOFError, ConnectionError):
            return
        try:
            os.sched_setaffinity(0, everywhere)  # the agent chose where this thread wakes
            name = request.pop("call")
            reply = {"result": getattr(target, name)(**request)}
            if tidy:
                tidy(name)
        except BaseException as error:
            finding = error if isinstance(error, Finding) else getattr(target, "explain", explain)(error)
            reply = {"reason": finding.reason, "message": finding.message}
            with contextlib.suppress(Exception):
                sys.stdout.flush()
        send(channel, reply)


def explain(error: BaseException) -> Finding:
    """An exception in words, with the lines of the user's own file that led to it."""
    text = "".join(traceback.format_exception_only(error)).strip()
    frames = [
        f"  line {frame.lineno}, in {frame.name}: {frame.line}"
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).name in ("candidate.py", "task.py")
    ]
    starved = isinstance(error, MemoryError) or any(
        phrase in text for phrase in ("can't allocate memory", "out of memory", "Cannot allocate memory", "bad_alloc")
    )
    return Finding(Reason.OUT_OF_MEMORY if starved else Reason.RUNTIME_ERROR, "\n".join([text[:3000], *frames[-3:]]))


def python_command(entry: str) -> list[str]:
    """A command that runs `module:function` in a new interpreter, without listing the folder that holds the package."""
    module, function = entry.split(":")
    script = (
        "import importlib.util as u, sys\n"
        f"spec = u.spec_from_file_location('device_agents', {str(PACKAGE / '__init__.py')!r})\n"
        "sys.modules[spec.name] = u.module_from_spec(spec)\n"
        f"sys.path += [path for path in {_site_paths()!r} if path not in sys.path]\n"
        f"from {module} import {function}\n"
        f"{function}()"
    )
    return [sys.executable, "-P", "-c", script]


def silence(*descriptors: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        for descriptor in descriptors:
            os.dup2(nowhere.fileno(), descriptor)


def _site_paths() -> list[str]:
    return [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]


def main() -> None:
    """The entry of a child that was started afresh. Arguments: its role's module, and its socket's descriptor."""
    importlib.import_module(sys.argv[1]).serve(socket.socket(fileno=int(sys.argv[2])))
