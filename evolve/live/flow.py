"""From a live model to a faster one: rank its parts, search the top ones, and keep what helps the whole."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from archive import queries
from device_agents.exported.kernels import plain_tensors
from device_agents.exported.operators import operators_from
from device_agents.records import InputError, Ratio, Task
from evolve import shipment
from evolve.adapters.backward import backward_of
from evolve.live.capture import NotCapturable, capture, copied, sharing_weights
from evolve.live.parts import Part, ranked
from evolve.live.stand_in import Route, install
from evolve.live.trial import Step, Trial

_LEAST_SHARE = 0.02
_PART_RACE, _FINAL_RACE = (3.0, 16), (6.0, 40)  # seconds, and the fewest rounds

Search = Callable[[tuple[Task, ...], Path, float, str], None]  # its tasks, folder, share of the limits, and device


@dataclass(frozen=True)
class PartReport:
    """`share` is of the model's time. `speedup` is the part's own, over eager, as the judge has it."""

    task: str
    modules: tuple[str, ...]
    share: float
    speedup: float | None = None
    used: bool = False
    why_not: str = ""


@dataclass(frozen=True)
class Report:
    """`speedup` is the whole call's over the original's, timed afresh. It is None if nothing was swapped in."""

    speedup: Ratio | None
    parts: tuple[PartReport, ...]


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.task_name = getattr(function, "__name__", "function").strip("<>")
        self._call = lambda *args, **kwargs: function(*args, **kwargs)  # a bound method would be copied with its owner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any], torch.device]:
    if isinstance(example_inputs, Mapping):
        args, kwargs = (), dict(example_inputs)
    else:
        args, kwargs = tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,), {}
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not tensors:
        raise InputError("example_inputs holds no tensor; give a tensor, a tuple of arguments or a dict of keywords")
    return args, kwargs, tensors[0].device


def optimized(
    target: Any, example_inputs: Any, out: Path, most_parts: int, backward: bool, search: Search,
    say: Callable[[str], None],
) -> Any:  # fmt: skip
    if not callable(target):
        raise InputError(f"optimize takes a function or a torch.nn.Module, not {type(target).__name__}")
    model = target if isinstance(target, torch.nn.Module) else _Function(target)
    args, kwargs, device = _arguments(example_inputs)
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        try:
            hidden = _modules_behind(target, args, kwargs) if isinstance(model, _Function) else []
            parts, refusals = ranked(model, args, kwargs, device)
            held = (each for part in parts for _, captured in part.calls for each in captured.weights)
            outside = {id(each): each for each in held if isinstance(each, torch.Tensor)}
            outside |= {id(each): each for each in plain_tensors(model).values()}
            trial = Trial(model, Step(args, kwargs, device, backward, tuple(outside.values())))
        except Exception as error:
            raise InputError(f"it does not run on example_inputs: {type(error).__name__}: {error}") from error
        if not parts:
            raise InputError(f"nothing in it can be made a task: {'; '.join(refusals[:3])}")
        if fault := trial.fault(trial.original):
            raise InputError(f"it gives another result each time, so nothing can be checked: {fault}")
        parts = [part for part in parts[:most_parts] if part.share >= _LEAST_SHARE] or parts[:1]
        covered = min(sum(part.share for part in parts), 1.0)
        for part in parts:
            say(f"{part.name}: {len(part.calls)} calls, {part.share:.0%} of the time")
        say(f"by Amdahl's law, these allow up to {1 / (1 - covered):.1f}x" if covered < 0.95 else "that is nearly all")
        found = []
        for part in parts:
            portion = (1 / len(parts) + part.share / sum(each.share for each in parts)) / 2
            found.append(_searched(part, out, portion, device, backward, search))
        routes, report = _kept(found, trial, say)
    faster = _with_routes(model, routes)
    if isinstance(model, _Function):
        faster = _as_a_function(faster, target, hidden)
    faster.kernelfarm = report
    return faster


def _modules_behind(function: Callable[..., Any], args: Any, kwargs: Any) -> list[torch.nn.Module]:
    """Those that a closure or a method uses. Their mode is the caller's to set."""
    owner = getattr(function, "__self__", None)
    found = dict.fromkeys(owner.modules() if isinstance(owner, torch.nn.Module) else ())

    def note(module: torch.nn.Module, *_: Any) -> None:
        if module.training and getattr(module, "track_running_stats", False):
            raise NotCapturable(
                f"each trial would change the statistics of its {type(module).__name__}; call eval() first"
            )
        found[module] = None

    args, kwargs = copied((args, kwargs))
    with torch.nn.modules.module.register_module_forward_pre_hook(note), torch.no_grad():
        function(*args, **kwargs)
    return list(found)


def _as_a_function(module: torch.nn.Module, original: Callable[..., Any], hidden: list[torch.nn.Module]) -> Any:
    modes = [each.training for each in hidden]

    @functools.wraps(original, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return (module.forward if modes == [each.training for each in hidden] else original)(*args, **kwargs)

    return function


def _searched(
    part: Part, out: Path, portion: float, device: torch.device, backward: bool, search: Search
) -> tuple[PartReport, list[tuple[str, Route]]]:
    task = part.calls[0][1].task(part.name)
    folder = out / task.name
    report = PartReport(task.name, tuple(dict.fromkeys(call.path for call, _ in part.calls)), part.share)
    if (folder / queries.FILE_NAME).exists():  # other examples have another spread, but are the same task
        with queries.reading(folder) as db:
            task = next((Task(task.name, s["source"]) for s in queries.scopes(db) if s["name"] == task.name), task)
    try:
        where = (
            device.type if device.type == "cpu" else f"{'rocm' if torch.version.hip else device.type}:{device.index}"
        )
        search((task, backward_of(task)) if backward else (task,), folder, portion, where)
        shipped = shipment.gather(folder, task.name, None, None)
    except InputError as error:
        if task.name not in str(error):  # the caller's own settings are at fault, and not this part
            raise
        return dataclasses.replace(report, why_not=str(error)), []
    operator = operators_from(shipped.evidence, shipped.tasks, shipped.sources)[0]
    kernels = [each for each in (operator.backward if backward else operator.forward) if each.devices]
    if not kernels:
        return dataclasses.replace(report, why_not="no kernel beat eager on this device"), []
    routes = {}
    for call, captured in part.calls:
        same = False
        with contextlib.suppress(NotCapturable):
            same = capture(call.module, call.args, call.kwargs, training=True).key == captured.key
        routes[call.path, repr((captured.spec, captured.leaves))] = call.path, Route(operator, captured, same)
    return dataclasses.replace(report, speedup=kernels[0].evidence["speedup"]["eager"]), list(routes.values())


def _with_routes(model: torch.nn.Module, routes: list[tuple[str, Route]]) -> Any:
    twin = sharing_weights(model)
    for path, route in routes:
        install(twin.get_submodule(path), route)
    return twin


def _kept(
    found: list[tuple[PartReport, list[tuple[str, Route]]]], trial: Trial, say: Callable[[str], None]
) -> tuple[list[tuple[str, Route]], Report]:
    """A part that wins alone may lose in the model, where its weights come from memory, so each is tried there."""
    kept, reports, current = list[tuple[str, Route]](), list[PartReport](), trial.original
    for report, routes in found:
        if routes:
            rival = _with_routes(trial.original, [*kept, *routes])
            why_not = trial.fault(rival)
            if not why_not and trial.race(rival, current, *_PART_RACE).value <= 1:
                why_not = "the whole model is no faster with it"
            if not why_not:
                kept, current = [*kept, *routes], rival
            report = dataclasses.replace(report, used=not why_not, why_not=why_not or "")
        reports.append(report)
    speedup = trial.race(current, trial.original, *_FINAL_RACE) if kept else None
    if speedup and speedup.low <= 1:
        why_not = "the whole model was not proven faster"
        reports = [dataclasses.replace(each, used=False, why_not=each.why_not or why_not) for each in reports]
        kept, speedup = [], None
    for each in reports:
        say(
            f"{each.task}: "
            + (f"swapped in, {each.speedup:.2f}x eager alone" if each.used else f"left, as {each.why_not}")
        )
    if speedup:
        say(f"in all, {speedup.value:.2f}x the original (99% interval {speedup.low:.2f} to {speedup.high:.2f})")
    return kept, Report(speedup, tuple(reports))
