"""A task with many workloads: each is judged as a task of its own, and the figures are their geometric means."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from device_agents.baselines import AUTOTUNE, baseline_named, baseline_source
from device_agents.declarations import Workload
from device_agents.records import Candidate, Depth, InputError, Job, Measurement, Ratio, Reason, Task, TaskInfo

T = TypeVar("T")

_CHECKED_HELD_BACK = 2  # for each would-be elite, so that a night is not spent on kernels that fail at its end
TIMED_HELD_BACK = 4  # at a confirmation
_LIKELY_FALLBACK = "It runs no kernel of its own with {}."
_FAILS_UNSEEN = (
    "It is right on the listed sizes, but fails on others that are held back. Make it right for any size, odd ones "
    "included, or fall back on PyTorch where it does not apply."
)


def searched(task: Task) -> list[Workload]:
    return [each for each in task.workloads if not each.held_back]


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return math.exp(sum(w * math.log(value) for value, w in zip(values, weights, strict=True)) / sum(weights))


def mean_ratio(ratios: Sequence[Ratio], weights: Sequence[float]) -> Ratio:
    """The races are independent, so their errors add in quadrature."""
    value, pairs = _mean([r.value for r in ratios], weights), [*zip(ratios, weights, strict=True)]
    below = math.hypot(*(w * math.log(r.value / r.low) for r, w in pairs)) / sum(weights)
    above = math.hypot(*(w * math.log(r.high / r.value) for r, w in pairs)) / sum(weights)
    return Ratio(value, value / math.exp(below), value * math.exp(above))


def _by_key(tables: Sequence[Mapping[str, T]], weights: Sequence[float], mean: Callable[..., T]) -> dict[str, T]:
    """Only what every workload has."""
    return {key: mean([each[key] for each in tables], weights) for key in tables[0] if all(key in t for t in tables)}


def _by_baseline(tables: Sequence[Mapping[str, T]], weights: Sequence[float], mean: Callable[..., T]) -> dict[str, T]:
    """On a workload where torch.compile fails, its user has eager."""
    names = dict.fromkeys(name for each in tables for name in each) if all(tables) else ()
    counted = [name for name in names if name != AUTOTUNE or all(name in each for each in tables)]
    return {name: mean([each.get(name, each["eager"]) for each in tables], weights) for name in counted}


def _positive_mean(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    return _mean([value or 0.0 for value in values], weights) if all(values) else None


def describe(task: Task, describe_one: Callable[[Task], TaskInfo]) -> TaskInfo:
    """The shapes are those of the first workload."""
    weights = [each.weight for each in searched(task)]
    infos = [describe_one(task.at(each)) for each in searched(task)]
    return dataclasses.replace(
        infos[0],
        flops=round(_positive_mean([each.flops for each in infos], weights) or 0),
        bytes_moved=round(_positive_mean([each.bytes_moved for each in infos], weights) or 0),
        baseline_ms=_by_baseline([each.baseline_ms for each in infos], weights, _mean),
        roofline_ms=_positive_mean([each.roofline_ms for each in infos], weights),
        warnings=tuple(dict.fromkeys(warning for each in infos for warning in each.warnings)),
    )


def sol_score(m: Measurement) -> float | None:
    """SOL-ExecBench's: a half at the baseline's time, and one at the roofline's."""
    if not m.roofline_share or not m.fitness:
        return None
    gap = m.fitness - m.roofline_share
    return 1.0 if m.roofline_share >= 1 else gap / (gap + 1 - m.roofline_share) if gap > 0 else 0.0


def _spread(workloads: list[Workload], count: int) -> list[Workload]:
    """From the first to the last."""
    places = {round(at * (len(workloads) - 1) / (count - 1)) for at in range(count)}
    return [each for at, each in enumerate(workloads) if at in places]


def _job_at(job: Job, workload: Workload, **changes: Any) -> Job:
    task = job.task.at(workload)

    def moved(candidate: Candidate) -> Candidate:
        name = baseline_named(job.task, candidate.source)
        return Candidate(baseline_source(task, name) if name else candidate.source, library_only=True)

    rivals = {key: moved(rival) for key, rival in job.rivals.items()}
    job = dataclasses.replace(job, task=task, candidate=moved(job.candidate), rivals=rivals, rehearsed=False)
    return dataclasses.replace(job, **changes)


def evaluate(job: Job, judge: Callable[[Job], Measurement], describe_one: Callable[[Task], TaskInfo]) -> Measurement:
    found: list[tuple[Workload, Measurement]] = []
    rows: list[dict[str, Any]] = []

    def keep(workload: Workload, m: Measurement) -> None:
        """At once, while its bench is open."""
        rows.append(_row(workload, m, None if job.depth is Depth.SCREEN else describe_one(job.task.at(workload))))
        found.append((workload, m))

    for workload in sorted(searched(job.task), key=lambda each: each.bulk):
        if not (m := judge(_job_at(job, workload))).accepted:
            return dataclasses.replace(m, message=f"With {workload.label}: {m.message}")
        keep(workload, m)
    if not job.candidate.library_only and not any(m.own_kernel for _, m in found):
        return Measurement(Reason.NO_KERNEL, "no kernel of its own does work on any of the workloads", job.depth)

    held_back = sorted((each for each in job.task.workloads if each.held_back), key=lambda each: each.bulk)
    timed, notes = job.every_workload or job.depth is Depth.CONFIRM, []
    if not job.every_workload:
        few = held_back[: _CHECKED_HELD_BACK * (job.depth is Depth.FULL)]
        held_back = _spread(held_back, TIMED_HELD_BACK) if timed else few
    effort = {"depth": Depth.FULL} if timed else {"depth": Depth.SCREEN, "baselines": ("eager",)}
    for workload in held_back:
        try:
            m = judge(_job_at(job, workload, rivals={}, profile=False, **effort))
        except InputError as error:
            notes += [f"A held-back workload was left out: {error}"] * timed
            continue
        if not m.accepted:
            message = f"With {workload.label}: {m.message}" if job.every_workload else _FAILS_UNSEEN
            return Measurement(m.reason, message, job.depth)
        if timed:
            keep(workload, m)
    return _together(found, rows, notes)


def _row(workload: Workload, m: Measurement, info: TaskInfo | None) -> dict[str, Any]:
    """`call` says exactly what was verified, for an export."""
    return {
        "sizes": workload.label,
        "weight": workload.weight,
        "held_back": workload.held_back,
        "latency_ms": m.latency_ms,
        "speedup": {name: ratio.value for name, ratio in m.speedup.items()},
        "interval": {name: [ratio.low, ratio.high] for name, ratio in m.speedup.items()},
        "sol_score": sol_score(m),
    } | ({"call": info.call(), "key": workload.key} if info else {})


def _together(found: list[tuple[Workload, Measurement]], rows: list[dict[str, Any]], notes: list[str]) -> Measurement:
    counted = [m for each, m in found if not each.held_back]
    weights = [each.weight for each, _ in found if not each.held_back]
    leader = max(zip(counted, weights, strict=True), key=lambda pair: (pair[1], pair[0].latency_ms or 0))[0]
    own_kernel = any(m.own_kernel for m in counted)
    if own_kernel and (bare := [each.label for each, m in found if not m.own_kernel and not each.held_back]):
        notes.append(_LIKELY_FALLBACK.format("; ".join(bare)))
    evidence = leader.evidence | {"workloads": rows}
    evidence["busy_machine"] = any(m.evidence.get("busy_machine") for m in counted)
    if all(row["sol_score"] is not None for row in rows):
        evidence["sol_score"] = sum(row["sol_score"] * row["weight"] for row in rows) / sum(r["weight"] for r in rows)
    return dataclasses.replace(
        leader,
        latency_ms=_positive_mean([m.latency_ms for m in counted], weights),
        speedup=_by_baseline([m.speedup for m in counted], weights, mean_ratio),
        versus=_by_key([m.versus for m in counted], weights, mean_ratio),
        roofline_share=_positive_mean([m.roofline_share for m in counted], weights),
        own_kernel=own_kernel,
        notes=tuple(dict.fromkeys([*notes, *(note for m in counted for note in m.notes)])),
        evidence=evidence,
    )
