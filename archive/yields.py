"""What each operator and model has cost, and what it has brought."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from sqlite_utils import Database

from archive.records import BEST
from device_agents.records import Ratio, fields_of

_CELL_SHARE = 0.25
_NEW_CELL = 0.02  # and the most for any cell, so that every new best earns more than any slower kernel


@dataclass(frozen=True)
class Yield:
    """`elites` and `bests` count titles won. Those that a tuned template wins go to the operator that wrote it."""

    operator: str
    model: str = ""
    calls: int = 0
    tokens: int = 0
    cost_usd: float | None = None
    judged: int = 0
    accepted: int = 0
    elites: int = 0
    bests: int = 0
    reward: float = 0.0


def reward(won: Mapping[str, Ratio | None], fitness: float, best_fitness: float) -> float:
    """The log of its gain over the best, and a little for a cell: the less, the further behind the best it is."""
    nearness = min(fitness / best_fitness, 1.0) ** 2
    gains = {title: None if ratio is None else max(math.log(ratio.value), 0.0) for title, ratio in won.items()}
    over_the_best = gains.pop(BEST, None) or 0.0
    cells = (_NEW_CELL if gain is None else min(_CELL_SHARE * gain, _NEW_CELL) for gain in gains.values())
    return over_the_best + nearness * sum(cells)


class Yields:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._rows = {(row["operator"], row["model"]): Yield(**row) for row in db.query("SELECT * FROM yields")}

    def all(self) -> list[Yield]:
        return [self._rows[key] for key in sorted(self._rows)]

    def add(self, operator: str, model: str, **amounts: float | None) -> None:
        """Call it within the transaction that stores what is being counted."""
        row = fields_of(self._rows.get((operator, model)) or Yield(operator, model))
        row.update((name, (row[name] or 0) + amount) for name, amount in amounts.items() if amount is not None)
        self._db.execute(f"REPLACE INTO yields ({', '.join(row)}) VALUES ({', '.join(f':{n}' for n in row)})", row)
        self._rows[operator, model] = Yield(**row)
