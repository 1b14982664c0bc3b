import itertools
import math
import random

import pytest

from surrogate.cases import Case, Kernel, Setting
from surrogate.features import features_of
from surrogate.learned import OWN, Learner

HERE, THERE = Setting("task", "a device"), Setting("task", "another device")
TILED = "for (int t = 0; t < n; t += TILE) { __m512 v = _mm512_load_ps(x + t); _mm512_stream_ps(y + t, v); }"
PLAIN = "while (index < count) { output[index] = std::exp(input[index]) / total; ++index; }"
POINTS = list(itertools.product((8, 16, 32, 64, 128, 256), (1, 2, 4, 8)))


def source(tile, unroll, code=TILED):
    return f"PARAMS = {{'TILE': {tile}, 'UNROLL': {unroll}}}\nCODE = '{code}'\n"


def speed(tile, unroll):
    return 3 - 0.3 * abs(math.log2(tile / 64)) + 0.1 * math.log2(unroll)


ANCHOR = Kernel(source(8, 1), speed(8, 1))


def forecast(learner, *sources, setting=HERE, **more):
    return learner.forecast([Case(setting, ANCHOR, Kernel(each, **more)) for each in sources])


def taught(points, setting=HERE, scale=1.0):
    learner = Learner()
    for point in points:
        learner.observe(setting, Kernel(source(*point), scale * speed(*point)))
    return learner


def test_it_says_nothing_until_it_has_seen_a_few_results():
    assert forecast(taught(POINTS[:2]), source(64, 8)) == [None]
    assert sum(forecast(taught(POINTS[:3]), source(64, 8))[0].probabilities) == pytest.approx(1)


def test_it_ranks_points_that_it_has_not_seen():
    order = random.Random(0).sample(POINTS, len(POINTS))
    seen, unseen = order[:14], order[14:]
    forecasts = forecast(taught(seen), *(source(*point) for point in unseen))
    for point, each in zip(unseen, forecasts, strict=True):
        assert each.expected / (1 - each.failure) == pytest.approx(speed(*point) / ANCHOR.speed, rel=0.12)
    chosen = max(zip(unseen, forecasts, strict=True), key=lambda pair: pair[1].expected)[0]
    assert speed(*chosen) >= 0.97 * max(speed(*point) for point in unseen)


def test_it_is_less_sure_of_code_unlike_any_that_it_has_seen():
    near, far = forecast(taught(POINTS[::2]), source(64, 2), source(64, 2, PLAIN))
    assert far.spread > 1.5 * near.spread


def test_it_learns_which_code_fails():
    learner = taught(POINTS[:8])
    for point in POINTS[:6]:
        learner.observe(HERE, Kernel(source(*point, PLAIN), failure="crash"))
    sound, doomed = forecast(learner, source(64, 2), source(64, 2, PLAIN))
    assert sound.failure < 0.25 < 0.6 < doomed.failure


def test_it_learns_from_what_the_compiler_reports():
    learner = Learner()
    for number in range(16):
        spills = (("spills", 40.0 * (number % 2)),)
        learner.observe(HERE, Kernel(f"CODE = 'version{number}x'", 1.0 if number % 2 else 3.0, resources=spills))
    clean, spilling = (forecast(learner, "CODE = 'new'", resources=(("spills", n),))[0] for n in (0.0, 40.0))
    assert clean.expected > 1.5 * spilling.expected


def test_another_device_tells_which_points_are_good_whatever_its_scale():
    good, bad = forecast(taught(POINTS, THERE, scale=50), source(64, 8), source(8, 2))
    assert 2 > good.expected > 1.1 * bad.expected


def test_memory_is_bounded_and_the_fastest_are_kept():
    learner = Learner()
    for number in range(3 * OWN):
        learner.observe(HERE, Kernel(source(number, 1), 9.0 if number == 5 else 1.0))
    kept = learner.nearest(HERE, Kernel(source(0, 0)), 10 * OWN)
    assert len(kept) == OWN and max(each.speed for each in kept) == 9


def test_the_nearest_share_code_and_then_values():
    learner = taught([(8, 1), (64, 2), (64, 4)])
    learner.observe(HERE, Kernel(source(64, 8, PLAIN), 1.0))
    nearest = [each.source for each in learner.nearest(HERE, Kernel(source(64, 8)), 4)]
    assert set(nearest[:2]) == {source(64, 2), source(64, 4)} and nearest[-1] == source(64, 8, PLAIN)


def test_comments_promise_nothing():
    plain, boastful = features_of(source(8, 1)), features_of(source(8, 1) + "# ten times faster\n")
    assert plain.words @ boastful.words == pytest.approx(1)


@pytest.mark.parametrize(
    "odd",
    ["", "PARAMS = {'TILE': 1e999}", "PARAMS = {'TILE': [1, {}], 3: None}", "PARAMS = {'T': f(x)}", "\ud800 x" * 50000],
    ids=lambda text: ascii(text[:24]),
)
def test_any_text_can_be_learnt_from_and_forecast(odd):
    learner = taught(POINTS[:5])
    learner.observe(HERE, Kernel(odd, 1e6))
    for each in forecast(learner, odd, odd + "\n", source(64, 2)):
        assert sum(each.probabilities) == pytest.approx(1) and math.isfinite(each.expected)
