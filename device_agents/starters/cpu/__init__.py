"""Starters in C++."""

from collections.abc import Collection, Sequence

from device_agents.native import cpp
from device_agents.starters.cpu import headed, pipelines, sweeps
from device_agents.starters.cpu.unit import Names, Unit
from device_agents.starters.graph import Conv, Node, Pool
from device_agents.starters.program import Writer
from device_agents.starters.stages import Headed, Stage, Sweep

_MAPPED_FLOATS = 1 << 23  # glibc maps so large a block afresh in each call, and every page of it faults


def ways() -> list["Kernels"]:
    """From the one that is likely fastest to the one that rounds most like PyTorch."""
    amx = cpp.instruction_set() == "avx512" and "amx_bf16" in cpp.cpu_features()
    plain = [Kernels(winograd, tiles=False) for winograd in (True, False)]
    return [Kernels(winograd=True, tiles=True), *plain] if amx else plain


class Kernels:
    def __init__(self, winograd: bool, tiles: bool) -> None:
        self._unit, self._winograd, self._tiles = Unit(), winograd, tiles
        self.families = self._unit.families

    def launch(self, stages: Sequence[Stage], later: Collection[Node], writer: Writer) -> None:
        groups = list(pipelines.group(stages))
        for at, run in enumerate(groups):
            read_later = {*later, *(node for each in groups[at + 1 :] for stage in each for node in stage.inputs)}
            samples = pipelines.samples_of(run[0])
            calls = [self._define(stage, samples, read_later) for stage in run]
            made = [node for stage in run for node in stage.outputs]
            inputs = list(dict.fromkeys(node for _, nodes in calls for node in nodes if node not in made))
            outputs = [node for node in made if node in read_later]
            if len(run) > 1:
                name, bounds = pipelines.write(self._unit, run, calls, [*inputs, *outputs]), []
            else:
                name, bounds = calls[0][0], ["0", str(samples)] * _takes_samples(run[0])
            arguments = [*map(writer.pointer, inputs), *map(writer.allocate, outputs), *bounds]
            for node in (node for node in outputs if node.size >= _MAPPED_FLOATS):
                advise = self._unit.define("advise", ["float* p", "int64_t n"], ["huge_pages(p, n);"])
                writer.body.append(f"lib.{advise}({writer.value(node)}, {node.size})")
            writer.body.append(f"lib.{name}({', '.join(arguments)})")

    def _define(self, stage: Stage, samples: int, read_later: Collection[Node]) -> tuple[str, list[Node]]:
        if isinstance(stage, Sweep):
            streams = all(node in read_later for node in stage.outputs)
            (family, body), inputs = sweeps.write(stage, self._unit, samples, streams), stage.inputs
        else:
            assert isinstance(stage, Headed)
            family, body, inputs = headed.write(stage, self._unit, self._winograd, self._tiles)
        self.families[family] = None
        parameters = [*Names(stage).parameters(), *["int64_t first", "int64_t last"] * _takes_samples(stage)]
        return self._unit.define(family.lower().replace(" ", "_"), parameters, body), [*inputs, *stage.outputs]

    def imports(self) -> list[str]:
        return ["from device_agents.native import load_cpp"]

    def definitions(self) -> list[str]:
        unit = self._unit
        choices = {name: values for name, values in unit.choices.items() if len(values) > 1}
        settings = [f"PARAMS = {unit.params}", *[f"CHOICES = {choices}"] * bool(choices)]
        settings += [f"CONSTRAINTS = {[*unit.constraints]}"] * bool(unit.constraints)
        library = f"SOURCE = r'''\n{unit.source()}'''\nlib = load_cpp(SOURCE, defines=PARAMS)"
        return ["\n".join(settings), library, *unit.helpers]


def _takes_samples(stage: Stage) -> bool:
    return isinstance(stage, Sweep) or isinstance(stage.nodes[0], Conv | Pool)
