"""Tune a user's template on a device, as a campaign that searches nothing else, and read back what it measured."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from archive import queries
from archive.records import BEST, Attempt, Proposal
from device_agents.languages import detect_language, languages_in
from device_agents.records import Depth, InputError, Task
from evolve import folder
from evolve.campaign import Campaign, Plan
from evolve.config import Config, LlmConfig
from evolve.driver import drive
from evolve.progress import Progress
from evolve.recordings import prior_for, read_recording
from evolve.traces import Step
from evolve.tuner import Speeds
from evolve.tuning_lane import Tuning
from mutators.parameters import Template, explain_template, read_template
from mutators.space import Point

TUNED_FILE = "tuned.py"
_MOST_PRIOR_POINTS = 5000  # from one device in a campaign: the latest


@dataclasses.dataclass(frozen=True)
class DeviceTrace:
    """`best` has passed the full check, and has this `speedup` over each baseline. It is None if no point passed."""

    trace: list[Step]
    device: str
    best: Step | None
    speedup: dict[str, float]
    first_failure: str

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def plan_tuning(
    task: Task, name: str, source: str, priors: Sequence[str | os.PathLike[str]], budget: int, config: Config
) -> Plan:
    """Its `out` has yet to be set. The declared point goes first, if the constraints allow it."""
    if not (template := read_template(source)):
        raise InputError(f"candidate {name} cannot be tuned, as {explain_template(source)}")
    speeds = tuple(each for path in priors for each in _read_prior(Path(path).expanduser(), template))
    starts = (Proposal(source, "start", note=Path(name).name),) if template.space.allows(template.point) else ()
    language = (detect_language(source),) if languages_in(source) else ()
    limits = dict.fromkeys(("budget", "device_time", "target_speedup", "roofline_share", "stall"))  # for `run`
    search = config.search.model_copy(update={"language": language, **limits})
    config = config.model_copy(update={"llm": LlmConfig(), "search": search})
    return Plan((task,), Path(), config, starts, Tuning(template, budget, speeds))


def _read_prior(path: Path, template: Template) -> list[Speeds]:
    if not path.is_dir() and path.name != queries.FILE_NAME:
        return [prior_for(template.space, read_recording(path, "prior"))]
    with queries.reading(path) as db:
        scopes = (_judged(db, scope)[-_MOST_PRIOR_POINTS:] for scope in queries.scopes(db))
        found = [{p: a.measurement.fitness for a in each if (p := template.point_of(a.source))} for each in scopes]
    if not any(any(speeds.values()) for speeds in found):
        raise InputError(f"prior {path} has timed no kernel with these CHOICES")
    return [speeds for speeds in found if any(speeds.values())]


def _judged(db: Database, scope: dict[str, str]) -> list[Attempt]:
    return queries.templates(db, (scope["task"], scope["device"]))


def tune(plan: Plan, out: Path | None, repeats: int, progress: Progress) -> Iterator[DeviceTrace]:
    """A trace for each repeat and kind of device. An interrupt ends it with what has been measured."""
    with contextlib.ExitStack() as stack:
        home = out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kernelfarm-tune-")))
        for repeat in range(repeats):
            seed = plan.config.search.seed
            search = plan.config.search.model_copy(update={"seed": None if seed is None else seed + repeat})
            config = plan.config.model_copy(update={"search": search})
            own = dataclasses.replace(plan, out=home / str(repeat + 1) if repeat else home, config=config)
            campaign, interrupted = Campaign(own, progress), False
            try:
                drive(campaign.run())
            except KeyboardInterrupt:
                if campaign.summary is None:
                    raise
                interrupted = True
            yield from _traces(own, keep=out is not None)
            if interrupted:
                return


def _traces(plan: Plan, keep: bool) -> list[DeviceTrace]:
    with queries.reading(plan.out) as db:
        scopes = [scope for scope in queries.scopes(db) if scope["task"] == plan.tasks[0].id]
        return [_trace(db, scope, plan, keep and scope is scopes[0]) for scope in scopes]


def _trace(db: Database, scope: dict[str, str], plan: Plan, write: bool) -> DeviceTrace:
    """The winner is one that has had the full check, and so is not simply the luckiest screen."""
    assert plan.tuning
    template = plan.tuning.template
    points = {each.id: (point, each) for each in _judged(db, scope) if (point := plan.tuning.point_of(each.source))}
    holders = queries.holders(db, scope["task"], scope["device"])
    ours = {title: holder for title, holder in holders.items() if holder.id in points}
    checked = [a for _, a in points.values() if a.measurement.accepted and a.measurement.depth is not Depth.SCREEN]
    winner = ours.get(BEST) or max(ours.values() or checked, key=lambda a: a.measurement.fitness or 0.0, default=None)
    if winner and write:
        folder.write_whole(plan.out / TUNED_FILE, template.at(points[winner.id][0])[1])

    def step(point: Point, attempt: Attempt) -> Step:
        m = attempt.measurement
        return Step(dict(zip(template.space.choices, point, strict=True)), m.latency_ms if m.accepted else None)

    rejected = (each.measurement for _, each in points.values() if not each.measurement.accepted)
    return DeviceTrace(
        [step(*each) for each in points.values()],
        scope["device"],
        step(*points[winner.id]) if winner else None,
        {name: ratio.value for name, ratio in winner.measurement.speedup.items()} if winner else {},
        next((f"{m.reason}: {m.message}" for m in rejected), ""),
    )
