"""Name the one thing that most holds a kernel back, from the judge's evidence, in words for the next prompt.

Each rule states what was measured and how much of the time it may cost. The costliest wins, and where none applies the
roofline decides. A finding holds only measured figures; what might help is kept apart, in the advice.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from archive.records import Attempt
from device_agents.languages import one_line
from device_agents.records import Problem
from mutators.evidence import Evidence, Spot, number

NAMES = (
    "library-calls", "overhead", "scalar-code", "idle-cores", "register-spills", "low-occupancy", "memory-traffic",
    "arithmetic", "at-roofline",
)  # fmt: skip
MAX_FINDING_CHARS = 700

_AT_ROOFLINE, _PAST_ROOFLINE = 0.85, 1.15
_WORTH_NAMING = 0.2  # of a call's time
_LAUNCH_MS = 0.005  # about the least that a launch from Python costs
_FAULT_MS = 0.01  # more than a page fault costs, even in a virtual machine
_LOW_OCCUPANCY = 0.25

_ADVICE = {
    "library-calls": "Only that part's time can give a large gain. Fuse light operators and copies into a kernel of "
    "your own. A library's matrix product or convolution is beaten only by a register-blocked kernel made for these "
    "sizes, by a better layout, or by doing less work.",
    "overhead": "Make fewer launches, and do less in `forward`: one entry point, no needless allocations or copies, "
    "and whatever derives from the weights cached.",
    "scalar-code": "Give that code explicit vectors, with vector forms of any maths functions. If its steps depend on "
    "each other or its accesses are strided, put the lanes across another dimension.",
    "idle-cores": "Share all of the work, preparation included, evenly among the cores: split the outermost "
    "independent loops, and merge them if one has too few iterations.",
    "register-spills": "Keep fewer values live at once: a smaller register tile, less unrolling, or the loop split in "
    "two. Accumulators stay in registers only if every index into them is a constant after unrolling.",
    "low-occupancy": "Use fewer registers or less shared memory per block, or another block size, unless each thread "
    "already has enough independent work to hide latency.",
    "memory-traffic": "Touch each byte as few times as possible: fuse passes, drop large temporaries, work on blocks "
    "that stay in cache, and read and write in the order of memory.",
    "arithmetic": "Do fewer operations, or keep the units fuller: more independent accumulators, more reuse of each "
    "loaded value from registers, and operands blocked to stay in cache.",
    "at-roofline": "A large gain probably needs less work or fewer bytes. The roofline is only what PyTorch's "
    "operators reach here, though, and a very good kernel can pass it.",
}


class Bottleneck(NamedTuple):
    """`name` is one of `NAMES`. `finding` says what was measured, and `advice` what tends to help. Each is one line."""

    name: str
    finding: str
    advice: str


class _Suspect(NamedTuple):
    cost: float  # roughly, the share of the call's time that its cure could save
    name: str
    finding: str


def diagnose(problem: Problem, attempt: Attempt) -> Bottleneck | None:
    """None if the attempt was rejected or not timed, or if the evidence points nowhere. Odd evidence is passed over."""
    if not attempt.measurement.accepted or not number(attempt.measurement.latency_ms):
        return None
    seen = Evidence(problem, attempt.measurement)
    on_processor = problem.device.backend == "cpu"
    suspects = [*_around_the_kernels(seen), *(_on_a_processor(seen) if on_processor else _on_a_card(seen))]
    chosen = max((each for each in suspects if each.cost >= _WORTH_NAMING), default=None)
    # Cores that wait for memory gain nothing from better code. The peak of arithmetic is a softer limit.
    if chosen is None or (_AT_ROOFLINE <= seen.roofline_share <= 1.5 and not seen.compute_bound):
        chosen = _from_the_roofline(seen)
    return chosen and Bottleneck(chosen.name, one_line(chosen.finding, MAX_FINDING_CHARS), _ADVICE[chosen.name])


def _around_the_kernels(seen: Evidence) -> Iterator[_Suspect]:
    library, own = sum(seen.library.values()), sum(seen.own.values())
    if library:
        listed = ", ".join(f"{share:.0%} in {name}" for name, share in list(seen.library.items())[:4] if share >= 0.02)
        rest = f" Its own kernels take {own:.0%}." if own else ""
        finding = f"{library:.0%} of its time is in library operators{listed and ': '}{listed}.{rest}"
        yield _Suspect(library * (0.6 if own > library else 1), "library-calls", finding)
    launches = f"It makes {seen.launches} launch{'es' * (seen.launches != 1)} in {seen.latency_ms:.3g} ms"
    if seen.other >= 0.3 and (own or not seen.has_own_kernel):
        finding = f"{launches}, and {seen.other:.0%} of that time is outside them, in Python and allocation."
        yield _Suspect(seen.other, "overhead", finding)
    elif seen.launches and seen.latency_ms < 2 * _LAUNCH_MS * seen.launches:
        yield _Suspect(0.5, "overhead", f"{launches}, which is little more than launching costs.")


def _on_a_processor(seen: Evidence) -> Iterator[_Suspect]:
    cores, busy = seen.device.cores, seen.figure("busy_threads")
    own = sum(seen.own.values()) if seen.own or seen.library else 1.0
    if own >= 0.5 and 0 < busy < 0.7 * cores and seen.latency_ms > 0.05:  # waking threads costs microseconds
        finding = f"On average only {busy:.1f} of the {cores} threads had work to do."
        yield _Suspect(1 - busy / cores, "idle-cores", finding)
    scalar, maths = seen.code("scalar"), seen.code("libm") if seen.spots("libm") else 0.0
    if maths >= 0.15:
        spot = seen.spots("libm")[0]
        finding = f"{maths:.0%} of its work is in scalar calls to the maths library: {spot.calls}{_at(spot, ' at ')}."
        yield _Suspect(0.85 * (maths + scalar), "scalar-code", finding)
    elif scalar >= 0.3:
        finding = f"{scalar:.0%} of its work is in code that handles one element at a time{_places(seen, 'scalar')}."
        remark = next((f" The compiler says: {spot.remark}." for spot in seen.spots("scalar")[:1] if spot.remark), "")
        yield _Suspect(0.8 * scalar, "scalar-code", finding + remark)
    if (spilling := seen.code("spilling")) >= 0.3 and seen.spots("spilling"):
        spot = seen.spots("spilling")[0]
        finding = (
            f"{spilling:.0%} of its work is in code that keeps vectors on the stack. The hottest"
            f"{_at(spot, ', in the loop at ', ',')} stores and reloads {spot.spills} of them"
            f" for every {spot.arithmetic} arithmetic instructions."
        )
        yield _Suspect(0.5 * spilling, "register-spills", finding)
    faults, system, copying = seen.figure("page_faults"), seen.code("system"), seen.code("libc")
    if faults * _FAULT_MS >= 0.2 * seen.latency_ms and system >= 0.25:
        finding = (
            f"Each call takes {faults:.0f} page faults, from writing to newly allocated memory, and {system:.0%} of its"
            " work is in the operating system. A large new output makes some of them unavoidable."
        )
        yield _Suspect(0.7 * system * own, "memory-traffic", finding)
    if copying:
        finding = f"{copying:.0%} of its work is in the C library, which copies, clears and allocates memory for it."
        yield _Suspect(0.8 * copying * own, "memory-traffic", finding)


def _at(spot: Spot, before: str, after: str = "") -> str:
    return f"{before}line {spot.line} of the C++ (`{spot.text}`){after}" if spot.line else ""


def _places(seen: Evidence, kind: str) -> str:
    places = [
        _at(spot, f"{spot.share:.0%} in the loop at ")
        for spot in seen.spots(kind)[:2]
        if spot.line and spot.share >= 0.05
    ]
    return f": {' and '.join(places)}" if places else ""


def _on_a_card(seen: Evidence) -> Iterator[_Suspect]:
    name, kernel, counters = seen.main_kernel()
    if not name:
        return
    own = seen.own.get(name, 1 - sum(seen.library.values()))
    memory, compute = _counter(counters, "gpu__dram_throughput"), _counter(counters, "sm__throughput")
    if max(memory, compute) >= 0.6:
        finding = f"{name} runs at {memory:.0%} of the memory's peak throughput and {compute:.0%} of the cores'."
        yield _Suspect(0.5 * own, "memory-traffic" if memory > compute else "arithmetic", finding)
        return
    fetched = _counter(counters, "FETCH_SIZE", 1024)
    if fetched > 2 * seen.info.bytes_moved > 0 and not seen.compute_bound:
        finding = f"{name} fetches {fetched / 1e6:.3g} MB, and the task needs {seen.info.bytes_moved / 1e6:.3g} MB."
        yield _Suspect(0.5 * own, "memory-traffic", finding)
    if seen.roofline_share >= 0.6:
        return
    registers = (
        f" at {number(kernel.get('registers')):.0f} registers a thread" if number(kernel.get("registers")) else ""
    )
    if spills := number(kernel.get("spills")):
        finding = f"{name} spills to memory{registers}: its compiler counts {spills:.0f}."
        yield _Suspect(0.45 * own, "register-spills", finding)
    achieved = _counter(counters, "sm__warps_active|OccupancyPercent|XVE_THREADS_OCCUPANCY")
    if 0 < achieved <= _LOW_OCCUPANCY:
        yield _Suspect(0.4 * own, "low-occupancy", f"{name} had a measured occupancy of {achieved:.0%}{registers}.")
    elif not achieved and 0 < (allowed := number(kernel.get("occupancy"))) <= _LOW_OCCUPANCY:
        shared = f"{number(kernel.get('shared_bytes')):.0f} bytes of shared memory a block"
        finding = f"{name} can reach an occupancy of only {allowed:.0%}{registers}, with {shared}."
        yield _Suspect(0.3 * own, "low-occupancy", finding)


def _counter(counters: dict[str, float], pattern: str, scale: float = 0.01) -> float:
    return next((value * scale for name, value in counters.items() if re.match(pattern, name)), 0.0)


def _from_the_roofline(seen: Evidence) -> _Suspect | None:
    share, info = seen.roofline_share, seen.info
    if not share:
        return None
    if seen.compute_bound:
        finding = f"By the reference's count of operations it does {info.flops / seen.latency_ms / 1e6:.3g} GFLOP/s"
    else:
        finding = f"It moves the task's inputs and outputs at {info.bytes_moved / seen.latency_ms / 1e6:.3g} GB/s"
    finding += f", which is {100 * share:.{0 if share >= 0.1 else 1}f}% of the roofline"
    spots = seen.spots("vector")
    if seen.compute_bound and share > _PAST_ROOFLINE:
        name, finding = "arithmetic", f"{finding}, so that is no bound for it."
    elif share >= _AT_ROOFLINE:
        name, finding = "at-roofline", f"{finding}."
    elif seen.compute_bound:
        name, finding = "arithmetic", f"{finding}."
    else:
        dense = sum(spot.share for spot in spots if spot.arithmetic + spot.shuffles >= max(10, 3 * spot.accesses))
        uncached = seen.device.bandwidth_gb_s or math.inf
        streaming = 0.8 <= info.bytes_moved / seen.latency_ms / 1e6 / uncached <= 1.3
        name = "arithmetic" if dense >= 0.3 and not streaming else "memory-traffic"
        finding += ", a bound that counts no element-wise arithmetic."
        finding += f" That is about all that main memory gives ({uncached:.0f} GB/s)." if streaming else ""
    cycles, instructions, misses = (seen.count(event) for event in ("cycles", "instructions", "cache-misses"))
    if cycles and instructions:
        missed = f", and misses the cache {1000 * misses / instructions:.2g} times in 1,000" if misses else ""
        finding += f" It runs {instructions / cycles:.2g} instructions a cycle{missed}."
    for spot in (spot for spot in spots[:2] if spot.share >= 0.2):
        shuffles = f", {spot.shuffles} shuffle or mask," if spot.shuffles else ""
        finding += (
            f" {spot.share:.0%} of its work is vector code{_at(spot, ' in the loop at ')}, with {spot.arithmetic} "
            f"arithmetic{shuffles} and {spot.accesses} memory instructions."
        )
    return _Suspect(1.0, name, finding)
