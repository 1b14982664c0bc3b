"""Reach the desk of the process that holds a folder's lock: one line of JSON each way, on a socket in the folder."""

import asyncio
import contextlib
import json
import os
import socket
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, Self

from device_agents.records import InfrastructureError, InputError

_NAME = ".desk"
_LONGEST_LINE = 16 << 20
_REQUEST_S = 30.0

Message = dict[str, Any]


class Closing(Exception):
    """The process is about to give up the folder, so the request should be made again."""


@contextlib.contextmanager
def _address(folder: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, whatever the folder's has."""
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{_NAME}"
    finally:
        os.close(fd)


class Listener:
    """An async context manager. Unless it is cancelled, leaving it waits for the requests in hand."""

    def __init__(
        self, folder: Path, answer: Callable[[Message], Awaitable[Message]], say: Callable[[str], None]
    ) -> None:
        self._folder, self._answer, self._say = folder, answer, say
        self._server: asyncio.Server | None = None
        self._in_hand: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        listening = socket.socket(socket.AF_UNIX)
        try:
            (self._folder / _NAME).unlink(missing_ok=True)
            os.fchmod(listening.fileno(), 0o600)  # the file takes this mode as it is made
            with _address(self._folder) as address:
                listening.bind(address)
            self._server = await asyncio.start_unix_server(self._serve, sock=listening, limit=_LONGEST_LINE)
        except OSError as error:
            listening.close()
            self._say(f"warning: ask and tell must wait until this ends: no socket in {self._folder}: {error.strerror}")
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._server:
            self._server.close()
            with contextlib.suppress(OSError):
                (self._folder / _NAME).unlink()
        try:
            if self._in_hand and kind is not asyncio.CancelledError:
                await asyncio.wait(self._in_hand)
        finally:
            for task in self._in_hand:
                task.cancel()
            await asyncio.gather(*self._in_hand, return_exceptions=True)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task is not None and self._server is not None
        self._in_hand.add(task)
        try:
            with contextlib.suppress(Closing, OSError, ValueError, asyncio.CancelledError):
                request = json.loads(await asyncio.wait_for(reader.readline(), _REQUEST_S))
                if self._server.is_serving():
                    writer.write(json.dumps(await self._reply_to(request)).encode() + b"\n")
                    await asyncio.wait_for(writer.drain(), _REQUEST_S)
        finally:
            self._in_hand.discard(task)
            writer.close()

    async def _reply_to(self, request: Message) -> Message:
        try:
            return {"answer": await self._answer(request)}
        except Closing:
            raise
        except (InputError, InfrastructureError, OSError, sqlite3.Error) as error:
            return {"error": str(error), "of_the_input": isinstance(error, InputError)}
        except Exception as error:  # no request may end a night's search
            return {"error": f"the live campaign failed on this request: {error!r}", "of_the_input": False}


async def send(folder: Path, request: Message) -> Message | None:
    """None if nobody is there, or if they left before they had answered. Raises what the request raised."""
    try:
        with _address(folder) as address:
            reader, writer = await asyncio.open_unix_connection(address, limit=_LONGEST_LINE)
    except PermissionError:
        raise InputError(f"the campaign in {folder} is being run by another user") from None
    except OSError:
        return None
    with contextlib.closing(writer):
        try:
            writer.write(json.dumps(request).encode() + b"\n")
            reply = json.loads(await reader.readline())
        except (OSError, ValueError):
            return None
    if "error" in reply:
        raise (InputError if reply["of_the_input"] else InfrastructureError)(reply["error"])
    return dict(reply["answer"])
