"""An export's own test."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from device_agents.exported.kernels import Kernel, constructed, flattened
from device_agents.exported.operators import Operator

_SCALE_FRACTION = {torch.float16: 2**-9, torch.bfloat16: 2**-6}


def check(operators: Sequence[Operator]) -> list[str]:
    """Compare each kernel that runs here with the reference in float64, and run opcheck. Returns a line for each."""
    lines = []
    for operator in operators:
        for kernel in (*operator.forward, *operator.backward):
            evidence = kernel.evidence
            label = f"{'backward' if evidence['backward'] else 'forward'} kernel {evidence['id']}, {evidence['sizes']}"
            assert not kernel.failure, f"{label}: it does not load: {kernel.failure}"
            if kernel.devices:
                _check_kernel(operator, kernel, label)
            lines.append(
                f"{label}: {'passed' if kernel.devices else 'not used, as it is for ' + evidence['device']['kind']}"
            )
    return lines


def _check_kernel(operator: Operator, kernel: Kernel, label: str) -> None:
    task, device, backward = kernel.task, kernel.devices[0], kernel.evidence["backward"]
    model = constructed(task.Model, task).to(device)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(0.5 + torch.rand_like(weight))
        arguments = tree_map_only(torch.Tensor, lambda x: x.detach().to(device, copy=True), task.get_inputs())
        inputs: list[torch.Tensor] = []
        flattened(arguments, inputs)
        weights = operator.weights_of(model.layer if backward else model)
        assert kernel.fits(inputs, weights), f"{label}: it does not take the task's own inputs"
        got, own = kernel.run(inputs, weights), _outputs(model, arguments)
        try:
            exact = _outputs(copy.deepcopy(model).double(), tree_map_only(torch.Tensor, _widened, arguments))
        except RuntimeError:
            exact = own
    stated = getattr(task, "JUDGE", {}).get("tolerance")
    for at, (ours, theirs, right) in enumerate(zip(got, own, exact, strict=True)):
        allowed = 0.0
        if theirs.is_floating_point() and theirs.numel():
            error, scale = (float(x.nan_to_num(0.0, 0.0, 0.0).abs().max()) for x in (theirs - right, right))
            allowed = max(10 * error, (stated or _SCALE_FRACTION.get(theirs.dtype, 1e-5)) * scale)
        wanted = right if theirs.is_floating_point() else theirs
        assert torch.allclose(ours.to(wanted.dtype), wanted, 0, allowed, equal_nan=True), (
            f"{label}: output {at} is wrong"
        )
    given = [x for x in tree_leaves(arguments[0]) if isinstance(x, torch.Tensor)] if backward else inputs
    learnt = [x.detach().requires_grad_(backward and x.is_floating_point()) for x in given]
    torch.library.opcheck(operator.op, (*learnt, *(w if backward else w.detach() for w in weights)))


def _outputs(model: Any, arguments: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    flattened(model(*tree_map_only(torch.Tensor, torch.clone, arguments)), found)
    return found


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.double() if x.is_floating_point() else x
