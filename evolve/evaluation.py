"""Judge a user's own files, outside any campaign."""

import dataclasses
import functools
from collections.abc import Callable

from device_agents.languages import languages_in
from device_agents.records import Candidate, Depth, Device, InfrastructureError, Job, Measurement, Reason, Task
from evolve.agent_client import Remote
from evolve.config import Config
from evolve.fronts import warnings_about
from evolve.language_plan import LanguagePlan, why_not
from evolve.pool import Pool
from evolve.seats import Need

_CONTENDER = 3.0  # one that is this many times slower than the fastest needs no closer look
_SLOW_LOAD_S = 10.0  # it would have to be built again
_PATIENCE_S = 60.0

Files = list[tuple[str, str]]  # names and sources


async def build_files(task: Task, files: Files, target: str, config: Config) -> list[Measurement]:
    """Compile each for `target`, on this machine and without any card."""
    async with Pool(config.model_copy(update={"agents": (), "device": "cpu"}), lambda line: None) as pool:
        need = Need(pool.devices[0][1].kind)
        build = functools.partial(Remote.build, task=task, target=target, timeout_s=config.judge.timeout)
        return [await pool.ask(need, functools.partial(build, source=source), _PATIENCE_S) for _, source in files]


async def judge_files(
    task: Task, files: Files, baselines: tuple[str, ...], profile: bool, config: Config, say: Callable[[str], None]
) -> list[Measurement]:
    """Each gets the full check, on the first device that runs its language. Close ones are then timed side by side."""
    verdicts, timeout_s = [], config.judge.timeout
    async with Pool(config, say) as pool:
        if not await pool.wait_until(lambda: pool.devices, _PATIENCE_S):
            raise InfrastructureError("no agent is taking work")
        places = [_device_for(source, pool) for _, source in files]
        devices = {each.kind: each for each in places if isinstance(each, Device)}
        for device in devices.values():
            if not pool.capacity(Need(device.kind)):
                say(f"waiting up to {_PATIENCE_S:g} s for {device.kind}")
            info = await pool.ask(Need(device.kind, task=task.id), lambda agent: agent.describe(task), _PATIENCE_S)
            for warning in warnings_about(task, device.sandbox_gaps, info.warnings):
                say(warning)
        for (name, source), place in zip(files, places, strict=True):
            if isinstance(place, Measurement):
                verdicts.append(place)
                continue
            candidate = Candidate(source, config.judge.allow_library_only)
            job = Job(task, candidate, Depth.FULL, {}, baselines, timeout_s, profile=profile, every_workload=True)
            m = await pool.ask(
                Need.to_run([source], task, place.kind), functools.partial(Remote.evaluate, job=job), _PATIENCE_S
            )
            verdicts.append(dataclasses.replace(m, evidence=m.evidence | {"device": place.kind}))
            if len(files) > 1:
                say(f"{len(verdicts)} of {len(files)}, {name}: {m.reason}")
        for kind in devices:
            close = _contenders(verdicts, kind)
            sources = [files[index][1] for index in close]
            if len(close) > 1 and pool.capacity(need := Need.to_run(sources, task, kind)):
                say(f"timing {len(close)} of them side by side")
                race = {"task": task, "sources": sources, "baselines": baselines, "timeout_s": timeout_s}
                again = await pool.ask(need, functools.partial(Remote.time_together, **race), _PATIENCE_S)  # type: ignore[arg-type]
                for index, later in zip(close, again, strict=True):
                    verdicts[index] = _updated(verdicts[index], later)
    return verdicts


def _device_for(source: str, pool: Pool) -> Device | Measurement:
    """A rejection if no device runs its language. A missing toolchain is no fault of the file's, and is raised."""
    devices = sorted((device for _, device in pool.devices), key=lambda each: not pool.capacity(Need(each.kind)))
    plan, used = LanguagePlan((), (), devices), languages_in(source)
    for device in devices:
        if plan.runs(device).issuperset(used):
            return device
    error = why_not(next(name for name in used if name not in plan.runs(devices[0])), devices)
    if isinstance(error, InfrastructureError):
        raise error
    return Measurement(Reason.INVALID, str(error), Depth.FULL)


def _contenders(verdicts: list[Measurement], kind: str) -> list[int]:
    times = {i: m.latency_ms for i, m in enumerate(verdicts) if m.latency_ms and m.evidence["device"] == kind}
    close = [i for i in sorted(times, key=times.__getitem__) if times[i] <= _CONTENDER * min(times.values())]
    return [i for i in close if verdicts[i].evidence.get("load_s", 0) < _SLOW_LOAD_S]


def _updated(first: Measurement, later: Measurement | None) -> Measurement:
    if later is None:
        return first
    notes = tuple(dict.fromkeys(first.notes + later.notes)) if later.accepted else ()
    return dataclasses.replace(
        later, own_kernel=first.own_kernel, notes=notes, evidence=first.evidence | later.evidence
    )
