"""Move a candidate to another point of the space that it declares, in module-level literals:

PARAMS = {"TILE": 64, "UNROLL": 2}
CHOICES = {"TILE": [32, 64, 128], "UNROLL": [1, 2, 4]}
CONSTRAINTS = ["TILE * UNROLL <= 256"]
"""

import ast
import functools
import itertools
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from archive.syntax import parse_python
from device_agents import parsing
from mutators.constraints import Constraint
from mutators.space import Point, Space

_MAX_WORK = 200_000  # constraint nodes and parameter values visited before giving up on a tight space


@dataclass(frozen=True)
class Template:
    """A candidate, the space that it declares, and the point at which it stands."""

    source: str
    space: Space
    point: Point
    nodes: Mapping[str, ast.expr]  # where each value is written

    def at(self, point: Point) -> tuple[str, str]:
        """A note and the source with other PARAMS. The rest of the text is as it was."""
        changes = [each for each in zip(self.space.choices, self.point, point, strict=True) if each[1] != each[2]]
        note = ", ".join(f"{name} {old!r} -> {new!r}" for name, old, new in changes)
        return note, _rewrite(self.source, self.nodes, {name: new for name, _, new in changes})

    def point_of(self, source: str) -> Point | None:
        """Where another source stands, if it declares the same space."""
        other = read_template(source)
        return other.point if other and [*other.space.choices.items()] == [*self.space.choices.items()] else None


def mutate_parameters(source: str, rng: random.Random, operator: str, mate: str = "") -> tuple[str, str] | None:
    """A note and the source at another point within CONSTRAINTS. `mate` is the second source of a "cross".

    None if the operator finds no such point, or if the declarations are malformed.
    """
    template = read_template(source)
    if template is None:
        return None
    point = template.space.move(operator, template.point, rng, template.point_of(mate))
    return None if point is None else template.at(point)


def space_size(source: str) -> int:
    """The product of the numbers of choices, before constraints; 0 if nothing is declared, or it is malformed."""
    template = read_template(source)
    return template.space.size if template else 0


@functools.lru_cache(maxsize=64)
def read_template(source: str) -> Template | None:
    """None if nothing is declared, or it is malformed."""
    tree = parse_python(source) if "CHOICES" in source else None
    declared = _declarations(tree) if tree else {}
    params = declared.get("PARAMS")
    if not isinstance(params, ast.Dict) or "CHOICES" not in declared:
        return None
    try:
        current = parsing.literal(params)
        choices = _read_choices(parsing.literal(declared["CHOICES"]), current)
        constraints = _read_constraints(parsing.literal(declared["CONSTRAINTS"]) if "CONSTRAINTS" in declared else [])
        outside = {name for constraint in constraints for name in constraint.names if name not in current}
        constants = {name: parsing.literal(declared[name]) for name in outside} | current
        hash(point := tuple(current[name] for name in choices))
    except (ValueError, TypeError, KeyError, SyntaxError, RecursionError):
        return None

    def allows(point: Point) -> bool:
        values = constants | dict(zip(choices, point, strict=True))
        return all(constraint.holds(values) for constraint in constraints)

    tries = max(1, _MAX_WORK // (len(current) + sum(constraint.size for constraint in constraints)))
    nodes = {parsing.literal(key): value for key, value in zip(params.keys, params.values, strict=True) if key}
    return Template(source, Space(choices, allows, tries), point, nodes)


def _declarations(tree: ast.Module) -> dict[str, ast.expr]:
    declared: dict[str, ast.expr] = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                declared[name] = value
    return declared


def _read_choices(choices: object, current: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(choices, dict) or not choices:
        raise ValueError("CHOICES must be a dict")
    for name, values in choices.items():
        if name not in current or not isinstance(values, list | tuple) or not values:
            raise ValueError(f"CHOICES[{name!r}] must list values for one of PARAMS")
        parsing.literal(repr(values))  # refuses infinity, which could not be written back
    return {name: list(dict.fromkeys(values)) for name, values in choices.items()}


def _read_constraints(texts: object) -> list[Constraint]:
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise ValueError("CONSTRAINTS must be a list of strings")
    return [Constraint(text) for text in texts]


def _rewrite(source: str, nodes: Mapping[str, ast.expr], changes: Mapping[str, Any]) -> str:
    data = source.encode()  # `ast` counts columns in bytes
    starts = [0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]
    for name in sorted(changes, key=lambda name: (nodes[name].lineno, nodes[name].col_offset), reverse=True):
        node = nodes[name]
        assert node.end_lineno is not None and node.end_col_offset is not None
        start, end = starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset
        data = data[:start] + repr(changes[name]).encode() + data[end:]
    return data.decode()
