"""Check a task's WORKLOADS, and let `--set` fix a size in all of them."""

import ast
from collections.abc import Collection

from device_agents import parsing
from device_agents.constants import constants, with_constants
from device_agents.declarations import Workload, workloads_in
from device_agents.records import InputError
from evolve.adapters.text import global_names, merged


def pinned(source: str, names: Collection[str], given: str) -> str:
    """With `names` taken out of each workload. Raises InputError if WORKLOADS cannot be used."""
    try:
        workloads = workloads_in(source)
    except ValueError as error:
        raise InputError(f"task {given}: {error}") from None
    varied = {name for each in workloads for name in each.sizes}
    if unknown := varied - constants(source).keys():
        raise InputError(f'task {given}: WORKLOADS sets "{min(unknown)}", which the task does not assign')
    if hidden := varied and (varied - set(names)) & _read_by_the_model(source):
        raise InputError(
            f'task {given}: Model reads the constant "{min(hidden)}", which WORKLOADS varies and no kernel can see. '
            "Take it from an input's shape, or pass it in through get_init_inputs()"
        )
    if varied.isdisjoint(names):
        return source
    kept = (Workload({k: v for k, v in w.sizes.items() if k not in names}, w.weight, w.held_back) for w in workloads)
    return with_constants(source, {"WORKLOADS": [vars(each) for each in merged(kept)]})


def _read_by_the_model(source: str) -> set[str]:
    uses: dict[str, set[str]] = {}
    for statement in parsing.module(source).body:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            uses[statement.name] = global_names(ast.unparse(statement))
        elif isinstance(statement, ast.Assign):
            for node in (node for target in statement.targets for node in ast.walk(target)):
                if isinstance(node, ast.Name):
                    uses[node.id] = global_names(ast.unparse(statement.value))
    reached, fresh = set[str](), {"Model"}
    while fresh:
        reached |= fresh
        fresh = {name for each in fresh for name in uses.get(each, ())} - reached
    return reached
