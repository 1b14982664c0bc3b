"""Profile a model, and rank the parts that can be tasks by their share of its time."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from evolve.live.capture import Captured, NotCapturable, capture, copied, sharing_weights

_FEWEST_PASSES, _SECONDS = 5, 1.0
_MOST_INNER_CALLS = 16
_MOST_HEAVY, _MOST_OPERATIONS = 3, 64  # in one part, so that a search can cover it and a model can read it


@dataclass
class Call:
    path: str
    module: torch.nn.Module
    args: Any
    kwargs: Any
    inner: list["Call"] = field(default_factory=list)
    own_s: float = float("inf")  # the least of any pass, outside its inner calls
    latest_s: float = 0.0

    @property
    def seconds(self) -> float:
        return self.own_s + sum(each.seconds for each in self.inner)

    @property
    def size(self) -> int:
        return 1 + sum(each.size for each in self.inner)


@dataclass
class Part:
    """All the calls that are one task."""

    name: str
    share: float = 0.0
    calls: list[tuple[Call, Captured]] = field(default_factory=list)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


def _profile(model: torch.nn.Module, args: Any, kwargs: Any, device: torch.device) -> Call:
    """The tree of module calls, each with its quickest time. The first pass keeps their arguments."""
    model, calls, stack = sharing_weights(model).eval(), list[Call](), list[tuple[Call, float]]()
    paths = {module: path for path, module in model.named_modules()}
    first, position = True, 0

    def enter(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal position
        if first:
            calls.append(Call(paths[module], module, *copied((args, kwargs))))
            if stack:
                stack[-1][0].inner.append(calls[-1])
        if position >= len(calls) or calls[position].module is not module:
            raise NotCapturable("it calls other modules each time that it runs")
        wait_for(device)
        stack.append((calls[position], time.perf_counter()))
        position += 1

    def leave(*_: Any) -> None:
        wait_for(device)
        call, began = stack.pop()
        call.latest_s = time.perf_counter() - began
        if not first:
            call.own_s = min(call.own_s, call.latest_s - sum(each.latest_s for each in call.inner))

    hooks = [each.register_forward_pre_hook(enter, with_kwargs=True) for each in paths]
    hooks += [each.register_forward_hook(leave) for each in paths]
    until = time.monotonic() + _SECONDS
    for number in itertools.count():
        if number > _FEWEST_PASSES and time.monotonic() > until:
            break
        given, named = copied((args, kwargs))
        with torch.no_grad():
            model(*given, **named)
        first, position = False, 0
    for hook in hooks:
        hook.remove()
    return calls[0]


def ranked(model: torch.nn.Module, args: Any, kwargs: Any, device: torch.device) -> tuple[list[Part], list[str]]:
    """The largest share first, and why each call that is in no part was left out."""
    root, parts, refusals = _profile(model, args, kwargs, device), dict[str, Part](), list[str]()

    total_s = root.seconds

    def choose(call: Call) -> None:
        try:
            if call.size > _MOST_INNER_CALLS:
                raise NotCapturable("it is too large")
            found = capture(call.module, call.args, call.kwargs)
            if call.inner and (found.heavy > _MOST_HEAVY or found.operations > _MOST_OPERATIONS):
                raise NotCapturable("it is too large")
        except NotCapturable as error:
            refusals.extend([f"{call.path or 'it'} is left as it is, since {error}"] * (not call.inner))
            for each in call.inner:
                choose(each)
            return
        part = parts.setdefault(found.key, Part(getattr(call.module, "task_name", type(call.module).__name__)))
        part.share += call.seconds / total_s
        part.calls.append((call, found))

    choose(root)
    return sorted(parts.values(), key=lambda part: -part.share), refusals
