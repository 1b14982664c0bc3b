"""The expected values are worked out on paper, or by trying every order."""

import itertools
import json
import math
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surrogate import metrics
from surrogate.cases import Case, Forecast, Kernel, Labelled, Setting

EVEN = (0.125,) * 8
SPREAD = (0, 0, 0, 0.2, 0.5, 0.3, 0, 0)
TIED_PAIRS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), min_size=1, max_size=5)


def certain(bin):
    return tuple(float(k == bin) for k in range(8))


def labelled(speedup, anchor=1.0, pool=""):
    return Labelled(Case(Setting("task", "device"), Kernel("a", anchor), Kernel("c")), speedup, pool)


def every_order(pairs):
    return [[value for _, value in sorted(order, key=lambda pair: -pair[0])] for order in itertools.permutations(pairs)]


@pytest.mark.parametrize(
    ("probabilities", "bin", "brier", "crps"),
    [
        (certain(4), 4, 0, 0),
        (certain(3), 4, 1, 1 / 7),
        (certain(0), 7, 1, 1),
        (EVEN, 0, 7 / 16, (49 + 36 + 25 + 16 + 9 + 4 + 1) / 64 / 7),
        (SPREAD, 4, (0.04 + 0.25 + 0.09) / 2, (0.04 + 0.09) / 7),
    ],
)
def test_brier_and_crps(probabilities, bin, brier, crps):
    assert metrics.brier(probabilities, bin) == pytest.approx(brier)
    assert metrics.crps(probabilities, bin) == pytest.approx(crps)


def test_bins_that_tie_share_the_credit():
    assert [metrics.accuracy(SPREAD, bin) for bin in (3, 4, 5)] == [0, 1, 0]
    assert [metrics.accuracy(SPREAD, bin, within=1) for bin in (2, 3, 5, 6)] == [0, 1, 1, 0]
    assert metrics.accuracy(EVEN, 0) == 1 / 8
    assert metrics.accuracy(EVEN, 3, within=1) == 3 / 8


def test_calibration_weighs_each_bucket_by_its_size():
    half_right = [(SPREAD, 4), (SPREAD, 3)]
    assert metrics.calibration_error(half_right) == pytest.approx(0)
    assert metrics.calibration_error([*half_right, (certain(1), 2)]) == pytest.approx(1 / 3)
    assert metrics.calibration_error([(SPREAD, 4), (certain(1), 2)]) == pytest.approx(0.75)  # gaps do not cancel
    assert metrics.calibration_error([]) == 0


def test_risk_takes_the_most_confident_first():
    assert metrics.risk_curve([(0.1, 1), (0.9, 0), (0.5, 1), (0.7, 0)]) == pytest.approx([0, 0, 1 / 3, 1 / 2])


@settings(deadline=None, max_examples=40)
@given(TIED_PAIRS, st.sampled_from(metrics.SHARES))
def test_ties_give_the_mean_over_every_order(pairs, share):
    orders, best = every_order(pairs), max(value for _, value in pairs)
    risks = [fmean(fmean(order[:count]) for order in orders) for count in range(1, len(pairs) + 1)]
    assert metrics.risk_curve(pairs) == pytest.approx(risks)
    found = fmean(max(order[: math.ceil(share * len(pairs))]) for order in orders)
    assert metrics.recovered(pairs, share) == (pytest.approx(found / best) if best else None)


def test_a_constant_forecaster_recovers_what_chance_does():
    """The highest of k drawn from 1 to n is k (n + 1) / (k + 1) on average."""
    scores = metrics.score([labelled(speedup) for speedup in range(1, 31)], [Forecast(SPREAD)] * 30)
    by_chance = {share: k * 31 / (k + 1) / 30 for share, k in ((0.1, 3), (0.25, 8), (0.5, 15))}
    assert scores.recovered == scores.recovered_at_random == pytest.approx(by_chance)


def test_a_pool_is_ranked_by_the_anchors_speed_and_the_chance_of_passing():
    cases = [labelled(3, anchor=1), labelled(1.2, anchor=4), labelled(None, anchor=4)]
    hopeful = [Forecast(certain(6)), Forecast(certain(4)), Forecast(certain(7))]
    assert metrics.score(cases, hopeful).recovered == {0.1: 0, 0.25: 0, 0.5: 1}
    assert metrics.score(cases, [*hopeful[:2], Forecast(certain(7), 0.9)]).recovered[0.1] == 1


def test_pools_count_equally_and_only_if_they_offer_a_choice():
    speedups = [("a", 1), ("a", 4), ("b", 2), ("b", 1), ("b", 1), ("alone", 1), ("failed", None), ("failed", None)]
    forecasts = [Forecast(certain(7 - number)) for number in range(8)]
    scores = metrics.score([labelled(speedup, pool=pool) for pool, speedup in speedups], forecasts)
    assert (scores.pools, scores.recovered[0.1]) == (2, (1 / 4 + 1) / 2)


def test_a_deferral_is_never_dropped():
    cases = [labelled(1.2), labelled(0.1), labelled(None)]
    scores = metrics.score(cases, [Forecast(certain(4), 0.1), None, Forecast(EVEN, 0.8)])
    assert (scores.cases, scores.answered, scores.accepted) == (3, 2, 2)
    assert (scores.accuracy, scores.within_one, scores.calibration_error) == (0.5, 0.5, 0)
    assert (scores.brier, scores.crps) == pytest.approx((7 / 32, 5 / 32))
    assert scores.failure_brier == pytest.approx((0.01 + 0.25 + 0.04) / 3)
    assert (scores.risk[0.5], scores.risk[1.0], scores.risk_area) == (0, 0.5, 0.25)
    assert scores.recovered[0.1] == pytest.approx(0.1 / 1.2)


def test_figures_that_no_case_supports_are_null():
    plain = json.loads(json.dumps(metrics.score([labelled(None)], [None]).to_dict(), allow_nan=False))
    assert plain["accuracy"] is plain["calibration_error"] is plain["risk"]["1"] is plain["recovered"]["0.1"] is None
    assert plain["failure_brier"] == 0.25
