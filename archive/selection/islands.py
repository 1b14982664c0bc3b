"""Populations that evolve apart, so that an early winner does not take over at once."""

from collections.abc import Sequence

from archive.records import Attempt, Cell
from archive.selection.weights import speed

_MEMBERS = 6
_MIGRATE_EVERY = 6  # verdicts on one island


class Islands:
    """Each keeps its own fastest attempt in each of a few cells. One that was born on none is open to all."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._members: list[dict[Cell | None, Attempt]] = [{} for _ in range(count)]
        self._verdicts = [0] * count

    def observe(self, child: Attempt) -> None:
        """At intervals, an island's fastest is offered to the next in the ring."""
        for island in range(self.count):
            if not child.measurement.accepted:
                self._members[island] = {c: each for c, each in self._members[island].items() if each.id != child.id}
            elif self._belongs(child, island):
                self._admit(child, island)
        if child.island is not None:
            home = child.island % self.count
            self._verdicts[home] += 1
            if self._verdicts[home] % _MIGRATE_EVERY == 0 and self._members[home]:
                self._admit(max(self._members[home].values(), key=speed), (home + 1) % self.count)

    def members(self, island: int, pool: Sequence[Attempt]) -> list[Attempt]:
        """Its parents, which may be none. `pool` supplies those older than the history, and the latest figures."""
        latest, top = {each.id: each for each in pool}, max(map(speed, pool))
        known = [latest.get(each.id, each) for each in self._members[island].values()]
        self._members[island] = {}
        for each in (*known, *(each for each in pool if self._belongs(each, island))):
            if speed(each) <= top:  # one that outruns the whole pool was lucky, or has failed since
                self._admit(each, island)
        return list(self._members[island].values())

    def _belongs(self, attempt: Attempt, island: int) -> bool:
        return attempt.island is None or attempt.island % self.count == island

    def _admit(self, attempt: Attempt, island: int) -> None:
        members = self._members[island]
        if attempt.cell not in members or speed(attempt) > speed(members[attempt.cell]):
            members[attempt.cell] = attempt
        if len(members) > _MEMBERS:
            del members[min(members, key=lambda cell: speed(members[cell]))]
