import itertools
import random

import pytest

from surrogate import odds
from surrogate.audit import Audit, Policy
from surrogate.bins import BINS, bin_of
from surrogate.cases import Case, Forecast, Kernel, Setting
from surrogate.gate import Gate
from surrogate.record import Standing, TrackRecord
from surrogate.tickets import LEARNED, LLM, Decision, Outcome, Passage, Ticket

BARS = {"best": 4.0, "strong cell": 4.0, "weak cell": 1.0}
EVEN = Forecast((1 / len(BINS),) * len(BINS))
IDS, TRUTH = map(str, itertools.count()), {}


def sure_of(speedup, failure=0.0):
    return Forecast(tuple(0.93 if at == bin_of(speedup) else 0.01 for at in range(len(BINS))), failure)


def new_gate(**policy):
    policy = Policy(**{"audit": 0.0} | policy)
    gate = Gate(policy, Audit(policy, paid=True), None, random.Random(0))
    gate.has_llm = True
    return gate


def enter(gate, forecast, cell="strong cell", anchor=4.0, seconds=0.0, cost_usd=None):
    ticket = Ticket(Passage(next(IDS)), Case(Setting("t", "d"), Kernel("a", anchor), Kernel("b")), ("best", cell))
    gate.add(ticket)
    gate.hear(ticket, forecast, seconds, cost_usd)
    return ticket


def rounds(gate, count, forecaster, **costs):
    """Each round proposes as many as the gate has room for, and measures one."""
    rng = random.Random(1)
    for _ in range(count):
        for speedup in (rng.choice([0.3, 0.6, 0.8, 1.2, 1.6]) for _ in range(gate.room(1))):
            TRUTH[enter(gate, forecaster(speedup, rng), **costs).passage.id] = speedup
        gate.trim(1, BARS)
        passage = gate.take(BARS).passage
        gate.settle(passage, Outcome(TRUTH[passage.id], TRUTH[passage.id] > 1))
    return gate.report()


def test_faster_and_safer_proposals_go_first():
    gate = new_gate()
    slow, risky, fast = (enter(gate, each) for each in (sure_of(0.6), sure_of(1.6, failure=0.7), sure_of(1.6)))
    assert [gate.take(BARS) for _ in range(4)] == [fast, risky, slow, None]


def test_a_slow_kernel_that_would_improve_its_own_cell_goes_before_a_fast_one_that_would_not():
    gate = new_gate()
    fast = enter(gate, sure_of(0.8))
    slow = enter(gate, sure_of(1.6), "weak cell", anchor=1.0)
    new = enter(gate, sure_of(0.1), "empty cell")
    gate.trim(2, BARS)
    assert fast.passage.decision is Decision.SKIPPED and {*gate.waiting} == {slow.passage.id, new.passage.id}


@pytest.mark.parametrize("forecast", [None, EVEN], ids=["failed", "unsure"])
def test_without_a_confident_forecast_it_is_measured(forecast):
    gate = new_gate()
    doubtful, good = enter(gate, forecast), enter(gate, sure_of(1.6))
    gate.trim(1, BARS)
    assert [gate.take(BARS), gate.take(BARS)] == [doubtful, good] and doubtful.passage.decision is Decision.DEFERRED


def test_a_skipped_one_is_chosen_after_all_once_the_others_cannot_win():
    gate = new_gate()
    skipped, kept = enter(gate, sure_of(1.2), "weak cell", anchor=1.0), enter(gate, sure_of(1.2))
    gate.trim(1, BARS)
    assert skipped.passage.decision is Decision.SKIPPED and gate.report().skipped == 1
    assert gate.take(BARS | {"best": 9.0, "strong cell": 9.0}) is skipped and gate.report().skipped == 0
    assert [gate.take(BARS), gate.take(BARS)] == [kept, None]


def test_none_is_skipped_before_its_forecast_has_come():
    gate = new_gate()
    for _ in range(5):
        gate.add(Ticket(Passage(next(IDS)), Case(Setting("t", "d"), Kernel("a", 1.0), Kernel("b")), ("best",)))
    gate.trim(1, BARS)
    assert len(gate.waiting) == 5


def test_a_share_of_the_skipped_is_measured_and_a_revived_one_saves_nothing():
    gate = new_gate(audit=0.2)
    tickets = [enter(gate, sure_of(0.3)) for _ in range(201)]
    gate.trim(1, BARS)
    decisions = [each.passage.decision for each in tickets]
    assert 25 < decisions.count(Decision.AUDITED) < 55
    assert gate.report().skipped == decisions.count(Decision.SKIPPED) == 200 - decisions.count(Decision.AUDITED)
    assert gate.let_through(tickets[decisions.index(Decision.SKIPPED)]).passage.decision is Decision.REVIVED
    assert gate.report().skipped == decisions.count(Decision.SKIPPED) - 1


def test_a_good_forecaster_is_kept_and_saves_three_in_four():
    report = rounds(new_gate(), 40, lambda speedup, rng: sure_of(speedup))
    assert not report.standing_down and 115 <= report.skipped <= 120 and report.calibration_error < 0.1


@pytest.mark.parametrize(
    ("forecaster", "within"),
    [(lambda speedup, rng: sure_of(rng.choice(BINS).typical), 20), (lambda speedup, rng: sure_of(1 / speedup), 16)],
    ids=["random", "confidently wrong"],
)
def test_a_bad_forecaster_is_found_out_and_skips_no_more(forecaster, within):
    gate = new_gate()
    early = rounds(gate, within, forecaster)
    assert early.standing_down and "the LLM forecaster has done no better than chance" in early.objections
    assert len(gate.audit.wronged()) == early.skipped > 0
    assert rounds(gate, 20, forecaster).skipped == early.skipped


def test_it_stands_down_when_the_skipped_win_as_often_as_the_chosen():
    gate = new_gate()
    for decision, won in [(Decision.CHOSEN, False)] * 3 + [(Decision.AUDITED, True)] * 3:
        assert gate.active
        gate.settle(Passage(next(IDS), decision=decision), Outcome(1.0, won))
    assert gate.report().objections == ("3 of 3 skipped candidates won, and 0 of 3 chosen",) and not gate.active


@pytest.mark.parametrize(
    ("price", "costs", "objection"),
    [
        (None, {"seconds": 5.0}, "the LLM forecaster costs 5 s a forecast, and saves"),
        (None, {"seconds": 0.5}, None),
        (
            3.6,
            {"seconds": 0.5, "cost_usd": 0.01},
            "the LLM forecaster costs $0.01 a forecast, and saves the devices $0.001",
        ),
        (3.6, {"seconds": 5.0, "cost_usd": 0.0001}, None),
    ],
)
def test_it_stands_down_when_forecasts_cost_more_than_they_save(price, costs, objection):
    gate = new_gate(device_price=price)
    gate.audit.turn_s = 2.0
    report = rounds(gate, 3, lambda speedup, rng: sure_of(speedup), **costs)
    assert report.standing_down == bool(objection)
    assert [text[: len(objection)] for text in report.objections] == [objection] * bool(objection)


def test_the_more_devices_there_are_the_less_time_a_forecast_may_take():
    gate = new_gate()
    gate.audit.turn_s, gate.audit.devices = 2.0, 16
    assert rounds(gate, 3, lambda speedup, rng: sure_of(speedup), seconds=0.5).standing_down


def test_the_better_forecaster_gets_the_weight():
    record, rng = TrackRecord(), random.Random(0)
    for speedup in (rng.choice([0.3, 0.6, 0.8, 1.2, 1.6]) for _ in range(60)):
        record.add({LLM: sure_of(rng.choice(BINS).typical), LEARNED: sure_of(speedup)}, speedup)
    assert record.weights([LEARNED, LLM])[0] > 0.9
    assert (record.standing(LEARNED), record.standing(LLM)) == (Standing.PROVEN, Standing.USELESS)


def test_an_optimist_is_recalibrated():
    hopeful, record = Forecast((0, 0, 0.05, 0.25, 0.4, 0.25, 0.05, 0)), TrackRecord()
    before = odds.chance_of(record.combine({LLM: hopeful}), 1.0)
    for speedup in [0.8, 0.9, 0.6, 0.8, 0.9, 0.75, 0.8, 0.6, 0.85, 1.1] * 6:
        record.add({LLM: hopeful}, speedup)
    assert before > 0.6 and odds.chance_of(record.combine({LLM: hopeful}), 1.0) < 0.25
