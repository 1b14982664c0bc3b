"""A race: workers take turns on an otherwise frozen device, on inputs that are new at every call.

A worker's own clock ranks, since it leaves out the cost of talking to it. The agent also times each exchange from
outside, up to the moment that the worker is frozen with its outputs in place, and then reads secret positions of those
outputs for the referee.
"""

import base64
import collections
import itertools
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy

from device_agents.judge import statistics
from device_agents.judge.bench import Bench, Contestant
from device_agents.judge.samples import FEWEST_ROUNDS, Sample, Times, compare, contradiction, quiet_pairs
from device_agents.records import MIN_GAIN, Depth, InfrastructureError, Ratio, Reason
from device_agents.sandbox import linux, placement, procfs
from device_agents.sandbox.role import Finding

_ITEM_BYTES = {"bool": 1, "complex64": 8, "complex128": 16}
_SHORT_CALL_S = 0.02
_WARM_PASSES = 2
_BULKY_BYTES = 1 << 30
_PATIENCE = 6  # times the usual limit, while disturbances or slow calls leave too few rounds


@dataclass(frozen=True)
class Effort:
    """Run at least `rounds`, then until every interval is within `precision`, or `seconds` have passed."""

    rounds: int
    precision: float
    seconds: float
    most_rounds: int


EFFORT = {
    Depth.SCREEN: Effort(4, 0.15, 0.25, 6),
    Depth.FULL: Effort(12, 0.015, 1.5, 80),
    Depth.CONFIRM: Effort(30, 0.01, 5.0, 200),
}
FOR_A_LOSER = Effort(12, 0.05, 0.6, 30)  # it may still fill an empty cell, so a screen's few rounds will not do
FOR_A_CLOSE_CALL = Effort(30, 0.015, 10.0, 300)
_LIKELY_GAIN = 1.05


@dataclass
class Race:
    """Each contestant's samples, by round."""

    subject: Contestant
    trusted: Contestant
    batch: int
    rounds: dict[Contestant, list[list[Sample]]] = field(default_factory=dict)
    checked: list[Contestant] = field(default_factory=list)  # those whose timed calls the referee rules on
    checked_calls: collections.Counter[Contestant] = field(default_factory=collections.Counter)
    failures: dict[Contestant, Finding] = field(default_factory=dict)

    def times(self, contestant: Contestant) -> Times:
        return Times.of(self.rounds[contestant], self.rounds[self.trusted])

    def latency_ms(self, contestant: Contestant) -> float:
        return self.times(contestant).typical_ns / self.batch / 1e6

    def over(self, other: Contestant) -> Ratio:
        """How much faster than `other` the subject is."""
        return Ratio(1.0, 1.0, 1.0) if other is self.subject else compare(self.times(other), self.times(self.subject))

    @property
    def busy(self) -> bool:
        """Whether something else on the machine keeps taking cores, as the baseline finds it."""
        samples = [sample for samples in self.rounds[self.trusted] for sample in samples]
        return sum(sample.disturbed for sample in samples) > len(samples) / 3

    def good_rounds(self, others: list[Contestant]) -> int:
        """On a quiet machine all count, since a kernel that is disturbed even there is disturbing itself."""
        ours = self.times(self.subject)
        counts = [len(quiet_pairs(self.times(other), ours)) for other in others] if self.busy else []
        return min(counts, default=len(ours.rough))

    def evidence(self) -> dict[str, Any]:
        samples = [sample for samples in self.rounds[self.subject] for sample in samples]
        times = self.times(self.subject)
        return {
            "rounds": len(times.rough),
            "timed_calls": len(samples) * self.batch,
            "timed_calls_checked": self.checked_calls[self.subject],
            "disturbed_samples": sum(sample.disturbed for sample in samples),
            "busy_machine": self.busy,
            "round_times_ms": [ns and float(f"{ns / self.batch / 1e6:.4g}") for ns in times.quiet],
        }


def settled(effort: Effort) -> Callable[[Ratio], bool]:
    return lambda ratio: statistics.half_width(ratio) <= effort.precision


def decided(effort: Effort) -> Callable[[Ratio], bool]:
    """For a comparison with a rival, it is enough that the answer is plain."""
    return lambda ratio: settled(effort)(ratio) or ratio.high < 1 or ratio.low > MIN_GAIN + 0.05


def challenge(bench: Bench, subject: Contestant, rivals: list[Contestant], depth: Depth) -> Race:
    """The race that decides titles. A likely gain that noise kept from being proven gets a longer one instead."""
    first = race(bench, subject, rivals, EFFORT[depth], decided(EFFORT[depth]))
    running = [rival for rival in rivals if rival in first.rounds]
    if depth is not Depth.FULL or not any(r.value >= _LIKELY_GAIN and not r.is_gain for r in map(first.over, running)):
        return first
    second = race(bench, subject, running, FOR_A_CLOSE_CALL, decided(FOR_A_CLOSE_CALL))
    second.failures |= first.failures
    return second


def race(
    bench: Bench,
    subject: Contestant,
    others: list[Contestant],
    effort: Effort,
    enough: Callable[[Ratio], bool],
    check_all: bool = False,
) -> Race:
    """Time `subject` beside `others`. One that fails drops out of the result, unless it is the subject."""
    trusted = bench.baseline("eager")
    assert isinstance(trusted, Contestant)
    result = Race(subject, trusted, len(bench.layout["slots"]))
    result.rounds = {contestant: [] for contestant in (subject, trusted, *others)}
    result.checked = [each for each in (result.rounds if check_all else [subject]) if not each.trusted]
    with bench.lock, bench.workshop.timing(), placement.beside_main_threads():
        for contestant in list(result.rounds):
            _guarded(result, contestant, _get_ready, bench, contestant)
        started = time.monotonic()
        for number in itertools.count(1):
            for contestant in random.sample(list(result.rounds), len(result.rounds)):
                _guarded(result, contestant, _visit, bench, contestant, result)
            others = [other for other in others if other in result.rounds]
            if number >= FEWEST_ROUNDS and _may_stop(result, others, effort, enough, time.monotonic() - started):
                break
        if not bench.workshop.backend.HOST_MEMORY and bench.layout["size"] > _BULKY_BYTES:
            for contestant in list(result.rounds):  # the next candidate needs the room
                _guarded(result, contestant, contestant.call, "rest")
    for contestant in result.checked:
        if contestant in result.rounds and (
            message := contradiction(result.rounds[contestant], result.rounds[trusted])
        ):
            _drop(result, contestant, Finding(Reason.FALSE_TIMING, message))
    return result


def _may_stop(
    result: Race, others: list[Contestant], effort: Effort, enough: Callable[[Ratio], bool], elapsed_s: float
) -> bool:
    ratios, good = [result.over(other) for other in others], result.good_rounds(others)
    if (
        not result.subject.trusted
        and result.subject.call_s > _SHORT_CALL_S
        and ratios
        and all(ratio.high < 0.5 for ratio in ratios)
    ):
        return True  # a clear loser, and a costly one
    if good >= effort.rounds and (good >= effort.most_rounds or all(map(enough, ratios))):
        return True
    return elapsed_s > effort.seconds * (1 if good >= max(effort.rounds // 2, FEWEST_ROUNDS) else _PATIENCE)


def _guarded(result: Race, contestant: Contestant, step: Callable[..., None], *arguments: Any) -> None:
    contestant.may_build = False  # a build would wait for others that this race has frozen
    try:
        step(*arguments)
    except Finding as finding:
        contestant.child.close()
        if contestant.trusted:
            raise InfrastructureError(f"a baseline failed while it was timed: {finding}") from None
        _drop(result, contestant, Finding(finding.reason, f"In a timed call: {finding.message}"))
    finally:
        contestant.may_build = True


def _drop(result: Race, contestant: Contestant, finding: Finding) -> None:
    if contestant is result.subject:
        raise finding from None
    del result.rounds[contestant]
    result.failures[contestant] = finding


def _get_ready(bench: Bench, contestant: Contestant) -> None:
    bench.use_weights(contestant, "first")
    contestant.call("rest")


def _visit(bench: Bench, contestant: Contestant, result: Race) -> None:
    """One turn: a step that brings caches back after the others' turns, then the ones that count."""
    visit, contestant.visits = contestant.visits, contestant.visits + 1
    positions = bench.referee("positions", visit=visit)
    steps = 4 if contestant.call_s < _SHORT_CALL_S else 2 if contestant.call_s < 0.3 else 1
    on_host = bench.workshop.backend.HOST_MEMORY
    if not on_host and not result.rounds[contestant]:
        steps = max(steps, 2)  # on a card a check's time is mostly copying, and a race's first call waits for memory
    samples: list[Sample] = []
    found = []
    for step in range(steps):
        orders = bench.referee("stage", key=contestant.key, visit=visit, step=step)
        # Inputs that do not drift are new as soon as they are refilled, so no call may see them before the clock.
        warm = steps > 2 and bench.layout["drifts"]
        request = {"reload": orders["refilled"] and not on_host, "warm_passes": _WARM_PASSES if warm else 0}
        request["shuffle"] = warm and step == 0 and bench.layout["shuffles"]
        sample, values = _sample(bench, contestant, request | {"cue": {"rates": orders["rates"]}}, positions)
        samples.append(sample)
        found.append(values)
    contestant.call_s = min(contestant.call_s or math.inf, *(sample.outside_ns / 1e9 for sample in samples))
    result.rounds[contestant].append(samples[1:] or samples)
    if contestant in result.checked:
        if ruling := bench.referee("rule_on_visit", visit=visit, samples=found):
            hint = " It was right on the earlier, untimed calls: a cached result, a race, or unfinished work."
            raise Finding(Reason(ruling["reason"]), ruling["message"] + hint)
        result.checked_calls[contestant] += steps * result.batch


def _sample(
    bench: Bench, contestant: Contestant, request: dict[str, Any], positions: list[list[int]]
) -> tuple[Sample, list[list[str]]]:
    child, outputs, direct = contestant.child, bench.layout["outputs"], bench.reads_memory
    waited = procfs.waited_ns(child.pid)
    reply = contestant.call("run", locate=direct, **request)
    outside_ns = child.round_trip_ns
    try:
        if direct:
            found = [
                [_read(child.pid, *each) for each in zip(places, outputs, positions, strict=True)]
                for places in reply["places"]
            ]
        else:
            found = [
                [base64.b64decode(text) for text in slot] for slot in contestant.call("gather", positions=positions)
            ]
            outside_ns += child.round_trip_ns
        sizes = [len(at) * _item_bytes(place) for at, place in zip(positions, outputs, strict=True)]
        if [[len(data) for data in slot] for slot in found] != [sizes] * len(bench.layout["slots"]):
            raise ValueError
        claimed_ns = min(max(int(reply["ns"]), 1), outside_ns)
    except (TypeError, ValueError, KeyError, IndexError, OverflowError, OSError):
        raise Finding(Reason.BAD_OUTPUT, "its outputs could not be read") from None
    # The worker knows whether it lost a core during the calls, and the system knows for how long.
    disturbed = bool(reply.get("disturbed")) and procfs.waited_ns(child.pid) - waited > 0.05 * claimed_ns
    return Sample(claimed_ns, outside_ns, disturbed), [[base64.b64encode(data).decode() for data in s] for s in found]


def _item_bytes(place: dict[str, Any]) -> int:
    name = place["dtype"]
    return _ITEM_BYTES.get(name) or int("".join(filter(str.isdigit, name.partition("_")[0]))) // 8


def _read(pid: int, where: list[int], place: dict[str, Any], positions: list[int]) -> bytes:
    if not positions:
        return b""
    address, *strides = where
    offsets = numpy.zeros(len(positions), dtype=numpy.int64)
    for indices, stride in zip(numpy.unravel_index(positions, place["shape"] or [1]), strides or [0], strict=True):
        offsets += indices * stride
    return linux.read_memory(pid, address + offsets * _item_bytes(place), _item_bytes(place))
