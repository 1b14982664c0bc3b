"""The descriptor rules for C and C++ on a processor."""

import functools
import re
from collections.abc import Iterable

from archive.descriptors.c_facts import Facts, Loop
from archive.descriptors.c_flow import trace
from archive.descriptors.c_preprocessor import parse_tokens, plain_tokens
from archive.descriptors.live_code import LiveCode
from archive.records import Levels

LEVELS = {
    "memory": (
        "plain scalar loads and stores, with any vectorising left to the compiler",
        "explicit vector loads and stores, straight from the inputs to the outputs",
        "cache tiling, or a scratch buffer that keeps intermediate values in cache",
        "register blocking (four or more vector accumulators), prefetching, or streaming stores",
    ),
    "algorithm": (
        "a direct port: one sweep over the data for each step, or library calls for exp, log, tanh and erf",
        "fused: several operations in one sweep over the data, with any exp, log, tanh or erf inlined",
        "reformulated so that one loop gathers several statistics, as in online softmax or a sum with its squares",
        "a blocked product (a GEMM-style micro-kernel, also for convolution) or a scan",
    ),
    "parallelism": (
        "one thread and no explicit SIMD",
        "either threads or SIMD, but not both",
        "threads over one outer loop, with SIMD inside",
        "threads that share work further: collapsed loops, dynamic scheduling, barriers, reductions or atomics",
    ),
}

_REGISTER_BLOCK = 4  # vectors
_SMALLEST_BUFFER = 32  # floats; a shorter array is a vector's worth of lanes

_STEERS_CACHE = re.compile(r"prefetch|(^|::|_)stream(_|$)|nontemporal")
_ALLOCATES = re.compile(r"(alloc|alloca|memalign|make_unique(_for_overwrite)?)$")
_LIBRARY_MATHS = re.compile(r"^(\.|std::|::)?(exp|exp2|expm1|log|log2|log1p|tanh|erf|erfc|pow)(f|_u20)?$|^Sleef_")
_MATRIX_UNIT = re.compile(r"_tile_dp|_dpbf16|_dpbusd|brgemm")
_STARTS_THREADS = re.compile(r"(^|::)(parallel_for|parallel_reduce|j?thread|async|pthread_create)$")
_ATOMIC = re.compile(r"fetch_add|atomic_add|compare_exchange|parallel_reduce")
_SHARED_WORK = re.compile(
    r"^omp (atomic|critical|barrier|task)|\bcollapse \( (?!1 \))|\bschedule \( (dynamic|guided)|\breduction\b"
)


def classify(code: LiveCode) -> Levels:
    """The lowest cell if the candidate holds no C or C++."""
    if not (source := code.c_source):
        return Levels(0, 0, 0)
    tokens = tuple(plain_tokens(source, code.params))
    entries = frozenset(tokens) & {*code.attributes, *code.texts}
    return _levels(tokens, entries, bool(code.attributes & {"Thread", "ThreadPoolExecutor"}))


@functools.lru_cache(maxsize=64)
def _levels(tokens: tuple[str, ...], entries: frozenset[str], python_threads: bool) -> Levels:
    """Remembered, since a child that differs only in its Python or its comments gives the compiler the same tokens."""
    facts = trace(parse_tokens(tokens), entries, _is_at_the_top)
    if python_threads:  # ctypes lets go of the GIL, so they are real
        facts.calls.add("std::thread")
    return Levels(_memory(facts), _algorithm(facts), _parallelism(facts))


def _is_at_the_top(facts: Facts) -> bool:
    """No further fact can take an axis down from its highest level."""
    return _parallelism(facts) == 3 and _memory(facts) == 3 and _algorithm(facts) == 3


def _memory(facts: Facts) -> int:
    if _any(_STEERS_CACHE, facts.calls) or any(map(_is_register_blocked, facts.loops)):
        return 3
    buffers = any(array.kind != "integer" and array.elements >= _SMALLEST_BUFFER for array in facts.arrays)
    if buffers or facts.allocates or _any(_ALLOCATES, facts.calls) or any(loop.is_tile for loop in facts.loops):
        return 2
    return int(facts.uses_vectors)


def _algorithm(facts: Facts) -> int:
    tiled = any(loop.is_tile for loop in facts.loops)
    if _any(_MATRIX_UNIT, facts.calls) or any(_is_scan(loop) or _is_product(loop, tiled) for loop in facts.loops):
        return 3
    statistics = (len({value.shape for value in loop.accumulators.values()}) for loop in facts.loops)
    if "welford_combine" in facts.calls or any(count > 1 for count in statistics):
        return 2
    # A scalar tail beside a vector loop, or one logarithm for each row, is not where the time goes.
    hot = [loop for loop in facts.loops if not loop.has_inner and loop.uses_vectors == facts.uses_vectors]
    calls = {name for loop in hot for name in loop.calls}
    if facts.uses_vectors:
        calls -= {"exp", "log", "tanh", "erf"}  # on a vector, these are kf's inline ones
    fused = facts.sweeps <= 1 and any(loop.operations > 1 for loop in facts.loops)
    return int(fused and not _any(_LIBRARY_MATHS, calls))


def _parallelism(facts: Facts) -> int:
    stated = set(facts.pragmas)
    pragmas = [pragma for pragma in stated if not re.search(r"num_threads \( 1 \)|\bif \( 0 \)", pragma)]
    threads = any(pragma.startswith("omp parallel") for pragma in pragmas) or _any(_STARTS_THREADS, facts.calls)
    simd = facts.uses_vectors or any(re.match(r"omp\b.*\bsimd\b", pragma) for pragma in stated)
    among_threads = [pragma for pragma in pragmas if not pragma.startswith("omp simd")]
    if threads and (_any(_SHARED_WORK, among_threads) or _any(_ATOMIC, facts.calls)):
        return 3
    return threads + simd


def _is_register_blocked(loop: Loop) -> bool:
    if not loop.accumulators:
        return False
    sizes = [variable.elements for variable in loop.accumulators if variable.kind == "vector"]
    alike = len({value.shape for value in loop.accumulators.values()})
    return sum(sizes) >= _REGISTER_BLOCK and sum(sizes) > alike


def _is_product(loop: Loop, tiled: bool) -> bool:
    """A plain triple loop is a direct port. It takes register blocks or tiles to make it a blocked product."""
    if _is_register_blocked(loop) and any(value.product == "broadcast" for value in loop.accumulators.values()):
        return True
    return tiled and loop.depth > 3 and any(value.product for value in [*loop.accumulators.values(), *loop.stored])


def _is_scan(loop: Loop) -> bool:
    """The running value is written out at every step."""
    running = [(variable, value) for variable, value in loop.accumulators.items() if variable.elements == 1]
    return any(
        out.shape == value.shape and variable in out.sources for variable, value in running for out in loop.stored
    )


def _any(pattern: re.Pattern[str], names: Iterable[str]) -> bool:
    return any(map(pattern.search, names))
