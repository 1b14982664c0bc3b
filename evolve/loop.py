"""The loop of a run: it keeps every front busy, and shares the budget between their searches."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from archive.records import BEST
from archive.summary import Summary
from archive.writer import Writer
from device_agents.records import InfrastructureError, InputError
from evolve import focus
from evolve.file_systems import Room
from evolve.front import Front
from evolve.fronts import Fronts
from evolve.gates import MODEL
from evolve.means import Means
from evolve.pace import Pace
from evolve.progress import WAITING_FOR_AN_AGENT, Progress
from evolve.running import Running
from evolve.search import Search
from evolve.shares import level_up

_REDRAW_S = 0.5


class Loop:
    def __init__(
        self, fronts: Fronts, means: Means, writer: Writer, budget: int | None, woken: asyncio.Event, room: Room,
        progress: Progress,
    ) -> None:  # fmt: skip
        self._fronts, self._means, self._pool, self._budget = fronts.all, means, means.pool, budget
        self._admit, self._write_the_owed, self._room = fronts.admit, fronts.write_the_owed, room
        self._writer, self._tally = writer, writer.tally
        self.publish: Callable[[Summary], None] = lambda summary: None
        self.paused = False  # nothing new is proposed or judged
        self._woken, self._progress = woken, progress
        self._admitting = Running(self._note_change)
        self._pool.on_change, self._pool_changed = self._note_change, True
        self._phase, self._drawn_at = "", 0.0
        self._pace = Pace(writer.tally, means.config, budget)

    def _note_change(self) -> None:
        self._pool_changed = True
        self._woken.set()

    @property
    def _live(self) -> list[Front]:
        return [front for front in self._fronts if not front.failure]

    @property
    def _searches(self) -> list[tuple[Front, Search]]:
        return [(front, search) for front in self._live for search in front.searches.values()]

    @property
    def _unfinished(self) -> list[tuple[Front, Search]]:
        """A front that has met a goal leaves its share of the budget to the others."""
        return [(front, search) for front in self._live if not front.goals.met() for search in front.searches.values()]

    async def run(self, deadline: float, reserve_s: float) -> str | None:
        """Returns why it stopped, or None at `deadline`, which is on the monotonic clock.

        While there is no winner to confirm, a starter may use the time that was reserved for that.
        """
        first = True
        try:
            while True:
                self._woken.clear()
                await self._reap()
                self._writer.note_device_time(self._pool.device_s)
                extra_s = reserve_s * any(front.ready and search.trying_starters for front, search in self._searches)
                if time.monotonic() < deadline + extra_s or first:  # however late, there must be a best to write
                    first = False
                    if stopped := self._turn():
                        return stopped
                elif not self._fronts[0].owes_a_baseline:
                    return None
                self._draw()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REDRAW_S):
                        await self._woken.wait()
        finally:
            await asyncio.gather(self._admitting.cancel(), *(front.cancel() for front in self._fronts))

    async def _reap(self) -> None:
        """A front that fails ends alone, so that it costs the others nothing."""
        self._pool.require_members()
        self._admitting.reap()
        for front in self._live:
            try:
                front.reap()
            except (InputError, InfrastructureError) as error:
                front.failure = error
                if not self._live:
                    raise
                front.say(f"warning: this search has ended, and the others go on: {error}")
                await front.cancel()
        if self._pool_changed:
            self._pool_changed = False
            self._admit(self._admitting)
            for front in self._live:
                front.follow_the_pool()

    def free(self) -> float:
        """What is left of the budget, once all that is being judged has its verdict."""
        if self._budget is None:
            return math.inf
        promised = sum(search.judging for _, search in self._searches) + sum(f.owes_a_baseline for f in self._live)
        return self._budget - self._tally.outcomes.total() - promised

    def _spent(self) -> str | None:
        if self._budget is not None and self._tally.outcomes.total() >= self._budget:
            return f"the budget of {self._budget} candidates is spent"
        limit_s = self._means.config.search.device_time
        if limit_s and self._tally.device_s >= limit_s and any(BEST in front.store.holders for front in self._live):
            return f"the {limit_s:g} s of device time are spent"
        return None

    def _is_finishing(self, search: Search) -> bool:
        """A call that is being answered is paid for, and a template that has been tuned has yet to be ranked."""
        answering = self._means.models and not self._means.models.outage
        return bool(search.running.count("judge", *(("ask", "forecast") if answering else ())))

    def _is_busy(self, search: Search) -> bool:
        return self._is_finishing(search) if search.model and search.model.held else bool(search.running)

    def _turn(self) -> str | None:
        """Start all that can be started. Returns why the run is over, if it is."""
        spent, lack = self._spent(), self._room.lacking()
        for front, search in self._searches:
            if search.model:
                search.model.held = bool(spent or lack or self.paused or front.goals.met())
        if lack and not spent:
            self._enter(f"waiting for room on the disk ({lack})")
            return None
        if spent:
            owed = [front for front in self._live if front.is_owed_measurements]
            for front in owed:
                front.open()
            return None if owed or any(self._is_finishing(search) for _, search in self._searches) else spent
        for front in self._live:
            if front.ready or (self._pool.capacity(front.need) and (self.free() > 0 or BEST in front.store.holders)):
                front.open()
            if front.ready:
                front.supply()
        if self.paused:
            self._enter("paused")
            return None
        fed: list[tuple[Front, Search, int]] = []
        while (hungry := self._hungry()) != fed:  # one that turns out to want nothing leaves its share to the others
            self._feed(fed := hungry)
        if self._admitting or any(f.running for f in self._live) or any(self._is_busy(s) for _, s in self._searches):
            ready = any(front.ready and not front.seeding for front in self._live)
            seeding = "" if self._means.tuning else ", and drawing seeds"
            self._enter("searching" if ready else f"timing eager and torch.compile{seeding}")
        elif any(
            search.hungry and search.matters and self._pool.expects(front.need_of(search))
            for front, search in self._unfinished
        ):
            self._enter(WAITING_FOR_AN_AGENT)
        else:
            return self._why_idle()
        return None

    def _hungry(self) -> list[tuple[Front, Search, int]]:
        slots = ((f, s, self._pool.capacity(f.need_of(s))) for f, s in self._unfinished if s.hungry)
        able = [(front, search, count) for front, search, count in slots if count and (front.ready or search.proposes)]
        focused = self._means.config.search.focus and len(able) > 1
        resting = focus.resting([front for front, _, _ in able]) if focused else set()
        return [each for each in able if each[0] not in resting]

    def _feed(self, hungry: list[tuple[Front, Search, int]]) -> None:
        free = self.free()
        shares = [free] * len(hungry) if math.isinf(free) else level_up([s.spent for _, s, _ in hungry], int(free))
        thrifty = self._pace.a_cap_comes_first()
        for (front, search, slots), share in zip(hungry, shares, strict=True):
            search.gates.lanes[MODEL].paused = thrifty
            if front.ready:
                search.step(share, slots, self._means.engine.width)

    def _why_idle(self) -> str:
        met = [*dict.fromkeys(filter(None, (front.goals.met() for front in self._live)))]
        if met and not self._unfinished:
            return " or ".join(met)
        return ", or else ".join([*met, self._why_barren([search for _, search in self._unfinished])])

    def _why_barren(self, searches: list[Search]) -> str:
        if any(search.faults.in_a_row for search in searches):
            raise InfrastructureError("the agent failed on the last candidates; the same command tries them again")
        if any(search.hungry and search.proposes for search in searches):
            raise InfrastructureError("the agents that could go on have left, or refuse us; the same command resumes")
        if self._means.tuning:
            return "the tuning is done"
        if self._means.models and self._means.models.capped:
            return self._means.models.capped
        if replies := [search.model.fruitless for search in searches if search.model]:
            return f"the model's last {min(replies)} replies held nothing new to judge"
        return "every rewrite and parameter that applies has been tried; a model could go further"

    def _enter(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._progress.phase(phase)

    def _draw(self) -> None:
        if time.monotonic() >= self._drawn_at + _REDRAW_S:
            self._drawn_at = time.monotonic()
            self.publish(summary := self._tally.summary())
            self._progress.update(summary)
            with contextlib.suppress(OSError):
                self._write_the_owed()
