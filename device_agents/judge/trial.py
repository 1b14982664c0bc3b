"""One candidate on its task's bench: the checks, the races, and the figures that come of them."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from device_agents import parsing
from device_agents.baselines import AUTOTUNE, LABELS, baseline_named
from device_agents.constants import with_constants
from device_agents.devices.tools import Counters
from device_agents.judge import checking, instruments, sanitizers, timing
from device_agents.judge.bench import Bench, Contestant
from device_agents.judge.benches import Benches
from device_agents.records import Depth, InfrastructureError, InputError, Job, Measurement, Ratio, Reason, Task
from device_agents.sandbox.children import Allowance
from device_agents.sandbox.role import Finding

_LARGEST_RACE = 24
_LINE_UP_S = 1.5  # for each contestant
_SECOND_LOOK_SHARE = 1.1  # the roofline is itself a measurement


@dataclasses.dataclass(frozen=True)
class Trial:
    """`excuse` is given each failure of a rival, and raises if that was the device's doing."""

    benches: Benches
    bench: Bench
    roofline_ms: Callable[[Bench], float | None]
    excuse: Callable[[Finding], None]

    def measure(self, job: Job) -> Measurement:
        """Raises `Finding` for a rejection."""
        bench, allowance = self.bench, Allowance(job.timeout_s)
        with self._contestant(job.candidate.source, allowance, fresh=job.depth is Depth.CONFIRM) as subject:
            own_kernel, evidence = self._check(job, subject, allowance)
            baselines, notes = start_baselines(bench, job.baselines)
            # A screen is one quick race. Otherwise the figures come from a race of their own, so that they owe
            # nothing to the luck that picked a winner.
            screening = job.depth is Depth.SCREEN
            race, versus = self._compare(job, subject, list(baselines.values()) if screening else [])
            lost = bool(versus) and len(versus) == len(job.rivals) and not any(r.is_gain for r in versus.values())
            if race is None or not screening:
                effort = timing.FOR_A_LOSER if lost else timing.EFFORT[job.depth]
                race = timing.race(bench, subject, list(baselines.values()), effort, timing.settled(effort))
            timed = self._figures(race, baselines, job.depth, rough=screening or lost)
            if not screening and (others := bench.workshop.neighbours()):
                timed.evidence["busy_machine"] = True
                notes.append(f"The card was shared with {', '.join(others)}, so its times may be off.")
            if (timed.roofline_share or 0) > _SECOND_LOOK_SHARE and not screening and not lost:
                evidence["checked_calls"] += checking.check(bench, subject, Depth.CONFIRM, repeat=False).calls
                notes.append("It is faster than the roofline, so it was checked again on new inputs, and is right.")
            if job.depth is Depth.CONFIRM:
                sanitize = sanitizers.sanitize if bench.workshop.backend.HOST_MEMORY else instruments.sanitize
                evidence["sanitizer"] = sanitize(bench, subject.source, job.timeout_s)
            evidence |= instruments.breakdown(bench, subject, timed.evidence["raw_latency_ms"], own_kernel)
            if job.profile:
                counters, why_none = instruments.profile(bench, subject.source, job.timeout_s)
                evidence |= {"counters": counters} if counters else {}
                notes += [] if counters else [f"There are no hardware counters: {why_none}."]
                if counters and bench.workshop.backend.HOST_MEMORY and not _counts_cycles(counters):
                    notes.append("This system does not count cycles, instructions or cache misses.")
            return dataclasses.replace(
                timed,
                versus=versus,
                own_kernel=own_kernel,
                notes=(*notes, *timed.notes),
                evidence=evidence | timed.evidence,
            )

    def _check(self, job: Job, subject: Contestant, allowance: Allowance) -> tuple[bool, dict[str, Any]]:
        """All that comes before the clock. Returns whether it has a kernel of its own, and the evidence."""
        checked = checking.check(self.bench, subject, job.depth)
        evidence: dict[str, Any] = {"checked_calls": checked.calls, "cases": checked.cases}
        if subject.trusted:
            return False, evidence
        missing = checking.missing_kernel(self.bench, subject, job.depth)
        if missing and not job.candidate.library_only:
            raise Finding(Reason.NO_KERNEL, missing)
        if kernels := instruments.resource_use(subject.call("resource_use"), self.bench.workshop.device.isa):
            evidence["kernels"] = kernels
        if job.depth is not Depth.SCREEN:
            evidence |= self._check_extra_shapes(job, allowance)
        elif "compile(" in subject.source:
            self.bench.warm_up(subject)  # a screen's checks do not start torch.compile, and a race should not
        evidence["load_s"] = round(subject.load_s, 2)
        return not missing, evidence | ({"renamed_weights": subject.renamed} if subject.renamed else {})

    def _check_extra_shapes(self, job: Job, allowance: Allowance) -> dict[str, Any]:
        shapes = self.bench.settings["extra_shapes"]
        for values, task in zip(shapes, extra_shapes(self.bench), strict=True):
            try:
                with self.benches.use(task) as other, other.borrow(job.candidate.source, allowance) as contestant:
                    checking.check(other, contestant, Depth.FULL, repeat=False)
            except Finding as finding:
                raise Finding(finding.reason, f"With the sizes {values}: {finding.message}") from None
        return {"extra_shapes": shapes} if shapes else {}

    def _compare(
        self, job: Job, subject: Contestant, also: list[Contestant]
    ) -> tuple[timing.Race | None, dict[str, Ratio]]:
        """Race the job's rivals, if it has any. One that no longer runs is left out of the result."""
        loaded: dict[str, Contestant] = {}
        with contextlib.ExitStack() as stack:
            for source in dict.fromkeys(rival.source for rival in job.rivals.values()):
                try:
                    rival = stack.enter_context(self._contestant(source, Allowance(job.timeout_s)))
                    if rival.weights is None:
                        self.bench.warm_up(rival)
                    loaded[source] = rival
                except Finding as finding:
                    self.excuse(finding)
            if not loaded:
                return None, {}
            race = timing.challenge(self.bench, subject, [*loaded.values(), *also], job.depth)
        for failure in race.failures.values():
            self.excuse(failure)
        finished = {source: rival for source, rival in loaded.items() if rival in race.rounds}
        return race, {key: race.over(finished[r.source]) for key, r in job.rivals.items() if r.source in finished}

    def _figures(
        self, race: timing.Race, baselines: dict[str, Contestant], depth: Depth, rough: bool = False
    ) -> Measurement:
        """What a race says of its subject."""
        bench = self.bench
        baseline_ms = {name: race.latency_ms(other) for name, other in baselines.items()}
        raw_ms, roofline_ms = race.latency_ms(race.subject), self.roofline_ms(bench)
        latency_ms = raw_ms * (1.0 if depth is Depth.CONFIRM else bench.drift(baseline_ms, not (rough or race.busy)))
        policy = bench.workshop.backend.CACHE_POLICY
        return Measurement(
            Reason.OK,
            depth=depth,
            latency_ms=latency_ms,
            speedup={name: race.over(other) for name, other in baselines.items()},
            roofline_share=roofline_ms / latency_ms if roofline_ms else None,
            notes=("Something else was using the processor. Disturbed samples were discarded.",) if race.busy else (),
            evidence=race.evidence() | {"cache_policy": policy, "raw_latency_ms": raw_ms, "baseline_ms": baseline_ms},
        )

    def line_up(self, job: Job) -> Measurement:
        """Raises `Finding` for a rejection. Candidates get new workers, since a lucky one may have made a winner."""
        with contextlib.ExitStack() as stack:

            def start(source: str) -> Contestant:
                contestant = stack.enter_context(self._contestant(source, Allowance(job.timeout_s), fresh=True))
                self.bench.warm_up(contestant)
                return contestant

            subject = start(job.candidate.source)
            loaded, failures = {job.candidate.source: subject}, dict[str, Finding]()
            for source in {rival.source for rival in job.rivals.values()} - loaded.keys():
                try:
                    loaded[source] = start(source)
                except Finding as finding:
                    failures[source] = finding
            baselines, notes = start_baselines(self.bench, job.baselines)
            try:
                race = self._race_all(subject, [*loaded.values(), *baselines.values()])
            except InfrastructureError as error:
                if AUTOTUNE not in baselines or not baselines.pop(AUTOTUNE).child.closed:
                    raise
                notes.append(f"{LABELS[AUTOTUNE]} fails on this task: {error}")
                loaded = {source: each for source, each in loaded.items() if not each.child.closed}
                race = self._race_all(subject, [*loaded.values(), *baselines.values()])
        failures |= {each.source: finding for each, finding in race.failures.items()}
        versus = {}
        for key, rival in job.rivals.items():
            if failure := failures.get(rival.source):
                self.excuse(failure)
                notes.append(f"the {key} fails ({failure.reason}): {failure.message}")
            elif rival.source in loaded:
                versus[key] = race.over(loaded[rival.source])
        timed = self._figures(race, baselines, Depth.CONFIRM)
        if others := self.bench.workshop.neighbours():
            notes.append(f"The card was shared with {', '.join(others)}, so its times may be off.")
        return dataclasses.replace(timed, versus=versus, notes=(*notes, *timed.notes))

    def _race_all(self, subject: Contestant, everyone: list[Contestant]) -> timing.Race:
        others = [each for each in dict.fromkeys(everyone) if each is not subject]
        effort = dataclasses.replace(timing.EFFORT[Depth.CONFIRM], seconds=_LINE_UP_S * (len(others) + 1))
        return timing.race(self.bench, subject, others, effort, timing.settled(effort), check_all=True)

    def time_together(
        self, sources: list[str], baselines: tuple[str, ...], timeout_s: float
    ) -> list[Measurement | None]:
        bench = self.bench
        with contextlib.ExitStack() as stack:
            room = min(bench.room_for_workers, _LARGEST_RACE) if bench.workshop.backend.HOST_MEMORY else 0
            loaded: dict[int, Contestant] = {}
            for index, source in enumerate(sources[:room]):
                with contextlib.suppress(Finding):
                    contestant = stack.enter_context(self._contestant(source, Allowance(timeout_s)))
                    bench.warm_up(contestant)
                    loaded[index] = contestant
            if len(loaded) < 2:
                return [None] * len(sources)
            running, _ = start_baselines(bench, baselines)
            others = [*loaded.values(), *running.values()]
            effort = dataclasses.replace(timing.EFFORT[Depth.CONFIRM], seconds=3.0 * len(others))
            race = timing.race(bench, running["eager"], others, effort, timing.settled(effort), check_all=True)
            verdicts = {
                index: Measurement(failure.reason, failure.message, Depth.FULL)
                if (failure := race.failures.get(contestant))
                else self._figures(dataclasses.replace(race, subject=contestant), running, Depth.FULL)
                for index, contestant in loaded.items()
            }
            return [verdicts.get(index) for index in range(len(sources))]

    def _contestant(
        self, source: str, allowance: Allowance, fresh: bool = False
    ) -> contextlib.AbstractContextManager[Contestant]:
        if name := baseline_named(self.bench.task, source):
            if isinstance(running := self.bench.baseline(name), str):
                raise Finding(Reason.RUNTIME_ERROR, running)
            return contextlib.nullcontext(running)
        return self.bench.borrow(source, allowance, fresh)


def _counts_cycles(counters: Counters) -> bool:
    return any("cycles" in name for found in counters.values() for name in found)


def start_baselines(bench: Bench, names: tuple[str, ...]) -> tuple[dict[str, Contestant], list[str]]:
    started = {name: bench.baseline(name) for name in dict.fromkeys(("eager", *names))}
    notes = [f"{LABELS[name]} fails on this task: {why}" for name, why in started.items() if isinstance(why, str)]
    return {name: worker for name, worker in started.items() if isinstance(worker, Contestant)}, notes


def extra_shapes(bench: Bench) -> list[Task]:
    try:
        return [
            Task(f"{bench.task.name} with {values}", with_constants(bench.task.source, values))
            for values in map(parsing.literal, bench.settings["extra_shapes"])
        ]
    except (KeyError, ValueError, InputError) as error:
        raise InputError(f'{bench.task.name}: JUDGE["extra_shapes"]: {error}') from None
