"""`python -m device_agents`: serve this machine's devices."""

import argparse
import contextlib
import functools
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from device_agents import transport
from device_agents.daemon import log, options, orphans
from device_agents.daemon.hours import parse_hours
from device_agents.records import Device, InfrastructureError, InputError
from device_agents.tokens import read_token

if TYPE_CHECKING:
    from device_agents.service import Service

_log = logging.getLogger("device_agents")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        flags = options.parser("python -m device_agents").parse_args(arguments)
        log.start(flags.log)
        _serve(flags)
    except (InputError, InfrastructureError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 3
    return 0


def _serve(flags: argparse.Namespace) -> None:
    """With a private folder this is a coordinator's own agent, which removes it and ends when its input closes."""
    if sys.platform != "linux":
        raise InfrastructureError("agents need Linux, whose kernel provides the sandbox")
    if bool(flags.tls_cert) != bool(flags.tls_key):
        raise InputError("--tls-cert and --tls-key go together; give both")
    transport.require_privacy(flags.listen, has_tls=bool(flags.tls_cert))
    token, own = read_token(flags.token_file), bool(flags.private_folder)
    identity = flags.tls_cert and transport.read_identity(flags.tls_cert, flags.tls_key)
    hours = None if flags.hours is None else parse_hours(flags.hours)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    from device_agents.daemon import cache, debris
    from device_agents.daemon.scratch import scratch_folder
    from device_agents.daemon.space import Space
    from device_agents.daemon.station import Manners, WatchedStation
    from device_agents.daemon.upgrades import Upgrades
    from device_agents.judge.opening import open_judges
    from device_agents.native.core import cache_folder
    from device_agents.sandbox import linux
    from device_agents.sandbox.role import silence
    from device_agents.service import Service

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder(flags.private_folder))
        memory_limit = flags.memory_limit_gb and int(flags.memory_limit_gb * 2**30)
        judges = open_judges(folder, list(dict.fromkeys(flags.device)), flags.threads, memory_limit)
        for judge in judges:
            stack.callback(judge.close)
        languages = list(dict.fromkeys(flags.language))
        _require_toolchains(languages, [judge.specification for judge in judges])
        manners = Manners(give_way=not (own or flags.no_give_way), hours=hours)
        cached = folder / "cache" if (folder / "cache").is_dir() else cache_folder()  # a judge's fallback
        debris.sweep(cached)
        space, upgrades = Space(cached, folder), Upgrades(judges)

        @contextlib.contextmanager
        def guard() -> Iterator[None]:
            with cache.in_use(cached), space.watching():
                yield

        def hindrance() -> str:
            return space.shortage() or upgrades.pending()

        stations = [WatchedStation(judge, manners, languages, guard, hindrance) for judge in judges]
        for station in stations:
            stack.callback(station.close)
        service = Service(stations, token)
        stops = _stops(own)  # until here a signal simply ends it, even if a driver hangs
        server = service.listen(flags.listen, identity)
        if own:
            silence(2)  # its coordinator reads only why it did not start
        print(f"listening on {flags.listen}", flush=True)
        if not own:
            _introduce(flags, {station.name: station.judge.specification for station in stations})
        if hours:
            _log.info("its hours are: %s", hours)
        threading.Thread(target=cache.keep_trimmed, args=(cached, flags.cache_gb * 2**30), daemon=True).start()
        reopen = functools.partial(open_judges, folder, [each.name for each in stations], flags.threads, memory_limit)
        threading.Thread(target=upgrades.follow, args=(service, stations, reopen), daemon=True).start()
        while not _stopped(stops, 1.0):
            pass
        for station in stations:
            station.draining = True
        delivered = not own and _drain(service, stops, flags.drain_seconds)
        linux.adopt_orphans()
        server.stop(grace=2 if delivered else None).wait()


def _require_toolchains(languages: Sequence[str], devices: Sequence[Device]) -> None:
    for language in languages:
        tools = [tool for device in devices for tool in device.toolchains if tool.language == language]
        if not any(tool.version for tool in tools):
            remedy = f"; install it with: {tools[0].remedy}" if tools else ""
            raise InfrastructureError(f"--language {language}: no device here has its toolchain{remedy}")


def _introduce(flags: argparse.Namespace, devices: dict[str, Device]) -> None:
    for name, device in devices.items():
        _log.info("serving %s, %s", name, device.name)
    for gap in dict.fromkeys(gap for device in devices.values() for gap in device.sandbox_gaps):
        _log.warning("the sandbox has a gap: %s", gap)
    for secret in filter(None, (flags.token_file, flags.tls_key)):
        if os.path.isfile(secret) and secret.stat().st_mode & 0o004:
            _log.warning("other users may be able to read %s; run: chmod 600 %s", secret, secret)


def _stops(when_input_closes: bool) -> queue.SimpleQueue[object]:
    """Gets an item for each request to stop. Unlike an event, it is safe to use in a signal's handler."""
    stops: queue.SimpleQueue[object] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup keeps its meaning
            signal.signal(number, lambda received, _: stops.put(received))
    if when_input_closes:
        threading.Thread(target=lambda: stops.put(os.read(0, 1)), daemon=True).start()
    return stops


def _stopped(stops: queue.SimpleQueue[object], within_s: float) -> bool:
    try:
        stops.get(timeout=within_s)
    except queue.Empty:
        return False
    return True


def _drain(service: "Service", stops: queue.SimpleQueue[object], limit_s: float) -> bool:
    """Returns whether all the work in hand was delivered."""
    _log.info("draining, with %d in hand; a second signal, or %g s, ends it at once", service.in_hand, limit_s)
    deadline = time.monotonic() + limit_s
    while service.in_hand:
        if _stopped(stops, 0.1) or time.monotonic() > deadline:
            _log.info("ending at once, with %d in hand", service.in_hand)
            return False
    return True


def run() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = main()
    orphans.end_all()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # without waiting for cancelled requests


if __name__ == "__main__":
    run()
