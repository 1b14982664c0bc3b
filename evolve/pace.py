"""Which of a run's limits is being used up the fastest."""

import time

from archive.summary import Tally
from evolve.config import Config

_HEAD_START = 0.03  # of a cap, since proposals are paid for before they are judged


class Pace:
    """Each limit is counted from what was left of it when the run began."""

    def __init__(self, tally: Tally, config: Config, budget: int | None) -> None:
        self._tally, self._began = tally, time.monotonic()
        llm, search = config.llm, config.search
        self._limits = (llm.max_cost_usd, llm.max_total_tokens, budget, search.device_time, search.time)
        self._at_first = self._used()

    def _used(self) -> tuple[float, ...]:
        tally, elapsed_s = self._tally, time.monotonic() - self._began
        return tally.cost_usd or 0.0, tally.tokens, tally.outcomes.total(), tally.device_s, elapsed_s

    def a_cap_comes_first(self) -> bool:
        """Whether the money or the tokens will run out before the other limits do."""
        shares = [
            None if limit is None else (used - first) / max(limit - first, 1e-9)
            for limit, used, first in zip(self._limits, self._used(), self._at_first, strict=True)
        ]
        caps, others = ([share for share in each if share is not None] for each in (shares[:2], shares[2:]))
        return bool(caps) and (not others or max(caps) > max(others) + _HEAD_START)
