"""The notebook's views, on the fixture of a scripted LLM and replayed devices. Each figure is checked by its values."""

import contextlib
import html
import json
import pickle
import sqlite3
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pandas
import pytest

import archive
from archive import migrations
from archive.summary import summarise
from archive.views import progress
from device_agents.records import InputError
from surrogate.bins import BINS, bin_of
from surrogate.cases import Forecast
from surrogate.tickets import Outcome, Passage
from tests.archive.reported import PRICED, ROOFED, changed_fixture

HOSTILE = '</script><a href="x">$a$ %{y} &lt;</a>'
PLOTS = ("grid", "progress", "roofline", "devices", "calibration")


@pytest.fixture
def opened(tmp_path):
    """Opens the fixture, after some SQL has changed it."""
    with contextlib.ExitStack() as stack:

        def open_it(*changes, name="one"):
            return stack.enter_context(archive.open(changed_fixture(tmp_path / name, *changes)))

        yield open_it


def rows(campaign, sql):
    return campaign._db.execute(sql).fetchall()


def lines(figure):
    return {trace.name: trace for trace in figure.data if trace.mode == "lines+markers"}


def test_llm_calls_add_up_to_the_summary(opened):
    campaign = opened(PRICED)
    calls, summary = campaign.llm_calls(), campaign.summary()
    assert (len(calls), calls.cost_usd.sum()) == (summary.llm_calls, summary.cost_usd)
    assert calls.tokens_in.sum() + calls.tokens_out.sum() == summary.tokens
    written = campaign.attempts().dropna(subset="reply").merge(calls, left_on="id", right_on="proposal")
    assert len(written) > 2 and (written.reply_x == written.reply_y).any()
    assert (written.reason_x == written.reason_y).all()
    assert set(calls) - set(campaign.llm_calls(text=False)) == {"prompt", "reply"}


def test_a_square_has_the_fastest_over_the_other_axes(opened):
    campaign = opened(
        """UPDATE grids SET axes = '["memory", "roofline", "launches"]'""",
        "UPDATE proposals SET cell = iif(language = 'cpp', '1,2,0', '1,3,3') WHERE cell NOT NULL",
    )
    speedups = campaign.elites().query("device == 'another'").set_index("language").speedup

    def squares(*axes, **only):
        z = campaign.plot_grid(*axes, device=" Another", **only).data[0].z
        return {(i, j): value for j, row in enumerate(z) for i, value in enumerate(row) if value}

    assert speedups.cpp != speedups.opencl
    assert squares() == {(1, 2): speedups.cpp, (1, 3): speedups.opencl}
    assert squares("LAUNCHES") == {(0, 1): speedups.cpp, (3, 1): speedups.opencl}
    assert squares(None, "memory", language="opencl") == {(3, 1): speedups.opencl}
    figure = campaign.plot_grid("roofline", "launches")
    assert figure.layout.xaxis.ticktext == ("under 0.1", "0.1 to under 0.3", "0.3 to under 0.6", "0.6 or more")
    assert figure.data[0].customdata[0][2] == campaign.summary().best.id


@pytest.mark.parametrize(("axes", "cell", "width"), [("[]", "", 1), ('["memory"]', "0", 4)])
def test_a_grid_with_fewer_than_two_axes(opened, axes, cell, width):
    campaign = opened(f"UPDATE grids SET axes = '{axes}'", f"UPDATE proposals SET cell = '{cell}' WHERE cell NOT NULL")
    (row,) = campaign.plot_grid(device="another").data[0].z
    assert list(row) == [campaign.elites().query("device == 'another'").speedup.max(), *[None] * (width - 1)]


@pytest.mark.parametrize(
    ("plot", "arguments", "complaint"),
    [
        ("grid", {"x": "colour"}, "unknown axis 'colour'; choose from memory, roofline"),
        ("grid", {"x": "memory", "y": "Memory"}, "two different axes"),
        ("grid", {"language": "cobol"}, "unknown language"),
        ("progress", {"by": "luck"}, "measurements, time, money"),
        ("roofline", {"device": "h100"}, "choose from replayed, another"),
        ("devices", {"task": 3}, "unknown task 3"),
        ("comparison", {"other": 3}, "with another"),
    ],
)
def test_a_bad_argument_is_named(opened, plot, arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        getattr(opened(), f"plot_{plot}")(**arguments)


def test_progress_ends_at_the_best_and_at_all_that_was_spent(opened):
    campaign = opened(PRICED)
    attempts, calls = campaign.attempts(), campaign.llm_calls()
    counted, paid = lines(campaign.plot_progress()), lines(campaign.plot_progress("money"))
    for result in campaign.summary().results:
        line = counted[f"task on {result.device}"]
        assert (line.x[0], line.x[-1], line.customdata[-1]) == (1, result.evaluations, result.best.id)
        assert line.y[-1] == min(result.best.speedup.values())
        assert paid[line.name].x[-1] == calls[calls.device == result.device].cost_usd.sum()
    dots = campaign.plot_progress(device="another").data[0]
    there = attempts[attempts.device == "another"].reset_index().speedup.dropna()
    assert sorted(zip(dots.x, dots.y, strict=True)) == list(zip(there.index + 1, there, strict=True))


def test_a_best_that_failed_a_later_check_is_not_progress(opened):
    best = opened(name="before").summary().best.id
    campaign = opened(f"UPDATE proposals SET depth = 'confirm', speedup_low = 0.9 WHERE id = '{best}'")
    assert lines(campaign.plot_progress())["task on replayed"].customdata[-1] == campaign.summary().best.id
    assert campaign.summary().best.id != best


def test_time_leaves_out_the_break_between_runs(opened):
    campaign = opened(name="at once")
    ((start,),) = rows(campaign, "SELECT started_at FROM runs WHERE run = 3")
    columns = [("runs", "ended_at"), ("runs", "started_at"), ("proposals", "judged_at"), ("promotions", "created_at")]
    later = opened(*(f"UPDATE {table} SET {at} = {at} + 86400 WHERE {at} >= {start - 0.001}" for table, at in columns))
    first, second = (lines(each.plot_progress("time"))["task on replayed"].x for each in (campaign, later))
    assert second == pytest.approx(first, abs=1e-6)
    ((seconds,),) = rows(campaign, "SELECT max(ended_at) - min(started_at) FROM runs")
    assert 0.5 * seconds < 60 * first[-1] < seconds


def test_many_attempts_are_thinned_and_no_source_or_prompt_is_read(opened):
    campaign = opened(
        PRICED,
        ROOFED,
        """
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)
        INSERT INTO proposals (id, task, device, state, mutator, source, judged_at, speedup, depth)
        SELECT 'n' || i, task, device, state, mutator, '', judged_at + 100 + i, 0.5, depth FROM n, proposals
        WHERE number = 1
        """,
    )
    read = set()
    campaign._db.conn.set_authorizer(lambda action, table, column, *_: read.add((table, column)) or sqlite3.SQLITE_OK)
    figures = {name: getattr(campaign, f"plot_{name}")() for name in PLOTS}
    campaign.plot_comparison(campaign, "money")
    assert ("proposals", "speedup") in read
    assert not read & {("proposals", "source"), ("llm_calls", "prompt"), ("llm_calls", "reply"), ("llm_calls", "raw")}
    assert lines(figures["progress"])["task on replayed"].x[-1] == campaign.summary().results[0].evaluations > 20000
    assert sum(len(trace.x) for trace in figures["progress"].data) < progress.MOST_DOTS
    assert len(figures["progress"].to_json()) < 300_000


def test_the_roofline(opened):
    campaign = opened(ROOFED)
    best, figure = campaign.summary().best, campaign.plot_roofline()
    kernels, baselines, roof, limit, _, points = figure.data
    assert (kernels.customdata, kernels.x) == ((best.id,), (1 / best.latency_ms,))
    assert sorted(baselines.x) == [1 / 12, 1 / 10]
    assert (roof.x[1], roof.y[1], roof.y[0] / roof.x[0]) == (25, 100, 4)
    assert (limit.y, points.x, points.y) == ((8,), (2,), (pytest.approx(8 / best.latency_ms),))
    uncounted = opened(ROOFED, "UPDATE runs SET info = json_set(info, '$.flops', 0)", name="two").plot_roofline()
    assert [trace.x for trace in uncounted.data] == [kernels.x, baselines.x]


def test_devices_side_by_side(opened):
    campaign = opened()
    figure, elites = campaign.plot_devices(), campaign.elites().groupby(["device", "language"])
    kinds = figure.layout.xaxis.ticktext
    for axis, expected in (("y", elites.latency_ms.min()), ("y2", elites.speedup.max())):
        bars = [bar for bar in figure.data[2:] if bar.yaxis == axis]
        assert {(kinds[x], bar.name): y for bar in bars for x, y in zip(bar.x, bar.y, strict=True)} == dict(expected)
    assert figure.data[0].y == (10, 10)


def test_calibration_sets_chances_against_outcomes(opened):
    def forecast(failure, speedup):
        return Forecast(tuple(float(at == bin_of(speedup)) for at in range(len(BINS))), failure)

    hopeful, gloomy = forecast(0.25, 1.0), forecast(0.05, 0.99)
    results = [(hopeful, 1.0), (hopeful, 3.0), (hopeful, 0.99), (hopeful, None), (gloomy, 0.5)]
    passages = [Passage("", forecasts={"llm": given}, outcome=Outcome(speedup, False)) for given, speedup in results]
    insert = "INSERT INTO forecasts (task, device, decision, passage) SELECT id, 'another', 'chosen', '{}' FROM tasks"
    stored = [*passages, Passage("unmeasured", combined=hopeful)]
    campaign = opened("DELETE FROM forecasts", *(insert.format(json.dumps(asdict(each))) for each in stored))
    faster, rejected = campaign.plot_calibration().data
    assert (faster.name, faster.x, faster.y, faster.customdata) == ("llm", (0, 0.75), (0, 0.5), (1, 4))
    assert (rejected.x, rejected.y) == ((0.05, 0.25), (0, 0.25))
    assert not campaign.plot_calibration(device="replayed").data
    assert {trace.name for trace in opened(name="recorded").plot_calibration().data} >= {"combined", "learned"}


def test_two_campaigns(opened, tmp_path):
    one, _ = opened(), opened("UPDATE proposals SET speedup = 2 * speedup", name="two")
    found = lines(one.plot_comparison(tmp_path / "two" / "archive.db", device="replayed"))
    assert found["one"].y == lines(one.plot_progress())["task on replayed"].y
    assert list(found["two"].y) == [2 * y for y in found["one"].y]
    assert len(one.plot_comparison(tmp_path / "two", "time").data) == 4
    unrelated = opened("UPDATE tasks SET id = 'other'", "UPDATE runs SET task = 'other'", name="three")
    with pytest.raises(InputError, match="no task in common"):
        one.plot_comparison(unrelated)


def test_tasks_of_one_name_are_told_apart(opened):
    tables = ("runs", "proposals", "promotions")
    campaign = opened(
        "INSERT INTO tasks SELECT 'beef', name, source FROM tasks",
        *(f"UPDATE {table} SET task = 'beef' WHERE device = 'another'" for table in tables),
    )
    assert len(lines(campaign.plot_progress(task="task"))) == 2
    assert campaign.plot_grid(task="BEEF").layout.title.text == "Elites of task (beef) on another"
    assert campaign.plot_devices().layout.xaxis.ticktext == ("replayed",)


def test_with_nothing_to_draw_a_figure_says_why(opened, tmp_path):
    db = migrations.Database(tmp_path / "archive.db")
    migrations.migrate(db, tmp_path)
    db.close()
    bare = opened(
        "DELETE FROM promotions; DELETE FROM llm_calls; DELETE FROM forecasts",
        "UPDATE proposals SET accepted = 0, speedup = NULL; UPDATE runs SET info = json_remove(info, '$.baseline_ms')",
    )
    with archive.open(tmp_path) as empty:
        for campaign in (empty, bare):
            figures = [getattr(campaign, f"plot_{name}")() for name in PLOTS]
            for figure in [*figures, campaign.plot_progress("time"), campaign.plot_progress("money")]:
                assert not figure.data and figure.layout.annotations[0].text.startswith(("No ", "The device has no"))
            assert campaign.llm_calls().empty and "judged" in campaign._repr_html_()


def test_a_lineage_displays_each_gain_and_diff(opened):
    campaign = opened()
    steps = campaign.lineage(campaign.elites().query("language == 'opencl'").id.iloc[0])
    page = steps._repr_html_()
    assert page.count("<details") == len(steps) > 1
    assert all(f"{gain:.2f}x its parent" in page for gain in steps.gain.dropna())
    assert all(f">{line}<" in html.unescape(page) for line in steps["diff"].iloc[-1].splitlines()[2:])
    assert type(steps[["id", "gain"]]) is type(steps.head()) is pandas.DataFrame
    del steps["diff"]
    assert "<table" in steps._repr_html_()


def test_the_summary_displays_and_is_still_a_summary(opened):
    campaign = opened(PRICED)
    summary, plain = campaign.summary(), summarise(campaign._db)
    assert summary == plain == pickle.loads(pickle.dumps(summary)) and summary.to_dict() == plain.to_dict()
    assert summary != opened(name="unpriced").summary()
    for page in (summary._repr_html_(), campaign._repr_html_()):
        assert (
            summary.best.id in page
            and f"{summary.best.speedup['eager']:.2f}x" in page
            and f"${summary.cost_usd:.2f}" in page
        )


def test_text_stays_text(opened):
    axes = json.dumps([{"name": "size", "of": "lines", "edges": [9], "labels": [HOSTILE] * 2}, "memory"])
    campaign = opened(
        ROOFED,
        f"UPDATE tasks SET name = '{HOSTILE}'; UPDATE runs SET stopped = '{HOSTILE}'; UPDATE grids SET axes = '{axes}'",
        f"UPDATE proposals SET note = '{HOSTILE}', model = '{HOSTILE}', source = source || id || '{HOSTILE}'",
        name="<a $b$>",
    )
    for page in (campaign._repr_html_(), campaign.summary()._repr_html_(), campaign.lineage()._repr_html_()):
        assert HOSTILE in html.unescape(page) and "<a " not in page and "</script" not in page
    for figure in [*(getattr(campaign, f"plot_{name}")() for name in PLOTS[:-1]), campaign.plot_comparison(campaign)]:
        text = json.dumps(figure.to_plotly_json())
        assert json.dumps(HOSTILE)[1:-1] in html.unescape(text)
        assert not any(mark in text for mark in ("<a ", "</script", "$", "%{y} "))


def test_listing_elites_imports_neither_plotly_nor_torch(opened, tmp_path):
    opened()
    code = """if True:
        import sys, archive
        campaign = archive.open(sys.argv[1])
        assert len(campaign.elites()) and not {"plotly", "jinja2", "torch"} & set(sys.modules)
        assert campaign.plot_grid().data and "torch" not in sys.modules
        """
    subprocess.run([sys.executable, "-c", code, tmp_path / "one"], check=True, cwd=Path(archive.__file__).parents[1])
