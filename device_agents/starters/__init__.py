"""Starter kernels: templates for families of operators, matched on a task's graph. docs/starters.md describes them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from device_agents.inductor import candidate, capture
from device_agents.starters import algebra, cpu, graph, lowering, program, splitting, stages, triton
from device_agents.starters.graph import Call, Node

__all__ = ["starters"]

_CARD_CORES = 128

Instance = tuple[str, torch.nn.Module, list[Any]]  # a task's source, its model and its inputs


class _Case(NamedTuple):
    instance: Instance
    traced: capture.Trace
    names: list[str]
    outputs: list[Node]


def starters(
    task_source: str, model: torch.nn.Module, inputs: list[Any], device: str, others: Sequence[Instance] = ()
) -> list[tuple[str, str]]:
    """(note, candidate source) pairs, the most promising first. None is known to be right or fast until it is judged.

    The arguments are as for `inductor.seeds`. Each of `others` is the task at other sizes, and gets kernels too.
    A task with no float32 operator that has a template gets none. Raises `NoSeedError` if it is not one graph.
    """
    plain = [_read(each) for each in ((task_source, model, inputs), *others)]
    if not all(case.traced.inputs for case in plain):
        return []
    simpler = [algebra.simplify(case.outputs) for case in plain]
    found: dict[str, str] = {}
    if simpler[0]:
        cases = [case._replace(outputs=each[0]) if each else case for case, each in zip(plain, simpler, strict=True)]
        found = {source: f"{note}, algebra: {simpler[0][1]}" for source, note in _write(cases, device).items()}
    return [(note, source) for source, note in (found | _write(plain, device)).items()]


def _read(instance: Instance) -> _Case:
    _, model, inputs = instance
    traced = capture.trace(model, inputs)
    names = candidate.argument_names(model, inputs, traced)
    return _Case(instance, traced, names, lowering.lower(capture.without_mutation(traced), names, traced.inputs))


def _write(cases: Sequence[_Case], device: str) -> dict[str, str]:
    """A note for each source."""
    split = functools.partial(splitting.split, cores=torch.get_num_threads() if device == "cpu" else _CARD_CORES)
    graphs = [graph.rewritten(case.outputs, split) for case in cases]
    plans = [stages.partition(outputs) for outputs in graphs]
    found: dict[str, str] = {}
    for kernels in _ways(device, plans[0]):
        written = [
            (*case.instance, case.traced, program.write(steps, outputs, kernels, case.names, case.traced.inputs))
            for case, outputs, steps in zip(cases, graphs, plans, strict=True)
        ]
        source = candidate.assemble_cases(written, kernels.imports(), kernels.definitions())
        found.setdefault(source, ", ".join(kernels.families))
    return found


def _ways(device: str, steps: Sequence[stages.Stage | Call]) -> Sequence[program.Kernels]:
    """Those that would write a kernel for these steps."""
    if not any(isinstance(step, stages.Stage) for step in steps):
        return []
    if device == "cpu":
        return cpu.ways()
    switches: Any = torch.backends.mkldnn if device == "xpu" else torch.backends.cuda.matmul
    ways = (triton.Kernels(bool(switches.allow_tf32), libraries) for libraries in (True, False))
    return [kernels for kernels in ways if kernels.has_work(steps)]
