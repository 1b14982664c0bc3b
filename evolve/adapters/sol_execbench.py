"""A SOL-ExecBench problem folder: its axes become constants, and its workloads ours."""

import ast
import graphlib
import keyword
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError

from device_agents.declarations import Workload
from device_agents.records import InputError, Task
from evolve.adapters import sol_inputs, text
from evolve.sources import find_in, read_source

_SEARCHED = 4  # from the smallest to the largest; the rest are held back
_OURS = {"torch", "Model", "get_inputs", "get_init_inputs", "unpacked", "custom", "WORKLOADS", "JUDGE", "self"}
_SHADOWED = {name: f"reference_{name}" for name in ("Model", "get_inputs", "get_init_inputs")}
_AXIS_TYPE = TypeAdapter[str](Literal["const", "var", "expr"]), "const, var or expr"
_SIZE = TypeAdapter[int](NonNegativeInt), "a whole number, 0 or more"
_NotNaN = Annotated[float, Field(ge=-math.inf)]
_SCALAR = TypeAdapter[float](int | _NotNaN | bool), "a number, true or false"


def recognises(folder: Path) -> bool:
    return find_in(folder, "definition.json") is not None


def load(folder: Path) -> Task:
    path, listed = find_in(folder, "definition.json"), find_in(folder, "workload.jsonl")
    if not path or not listed:
        raise InputError(f"the SOL-ExecBench problem {folder} has no workload.jsonl")
    definition = text.from_json(read_source(path, "definition"), str(path))
    lines = enumerate(read_source(listed, "workloads").split("\n"), 1)
    workloads = [text.from_json(line, str(listed), number) for number, line in lines if line.strip()]
    if not workloads:
        raise InputError(f"{listed} is empty")
    try:
        return _Problem(folder, definition).task(workloads)
    except KeyError as error:
        raise InputError(f"the SOL-ExecBench problem {folder} does not give {error}") from None
    except (TypeError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"the SOL-ExecBench problem {folder} does not follow its schema: {error}") from None


def _checked(value: Any, what: str, kind: tuple[TypeAdapter[Any], str]) -> Any:
    """As that benchmark's own schema reads it, which takes 4.0 and "4" for a size of 4."""
    try:
        return kind[0].validate_python(value)
    except ValidationError:
        raise ValueError(f"{what} is {value!r:.40}; expected {kind[1]}") from None


class _Problem:
    def __init__(self, folder: Path, definition: dict[str, Any]) -> None:
        self._folder, self._definition = folder, definition
        self._axes, self._inputs = definition["axes"], definition["inputs"]
        self._reference = definition["reference"].replace("\r\n", "\n")
        tree = text.parsed(self._reference, f"the reference in {folder}")
        if not any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in tree.body):
            raise InputError(f"the reference in {folder} does not define run")
        for name in (*self._axes, *self._inputs, definition.get("custom_inputs_entrypoint") or "none"):
            if not name.isidentifier() or keyword.iskeyword(name):
                raise InputError(f'{folder} has the name "{name[:40]}", which Python cannot use')
        for name, axis in self._axes.items():
            _checked(axis["type"], f"the type of the axis {name}", _AXIS_TYPE)
        for name, spec in (self._inputs | definition["outputs"]).items():
            if spec["dtype"] not in sol_inputs.DTYPES:
                raise InputError(
                    f"{name} in {folder} is {spec['dtype']}; the judge takes {', '.join(sol_inputs.DTYPES)}"
                )
        self._reference = text.renamed(self._reference, _SHADOWED)
        self._taken = text.global_names(self._reference) | _OURS

    def _constant(self, name: str) -> str:
        return f"{name}_value" if name in self._taken else name

    def _of_type(self, kind: str) -> dict[str, Any]:
        return {name: axis for name, axis in self._axes.items() if axis["type"] == kind}

    def _sizes(self, workload: dict[str, Any]) -> dict[str, Any]:
        sizes = {name: _checked(workload["axes"][name], f"the axis {name}", _SIZE) for name in self._of_type("var")}
        for name, given in workload["inputs"].items():
            if given["type"] == "scalar":
                sizes[name] = _checked(given["value"], f"the scalar {name}", _SCALAR)
            elif given["type"] == "safetensors":
                dtype = self._inputs[name]["dtype"]
                sizes[name] = sol_inputs.stored(self._folder, given["path"], given["tensor_key"], dtype)
        return {self._constant(name): value for name, value in sizes.items()}

    def _workloads(self, listed: list[dict[str, Any]]) -> list[Workload]:
        found = sorted(text.merged(Workload(self._sizes(each), 1) for each in listed), key=lambda each: each.bulk)
        chosen = {round(at * (len(found) - 1) / (_SEARCHED - 1)) for at in range(_SEARCHED)}
        return [Workload(each.sizes, each.weight, at not in chosen) for at, each in enumerate(found)]

    def _derived(self) -> str:
        names = {name: self._constant(name) for name in self._axes}
        formulas = {name: axis["expression"] for name, axis in self._of_type("expr").items()}
        for formula in formulas.values():
            if not re.fullmatch(r"[\w\s+*/%()-]+", formula) or set(re.findall(r"[^\W\d]\w*", formula)) - names.keys():
                raise ValueError(f'"{formula[:80]}" is not arithmetic on its axes')
        order = graphlib.TopologicalSorter({name: re.findall(r"\w+", each) for name, each in formulas.items()})
        ordered = (name for name in order.static_order() if name in formulas)
        return "".join(f"{names[n]} = int({text.renamed(' '.join(formulas[n].split()), names)})\n" for n in ordered)

    def _input(self, name: str, kind: str) -> str:
        spec = self._inputs[name]
        if kind in ("scalar", "custom"):
            return self._constant(name) if kind == "scalar" else f"custom[{name!r}]"
        if kind not in ("random", "safetensors") or spec["shape"] is None:
            raise ValueError(f'the input {name} cannot be "{kind}"')
        if strays := [each for each in spec["shape"] if each not in self._axes and not str(each).isdigit()]:
            raise ValueError(f"the shape of {name} has {strays[0]}, which is no axis")
        sizes = [self._constant(str(each)) for each in spec["shape"]]
        if kind == "safetensors":
            return f"unpacked({self._constant(name)}, [{', '.join(sizes)}], torch.{spec['dtype']})"
        sampling = self._definition.get("op_type") == "sampling"
        return sol_inputs.drawn(name, sizes, spec["dtype"], spec.get("description") or "", sampling)

    def task(self, listed: list[dict[str, Any]]) -> Task:
        kinds, *others = (
            {name: each["inputs"].get(name, {"type": "random"})["type"] for name in self._inputs} for each in listed
        )
        if any(each != kinds for each in others):
            raise ValueError("an input has one type in one workload, and another in the next")
        workloads = self._workloads(listed)
        fixed = {
            self._constant(name): _checked(axis["value"], f"the axis {name}", _SIZE)
            for name, axis in self._of_type("const").items()
        }
        arguments, body = ", ".join(self._inputs), ""
        if "custom" in kinds.values():
            maker = self._definition["custom_inputs_entrypoint"]
            known = (*self._axes, *(name for name, kind in kinds.items() if kind == "scalar"))
            values = ", ".join(f"{name!r}: {self._constant(name)}" for name in known)
            body = f"    custom = {_SHADOWED.get(maker, maker)}({{{values}}}, torch.device('cpu'))\n"
        body += "    return [\n" + "".join(f"        {self._input(*each)},\n" for each in kinds.items()) + "    ]\n"
        parts = [
            self._reference.strip() + "\n",
            f"import torch\n\n\nclass Model(torch.nn.Module):\n    def forward(self, {arguments}):\n"
            f"        return run({arguments})\n",
            *[sol_inputs.UNPACK] * ("safetensors" in kinds.values()),
            f"def get_inputs():\n{body}",
            "def get_init_inputs():\n    return []\n",
            text.assignments(fixed | workloads[0].sizes) + self._derived() + text.listing(workloads),
        ]
        return Task(
            re.sub(r"[^\w.-]+", "_", self._definition["name"]).strip(".")[:120] or "problem", "\n\n".join(parts)
        )
