"""The expected values are worked out on paper."""

import json

import pytest

from surrogate.rewards import REWARDS


def reply(*probabilities):
    return f"It is bound by memory.\n{json.dumps({'failure': 0.1, 'probabilities': probabilities})}"


@pytest.mark.parametrize(
    ("text", "bin", "correctness", "brier", "crps"),
    [
        (reply(0, 0, 0, 0, 1, 0, 0, 0), 4, 1, 2, 2),
        (reply(0, 0, 0, 0, 1, 0, 0, 0), 5, 0, 0, 6 / 7),
        (reply(1, 0, 0, 0, 0, 0, 0, 0), 7, 0, 0, 0),
        (reply(0, 0, 0, 0.2, 0.5, 0.3, 0, 0), 4, 1, 1.81, 2 - 0.13 / 7),
        (reply(0, 0, 0, 0.2, 0.5, 0.3, 0, 0), 5, 0, 0.61, 1 - 0.53 / 7),
        (reply(0, 0, 0, 20, 50, 30, 0, 0), 5, 0, 0.61, 1 - 0.53 / 7),
        (reply(*[0.125] * 8), 0, 1 / 8, 11 / 16, 13 / 16),
    ],
)
def test_each_reward(text, bin, correctness, brier, crps):
    rewards = {name: reward(text, bin) for name, reward in REWARDS.items()}
    assert rewards == pytest.approx({"correctness": correctness, "brier": brier, "crps": crps})


@pytest.mark.parametrize("name", REWARDS)
@pytest.mark.parametrize("text", ["", "It will be faster.", reply(0.5, 0.5), reply(*[0] * 8), reply(2, -1, *[0] * 6)])
def test_an_unreadable_reply_earns_nothing(name, text):
    assert REWARDS[name](text, 0) == 0


@pytest.mark.parametrize("name", ["brier", "crps"])
def test_honest_odds_earn_the_most(name):
    def on_average(stated):
        text = reply(0, 0, 0, stated, 1 - stated, 0, 0, 0)
        return 0.7 * REWARDS[name](text, 3) + 0.3 * REWARDS[name](text, 4)

    assert max((tenths / 10 for tenths in range(11)), key=on_average) == 0.7
