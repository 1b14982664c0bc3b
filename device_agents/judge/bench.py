"""One task, set up for judging: its referee, its baselines, and the workers that are loaded for it."""

import contextlib
import fcntl
import functools
import itertools
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from device_agents.baselines import AUTOTUNE, BASELINES, LABELS, baseline_source
from device_agents.judge import runtimes
from device_agents.judge.workshop import TRUSTED_TIMEOUT_S, Workshop
from device_agents.records import InfrastructureError, InputError, Reason, Task, TaskInfo, from_plain
from device_agents.sandbox import procfs
from device_agents.sandbox.children import Allowance, Child
from device_agents.sandbox.role import Finding

_CANARY_S = 60.0
_MAX_VISITS = 200  # then a worker is replaced, so that leaks end and the referee's cached samples stay few


class TaskTooBig(InputError):
    """It does not fit in the memory that is free."""


@dataclass(eq=False)
class Contestant:
    """A worker with a candidate or a baseline loaded."""

    workshop: Workshop
    source: str
    child: Child
    key: int
    allowance: Allowance
    trusted: bool = False
    weights: str | None = None
    renamed: dict[str, str] = field(default_factory=dict)
    visits: int = 0
    call_s: float = 0.0  # the latest call, or batch of calls
    load_s: float = 0.0
    may_build: bool = True
    profile: dict[str, Any] | None = None  # the evidence of where its time goes, once that has been asked for

    def call(self, name: str, **arguments: Any) -> Any:
        if self.trusted:
            self.allowance = Allowance(TRUSTED_TIMEOUT_S)
        with self.workshop.using():
            return self.child.call(name, self.allowance, **arguments)


class Bench:
    def __init__(self, workshop: Workshop, task: Task) -> None:
        """Raises InputError if the task does not run, cannot be judged, or does not fit."""
        self.workshop, self.task = workshop, task
        self.lock = threading.RLock()  # the referee's. A timing takes it first, and the floor second
        self._init_seed = secrets.randbits(31)
        self._keys = itertools.count()
        self._gone: list[int] = []
        self._first_ms: dict[str, float] = {}
        self._idle: list[Contestant] = []
        self._idle_lock = threading.Lock()
        self._baselines: dict[str, Contestant | str] = {}  # a worker, or why there cannot be one
        self._baseline_locks = {name: threading.Lock() for name in (*BASELINES, AUTOTUNE)}
        available = procfs.available_memory()
        self._referee = workshop.spawn("referee", available)
        try:
            with workshop.using():
                opened = self._referee.call(
                    "open",
                    Allowance(TRUSTED_TIMEOUT_S),
                    source=task.source,
                    backend=workshop.backend.NAME,
                    secret=secrets.token_hex(16),
                    init_seed=self._init_seed,
                    memory_bytes=available,
                )
        except Finding as finding:
            self._referee.close()
            raise _task_fault(task, finding) from None
        self._referee.shared = True
        self.info = from_plain(TaskInfo, opened["info"])
        self.layout: dict[str, Any] = opened["layout"]
        self.settings: dict[str, Any] = opened["settings"]
        self.memory_cap = workshop.memory_limit or min(available, max(6 << 30, 2 * opened["needed"]))
        self.room_for_workers = available // (opened["needed"] // 2 + (256 << 20))
        self.reads_memory = workshop.backend.HOST_MEMORY and self._referee.memory_is_readable()

    @property
    def broken(self) -> bool:
        return self._referee.closed

    def referee(self, name: str, fds: Sequence[int] = (), **arguments: Any) -> Any:
        with self.lock, self.workshop.using():
            try:
                return self._referee.call(name, Allowance(TRUSTED_TIMEOUT_S), fds, **arguments)
            except Finding as finding:
                self._referee.close()
                raise InfrastructureError(f"the reference of {self.task.name} failed: {finding}") from None

    def load(
        self, source: str, allowance: Allowance, mode: str = "run", trusted: bool = False, **limits: Any
    ) -> Contestant:
        """Start a new worker. Raises `Finding` if the candidate does not load."""
        limits = runtimes.needs(source, self.workshop.backend.NAME) | limits
        child = self.workshop.spawn("worker", self.memory_cap, **{"shares_cache": trusted} | limits)
        contestant = Contestant(self.workshop, source, child, next(self._keys), allowance, trusted)
        child.on_request = functools.partial(self._build_for, contestant)
        # The seals keep a worker from shrinking the arena under the referee.
        arena = os.memfd_create("arena", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
        try:
            os.ftruncate(arena, self.layout["size"])
            fcntl.fcntl(arena, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            contestant.call(
                "load",
                task=self.task.source,
                source=source,
                backend=self.workshop.backend.NAME,
                init_seed=self._init_seed,
                settings=self.settings,
                mode=mode,
            )
            with self._idle_lock:
                gone, self._gone = self._gone, []
            self.referee("detach", keys=gone)
            self.referee("attach", [arena], key=contestant.key)
            renamed = contestant.call("attach", fds=[arena], layout=self.layout)
            contestant.renamed = {str(k): str(v) for k, v in renamed.items()} if isinstance(renamed, dict) else {}
        except BaseException:
            self.dismiss(contestant)
            raise
        finally:
            os.close(arena)
        return contestant

    def _build_for(self, contestant: Contestant, request: Any, allowance: Allowance) -> dict[str, Any]:
        if not contestant.may_build:
            return {"error": "error: a kernel was built during timing; load it once, when the file is imported"}
        return self.workshop.builder.serve(request, allowance)

    def drift(self, baseline_ms: dict[str, float], steady: bool) -> float:
        """The factor that takes a time from this race to the machine's pace in the first `steady` one.

        A shared machine's pace wanders by tens of percent within minutes, and the baselines show by how much.
        """
        if steady:
            self._first_ms = baseline_ms | self._first_ms
        return geometric_mean([self._first_ms.get(name, ms) / ms for name, ms in baseline_ms.items()])

    def use_weights(self, contestant: Contestant, weights: str) -> None:
        if contestant.weights != weights and self.info.weights:
            self.referee("put_weights", key=contestant.key, weights=weights)
            contestant.call("take_weights")
        contestant.weights = weights

    def warm_up(self, contestant: Contestant) -> None:
        """Make the first call, in which a worker may compile, without holding up anyone else."""
        self.use_weights(contestant, "first")
        self.referee("put_case", key=contestant.key, recipe=["own", "first", "first"])
        contestant.call("check", watched=False, linger=False)

    def baseline(self, name: str) -> Contestant | str:
        """Its worker, or the reason why it does not run on this task."""
        with self._baseline_locks[name]:
            known = self._baselines.get(name)
            if known is None or (isinstance(known, Contestant) and known.child.closed):
                known = self._baselines[name] = self._start_baseline(name)
            return known

    def _start_baseline(self, name: str) -> Contestant | str:
        try:
            try:
                return self._load_baseline(name, shares_cache=True)
            except Finding as finding:
                if name == "eager" or finding.reason is Reason.OUT_OF_MEMORY:
                    raise
            # A torn file in Inductor's cache must not pass for a task that does not compile.
            contestant = self._load_baseline(name, shares_cache=False)
            self.workshop.condemn_inductor_cache()
            return contestant
        except Finding as finding:
            if name == "eager" or (name != AUTOTUNE and finding.reason in (Reason.CRASH, Reason.OUT_OF_MEMORY)):
                raise InfrastructureError(f"the {LABELS[name]} baseline failed: {finding}") from None
            self.referee("look_at_canary")  # a sick card must not pass for a task that does not compile
            return finding.message.partition("\n")[0][:300]

    def _load_baseline(self, name: str, shares_cache: bool) -> Contestant:
        source, contestant = baseline_source(self.task, name), None
        try:
            contestant = self.load(source, Allowance(TRUSTED_TIMEOUT_S), trusted=True, shares_cache=shares_cache)
            self.warm_up(contestant)
        except BaseException as error:
            if contestant:
                self.dismiss(contestant)
            if isinstance(error, Finding):
                self.workshop.require_room(error)
            raise
        contestant.child.shared = True
        return contestant

    @contextlib.contextmanager
    def borrow(self, source: str, allowance: Allowance, fresh: bool = False) -> Iterator[Contestant]:
        """A worker for `source`: an idle one that has it loaded, unless `fresh`. It is kept if all goes well."""
        with self._idle_lock:
            found = next((idle for idle in self._idle if idle.source == source and not fresh), None)
            if found:
                self._idle.remove(found)
                found.allowance = allowance
        contestant = found or self.load(source, allowance)
        contestant.load_s = contestant.load_s or allowance.total_s - allowance.left_s
        try:
            yield contestant
        except BaseException:
            self.dismiss(contestant)
            raise
        with self._idle_lock:
            worn = [contestant] if contestant.child.closed or contestant.visits > _MAX_VISITS else []
            self._idle += [] if worn else [contestant]
            while len(self._idle) > self.workshop.backend.IDLE_WORKERS:
                worn.append(self._idle.pop(0))
        for old in worn:
            self.dismiss(old)

    @contextlib.contextmanager
    def temporary(self, source: str, allowance: Allowance, mode: str) -> Iterator[Contestant]:
        contestant = self.load(source, allowance, mode)
        try:
            yield contestant
        finally:
            self.dismiss(contestant)

    def dismiss(self, contestant: Contestant) -> None:
        contestant.child.close()
        with self._idle_lock:
            self._gone.append(contestant.key)

    def replace_spoilt(self) -> bool:
        """End each resting process that can no longer use the device. Returns whether there was one."""
        with self._idle_lock:
            idle, self._idle = self._idle, []
        for contestant in idle:  # a candidate's word for its own health is worth nothing
            self.dismiss(contestant)
        spoilt = False
        with self.lock, self.workshop.using():
            baselines = [each.child for each in list(self._baselines.values()) if isinstance(each, Contestant)]
            for child in (child for child in (self._referee, *baselines) if not child.closed):
                try:
                    child.call("look_at_canary", Allowance(_CANARY_S))
                except Finding:
                    child.close()
                    spoilt = True
        return spoilt

    def close(self) -> None:
        for contestant in (*self._idle, *self._baselines.values()):
            if isinstance(contestant, Contestant):
                contestant.child.close()
        self._referee.close()


def _task_fault(task: Task, finding: Finding) -> InputError:
    if finding.reason is Reason.INVALID:
        return (TaskTooBig if "GiB of memory" in finding.message else InputError)(f"{task.name}: {finding}")
    if finding.reason is Reason.OUT_OF_MEMORY:
        remedy = "make its sizes smaller with --set NAME=VALUE"
        return TaskTooBig(f"{task.name} does not fit in memory; {remedy}. {finding}")
    return InputError(f"{task.name}: the reference does not run: {finding}")
