"""One search's two gates, for a model's proposals and for the keyless ones, joined to the archive."""

import dataclasses
import random
import re
from collections.abc import Callable

from archive.records import BEST, Attempt, Question, Waiting
from archive.store import Store
from device_agents.records import InputError, Measurement, Problem, from_plain
from evolve.director import MUTATORS
from surrogate.audit import Audit, Policy
from surrogate.cases import Case, Forecast, Kernel, Setting, resources_of
from surrogate.gate import Bars, Gate
from surrogate.learned import Learner
from surrogate.llm import forecast_prompt
from surrogate.record import REMEMBERED
from surrogate.tickets import LEARNED, Decision, Outcome, Passage, Ticket

MODEL, KEYLESS = "model", "keyless"
_LANES = dict.fromkeys(MUTATORS, MODEL) | dict.fromkeys(("rule", "parameters"), KEYLESS)


class Gates:
    """Every method has stored what it changed when it returns. `learned` says whether `learner` forecasts."""

    def __init__(
        self, store: Store, problem: Problem, policy: Policy, learner: Learner, learned: bool, rng: random.Random,
        say: Callable[[str], None],
    ) -> None:  # fmt: skip
        self._store, self._language, self._learner, self._say = store, problem.language, learner, say
        self._setting, self.policy = Setting.of(problem), policy
        self._forecaster = learner if learned and policy.width > 1 else None
        self.lanes = {lane: Gate(policy, self._audit(lane, policy), self._forecaster, rng) for lane in (MODEL, KEYLESS)}
        self._on_the_device: dict[str, tuple[str, Ticket]] = {}
        self._said: set[str] = set()
        self.revives = True  # whether a device with nothing else to do gets the skipped
        self.on_skip: Callable[[str], None] = lambda id: None

    def _audit(self, lane: str, policy: Policy) -> Audit:
        audit = Audit(policy, lane == MODEL, self._store.forecasts.report(self._language, lane))
        for each in self._store.forecasts.latest(self._language, lane, REMEMBERED):
            audit.recall(from_plain(Passage, each))
        return audit

    @property
    def will_learn(self) -> bool:
        return self._forecaster is not None and not self.lanes[KEYLESS].audit.too_costly(LEARNED)

    @property
    def _bars(self) -> Bars:
        return {title: holder.measurement.fitness or 0.0 for title, holder in self._store.holders.items()}

    def _save(self, lane: str) -> None:
        gate, stored = self.lanes[lane], self._store.forecasts
        passages, gate.changed = gate.changed.values(), {}
        earlier = stored.report(self._language, lane)
        if not passages or (self.policy.width == 1 and not earlier and not any(each.seconds for each in passages)):
            return
        report = gate.report()
        # One that went straight through with no forecast is worth a write only as a step toward the LLM's next trial.
        ages = lane == MODEL and report.objections
        kept = [each for each in passages if ages or each.seconds or each.passed_over or stored.of(each.id)]
        news = {_gist(text): text for text in report.objections}
        if kept or news.keys() != set(map(_gist, earlier.objections if earlier else ())):
            stored.save(self._language, lane, [*map(dataclasses.asdict, kept)], report)
            for gist in news.keys() - self._said:
                self._say(f"{'the gate stands down' if report.standing_down else 'the gate changes'}, as {news[gist]}")
            self._said |= news.keys()

    def _ticket(self, waiting: Waiting, built: Measurement | None = None, anchor_id: str = "") -> Ticket:
        store, proposal = self._store, waiting.proposal
        passage = from_plain(Passage, store.forecasts.of(waiting.id)) or Passage(waiting.id)
        anchor = store.attempt(anchor_id or passage.anchor or next(iter(proposal.parents), store.holders[BEST].id))
        if not (anchor.measurement.fitness and anchor.device == self._setting.device):
            anchor = store.holders[BEST]
        if anchor.id != passage.anchor:
            passage.anchor, passage.forecasts = anchor.id, {}
        case = Case(self._setting, Kernel.of(anchor), Kernel(proposal.source, resources=resources_of(built)))
        return Ticket(passage, case, tuple(store.likely_titles(waiting, built)))

    def _find(self, id: str) -> tuple[str, Ticket] | None:
        held = ((lane, ticket) for lane, gate in self.lanes.items() if (ticket := gate.find(id)))
        return self._on_the_device.get(id) or next(held, None)

    def knows(self, waiting: Waiting) -> bool:
        """Whether it was at a gate when an earlier run ended."""
        return self._store.forecasts.of(waiting.id) is not None

    def enter(self, waiting: Waiting, built: Measurement | None = None) -> None:
        """A new proposal, or a skipped one that has been made again. `built` is what cross-compiling found."""
        if not self._find(waiting.id) and self._store.unjudged(waiting.id):
            lane = _LANES[waiting.proposal.mutator]
            self.lanes[lane].add(self._ticket(waiting, built))
            self._save(lane)

    def trim(self, lane: str, keep: int) -> None:
        if len(self.lanes[lane]) > keep:
            self.lanes[lane].trim(keep, self._bars)
            skipped = [id for id, each in self.lanes[lane].changed.items() if each.decision is Decision.SKIPPED]
            self._save(lane)
            for id in skipped if lane == MODEL else ():
                self.on_skip(id)

    def holds_work(self, lane: str) -> bool:
        return bool(len(self.lanes[lane]) or self._best_skipped(lane))

    def _best_skipped(self, lane: str) -> Waiting | None:
        id = self._store.forecasts.best_skipped(self._language, lane) if self.revives else None
        return self._store.unjudged(id) if id else None

    def take(self, lane: str) -> Waiting | None:
        """For a device that is free: one that was wrongly skipped, the gate's choice, or else any that it skipped."""
        gate = self.lanes[lane]
        if self.revives and (wronged := next(filter(None, map(self._store.unjudged, gate.audit.wronged())), None)):
            ticket: Ticket | None = gate.let_through(self._ticket(wronged))
        else:
            ticket = gate.take(self._bars) if len(gate) else None
        if ticket is None:
            if not (skipped := self._best_skipped(lane)):
                return None
            ticket = gate.let_through(self._ticket(skipped))
        self._on_the_device[ticket.passage.id] = lane, ticket
        self._save(lane)
        return self._store.pending(ticket.passage.id)

    def claim(self, waiting: Waiting) -> None:
        """It is going to the device, whatever its gate thinks."""
        if waiting.id not in self._on_the_device and (lane := _LANES.get(waiting.proposal.mutator)):
            gate = self.lanes[lane]
            self._on_the_device[waiting.id] = lane, gate.let_through(gate.find(waiting.id) or self._ticket(waiting))
            self._save(lane)

    def forget(self, id: str) -> None:
        """It has been put aside, unjudged."""
        self._on_the_device.pop(id, None)

    def observe(self, attempt: Attempt) -> None:
        self._learner.observe(self._setting, Kernel.of(attempt))

    def settle(self, attempt: Attempt, won: bool, turn_s: float | None, devices: float = 1.0) -> None:
        """Note a verdict, and how long each of the `devices` now takes over a candidate."""
        for gate in self.lanes.values():
            gate.audit.turn_s, gate.audit.devices = turn_s or gate.audit.turn_s, devices
        m, found = attempt.measurement, self._on_the_device.pop(attempt.id, None)
        if found and (m.fitness or not m.accepted) and (self.policy.width > 1 or found[1].passage.seconds):
            lane, ticket = found
            speedup = m.fitness / (ticket.case.anchor.speed or 1.0) if m.fitness else None
            self.lanes[lane].settle(ticket.passage, Outcome(speedup, won))
            self._save(lane)

    def question(self, ticket: Ticket) -> Question:
        """Its `parents` are the anchor and the proposal."""
        messages = forecast_prompt(self._learner.with_examples(ticket.case))
        return Question("forecast", "", (ticket.case.anchor.id, ticket.passage.id), messages, self._language)

    def hear(self, ticket: Ticket, forecast: Forecast | None, seconds: float, cost_usd: float | None) -> None:
        """While the LLM was being asked, the proposal may have been given a new ticket, or a verdict."""
        ticket.awaits_llm, found = False, self._find(ticket.passage.id)
        if found and found[1].passage.anchor == ticket.passage.anchor:
            ticket = found[1]
        elif ticket.passage.outcome is None:
            return
        self.lanes[MODEL].hear(ticket, forecast, seconds, cost_usd)
        self._save(MODEL)

    def for_the_desk(self) -> Question:
        """Raises InputError if there is nothing to forecast."""
        id = self._store.forecasts.unasked(self._language, [*_LANES])
        if not (waiting := id and self._store.unjudged(id)):
            raise InputError("no proposal is waiting for a forecast: each is judged, or has one. A run makes more")
        found = self._find(waiting.id)
        return self.question(found[1] if found else self._ticket(waiting))

    def tell(self, question: Question, forecast: Forecast) -> bool:
        """Whether it came in time. A skipped proposal is in contention again."""
        anchor, id = question.parents
        if not (waiting := self._store.unjudged(id)):
            return False
        if not (found := self._find(id)):
            found = _LANES[waiting.proposal.mutator], self._ticket(waiting, anchor_id=anchor)
            self.lanes[found[0]].add(found[1])
        lane, ticket = found
        if ticket.passage.anchor != anchor:
            return False
        self.lanes[lane].hear(ticket, forecast, 0.0, None)
        if ticket.passage.decision is Decision.WAITING:
            self.lanes[lane].rank([ticket], self._bars)
        self._save(lane)
        return True


def _gist(objection: str) -> str:
    return re.sub(r"[\d.e+-]*\d", "", objection)
