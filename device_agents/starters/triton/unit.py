"""A starter's kernels as a module: parameters, helpers, one function for each distinct kernel, and their launches."""

import re
from collections.abc import Sequence

from device_agents.starters.triton import helpers
from device_agents.starters.triton.kernel import Kernel, indented

_OPTIONS = {"WARPS": "num_warps", "STAGES": "num_stages"}


class Unit:
    def __init__(self) -> None:
        self._params: dict[str, int] = {}
        self._choices: dict[str, list[int]] = {}
        self._constraints: dict[str, None] = {}
        self._prefixes: dict[tuple[str, str], str] = {}  # by family and space
        self._functions: dict[tuple[str, str], str] = {}  # names, by parameters and body

    def launch(self, kernel: Kernel, tensors: Sequence[str]) -> str:
        """Define the kernel, unless an equal layer has, and give the statement that runs it."""
        stem = kernel.family.replace(" ", "_")
        sizes = [f"{name}: tl.constexpr" for name in kernel.params if name not in _OPTIONS]
        parameters = ", ".join([*kernel.inputs.values(), *kernel.outputs.values(), *sizes])
        key = parameters, "\n".join(indented(kernel.body))
        function = self._functions.setdefault(key, f"{stem}_kernel_{len(self._functions)}")
        names = self._declare(kernel, stem.upper())
        values = {name: f'PARAMS["{shared}"]' for name, shared in names.items()}
        settings = [f"{_OPTIONS.get(name, name)}={value}" for name, value in values.items()]
        return f"{function}[({_renamed(kernel.grid, values)},)]({', '.join([*tensors, *settings])})"

    def _declare(self, kernel: Kernel, stem: str) -> dict[str, str]:
        """The module's name for each parameter. Kernels with the same space share them, so a deep model has few."""
        earlier = sum(family == stem for family, _ in self._prefixes)
        space = repr((kernel.params, kernel.choices, kernel.constraints))
        prefix = self._prefixes.setdefault((stem, space), f"{stem}{earlier + 1}" if earlier else stem)
        names = {name: f"{prefix}_{name.removeprefix('BLOCK_')}" for name in kernel.params}
        self._params |= {names[name]: value for name, value in kernel.params.items()}
        self._choices |= {names[name]: values for name, values in kernel.choices.items() if len(values) > 1}
        self._constraints |= {_renamed(rule, names): None for rule in kernel.constraints}
        return names

    def definitions(self) -> list[str]:
        settings = [
            _literal("PARAMS", "{}", [f'"{name}": {value}' for name, value in self._params.items()]),
            _literal("CHOICES", "{}", [f'"{name}": {values}' for name, values in self._choices.items()]),
            _literal("CONSTRAINTS", "[]", [f'"{rule}"' for rule in self._constraints]),
        ]
        kernels = [f"@triton.jit\ndef {name}({head}):\n{body}" for (head, body), name in self._functions.items()]
        return ["\n".join(settings), *helpers.used_by("\n".join(kernels)), *kernels]


def _renamed(text: str, names: dict[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)


def _literal(name: str, brackets: str, items: Sequence[str]) -> str:
    return "\n".join([f"{name} = {brackets[0]}", *indented(f"{item}," for item in items), brackets[1]])
