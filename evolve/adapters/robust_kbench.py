"""A robust-kbench task folder. Its single settings are searched, and its multi settings are held back."""

import ast
import itertools
from pathlib import Path
from typing import Any

from device_agents import parsing
from device_agents.declarations import Workload
from device_agents.records import InputError, Task
from evolve.adapters import text
from evolve.sources import find_in, read_source


def recognises(folder: Path) -> bool:
    return any(find_in(folder, f"func_{direction}.py") for direction in ("forward", "backward"))


def load(folder: Path, backward: bool) -> Task:
    """The forward pass of the files for that direction."""
    direction = "backward" if backward else "forward"
    code, config = (find_in(folder, name) for name in (f"func_{direction}.py", f"config_{direction}.json"))
    if not code or not config:
        missing = f"config_{direction}.json" if code else f"func_{direction}.py"
        raise InputError(f"the robust-kbench task {folder} has no {missing}, so it has no {direction} pass")
    source = read_source(code, "task")
    tree = text.parsed(source, str(code))
    settings = text.from_json(read_source(config, "configuration"), str(config))
    constructor, drawing = _parameters(tree, code)
    try:
        loads = [*_workloads(settings, "single", held_back=False), *_workloads(settings, "multi", held_back=True)]
    except (KeyError, TypeError) as error:
        raise InputError(f"{config} lacks {error}, or has it as something other than a list of objects") from None
    if not any(not each.held_back for each in loads):
        raise InputError(f"{config} has no single setting")
    used = [name for name in constructor | drawing if any(name in each.sizes for each in loads)]
    if unknown := {name for each in loads for name in each.sizes} - set(used):
        raise InputError(f"{config} sets {min(unknown)}, which neither Model nor get_inputs takes")
    defaults = drawing | {name: value for name, value in constructor.items() if value is not ...}
    taken = text.global_names(source)
    names = {name: f"{name}_setting" if name in taken else name for name in used}

    def complete(each: Workload) -> Workload:
        sizes = {name: each.sizes.get(name, defaults.get(name, ...)) for name in used}
        if lacking := [name for name, value in sizes.items() if value is ...]:
            raise InputError(f"{config} has a setting without {lacking[0]}, which has no default")
        return Workload({names[name]: value for name, value in sizes.items()}, 1, each.held_back)

    loads = [Workload(each.sizes, 1, each.held_back) for each in text.merged(map(complete, loads))]
    given = [*itertools.dropwhile(lambda name: name not in used, reversed(constructor))][::-1]
    if lacking := [name for name in given if name not in used and constructor[name] is ...]:
        raise InputError(f"{config} does not set {lacking[0]}, and Model has no literal default for it")
    ours = [
        text.assignments(loads[0].sizes) + text.listing(loads) * (len(loads) > 1),
        "def get_inputs():\n    return draw_inputs({})\n".format(
            ", ".join(f"{name}={names[name]}" for name in drawing if name in used)
        ),
        "def get_init_inputs():\n    return [{}]\n".format(
            ", ".join(names.get(name) or text.literal(constructor[name]) for name in given)
        ),
    ]
    theirs = text.renamed(_without(source, tree, "AutogradFunction"), {"get_inputs": "draw_inputs"})
    whole = folder.resolve()
    name = f"{whole.parent.name}_{whole.name}" if whole.name.removeprefix("task_").isdigit() else whole.name
    return Task(name, "\n\n".join([theirs.rstrip() + "\n", *ours]))


def _workloads(settings: dict[str, Any], kind: str, held_back: bool) -> list[Workload]:
    lists = (settings[f"{kind}_{part}_configs"][:16] for part in ("init", "input", "shared"))
    return [Workload({**a, **b, **c}, 1, held_back) for a, b, c in itertools.product(*lists)]


def _parameters(tree: ast.Module, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of Model's constructor and of get_inputs, each with its default, or `...` if that is not a literal."""
    named = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    if not isinstance(named.get("Model"), ast.ClassDef) or not isinstance(named.get("get_inputs"), ast.FunctionDef):
        raise InputError(f"{path} must define the class Model and the function get_inputs")
    methods = {node.name: node for node in named["Model"].body if isinstance(node, ast.FunctionDef)}

    def of(function: Any, skip: int) -> dict[str, Any]:
        names = [each.arg for each in function.args.args][skip:] if function else []
        defaults = [*map(_value, function.args.defaults)] if function else []
        return dict(zip(names, [...] * (len(names) - len(defaults)) + defaults, strict=True))

    return of(methods.get("__init__"), 1), of(named["get_inputs"], 0)


def _value(node: ast.expr) -> Any:
    try:
        return parsing.literal(node)
    except (ValueError, TypeError):
        return ...


def _without(source: str, tree: ast.Module, name: str) -> str:
    lines = source.split("\n")
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name == name:
            return "\n".join(lines[: node.lineno - 1]) + "\n" + "\n".join(lines[node.end_lineno :]).lstrip("\n")
    return source
