import itertools
import math
import random

import numpy as np
import pytest
from scipy import stats

from surrogate.points import chooser, process
from surrogate.points.chooser import Chooser
from surrogate.points.encoding import Encoding
from surrogate.points.priors import Prior
from surrogate.points.process import Process

CHOICES = [[1, 2, 3, 4, 6, 8, 12, 16], [16, 32, 48, 64, 80, 96, 112, 128], ["rows", "columns", None], [0, 1]]
POINTS = list(itertools.product(*CHOICES))


def sample(count):
    return random.Random(0).sample(POINTS, count)


def standard(values):
    return (np.array(values) - np.mean(values)) / np.std(values)


@pytest.mark.parametrize(
    "values",
    [
        [1],
        [True, False],
        [-2, 0, 3],
        [0.5, 1e-9, 1e99],
        [10**9, 10**9 + 1],
        [10**400, 1],
        [1, "auto", None],
        range(999),
    ],
)
@pytest.mark.parametrize("beside", [[(1, 2), (4, 4), (8, 1)], [(1,), (1, 2)], [10**9, 10**9 + 1]])
def test_any_values_are_encoded_even_outside_the_choices(values, beside):
    encoding = Encoding([values, beside])
    points = list(itertools.product(list(values)[:20], beside))
    rows = encoding.rows([*points, (-7, "other"), ("other", (0, 0))])
    assert rows.shape[1] == sum(group.width for group in encoding.groups) < 100
    assert np.isfinite(rows).all()
    assert len(np.unique(rows[:-2], axis=0)) == len(points)


def test_the_order_of_the_choices_does_not_matter():
    def distances(choices):
        rows = Encoding(choices).rows(sample(20))
        return np.linalg.norm(rows - rows[0], axis=1)

    assert distances(CHOICES) == pytest.approx(distances([each[::-1] for each in CHOICES]), abs=1e-4)


@pytest.mark.parametrize(
    "speed",
    [
        lambda a, b, order, flag: -abs(math.log2(a * b / 256)),
        lambda a, b, order, flag: (b.bit_count() == 1) + flag / 2,
        lambda a, b, order, flag: math.log2(a) * (1 if order == "rows" else -1),
    ],
    ids=["product", "power of two", "interaction"],
)
def test_the_process_forecasts_unseen_points_and_learning_improves_it(speed):
    encoding, points = Encoding(CHOICES), sample(200)
    rows, values, model = encoding.rows(points), standard([speed(*point) for point in points]), Process(encoding.groups)

    def error():
        return np.square(model.forecast(rows[:40], values[:40], rows[40:]).mean - values[40:]).mean()

    before = error()
    model.learn(rows[:40], values[:40], 40)
    assert error() < min(0.1, before / 2)


def test_the_slope_is_that_of_the_likelihood():
    encoding = Encoding(CHOICES)
    rows, model = encoding.rows(sample(15)).astype(float), Process(encoding.groups)
    values = np.random.default_rng(0).standard_normal(15)
    direction = np.random.default_rng(1).standard_normal(len(model._learnt))
    slope = model._terms.T @ model._slope(rows, values) @ direction

    def likelihood(step):
        model._learnt = step * direction
        near, linear, joint, noise = model._weights()
        among = joint * process._matern(rows, rows, near)[0] + (rows * linear) @ rows.T + process._LEVEL
        return stats.multivariate_normal.logpdf(values, cov=among + noise * np.eye(15))

    assert slope == pytest.approx((likelihood(1e-5) - likelihood(-1e-5)) / 2e-5, rel=0.02)


def test_a_pending_point_loses_its_doubt_and_keeps_its_mean():
    encoding = Encoding(CHOICES)
    rows, model, values = encoding.rows(sample(6)), Process(encoding.groups), standard(range(5))
    without, pending = model.forecast(rows[:5], values, rows[5:]), model.forecast(rows, values, rows[5:])
    assert pending.mean == pytest.approx(without.mean, abs=1e-4)
    assert pending.doubt < without.doubt / 4


def test_expected_improvement_is_the_normal_one_and_keeps_its_order_in_the_tails():
    z = np.linspace(-5, 12, 50)
    exact = 2 * (z * stats.norm.cdf(z) + stats.norm.pdf(z))
    assert np.exp(chooser._log_improvement(2 * z, np.full(50, 2.0))) == pytest.approx(exact, rel=0.01)
    assert (np.diff(chooser._log_improvement(np.linspace(-1000, 1000, 999), np.ones(999))) > 0).all()


def test_a_prior_gives_what_it_holds_and_estimates_the_rest():
    encoding, held = Encoding(CHOICES), sample(100)
    prior = Prior({point: 5.0 * point[0] for point in held} | {held[0]: None}, encoding, random.Random(0))
    assert list(prior.shares(held, encoding.rows(held))) == [0, *(point[0] / 16 for point in held[1:])]
    rest = [point for point in POINTS if point not in held]
    assert np.abs(prior.shares(rest, encoding.rows(rest)) - [point[0] / 16 for point in rest]).mean() < 0.05


def test_it_follows_the_prior_that_agrees_with_this_device():
    draw = random.Random(1)
    priors = [{point: draw.uniform(0.1, 1) for point in POINTS} for _ in range(2)]
    measured = sample(12)
    offered = [point for point in POINTS if point not in measured]
    for ours in priors:
        gains = Chooser(CHOICES, random.Random(0), priors).gains(offered, {p: 7 * ours[p] for p in measured}, [])
        assert np.mean([ours[offered[index]] for index in np.argsort(-gains)[:10]]) > 0.9


def test_a_plateau_sends_it_elsewhere(monkeypatch):
    speeds = {(a, b, "rows", 0): 1 + a / 1000 for a in (1, 2, 4, 8) for b in (16, 32, 64)}
    speeds |= {(3, 48, "columns", 0): 0.7, (6, 96, None, 1): 0.6, (12, 80, "rows", 1): 0.7}
    near, far = (16, 64, "rows", 0), (16, 128, "columns", 1)

    def preference():
        return np.diff(Chooser(CHOICES, random.Random(0)).gains([near, far], speeds, []))[0]

    with_margin = preference()
    monkeypatch.setattr(chooser, "_MARGIN", 0)
    assert with_margin > preference() + 1


def test_the_fit_is_bounded_and_keeps_the_fastest_and_the_latest():
    speeds = {(index,): (index * 37 % 1000) / 1000 for index in range(1000)}
    kept = chooser._worth_fitting(speeds)
    assert len(kept) == len(set(kept)) == chooser._MOST_FITTED
    assert {max(speeds, key=speeds.get), (999,)} <= set(kept)
