"""Move a candidate to another point of the space that it declares, in module-level literals:

PARAMS = {"TILE": 64, "UNROLL": 2}
CHOICES = {"TILE": [32, 64, 128], "UNROLL": [1, 2, 4]}
CONSTRAINTS = ["TILE * UNROLL <= 256"]
"""

import ast
import functools
import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from device_agents import parsing
from mutators.constraints import Constraint
from mutators.space import Point, Rule, Space

_MAX_WORK = 200_000  # constraint nodes and parameter values visited before giving up on a tight space
_REMEMBERED = 1024  # verdicts of one constraint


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


def read_template(source: str) -> Template | None:
    """None if nothing is declared, or it is malformed."""
    found = _template_or_fault(source) if "CHOICES" in source else None
    return found if isinstance(found, Template) else None


def explain_template(source: str) -> str | None:
    """Why `read_template` finds no template in this source, or None if it finds one."""
    found = _template_or_fault(source)
    return None if isinstance(found, Template) else found


@functools.lru_cache(maxsize=64)
def _template_or_fault(source: str) -> Template | str:
    try:
        return _read(source)
    except ValueError as error:
        return str(error)


def _read(source: str) -> Template:
    try:
        declared = _declarations(parsing.shared_module(source))
    except SyntaxError as error:
        raise ValueError(f"it is not valid Python: line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError):
        raise ValueError("it is not valid Python") from None
    for name, example in (("PARAMS", '{"TILE": 64}'), ("CHOICES", '{"TILE": [32, 64, 128]}')):
        if name not in declared:
            raise ValueError(f"it declares no {name}; expected a line such as {name} = {example} at module level")
    params = declared["PARAMS"]
    if not isinstance(params, ast.Dict):
        raise ValueError(f'PARAMS, line {params.lineno}, must be a dict in braces, such as {{"TILE": 64}}')
    current = _literal("PARAMS", declared)
    choices = _read_choices(_literal("CHOICES", declared), current)
    texts = _literal("CONSTRAINTS", declared) if "CONSTRAINTS" in declared else []
    constraints, constants = _read_constraints(texts), dict(current)
    for text, constraint in zip(texts, constraints, strict=True):
        for name in sorted(constraint.names - constants.keys()):
            if name not in declared:
                raise ValueError(f"the constraint {text!r} names {name}, which is not in PARAMS or at module level")
            constants[name] = _literal(name, declared)
    rules = [_rule(constraint, list(choices), constants) for constraint in constraints]
    tries = max(1, _MAX_WORK // (len(current) + sum(constraint.size for constraint in constraints)))
    space = Space(choices, lambda point: all(rule.holds(point) for rule in rules), tries, rules=rules)
    nodes = {parsing.literal(key): value for key, value in zip(params.keys, params.values, strict=True) if key}
    return Template(source, space, tuple(current[name] for name in choices), nodes)


def _literal(name: str, declared: Mapping[str, ast.expr]) -> Any:
    try:
        return parsing.literal(declared[name])
    except (ValueError, TypeError, SyntaxError, RecursionError):
        line = declared[name].lineno
        raise ValueError(f"{name}, line {line}, must be written out as a literal, with no names or calls") from None


def _rule(constraint: Constraint, names: Sequence[str], constants: Mapping[str, Any]) -> Rule:
    places = tuple(place for place, name in enumerate(names) if name in constraint.names)
    fixed = {name: constants[name] for name in constraint.names}

    @functools.lru_cache(maxsize=_REMEMBERED, typed=True)
    def holds(*values: Any) -> bool:
        return constraint.holds(fixed | {names[place]: value for place, value in zip(places, values, strict=True)})

    return Rule(places, lambda point: holds(*[point[place] for place in places]))


def _declarations(tree: ast.Module) -> dict[str, ast.expr]:
    declared: dict[str, ast.expr] = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                declared[name] = value
    return declared


def _read_choices(choices: object, current: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(choices, dict) or not choices:
        raise ValueError('CHOICES must be a dict of lists, such as {"TILE": [32, 64, 128]}')
    for name, values in choices.items():
        if name not in current:
            raise ValueError(f"CHOICES has {name!r}, which is not in PARAMS")
        if not isinstance(values, list | tuple) or not values:
            raise ValueError(f"CHOICES[{name!r}] must be a list of one or more values")
        try:
            hash((current[name], *values))
            parsing.literal(repr(values))  # refuses infinity, which could not be written back
        except (ValueError, TypeError, SyntaxError, RecursionError):
            raise ValueError(f"the values of {name!r} must be finite numbers, strings or tuples of them") from None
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
