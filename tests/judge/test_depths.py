"""Confirmation, rivals, and Triton with no card."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

from device_agents.judge import timing
from device_agents.records import Candidate, Depth, Ratio, Reason
from evolve.tasks import load_task
from tests.judge.samples import LOG_SUM, candidate, log_sum, task

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
needs_sanitizer = pytest.mark.skipif(
    not subprocess.getoutput("g++ -print-file-name=libasan.so").startswith("/"), reason="g++ has no AddressSanitizer"
)
READS_AHEAD = """
extern "C" void run(const float* x, float* y, long n) {
    for (long i = 0; i < n; i++) {
        volatile float next = x[i + 1];
        y[i] = 2 * x[i];
    }
}
"""


@needs_sanitizer
def test_a_confirmation_finds_a_harmless_looking_read(evaluate):
    source = candidate("y = torch.empty_like(x)\nlib.run(x, y, x.numel())\nreturn y", cpp=READS_AHEAD)
    assert evaluate(task("x * 2"), source).accepted
    result = evaluate(task("x * 2"), source, Depth.CONFIRM)
    assert result.reason is Reason.MEMORY_ERROR and "read of size 4" in result.message


@pytest.mark.slow
@needs_sanitizer
def test_a_confirmation_keeps_its_evidence(evaluate):
    result = evaluate(LOG_SUM, log_sum(), Depth.CONFIRM)
    assert result.evidence["sanitizer"] == "AddressSanitizer found nothing"
    assert result.evidence["checked_calls"] >= 40 and result.evidence["timed_calls_checked"] > 0


@pytest.mark.alone
def test_rivals_that_fail_are_left_out(evaluate):
    rivals = {
        "good": log_sum(total="float"),
        "does not load": "raise ValueError",
        "dies when timed": log_sum("calls.pop() or os._exit(1)\nreturn kernel(x)", top="calls = [0, 1, 1, 1]"),
    }
    slow = log_sum("[kernel(x) for _ in range(20)][0]")
    result = evaluate(LOG_SUM, slow, rivals={key: Candidate(source) for key, source in rivals.items()})
    assert result.accepted and set(result.versus) == {"good"} and not result.versus["good"].is_gain


@pytest.mark.parametrize(("first", "races"), [(Ratio(1.2, 0.9, 1.6), 1), (Ratio(1.01, 0.9, 1.1), 0)])
def test_a_likely_gain_that_noise_hid_is_decided_by_a_longer_race(evaluate, monkeypatch, first, races):
    efforts, real = [], timing.race

    def race(bench, subject, others, effort, *more):
        efforts.append(effort)
        result = real(bench, subject, others, effort, *more)
        if len(efforts) == 1:
            result.over = lambda other: first
        return result

    monkeypatch.setattr(timing, "race", race)
    slow = Candidate(log_sum("[kernel(x) for _ in range(20)][0]"))
    result = evaluate(LOG_SUM, log_sum(), Depth.FULL, rivals={"best": slow})
    assert (efforts.count(timing.FOR_A_CLOSE_CALL), result.versus["best"].value > 2) == (races, bool(races))


SOFTMAX = load_task("example:scaled_softmax", {"rows": 5, "features": 50})
TRITON = (Path(__file__).parents[2] / "examples" / "kernels" / "scaled_softmax_triton.py").read_text()


@needs_triton
def test_triton_is_checked_but_not_timed(evaluate):
    result = evaluate(SOFTMAX, TRITON, Depth.FULL)
    assert result.accepted, result.message
    assert result.latency_ms is None and result.evidence["kernels"][0]["name"] == "softmax"


@needs_triton
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [('-float("inf")', "0.0", Reason.WRONG_RESULT), ("tl.arange(0, WIDTH)", "tl.arange(0, 50)", Reason.COMPILE_ERROR)],
)
def test_faulty_triton(evaluate, old, new, reason):
    assert old in TRITON
    result = evaluate(SOFTMAX, TRITON.replace(old, new))
    assert result.reason is reason, result.message
