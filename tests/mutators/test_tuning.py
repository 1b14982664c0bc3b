import itertools
import math
import random
import statistics

import pytest

from evolve.tuner import Tuner
from mutators.parameters import mutate_parameters, read_template

SIZES = [1, 2, 4, 8, 16, 32, 64]
SOURCE = f"""\
PARAMS = {{"A": 4, "B": 8, "C": 4, "ORDER": "rows"}}
CHOICES = {{"A": {SIZES}, "B": {SIZES}, "C": {SIZES}, "ORDER": ["rows", "columns", (1, 2)]}}
CONSTRAINTS = ["A * B <= 1024"]
"""


def hill(a, b, c, order):
    return 3 / (1 + sum(abs(math.log2(value / 16)) for value in (a, b, c)) / 3) * (1 if order == "rows" else 0.8)


def tune(fitness, seed, count=8):
    noise, tuner, points = random.Random(seed), Tuner(SOURCE, random.Random(seed)), []
    for _, source in itertools.chain([("", SOURCE)], itertools.islice(iter(tuner.next, None), count)):
        points.append(read_template(source).point)
        tuner.observe(source, (value := fitness(*points[-1])) and value * noise.gauss(1, 0.05))
    return points


def test_eight_noisy_measurements_beat_eight_at_random():
    rng = random.Random(0)
    drawn = ([SOURCE, *(mutate_parameters(SOURCE, rng, "random")[1] for _ in range(8))] for _ in range(12))
    at_random = statistics.fmean(max(hill(*read_template(each).point) for each in run) for run in drawn)
    assert statistics.fmean(max(hill(*each) for each in tune(hill, seed)) for seed in range(12)) > 1.05 * at_random


def test_failures_steer_it_away():
    def share_of_large(large):
        runs = (tune(lambda a, *_: large if a > 8 else 2.0, seed, 12) for seed in range(6))
        return statistics.fmean(point[0] > 8 for run in runs for point in run[1:])

    assert share_of_large(None) < 0.6 * share_of_large(2.0)


@pytest.mark.parametrize("answer", ["fitness", "failure", "nothing"])
def test_a_small_space_is_exhausted_with_no_point_twice(answer):
    source = "PARAMS = {'A': 3, 'B': 1}\nCHOICES = {'A': [1, 2, 4], 'B': [1, 2]}\nCONSTRAINTS = ['A * B < 8']"
    tuner, found = Tuner(source, random.Random(0)), []
    for note, new in iter(tuner.next, None):
        found.append(read_template(new).point)
        assert ("B 1 -> 2" in note) == (found[-1][1] == 2)
        if answer != "nothing":
            tuner.observe(source, 1.0 if answer == "fitness" else None)
            tuner.observe(new, 1.5 if answer == "fitness" else None)
    # The declared value is not among the choices, and may be kept or not.
    assert (tuner.size, sorted(each for each in found if each != (3, 2))) == (
        6,
        [(1, 1), (1, 2), (2, 1), (2, 2), (4, 1)],
    )


def test_what_was_measured_before_a_restart_is_not_proposed():
    source = "PARAMS = {'A': 1}\nCHOICES = {'A': [1, 2, 3]}"
    tuner = Tuner(source, random.Random(0))
    tuner.observe(source.replace("1}", "3}"), 2.0)
    tuner.observe(SOURCE, 9.0)
    assert [note for note, _ in iter(tuner.next, None)] == ["A 1 -> 2"]


@pytest.mark.parametrize("source", ["", "x = (", "PARAMS = {'A': 1}\nCHOICES = {'B': [1]}"])
def test_no_template_gives_nothing(source):
    tuner = Tuner(source, random.Random(0))
    tuner.observe(source, 1.0)
    assert (tuner.size, tuner.next()) == (0, None)


def test_a_vast_space_is_not_enumerated():
    names = [f"P{index}" for index in range(60)]
    source = f"PARAMS = {dict.fromkeys(names, 1)}\nCHOICES = {dict.fromkeys(names, SIZES)}"
    tuner = Tuner(source, random.Random(0))
    tuner.observe(source, 1.0)
    assert tuner.size == 7**60 and tuner.next()[1] != source
