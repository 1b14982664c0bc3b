"""What to try next with no model: which parent, and whether to rewrite it by rule or how to move its parameters."""

import collections
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from archive.records import Attempt
from archive.selection import Selector, choose_parent, structure_of
from mutators.bandit import Bandit

RULE = "rule"
_SHARES = {RULE: 0.5, "step": 0.25, "jump": 0.1, "several": 0.08, "cross": 0.04, "random": 0.03}  # with no bandit
_DRAWS = 60
_TRIES = 3  # of one parameter operator on one parent, for one proposal
_RULE_FIRST = 0.4
_RULES_ON_THE_BEST = 0.6


class Move(NamedTuple):
    operator: str  # RULE, or one of mutators.space.OPERATORS
    parents: tuple[Attempt, ...]
    island: int | None


def _family_of(attempt: Attempt) -> Hashable | None:
    return structure_of(attempt.source) if "CHOICES" in attempt.source else None


class Climber:
    """`family` is equal for attempts that differ only in their parameters, and None for one that has none."""

    def __init__(
        self, selector: Selector, bandit: Bandit | None, rng: random.Random,
        family: Callable[[Attempt], Hashable | None] = _family_of, rules: bool = True,
    ) -> None:  # fmt: skip
        self._selector, self._bandit, self._rng, self._family, self._rules = selector, bandit, rng, family, rules

    def learn(self, attempt: Attempt, parent: Attempt | None) -> None:
        self._selector.observe(attempt, parent)
        operator = attempt.operator or attempt.mutator
        if self._bandit and attempt.mutator in (RULE, "parameters") and operator in _SHARES:
            self._bandit.observe(operator, attempt.reward, 1.0)  # each takes one turn on the device

    def moves(self, best: Attempt, pool: Sequence[Attempt]) -> Iterator[Move]:
        """The caller stops at the first that gives a new child.

        The best's rewrites are few and gain most, so they come soon whatever the bandit has seen. The rest of the pool
        keeps other structures alive, and lets a rewrite that gains nothing alone open the way for one that does.
        """
        rng, tried = self._rng, collections.Counter[tuple[str, str]]()

        def is_open(operator: str, parent: Attempt) -> bool:
            if operator == RULE:
                return self._rules and not tried[RULE, parent.id]
            return tried[operator, parent.id] < _TRIES and self._family(parent) is not None

        def move(operator: str, island: int | None, *parents: Attempt) -> Move:
            tried[operator, parents[0].id] += 1
            return Move(operator, parents, island)

        # A rewrite is born on no island, so that all of them may take it up.
        if is_open(RULE, best) and rng.random() < _RULE_FIRST:
            yield move(RULE, None, best)
        for _ in range(_DRAWS):
            parent, _target, _hints, island = self._selector.choose(pool)
            kin = [each for each in pool if each.id != parent.id and self._family(each) == self._family(parent)]
            arms = [each for each in _SHARES if is_open(each, parent) and (kin or each != "cross")]
            if not arms:
                continue
            operator = self._bandit.choose(arms) if self._bandit else rng.choices(arms, [_SHARES[a] for a in arms])[0]
            if operator == RULE:
                yield move(RULE, None, best if is_open(RULE, best) and rng.random() < _RULES_ON_THE_BEST else parent)
            else:
                yield move(operator, island, parent, *([choose_parent(kin, rng)] if operator == "cross" else []))
        for operator in (RULE, "random"):
            yield from (move(operator, None, parent) for parent in pool if is_open(operator, parent))
