"""Share effort between ways of proposing, by the reward that each has lately brought for its cost."""

import math
import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

Arm = TypeVar("Arm", bound=Hashable)

_MEMORY = 60.0  # evidence fades by 1/e while the price of this many pulls of the dearest arm is spent
_CHEAPEST = 1e-3  # of the dearest arm's price; even a free arm takes time
_FORGOTTEN = 1e-3  # pulls


@dataclass
class _Record:
    pulls: float = 0.0
    cost: float = 0.0
    reward: float = 0.0
    squares: float = 0.0


class Bandit:
    """Thompson sampling on reward per unit of cost. Neither the unit of cost nor the scale of rewards matters.

    Wins are taken to arrive at random as an arm spends, so its rate has a gamma posterior. The prior is one win at the
    rate of all arms together. Choosing changes nothing, so choices may be in flight, or never be answered.
    """

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._records: dict[Hashable, _Record] = {}

    def choose(self, arms: Sequence[Arm]) -> Arm:
        """One of `arms`, which need not be the same from call to call."""
        floor = _CHEAPEST * self._dearest() or 1.0
        records = [self._records.get(arm) or _Record() for arm in arms]
        spent = [max(record.cost, floor * record.pulls) for record in records]
        # Counting in wins of this size makes one large reward a single piece of luck, and not many.
        squares, rewards = sum(record.squares for record in records), sum(record.reward for record in records)
        wins = [record.reward * rewards / squares if squares else 0.0 for record in records]
        cost_of_a_win = (sum(spent) or floor) / (sum(wins) + 1)
        rates = [self._rng.gammavariate(1 + w, 1) / (cost_of_a_win + s) for w, s in zip(wins, spent, strict=True)]
        return arms[rates.index(max(rates))]

    def observe(self, arm: Hashable, reward: float, cost: float) -> None:
        """Both are finite and at least 0, and costs are in one unit throughout."""
        if not (0 <= reward < math.inf and 0 <= cost < math.inf):
            raise ValueError(f"a reward and a cost must be finite and at least 0, not {reward} and {cost}")
        record = self._records.setdefault(arm, _Record())
        record.pulls, record.cost = record.pulls + 1, record.cost + cost
        record.reward, record.squares = record.reward + reward, record.squares + reward**2
        # Time runs in cost: counted in pulls, a cheap arm could never gather enough evidence to be given up.
        dearest = self._dearest()
        kept = math.exp(-(max(cost / dearest, _CHEAPEST) if dearest else 1.0) / _MEMORY)
        self._records = {
            name: _Record(kept * each.pulls, kept * each.cost, kept * each.reward, kept * each.squares)
            for name, each in self._records.items()
            if each.pulls > _FORGOTTEN
        }

    def credit(self, arm: Hashable, reward: float) -> None:
        """A late reward, for a pull that has been observed with none."""
        if record := self._records.get(arm):
            record.reward, record.squares = record.reward + reward, record.squares + reward**2

    def _dearest(self) -> float:
        return max((record.cost / record.pulls for record in self._records.values()), default=0.0)
