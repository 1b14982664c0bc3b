"""The commands, as functions. Each raises InputError for bad input and InfrastructureError for a fault of ours."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from time import sleep

from archive import queries
from archive.records import Proposal
from archive.summary import Summary, summarise
from device_agents.baselines import BASELINES
from device_agents.embedding import without_loaders
from device_agents.languages import languages_in
from device_agents.languages.targets import target_named
from device_agents.records import Device, InputError, Measurement
from evolve import operator_file, tuning
from evolve.arguments import (
    PathLike,
    languages_named,
    override,
    paths_in,
    require_a_count,
    seconds_in,
    settings_from,
    with_model,
)
from evolve.campaign import Campaign, Plan
from evolve.config import Config, load_config
from evolve.driver import drive
from evolve.evaluation import build_files, judge_files
from evolve.operator_file import kernel_in, read_kernel
from evolve.pool import Pool
from evolve.progress import LogLines, Progress
from evolve.replay import replay as replay_file
from evolve.sources import read_source
from evolve.tasks import load_task, load_tasks
from evolve.traces import Trace

TUNING_BUDGET = 50
_WATCH_EVERY_S = 2.0  # reading takes the processor that may be timing kernels


def plan_run(
    tasks: PathLike | Sequence[PathLike], out: PathLike, budget: int | None, time: str | float | None, seed: int | None,
    model: str | None, api_base: str | None, language: str | Sequence[str] | None, device: str | None,
    set: Mapping[str, object] | None, start: PathLike | Sequence[PathLike], config: PathLike | None,
    max_cost_usd: float | None, max_total_tokens: int | None, target_speedup: float | None = None,
    roofline_share: float | None = None, stall: int | None = None, device_time: str | float | None = None,
    metrics: str | None = None, backward: bool = False,
) -> Plan:  # fmt: skip
    require_a_count("budget", budget)
    require_a_count("stall", stall)
    goals = (("target-speedup", target_speedup), ("roofline-share", roofline_share))
    for flag, cap in (("max-cost", max_cost_usd), ("max-tokens", max_total_tokens), *goals):
        if cap is not None and (not isinstance(cap, int | float) or not 0 < cap < math.inf):
            raise InputError(f"--{flag} must be a number above zero, not {cap!r}")
    if roofline_share is not None and roofline_share > 1:
        raise InputError(f"--roofline-share is a share of 1, such as 0.9, not {roofline_share!r}")
    settings = settings_from(config, device)
    settings = override(settings, "search", target_speedup=target_speedup, roofline_share=roofline_share, stall=stall)
    settings = override(settings, "search", device_time=seconds_in("device-time", device_time))
    settings = settings.model_copy(update={"metrics": metrics.strip()} if metrics else {})
    settings = with_model(settings, model, api_base)
    settings = override(settings, "llm", max_cost_usd=max_cost_usd, max_total_tokens=max_total_tokens)
    languages, seconds = languages_named(language) or None, seconds_in("time", time)
    settings = override(settings, "search", budget=budget, time=seconds, seed=seed, language=languages)
    starts = tuple(
        Proposal(read_kernel(path, "kernel", backward), "start", note=Path(path).name) for path in paths_in(start)
    )
    loaded = load_tasks(paths_in(tasks), set or {}, backward)
    if starts and len(loaded) > 1:
        raise InputError("a --start kernel is for one task; run that task alone with it, in the same --out")
    return Plan(loaded, Path(out).expanduser(), settings, starts)


def carry_out(plan: Plan, progress: Progress) -> Summary:
    campaign = Campaign(plan, progress)
    try:
        return drive(campaign.run())
    except KeyboardInterrupt:
        if campaign.summary is None:
            raise
        return campaign.summary


def run(
    task: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    budget: int | None = None,
    time: str | float | None = None,
    seed: int | None = None,
    model: str | None = None,
    api_base: str | None = None,
    language: str | Sequence[str] | None = None,
    device: str | None = None,
    set: Mapping[str, object] | None = None,
    start: PathLike | Sequence[PathLike] = (),
    config: PathLike | None = None,
    max_cost_usd: float | None = None,
    max_total_tokens: int | None = None,
    target_speedup: float | None = None,
    roofline_share: float | None = None,
    stall: int | None = None,
    device_time: str | float | None = None,
    metrics: str | None = None,
    backward: bool = False,
    quiet: bool = False,
) -> Summary:
    """Search for a faster kernel, and write `out/archive.db` and `out/best.py`. The same call resumes.

    `task` is a path or "example:NAME", or several; with `backward`, their backward passes are searched. `budget` is
    the campaign's total of judged candidates, and `time` (seconds, or such as "10m") bounds this call; with neither,
    the budget is 200 for each task. A task's search also ends at `target_speedup`, at `roofline_share`, or after
    `stall` candidates with no new best. An interrupt stops it cleanly.
    """
    plan = plan_run(
        task, out, budget, time, seed, model, api_base, language, device, set, start, config, max_cost_usd,
        max_total_tokens, target_speedup, roofline_share, stall, device_time, metrics, backward,
    )  # fmt: skip
    return carry_out(plan, Progress() if quiet else LogLines())


def traces(
    task: PathLike | None, candidate: PathLike | None, replay: PathLike | None, prior: PathLike | Sequence[PathLike],
    budget: int, seed: int | None, repeats: int, out: PathLike | None, time: str | float | None, device: str | None,
    set: Mapping[str, object] | None, config: PathLike | None, progress: Progress,
) -> Iterator[Trace | tuning.DeviceTrace]:  # fmt: skip
    require_a_count("budget", budget)
    require_a_count("repeats", repeats)
    if replay is not None:
        given = {"TASK": task or candidate, "--out": out, "--time": time, "--device": device, "--set": set}
        if unused := [name for name, value in given.items() if value]:
            raise InputError(f"a replay runs nothing and keeps nothing, so it takes no {' or '.join(unused)}")
        return replay_file(replay, paths_in(prior), budget, seed or 0, repeats)
    if task is None or candidate is None:
        raise InputError("tune needs a TASK and a CANDIDATE, or else --replay FILE")
    settings = override(settings_from(config, device), "search", time=seconds_in("time", time), seed=seed)
    loaded, source = load_task(task, set or {}), read_kernel(candidate, "candidate")
    plan = tuning.plan_tuning(loaded, os.fspath(candidate), source, paths_in(prior), budget, settings)
    return tuning.tune(plan, None if out is None else Path(out).expanduser(), repeats, progress)


def tune(
    task: PathLike | None = None,
    candidate: PathLike | None = None,
    *,
    replay: PathLike | None = None,
    prior: PathLike | Sequence[PathLike] = (),
    budget: int = TUNING_BUDGET,
    seed: int | None = None,
    repeats: int = 1,
    out: PathLike | None = None,
    time: str | float | None = None,
    device: str | None = None,
    set: Mapping[str, object] | None = None,
    config: PathLike | None = None,
    quiet: bool = False,
) -> list[Trace | tuning.DeviceTrace]:
    """Search the parameters that `candidate` declares, on a device, or those of the recorded timings in `replay`.

    There is a result for each repeat and kind of device, with its `trace` and its `best`. Each of their steps has
    `params` and `time_ms`, which is None for a failure. With `out`, the campaign is kept, and the same call resumes.
    """
    progress = Progress() if quiet else LogLines()
    return [*traces(task, candidate, replay, prior, budget, seed, repeats, out, time, device, set, config, progress)]


def _candidate(path: PathLike, backward: bool) -> str:
    """A C++ export is judged as it stands, since its loader holds it to the instructions that it was made for."""
    source = kernel_in(read_source(path, "candidate"), str(path), backward)
    plain = without_loaders(source)
    return source if languages_in(plain) == ("cpp",) else plain


def evaluate(
    task: PathLike,
    candidates: PathLike | Sequence[PathLike],
    *,
    set: Mapping[str, object] | None = None,
    timeout: str | float | None = None,
    baseline: str | None = None,
    device: str | None = None,
    target: str | None = None,
    profile: bool = False,
    backward: bool = False,
    config: PathLike | None = None,
    quiet: bool = False,
) -> list[Measurement]:
    """Give each candidate file the full check, and return the verdicts in order. A rejection is not an exception.

    With a `target`, such as "sm_90", they are only compiled for that card, and held to its limits.
    """
    target = None if target is None else target_named(target).name
    if baseline not in (None, "both", "eager"):
        raise InputError(f'--baseline is "eager", which skips torch.compile, or "both"; not "{baseline}"')
    settings = override(settings_from(config, device), "judge", timeout=seconds_in("timeout", timeout))
    loaded = load_task(task, set or {}, backward)
    if target and loaded.harness:
        raise InputError(f"--target is for PyTorch tasks, and {task} is built by its own harness")
    files = [(str(path), _candidate(path, backward)) for path in paths_in(candidates)]
    if target:
        return drive(build_files(loaded, files, target, settings))
    baselines = ("eager",) if baseline == "eager" else BASELINES
    return drive(judge_files(loaded, files, baselines, profile, settings, (Progress() if quiet else LogLines()).say))


def status(out: PathLike) -> Summary:
    """Read a live or finished campaign."""
    with queries.reading(Path(out).expanduser()) as db:
        return summarise(db)


def changes(out: PathLike) -> Iterator[Summary]:
    """A campaign's summary each time that it has changed, until nothing is live."""
    yield (last := status(out))
    while last.live:
        sleep(_WATCH_EVERY_S)
        if (summary := status(out)) != last:
            yield (last := summary)


def export(
    out: PathLike, file: PathLike, *, task: str | None = None, device: str | None = None, language: str | None = None
) -> Path:
    """Write a campaign's best kernels as a custom operator, in one file that runs where kernelfarm is not installed.

    `task` chooses among several, and `device` leaves the others out. With `language`, it has the fastest elite in that
    language. For a user's own code, it is the best version of their file.
    """
    target, languages = Path(file).expanduser(), languages_named(language)
    if len(languages) > 1:
        raise InputError("--language: an export is in one language")
    operator_file.export(Path(out).expanduser(), target, task, device, next(iter(languages), None))
    return target


def agents_and_devices(config: PathLike | None) -> list[tuple[str, Device]]:
    async def ask(settings: Config) -> list[tuple[str, Device]]:
        async with Pool(settings, LogLines().say) as pool:
            return pool.devices

    return drive(ask(load_config(config)))


def devices(config: PathLike | None = None) -> list[Device]:
    """The devices that a run would use, with their toolchains."""
    return [device for _, device in agents_and_devices(config)]
