"""One Triton kernel as a template writes it: its pointers, its tunable sizes, its grid and its statements."""

import math
import textwrap
from collections.abc import Iterable

from device_agents.starters.graph import Node
from device_agents.starters.stages import Stage

PROGRAMS = 128  # about as many as a large card runs side by side

_LARGEST_INT32_INDEX = 2**31 - 2**24  # a last block may reach past the end, and its mask must still be right
_WARP = 32
_MOST_WARPS = 16  # of 64 threads, they fill a block
_MOST_SHARED_FLOATS = 227 << 8  # of the largest cards. Starting values fit 64 KiB, which every card has.


class Kernel:
    """`grid` and `constraints` are expressions in the names of `params`. WARPS and STAGES are options of the launch."""

    def __init__(self, family: str, stage: Stage) -> None:
        self.family = family
        self.inputs: dict[Node, str] = {}
        self.outputs = {node: f"out{at}" for at, node in enumerate(stage.outputs)}
        self.largest = max(node.size for node in (*stage.nodes, *stage.inputs))
        self.params: dict[str, int] = {}
        self.choices: dict[str, list[int]] = {}
        self.constraints: list[str] = []
        self.grid = ""
        self.body: list[str] = []

    def pointer(self, node: Node) -> str:
        return self.inputs.setdefault(node.root, f"in{len(self.inputs)}")

    def long(self, index: str, reach: int | None = None) -> str:
        """The index, in 64 bits if offsets made from it need them. They `reach` as far as the largest tensor."""
        return f"{index}.to(tl.int64)" if (reach or self.largest) > _LARGEST_INT32_INDEX else index

    def block(self, name: str, start: int, low: int, high: int, extent: int) -> int:
        """Declare a power of two from `low` to `high`, no longer than `extent` needs. Returns where it starts."""
        high = max(low, min(high, power_of_two(extent)))
        self.choices[name] = [1 << bit for bit in range(low.bit_length() - 1, high.bit_length())]
        self.params[name] = max(low, min(start, high))
        return self.params[name]

    def warps(self, tile: list[str | int], usual: int, most: int) -> None:
        """Declare WARPS for a tile with these sides. A thread starts with `usual` values, and may hold `most`."""
        size = math.prod(self.params[side] if isinstance(side, str) else side for side in tile)
        self.block("WARPS", size // (_WARP * usual), 1, _MOST_WARPS, _MOST_WARPS)
        text = " * ".join(map(str, tile))
        self.constraints += [f"{text} <= {_WARP * most} * WARPS", f"WARPS == 1 or {2 * _WARP} * WARPS <= {text}"]

    def stages(self, floats: str) -> None:
        """Declare STAGES for a loop whose every step loads this many `floats` into shared memory."""
        self.params["STAGES"], self.choices["STAGES"] = 2, [1, 2, 3, 4]
        self.constraints.append(f"{floats} * STAGES <= {_MOST_SHARED_FLOATS}")

    def write(self, text: str) -> None:
        """Add statements, which may all be indented alike."""
        self.body += textwrap.dedent(text).strip("\n").splitlines()


def power_of_two(extent: int) -> int:
    """The least that covers `extent`."""
    return 1 << (extent - 1).bit_length()


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def times(index: str, factor: int) -> str:
    return index if factor == 1 else f"{index} * {factor}"


def plus(amount: int) -> str:
    """To follow an expression."""
    return f" {'+' if amount > 0 else '-'} {abs(amount)}" if amount else ""
