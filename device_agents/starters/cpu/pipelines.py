"""Run consecutive stages a few samples at a time, so that what passes between them stays in the cache."""

from collections.abc import Iterator, Sequence

import torch

from device_agents.starters.cpu.unit import Unit, indented
from device_agents.starters.graph import Conv, Node, Pool
from device_agents.starters.stages import Headed, Stage, Sweep, pattern_of

_WORTHWHILE = 1 << 18  # floats that the first stage writes
_SLICE_FLOATS = 1 << 17
_FIRST_SLOT = 8  # of scratch memory; templates have those before it


def samples_of(stage: Stage) -> int:
    """How many samples its template counts."""
    return stage.head.shape[0] if isinstance(stage, Headed) and isinstance(stage.head, Conv | Pool) else 1


def group(stages: Sequence[Stage]) -> Iterator[list[Stage]]:
    """Every stage, in pipelines or alone."""
    run: list[Stage] = []
    for stage in stages:
        if run and not _continues(run, stage):
            yield run
            run = []
        run.append(stage)
    yield run


def _continues(run: list[Stage], stage: Stage) -> bool:
    samples, made = samples_of(run[0]), {node for each in run for node in each.outputs}
    if samples < 2 or run[0].nodes[0].size < _WORTHWHILE or made.isdisjoint(stage.inputs):
        return False
    if isinstance(stage, Sweep):
        divided = stage.size if stage.span.along == 1 else stage.span.outer
        if divided % samples or not stage.can_index(samples):
            return False
    elif samples_of(stage) != samples:
        return False
    outermost = [pattern_of(arg, reader)[-1:] for arg, reader in stage.reads() if arg.root in made]
    return all(each and each[0][1] and each[0][0] % samples == 0 for each in outermost)


def write(unit: Unit, stages: Sequence[Stage], calls: Sequence[tuple[str, list[Node]]], passed: Sequence[Node]) -> str:
    """Define the function that makes `calls` for each slice. It takes the tensors `passed`, and keeps the rest."""
    samples, names = samples_of(stages[0]), {node: f"t{at}" for at, node in enumerate(passed)}
    last_use = {node: at for at, (_, nodes) in enumerate(calls) for node in nodes}
    slots: list[list[Node]] = []
    for at, stage in enumerate(stages):
        for node in (node for node in stage.outputs if node not in names):
            index = next((index for index, each in enumerate(slots) if last_use[each[-1]] < at), len(slots))
            slots += [[]] * (index == len(slots))
            slots[index].append(node)
            names[node] = f"slot{index} - first * {node.size // samples}"
    sizes = [max(node.size for node in slot) // samples for slot in slots]
    start = 1 << (
        max(1, min(_SLICE_FLOATS // max(sizes, default=1), samples // torch.get_num_threads())).bit_length() - 1
    )
    unit.parameter("SLICE", start, [count for count in (1, 2, 4, 8, 16) if count <= samples])
    unit.parameter("SLICE_PER_THREAD", int(samples % (start * torch.get_num_threads()) == 0), [0, 1])
    inside = [f"const int64_t first = slice * SLICE, last = std::min<int64_t>(first + SLICE, {samples});"]
    inside += [
        f"float* slot{at} = scratch<{_FIRST_SLOT + at}>(SLICE * int64_t({size}));" for at, size in enumerate(sizes)
    ]
    inside += [f"{name}({', '.join(names[node] for node in nodes)}, first, last);" for name, nodes in calls]
    slices = f"ceil_div({samples}, SLICE)"
    body = [
        "auto run = [=](int64_t slice) {",
        *indented(inside),
        "};",
        "// A slice goes either to one thread, or to all of them, a stage at a time.",
        f"if (SLICE_PER_THREAD && {slices} > 1) share({slices}, run);",
        f"else for (int64_t slice = 0; slice < {slices}; slice++) run(slice);",
    ]
    made = {node for stage in stages for node in stage.outputs}
    kinds = [
        "float" if node in made else "const bool" if node.dtype == torch.bool else "const float" for node in passed
    ]
    return unit.define("pipeline", [f"{kind}* {names[node]}" for kind, node in zip(kinds, passed, strict=True)], body)
