"""Kernels with a known fault are really built and sampled, and the diagnosis must name it."""

import dataclasses
import os
import platform
import shutil

import pytest

from archive.records import Attempt
from device_agents.baselines import baseline_source
from device_agents.devices import BACKENDS
from device_agents.judge import instruments, occupancy, sampler
from device_agents.judge.judge import Judge
from device_agents.judge.profiler import Profile
from device_agents.languages.targets import TARGETS
from device_agents.records import Candidate, Depth, Job, Problem
from mutators.bottleneck import diagnose
from tests.judge.samples import candidate, task

EXP = task("torch.exp(x)", "torch.randn(256, 1024)")
PRODUCT = task("(a @ b).relu()", "torch.randn(160, 512), torch.randn(512, 256)", "a, b")
EACH = "y = torch.empty_like(x)\nlib.run(x, y, x.numel())\nreturn y"
VECTOR_EXP = "kf::store(y + i, kf::exp(kf::load(x + i)));"
TILED = """#include <kernelfarm/simd.h>
extern "C" void run(const float* a, const float* b, float* c) {
    for (int j = 0; j < 256; j += WIDE * kf::lanes)
        for (int i = 0; i < 160; i += HIGH) {
            kf::vec sums[HIGH * WIDE] = {};
            for (int k = 0; k < 512; k++)
                #pragma GCC unroll 64
                for (int t = 0; t < HIGH * WIDE; t++)
                    sums[t] += a[(i + t / WIDE) * 512 + k] * kf::load(b + k * 256 + j + t % WIDE * kf::lanes);
            #pragma GCC unroll 64
            for (int t = 0; t < HIGH * WIDE; t++)
                kf::store(c + (i + t / WIDE) * 256 + j + t % WIDE * kf::lanes, kf::max(sums[t], kf::vec{}));
        }
}"""


def _can_sample():
    with sampler.sampled(100_000) as threads:
        pass
    return bool(threads) and platform.machine() == "x86_64" and shutil.which("objdump")


samples = pytest.mark.skipif(not _can_sample(), reason="it needs perf_event_open, x86 and binutils")


def looping(body, step="1", pragma=""):
    head = '#include <kernelfarm/simd.h>\nextern "C" void run(const float* x, float* y, long n) {'
    return f"{head}\n    {pragma}\n    for (long i = 0; i < n; i += {step}) {{\n        {body}\n    }}\n}}"


def diagnosed(judge, of, source):
    result = judge.evaluate(Job(of, Candidate(source, library_only=True), Depth.SCREEN, baselines=("eager",)))
    assert result.accepted, result.message
    # The roofline is a timing, and would make the outcome depend on the machine's load.
    untimed = dataclasses.replace(result, roofline_share=None)
    problem = Problem(of, judge.describe(of), judge.device(), "cpp")
    return diagnose(problem, Attempt("a", source, "test", untimed)), result.evidence


@samples
def test_a_scalar_maths_call_is_named_with_its_line_and_its_vector_form_is_not(judge):
    found, evidence = diagnosed(judge, EXP, candidate(EACH, cpp=looping("y[i] = std::exp(x[i]);")))
    assert found.name == "scalar-code" and "expf at line 5 of the C++ (`y[i] = std::exp(x[i]);`)" in found.finding
    assert evidence["launches"] == 1 and list(evidence["profile"]["own"]) == ["run"]
    _, evidence = diagnosed(judge, EXP, candidate(EACH, cpp=looping(VECTOR_EXP, "kf::lanes")))
    assert [(spot["kind"], spot["line"]) for spot in evidence["profile"]["spots"]] == [("vector", 4)]


@samples
def test_a_scalar_loop_comes_with_the_compilers_reason(judge):
    scan = looping("float sum = 0;\n        for (long j = i; j < i + 1024; j++) y[j] = sum += x[j];", "1024")
    found, _ = diagnosed(judge, task("x.cumsum(1)", "torch.rand(256, 1024)"), candidate(EACH, cpp=scan))
    assert found.name == "scalar-code" and "the loop at line 6" in found.finding
    assert "The compiler says: " in found.finding


@samples
def test_a_tile_too_large_for_the_registers_spills_and_a_small_one_does_not(judge):
    def tiled(high, wide):
        cpp = TILED.replace("HIGH", str(high)).replace("WIDE", str(wide))
        return candidate("c = torch.empty(160, 256)\nlib.run(a, b, c)\nreturn c", "a, b", cpp=cpp)

    found, _ = diagnosed(judge, PRODUCT, tiled(16, 4))
    assert found.name == "register-spills" and "the loop at line 6" in found.finding
    assert "spilling" not in diagnosed(judge, PRODUCT, tiled(4, 2))[1]["profile"]["code"]


@samples
@pytest.mark.alone
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_a_kernel_on_one_thread_leaves_cores_idle(tmp_path, build_cache, monkeypatch):
    monkeypatch.setenv("KERNELFARM_CACHE", str(build_cache))
    judge, large = Judge(tmp_path, "cpu", threads=2), task("torch.exp(x)", "torch.randn(1024, 1024)")
    judge._rates = {"bandwidth": [(1 << 30, 1e11)], "peak": {"float32": 1e11}}  # measuring them takes seconds
    try:
        found, _ = diagnosed(judge, large, candidate(EACH, cpp=looping(VECTOR_EXP, "kf::lanes")))
        shared = looping(VECTOR_EXP, "kf::lanes", "#pragma omp parallel for")
        _, evidence = diagnosed(judge, large, candidate(EACH, cpp=shared))
    finally:
        judge.close()
    assert found.name == "idle-cores" and "of the 2 threads" in found.finding
    assert evidence["profile"]["busy_threads"] > 1.3


def test_calls_are_repeated_for_long_enough_when_the_latency_was_overstated():
    calls = []
    Profile(lambda: calls.append(None), BACKENDS["cpu"], latency_ms=15)
    assert 100 < len(calls) <= 4002


def test_library_operators_are_split_by_name_and_views_are_no_launches(judge):
    source = candidate(f"x = a @ b.t().t()\n{EACH}", "a, b", cpp=looping("y[i] = std::max(x[i], 0.0f);"))
    for each, names in ((source, ["aten::mm"]), (baseline_source(PRODUCT, "eager"), ["aten::mm", "aten::relu"])):
        found, evidence = diagnosed(judge, PRODUCT, each)
        assert found.name == "library-calls" and "in aten::mm" in found.finding
        assert evidence["launches"] == 2 and sorted(evidence["profile"]["library"]) == names


def test_python_around_a_kernel_is_overhead(judge):
    source = candidate(f"sum(range(300_000))\n{EACH}", cpp=looping(VECTOR_EXP, "kf::lanes"))
    assert diagnosed(judge, EXP, source)[0].name == "overhead"


def test_a_failure_while_it_is_watched_changes_no_verdict(judge):
    source = candidate(f"if sys.getprofile():\n    os._exit(1)\n{EACH}", cpp=looping(VECTOR_EXP, "kf::lanes"))
    for _ in range(2):
        assert "profile" not in diagnosed(judge, EXP, source)[1]


def test_a_workers_report_is_cut_down():
    spot = {"kind": "scalar", "text": "\x1b" + "x" * 999, "share": float("nan"), "line": 3, "more": 1}
    report = {"launches": 2, "own": {f"{n}" * 99: 0.1 for n in range(99)}, "library": 7, "spots": [spot] * 99, "x": 1}
    found = instruments.cut_down(report | {"other": -1}, own_kernel=True)
    assert found["launches"] == 2 and set(found["profile"]) == {"own", "spots"} and len(str(found)) < 2500
    assert found["profile"]["spots"][0] == {"kind": "scalar", "text": "x" * 119, "line": 3}
    assert instruments.cut_down({"launches": 0}, own_kernel=True)["launches"] == 1
    assert instruments.cut_down("text", own_kernel=True) == {}


@pytest.mark.parametrize(
    ("target", "registers", "shared_bytes", "threads", "expected"),
    [
        ("sm_90", 32, 0, 256, 1.0),
        ("sm_90", 33, 0, 256, 0.75),
        ("sm_90", 255, 0, 128, 0.125),
        ("sm_80", 32, 82 << 10, 256, 0.125),
        ("sm_86", 16, 0, 32, 0.333),
        ("gfx942", 128, 0, 256, 0.5),
        ("gfx942", 32, 40 << 10, 256, 0.125),
        ("pvc", 128, 0, 256, None),
    ],
)
def test_occupancy_is_set_by_the_scarcest_resource(target, registers, shared_bytes, threads, expected):
    assert occupancy.theoretical(TARGETS[target], registers, shared_bytes, threads) == expected
