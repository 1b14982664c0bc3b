"""Judges behind gRPC.

A call is sorted by its headers alone, so no body is read from a caller without the token. Each kind of call has
threads of its own, so work cannot starve renewals, nor strangers either.
"""

import dataclasses
import functools
import hmac
import json
import logging
import secrets
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from device_agents import proto, transport
from device_agents.daemon import bodies, health
from device_agents.daemon.station import IN_HAND, Away, Station, one_plain_line
from device_agents.leases import Leases
from device_agents.proto import agent_pb2
from device_agents.records import InfrastructureError, InputError, Job, Roster, Standing
from device_agents.sandbox import children

if TYPE_CHECKING:
    from device_agents.judge.judge import Judge

_Code = grpc.StatusCode
_log = logging.getLogger(__name__)

_WORK: dict[str, tuple[type, Callable[["Judge", Any], Any]]] = {
    "Describe": (bodies.OnTask, lambda judge, b: judge.describe(b.task)),
    "Prepare": (bodies.Prepare, lambda judge, b: judge.prepare(b.task, b.baselines)),
    "Seed": (bodies.OnTask, lambda judge, b: judge.seeds(b.task)),
    "Starters": (bodies.OnTask, lambda judge, b: judge.starters(b.task)),
    "Build": (bodies.Build, lambda judge, b: judge.build(b.task, b.source, b.target, b.timeout_s)),
    "Evaluate": (Job, lambda judge, job: judge.evaluate(job)),
    "LineUp": (Job, lambda judge, job: judge.line_up(job)),
    "TimeTogether": (bodies.Race, lambda judge, b: judge.time_together(b.task, [*b.sources], b.baselines, b.timeout_s)),
}
_OPTIONS = (
    *proto.CHANNEL_OPTIONS,
    ("grpc.max_allowed_incoming_connections", 256),  # the sandbox needs descriptors too
    ("grpc.max_concurrent_streams", 512),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 120_000),
    ("grpc.http2.bdp_probe", 0),  # it widens the window, which is what a caller can make us hold before we read
    ("grpc.compression_enabled_algorithms_bitset", 1),  # none
    ("grpc.keepalive_time_ms", 120_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.min_ping_interval_without_data_ms", proto.PING_EVERY_MS // 4),
)
_SAME_VERSION = "install the same kernelfarm on both sides"
_LOGGED_A_MINUTE = 30


class _Refusal(Exception):
    """Its arguments are a status code and a message."""


def start_server(
    judges: Sequence["Judge"],
    address: str,
    token: str,
    away: Callable[[int], str] = lambda index: "",
    tls: tuple[Path, Path] | None = None,
) -> grpc.Server:
    """Serve on HOST:PORT or unix:PATH. `away` says why a device takes no work, if so. `tls`: certificate and key."""
    stations = [Station(judge, functools.partial(away, index)) for index, judge in enumerate(judges)]
    return Service(stations, token).listen(address, tls and transport.read_identity(*tls))


class Service:
    def __init__(self, stations: Sequence[Station], token: str) -> None:
        if not token:
            raise InputError("an agent needs a token")
        self._stations, self._credential = stations, f"Bearer {token}".encode()
        self._instance, self._leases = secrets.token_hex(8), Leases()
        self._undelivered: set[threading.Event] = set()
        self._logged: list[float] = []
        self._logging = threading.Lock()
        self._refusing = ThreadPoolExecutor(2)
        checks, checking = (
            health.Health(lambda: not all(s.away() for s in stations)),
            ThreadPoolExecutor(health.THREADS),
        )
        self._open_to_all = {
            f"/{health.SERVICE}/Check": _handler(checks.check, checking),
            f"/{health.SERVICE}/Watch": _handler(checks.watch, checking, grpc.stream_stream_rpc_method_handler),
        }
        pools = dict.fromkeys(_WORK, ThreadPoolExecutor(IN_HAND * len(stations) + 16))
        pools |= {"Identify": ThreadPoolExecutor(16), "Renew": ThreadPoolExecutor(32)}
        self._methods = {
            f"/{proto.SERVICE}/{name}": _handler(functools.partial(self._answer, name), pool)
            for name, pool in pools.items()
        }

    def listen(self, address: str, identity: transport.Identity | None = None) -> grpc.Server:
        transport.require_privacy(address, has_tls=identity is not None)
        server = grpc.server(self._refusing, [self], options=_OPTIONS)
        try:
            if identity:
                pair = (identity.key.encode(), identity.certificate.encode())
                server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            raise InfrastructureError(f"cannot listen on {address}: {_why_not(address)}") from None
        server.start()
        return server

    def present_as_new(self) -> None:
        """Have coordinators identify the devices again, as after a restart."""
        self._instance = secrets.token_hex(8)

    @property
    def in_hand(self) -> int:
        """Calls for work whose answers have not yet been sent."""
        return len(self._undelivered)

    def service(self, call: Any) -> Any:
        """gRPC asks here for each call's handler, on the one thread that serves them all."""
        if handler := self._open_to_all.get(call.method):
            return handler
        offered = dict(call.invocation_metadata).get("authorization", "")
        if not hmac.compare_digest(offered.encode(errors="replace"), self._credential):
            fault = "the token is wrong" if offered.removeprefix("Bearer").strip() else "no token was given"
            code, message = _Code.UNAUTHENTICATED, f"{fault}; token_file must hold what the agent's --token-file does"
        elif handler := self._methods.get(call.method):
            return handler
        else:
            code, message = _Code.UNIMPLEMENTED, f"it does not know the call {call.method[:80]}"
        return _handler(lambda _, context: self._refuse("a call", context, code, message), self._refusing)

    def _answer(self, name: str, requests: Iterator[bytes], context: Any) -> bytes:
        try:
            result = self._carry_out(name, _read(requests), context)
            reply = agent_pb2.Reply(json=json.dumps(result, default=dataclasses.asdict)).SerializeToString()
            if len(reply) > proto.MAX_MESSAGE_BYTES:
                raise _Refusal(_Code.RESOURCE_EXHAUSTED, f"its reply is {proto.over_the_limit(len(reply))}")
            return bytes(reply)
        except _Refusal as refusal:
            code, message = refusal.args
        except InputError as error:
            code, message = _Code.INVALID_ARGUMENT, str(error)
        except children.Cancelled:
            code, message = _Code.ABORTED, "the lease ran out" if context.is_active() else "the caller has gone"
        except Away as error:
            code, message = _Code.ABORTED, str(error)
        except (InfrastructureError, OSError) as error:
            code, message = _Code.INTERNAL, str(error)
        except Exception as error:
            if self._may_log():
                _log.exception("%s failed", name)
            code, message = _Code.INTERNAL, f"{type(error).__name__}: {error}"
        self._refuse(name, context, code, message)

    def _carry_out(self, name: str, request: agent_pb2.Request, context: Any) -> Any:
        if name == "Identify":
            bodies.read(bodies.Identify, request.json or "{}")
            with ThreadPoolExecutor(len(self._stations)) as measuring:
                return Roster(self._instance, tuple(measuring.map(lambda station: station.device(), self._stations)))
        if name == "Renew":
            self._leases.renew(set(bodies.read(bodies.Renew, request.json).leases))
            return Standing(self._instance, tuple(station.away() for station in self._stations))
        if request.instance not in ("", self._instance):
            raise Away("it has started again, and its devices may have changed")
        if request.device >= len(self._stations):
            last = len(self._stations) - 1
            raise _Refusal(_Code.NOT_FOUND, f"it has no device {request.device}; they are numbered from 0 to {last}")
        station, (kind, work) = self._stations[request.device], _WORK[name]
        body = bodies.read(kind, request.json)
        if station.languages and (language := bodies.language_needed(body)) not in (None, *station.languages):
            raise InfrastructureError(f"it offers only {', '.join(station.languages)} (--language), not {language}")
        ended = threading.Event()

        def close() -> None:
            ended.set()
            self._undelivered.discard(ended)

        self._undelivered.add(ended)
        if not context.add_callback(close):
            close()
        with self._leases.holding(request.lease, request.lease_s, ended):
            return station.carry_out(lambda: work(station.judge, body), ended)

    def _refuse(self, name: str, context: Any, code: Any, message: str) -> NoReturn:
        if self._may_log():
            peer = urllib.parse.unquote(context.peer()).removeprefix("ipv4:").removeprefix("ipv6:")
            said = message.replace(self._credential.decode().removeprefix("Bearer "), "(the token)")
            _log.info("refused %s from %s: %s", name, peer, one_plain_line(said))
        # The status travels in a header, whose size is limited, and where each byte outside ASCII takes three.
        context.abort(code, message.encode(errors="replace")[:2400].decode(errors="ignore"))
        raise AssertionError("abort raises")

    def _may_log(self) -> bool:
        with self._logging:
            now = time.monotonic()
            if self._logged and now - self._logged[0] > 60:
                self._logged.clear()
            if len(self._logged) == _LOGGED_A_MINUTE:
                _log.info("further refusals go unlogged for up to a minute")
            if len(self._logged) <= _LOGGED_A_MINUTE:
                self._logged.append(now)
            return len(self._logged) <= _LOGGED_A_MINUTE


def _handler(
    answer: Callable[..., Any], pool: ThreadPoolExecutor, kind: Any = grpc.stream_unary_rpc_method_handler
) -> Any:
    """On the wire a single request is a stream of one. Taken as a stream, it is read only when `answer` asks."""
    behaviour: Any = functools.partial(answer)
    behaviour.experimental_thread_pool = pool
    return kind(behaviour)


def _read(requests: Iterator[bytes]) -> agent_pb2.Request:
    try:
        request = agent_pb2.Request.FromString(next(requests))
    except DecodeError:
        raise InputError("the request is malformed: it is not a Request message") from None
    except (StopIteration, grpc.RpcError):  # where it was too large, gRPC has already told the caller
        raise InputError(f"the request was cut off, or is over {proto.MAX_MESSAGE_BYTES >> 20} MiB") from None
    if request.protocol != proto.PROTOCOL:
        versions = f"the agent speaks protocol {proto.PROTOCOL}, not {request.protocol}"
        raise _Refusal(_Code.FAILED_PRECONDITION, f"{versions}; {_SAME_VERSION}")
    return request


def _why_not(address: str) -> str:
    """gRPC does not say why it cannot listen, so try it ourselves."""
    if (place := transport.host_and_port(address)) is None:
        return "a socket needs a folder that you can write to, and a path of at most 107 bytes"
    try:
        family, _, _, _, where = socket.getaddrinfo(*place, type=socket.SOCK_STREAM)[0]
        socket.create_server(where, family=family).close()
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        return f"{cause}; choose a free port, and an address of this machine or 0.0.0.0"
    return "gRPC cannot use the TLS key; `kernelfarm credentials` makes one that it can"
