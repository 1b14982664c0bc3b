"""Judge a user's own code by their own commands. The sandbox, the turn-taking and the statistics are still ours."""

import contextlib
import math
import random
import re
import threading
import time
from collections.abc import Iterator

from device_agents.baselines import ORIGINAL
from device_agents.declarations import Harness
from device_agents.judge import statistics
from device_agents.judge.workshop import Workshop
from device_agents.languages import clip
from device_agents.records import (
    YOUR_HARNESS,
    Depth,
    InfrastructureError,
    InputError,
    Job,
    Measurement,
    Reason,
    Task,
    TaskInfo,
)
from device_agents.sandbox import procfs
from device_agents.sandbox.children import Allowance, Child
from device_agents.sandbox.role import Finding

_NOTE = f"It was judged by {YOUR_HARNESS}, and not by kernelfarm's own checks."
_STATED = re.compile(r"^[ \t]*time_ms[ \t]*[:=][ \t]*(\d+\.?\d*(?:e[-+]?\d+)?)[ \t]*(?:ms)?\s*$", re.I | re.MULTILINE)
_ROUNDS = {Depth.SCREEN: (4, 5.0), Depth.FULL: (16, 30.0), Depth.CONFIRM: (30, 60.0)}  # at most, and seconds
_FEWEST_ROUNDS = 4
_KEPT_BUILT = 4
_ORIGINAL_S = 1800.0
_VISIBLE_SHARE = 0.2

_Sample = tuple[float, float]  # milliseconds: the time that counts, and the whole command's


def _harness(task: Task) -> Harness:
    assert task.harness is not None
    return task.harness


class HarnessJudge:
    def __init__(self, workshop: Workshop) -> None:
        self._workshop, self._lock = workshop, threading.Lock()
        self._built: list[tuple[tuple[str, str], Child]] = []
        self._states_its_time: dict[str, bool] = {}  # by task

    def describe(self, task: Task) -> TaskInfo:
        """Raises InputError unless the file passes its own harness as it is."""
        harness = _harness(task)
        try:
            with self._project(task, harness.source, _ORIGINAL_S) as child, self._workshop.timing():
                output = _run(child, "timing", harness.timing, Allowance(_ORIGINAL_S))
                self._states_its_time[task.id] = bool(_STATED.search(output))
                ms, _ = self._time(task, child, _ORIGINAL_S)
        except Finding as finding:
            raise InputError(
                f"{harness.file} does not pass its own harness in the sandbox, which has only "
                f"{', '.join([harness.file, *harness.files])} and no network: {finding}"
            ) from None
        return TaskInfo((), (), baseline_ms={ORIGINAL: ms}, warnings=(f"Results are judged by {YOUR_HARNESS}.",))

    def evaluate(self, job: Job) -> Measurement:
        task, source, original = job.task, job.candidate.source, _harness(job.task).source
        if trespass := _harness(task).trespass(source):
            return Measurement(Reason.INVALID, trespass, job.depth)
        if task.id not in self._states_its_time:
            try:
                self.describe(task)
            except InputError as error:  # it passed when the run began
                raise InfrastructureError(str(error)) from None
        try:
            with contextlib.ExitStack() as stack:
                fresh = job.depth is Depth.CONFIRM
                runners = {source: stack.enter_context(self._project(task, source, job.timeout_s, fresh))}
                for other in {original, *(rival.source for rival in job.rivals.values())} - {source}:
                    with self._not_the_candidates_fault(task, other):
                        runners[other] = stack.enter_context(self._project(task, other, _ORIGINAL_S))
                samples = self._race(job, runners)
            _require_a_visible_saving(samples[original], samples[source])
        except Finding as finding:
            return Measurement(finding.reason, finding.message, job.depth)
        times = {other: [ms for ms, _ in each] for other, each in samples.items()}
        over = {other: statistics.ratio(theirs, times[source]) for other, theirs in times.items()}
        return Measurement(
            Reason.OK,
            depth=job.depth,
            latency_ms=statistics.typical(times[source]),
            speedup={ORIGINAL: over[original]},
            versus={key: over[rival.source] for key, rival in job.rivals.items() if rival.source in over},
            own_kernel=source != original,
            notes=(_NOTE,),
            evidence={"judged_by": YOUR_HARNESS, "rounds": len(times[source])},
        )

    @contextlib.contextmanager
    def _not_the_candidates_fault(self, task: Task, source: str) -> Iterator[None]:
        """A rival that fails drops out."""
        try:
            yield
        except Finding as finding:
            if source == _harness(task).source:
                raise InfrastructureError(f"{_harness(task).file} itself failed its harness: {finding}") from None

    def _race(self, job: Job, runners: dict[str, Child]) -> dict[str, list[_Sample]]:
        (most, seconds), subject = _ROUNDS[job.depth], job.candidate.source
        times: dict[str, list[_Sample]] = {source: [] for source in runners}
        with self._workshop.timing():
            until = time.monotonic() + seconds
            while (rounds := len(times[subject])) < _FEWEST_ROUNDS or (rounds < most and time.monotonic() < until):
                for source in random.sample([*times], len(times)):
                    excuse = self._not_the_candidates_fault(job.task, source)
                    timeout_s = _ORIGINAL_S if source == _harness(job.task).source else job.timeout_s
                    with contextlib.nullcontext() if source == subject else excuse:
                        times[source].append(self._time(job.task, runners[source], timeout_s))
                times = {source: each for source, each in times.items() if len(each) > rounds}
        return times

    def _time(self, task: Task, child: Child, timeout_s: float) -> _Sample:
        """Its time is the one that the command states, if the original's does. Otherwise all that it takes."""
        child.call("clear_results", Allowance(timeout_s))
        stated = _STATED.findall(_run(child, "timing", _harness(task).timing, Allowance(timeout_s)))
        outside_ms = child.round_trip_ns / 1e6
        if not self._states_its_time[task.id]:
            return outside_ms, outside_ms
        if len(stated) != 1 or not 0 < (ms := float(stated[0])) <= outside_ms or not math.isfinite(ms):
            raise Finding(
                Reason.FALSE_TIMING,
                f"the timing command must print one `time_ms:` line, above zero and within the {outside_ms:.0f} ms "
                f"that it took; it gave {', '.join(stated[:5]) or 'none'}",
            )
        return ms, outside_ms

    @contextlib.contextmanager
    def _project(self, task: Task, source: str, timeout_s: float, fresh: bool = False) -> Iterator[Child]:
        """A copy of the project with `source` in it, built and tested. It is kept if all goes well."""
        key, harness, workshop = (task.id, source), _harness(task), self._workshop
        with self._lock:
            at = next((at for at, (theirs, _) in enumerate(self._built) if theirs == key and not fresh), None)
            known = None if at is None else self._built.pop(at)[1]
        memory = workshop.memory_limit or procfs.available_memory()
        child = known or workshop.spawn("commander", memory, limit_address_space=False)
        try:
            if not known:
                allowance = Allowance(timeout_s)
                with workshop.using():
                    child.call("unpack", allowance, files=harness.files | {harness.file: source})
                    _run(child, "build", harness.build, allowance)
                    child.call("note_the_build", allowance)
                    _run(child, "test", harness.test, allowance)
            yield child
        except BaseException:
            child.close()
            raise
        with self._lock:
            self._built += [] if child.closed else [(key, child)]
        self.close(keep=_KEPT_BUILT)

    def close(self, keep: int = 0) -> None:
        with self._lock:
            surplus = [self._built.pop(0) for _ in range(len(self._built) - keep)]
        for _, child in surplus:
            child.close()


def _require_a_visible_saving(theirs: list[_Sample], ours: list[_Sample]) -> None:
    """Where the stated saving is a large share of the command, at least half of it must show from outside."""
    (before, whole_before), (after, whole_after) = (zip(*each, strict=True) for each in (theirs, ours))
    saved, whole = statistics.typical(before) - statistics.typical(after), statistics.typical(whole_before)
    if saved > _VISIBLE_SHARE * whole and statistics.ratio(whole_before, whole_after).high < whole / (
        whole - saved / 2
    ):
        raise Finding(
            Reason.FALSE_TIMING,
            f"it states a saving of {saved:.3g} ms, but the command takes {statistics.typical(whole_after):.3g} ms, "
            f"and the original's {whole:.3g} ms",
        )


def _run(child: Child, stage: str, command: str, allowance: Allowance) -> str:
    """What it printed. Raises `Finding` if it fails."""
    done = child.call("run", allowance, command=command)
    if not isinstance(done, dict):
        raise Finding(Reason.RUNTIME_ERROR, f"the {stage} command upset the process that ran it")
    if status := done.get("status", 1):
        reason = {"build": Reason.COMPILE_ERROR, "test": Reason.WRONG_RESULT}.get(stage, Reason.RUNTIME_ERROR)
        raise Finding(reason, f"the {stage} command exited with {status}:\n{clip(str(done.get('output')), 3500)}")
    return str(done.get("output"))
