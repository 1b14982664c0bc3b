"""What a report holds, how large it gets, and the command that writes it. test_report_browser.py looks at one."""

import contextlib
import json
import os
import sqlite3

import pytest

import archive
from archive.report import charts, kernels
from device_agents.records import InputError
from evolve.reporting import report
from tests.archive.reported import PRICED, changed_fixture, data_in, descendants
from tests.command import kernelfarm

MOST_BYTES = 15_000_000
MANY_TASKS = """
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 199)
    INSERT INTO tasks SELECT 't' || i, 'task ' || i, '' FROM n;
    INSERT INTO runs (run, task, device, info, started_at)
    SELECT 0, t.id, device, info, started_at FROM tasks t, runs WHERE t.id LIKE 't%' AND number = 1
    """


def test_the_command_reports_a_live_campaign_without_torch_or_its_path(tmp_path):
    out, file = changed_fixture(tmp_path / "out", "PRAGMA journal_mode = WAL"), tmp_path / "r.html"
    with contextlib.closing(sqlite3.connect(out / "archive.db", isolation_level=None)) as writer:
        writer.executescript("UPDATE tasks SET name = 'stored'; BEGIN IMMEDIATE; UPDATE tasks SET name = 'not yet'")
        done = kernelfarm("report", out, "-o", file, "--json", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(done.stdout) == {"file": str(file)}
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "plotly" in imported and "torch" not in imported
    data = data_in(file)
    assert {each["title"] for each in data["page"]["subjects"]} == {"stored"}
    assert str(tmp_path) not in file.read_text() + json.dumps(data)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out", "r.html"]


def test_it_agrees_with_the_notebook(tmp_path):
    out = changed_fixture(tmp_path / "out", PRICED)
    data = data_in(report(out, tmp_path / "r.html"))
    with archive.open(out) as opened:
        elites = opened.elites()
        shown = {each["id"]: each["speedup"] for subject in data["page"]["subjects"] for each in subject["elites"]}
        assert shown == dict(zip(elites.id, elites.speedup, strict=True))
        for step in (step for id in shown for step in opened.lineage(id).itertuples()):
            record = data["kernels"][step.id]
            assert record["source"] == {"text": step.source, "cut": 0}
            assert record["gain"] == (step.gain if step.gain > 0 else None)
            assert not step.diff or step.diff.split("\n", 2)[2] == record["diff"]["text"]
        paid = opened.plot_progress("money", device=opened.summary().device).data[-1]
    assert data["charts"]["progress 0 money"]["data"][-1]["x"] == list(paid.x)


def test_only_an_earlier_report_is_replaced(tmp_path):
    out = changed_fixture(tmp_path / "out", "DELETE FROM runs")
    mine, file = tmp_path / "mine.html", report(out, tmp_path / "r.html")
    mine.write_text("<!DOCTYPE html>\n<p>mine")
    (tmp_path / "folder.html").mkdir()
    before = file.read_text()
    assert report(out, file).read_text() != before
    for target, complaint in [
        (mine, "not an earlier report"),
        (tmp_path / "folder.html", "not an earlier report"),
        (out / "archive.db", "must end in .html"),
        (tmp_path / "no" / "r.html", "there is no folder"),
        (tmp_path / f"{'r' * 300}.html", "cannot write"),
    ]:
        with pytest.raises(InputError, match=complaint):
            report(out, target)
    assert mine.read_text().endswith("mine")


def test_bad_input_is_named_and_nothing_is_written(tmp_path):
    out = changed_fixture(tmp_path / "out")
    unrelated = changed_fixture(tmp_path / "other", "UPDATE tasks SET id = 'other'", "UPDATE runs SET task = 'other'")
    for folder, options, complaint in [
        (tmp_path / "none", {}, "there is no campaign"),
        (out, {"compare": tmp_path / "none"}, "there is no campaign"),
        (out, {"compare": unrelated}, "no task in common"),
        (out, {"task": "other"}, "unknown task 'other'; choose from task"),
    ]:
        with pytest.raises(InputError, match=complaint):
            report(folder, tmp_path / "r.html", **options)
    assert not (tmp_path / "r.html").exists()


def test_a_damaged_archive_is_named(tmp_path):
    out = changed_fixture(tmp_path / "out")
    with contextlib.closing(sqlite3.connect(out / "archive.db")) as db:
        sql = "SELECT (rootpage - 1) * page_size FROM sqlite_schema, pragma_page_size WHERE name = 'forecasts'"
        (offset,) = db.execute(sql).fetchone()
    with (out / "archive.db").open("r+b") as file:
        os.pwrite(file.fileno(), b"\xff" * 100, offset)
    with pytest.raises(InputError, match=r"out/archive\.db is damaged"):
        report(out, tmp_path / "r.html")


def test_a_deep_lineage_is_cut_and_every_elite_is_kept(tmp_path):
    out = changed_fixture(tmp_path / "out", descendants(5000, "'x = ' || i", "i % 250 = 0"))
    held = data_in(report(out, tmp_path / "r.html"))["kernels"]
    assert {f"n{i}" for i in [*range(250, 5001, 250), *range(5000, 5000 - kernels.MOST_STEPS, -1)]} <= held.keys()
    assert len(held) <= kernels.MOST_OTHERS + 22


def test_huge_kernels_that_do_not_compress_leave_the_slowest_out(tmp_path):
    out = changed_fixture(tmp_path / "out", descendants(80, "hex(randomblob(iif(i = 80, 500000, 110000)))", "1"))
    file = report(out, tmp_path / "r.html")
    held = data_in(file)["kernels"]
    assert file.stat().st_size < MOST_BYTES
    assert "n79" in held and "n1" not in held
    assert not held["n80"]["diff"]["coarse"] and held["n80"]["diff"]["cut"]
    assert len(held["n80"]["source"]["text"]) + held["n80"]["source"]["cut"] == 1_000_000


def test_of_many_tasks_each_has_its_result_and_any_one_can_have_the_charts(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "MOST_FIGURES", 10)
    out = changed_fixture(tmp_path / "out", MANY_TASKS)
    page = data_in(report(out, tmp_path / "r.html"))["page"]
    assert len(page["subjects"]) == 201 > page["about"]["charted"] > 1
    page = data_in(report(out, tmp_path / "r.html", task="task 199"))["page"]
    assert ([each["title"] for each in page["subjects"]], page["about"]["charted"]) == (["task 199"], 1)
