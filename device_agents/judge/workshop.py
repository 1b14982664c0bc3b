"""One device, opened: what starts children on it, says who may use it when, and sees who else does."""

import contextlib
import dataclasses
import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from device_agents.daemon import cache
from device_agents.devices import Backend, tenants
from device_agents.judge.builder import Builder, require_room
from device_agents.judge.gate import Gate
from device_agents.native import core
from device_agents.records import Device, InfrastructureError, from_plain
from device_agents.sandbox import children, procfs
from device_agents.sandbox.children import Allowance, Child, Nursery
from device_agents.sandbox.role import Finding, python_command

TRUSTED_TIMEOUT_S = 3600.0
LONGEST_WAIT_S = 60.0  # for another agent's timing, which may have been suspended halfway
_LINGER_S = 2.0  # a driver lists a process for a moment after its end
_PRELOAD = ("torch", "torch._dynamo", *(f"device_agents.judge.{role}" for role in ("referee", "worker", "rehearser")))

_holders: dict[str, dict[Child, float]] = {}  # by card: our children on it, and when each was found closed
_holders_lock = threading.Lock()


class Workshop:
    """What every bench on one device shares."""

    def __init__(
        self, folder: Path, backend: Backend, index: int, threads: int | None, memory_limit: int | None
    ) -> None:
        """Raises InfrastructureError if the device cannot be used from the sandbox."""
        self.backend, self.memory_limit = backend, memory_limit
        self._cache = core.cache_folder()
        try:
            (self._cache / "inductor").mkdir(parents=True, exist_ok=True)
        except OSError:
            self._cache = folder / "cache"
            (self._cache / "inductor").mkdir(parents=True, exist_ok=True)
        environment = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)) if threads else {}
        # Some runtimes read their list of visible cards as they are loaded, so it is set before torch is imported.
        self.nursery = Nursery(folder, _PRELOAD, environment | backend.only(index))
        self.builder = Builder(self.nursery, self._cache)
        self._gate, self._identity, self._command = Gate(), "", list[str]()
        try:
            found, self._identity, self.software_files, gaps = self._discover()
        except BaseException:
            self.nursery.close()
            raise
        self.device = dataclasses.replace(from_plain(Device, found), sandbox_gaps=tuple(gaps), index=index)

    def _discover(self) -> Any:
        try:
            return self.scout("discover")
        except InfrastructureError:
            if self.backend.HOST_MEMORY:
                raise
        # If importing torch woke the card's runtime, no fork can use it, and each child must start afresh.
        self._command = python_command("device_agents.sandbox.role:main")
        try:
            return self.scout("discover")
        except InfrastructureError as error:
            lines = str(error).splitlines()
            cause = " ".join(lines[:1] + (lines[-1:] if "Its last output:" in lines else []))
            raise InfrastructureError(
                f'the "{self.backend.NAME}" card does not start in the sandbox: {cause}. To go without it, choose "cpu"'
            ) from None

    def spawn(self, role: str, memory_bytes: int, shares_cache: bool = False, **limits: Any) -> Child:
        """Only a child that runs the task and no candidate may share Inductor's work with the next one."""
        if shares_cache:
            (self._cache / "inductor").mkdir(parents=True, exist_ok=True)  # someone may have cleared the cache
            shared = str(self._cache / "inductor")
            environment = limits.get("environment", {}) | {"TORCHINDUCTOR_CACHE_DIR": shared, "TMPDIR": shared}
            limits |= {"writable": (shared,), "environment": environment}
        limits.setdefault("limit_address_space", self.backend.HOST_MEMORY)
        limits.setdefault("command", self._command)
        limits["readable"] = (*limits.get("readable", ()), *self.backend.READABLE)
        limits["device_files"] = (*limits.get("device_files", ()), *self.backend.device_files())
        child = self.nursery.spawn(f"device_agents.judge.{role}", memory_bytes, **limits)
        if not self.backend.HOST_MEMORY:
            self._our_holders(child)
        return child

    def scout(self, call: str, timeout_s: float = TRUSTED_TIMEOUT_S, **arguments: Any) -> Any:
        """Ask a new scout. Raises InfrastructureError if it fails."""
        memory_bytes = procfs.available_memory()
        with self.using(), contextlib.closing(self.spawn("scout", memory_bytes, shares_cache=True)) as scout:
            try:
                answer = scout.call(call, Allowance(timeout_s), backend=self.backend.NAME, **arguments)
            except Finding as finding:
                self.require_room(finding)
                raise InfrastructureError(finding.message) from None
            return [*answer, scout.gaps] if call == "discover" else answer

    def require_room(self, finding: Finding) -> None:
        """Raise OSError if a child says that the disk was full. Never for one that ran a candidate."""
        require_room(finding.message, self._cache)

    def condemn_inductor_cache(self) -> None:
        cache.condemn(self._cache)

    def using(self) -> contextlib.AbstractContextManager[None]:
        """Around each call to a child that may put work on the device."""
        return contextlib.nullcontext() if self.backend.HOST_MEMORY else self._gate.shared()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Have the device alone. Freezing a process does not stop its work on a card, so that is waited for."""
        with self._gate.alone(), self.nursery.floor.exclusive(), contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # a cache that cannot lock costs only the turn-taking
                path = self._cache / "locks" / core.cache_key(socket.gethostname(), self._identity)
                path.parent.mkdir(exist_ok=True)
                _lock(stack.enter_context(path.open("a")).fileno())
            yield

    def neighbours(self) -> list[str]:
        if self.backend.HOST_MEMORY:
            return []
        # Children start and end while the driver is asked, so ours are noted both before and after.
        family, holders = set(procfs.family(os.getpid())), self._our_holders()
        listed = self.backend.tenants(self._identity)
        holders |= self._our_holders()
        family |= {*procfs.family(os.getpid()), *(child.pid for child in holders)}
        return tenants.strangers(listed, family, len(holders))

    def _our_holders(self, *newcomers: Child) -> set[Child]:
        now = time.monotonic()
        with _holders_lock:
            known = _holders.get(self._identity, {}) | dict.fromkeys(newcomers, 0.0)
            ends = {child: ended or (now if child.closed else 0.0) for child, ended in known.items()}
            _holders[self._identity] = {child: at for child, at in ends.items() if not at or now < at + _LINGER_S}
            return set(_holders[self._identity])


def _lock(fd: int) -> None:
    """Wait for other agents of this user to finish timing on the same device, but not for ever."""
    until = time.monotonic() + LONGEST_WAIT_S
    while time.monotonic() < until:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if (event := children.cancelled.get()) and event.is_set():
            raise children.Cancelled
        time.sleep(0.01)
