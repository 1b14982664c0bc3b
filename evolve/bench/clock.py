"""The time that a task's search has had, over all the calls that gave it some."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Clock:
    """Spans of the wall clock, which the archive's times are on too. `open_since` outlasts a kill or an outage."""

    spans: tuple[tuple[float, ...], ...] = ()
    open_since: float | None = None

    def started(self, at: float) -> "Clock":
        return Clock(self.spans, at)

    def stopped(self, at: float) -> "Clock":
        if self.open_since is None or at <= self.open_since:
            return Clock(self.spans)
        return Clock((*self.spans, (self.open_since, at)))

    def spent_s(self, until: float = math.inf) -> float:
        return math.fsum(max(min(end, until) - start, 0.0) for start, end in self.spans)
