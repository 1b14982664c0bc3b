"""Axes as data: where they place a candidate, how they word a cell, and what they refuse."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from archive.axes import BUILT_IN
from archive.descriptors.counting import logical_lines, occurrences
from archive.grid import DEFAULT_GRID, Grid, axis_from, levels
from archive.records import Levels
from device_agents.languages import LANGUAGES
from device_agents.records import InputError, Measurement, Reason
from tests.archive.test_descriptors import COPY, THREADS, cpp, triton

THREADED = cpp(THREADS + COPY, params={"TILE": 64, "ORDER": "rows", "STREAM": True})
KERNELS = [
    {"registers": 32, "shared_bytes": 0, "spills": 0, "occupancy": 1.0},
    {"registers": 96, "shared_bytes": 4096, "spills": 3, "occupancy": 0.25},
    {"registers": None, "occupancy": None},
]
COUNTERS = {"first": {"L2 Hits [%]": 30}, "second": {"L2 Hits [%]": 40, "other": 1}}


def measured(**evidence):
    return Measurement(Reason.OK, latency_ms=2.5, roofline_share=0.45, evidence=evidence)


def own(**definition):
    return {"name": "own", "edges": [1]} | definition


def test_the_default_grid_tells_apart_what_the_source_does_not():
    assert DEFAULT_GRID.shape == (4, 4, 4, 4)
    cells = [DEFAULT_GRID.cell(THREADED, measured(launches=count)) for count in (1, 2, 3, 4, 5, 900)]
    assert cells == [(*levels(THREADED), level) for level in (0, 1, 2, 2, 3, 3)]


def test_only_a_measured_axis_needs_a_measurement():
    assert DEFAULT_GRID.cell(THREADED, None) is None
    assert Grid(["parallelism", own(of="lines"), own(name="loops", count="for")]).cell(THREADED, None) == (1, 1, 1)
    assert Grid([]).cell(THREADED, None) == Grid([]).shape == ()
    assert Grid([own(of="counters.cycles")]).needs_counters
    assert not DEFAULT_GRID.needs_counters


@pytest.mark.parametrize(
    ("of", "value"),
    [
        ("latency_ms", 2.5), ("roofline_share", 0.45), ("launches", 3), ("registers", 96), ("shared_bytes", 4096),
        ("spills", 3), ("occupancy", 0.25), ("params.TILE", 64), ("params.STREAM", 1), ("counters.L2 Hits [%]", 70),
    ],
)  # fmt: skip
def test_a_level_starts_at_its_edge(of, value):
    grid = Grid([own(of=of, edges=[value - 0.01, value, value + 0.01])])
    assert grid.cell(THREADED, measured(launches=3, kernels=KERNELS, counters=COUNTERS)) == (2,)


@pytest.mark.parametrize(
    "evidence",
    [
        {},
        {"launches": None, "kernels": None, "counters": None},
        {"launches": "two", "kernels": 7, "counters": {"kernel": {"cycles": float("nan")}}},
        {"kernels": ["text", {"registers": "many"}], "counters": {"kernel": 3}},
    ],
)
def test_a_figure_that_is_lacking_is_level_0(evidence):
    for of in ("roofline_share", "launches", "registers", "occupancy", "counters.cycles", "params.ORDER", "params.NO"):
        assert Grid([own(of=of, edges=[-1])]).cell(THREADED, Measurement(Reason.OK, evidence=evidence)) == (0,)


def test_a_built_in_takes_other_edges():
    grid = Grid([{"name": " Memory", "Edges": [2]}, {"name": "launches", "edges": ["1e1"]}])
    assert [grid.cell("", measured(launches=9), Levels(level, 0, 0))[0] for level in range(4)] == [0, 0, 1, 1]
    assert [grid.cell("", measured(launches=count))[1] for count in (9, 10)] == [0, 1]
    assert "cache tiling" in grid.describe((1, 0), "cpp")
    assert "register blocking" in grid.describe((1, 0), "cpp")


@pytest.mark.parametrize(
    ("expected", "source"),
    [
        (2, cpp("kf::fma(a, b, c); kf :: fma (a, b, c); kf::fmax(a, b); my_kf::fma(a);")),
        (0, cpp("// kf::fma(a)\n/* kf::fma(a) */") + "# kf::fma\nNOTE = 'kf::fma'\nprint('tl.dot')"),
        (0, cpp("#if WIDE\nkf::fma(a);\n#endif", params={"WIDE": 0})),
        (1, cpp("#if WIDE\nkf::fma(a);\n#endif", params={"WIDE": 1})),
        (2, cpp("STEP STEP", "#define STEP kf::fma(a);")),
        (0, cpp(COPY, "namespace own { template <int N> void unused() { kf::fma(a); unused<N - 1>(); } }")),
        (1, cpp("outer();", 'extern "C" { void inner() { kf::fma(a); } void outer() { inner(); } }')),
        (1, cpp('asm("cp.async.ca.shared.global [%0], [%1], 16;");')),
        (1, cpp("#pragma  omp   simd\n" + COPY)),
        (2, triton("for k in range(n // 2):", "    a = tl.dot(a, tl.dot(b, c))  # tl.dot")),
        (0, triton("if FLAG:", "    tl.dot(a, b)", params={"FLAG": 0}) + "def unused():\n    tl.dot(a, b)"),
        (0, "def broken(: tl.dot"),
    ],
    ids=range(12),
)
def test_only_words_of_live_code_are_counted(expected, source):
    assert occurrences(source, ["kf::fma", "kf :: fma", "tl.dot", "cp.async", "#pragma omp simd"]) == expected


def test_lines_follow_the_code_and_not_its_layout():
    assert logical_lines(cpp("a = 1; b = 2;")) == logical_lines(cpp("// first;\na =\n1;\n\nb = 2;") + "# the end\n")
    assert logical_lines(cpp("a = 1; b = 2;")) == logical_lines(cpp("a = 1;")) + 1


def test_a_prompt_is_given_only_what_can_be_aimed_at():
    grid = Grid(["memory", "roofline", "launches", "registers", own(of="latency_ms")])

    def named(cell, language):
        return [line.partition(":")[0] for line in grid.describe(cell, language).splitlines()]

    assert named((0, 0, 0, 0, 0), "cuda") == ["- Memory", "- Launches", "- Registers"]
    assert named((0, 0, 3, 0, 0), "cpp") == ["- Memory"]
    assert "33 to 64" in grid.describe((0, 0, 0, 1, 0), "cuda")
    assert Grid([]).describe((), "cpp") == grid.hint(1, 1, (0, 0, 0, 0, 0), "cpp") == ""
    assert Grid([own(of="latency_ms", labels=["quick", "slow."])]).describe((1,), "cpp") == "- Own: slow."


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_step_has_its_own_hint(language):
    cell = (1, 1, 1, 1)
    hints = {DEFAULT_GRID.hint(axis, direction, cell, language) for axis in range(4) for direction in (1, -1)}
    assert len(hints - {""}) == 8
    assert DEFAULT_GRID.hint(0, -1, (0, 0, 0, 0), language) == DEFAULT_GRID.hint(0, 1, (3, 0, 0, 0), language) == ""


@pytest.mark.parametrize(
    ("axes", "complaint"),
    [
        (["lanches"], 'did you mean "launches"'),
        (["memory", "MEMORY"], '"memory" is listed twice'),
        ([7], "a built-in's name, or a mapping"),
        ([{"of": "lines"}], "needs a name"),
        ([own(name="a\nb", of="lines")], "needs a name"),
        ([own(of="lines", edge=1)], 'did you mean "edges"'),
        ([own(of="latency")], 'did you mean "latency_ms"'),
        ([own(of="params.")], "unknown figure"),
        ([own(of="len(source)")], "unknown figure"),
        ([own(of="lines", count="for")], "not both"),
        ([own(of="lines", edges=None)], '"edges" must list'),
        ([own(of="lines", edges=list(range(16)))], "1 to 15 numbers"),
        ([own(of="lines", edges=[2, 2])], "must rise"),
        *(([own(of="lines", edges=[bad])], "finite numbers") for bad in ("nan", float("inf"), True, 10**400, [1])),
        ([own(of="memory", edges=[4])], "among 1, 2 and 3"),
        ([own(count=[" "])], "must be a text"),
        ([own(count="x" * 201)], "at most 200"),
        ([own(count="for", labels=["one"])], "2 levels"),
        ([own(name=f"a{index}", of="lines") for index in range(9)], "at most 8 axes"),
        (list(BUILT_IN), "at most 4096 cells"),
    ],
)
def test_a_bad_definition_is_named(axes, complaint):
    with pytest.raises(ValueError, match=complaint):
        Grid(axes)


@pytest.mark.parametrize(
    "stored", ["", "7", None, '[{"name": "a", "of": "watts", "edges": [1]}]', "[" * 9999], ids=range(5)
)
def test_a_damaged_grid_in_an_archive_is_bad_input(stored):
    with pytest.raises(InputError, match="grid cannot be read"):
        Grid.from_json(stored)


NUMBERS = st.lists(st.integers(-2, 9) | st.floats(), min_size=1, max_size=3).map(sorted)
ANYTHING = st.recursive(st.none() | st.booleans() | st.floats() | st.text(max_size=4), st.lists, max_leaves=3)
DEFINITIONS = st.fixed_dictionaries(
    {"name": st.sampled_from(["own", "memory", "launches"]), "edges": NUMBERS},
    optional={"of": st.sampled_from(["lines", "params.TILE", "spills"]) | ANYTHING, "count": ANYTHING},
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(DEFINITIONS)
def test_a_definition_is_refused_or_else_works_and_is_stored_whole(definition):
    try:
        grid = Grid([axis_from(definition)])
    except ValueError:
        return
    assert Grid.from_json(grid.to_json()) == grid
    assert json.loads(grid.to_json())[0]["edges"] == definition["edges"]
    cell = grid.cell(THREADED, measured())
    assert 0 <= cell[0] < grid.shape[0]
    assert "\n" not in grid.describe(cell, "cuda") + grid.hint(0, 1, cell, "cuda")
