"""Starters in Triton."""

import dataclasses
from collections.abc import Collection, Sequence

from device_agents.starters.graph import Attention, Call, Conv, Matmul, Node, Pool, Transpose
from device_agents.starters.program import Writer
from device_agents.starters.stages import Headed, Stage, Sweep
from device_agents.starters.triton import convolution, library, products, sweeps, windows
from device_agents.starters.triton.kernel import Kernel
from device_agents.starters.triton.unit import Unit


class Kernels:
    """With `libraries`, PyTorch keeps dense products, convolutions and attention, and the rest is fused."""

    def __init__(self, allow_tf32: bool, libraries: bool = False) -> None:
        self._unit, self._libraries = Unit(), libraries
        self._precision = "tf32" if allow_tf32 else "ieee"
        self.families: dict[str, None] = {}

    def has_work(self, steps: Sequence[Stage | Call]) -> bool:
        """Whether a kernel would be written. Beside library calls, transposes alone do not count: they may fold."""
        nodes = [node for step in steps if isinstance(step, Stage) for node in step.nodes]
        own = [node for node in nodes if not self._is_left_to_library(node)]
        return bool(own) and (own == nodes or not all(isinstance(node, Transpose) for node in own))

    def launch(self, stages: Sequence[Stage], later: Collection[Node], writer: Writer) -> None:
        folded = _folded(stages, later)
        waiting = [stage for stage in stages if stage.nodes[0] not in folded]
        while waiting:
            stage = waiting.pop(0)
            head = stage.nodes[0]
            if self._is_left_to_library(head):
                self.families[f"library {'convolution' if isinstance(head, Conv) else type(head).__name__.lower()}"] = (
                    None
                )
                writer.assign(head, library.expression(head, writer, folded))
            elif isinstance(head, Matmul) and (pieces := products.pieces_of(head)) > 1:
                kernel = products.matmul(Headed([head], [head]), self._precision, folded, pieces)
                parts = dataclasses.replace(head, shape=(pieces, *head.shape))
                self._run(kernel, [parts], writer)
                writer.assign(head, f"{writer.value(parts)}.sum(0)")
            else:
                self._run(self._kernel(stage, folded), stage.outputs, writer)
                continue
            waiting = _with_epilogue(stage, waiting, later)

    def _is_left_to_library(self, node: Node) -> bool:
        if isinstance(node, Attention):
            return self._libraries or max(arg.shape[-1] for arg in node.args) > products.WIDEST_HEAD
        if isinstance(node, Matmul):
            return self._libraries and node.lowest is None and node.highest is None
        return self._libraries and isinstance(node, Conv) and not windows.is_depthwise(node)

    def _kernel(self, stage: Stage, folded: Collection[Node]) -> Kernel:
        if isinstance(stage, Sweep):
            return sweeps.write(stage)
        assert isinstance(stage, Headed)
        if isinstance(stage.head, Matmul):
            return products.matmul(stage, self._precision, folded)
        if isinstance(stage.head, Attention):
            return products.attention(stage, self._precision)
        if isinstance(stage.head, Transpose):
            return products.transpose(stage)
        if isinstance(stage.head, Pool) or windows.is_depthwise(stage.head):
            return windows.write(stage)
        return convolution.write(stage, self._precision)

    def _run(self, kernel: Kernel, outputs: Sequence[Node], writer: Writer) -> None:
        self.families[kernel.family] = None
        tensors = [*map(writer.pointer, kernel.inputs), *map(writer.allocate, outputs)]
        writer.body.append(self._unit.launch(kernel, tensors))

    def imports(self) -> list[str]:
        return ["import triton", "import triton.language as tl"]

    def definitions(self) -> list[str]:
        return self._unit.definitions()


def _folded(stages: Sequence[Stage], later: Collection[Node]) -> set[Node]:
    """Transposes that only products read, and as the same matrices. Those need no copy."""
    found: set[Node] = {stage.nodes[0] for stage in stages if isinstance(stage.nodes[0], Transpose)}
    found -= set(later)
    for arg, reader in (read for stage in stages for read in stage.reads()):
        if not isinstance(reader, Matmul) or arg.shape[-2:] != arg.root.shape[-2:]:
            found.discard(arg.root)
    return found


def _with_epilogue(stage: Stage, waiting: list[Stage], later: Collection[Node]) -> list[Stage]:
    """What is left to run once the stage's head is in memory. Its epilogue joins the next sweep if it can."""
    head, *rest = stage.nodes
    if not rest:
        return waiting
    alone = Sweep(rest, [node for node in stage.outputs if node is not head])
    if not waiting or not isinstance(waiting[0], Sweep):
        return [alone, *waiting]
    joined = Sweep(list(rest))
    for node in waiting[0].nodes:
        if not joined.takes(node):
            return [alone, *waiting]
        joined.nodes.append(node)
    needed = {*later, *(node for each in waiting[1:] for node in each.inputs)}
    joined.outputs = [node for node in joined.nodes if node in needed]
    return [joined, *waiting[1:]]
