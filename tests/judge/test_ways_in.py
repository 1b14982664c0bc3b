"""Many shapes, a backward pass, peers' tasks and a user's harness, under the real judge."""

import math
import shutil
from pathlib import Path

import pytest

from device_agents.constants import constants
from device_agents.judge import workloads
from device_agents.judge.workloads import mean_ratio, sol_score
from device_agents.records import Candidate, Depth, InputError, Job, Measurement, Ratio, Reason, Task, TaskInfo
from evolve.tasks import load_task
from mutators.rules import rewrites

WAYS_IN = Path(__file__).parents[2] / "examples" / "ways_in"

GATED = '''\
import torch
from device_agents.native import load_cpp

lib = load_cpp(r"""
extern "C" void gated(const float* x, const float* g, float* y, int64_t n) {
    for (int64_t i = 0; i < n; i++) y[i] = x[i] * std::tanh(g[i]) / (1 + std::exp(-x[i] - g[i]));
}
""")


class ModelNew(torch.nn.Module):
    def forward(self, x, gate):
        y = torch.zeros_like(x)
        lib.gated(x, gate, y, ROWS * x.shape[1])
        return y
'''


def test_fitness_is_the_weighted_geometric_mean_and_held_back_shapes_are_checked(evaluate):
    task, right = load_task(WAYS_IN / "many_shapes.py"), GATED.replace("ROWS", "len(x)")
    m = evaluate(task, right, every_workload=True)
    short, long, unseen = m.evidence["workloads"]
    assert [row["sizes"] for row in (short, long, unseen)] == ["rows=16", "rows=256", "rows=77"] and unseen["held_back"]
    assert m.fitness == pytest.approx(short["speedup"]["eager"] ** 0.75 * long["speedup"]["eager"] ** 0.25)
    assert m.latency_ms == pytest.approx(short["latency_ms"] ** 0.75 * long["latency_ms"] ** 0.25)

    even_only = GATED.replace("ROWS", "len(x) // 2 * 2")
    assert evaluate(task, even_only).accepted
    searched = evaluate(task, even_only, Depth.FULL)
    assert searched.reason is Reason.WRONG_RESULT and "held back" in searched.message and "77" not in searched.message
    assert "With rows=77" in evaluate(task, even_only, every_workload=True).message
    assert "With rows=256" in evaluate(task, GATED.replace("ROWS", "16")).message


def test_means_and_scores():
    mean = mean_ratio([Ratio(2, 2 / 1.1, 2.2), Ratio(8, 8 / 1.1, 8.8)], [1, 1])
    assert (mean.value, mean.high / mean.value) == pytest.approx((4, 1.1 ** (1 / math.sqrt(2))))

    def score(kernel_ms, baseline_ms=10.0, bound_ms=2.0):
        over = Ratio(*[baseline_ms / kernel_ms] * 3)
        return sol_score(Measurement(Reason.OK, speedup={"eager": over}, roofline_share=bound_ms / kernel_ms))

    assert [score(ms) for ms in (10, 2, 4, 26, 1)] == pytest.approx([0.5, 1, 0.8, 0.25, 1])


def test_a_sol_problems_seed_takes_any_number_of_tokens_and_has_a_score(judge, evaluate):
    task = load_task(WAYS_IN / "sol_problem")
    ((_, seed),) = judge.seeds(task)["seeds"]
    assert "(None, 256)" in seed
    m = evaluate(task, rewrites(seed, judge.specification)[0][1])
    assert m.accepted and not any("no kernel" in note for note in m.notes), m
    assert 0 < m.evidence["sol_score"] <= 1


LEAKY_BACKWARD = '''\
import torch
from device_agents.native import load_cpp

lib = load_cpp(r"""
extern "C" void back(const float* x, const float* g, const float* slope, float* dx, float* dslope, long m, long n) {
    for (int64_t i = 0; i < m * n; i++) {
        dx[i] = x[i] > 0 ? g[i] : g[i] * slope[i % n];
        if (CONDITION) dslope[i % n] += g[i] * x[i];
    }
}
""")


class ModelNew(torch.nn.Module):
    def __init__(self, features, start):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.full((features,), start))

    def forward(self, inputs, grad_outputs):
        dx, dslope = torch.empty_like(inputs[0]), torch.zeros_like(self.slope)
        lib.back(inputs[0], grad_outputs[0], self.slope, dx, dslope, *dx.shape)
        return dx, dslope
'''


def test_gradients_are_checked_against_autograd(evaluate, tmp_path):
    for name in ("func_forward.py", "config_forward.json"):
        shutil.copy(WAYS_IN / "robust_task" / name, tmp_path / name.replace("forward", "backward"))
    task = load_task(tmp_path, backward=True)
    assert (m := evaluate(task, LEAKY_BACKWARD.replace("CONDITION", "x[i] <= 0"))).accepted, m
    assert "in output 1" in evaluate(task, LEAKY_BACKWARD.replace("CONDITION", "true")).message


def harnessed(tmp_path, block, test="true", timing="sh job.sh"):
    text = f"# kernelfarm test: {test}\n# kernelfarm timing: {timing}\n# [EVOLVE_START]\n{block}\n# [EVOLVE_END]\n"
    (tmp_path / "job.sh").write_text(text)
    return load_task(tmp_path / "job.sh"), text


def test_a_harness_may_state_its_time_but_not_one_that_is_impossible(evaluate, tmp_path):
    task, text = harnessed(tmp_path, "echo time_ms: 0.004")
    m = evaluate(task, text.replace("0.004", "0.001"))
    assert (m.latency_ms, m.fitness, m.evidence["judged_by"]) == (
        pytest.approx(0.001),
        pytest.approx(4),
        "your harness",
    )
    for lie in ("0", "9e9", "0.004; echo time_ms: 0.001"):
        assert evaluate(task, text.replace("0.004", lie)).reason is Reason.FALSE_TIMING
    assert evaluate(task, text.replace("test: true", "test: :")).reason is Reason.INVALID
    assert evaluate(task, text.replace("echo", "exit 3; echo")).reason is Reason.RUNTIME_ERROR
    assert evaluate(task, text.replace("echo", "sleep 60; echo"), timeout_s=0.5).reason is Reason.TIMEOUT


def test_a_harness_runs_in_the_sandbox_and_must_pass_as_it_is(judge, tmp_path):
    (secret := tmp_path / "secret").write_text("x")
    task, _ = harnessed(tmp_path, "true", test=f"cat {secret}")
    if judge.specification.sandbox_gaps:
        pytest.skip("the sandbox is incomplete here")
    with pytest.raises(InputError, match="does not pass its own harness in the sandbox"):
        judge.describe(task)


def test_a_harness_is_not_fooled_by_a_pipe_a_saved_result_or_a_stated_saving(evaluate, tmp_path):
    task, text = harnessed(tmp_path, "sleep 0.03; echo time_ms: 25", test="sh job.sh | tail -1")
    assert evaluate(task, text.replace("sleep", "exit 1; sleep")).reason is Reason.WRONG_RESULT
    assert evaluate(task, text.replace("ms: 25", "ms: 1"), Depth.FULL).reason is Reason.FALSE_TIMING
    saving = "[ -e a ] || [ -e $TMPDIR/a ] && exit 7; touch a $TMPDIR/a; sleep"
    assert evaluate(task, text.replace("sleep", saving)).accepted


def test_a_workload_on_which_compile_fails_keeps_that_baseline_and_the_largest_is_confirmed():
    sizes = [{"sizes": {"n": n}, "held_back": n > 2} for n in range(1, 10)]
    task, seen = Task("t", f"n = 1\nWORKLOADS = {sizes}\n"), []

    def judge(job):
        seen.append(constants(job.task.source)["n"])
        over = {"eager": Ratio(4, 4, 4)} | ({"compile": Ratio(1 / 16, 1 / 16, 1 / 16)} if seen[-1] > 1 else {})
        return Measurement(Reason.OK, latency_ms=1.0, speedup=over)

    m = workloads.evaluate(Job(task, Candidate(""), Depth.CONFIRM), judge, lambda task: TaskInfo((), ()))
    assert (m.fitness, seen) == (pytest.approx(0.5), [1, 2, 3, 5, 7, 9])
