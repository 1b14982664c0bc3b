"""Check and time a whole model beside another, on the caller's own weights and inputs."""

import copy
import random
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from device_agents.judge import statistics
from device_agents.records import Ratio
from evolve.live.capture import copied, sharing_weights
from evolve.live.parts import wait_for

_MOST_ROUNDS = 200
_SAMPLE_S = 0.005
_OWN_ERROR_FACTOR = 10
_SCALE_FRACTION = {torch.float16: 2**-7, torch.bfloat16: 2**-5}  # of a whole model, through which errors add up
_LARGEST_DOUBLED = 500_000_000  # parameters


@dataclass(frozen=True)
class Step:
    """One call in `eval()`, and with `backward` its gradients too."""

    args: Any
    kwargs: Any
    device: torch.device
    backward: bool
    outside: tuple[torch.Tensor, ...]  # weights that are no parameters of the model, such as a closure's

    def arguments(self, wide: bool = False) -> Any:
        def prepared(x: torch.Tensor) -> torch.Tensor:
            return (x.double() if wide else x).requires_grad_(self.backward) if x.is_floating_point() else x

        return tree_map_only(torch.Tensor, prepared, copied((self.args, self.kwargs)))

    def run(self, model: torch.nn.Module, arguments: Any) -> list[torch.Tensor]:
        with torch.set_grad_enabled(self.backward):
            outputs = [x for x in tree_leaves(model(*arguments[0], **arguments[1])) if isinstance(x, torch.Tensor)]
        ends = [x for x in outputs if x.requires_grad]
        if self.backward and ends:
            given = (*tree_leaves(arguments), *model.parameters(), *self.outside)
            sources = [x for x in given if isinstance(x, torch.Tensor) and x.requires_grad]
            pulls = [
                torch.arange(x.numel(), device=x.device).remainder(7).sub(2).view(x.shape).to(x.dtype) for x in ends
            ]
            outputs += torch.autograd.grad(ends, sources, pulls, materialize_grads=True)
        wait_for(self.device)
        return [x.detach() for x in outputs]


class Trial:
    def __init__(self, model: torch.nn.Module, step: Step) -> None:
        self._step, self.original = step, sharing_weights(model).eval()
        self._own = exact = step.run(self.original, step.arguments())
        if sum(each.numel() for each in model.parameters()) <= _LARGEST_DOUBLED:
            try:
                exact = step.run(copy.deepcopy(self.original).double(), step.arguments(wide=True))
            except RuntimeError:
                exact = self._own
        self._allowed = [
            max(_OWN_ERROR_FACTOR * _largest(own - right), _SCALE_FRACTION.get(own.dtype, 1e-4) * _largest(own))
            if own.is_floating_point()
            else 0.0
            for own, right in zip(self._own, exact, strict=True)
        ]

    def fault(self, model: torch.nn.Module) -> str | None:
        try:
            found = self._step.run(model, self._step.arguments())
        except Exception as error:
            return f"the model fails with it: {type(error).__name__}: {str(error)[:200]}"
        for at, (ours, theirs, allowed) in enumerate(zip(found, self._own, self._allowed, strict=True)):
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0, allowed, equal_nan=True):
                return f"the model's result {at} is wrong with it, on the real weights and inputs"
        return None

    def race(self, ours: torch.nn.Module, theirs: torch.nn.Module, seconds: float, fewest_rounds: int) -> Ratio:
        """Their time over ours, in turns."""
        repeats = max(1, min(100, round(_SAMPLE_S / min(self._time(each, 1) for each in (ours, theirs) * 2))))
        times: tuple[list[float], list[float]] = ([], [])
        until = time.monotonic() + seconds
        while len(times[0]) < fewest_rounds or (len(times[0]) < _MOST_ROUNDS and time.monotonic() < until):
            for side in random.SystemRandom().sample(range(2), 2):
                times[side].append(self._time((theirs, ours)[side], repeats))
        return statistics.ratio(*times)

    def _time(self, model: torch.nn.Module, repeats: int) -> float:
        batch = [self._step.arguments() for _ in range(repeats)]
        wait_for(self._step.device)
        began = time.perf_counter()
        for arguments in batch:
            self._step.run(model, arguments)
        return time.perf_counter() - began


def _largest(x: torch.Tensor) -> float:
    return float(x.nan_to_num(0.0, 0.0, 0.0).abs().max()) if x.numel() else 0.0
