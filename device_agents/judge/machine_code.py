"""Read the x86 code that samples fell in, with binutils: what kind of work it does, and which line it came from."""

import bisect
import collections
import itertools
import platform
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_BEFORE, _AFTER, _LONGEST = 8 << 10, 4 << 10, 192 << 10  # bytes of code to read around the samples, and in all
_LINE = re.compile(r"^ *([0-9a-f]+):\t(\S+) *(.*)$|^[0-9a-f]+ <.*>:$", re.MULTILINE)
_OPERATIONS = r"v?(?:add|sub|mul|div|max|min|sqrt|rcp|rsqrt|round|rndscale|scalef|hadd|cmp|u?comi|fn?m(?:add|sub))\w*"
_SCALAR_ARITHMETIC, _VECTOR_ARITHMETIC = re.compile(_OPERATIONS + "s[sdh]"), re.compile(_OPERATIONS + "p[sdh]")
_WHOLE_MOVE = re.compile(r"v?mov(?:[au]p[sd]|dq[au]\d*|ntp[sd]|ntdq)")
_MATHS = re.compile(
    r"<((?:exp|exp2|expm1|log|log2|log10|log1p|pow|a?sinh?|a?cosh?|a?tanh?|atan2|sincos|erfc?|cbrt|fmax|fmin|fmod|hypot"
    r"|l?l?round|ldexp|frexp|[lt]gamma)f?)@plt>"
)


@dataclass
class Block:
    """A straight run of instructions. The counts are of instructions, and `samples` are by address."""

    start: int
    repeats_at: int = 0  # the address of its jump to its own start, if it is a whole loop
    samples: collections.Counter[int] = field(default_factory=collections.Counter)
    scalar: int = 0
    arithmetic: int = 0  # on vectors
    shuffles: int = 0  # and masks, conversions and integer operations, on wide vectors
    packed: int = 0  # all that works on whole vectors
    accesses: int = 0
    elements: int = 0  # moves of one number between memory and a vector register
    calls: dict[int, str] = field(default_factory=dict)  # to scalar maths functions, by address
    stored: set[str] = field(default_factory=set)  # fixed places on the stack, to which a vector is written
    loaded: set[str] = field(default_factory=set)

    @property
    def spills(self) -> int:
        """A constant that is only read from the stack, or a result that is only left there, costs little."""
        return len(self.stored & self.loaded)

    @property
    def kind(self) -> str:
        """One of "scalar", "spilling", "vector", or "control" where it touches no floating-point number."""
        if self.scalar + self.elements > 2 * self.packed:
            return "scalar"
        if self.spills >= max(2, 0.1 * self.arithmetic) and self.arithmetic and not self.calls:
            return "spilling"
        return "vector" if self.packed else "control"

    def add(self, address: int, name: str, operands: str, stack_slot: re.Pattern[str]) -> None:
        in_memory = "(" in operands and name != "lea" and not name.startswith(("nop", "prefetch"))
        self.accesses += in_memory and "%rip" not in operands
        if name.startswith("j") and operands.startswith(f"{self.start:x} "):
            self.repeats_at = address
        elif name.startswith("call") and (function := _MATHS.search(operands)):
            self.calls[address] = function[1]
        elif _SCALAR_ARITHMETIC.fullmatch(name):
            self.scalar += 1
        elif re.fullmatch(r"v?(?:movs[sd]|insertps|extractps)", name):
            self.elements += in_memory
        elif "mm" in operands:
            computes = bool(_VECTOR_ARITHMETIC.fullmatch(name))
            self.arithmetic += computes
            # Scalar code too copies, clears and masks whole xmm registers.
            wide = "%ymm" in operands or "%zmm" in operands
            self.shuffles += wide and not computes and not re.search("mov|broadcast|gather|scatter", name)
            self.packed += computes or wide or (in_memory and bool(_WHOLE_MOVE.fullmatch(name)))
            if slot := stack_slot.search(operands):
                (self.stored if operands.endswith(slot[0]) else self.loaded).add(slot[0])


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, errors="replace", timeout=5, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def sampled_blocks(path: str, samples: Mapping[int, int]) -> list[Block]:
    """The blocks that hold these addresses of a library. Empty on other processors, and without objdump."""
    start, stop = max(min(samples) - _BEFORE, 0), max(samples) + _AFTER
    if platform.machine() != "x86_64" or stop - start > _LONGEST:
        return []
    span = f"--start-address={start}", f"--stop-address={stop}"
    return blocks_of(_output("objdump", "-d", "--no-show-raw-insn", *span, path), samples)


def blocks_of(listing: str, samples: Mapping[int, int]) -> list[Block]:
    code, starts, framed = [], set[int](), False
    for address, name, operands in _LINE.findall(listing):
        framed = bool(address) and (framed or (name, operands) == ("mov", "%rsp,%rbp"))
        if address:
            code.append((int(address, 16), name, operands.partition("#")[0].strip(), framed))
    for (_, name, operands, _), following in itertools.pairwise(code):
        if name.startswith(("j", "ret")):
            starts.add(following[0])
            starts.update(int(target, 16) for target in re.findall(r"^([0-9a-f]+) <", operands))
    if not code:
        return []
    edges, blocks = sorted({0, *starts}), dict[int, Block]()
    for address, count in samples.items():
        index = bisect.bisect(edges, address)
        blocks.setdefault(index, Block(edges[index - 1])).samples[address] = count
    slots = {False: re.compile(r"-?\w*\(%rsp\)"), True: re.compile(r"-?\w*\(%r[sb]p\)")}
    for address, name, operands, framed in code:
        if block := blocks.get(bisect.bisect(edges, address)):
            block.add(address, name, operands, slots[framed])
    return list(blocks.values())


def lines(path: str, addresses: Iterable[int]) -> dict[int, list[int]]:
    """For each address, its lines in the candidate's C++: the innermost first, then those that it was inlined into."""
    parts = re.split(r"(?m)^0x([0-9a-f]+)$", _output("addr2line", "-a", "-i", "-e", path, *map(hex, addresses)))
    return {
        int(address, 16): [int(line) for line in re.findall(r"(?m)(?:^|/)kernel\.cpp:([1-9]\d*)", frames)]
        for address, frames in zip(parts[1::2], parts[2::2], strict=True)
    }
