import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from archive.descriptors import AXES, classify
from archive.grid import Grid
from archive.records import Levels
from device_agents.languages import LANGUAGES


def cpp(body, before="", params=None):
    return f'''\
PARAMS = {params or {}}
SOURCE = r"""
{before}
extern "C" void run(const float* __restrict__ x, const float* w, float* y, int64_t rows, int64_t n) {{
{body}
}}
"""
lib = load_cpp(SOURCE, defines=PARAMS)
class ModelNew:
    def forward(self, x):
        lib.run(x)
'''


def triton(*lines, launch="", params=None):
    body = "\n    ".join(lines)
    return f"""\
PARAMS = {params or {}}
@triton.jit
def kernel(x, y, n, FLAG: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    {body}
class ModelNew:
    def forward(self, x):
        kernel[(1,)](x, {launch})
"""


THREADS = "#pragma omp parallel for\n"
ROWS = "for (int64_t r = 0; r < rows; r++)\n"
EACH = "for (int64_t i = 0; i < n; i++) "
VECTORS = "for (int64_t i = 0; i < n; i += 16) "
COPY = EACH + "y[i] = 2 * x[i + n * rows];"
ATEN = f"""
std::atomic<int> error{{0}};
#pragma omp parallel
{{
    #pragma omp for
    {ROWS} {{
        at::vec::Vectorized<float> acc = at::vec::Vectorized<float>(0);
        {VECTORS} {{
            if (C10_LIKELY(i >= static_cast<int64_t>(0))) {{
                auto tmp0 = at::vec::Vectorized<float>::loadu(x + static_cast<int64_t>(i + n * r), 16);
                auto tmp1 = tmp0.exp();
                tmp1.store(y + static_cast<int64_t>(i + n * r));
                acc = acc + tmp1;
            }}
        }}
    }}
}}"""
ONLINE = f"""{THREADS} {ROWS} {{
    kf::vec top = kf::splat(-INFINITY), sum{{}};
    {VECTORS} {{
        kf::vec v = kf::load(x + i), higher = kf::max(top, v);
        sum = sum * kf::exp(top - higher) + kf::exp(v - higher);
        top = higher;
    }}
}}"""
MICRO_KERNEL = """
template <int M> static inline __attribute__((always_inline)) void micro(const float* a, const float* b, long k) {
    __m256 c[M][2] = {};
    for (long p = 0; p < k; p++) for (int i = 0; i < M; i++) for (int j = 0; j < 2; j++)
        c[i][j] = _mm256_fmadd_ps(_mm256_broadcast_ss(a + i), _mm256_loadu_ps(b + 8 * j), c[i][j]);
}"""
MOMENTS = "void add(float& s, float& q, float v) { s += v; q += v * v; }"
TRIPLE = f"{ROWS} for (long k = FROM; k < TO; k++) {EACH} y[r * n + i] += x[r * n + k] * w[k * n + i];"


@pytest.mark.parametrize(
    ("cell", "body", "before"),
    [
        ((0, 0, 0), COPY, ""),
        ((0, 1, 0), EACH + "y[i] = 2 * x[i] + w[i];", ""),
        ((0, 0, 0), EACH + "y[i] = 2 * x[i] + 1;" + EACH + "y[i] += w[i];", ""),
        ((0, 0, 1), THREADS + EACH + "y[i] = expf(x[i]) + 1;", ""),
        ((0, 0, 1), "#pragma omp simd reduction(+:s)\n" + COPY, ""),
        ((0, 0, 2), "PARALLEL " + COPY, '#define PARALLEL _Pragma("omp parallel for simd")'),
        ((0, 0, 1), f"at::parallel_for(0, n, 1, [&](long a, long b) {{ {COPY} }});", ""),
        ((0, 0, 3), "#pragma omp parallel for collapse(2)\n" + ROWS + COPY, ""),
        ((1, 0, 1), VECTORS + "_mm512_storeu_ps(y + i, _mm512_loadu_ps(x + i));", ""),
        ((1, 0, 1), VECTORS + "*(v8*)(y + i) = *(v8*)(x + i);", "typedef float v8 __attribute__((vector_size(32)));"),
        ((1, 1, 1), VECTORS + "store(y + i, exp(load(x + i)) + 1.f);", "using namespace kf;"),
        ((3, 0, 1), VECTORS + "PUT(stream, i);", "#define PUT(how, at) _mm512_##how##_ps(y + at, v)"),
        ((1, 0, 2), ATEN, ""),
        ((1, 1, 2), ATEN.replace("tmp0.exp()", "quick(tmp0)"), "auto quick(auto v) { return kf::exp(v); }"),
        ((1, 2, 2), ATEN.replace("acc + tmp1", "welford_combine(acc, tmp0)"), ""),
        ((2, 0, 2), ATEN.replace("#pragma omp for", "auto b = std::make_unique<float []>(512L);\n#pragma omp for"), ""),
        ((3, 0, 2), ATEN.replace("tmp1.store(y", "kf::stream(y"), ""),
        ((1, 2, 2), ONLINE, ""),
        ((1, 0, 2), "at::vec::VectorizedN<int64_t, 2> count;" + ATEN.replace("acc = acc", "count += 1; acc = acc"), ""),
        ((0, 2, 0), f"float a = 0, b = 0; {EACH} add(a, b, x[i]);", MOMENTS),
        ((0, 1, 0), f"float a = 0, b = 0; {EACH} {{ a += x[2 * i]; b += x[2 * i + 1]; }}", ""),
        ((3, 0, 1), f"kf::vec s[4]; {VECTORS} for (int u = 0; u < 4; u++) s[u] += kf::load(x + i);", ""),
        ((0, 3, 0), f"float s = 0; {EACH} {{ s += x[i]; y[i] = s; }}", ""),
        ((0, 1, 0), TRIPLE, "#define FROM 0\n#define TO n"),
        ((2, 3, 0), "for (long t = 0; t < n; t += 64) " + TRIPLE, "#define FROM t\n#define TO t + 64"),
        ((3, 3, 2), THREADS + ROWS + "micro<6>(x, w, n);", MICRO_KERNEL),
    ],
    ids=lambda value: "".join(map(str, value)) if isinstance(value, tuple) else "",
)
def test_cpp(cell, body, before):
    assert classify(cpp(body, before)) == cell


@pytest.mark.parametrize(
    "source",
    [
        cpp(f"// _mm_prefetch(x, 0);\n/*\n{THREADS} */ {COPY}"),
        cpp('puts("kf::stream(y, v); #pragma omp parallel");' + COPY),
        cpp("float prefetch = 0, welford_combine = 0, stream = 0, vec = 0;" + COPY),
        cpp(COPY, MICRO_KERNEL + 'extern "C" void unused() { micro<6>(0, 0, 0); }'),
        cpp("prefetch(x);" + COPY, "void prefetch(const float*) {}"),
        cpp(COPY) + f'UNUSED = """void run() {{\n{ONLINE} }}"""',
        cpp(COPY) + "@triton.jit\ndef unused(x):\n    tl.atomic_add(x, tl.dot(x, x))",
    ],
    ids=["comment", "string", "names", "functions", "own function", "python string", "triton"],
)
def test_what_does_not_run_moves_nothing(source):
    assert classify(source) == (0, 0, 0)


def test_renaming_moves_nothing():
    assert classify(re.sub(r"\b(top|sum|higher|v)\b", r"tile_\1", cpp(ONLINE))) == classify(cpp(ONLINE))


@pytest.mark.parametrize(
    "body",
    [
        "#if AHEAD\n FETCH;\n#endif\n",
        "#if !defined(AHEAD) || AHEAD < 2 * 2\n#elif AHEAD == 8\n FETCH;\n#else\n#endif\n",
        "if constexpr (AHEAD > 0) FETCH;",
        "const int ahead = AHEAD; if (ahead && n > 4) { FETCH; }",
    ],
)
def test_conditions_follow_params(body):
    sources = [cpp(body + COPY, "#define FETCH __builtin_prefetch(x)", {"AHEAD": ahead}) for ahead in (0, 8)]
    assert [classify(source).memory for source in sources] == [0, 3]


LOOP = "for k in range(0, n, 64):"
ONLINE_STEPS = ["v = tl.load(x + k + i)", "t = tl.maximum(m, v)", "s = s * tl.exp(m - t) + tl.exp(v - t)", "m = t"]


@pytest.mark.parametrize(
    ("cell", "source"),
    [
        ((1, 0, 0), triton("tl.store(y + i * n + 1, tl.load(x + i) * 2)  # tl.dot(a, b)")),
        ((1, 1, 0), triton("dot = tl.load(x + i)", "tl.store(y + i, tl.exp(dot) + 1)")),
        ((2, 0, 1), triton("tl.store(y + tl.program_id(axis=1) + i[:, None], 0)")),
        ((1, 1, 2), triton(LOOP, "    s += tl.load(x)", "    x += 64", "tl.store(y, tl.sum(s))")),
        ((1, 2, 2), triton(LOOP, *(f"    {step}" for step in ONLINE_STEPS), "tl.store(y, tl.sum(s))")),
        ((3, 3, 2), triton("tl.store(y, tl.dot(a, b))", launch="num_stages=PARAMS['S']", params={"S": 3})),
        ((1, 0, 3), triton("if FLAG:", "    tl.atomic_add(y, 1)", launch="FLAG=PARAMS['F']", params={"F": 1})),
        ((1, 0, 0), triton("if FLAG:", "    tl.atomic_add(y, 1)", launch="FLAG=PARAMS['F']", params={"F": 0})),
        ((1, 3, 2), f"class ModelNew:\n    k = build({triton('tl.cumsum(x)').partition('class')[0]!r})"),
    ],
    ids=range(9),
)
def test_triton(cell, source):
    assert classify(source) == cell


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 700), st.integers(0, 40), st.sampled_from(["", "(", "}", "*", "[", "\n#", "\n#if", "\n#else\n", "é"])
)
def test_broken_code_still_has_a_cell(at, cut, noise):
    body = MICRO_KERNEL + "void run() { micro<2>(x);" + ONLINE + "}"
    assert set(classify(cpp("", body[:at] + noise + body[at + cut :]))) <= {0, 1, 2, 3}


@pytest.mark.parametrize(
    "source",
    [
        "def broken(:",
        cpp("run(x);"),
        cpp("(" * 3000 + "1" + ")" * 3000 + ";"),
        cpp("M0;", "\n".join(f"#define M{i} M{i + 1} M{i + 1}" for i in range(60))),
        cpp("f0();", "\n".join(f"void f{i}() {{ for (;;) f{i + 1}(); for (;;) f{i + 1}(); }}" for i in range(40))),
    ],
    ids=["syntax", "recursion", "nesting", "macros", "calls"],
)
def test_the_cost_is_bounded(source):
    assert classify(source) == (0, 0, 0)


@pytest.mark.parametrize("language", [*LANGUAGES, "another"])
def test_every_level_has_its_own_words(language):
    assert tuple(AXES) == Levels._fields
    lines = {line for level in range(4) for line in Grid(AXES).describe((level,) * 3, language).splitlines()}
    assert len(lines) == 12


def test_candidates_that_share_their_c_are_still_told_apart_by_their_python():
    source = cpp(COPY, 'extern "C" void other(float* x) { __builtin_prefetch(x); }')
    variants = [
        source,
        source.replace("lib.run", "lib.other"),
        source.replace("lib.run(", "threading.Thread(lib.run, "),
    ]
    assert list(map(classify, variants)) == [(0, 0, 0), (3, 0, 0), (0, 0, 1)]
