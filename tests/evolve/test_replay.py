import itertools
import json
import math
import statistics

import pytest

from device_agents.records import InputError
from evolve.replay import replay
from evolve.traces import Step, Trace

SIZES = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
POINTS = [point for point in itertools.product(SIZES, SIZES, SIZES, ["rows", "columns"]) if point[0] * point[1] <= 256]


def bowl(centre=(12, 4, 6), scale=1.0):
    """Made-up timings, whose optimum is `scale`."""

    def time_ms(point):
        *sizes, order = point
        apart = sum(abs(math.log2(size / best)) for size, best in zip(sizes, centre, strict=True))
        return None if sizes[1] * sizes[2] > 400 else scale * (1 + apart / 2) * (1 if order == "rows" else 1.3)

    return {point: time_ms(point) for point in POINTS}


@pytest.fixture
def write(tmp_path):
    numbers = itertools.count()

    def write(times_ms, header="a,b,c,order"):
        rows = (f"{','.join(map(str, p))},{'ok' if ms else 'runtime_error'},{ms or ''}" for p, ms in times_ms.items())
        path = tmp_path / f"{next(numbers)}.csv"
        path.write_text("\n".join([f"{header},status,time_ms", *rows]))
        return path

    return write


def points(trace):
    return [tuple(step.params.values()) for step in trace.trace]


def mean_share(traces):
    return statistics.fmean(1 / trace.best.time_ms for trace in traces)


def test_a_trace_holds_listed_points_once_with_their_recorded_times(write):
    times_ms = bowl()
    (trace,) = replay(write(times_ms), [], 60, 0, 1)
    assert len(set(points(trace))) == 60
    assert [step.time_ms for step in trace.trace] == [times_ms[point] for point in points(trace)]


def test_it_comes_near_the_optimum_in_a_fiftieth_of_the_space(write):
    assert mean_share(replay(write(bowl()), [], 36, 0, 5)) > 0.9


def test_a_budget_over_the_size_measures_every_point_and_pays_for_failures(write):
    (trace,) = replay(write({(1,): 2.0, (2,): None, (3,): 1.0}, "a"), [], 10**9, 0, 1)
    assert sorted(json.loads(json.dumps(trace.to_dict()))["trace"], key=lambda step: step["params"]["a"]) == [
        {"params": {"a": 1}, "time_ms": 2.0},
        {"params": {"a": 2}, "time_ms": None},
        {"params": {"a": 3}, "time_ms": 1.0},
    ]
    assert trace.best == Step({"a": 3}, 1.0)


def test_a_trace_of_failures_has_no_best():
    assert Trace([Step({"a": 1}, None)]).best is None


def test_the_seed_decides_and_a_longer_budget_continues(write):
    file = write(bowl())
    first, second = replay(file, [], 20, 7, 2)
    assert points(next(replay(file, [], 30, 7, 1)))[:20] == points(first)
    assert points(second) != points(first) != points(next(replay(file, [], 20, 8, 1)))


@pytest.mark.parametrize("with_prior", [False, True])
def test_timings_that_were_not_paid_for_change_nothing(write, with_prior):
    times_ms, priors = bowl(), [write(bowl((8, 4, 8)))] * with_prior
    (trace,) = replay(write(times_ms), priors, 25, 0, 1)
    paid = set(points(trace))
    others = itertools.cycle([0.001, None, 50.0])
    altered = {point: times_ms[point] if point in paid else next(others) for point in reversed(POINTS)}
    assert list(replay(write(altered), priors, 25, 0, 1)) == [trace]


def test_the_unit_of_time_changes_nothing(write):
    small, large = (next(replay(write(bowl(scale=scale)), [], 25, 0, 1)) for scale in (2**-20, 2**20))
    assert points(small) == points(large)


def test_similar_devices_give_a_head_start(write):
    file, priors = write(bowl()), [write(bowl((16, 4, 6), 30)), write(bowl((12, 3, 6), 0.01))]
    assert mean_share(replay(file, priors, 6, 0, 5)) > 0.95 > 0.75 > mean_share(replay(file, [], 6, 0, 5))


def test_a_prior_with_a_column_fewer_and_few_rows_still_helps(write):
    sparse = {point[:3]: ms for point, ms in list(bowl(scale=3).items())[::14] if point[3] == "rows"}
    file = write(bowl())
    assert mean_share(replay(file, [write(sparse, "A,B,C")], 6, 0, 5)) > 1.2 * mean_share(replay(file, [], 6, 0, 5))


def test_a_misleading_prior_is_overcome(write):
    upside_down = {point: ms and 1 / ms for point, ms in bowl().items()}
    assert mean_share(replay(write(bowl()), [write(upside_down)], 40, 0, 5)) > 0.9


def test_the_recording_cannot_be_its_own_prior(write):
    with pytest.raises(InputError, match="same timings"):
        replay(write(bowl()), [write(bowl())], 5, 0, 1)


@pytest.mark.parametrize(("budget", "repeats", "name"), [(0, 1, "budget"), (5, -1, "repeats")])
def test_counts_must_be_positive(write, budget, repeats, name):
    with pytest.raises(InputError, match=f"{name} must be at least 1"):
        replay(write(bowl()), [], budget, 0, repeats)
