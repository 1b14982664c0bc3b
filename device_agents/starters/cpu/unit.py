"""What a starter's C++ consists of: templates, parameters, and a function for each stage."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources

import torch

from device_agents.native import cpp
from device_agents.starters import access, formulas
from device_agents.starters.access import Loops
from device_agents.starters.graph import FUNCTIONS, Map, Node, Number
from device_agents.starters.stages import Stage, pattern_of

_PRIMITIVES = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}",
    "maximum": "kf::max({0}, {1})", "minimum": "kf::min({0}, {1})", "select": "{0} > {1} ? {2} : {3}",
    **{name: f"kf::{name}({{0}})" for name in FUNCTIONS},
}  # fmt: skip
_LARGEST_FLOAT = torch.finfo(torch.float32).max


@dataclass
class Unit:
    wide: bool = field(default_factory=lambda: cpp.instruction_set() in ("avx512", "neon"))  # 32 vector registers
    lanes: int = field(default_factory=lambda: {"avx512": 16, "avx2": 8}.get(cpp.instruction_set(), 4))
    params: dict[str, int] = field(default_factory=dict)
    choices: dict[str, list[int]] = field(default_factory=dict)
    constraints: dict[str, None] = field(default_factory=dict)
    templates: dict[str, None] = field(default_factory=dict)
    helpers: dict[str, None] = field(default_factory=dict)  # Python
    families: dict[str, None] = field(default_factory=dict)
    functions: dict[tuple[str, str], str] = field(default_factory=dict)  # names, by parameters and body

    def __post_init__(self) -> None:
        self.use("share")
        self.parameter("CHUNKS", 8, [1, 32])

    def use(self, *templates: str) -> None:
        self.templates |= dict.fromkeys(templates)

    def parameter(self, name: str, value: int, choices: Sequence[int]) -> None:
        """Stages share it, and the first decides where it starts."""
        self.params.setdefault(name, value)
        self.choices[name] = sorted({*self.choices.get(name, ()), value, *choices})

    def define(self, stem: str, parameters: Sequence[str], body: Sequence[str]) -> str:
        """The function's name. Equal layers share one."""
        key = ", ".join(parameters), "\n".join(indented(body))
        return self.functions.setdefault(key, f"{stem}_{len(self.functions)}")

    def source(self) -> str:
        folder = resources.files(__package__) / "templates"
        opening = "#include <kernelfarm/simd.h>\n#include <kernelfarm/loops.h>\nusing namespace kf;\n"
        functions = [
            f'extern "C" void {name}({head}) {{\n{body}\n}}\n' for (head, body), name in self.functions.items()
        ]
        return "\n".join([opening, *((folder / f"{name}.h").read_text() for name in self.templates), *functions])


def indented(lines: Sequence[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def number(value: float) -> str:
    if math.isnan(value) or abs(value) > _LARGEST_FLOAT:
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"{float(f'{value:.9g}')!r}f"


class Names:
    """A stage's pointers and values, as its function knows them."""

    def __init__(self, stage: Stage) -> None:
        self.inputs = {node: f"in{at}" for at, node in enumerate(stage.inputs)}
        self.outputs = {node: f"out{at}" for at, node in enumerate(stage.outputs)}
        self.values = {node: f"v{at}" for at, node in enumerate(stage.nodes)}

    def parameters(self) -> list[str]:
        inputs = [
            f"const {'bool' if node.dtype == torch.bool else 'float'}* {name}" for node, name in self.inputs.items()
        ]
        return [*inputs, *(f"float* {name}" for name in self.outputs.values())]

    def address(self, arg: Node, reader: Node, loops: Loops) -> str:
        return f"{self.inputs[arg.root]} + {access.offset(pattern_of(arg, reader), loops)}"

    def read(self, arg: Node, reader: Node, loops: Loops) -> str:
        """A vector of an operand that the stage does not compute."""
        if isinstance(arg, Number):
            return f"splat({number(arg.value)})"
        pattern = pattern_of(arg, reader)
        if loops[-1][0] == "j" and loops[-1][1] > 1 and pattern[0][1]:
            return f"part.load({self.address(arg, reader, loops)})"
        return f"splat({self.inputs[arg.root]}[{access.offset(pattern, loops)}])"

    def destination(self, node: Node, loops: Loops) -> str:
        return f"{self.outputs[node]} + {access.offset(access.pattern(node.shape, node.shape), loops)}"

    def compute(self, nodes: Sequence[Map], loops: Loops, known: dict[Node, str]) -> list[str]:
        """Statements for `nodes`. `known` gives the stage's other values that they need."""

        def leaf(arg: Node, reader: Node) -> str:
            return known.get(arg.root) or self.read(arg, reader, loops)

        return [
            f"const vec {name} = {text};" for name, text in formulas.statements(nodes, self.values, _PRIMITIVES, leaf)
        ]
