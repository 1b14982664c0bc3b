"""A space of parameter values, and the operators that move a point in it. Nothing here knows of source text."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Point = tuple[Any, ...]
"""A value for each name of a space, in its order."""

OPERATORS = ("step", "jump", "several", "cross", "random")

_LOCAL_TRIES = 40
_ONE_MORE = 0.3  # the chance that "several" changes a third parameter, and again after that


def are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


class Rule(NamedTuple):
    """One constraint. `holds` reads only the values at `places`, so it can be asked of an unfinished point."""

    places: tuple[int, ...]
    holds: Callable[[Sequence[Any]], bool]


@dataclass(frozen=True)
class Space:
    choices: Mapping[str, Sequence[Any]]
    allows: Callable[[Point], bool]
    most_tries: int = 20_000  # points to examine before giving up on tight constraints
    listed: Sequence[Point] = ()  # every allowed point, if they are known
    rules: Sequence[Rule] = ()  # parts of `allows`, by which a search turns back early

    @property
    def size(self) -> int:
        """Before constraints."""
        return math.prod(map(len, self.choices.values()))

    def move(self, operator: str, point: Point, rng: random.Random, mate: Point | None = None) -> Point | None:
        """Another allowed point, or None if this operator finds none. Only "cross" needs a `mate`."""
        if operator == "random":
            found = self.sample(rng)
        else:
            tries = range(min(_LOCAL_TRIES, self.most_tries))
            found = filter(self.allows, (self._near(operator, point, mate or point, rng) for _ in tries))
        return next((each for each in found if each not in (point, mate)), None)

    def sample(self, rng: random.Random) -> Iterator[Point]:
        """Allowed points in a random order, each once: all of them, if the size is within `most_tries`."""
        size = self.size
        start = rng.randrange(size)
        stride = next(each for each in (rng.randint(1, size) for _ in itertools.count()) if math.gcd(each, size) == 1)
        for count in range(min(size, self.most_tries)):
            index, values = start + count * stride, []
            for choices in self.choices.values():
                index, position = divmod(index, len(choices))
                values.append(choices[position])
            if self.allows(point := tuple(values)):
                yield point

    def search(self, rng: random.Random) -> Iterator[Point | None]:
        """Every allowed point once, depth first from a random start. None marks each other step, to bound the work."""
        choices, plan = list(self.choices.values()), self._plan
        values: list[Any] = [None] * len(choices)

        def rotated(depth: int) -> Iterator[Any]:
            each = choices[plan[depth][0]]
            start = rng.randrange(len(each))
            return (each[index - start] for index in range(len(each)))

        untried = [rotated(0)]
        while untried:
            place, rules = plan[len(untried) - 1]
            for value in untried[-1]:
                values[place] = value
                fits, whole = all(rule.holds(values) for rule in rules), len(untried) == len(plan)
                yield point if fits and whole and self.allows(point := tuple(values)) else None
                if fits and not whole:
                    untried.append(rotated(len(untried)))
                    break
            else:
                untried.pop()

    @functools.cached_property
    def _plan(self) -> list[tuple[int, list[Rule]]]:
        """The order in which to choose values, so that rules apply early, and the rules that each choice completes."""
        bound = (place for rule in sorted(self.rules, key=lambda rule: len(rule.places)) for place in rule.places)
        plan: dict[int, list[Rule]] = {place: [] for place in (*bound, *range(len(self.choices)))}
        order = list(plan)
        for rule in self.rules:
            plan[max(rule.places, key=order.index, default=order[0])].append(rule)
        return list(plan.items())

    def _near(self, operator: str, point: Point, mate: Point, rng: random.Random) -> Point:
        if operator == "cross":
            return tuple(rng.choice(pair) for pair in zip(point, mate, strict=True))
        choices, values = list(self.choices.values()), list(point)
        movable = [index for index, each in enumerate(choices) if len(each) > 1 or each[0] != point[index]]
        count = {"step": 1, "jump": 1, "several": 2}[operator]
        while operator == "several" and rng.random() < _ONE_MORE:
            count += 1
        for index in rng.sample(movable, min(count, len(movable))):
            far = operator == "jump" or (operator == "several" and rng.random() < 0.5)
            values[index] = _other_value(point[index], choices[index], far, rng)
        return tuple(values)


def _other_value(current: Any, choices: Sequence[Any], far: bool, rng: random.Random) -> Any:
    others = [value for value in choices if value != current]
    if far or not are_numbers([current, *others]):
        return rng.choice(others)  # names and tuples have no order, so each is a neighbour
    below = sorted(value for value in others if value < current)
    above = sorted(value for value in others if value > current)
    return rng.choice(below[-1:] + above[:1])
