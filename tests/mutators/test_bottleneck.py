"""Diagnoses from records. Those from real builds are in tests/judge/test_profile.py."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from archive.records import Attempt
from device_agents.records import Device, Measurement, Problem, Reason, Task, TaskInfo
from mutators.bottleneck import MAX_FINDING_CHARS, NAMES, diagnose

PROCESSOR = Device("p", "p", "cpu", "avx2", 8, 1 << 30, bandwidth_gb_s=10, peak_gflop_s=100)
COPY = Problem(Task("t", ""), TaskInfo((), (), bytes_moved=10**7, roofline_ms=1.0), PROCESSOR, "cpp")
UNCACHED = replace(COPY, device=replace(PROCESSOR, bandwidth_gb_s=3))
PRODUCT = replace(COPY, info=TaskInfo((), (), flops=10**8, bytes_moved=10**5, roofline_ms=1.0))
CARD = replace(COPY, device=replace(PROCESSOR, backend="cuda", isa="sm_90"), language="cuda")
KERNEL = {"name": "k", "registers": 200, "shared_bytes": 0, "spills": 0, "occupancy": 0.5}
DRAM, CORES = "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed [%]", "sm__throughput.avg.pct [%]"
DENSE = {"kind": "vector", "share": 0.9, "arithmetic": 30, "accesses": 2, "line": 7, "text": "for (;;)"}
SCALAR = {"code": {"scalar": 0.9}}


def found(problem, latency_ms=4.0, **evidence):
    measurement = Measurement(Reason.OK, latency_ms=latency_ms, roofline_share=1 / latency_ms, evidence=evidence)
    return diagnose(problem, Attempt("a", "", "test", measurement))


def counted(**counters):
    return {"kernels": [KERNEL], "counters": {"k": counters}}


@pytest.mark.parametrize(
    ("problem", "evidence", "name", "words"),
    [
        (COPY, {}, "memory-traffic", "2.5 GB/s, which is 25% of the roofline"),
        (PRODUCT, {}, "arithmetic", "25 GFLOP/s"),
        (PRODUCT, {"latency_ms": 1.05}, "at-roofline", "95%"),
        (PRODUCT, {"latency_ms": 0.5}, "arithmetic", "no bound"),
        (COPY, {"profile": {"spots": [DENSE]}}, "arithmetic", "line 7"),
        (UNCACHED, {"profile": {"spots": [DENSE]}}, "memory-traffic", "all that main memory gives (3 GB/s)"),
        (COPY, {"profile": SCALAR}, "scalar-code", "90%"),
        (COPY, {"profile": SCALAR, "latency_ms": 1.05}, "at-roofline", "95%"),
        (COPY, {"profile": SCALAR | {"busy_threads": 1.0}}, "idle-cores", "1.0 of the 8"),
        (COPY, {"profile": {"page_faults": 9000, "code": {"system": 0.6}}}, "memory-traffic", "9000 page faults"),
        (COPY, {"counters": {"the whole call": {"cycles:u": 100, "instructions:u": 50}}}, "memory-traffic", "0.5 ins"),
        (PRODUCT, {"launches": 500}, "overhead", "500 launches"),
        (CARD, {"kernels": [KERNEL | {"spills": 24}]}, "register-spills", "200 registers"),
        (CARD, {"kernels": [KERNEL | {"occupancy": 0.125}]}, "low-occupancy", "12%"),
        (CARD, {"kernels": [KERNEL | {"occupancy": 0.125}], "latency_ms": 1.5}, "memory-traffic", "67%"),
        (CARD, {"kernels": [KERNEL | {"spills": 24}, KERNEL | {"name": "j"}]}, "memory-traffic", "25%"),
        (CARD, counted(**{DRAM: 20, CORES: 85}), "arithmetic", "85% of the cores'"),
        (CARD, counted(**{DRAM: 85, CORES: 20}), "memory-traffic", "85% of the memory's"),
        (CARD, counted(OccupancyPercent=10), "low-occupancy", "measured occupancy of 10%"),
        (CARD, counted(FETCH_SIZE=50_000), "memory-traffic", "fetches 51.2 MB"),
    ],
)
def test_the_evidence_decides(problem, evidence, name, words):
    bottleneck = found(problem, **evidence)
    assert bottleneck.name == name and words in bottleneck.finding, bottleneck


def test_only_the_slowest_of_a_cards_kernels_is_blamed():
    kernels = [KERNEL | {"spills": 24}, KERNEL | {"name": "j"}]
    assert found(CARD, kernels=kernels, profile={"own": {"k": 0.9, "j": 0.1}}).name == "register-spills"
    assert found(CARD, kernels=kernels, profile={"own": {"k": 0.1, "j": 0.9}}).name == "memory-traffic"


@pytest.mark.parametrize("measurement", [Measurement(Reason.CRASH), Measurement(Reason.OK, latency_ms=1.0)])
def test_without_evidence_nothing_is_named(measurement):
    assert diagnose(COPY, Attempt("a", "", "test", measurement)) is None


KEYS = (
    "own library other code spots busy_threads page_faults scalar libm libc spilling system kind share line text calls "
    "remark name k spills registers occupancy FETCH_SIZE cycles instructions"
)
WORDS = st.sampled_from([*KEYS.split(), "the whole call", "vector", "```\n" * 500])
ANYTHING = st.recursive(
    st.none() | st.floats() | st.floats(0, 1) | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=6),
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from([COPY, PRODUCT, CARD]), ANYTHING, ANYTHING, ANYTHING)
def test_any_evidence_gives_one_bounded_line(problem, profile, kernels, other):
    name, finding, advice = found(problem, profile=profile, kernels=kernels, counters=other, launches=other)
    assert name in NAMES and advice and finding.isprintable() and "```" not in finding
    assert len(finding) <= MAX_FINDING_CHARS
