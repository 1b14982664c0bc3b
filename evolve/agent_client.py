"""Calls to one agent."""

import asyncio
import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from device_agents import proto, transport
from device_agents.proto import agent_pb2
from device_agents.records import (
    InfrastructureError,
    InputError,
    Job,
    Measurement,
    Roster,
    Standing,
    Task,
    TaskInfo,
    fields_of,
    from_plain,
)
from evolve.tls_probe import tls_fault

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
import grpc

_Code = grpc.StatusCode
_OPTIONS = (
    *proto.CHANNEL_OPTIONS,
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
    # A link that dies without a word ends its calls, and is then made afresh.
    ("grpc.keepalive_time_ms", proto.PING_EVERY_MS),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class AgentLost(InfrastructureError):
    """The agent cannot be reached, or went away during a call."""


class AgentRefused(InfrastructureError):
    """The agent will not work for us, and asking again will not help."""


class AgentAway(InfrastructureError):
    """The agent is well, but its device takes no work just now, or it dropped this piece of work."""


class AgentClient:
    def __init__(self, address: str, token: str, label: str, tls_ca: Path | None = None) -> None:
        """Raises InputError if `tls_ca` cannot be used, or if the token would cross a network without it."""
        self.label, self._closed = label, False
        self._metadata = (("authorization", f"Bearer {token}"),)
        self._address = address
        self._authority = transport.read_certificates(tls_ca, "tls_ca file") if tls_ca else None
        target = f"dns:///{address}" if transport.host_and_port(address) else address
        if self._authority:
            trust = grpc.ssl_channel_credentials(self._authority.encode())
            self._channel = grpc.secure_channel(target, trust, options=_OPTIONS)
        elif transport.is_local(address):
            self._channel = grpc.insecure_channel(target, options=_OPTIONS)
        else:
            host, _, port = address.rpartition(":")
            raise InputError(
                f"{label} is not on loopback, so its token would cross the network in clear. Set its tls_ca to the "
                f"ca.pem of `kernelfarm credentials`, or list it as 127.0.0.1:{port} and open a tunnel: "
                f"ssh -N -L {port}:127.0.0.1:{port} {host.strip('[]')}"
            )

    async def identify(self, timeout_s: float | None = None) -> Roster:
        """The first call to an agent takes some seconds, in which it measures its devices."""
        return from_plain(Roster, await self.call("Identify", {}, timeout_s))

    async def renew(self, leases: list[str], timeout_s: float) -> Standing:
        """Answered at once, whatever the agent is doing."""
        return from_plain(Standing, await self.call("Renew", {"leases": leases}, timeout_s))

    async def call(self, method: str, body: Any, timeout_s: float | None = None, **fields: Any) -> Any:
        if self._closed:
            raise AgentLost(f"{self.label} cannot be reached (the connection was closed)")
        # gRPC's own asyncio layer binds itself to one event loop for the life of the process; a notebook has many.
        stub = self._channel.unary_unary(
            f"/{proto.SERVICE}/{method}", agent_pb2.Request.SerializeToString, agent_pb2.Reply.FromString
        )
        request = agent_pb2.Request(protocol=proto.PROTOCOL, json=json.dumps(body, default=fields_of), **fields)
        if (size := request.ByteSize()) > proto.MAX_MESSAGE_BYTES:
            raise InputError(f"a request is {proto.over_the_limit(size)}; make the task or its kernels smaller")
        call = stub.future(request, timeout=timeout_s, metadata=self._metadata)
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set)

        call.add_done_callback(wake)
        try:
            await done.wait()
        finally:
            call.cancel()
        if call.code() is not _Code.OK:
            raise await self._failure(call.code(), call.details() or "")
        try:
            return json.loads(call.result().json)
        except ValueError:
            raise AgentRefused(f"{self.label} does not answer as a kernelfarm agent does; check its address") from None

    async def _failure(self, code: Any, details: str) -> Exception:
        if code is _Code.INVALID_ARGUMENT:
            return InputError(details)
        if code in (_Code.UNAUTHENTICATED, _Code.FAILED_PRECONDITION):
            return AgentRefused(f"{self.label} refused: {details}")
        if code is _Code.UNIMPLEMENTED:
            versions = "it speaks another version of the protocol; install the same kernelfarm on both sides"
            return AgentRefused(f"{self.label} refused: {details}, so {versions}")
        if code is _Code.RESOURCE_EXHAUSTED and proto.TOO_LARGE in details:
            return AgentRefused(f"{self.label}: a message is too large: {details}")
        if code in (_Code.ABORTED, _Code.NOT_FOUND):  # it may have started again, with fewer devices
            return AgentAway(f"{self.label}: {details}")
        if code is _Code.UNAVAILABLE and (fault := await tls_fault(self._address, self._authority, details)):
            return AgentRefused(f"{self.label} cannot be used: {fault}")
        if code in (_Code.UNAVAILABLE, _Code.CANCELLED, _Code.DEADLINE_EXCEEDED, _Code.RESOURCE_EXHAUSTED):
            return AgentLost(f"{self.label} cannot be reached ({details.rpartition(': ')[2]})")
        return InfrastructureError(f"{self.label}: {details}")

    def close(self) -> None:
        self._closed = True
        self._channel.close()


@dataclass(frozen=True)
class Remote:
    """One of an agent's devices, for the length of a lease."""

    client: AgentClient
    device: int = 0
    lease: str = ""
    lease_s: float = 0.0
    instance: str = ""

    async def _call(self, method: str, body: Any) -> Any:
        place = {"device": self.device, "instance": self.instance}
        return await self.client.call(method, body, None, lease=self.lease, lease_s=self.lease_s, **place)

    async def describe(self, task: Task) -> TaskInfo:
        return from_plain(TaskInfo, await self._call("Describe", {"task": task}))

    async def prepare(self, task: Task, baselines: tuple[str, ...]) -> TaskInfo:
        return from_plain(TaskInfo, await self._call("Prepare", {"task": task, "baselines": baselines}))

    async def seeds(self, task: Task, starters: bool = False) -> tuple[list[tuple[str, str]], str]:
        """Pairs of a note and a source, and the reason if there are none."""
        reply = await self._call("Starters" if starters else "Seed", {"task": task})
        return [(note, source) for note, source in reply["seeds"]], reply["why_not"]

    async def evaluate(self, job: Job) -> Measurement:
        return from_plain(Measurement, await self._call("Evaluate", job))

    async def line_up(self, job: Job) -> Measurement:
        return from_plain(Measurement, await self._call("LineUp", job))

    async def time_together(
        self, task: Task, sources: list[str], baselines: tuple[str, ...], timeout_s: float
    ) -> list[Measurement | None]:
        body = {"task": task, "sources": sources, "baselines": baselines, "timeout_s": timeout_s}
        return [from_plain(Measurement, each) for each in await self._call("TimeTogether", body)]

    async def build(self, task: Task, source: str, target: str, timeout_s: float) -> Measurement:
        body = {"task": task, "source": source, "target": target, "timeout_s": timeout_s}
        return from_plain(Measurement, await self._call("Build", body))
