"""The process of a search that `start` began.

It receives a plan. It sends the run's first lines, then None once the campaign can be opened, and in the end a summary
or an exception. It sends nothing in between, so a parent that is too busy to read cannot hold it up.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

from archive.summary import Summary
from device_agents.records import InfrastructureError, InputError
from evolve.api import carry_out
from evolve.progress import Progress

_GRACE_S = 30.0  # to close its archive and its agents
_LOOK_EVERY_S = 0.25


def command(channel: int) -> list[str]:
    """For a child of this process, which imports what this one would, and inherits the descriptor `channel`."""
    path = [entry for entry in sys.path if isinstance(entry, str)]
    script = f"import sys; sys.path[:] = {path!r}; from {__name__} import main; main({channel}, {os.getpid()})"
    return [sys.executable, "-P", "-c", script]


class _FirstLines(Progress):
    def __init__(self, channel: Connection) -> None:
        self._channel, self._opened = channel, False

    def _send(self, line: str | None) -> None:
        if not self._opened:
            self._opened = line is None
            with contextlib.suppress(OSError):
                self._channel.send(line)

    def say(self, line: str) -> None:
        self._send(line)

    def phase(self, text: str) -> None:
        self._send(text)

    def update(self, summary: Summary) -> None:
        self._send(None)


class _Stopper:
    """Turns the first signal, or the parent's death, into one KeyboardInterrupt. A second would cut the tidying short.

    The parent is watched by its id. A pipe from it would stay open for as long as any fork of it lived.
    """

    def __init__(self, parent: int) -> None:
        self.stopping = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._interrupt)
        threading.Thread(target=self._watch, args=(parent,), daemon=True).start()

    def _interrupt(self, *_: object) -> None:
        if not self.stopping:
            self.stopping = True
            raise KeyboardInterrupt

    def _watch(self, parent: int) -> None:
        while os.getppid() == parent and not self.stopping:
            time.sleep(_LOOK_EVERY_S)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_S)
        os._exit(1)


def _portable(error: Exception) -> Exception:
    for kind in (InputError, InfrastructureError):
        if isinstance(error, kind):
            return kind(str(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = InfrastructureError(f"a fault in kernelfarm: {error!r}")
    copy.add_note(f"In the search's process:\n{''.join(traceback.format_exception(error))}")
    return copy


def main(descriptor: int, parent: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    outcome: Summary | Exception
    stopper = _Stopper(parent)
    try:
        outcome = carry_out(channel.recv(), _FirstLines(channel))
    except KeyboardInterrupt:
        outcome = InfrastructureError("the search was stopped before it had begun")
    except Exception as error:
        outcome = _portable(error)
    stopper.stopping = True
    with contextlib.suppress(OSError):
        channel.send(outcome)
