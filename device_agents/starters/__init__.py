"""Starter kernels: templates for families of operators, matched on a task's graph. docs/starters.md describes them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from device_agents.inductor import candidate, capture
from device_agents.starters import algebra, cpu, graph, lowering, program, stages, triton
from device_agents.starters.graph import Call, Node, Reduce, Span

__all__ = ["starters"]

_PIECES_PER_CORE = 8
_SHORTEST_PIECE = 4096


def starters(task_source: str, model: torch.nn.Module, inputs: list[Any], device: str) -> list[tuple[str, str]]:
    """(note, candidate source) pairs, the most promising first. None is known to be right or fast until it is judged.

    The arguments are as for `inductor.seeds`. A task with no float32 operator that has a template gets none.
    Raises `NoSeedError` if the task is not one graph.
    """
    traced = capture.trace(model, inputs)
    if not traced.inputs:
        return []
    names = candidate.argument_names(model, inputs, traced)
    plain = lowering.lower(capture.without_mutation(traced), names, traced.inputs)
    graphs = [(plain, "")]
    if simpler := algebra.simplify(plain):
        graphs.insert(0, (simpler[0], f", algebra: {simpler[1]}"))
    found: dict[str, str] = {}
    for whole, remark in graphs:
        outputs = graph.rewritten(whole, _splitter(_cores(device)))
        steps = stages.partition(outputs)
        for kernels in _ways(device, steps):
            written = program.write(steps, outputs, kernels, names, traced.inputs)
            source = candidate.assemble(task_source, model, inputs, traced, written)
            found.setdefault(source, f"starter: {', '.join(kernels.families)}{remark}")
    return [(note, source) for source, note in found.items()]


def _ways(device: str, steps: Sequence[stages.Stage | Call]) -> Sequence[program.Kernels]:
    """Those that would write a kernel for these steps."""
    if not any(isinstance(step, stages.Stage) for step in steps):
        return []
    if device == "cpu":
        return [cpu.Kernels(winograd) for winograd in (True, False)]
    switches: Any = torch.backends.mkldnn if device == "xpu" else torch.backends.cuda.matmul
    ways = (triton.Kernels(bool(switches.allow_tf32), libraries) for libraries in (True, False))
    return [kernels for kernels in ways if kernels.has_work(steps)]


def _cores(device: str) -> int:
    return torch.get_num_threads() if device == "cpu" else 128


def _splitter(cores: int) -> Callable[[Node], Node | None]:
    """A reduction with fewer results than there are cores is done in pieces, and then over the pieces."""

    def split(node: Node) -> Node | None:
        if not isinstance(node, Reduce) or node.op in ("mean", "variance"):
            return None
        outer, along, inner = node.span
        if outer * math.ceil(inner / _SHORTEST_PIECE * 4) >= cores:
            return None
        most = min(_PIECES_PER_CORE * cores, along * inner // _SHORTEST_PIECE, along // 2)
        pieces = next((count for count in range(most, 1, -1) if along % count == 0), None)
        if pieces is None:
            return None
        partial = Reduce(node.args, (outer, pieces, inner), node.op, Span(outer * pieces, along // pieces, inner))
        return graph.reduce(node.op, partial, [1])

    return split
