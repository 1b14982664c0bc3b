import collections
import dataclasses
import itertools
import random

import pytest

from archive.records import Attempt
from archive.selection import STRATEGIES, Selector, structure_of
from archive.selection.gradient import Gradient
from device_agents.records import Depth, Measurement, Ratio, Reason

SHAPE = (4, 4, 4)


def attempt(id, fitness, cell=(1, 1, 1), island=None, source=None):
    speedup = {"eager": Ratio(fitness, fitness, fitness)} if fitness else {}
    measurement = Measurement(Reason.OK if fitness else Reason.WRONG_RESULT, speedup=speedup)
    return Attempt(id, source or id, "mutation", measurement, cell, island=island)


def selector(strategy, shape=SHAPE, islands=4):
    return Selector(strategy, shape, random.Random(0), islands)


def parents(chooser, pool, draws=1000):
    return collections.Counter(chooser.choose(pool).parent.id for _ in range(draws))


def on_islands(chooser, pool):
    found = collections.defaultdict(set)
    for choice in (chooser.choose(pool) for _ in range(300)):
        found[choice.island].add(choice.parent.id)
    return found


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("shape", [(), (1,), (2, 1, 5), (1000,) * 8])
def test_any_grid_and_any_history_give_choices_within_the_grid(strategy, shape):
    rng, chooser, pool = random.Random(1), selector(strategy, shape), [attempt("baseline", 1, None)]
    for number in range(60):
        parent, target, hints, island = chooser.choose(pool)
        assert parent in pool and all(0 <= level < levels for level, levels in zip(target, shape, strict=True))
        assert all(target[axis] == parent.cell[axis] + sign for axis, sign in hints)
        assert (island in range(4)) == (strategy == "islands")
        assert chooser.mate(parent, pool) in [None, *(each for each in pool if each.cell != parent.cell)]
        fitness = rng.choice([None, 0.5, 1, 3])
        chooser.observe(child := attempt(str(number), fitness, target if fitness else None, island), parent)
        pool += [child] if fitness else []


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="'best'; choose one of uniform"):
        selector("best")
    with pytest.raises(ValueError, match="at least one island"):
        selector("islands", islands=0)


def test_uniform_ignores_speed_and_fitness_does_not():
    pool = [attempt("fast", 2), attempt("slow", 1, (0, 0, 0))]
    assert 450 < parents(selector("uniform"), pool)["slow"] < 550
    assert 60 < parents(selector("fitness"), pool)["slow"] < 170


def test_greedy_takes_only_the_fastest_setting_of_each_structure():
    tuned, untuned = ('PARAMS = {"TILE": 8}\nwork()', 'PARAMS = {"TILE":\n 16}\nwork()')
    pool = [attempt("untuned", 1.99, source=untuned), attempt("tuned", 2, source=tuned), attempt("other", 1.9)]
    chosen = parents(selector("greedy"), pool)
    assert chosen.keys() == {"tuned", "other"} and chosen["tuned"] > 750
    assert structure_of(tuned) != structure_of(tuned.replace("work", "rest"))


def test_greedy_trusts_a_full_timing_over_a_faster_screen():
    holder = attempt("holder", 2)
    holder = dataclasses.replace(holder, measurement=dataclasses.replace(holder.measurement, depth=Depth.FULL))
    assert parents(selector("greedy"), [attempt("lucky", 2.1), holder])["holder"] > 700


def test_an_island_keeps_its_own_best_until_a_better_one_migrates_round_the_ring():
    chooser, champion, local = selector("islands", islands=3), attempt("a", 3, island=0), attempt("b", 2, island=1)
    for each in (attempt("seed", 1), champion, local):
        chooser.observe(each, None)
    assert on_islands(chooser, [champion]) == {0: {"a"}, 1: {"b"}, 2: {"seed"}}
    for home, expected in ((0, {0: {"a"}, 1: {"a"}, 2: {"seed"}}), (1, {0: {"a"}, 1: {"a"}, 2: {"a"}})):
        for number in range(5):
            chooser.observe(attempt(f"failure {number}", None, None, home), champion)
        assert on_islands(chooser, [champion]) == expected


def test_islands_find_old_elites_in_the_pool_and_drop_one_that_fell():
    chooser, pool = selector("islands", islands=2), [attempt("a", 3, island=4), attempt("b", 2, (0, 0, 0), island=7)]
    assert on_islands(chooser, pool) == {0: {"a"}, 1: {"b"}}
    assert on_islands(chooser, pool[1:]) == {0: {"b"}, 1: {"b"}}


def test_history_becomes_hints_and_a_target_and_recent_history_overturns_them():
    chooser, parent = selector("gradient"), attempt("parent", 2)
    assert chooser.choose([parent]).hints == []
    for _ in range(3):
        chooser.observe(attempt("up", 3, (2, 1, 1)), parent)
        chooser.observe(attempt("down", 2.5, (1, 1, 0)), parent)
    assert chooser.choose([parent])[1:3] == ((2, 1, 0), [(0, 1), (2, -1)])
    for _ in range(40):
        chooser.observe(attempt("up", 1, (2, 1, 1)), parent)
    assert (0, 1) not in chooser.choose([parent]).hints


def test_one_step_down_that_paid_is_no_hint_to_take_another():
    chooser, high, middle = selector("gradient", (4,)), attempt("high", 1, (3,)), attempt("middle", 2, (2,))
    for _ in range(5):
        chooser.observe(middle, high)
    assert (chooser.choose([high]).hints, chooser.choose([middle]).hints) == ([(0, -1)], [])


def test_empty_cells_pull_upward_but_are_no_ground_for_a_hint():
    chooser, parent = selector("gradient", (3,)), attempt("parent", 2, (0,))
    assert Gradient((3,)).at((0,), {(0,): 1.0}) == [pytest.approx(0.2)]
    assert chooser.choose([parent]).hints == []
    full = [parent, attempt("b", 2, (1,)), attempt("c", 2, (2,))]
    assert not any(chooser.choose(full).hints for _ in range(30))


def test_a_steep_cell_is_chosen_more_often_unless_it_is_much_slower():
    def steep_count(strategy, fitness):
        chooser, steep = selector(strategy, (40,)), attempt("steep", fitness, (5,))
        for _ in range(5):
            chooser.observe(attempt("child", 2 * fitness, (6,)), steep)
        return parents(chooser, [steep, attempt("flat", 2, (30,))])["steep"]

    assert steep_count("gradient", 2) > 700 > 550 > steep_count("fitness", 2)
    assert steep_count("gradient", 1) < 400


def test_a_mate_is_fast_and_strong_where_the_first_is_weak():
    first = attempt("first", 2, (3, 0, 0), source="PARAMS = {'A': 1}\nwork()")
    never = [
        first,
        attempt("variant", 2, (0, 3, 3), source="PARAMS = {'A': 2}\nwork()"),
        attempt("same cell", 2, (3, 0, 0)),
        attempt("far too slow", 0.5, (0, 3, 3)),
        attempt("baseline", 1, None),
    ]
    others = [attempt("higher", 2, (3, 2, 0)), attempt("lower", 2, (1, 0, 0)), attempt("slower", 1.2, (3, 0, 2))]
    chooser = selector("fitness")
    mates = collections.Counter(chooser.mate(first, never + others).id for _ in range(600))
    assert mates.keys() == {"higher", "lower", "slower"}
    assert mates["higher"] > 2 * max(mates["lower"], mates["slower"])
    assert chooser.mate(first, never) is None


@pytest.mark.parametrize("strategy", ["islands", "gradient"])
def test_the_recent_history_rebuilds_a_selector(strategy):
    rng, cells = random.Random(2), list(itertools.product(range(2), repeat=3))
    history = [attempt(str(n), 1 + n / 100 + rng.random(), rng.choice(cells), n % 4) for n in range(720)]
    pool = sorted(history, key=lambda each: -each.measurement.fitness)[:5]
    whole, restarted = selector(strategy), selector(strategy)
    for chooser, seen in ((whole, history), (restarted, history[-241:])):
        for parent, child in itertools.pairwise(seen if chooser is restarted else [history[0], *seen]):
            chooser.observe(child, parent)
    assert [whole.choose(pool) for _ in range(30)] == [restarted.choose(pool) for _ in range(30)]
