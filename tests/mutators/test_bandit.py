import collections
import math
import random

import pytest

from mutators.bandit import Bandit


def play(bandit, arms, pulls, in_flight=1, size=1.0):
    """`arms` gives each one's chance of a reward, and its cost. Returns what was spent on each."""
    rng, spent = random.Random(1), collections.Counter()
    for _ in range(pulls // in_flight):
        for arm in [bandit.choose(list(arms)) for _ in range(in_flight)]:
            chance, cost = arms[arm]
            bandit.observe(arm, size * 10 ** rng.uniform(-2, 0) * (rng.random() < chance), cost)
            spent[arm] += cost or 1
    return {arm: spent[arm] / spent.total() for arm in arms}


@pytest.fixture
def bandit():
    return Bandit(random.Random(0))


@pytest.mark.parametrize("in_flight", [1, 8])
@pytest.mark.parametrize("cost", [0, 1])
def test_it_finds_the_arm_with_sparse_rewards_and_still_tries_the_others(bandit, in_flight, cost):
    shares = play(bandit, {"a": (0.01, cost), "b": (0.2, cost), "c": (0, cost)}, 600, in_flight)
    assert shares["b"] > 0.6 and min(shares.values()) > 0.02


def test_a_cheap_arm_wins_if_it_yields_more_for_the_money(bandit):
    assert play(bandit, {"cheap": (0.1, 1), "dear": (0.3, 100)}, 3000)["cheap"] > 0.6


def test_a_cheap_arm_that_yields_nothing_gets_little_of_the_money(bandit):
    assert play(bandit, {"cheap": (0, 1), "dear": (0.3, 100)}, 3000)["dear"] > 0.75


def test_the_units_of_cost_and_reward_do_not_matter():
    tokens = play(Bandit(random.Random(0)), {"a": (0.1, 2000), "b": (0.3, 9000)}, 200)
    assert play(Bandit(random.Random(0)), {"a": (0.1, 0.002), "b": (0.3, 0.009)}, 200, size=50) == pytest.approx(tokens)


def test_it_leaves_an_arm_that_has_dried_up(bandit):
    assert play(bandit, {"a": (0.4, 1), "b": (0, 1)}, 2000)["a"] > 0.8
    assert play(bandit, {"a": (0, 1), "b": (0.3, 1)}, 300)["b"] > 0.5


def test_a_newcomer_is_tried_at_once_and_the_departed_are_forgotten(bandit):
    play(bandit, {"old": (0.3, 1)}, 100)
    assert sum(bandit.choose(["old", "new"]) == "new" for _ in range(100)) > 20
    for number in range(1000):
        bandit.observe(number, 0, 1)
    assert len(bandit._records) < 450 and bandit.choose(["old"]) == "old"


@pytest.mark.parametrize(("reward", "cost"), [(-1, 1), (math.nan, 1), (0, math.inf), (0, -1)])
def test_nonsense_is_refused(bandit, reward, cost):
    with pytest.raises(ValueError, match="finite and at least 0"):
        bandit.observe("a", reward, cost)
