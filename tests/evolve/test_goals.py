"""Stopping at a goal, on a replayed device. Its baseline takes 10 ms."""

import dataclasses
import time

import pytest

import evolve
from tests.command import count, json_lines, kernelfarm, query
from tests.evolve.conftest import TUNABLE
from tests.replayed_device import TASK, kernel


def run(task, out, replayed, **options):
    return evolve.run(task, out, config=replayed.config, quiet=True, seed=0, **options)


def test_a_target_ends_the_run_and_a_higher_one_goes_on(task, out, replayed):
    done = kernelfarm("run", task, "--out", out, "--target-speedup", 1.05, "--config", replayed.config, "--json")
    [first] = json_lines(done.stdout)
    assert (first["stopped"], first["evaluations"]) == ("the target of 1.05x was reached", 2)
    assert first["best"]["confirmed"] and run(task, out, replayed, target_speedup=1.05).evaluations == 2
    later = run(task, out, replayed, target_speedup=1.9)
    assert (later.stopped, later.best.latency_ms) == ("the target of 1.9x was reached", 5) and later.evaluations < 200


def test_a_target_within_the_noise_is_not_reached(task, out, replayed):
    replayed.seed = kernel(5, extra=TUNABLE.replace('"COST": 4', '"COST": 0'))
    summary = run(task, out, replayed, target_speedup=2, budget=10)
    assert (summary.best.speedup["compile"], summary.stopped) == (2, "the budget of 10 candidates is spent")


def test_a_target_that_its_confirmation_takes_back_is_not_claimed(task, out, replayed):
    replayed.seed = kernel(2, extra="MS_CONFIRM = 8")
    assert "did not hold once the best was confirmed" in run(task, out, replayed, target_speedup=3).stopped


def test_nearness_to_the_roofline_ends_the_run(task, out, replayed):
    plain = replayed.evaluate
    replayed.evaluate = lambda job: dataclasses.replace(m := plain(job), roofline_share=4.6 / m.latency_ms)
    replayed.configure("search: {roofline_share: 0.9}")
    summary = run(task, out, replayed)
    assert (summary.stopped, summary.best.latency_ms) == ("the best is at 90% of the roofline or more", 5)


def test_a_stall_is_counted_across_runs(task, out, replayed):
    replayed.seed = kernel(5, extra=TUNABLE.replace('"COST": 4', '"COST": 0'))  # nothing beats it
    assert "budget" in run(task, out, replayed, budget=22, stall=30).stopped
    summary = run(task, out, replayed, stall=30)
    assert summary.stopped == "the search stalled, with no new best in 30 candidates"
    assert 32 <= summary.evaluations <= 45 and run(task, out, replayed, stall=30).evaluations == summary.evaluations


def test_device_time_is_a_total_over_runs_and_overlapping_jobs_count_once(task, out, replayed):
    replayed.delay_s, began = 0.1, time.monotonic()
    first = run(task, out, replayed, device_time=2)
    assert first.stopped == "the 2 s of device time are spent" and first.best.confirmed
    assert 2 <= first.device_seconds <= time.monotonic() - began
    assert run(task, out, replayed, device_time="2s").evaluations == first.evaluations
    later = run(task, out, replayed, device_time=first.device_seconds + 2)
    assert later.evaluations > first.evaluations
    assert evolve.status(out).device_seconds == pytest.approx(later.device_seconds)
    assert later.device_seconds >= first.device_seconds + 2


def test_a_task_that_has_met_its_goal_leaves_the_budget_to_the_others(task, out, replayed, tmp_path):
    (hard := tmp_path / "hard.py").write_text(TASK.replace("4099", "77"))
    replayed.seeds = lambda task: {
        "seeds": [("", kernel(50 if "77" in task.source else 1, extra=TUNABLE))],
        "why_not": "",
    }
    summary = run([task, hard], out, replayed, target_speedup=1.5, budget=40)
    assert "budget" in summary.stopped and count(out, "attempts") == 40
    assert query(out, "SELECT task_name, count(*) FROM attempts GROUP BY 1") == [("double_relu", 2), ("hard", 38)]


@pytest.mark.parametrize(
    "option", [{"stall": 0}, {"target_speedup": -1}, {"target_speedup": float("nan")}, {"roofline_share": 90}]
)
def test_a_bad_goal_is_named(task, out, replayed, option):
    with pytest.raises(evolve.InputError, match=f"--{next(iter(option)).replace('_', '-')} "):
        run(task, out, replayed, **option)
    assert not out.exists()
