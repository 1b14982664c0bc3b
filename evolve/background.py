"""Start a search and carry on, as a notebook wants to.

It runs in a child process. A thread would share the interpreter's lock with the cells, and one long call in a cell
would then let the agents' leases lapse. It would also share their working folder, their output and their memory.
"""

import atexit
import contextlib
import dataclasses
import html
import inspect
import multiprocessing
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, ParamSpec

from archive.summary import Summary
from device_agents.records import InfrastructureError, InputError
from evolve import api, background_child
from evolve.campaign import Plan
from evolve.config import parse_duration
from evolve.progress import LogLines, Progress, printable

P = ParamSpec("P")


class BackgroundRun:
    """A search that `start` began. It goes on if this object is dropped, and stops when this process ends."""

    def __init__(self, plan: Plan) -> None:
        self.out, self._shown_as = plan.out.absolute(), str(plan.out)
        self._outcome: Summary | Exception | None = None
        self._first_lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._owner, self._opened, self._ended = os.getpid(), False, threading.Event()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`_listen` closes it)
        self._channel, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                background_child.command(theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Jupyter interrupts a cell by signalling its kernel's whole group
            )
        atexit.register(self._end)
        threading.Thread(target=self._listen, args=(plan,), name="kernelfarm", daemon=True).start()

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    def summary(self) -> Summary:
        """The campaign as it is now."""
        return api.status(self.out)

    def wait(self, timeout: str | float | None = None) -> Summary:
        """Return or raise what `run` would have. Interrupting this leaves the search running.

        If `timeout` (seconds, or such as "10m") passes first, return the summary so far, whose `stopped` is None.
        """
        try:
            seconds = timeout if timeout is None or timeout == 0 else parse_duration(timeout)
        except InputError as error:
            raise InputError(f"timeout: {error}") from None
        if not self._ended.wait(seconds):
            return self.summary()
        if isinstance(self._outcome, Exception):
            raise self._outcome.with_traceback(None)
        return self._outcome or self.summary()

    def stop(self) -> Summary:
        """Stop it as Ctrl-C stops a command, and `wait`. The same call to `start` resumes."""
        self._end()
        return self.wait()

    def _end(self) -> None:
        if os.getpid() == self._owner:  # and not a fork of it, which runs the same exit handlers
            self._process.terminate()
            self._ended.wait()

    def _await_opening(self, progress: Progress) -> None:
        try:
            while (line := self._first_lines.get()) is not None:
                progress.say(line)
        except BaseException:  # the caller will have no handle to stop it with
            self._end()
            raise
        if not self._opened:
            self.wait()

    def _listen(self, plan: Plan) -> None:
        with self._channel, self._output:
            with contextlib.suppress(EOFError, OSError):
                self._channel.send(plan)
                while isinstance(message := self._channel.recv(), str | None):
                    self._opened = message is None
                    self._first_lines.put(message)
                self._outcome = message
            status = self._process.wait()
            self._outcome = self._outcome or self._death(status)
        atexit.unregister(self._end)
        self._ended.set()
        self._first_lines.put(None)

    def _death(self, status: int) -> InfrastructureError:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        error = InfrastructureError(f"the search's process {how}. What was finished is kept, and the same call resumes")
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - 2000, 0))
        if last_words := printable(self._output.read().decode(errors="replace")).strip():
            error.add_note(f"Its last output:\n{last_words}")
        return error

    def _state(self) -> str:
        if self.running:
            return "running"
        return str(self._outcome.stopped) if isinstance(self._outcome, Summary) else f"error: {self._outcome}"

    def __repr__(self) -> str:
        return f"<BackgroundRun in {self._shown_as}: {printable(self._state())}>"

    def _repr_html_(self) -> str | None:
        running = self.running
        try:
            figures = self.summary()
        except InputError:  # the folder has since been removed
            return None
        if not running:  # the archive does not know how a process was killed
            figures = dataclasses.replace(figures, stopped=self._state())
        where, state = html.escape(self._shown_as), "is running" if running else "has ended"
        return f"<p>The search in <code>{where}</code> <b>{state}</b>.</p>\n{figures._repr_html_()}"


def _taking_the_arguments_of(
    model: Callable[P, Any],
) -> Callable[[Callable[..., BackgroundRun]], Callable[P, BackgroundRun]]:
    """For type checkers, and for a notebook's completion and help."""

    def decorate(function: Any) -> Any:
        function.__signature__ = inspect.signature(model).replace(return_annotation=BackgroundRun)
        return function

    return decorate


@_taking_the_arguments_of(api.run)
def start(*arguments: Any, **keywords: Any) -> BackgroundRun:
    """Begin what `run` does in a process of its own, and return as soon as `archive.open(out)` works.

    Until then it prints the run's lines, unless `quiet`, and raises what the run raises. Later lines go to
    `out/run.log` alone. The search has this moment's environment and working folder, and ends with this process.
    """
    call = inspect.signature(api.run).bind(*arguments, **keywords)
    call.apply_defaults()
    task, quiet = call.arguments.pop("task"), call.arguments.pop("quiet")
    search = BackgroundRun(api.plan_run(task, **call.arguments))
    search._await_opening(Progress() if quiet else LogLines(sys.stdout))
    return search
