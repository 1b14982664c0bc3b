"""A gate's check on itself: what it saves, what it costs, what it misses, and when it should stand down."""

import collections
import dataclasses
import statistics
from dataclasses import dataclass

from archive.gate_reports import GateReport
from surrogate.bins import bin_of
from surrogate.metrics import calibration_error
from surrogate.record import REMEMBERED, Standing, TrackRecord
from surrogate.tickets import LEARNED, LLM, Decision, Outcome, Passage

_NAMES = {LLM: "the LLM forecaster", LEARNED: "the learned forecaster"}
_MAKING_S = 0.03  # about what it takes to make and store one more proposal for the learned forecaster
_BENEFIT_OF_DOUBT = 12  # forecasts that are taken to have skipped their full share
_LEAST_MISSED, _MISSES_WINDOW = 3, 1000  # audited winners, in so many results
_FAILURES_IN_A_ROW = 8


@dataclass(frozen=True)
class Policy:
    """`width` proposals are made for each that is measured, and the share `audit` of the skipped is measured anyway.

    A forecast with less than `confidence` skips nothing. `device_price` is in dollars an hour.
    """

    width: int = 4
    audit: float = 0.02
    confidence: float = 0.1
    device_price: float | None = None


class Audit:
    """Where proposals are `paid` for, the learned forecaster skips none until it is proven."""

    def __init__(self, policy: Policy, paid: bool, totals: GateReport | None = None) -> None:
        self._policy, self._paid = policy, paid
        self.record = TrackRecord()
        self._totals = totals or GateReport()
        self._recent: dict[str, Passage] = {}
        self._wins: collections.deque[tuple[Decision, bool]] = collections.deque(maxlen=_MISSES_WINDOW)
        self._tallied: collections.Counter[tuple[Decision, bool]] = collections.Counter()
        self._objections: dict[tuple[str, float, float], str] = {}  # until something more is noted or counted
        self.turn_s = self._totals.turn_s  # the device time that a candidate takes; 0 until it is known
        self.devices = 1.0  # that work at once, while forecasts are made one after another

    def recall(self, passage: Passage) -> None:
        """Of an earlier run, whose totals are known."""
        self.note(passage)
        if passage.outcome:
            self._learn(passage, passage.outcome)

    def _learn(self, passage: Passage, outcome: Outcome) -> None:
        self.record.add(passage.forecasts, outcome.speedup)
        if len(self._wins) == _MISSES_WINDOW:
            self._tallied[self._wins[0]] -= 1
        self._wins.append((passage.decision, outcome.won))
        self._tallied[self._wins[-1]] += 1

    def note(self, passage: Passage) -> None:
        """It has been skipped, or sent to the device."""
        self._objections.clear()
        self._recent.pop(passage.id, None)
        self._recent[passage.id] = passage
        if len(self._recent) > REMEMBERED:
            del self._recent[next(iter(self._recent))]

    def count(self, **more: float) -> None:
        """Add to the totals."""
        self._objections.clear()
        sums = {name: getattr(self._totals, name) + amount for name, amount in more.items()}
        self._totals = dataclasses.replace(self._totals, **sums)

    def settle(self, passage: Passage) -> None:
        assert passage.outcome is not None
        self.note(passage)
        self._learn(passage, passage.outcome)
        if passage.decision is Decision.AUDITED:
            self.count(audited=1, audited_winners=passage.outcome.won)

    def objection(self, name: str) -> str:
        """Why this forecaster should not be heeded. Empty if it should."""
        if (key := (name, self.turn_s, self.devices)) not in self._objections:
            self._objections[key] = self._objection(name)
        return self._objections[key]

    def _objection(self, name: str) -> str:
        if self.record.standing(name) is Standing.USELESS:
            return f"{_NAMES[name]} has done no better than chance"
        prompted = self._recent.values() if name == LLM else ()
        asked = [name in each.forecasts for each in prompted if name in each.seconds]
        if len(asked) >= _FAILURES_IN_A_ROW and not any(asked[-_FAILURES_IN_A_ROW:]):
            return f"{_NAMES[name]} has given no forecast for its last {_FAILURES_IN_A_ROW} prompts"
        return self.too_costly(name)

    def heeds(self, name: str) -> bool:
        on_trial = self._paid and name == LEARNED and self.record.standing(name) is Standing.ON_TRIAL
        return not on_trial and not self.objection(name)

    def too_costly(self, name: str) -> str:
        """Each forecast saves a turn on the device as often as its proposal ends up skipped."""
        if not self.turn_s:
            return ""
        made = [each for each in self._recent.values() if name in each.seconds]
        gated = [each for each in made if each.decision is not Decision.UNGATED or name == LLM]
        skipped = sum(each.decision is Decision.SKIPPED for each in gated)
        share = (skipped + _BENEFIT_OF_DOUBT * (1 - 1 / self._policy.width)) / (len(gated) + _BENEFIT_OF_DOUBT)
        saved_s = share * self.turn_s
        prices = [each.cost_usd for each in made if each.cost_usd is not None] if name == LLM else []
        if prices and self._policy.device_price is not None:
            cost, saved, unit = statistics.fmean(prices), saved_s * self._policy.device_price / 3600, "${:.2g}"
        else:
            timed = [each.seconds[name] for each in made]  # a first call is slow, so a few are needed
            cost = (statistics.median(timed) if len(timed) > 2 else 0.0) + _MAKING_S * (name == LEARNED)
            saved, unit = saved_s / self.devices, "{:.2g} s"
        if cost <= saved:
            return ""
        return f"{_NAMES[name]} costs {unit.format(cost)} a forecast, and saves the devices {unit.format(saved)}"

    def misses(self) -> str:
        """Not empty if skipped candidates win as often as the chosen do."""
        counts = self._tallied
        (missed, lost), (won, failed) = (
            (counts[d, True], counts[d, False]) for d in (Decision.AUDITED, Decision.CHOSEN)
        )
        if missed < _LEAST_MISSED or missed * (won + failed) < won * (missed + lost):
            return ""
        return f"{missed} of {missed + lost} skipped candidates won, and {won} of {won + failed} chosen"

    def wronged(self) -> list[str]:
        """Paid proposals that were lately skipped on the word of forecasters that are now known to be useless."""
        useless = {name for name in _NAMES if self.record.standing(name) is Standing.USELESS}
        skipped = (each for each in self._recent.values() if each.decision is Decision.SKIPPED)
        if not (self._paid and useless):
            return []
        proven = {name for name in _NAMES if self.record.standing(name) is Standing.PROVEN}
        return [each.id for each in skipped if useless & {*each.forecasts} and not proven & {*each.forecasts}]

    def report(self, objections: tuple[str, ...], standing_down: bool) -> GateReport:
        pairs = [
            (each.combined.probabilities, bin_of(each.outcome.speedup))
            for each in self._recent.values()
            if each.combined and each.outcome and each.outcome.speedup
        ]
        return dataclasses.replace(
            self._totals,
            turn_s=self.turn_s,
            calibration_error=calibration_error(pairs) if pairs else None,
            calibrated_on=len(pairs),
            objections=objections,
            standing_down=standing_down,
        )
