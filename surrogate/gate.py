"""Decide which of the waiting proposals is measured next, and which are skipped."""

import random
import time
from collections.abc import Mapping

from archive.gate_reports import GateReport
from archive.records import BEST
from device_agents.records import MIN_GAIN
from surrogate import odds
from surrogate.audit import Audit, Policy
from surrogate.bins import bin_of
from surrogate.cases import Forecast, confidence_of
from surrogate.learned import Learner, load_libraries
from surrogate.tickets import LEARNED, LLM, Decision, Outcome, Passage, Ticket

Bars = Mapping[str, float]
"""By title, the speed of its holder."""

_CELL_WORTH = 0.1  # of winning a cell, beside becoming the best
_CLEARLY_SLOWER = bin_of(0.99)  # bins
_RESERVE = 48  # the latest skipped, which later results may yet speak for


def _certainty(forecast: Forecast) -> float:
    """Its confidence, with a failure and all the clearly slower bins as one outcome, since none of them wins."""
    passing = [(1 - forecast.failure) * chance for chance in forecast.probabilities[_CLEARLY_SLOWER:]]
    return confidence_of((1 - sum(passing), *passing))


class Gate:
    """While it stands down, proposals go through in their order and none is skipped.

    `changed` collects the passages that the caller has yet to store.
    """

    def __init__(self, policy: Policy, audit: Audit, learner: Learner | None, rng: random.Random) -> None:
        self._policy, self.audit, self._learner, self._rng = policy, audit, learner, rng
        self.has_llm = False
        self.paused = False  # it lets all through, though it has no objection
        self.waiting: dict[str, Ticket] = {}
        self.changed: dict[str, Passage] = {}
        self._owed: dict[str, Ticket] = {}  # deferred, or drawn for the audit
        self._reserve: dict[str, Ticket] = {}
        self._credit = policy.width - 1  # how many may be skipped before the next is taken
        self._ranked_for: tuple[int, Bars] | None = None

    def __len__(self) -> int:
        return len(self.waiting) + len(self._owed)

    @property
    def _members(self) -> list[str]:
        return [LLM] * self.has_llm + [LEARNED] * (self._learner is not None)

    @property
    def active(self) -> bool:
        ready = (name for name in self._members if name == LLM or (self._learner and self._learner.ready))
        wanted = self._policy.width > 1 and not self.paused
        return wanted and any(map(self.audit.heeds, ready)) and not self.audit.misses()

    @property
    def keep(self) -> int:
        """How many to keep in contention, where proposals cost next to nothing."""
        return 2 * self._policy.width if self.active else 1

    def room(self, keep: int) -> int:
        """How many more proposals it has a use for, if it is to `keep` so many in contention."""
        return keep + self._credit - max(len(self.waiting), len(self._owed)) if self.active else keep - len(self)

    def add(self, ticket: Ticket) -> None:
        passage = ticket.passage
        self.audit.count(skipped=-(passage.decision is Decision.SKIPPED))
        self._reserve.pop(passage.id, None)
        if passage.decision not in (Decision.DEFERRED, Decision.AUDITED):
            passage.decision = Decision.WAITING
        (self.waiting if passage.decision is Decision.WAITING else self._owed)[passage.id] = ticket
        self.changed[passage.id], self._ranked_for = passage, None

    def find(self, id: str) -> Ticket | None:
        return self.waiting.get(id) or self._owed.get(id)

    def for_the_llm(self) -> Ticket | None:
        """One whose forecast is worth paying for, as there is a choice to make. It now awaits it."""
        if not (self.has_llm and len(self.waiting) > 1 and self.active and self.audit.heeds(LLM)):
            return None
        ticket = next((t for t in self.waiting.values() if not t.awaits_llm and LLM not in t.passage.seconds), None)
        if ticket:
            ticket.awaits_llm = True
        return ticket

    def hear(self, ticket: Ticket, forecast: Forecast | None, seconds: float, cost_usd: float | None) -> None:
        """The LLM's answer. None is one that failed, and sends the proposal to the device."""
        passage, ticket.awaits_llm = ticket.passage, False
        self._spend(passage, LLM, seconds)
        passage.cost_usd = cost_usd
        if forecast:
            passage.forecasts[LLM] = forecast
        elif passage.id in self.waiting:
            self._owe(ticket, Decision.DEFERRED)
        self.changed[passage.id], self._ranked_for = passage, None

    def _spend(self, passage: Passage, name: str, seconds: float) -> None:
        self.audit.count(forecasts=not passage.seconds, forecast_s=seconds)
        if name not in passage.seconds:
            self.changed[passage.id] = passage
        passage.seconds[name] = passage.seconds.get(name, 0.0) + seconds

    def rank(self, tickets: list[Ticket], bars: Bars) -> None:
        """Forecast them afresh. A ticket's chance adds up those of its titles, each by its worth."""
        if tickets and self._learner and self._learner.ready and not self.audit.too_costly(LEARNED):
            load_libraries()  # which is no part of what a forecast costs
            began = time.monotonic()
            forecasts = self._learner.forecast([ticket.case for ticket in tickets])
            each_s = (time.monotonic() - began) / len(tickets)
            for ticket, forecast in zip(tickets, forecasts, strict=True):
                self._spend(ticket.passage, LEARNED, each_s)
                ticket.passage.forecasts |= {LEARNED: forecast} if forecast else {}
        heeded = [name for name in (LLM, LEARNED) if self.audit.heeds(name)]
        for ticket in tickets:
            passage = ticket.passage
            used = {name: passage.forecasts[name] for name in heeded if name in passage.forecasts}
            mixed, anchor = self.audit.record.combine(used), ticket.case.anchor.speed or 1.0
            passage.chance = sum(
                (1.0 if title == BEST else _CELL_WORTH) * odds.chance_of(mixed, MIN_GAIN * bars.get(title, 0) / anchor)
                for title in ticket.titles
            )
            passage.combined = combined = odds.forecast_of(mixed) if used else None
            ticket.sure = combined is not None and _certainty(combined) >= self._policy.confidence

    def _rank_the_waiting(self, bars: Bars) -> None:
        if (state := (self._learner.revision if self._learner else 0, dict(bars))) != self._ranked_for:
            self.rank([*self.waiting.values(), *self._reserve.values()], bars)
            self._ranked_for = state

    def trim(self, keep: int, bars: Bars) -> None:
        """Skip the least promising of those past `keep`, unless they are unsure, or are drawn for the audit."""
        if len(self.waiting) <= keep or not self.active:
            return
        self._rank_the_waiting(bars)
        wants_llm = self.has_llm and self.audit.heeds(LLM)
        heard = [each for each in self.waiting.values() if LLM in each.passage.seconds or not wants_llm]
        heard = [each for each in heard if not each.awaits_llm]
        for ticket in sorted(heard, key=lambda each: each.passage.chance)[: max(len(heard) - keep, 0)]:
            passage = ticket.passage
            drawn = not passage.passed_over and self._rng.random() < self._policy.audit
            passage.passed_over |= ticket.sure
            self._credit = max(self._credit - 1, 0)
            if drawn or not ticket.sure:
                self._owe(ticket, Decision.AUDITED if ticket.sure else Decision.DEFERRED)
            else:
                self.audit.count(skipped=1)
                self._reserve[passage.id] = self._decide(self.waiting.pop(passage.id), Decision.SKIPPED)
        self._reserve = dict([*self._reserve.items()][-_RESERVE:])

    def _owe(self, ticket: Ticket, decision: Decision) -> None:
        self._owed[ticket.passage.id] = self.waiting.pop(ticket.passage.id)
        ticket.passage.decision = decision
        self.changed[ticket.passage.id] = ticket.passage

    def _decide(self, ticket: Ticket, decision: Decision) -> Ticket:
        passage = self.changed[ticket.passage.id] = ticket.passage
        passage.decision = decision
        self.audit.note(passage)
        return ticket

    def take(self, bars: Bars) -> Ticket | None:
        """The next to be measured. Among equals it is the oldest."""
        if self._owed:
            ticket = self._owed.pop(next(iter(self._owed)))
            return self._decide(ticket, ticket.passage.decision)
        if not self.waiting:
            return None
        if not self.active and not any(LLM in each.passage.forecasts for each in self._told()):
            ticket = self.waiting.pop(next(iter(self.waiting)))
            if self._policy.width > 1:  # so that the record goes on, and a forecaster can win back its place
                self.rank([ticket], bars)
            return self._decide(ticket, Decision.UNGATED)
        self._rank_the_waiting(bars)
        ticket = max((*self.waiting.values(), *self._reserve.values()), key=lambda each: each.passage.chance)
        id, width = ticket.passage.id, self._policy.width
        self._credit = min(self._credit + width - (id in self.waiting), width * len(self.waiting))
        self.audit.count(skipped=-(id in self._reserve))
        return self._decide((self.waiting if id in self.waiting else self._reserve).pop(id), Decision.CHOSEN)

    def _told(self) -> list[Ticket]:
        """With no LLM to ask, forecasts may still have come through `tell`."""
        return [*self.waiting.values()] if not self.has_llm and self.audit.heeds(LLM) else []

    def let_through(self, ticket: Ticket) -> Ticket:
        """It is measured without having been chosen: a device would otherwise idle, or a user has asked for it."""
        self.waiting.pop(ticket.passage.id, None)
        self._owed.pop(ticket.passage.id, None)
        self._reserve.pop(ticket.passage.id, None)
        skipped = ticket.passage.decision is Decision.SKIPPED
        self.audit.count(skipped=-skipped)
        return self._decide(ticket, Decision.REVIVED if skipped else Decision.UNGATED)

    def settle(self, passage: Passage, outcome: Outcome) -> None:
        passage.outcome = outcome
        if passage.forecasts and not passage.combined:  # they came after it was chosen, or were not heeded
            passage.combined = odds.forecast_of(self.audit.record.combine(passage.forecasts))
        self.audit.settle(passage)
        self.changed[passage.id], self._ranked_for = passage, None

    def report(self) -> GateReport:
        objections = tuple(filter(None, [*map(self.audit.objection, self._members), self.audit.misses()]))
        return self.audit.report(objections, standing_down=bool(objections) and not self.active)
