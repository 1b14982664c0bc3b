import dataclasses
import itertools
import math
import operator
import random
import statistics

import pytest
import threadpoolctl

from evolve.tuner import PointTuner, Tuner
from mutators.parameters import mutate_parameters, read_template
from surrogate.points.chooser import Chooser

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


def declared(choices, *constraints):
    params = {name: values[0] for name, values in choices.items()}
    return read_template(f"PARAMS = {params}\nCHOICES = {choices}\nCONSTRAINTS = {list(constraints)}").space


def measure(tuner, speed, count):
    points = []
    for point in itertools.islice(iter(tuner.next, None), count):
        tuner.observe(point, speed(point))
        points.append(point)
    return points


def bowl(point):
    return 1 / (1 + sum(math.log2(value / 6) ** 2 for value in point) / 8)


MILLION = dict.fromkeys("ABCDEF", (1, 2, 3, 4, 6, 8, 12, 16, 24, 32))


def test_a_million_points_are_searched_within_the_constraints_and_never_listed():
    space, checks = declared(MILLION, "A * B <= 64", "C % D == 0"), itertools.count()
    counted = dataclasses.replace(space, allows=lambda point: next(checks) >= 0 and space.allows(point))
    points = measure(PointTuner(counted, random.Random(0)), bowl, 60)
    assert len(set(points)) == 60 and all(a * b <= 64 and c % d == 0 for a, b, c, d, _, _ in points)
    assert max(map(bowl, points)) > 0.9
    assert next(checks) < space.size / 10


def test_every_point_of_a_tightly_tied_space_is_found():
    points = measure(
        PointTuner(declared(MILLION, "A == B", "B == C", "C == D", "D == E == F"), random.Random(0)), bowl, 99
    )
    assert sorted(points) == [(value,) * 6 for value in MILLION["A"]]


def test_an_impossible_space_gives_nothing():
    assert PointTuner(declared(MILLION, "A + B + C + D + E + F < 0"), random.Random(0)).next() is None


def test_a_prior_s_best_points_are_left_out_if_the_constraints_forbid_them():
    prior = {(a, b): float(a * b) for a in SIZES for b in SIZES}
    tuner = PointTuner(declared({"A": SIZES, "B": SIZES}, "A * B <= 64"), random.Random(0), [prior, {}, {(1, 1): None}])
    products = [a * b for a, b in measure(tuner, prior.get, 99)]
    assert max(products[:3]) == max(products) == 64


@pytest.mark.parametrize("failure", [None, 0.0, math.nan, math.inf])
def test_a_small_working_region_is_found_and_kept(failure):
    def speed(point):
        return bowl(point) if point[0] * point[1] <= 4 else failure

    runs = [measure(PointTuner(declared(MILLION), random.Random(seed)), speed, 40) for seed in range(3)]
    assert statistics.fmean(a * b <= 4 for run in runs for a, b, *_ in run[20:]) > 0.4  # 8% of the space works


def test_points_in_flight_are_spread_out_and_may_return_in_any_order():
    tuner, seen = PointTuner(declared(MILLION), random.Random(0)), []
    for _ in range(12):
        batch = [tuner.next() for _ in range(6)]
        tuner.skip(batch[0])
        for point in reversed(batch[1:]):
            tuner.observe(point, bowl(point))
        seen += batch
    assert all(sum(map(operator.ne, *pair)) > 1 for pair in itertools.combinations(seen[:6], 2))
    assert len(set(seen)) == 72 and max(map(bowl, seen)) > 0.85


def test_the_seed_decides_past_the_bound_of_the_fit():
    space = declared({"A": SIZES, "B": SIZES, "C": SIZES})
    first, again, other = (measure(PointTuner(space, random.Random(seed)), bowl, 140) for seed in (1, 1, 2))
    assert first == again != other


def test_it_computes_on_one_thread(monkeypatch):
    gains, threads = Chooser.gains, set()

    def watched(*arguments):
        threads.update(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if "numpy" in pool["filepath"])
        return gains(*arguments)

    monkeypatch.setattr(Chooser, "gains", watched)
    with threadpoolctl.threadpool_limits(2):
        tune(hill, 0, 2)
    assert threads <= {1}
