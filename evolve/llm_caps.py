"""Hold a campaign's calls under its caps on tokens and money, however many are in flight."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from archive.summary import Tally
from evolve.progress import dollars

_Amounts = tuple[float, float]  # tokens, dollars


class CapReached(Exception):
    """The call was not sent, and no other will be."""


class Caps:
    """What is spent is read from `tally`, so a reply must be recorded there before the event loop next turns."""

    def __init__(self, tokens: int | None, cost_usd: float | None) -> None:
        self._caps = (tokens, cost_usd)
        self.tally: Tally | None = None
        self.reached: str | None = None
        self._in_flight: list[_Amounts] = []
        self._queue, self._landed = asyncio.Lock(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def room_for(self, most: _Amounts, certain: bool) -> AsyncIterator[None]:
        """Set `most` aside for a call, once the calls in flight leave room. Raises CapReached if there is none.

        Unless `most` is `certain`, it is only a generous guess. Such a call may also go alone, if an average one fits.
        """
        async with self._queue:  # in order, or small calls could starve a large one
            while self._in_flight and self._obstacle(most):
                self._landed.clear()
                await self._landed.wait()
            self.reached = self.reached or self._obstacle(most, or_average=not certain)
            if self.reached:
                raise CapReached(self.reached)
            self._in_flight.append(most)
        try:
            yield
        finally:
            self._in_flight.remove(most)
            self._landed.set()

    def _obstacle(self, most: _Amounts, or_average: bool = False) -> str | None:
        for unit, cap in enumerate(self._caps):
            if cap is None:
                continue
            assert self.tally is not None, "a cap needs the campaign's tally"
            spent = (self.tally.tokens, self.tally.cost_usd or 0.0)[unit]
            need = min(most[unit], spent / max(self.tally.llm_calls, 1)) if or_average else most[unit]
            # Sums of prices are inexact, and a call that just fits should go.
            if spent + sum(each[unit] for each in self._in_flight) + need > cap * (1 + 1e-9):
                show = (_tokens, dollars)[unit]
                more = f", and another call could take {show(need)}" if spent < cap else ""
                return f"the cap of {show(cap)} was reached ({show(spent)} spent{more})"
        return None


def _tokens(count: float) -> str:
    return f"{count:,.0f} tokens"
