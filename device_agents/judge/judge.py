"""The judge of one device: describes tasks, seeds them, and gives each candidate a verdict."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy

from device_agents.baselines import baseline_named
from device_agents.judge import checking, presence, timing, workloads
from device_agents.judge.admission import inadmissible
from device_agents.judge.bench import Bench, TaskTooBig
from device_agents.judge.benches import Benches
from device_agents.judge.builder import first_errors
from device_agents.judge.gate import Gate
from device_agents.judge.harness import HarnessJudge
from device_agents.judge.health import Health
from device_agents.judge.preflight import Preflight, foreign_language, require_toolchains
from device_agents.judge.trial import Trial, extra_shapes, start_baselines
from device_agents.judge.workshop import Workshop
from device_agents.languages import LANGUAGES, languages_in
from device_agents.languages.targets import TARGETS, target_named
from device_agents.native import cpp
from device_agents.records import (
    Depth,
    Device,
    InfrastructureError,
    InputError,
    Job,
    Measurement,
    Reason,
    Task,
    TaskInfo,
)
from device_agents.sandbox.children import Allowance
from device_agents.sandbox.role import Finding

OFFLINE_TARGET = "sm_90"


class Judge:
    """Safe to call from several threads. Builds and checks overlap, and a timing has the device to itself."""

    def __init__(
        self,
        folder: Path,
        backend: str | None = None,
        threads: int | None = None,
        memory_limit: int | None = None,
        index: int = 0,
    ) -> None:
        """`folder` holds scratch files. With no `backend`, a card is used if there is one. `index` is PyTorch's."""
        chosen = presence.named(backend) if backend else presence.preferred()
        presence.require(chosen, index)
        self._workshop = Workshop(folder, chosen, index, threads, memory_limit)
        self._benches = Benches(self._workshop)
        self._health = Health(self._workshop, self._benches)
        self._preflight = Preflight(self._workshop)
        self._by_harness = HarnessJudge(self._workshop)
        self._on_card = not chosen.HOST_MEMORY
        self._company = Gate()  # of the candidates that are on the card at once
        self._rates: dict[str, Any] | None = None
        self._measuring = threading.Lock()

    @property
    def specification(self) -> Device:
        """`device()` without the measured rates. Touches no device."""
        return self._workshop.device

    @property
    def software_files(self) -> list[str]:
        """Once one of these has changed, this judge is out of date."""
        return list(self._workshop.software_files)

    def device(self) -> Device:
        """Its bandwidth and peak are measured on the first call."""
        with self._measuring:
            if self._rates is None:
                with self._workshop.timing():
                    self._rates = self._workshop.scout("measure")
        return dataclasses.replace(
            self.specification,
            bandwidth_gb_s=round(self._rates["bandwidth"][-1][1] / 1e9, 1),
            peak_gflop_s=round(self._rates["peak"]["float32"] / 1e9, 1),
        )

    def neighbours(self) -> list[str]:
        """Other people's processes on this card, in words. Cheap, and opens no context on it."""
        return self._workshop.neighbours()

    def release(self) -> None:
        """Close the idle benches, so that no process of ours holds the card. The next request opens them again."""
        self._benches.close_idle()
        self._by_harness.close()

    @property
    def fault(self) -> str:
        """What the latest health check found. Empty while the device is well."""
        return self._health.fault

    def check_health(self) -> str:
        """Have a new child compute a known answer under a deadline. Sets and returns `fault`."""
        return self._health.check()

    def _roofline_ms(self, bench: Bench) -> float | None:
        """None where there is no measured peak for the task's precision."""
        self.device()
        assert self._rates is not None
        info, ladder = bench.info, self._rates["bandwidth"]
        rates = [max(rate for _, rate in ladder[at:]) for at in range(len(ladder))]
        bandwidth = numpy.interp(math.log(info.bytes_moved or 1), [math.log(size) for size, _ in ladder], rates)
        narrow = bench.settings["allow_tf32"] or any(x.dtype in ("float16", "bfloat16") for x in info.inputs)
        peak = self._rates["peak"].get("float16" if narrow else "float32")
        if info.flops and peak is None:
            return None
        return 1e3 * float(max(info.bytes_moved / bandwidth, info.flops / (peak or 1)))

    @contextlib.contextmanager
    def _bench(self, task: Task) -> Iterator[Bench]:
        """A task is not blamed for a card that is sick, or that someone else has filled."""
        if self.fault and (fault := self.check_health()):
            raise InfrastructureError(fault)
        upsets = self._health.upsets
        try:
            with self._benches.use(task) as bench:
                yield bench
        except (InputError, InfrastructureError) as error:
            if not self.fault:
                self._health.require_well(upsets)
            if isinstance(error, TaskTooBig):
                self._health.require_no_neighbour(Reason.OUT_OF_MEMORY)
            raise

    def describe(self, task: Task) -> TaskInfo:
        """Run the reference. Raises InputError if the task cannot be judged."""
        if task.harness:
            return self._by_harness.describe(task)
        if task.workloads:
            return workloads.describe(self._with_room(task), self.describe)
        with self._bench(task) as bench:
            for variant in extra_shapes(bench):
                with self._benches.use(variant):
                    pass
            return dataclasses.replace(bench.info, roofline_ms=self._roofline_ms(bench))

    def _with_room(self, task: Task) -> Task:
        self._benches.keep_room_for(len(workloads.searched(task)) + workloads.TIMED_HELD_BACK)
        return task

    def prepare(self, task: Task, baselines: tuple[str, ...]) -> TaskInfo:
        """Describe the task, and start and time its baselines."""
        if task.workloads:
            return workloads.describe(self._with_room(task), lambda each: self.prepare(each, baselines))
        info = self.describe(task)
        if task.harness:
            return info
        with self._bench(task) as bench:
            running, notes = start_baselines(bench, baselines)
            effort = timing.EFFORT[Depth.FULL]
            race = timing.race(bench, running["eager"], list(running.values()), effort, timing.decided(effort))
            times = {name: race.latency_ms(contestant) for name, contestant in running.items()}
            return dataclasses.replace(info, baseline_ms=times, warnings=(*info.warnings, *notes))

    def seeds(self, task: Task) -> dict[str, Any]:
        """Under "seeds", pairs of a note and a candidate; under "why_not", the reason if there are none."""
        with ThreadPoolExecutor(1) as background:
            if not self._on_card and cpp.compiler():
                background.submit(self._workshop.builder.precompiled, True)
            return self._draw("seeds", task)

    def starters(self, task: Task) -> dict[str, Any]:
        """Like `seeds`, from the templates."""
        return self._draw("starters", task)

    def _draw(self, kind: str, task: Task) -> dict[str, Any]:
        largest_first = sorted(workloads.searched(task), key=lambda each: -each.bulk)
        task, *others = [task.at(each) for each in largest_first] or [task]
        sources: dict[str, Any] = {"source": task.source, "other_sizes": [each.source for each in others]}
        with self._bench(task) as bench:
            upsets = self._health.upsets
            try:
                found = self._workshop.scout(kind, allow_tf32=bench.settings["allow_tf32"], **sources)
                return {"seeds": found, "why_not": ""}
            except InfrastructureError as error:
                self._health.require_well(upsets)
                return {"seeds": [], "why_not": str(error).partition("\n")[0].rpartition("NoSeedError: ")[2][:300]}

    def build(self, task: Task, source: str, target: str, timeout_s: float) -> Measurement:
        """Compile a candidate for `target` and check it against that target's limits. No device is used."""
        chosen = target_named(target)
        if problem := inadmissible(source):
            return Measurement(Reason.INVALID, problem)
        if language := foreign_language(source, chosen.backend):
            return Measurement(Reason.INVALID, f"{chosen.name} does not run {language.label}")
        try:
            kernels = self._preflight.rehearse(task, source, chosen.name, Allowance(timeout_s))
        except Finding as finding:
            return _rejection(finding, Depth.SCREEN)
        if not kernels:
            return Measurement(Reason.NO_KERNEL, f"it has no kernel of its own to build for {chosen.name}")
        note = f"It was only compiled for {chosen.name}: it was neither run nor timed."
        return Measurement(Reason.OK, notes=(note,), evidence={"target": chosen.name, "kernels": kernels})

    def evaluate(self, job: Job) -> Measurement:
        """A candidate's failure is the result. Raises only for a fault of the task or of the agent."""
        if job.task.harness:
            return self._by_harness.evaluate(job)
        if job.task.workloads:
            self._with_room(job.task)
            return workloads.evaluate(job, self.evaluate, self.describe)
        source, device = job.candidate.source, self.specification
        if problem := inadmissible(source):
            return Measurement(Reason.INVALID, problem, job.depth)
        languages = () if baseline_named(job.task, source) else languages_in(source)
        interpreted = not self._on_card and "triton" in languages
        if languages and (language := foreign_language(source, device.backend, ("triton",) * interpreted)):
            examples = [t.name for t in TARGETS.values() if t.backend in LANGUAGES[language.name].backends]
            hint = f"; to compile it with no device, use eval --target {examples[0]} or the like" if examples else ""
            return Measurement(Reason.INVALID, f"{device.name} does not run {language.label}{hint}", job.depth)
        require_toolchains(languages, device)
        try:
            if interpreted:
                return self._interpret(job)
            kernels = self._preflight.clear(job) if languages and device.isa in TARGETS else []
            measured = self._measure(job)
        except Finding as finding:
            return _rejection(finding, job.depth)
        return dataclasses.replace(measured, evidence=measured.evidence | ({"kernels": kernels} if kernels else {}))

    def _measure(self, job: Job) -> Measurement:
        excuse = functools.partial(self._health.excuse, upsets=self._health.upsets)

        def attempt() -> Measurement:
            with self._bench(job.task) as bench:
                return Trial(self._benches, bench, self._roofline_ms, excuse).measure(job)

        try:
            try:
                with self._company.shared():
                    return attempt()
            except Finding as finding:
                if not self._on_card or finding.reason is not Reason.OUT_OF_MEMORY:
                    raise
            # Other candidates, or idle benches, may have had the memory.
            with self._company.alone():
                self.release()
                return attempt()
        except Finding as finding:
            excuse(finding)
            raise

    def _interpret(self, job: Job) -> Measurement:
        """Triton with no card: compile it for one, and check it in the interpreter, whose times mean nothing."""
        source, allowance = job.candidate.source, Allowance(job.timeout_s)
        with self._bench(job.task) as bench:
            kernels, built = [], f"compiled for {OFFLINE_TARGET} and "
            try:
                kernels = self._preflight.rehearse(job.task, source, OFFLINE_TARGET, allowance)
            except Finding as finding:
                if finding.reason is not Reason.RUNTIME_ERROR:
                    raise
                built = ""  # its launches may depend on values, which a rehearsal does not have
            with bench.temporary(source, allowance, "interpret") as contestant:
                checked = checking.check(bench, contestant, job.depth, repeat=False)
                own_kernel = bool(contestant.call("has_native_code"))
        if not own_kernel and not job.candidate.library_only:
            raise Finding(Reason.NO_KERNEL, "it launches no Triton kernel")
        note = f"With no card, it was {built}checked in Triton's interpreter, but not timed."
        evidence = {"checked_calls": checked.calls, "cases": checked.cases, "kernels": kernels}
        return Measurement(Reason.OK, depth=job.depth, own_kernel=own_kernel, notes=(note,), evidence=evidence)

    def line_up(self, job: Job) -> Measurement:
        """Time an accepted candidate, its rivals and the baselines in one race, which gives every ratio.

        The timed calls are checked, so it may yet be rejected. A rival that fails is left out, with a note.
        """
        if job.task.harness:
            raise InputError(f"{job.task.name} is timed by its own harness, which races nothing")
        if job.task.workloads:
            self._with_room(job.task)
            return workloads.evaluate(job, self.line_up, self.describe)
        excuse = functools.partial(self._health.excuse, upsets=self._health.upsets)
        try:
            with self._company.shared(), self._bench(job.task) as bench:
                return Trial(self._benches, bench, self._roofline_ms, excuse).line_up(job)
        except Finding as finding:
            excuse(finding)
            return _rejection(finding, job.depth)

    def time_together(
        self, task: Task, sources: list[str], baselines: tuple[str, ...], timeout_s: float
    ) -> list[Measurement | None]:
        """Time accepted candidates in one race, so that the machine's pace is the same for all of them.

        The timed calls are checked, so one may yet be rejected. Those for which there is no room get None.
        """
        if task.harness or task.workloads:
            return [None] * len(sources)
        excuse = functools.partial(self._health.excuse, upsets=self._health.upsets)
        with self._bench(task) as bench:
            return Trial(self._benches, bench, self._roofline_ms, excuse).time_together(sources, baselines, timeout_s)

    def close(self) -> None:
        self._benches.close()
        self._by_harness.close()
        self._workshop.nursery.close()
        self._workshop.builder.close()


def _rejection(finding: Finding, depth: Depth) -> Measurement:
    built = finding.reason is Reason.COMPILE_ERROR
    return Measurement(finding.reason, first_errors(finding.message) if built else finding.message, depth)
