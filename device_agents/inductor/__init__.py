"""Seed a search with TorchInductor's code. Every private name of torch that this needs stays in this package."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from device_agents.inductor import candidate, capture, wrapper
from device_agents.inductor.capture import NoSeedError

__all__ = ["NoSeedError", "seeds"]


def seeds(
    task_source: str, model: torch.nn.Module, inputs: list[Any], device: str, others: Sequence[list[Any]] = ()
) -> list[tuple[str, str]]:
    """(note, candidate source) pairs: Inductor's default code, then the variants of it that differ.

    `model` is built from `get_init_inputs()` and is in eval mode; it and `inputs` are on `device`, and stay as they
    are. Nothing is built or run. A task that Inductor gives wholly to libraries has a seed with no kernel of its own.
    With `others`, which are inputs of other sizes, the code takes any size along the dimensions that differ, if it can.
    Raises `NoSeedError`.
    """
    if device.partition(":")[0] not in ("cpu", "cuda", "xpu"):
        raise NoSeedError(f'expected the device "cpu", "cuda" or "xpu", received "{device}"')
    if varying := capture.varying_sizes(inputs, others):
        with contextlib.suppress(NoSeedError):
            return _seeds(task_source, model, inputs, capture.trace(model, inputs, varying))
    return _seeds(task_source, model, inputs, capture.trace(model, inputs))


def _seeds(task_source: str, model: torch.nn.Module, inputs: list[Any], traced: capture.Trace) -> list[tuple[str, str]]:
    def seed(**options: Any) -> str:
        code, constants = capture.generate(traced, options)
        program = wrapper.convert(code, candidate.argument_names(model, inputs, traced), traced.inputs, constants)
        return candidate.assemble(task_source, model, inputs, traced, program)

    found = {seed(): "TorchInductor's code"}
    if any("convolution" in str(node.target) for node in traced.graph.graph.nodes):
        with contextlib.suppress(NoSeedError):
            found.setdefault(seed(layout_optimization=False), "TorchInductor's code without channels-last layouts")
    return [(note, source) for source, note in found.items()]
