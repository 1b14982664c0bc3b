"""A stage's elementwise nodes as statements on tiles."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from device_agents.starters import access, formulas
from device_agents.starters.access import Loops
from device_agents.starters.graph import Node, Number
from device_agents.starters.stages import Headed, Stage, pattern_of
from device_agents.starters.triton.kernel import Kernel

_PRIMITIVES = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}",
    "maximum": "nan_maximum({0}, {1})", "minimum": "nan_minimum({0}, {1})", "select": "tl.where({0} > {1}, {2}, {3})",
    **{name: f"tl.{name}({{0}})" for name in ("abs", "sqrt", "exp", "log", "erf", "sigmoid")},
    **{name: f"{name}_f32({{0}})" for name in ("expm1", "log1p", "tanh")},
}  # fmt: skip
_FLOAT32 = torch.finfo(torch.float32)


class Tile(NamedTuple):
    """The indices that a kernel has at hand."""

    loops: Sequence[Loops]  # ways to count the elements. An operand is read by the first that fits it.
    masks: Mapping[str, str]  # for each variable that may pass its extent


class Values:
    """Writes each load and each node once, for as long as its name is in scope."""

    def __init__(self, kernel: Kernel, stage: Stage) -> None:
        self._kernel, self._stage = kernel, stage
        self.names = {node: f"v{at}" for at, node in enumerate(stage.nodes)}
        self.known: set[Node] = set()
        self._loaded: dict[str, str] = {}
        self._loads = 0

    def compute(self, wanted: Sequence[Node], tile: Tile) -> list[str]:
        """Statements for those of `wanted` that the stage computes, and for what they need."""
        lines: list[str] = []
        for node in formulas.needed(wanted, set(self._stage.nodes) - self.known):
            operands = [self.operand(arg, node, tile, lines) for arg in node.args]
            lines.append(f"{self.names[node]} = {_PRIMITIVES[node.op].format(*operands)}")
            self.known.add(node)
        return lines

    def operand(self, arg: Node, reader: Node, tile: Tile, lines: list[str]) -> str:
        """Its name. If it has yet to be loaded, that statement is added to `lines`."""
        if isinstance(arg, Number):
            return number(arg.value)
        if arg.root in self.names:
            return self.names[arg.root]
        pattern = pattern_of(arg, reader)
        loops = next(each for each in tile.loops if access.terms(pattern, each) is not None)
        offset = access.offset(pattern, loops, divide="//")
        mask = " & ".join({tile.masks[word]: None for word in re.findall(r"\w+", offset) if word in tile.masks})
        place = self._kernel.pointer(arg) + f" + {offset}" * (offset != "0")
        text = f"tl.load({place}{f', mask={mask}' * bool(mask)}){'.to(tl.float32)' * (arg.dtype == torch.bool)}"
        if text not in self._loaded:
            self._loaded[text] = f"u{self._loads}"
            self._loads += 1
            lines.append(f"{self._loaded[text]} = {text}")
        return self._loaded[text]

    def forget(self, nodes: Sequence[Node]) -> None:
        """At the end of a loop, whose names do not outlive it."""
        self.known -= set(nodes)
        self._loaded.clear()

    def store(self, nodes: Sequence[Node], offset: str, mask: str) -> list[str]:
        return [f"tl.store({self._kernel.outputs[n]} + {offset}, {self.names[n]}, mask={mask})" for n in nodes]


def epilogue(kernel: Kernel, stage: Headed, tile: Tile, offset: str, mask: str) -> None:
    """Finish a template whose results are in `acc`."""
    values = Values(kernel, stage)
    values.names[stage.head] = "acc"
    kernel.body += values.compute(stage.outputs, tile) + values.store(stage.outputs, offset, mask)


def number(value: float) -> str:
    """Triton would take one outside float32's normal range for a float64."""
    if math.isnan(value) or abs(value) > _FLOAT32.max:
        return f'float("{value * math.inf}")'
    if 0 < abs(value) < _FLOAT32.smallest_normal:
        return f"tl.full((), {value!r}, tl.float32)"
    return repr(float(value))
