"""The engine that computes on Ray, and in this process whenever Ray cannot."""

import asyncio
import contextlib
import importlib.util
import itertools
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from device_agents.languages import languages_in, one_line
from device_agents.languages.targets import TARGETS
from device_agents.records import Device, InfrastructureError, InputError, Measurement, Task
from device_agents.sandbox.policy import clean_environment
from evolve import ray_driver, ray_keeper, ray_worker
from evolve.engine import Engine
from evolve.ray_driver import LOCAL, receive, send

T = TypeVar("T")

_START_S = 90
_SILENCE_S = 20
_PATIENCE_S = 30.0  # for a task to find a worker
_COMPUTE_S = 120
_LONGEST_PAUSE_S = 60
_MOST_WARNINGS = 100
_PASSED_ON = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "KERNELFARM_CACHE")
_FILES = {"RAY_AUTH_TOKEN_PATH", "RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY"}


class RayEngine(Engine):
    """`address` is `local`, `auto` or HOST:PORT. Entering raises InfrastructureError unless that Ray can be used.

    From then on, no failure of Ray's reaches the caller. Functions get copies of their arguments, and may run twice.
    """

    def __init__(self, address: str, say: Callable[[str], None]) -> None:
        super().__init__()
        host, _, port = address.rpartition(":")
        if address not in (LOCAL, "auto") and not (host and "/" not in host and port.isdecimal() and int(port) < 65536):
            raise InputError(
                f'ray: expected local, auto or the head\'s HOST:PORT, such as 10.0.0.1:6379; got "{one_line(address)}"'
            )
        self._address, self._say, self._cpus = address, say, 0
        self._name = "Ray" if address == LOCAL else f"Ray at {address}"
        self._writer: asyncio.StreamWriter | None = None  # only while Ray takes work
        self._pending: dict[int, asyncio.Future[bytes | None]] = {}
        self._numbers = itertools.count()
        self._state, self._warned = "", set[str]()

    @property
    def width(self) -> int:
        return self._cpus if self._writer else super().width

    async def __aenter__(self) -> Self:
        if not importlib.util.find_spec("ray"):
            raise InfrastructureError("`ray` is set, but Ray is not installed: pip install ray")
        self._joined: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._keeping = asyncio.create_task(self._stay_connected())
        try:
            await asyncio.wait([self._joined, self._keeping], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            await self.__aexit__()
            raise
        if self._keeping.done():
            self._keeping.result()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._keeping.cancel()
        await asyncio.wait([self._keeping])

    async def compute_briefly(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self.compute(function, *arguments)

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        outcome = await self._on_ray(function, arguments, _COMPUTE_S)
        if outcome is None:
            return await super().compute(function, *arguments)
        result, error = outcome
        if error is not None:
            raise error
        return result

    async def rehearse(self, task: Task, source: str, device: Device, timeout_s: float) -> Measurement | None:
        if device.isa not in TARGETS or not languages_in(source):
            return None
        arguments, limit_s = (task, source, device, timeout_s), timeout_s + ray_worker.AGENT_START_S
        result, error = await self._on_ray(ray_worker.cross_compile, arguments, limit_s) or (None, None)
        measurement, remark = result or (None, error and f"cross-compiling failed: {error!r}")
        if remark:
            self._warn(remark)
        return measurement

    async def _on_ray(self, function: Callable[..., Any], arguments: tuple[Any, ...], limit_s: float) -> Any:
        """The pair of its result and its exception, or None if Ray gave neither."""
        if not (writer := self._writer):
            return None
        number, name = next(self._numbers), getattr(function, "__name__", type(function).__name__)
        self._pending[number] = asyncio.get_running_loop().create_future()
        try:
            send(writer, "run", number, name, pickle.dumps((function, arguments)), limit_s)
            reply = await self._pending[number]
            return None if reply is None else pickle.loads(reply)
        except asyncio.CancelledError:
            send(writer, "cancel", number)
            raise
        except Exception:
            self._warn(f"a call of {name} or its result cannot be pickled, so it runs here")
            return None
        finally:
            del self._pending[number]

    async def _stay_connected(self) -> None:
        fingerprint, pause_s = await asyncio.to_thread(ray_worker.fingerprint), 1
        while True:
            began = asyncio.get_running_loop().time()
            try:
                async with _driver(self._address, fingerprint) as (reader, writer):
                    await self._listen(reader, writer)
            except (InfrastructureError, OSError) as error:
                if not self._joined.done():
                    raise InfrastructureError(f"{self._name} cannot be used: {error}") from None
            lasted_s = asyncio.get_running_loop().time() - began
            pause_s = 2 if lasted_s > 2 * _START_S else min(2 * pause_s, _LONGEST_PAUSE_S)
            await asyncio.sleep(pause_s)

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Ends only by raising."""
        wait_s = _START_S
        try:
            while True:
                async with asyncio.timeout(wait_s):
                    message = await receive(reader)
                wait_s = _SILENCE_S
                match message:
                    case "done", number, reply if number in self._pending and not self._pending[number].done():
                        self._pending[number].set_result(reply)
                    case "state", nodes, cpus, trouble:
                        size = f"{_count(cpus, 'CPU')} on {_count(nodes, 'node')}"
                        self._become(None if trouble else writer, cpus, trouble or size)
                        if not self._joined.done():
                            self._joined.set_result(None)
                    case "warn", text:
                        self._warn(text)
                    case "failed", why:
                        raise InfrastructureError(why)
        except Exception:
            if self._joined.done():
                self._become(None, 0, "it is lost")
            raise
        finally:
            self._writer = None
            for future in self._pending.values():
                if not future.done():
                    future.set_result(None)

    def _become(self, writer: asyncio.StreamWriter | None, cpus: int, state: str) -> None:
        self._writer, self._cpus = writer, cpus
        if state != self._state:
            self._state = state
            self._say(f"{self._name}: {state}" + ("" if writer else "; the search goes on without it for now"))

    def _warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            self._say(f"{self._name}: {one_line(text, 600)}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@contextlib.asynccontextmanager
async def _driver(address: str, fingerprint: str) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    """Streams to a new driver. Its keeper clears it away when this ends, or this process does, however that dies."""
    environment = clean_environment()  # which holds no key
    environment |= {name: value for name, value in os.environ.items() if name in _PASSED_ON or name.startswith("RAY_")}
    for name in environment.keys() & _FILES:
        environment[name] = os.path.abspath(environment[name])  # the driver runs in another folder
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *map(os.path.abspath, sys.path)])
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile() as log:
        with theirs:
            channel = str(theirs.fileno())
            driver = [sys.executable, "-P", ray_driver.__file__, channel, address, fingerprint, str(_PATIENCE_S)]
            keeper = subprocess.Popen(
                [sys.executable, "-IS", ray_keeper.__file__, channel, *driver],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C is for the coordinator to act on
            )
        try:
            reader, writer = await asyncio.open_connection(sock=ours)
            try:
                yield reader, writer
            finally:
                writer.transport.abort()
        except TimeoutError:
            raise InfrastructureError("it does not answer") from None
        except (EOFError, ConnectionError):
            log.seek(0)
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise InfrastructureError(f"its driver ended ({one_line(last) or 'with no message'})") from None
        finally:
            keeper.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(keeper.communicate, timeout=10)
