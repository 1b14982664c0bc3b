"""The process in which the MCP server makes its blocking calls. Unlike a thread, it can be stopped in mid-call."""

import asyncio
import contextlib
import json
import os
import queue
import signal
import sqlite3
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from device_agents.records import InfrastructureError, InputError

FORESEEN = (InputError, InfrastructureError, OSError, sqlite3.Error)
_GRACE_S = 10.0  # to close its archive and its agent
_LONGEST_ANSWER = 1 << 26


class Worker:
    """One call at a time, so that no two are timed together. Its process starts when it is first needed."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None

    async def call(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Run a function of `evolve.mcp_calls`. Cancelling this interrupts it, as Ctrl-C does a command."""
        async with self._turn:
            process = await self._running()
            assert process.stdin and process.stdout
            try:
                process.stdin.write(json.dumps([name, arguments]).encode() + b"\n")
                line = await process.stdout.readline()
            except BaseException:
                process.stdin.close()
                raise
            if not line.endswith(b"\n"):
                raise InfrastructureError(f"the server's worker ended with status {await process.wait()}; call again")
        answer = json.loads(line)
        if "error" in answer:
            raise (InputError if answer["input"] else InfrastructureError)(answer["error"])
        return answer["result"]

    async def _running(self) -> asyncio.subprocess.Process:
        if self._process and self._process.stdin and self._process.stdin.is_closing():
            await self.close()  # it may still hold a campaign's lock
        if self._process is None or self._process.returncode is not None:
            script = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import main; main()"
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", script),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                limit=_LONGEST_ANSWER,
                start_new_session=True,  # a client that kills the server's group leaves it to tidy up
            )
        return self._process

    async def close(self) -> None:
        if (process := self._process) and process.stdin:
            process.stdin.close()
            await process.communicate()
        self._process = None


def _answer(function: Callable[..., dict[str, Any]], arguments: Mapping[str, Any]) -> str:
    try:
        return json.dumps({"result": function(**arguments)})
    except FORESEEN as error:
        return json.dumps({"error": str(error), "input": isinstance(error, InputError)})
    except Exception as error:
        traceback.print_exc()
        return json.dumps({"error": f"a fault in kernelfarm: {error!r}", "input": False})


def main() -> None:
    """Answer a line with a line. It ends when its standard input closes, so it does not outlive the server."""
    from evolve import mcp_calls

    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        for line in requests:
            waiting.put(line)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        time.sleep(_GRACE_S)
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        threading.Thread(target=listen, daemon=True).start()
        while line := waiting.get():
            name, arguments = json.loads(line)
            answers.write(_answer(getattr(mcp_calls, name), arguments).encode() + b"\n")
