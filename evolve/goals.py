"""When one task on one kind of device has been searched enough."""

from archive.records import BEST
from archive.store import Store
from evolve.config import SearchConfig


class Goals:
    """They are read from the archive, so they hold across runs, and a best that falls reopens the search."""

    def __init__(self, store: Store, settings: SearchConfig) -> None:
        self._store, self._settings = store, settings
        self._best: str | None = None
        self._judged_by_then = 0

    def met(self) -> str | None:
        """In words, if one is."""
        if (best := self._store.holders.get(BEST)) is None or best.outdated:
            return None
        m, wanted = best.measurement, self._settings
        at_least = min((ratio.low for ratio in m.speedup.values()), default=0.0)
        if wanted.target_speedup and at_least >= wanted.target_speedup:
            return f"the target of {wanted.target_speedup:g}x was reached"
        if wanted.roofline_share and (m.roofline_share or 0.0) >= wanted.roofline_share:
            return f"the best is at {wanted.roofline_share:.0%} of the roofline or more"
        if wanted.stall and self.since_the_best() >= wanted.stall:
            return f"the search stalled, with no new best in {wanted.stall} candidates"
        return None

    def since_the_best(self) -> int:
        """How many have been judged since the title last changed hands."""
        best, judged = self._store.holders[BEST].id, self._store.tally.judged[self._store.scope].total()
        if best != self._best:
            self._best, self._judged_by_then = best, judged - self._store.judged_since_the_best()
        return judged - self._judged_by_then
