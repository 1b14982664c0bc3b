"""`bench`: the suite file, the table, and resuming. The device is replayed, except in the last test."""

import contextlib
import json
import math
import signal
import sqlite3
from pathlib import Path

import pytest
from typer.testing import CliRunner

import evolve
from device_agents.constants import constants
from device_agents.records import InfrastructureError, InputError, Ratio
from evolve.bench import table
from evolve.bench.row import Outcome, Row
from evolve.bench.suite import chosen, read_suite, tasks_folder
from evolve.cli import app
from tests.command import count, json_lines, kernelfarm, start, wait_until
from tests.evolve.conftest import TUNABLE
from tests.replayed_device import TASK, ReplayedDevice, kernel, listing

PLAIN = '[\n{"task": "level1/a.py", "set": {"size": "64", "shape": "(2, 3)"}}\n]'
FAST, SLOW, WRONG, REFUSED, FREE = range(101, 106)  # sizes, by which the device tells tasks apart


class Device(ReplayedDevice):
    broken = short_of_memory = False

    def describe(self, task):
        if self.short_of_memory:
            raise InputError("it does not fit in memory")
        if constants(task.source)["size"] == REFUSED:
            raise InputError("the reference does not run: [red]no[/red] | way")
        return super().describe(task)

    def seeds(self, task):
        ms, extra = {SLOW: (20, ""), WRONG: (5, "FAILS_RACE = 'wrong_result'"), FREE: (0.5, "")}.get(
            constants(task.source)["size"], (4, "MS_RACE = 5")
        )
        return super().seeds(task) | ({} if self.seed else {"seeds": [("replayed seed", kernel(ms, extra=extra))]})

    def line_up(self, job):
        if self.broken:
            raise InfrastructureError("the device is unwell")
        return super().line_up(job)


@pytest.fixture(autouse=True)
def checkout(tmp_path):
    folder = tmp_path / "checkout" / "KernelBench" / "level1"
    folder.mkdir(parents=True)
    (folder / "a.py").write_text(f"{TASK}\nshape = (1,)\n")


@pytest.fixture
def device(tmp_path):
    with Device(tmp_path) as device:
        device.configure("lease: 1s\nsurrogate: {learned: false}\n")
        yield device


def suite(*sizes, more=()):
    entries = [{"task": "level1/a.py", "set": {"size": size}} for size in sizes]
    Path("suite.json").write_text(json.dumps([*entries, *more]))


def arguments(*flags):
    return ["bench", "suite.json", "--tasks", "checkout", "--config", "replayed.yaml", *flags]


def bench(*flags, budget=2):
    """The rows and the summary."""
    done = CliRunner().invoke(app, arguments("--json", "--budget", str(budget), *flags), catch_exceptions=False)
    *rows, last = json_lines(done.stdout)
    assert json.loads(Path("runs/suite/table.json").read_text()) == {"rows": rows} | last
    return rows, last["summary"]


def loaded(data):
    Path("suite.json").write_bytes(data)
    entries = read_suite(Path("suite.json"))
    return [(each.name, each.load(tasks_folder(Path("checkout"), entries))) for each in entries]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        rb'[{" Task ": " .\\level1\\a.py ", "SET": {"SIZE ": " 64 ", "shape": "( 2,3 )"}}]',
        b'[{"set": {"shape": [2, 3], "size": 64}, "task": "level1/a.py"}]',
    ],
)
def test_a_suite_reads_the_same_however_it_was_saved(data):
    assert loaded(data) == loaded(PLAIN.encode())
    assert constants(loaded(data)[0][1].source) == {"size": 64, "shape": (2, 3)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"task": "a.py"},\n]', r"line \d, column \d+: not JSON: .*comma"),
        ("// mine\n[]", "line 1, column 1: not JSON: it allows no comments"),
        (r'[{"task": "level1\a.py"}]', "write a path with /"),
        (r'[{"task": "level1\tanh.py"}]', "entry 1: .* control character"),
        ("[]", "one or more entries"),
        ('{"task": "a.py"}', "must be a list"),
        ('["a.py"]', "entry 1 must be an object"),
        ('[{"task": "a.py"}, {"task": "b.py", "sets": {}}]', 'entry 2: unknown key "sets"; did you mean "set"'),
        ('[{"set": {}}]', 'entry 1 needs "task"'),
        ('[{"task": "a.py", "Task": "b.py"}]', '"task" is given twice'),
        ('[{"task": "a.py", "set": ["n=1"]}]', '"set" must be an object'),
        ('[{"task": "a.py", "set": {"n": "2 * k"}}]', "entry 1: set n: expected a Python literal"),
        ('[{"task": "a.py", "set": {"n": "1"}}, {"task": "./a.py", "set": {"n": 1}}]', "entry 2: .* also entry 1"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * 2_000_000, "over the limit", id="large"),
    ],
)
def test_a_bad_suite_is_refused_with_its_place(text, message):
    with pytest.raises(InputError, match=message):
        loaded(text.encode())


def test_tasks_are_chosen_by_text_and_by_stride():
    entries = read_suite(Path(__file__).parents[2] / "benchmarks" / "cpu-24.json")
    assert [each.name for each in chosen(entries, ["LEVEL1\\23_", "cumsum"])] == [
        "level1/23_Softmax",
        "level1/89_cumsum",
    ]
    assert chosen(entries, [], 12) == [entries[0], entries[12]]
    with pytest.raises(InputError, match='no task has "nothing"'):
        chosen(entries, ["nothing"])
    with pytest.raises(InputError, match="holds none of the suite's tasks"):
        tasks_folder(Path("checkout"), entries)


def test_every_task_stays_in_the_table_and_the_means(device):
    suite(FAST, SLOW, WRONG, REFUSED, FREE, more=[{"task": "level1/gone.py"}])
    rows, summary = bench()
    fast, slow, wrong, refused, free, gone = rows
    assert [row["outcome"] for row in rows] == ["kernel", "fallback", "failed", "failed", "kernel", "failed"]
    # The search saw it at 4 ms.
    assert fast["speedup"] == {"baseline": 2.0, "eager": 2.4, "compile": 2.0, "max_autotune": 1.6, "seed": 1.0}
    assert fast["interval"]["baseline"] == pytest.approx([1.98, 2.02])
    assert (fast["task"], fast["found_by"], fast["evaluations"]) == ("level1/a (size=101)", "replayed seed", 2)
    assert 0 < fast["first_win_s"] <= fast["seconds"]
    assert evolve.status(Path("runs/suite", fast["campaign"])).best.id == fast["best"]
    assert (slow["interval"]["baseline"], slow["speedup"]["seed"], slow["first_win_s"]) == ([1, 1], 2, None)
    assert "wrong_result" in wrong["cause"] and "does not run" in refused["cause"] and "not exist" in gone["cause"]
    assert "roofline" in free["algebra"] and not fast["algebra"]
    assert summary["headline"]["geomean"]["baseline"] == pytest.approx(2 ** (1 / 5))
    assert summary["all"]["geomean"]["baseline"] == pytest.approx(40 ** (1 / 6))
    assert [summary["headline"]["fast_p"]["baseline"][p] for p in ("1", "1.5", "2")] == [0.2, 0.2, 0]

    device.config.write_text(device.config.read_text().replace(device.address, "unix:no-agent-is-here"))
    assert bench() == (rows, summary)
    markdown = CliRunner().invoke(app, arguments("--markdown", "--budget", "2")).stdout
    assert markdown == Path("runs/suite/table.md").read_text()
    assert r"\[red\]no\[/red\] \| way" in markdown
    assert "[red]no[/red] | way" in CliRunner().invoke(app, arguments("--budget", "2")).stdout


def test_only_what_has_changed_is_done_again(device):
    device.seed = kernel(5, extra=TUNABLE)
    suite(FAST)
    (first,), _ = bench("--no-max-autotune")
    assert "max_autotune" not in first["speedup"]

    (longer,), _ = bench("--no-max-autotune", budget=4)
    assert (longer["evaluations"], len(device.races)) == (4, 2) and longer["seconds"] > first["seconds"]

    with contextlib.closing(sqlite3.connect(Path("runs/suite", first["campaign"], "archive.db"))) as db, db:
        db.execute("UPDATE proposals SET mutator = 'starter', note = 'algebra: folded' WHERE mutator = 'inductor'")
    judged = len(device.jobs)
    (raced,), summary = bench(budget=4)
    assert (len(device.jobs), raced["seconds"]) == (judged, longer["seconds"])
    assert {"max_autotune", "starter"} <= raced["speedup"].keys()
    assert (raced["algebra"], summary["headline"]["tasks"]) == ("algebra: folded", 0)

    suite(FAST + 10)
    (resized,), _ = bench()
    assert resized["campaign"] != first["campaign"] and resized["evaluations"] == 2


def test_a_fault_of_ours_is_not_the_tasks(device):
    suite(FAST)
    device.broken = True
    with pytest.raises(InfrastructureError, match="unwell"):
        bench()
    kept = json.loads(Path("runs/suite/table.json").read_text())
    assert (kept["rows"][0]["outcome"], kept["summary"]["all"]["tasks"]) == ("pending", 0)
    device.broken, judged = False, len(device.jobs)
    assert bench()[0][0]["outcome"] == "kernel"
    assert len(device.jobs) == judged


def test_a_passing_refusal_leaves_a_finished_row(device):
    suite(FAST)
    (row,), _ = bench()
    device.short_of_memory = True
    with pytest.raises(InfrastructureError, match="does not fit"):
        bench(budget=3)
    assert json.loads(Path("runs/suite/table.json").read_text())["rows"] == [row]


def test_bad_usage_is_not_the_tasks_either(device, tmp_path):
    suite(FAST)
    with pytest.raises(InputError, match="do not run on"):
        bench("--language", "cuda")
    with Device(tmp_path, kind="other", name="other") as other:
        device.config.write_text(listing(device, other))
        with pytest.raises(InputError, match="one kind of device"):
            bench()
        assert bench("--device", "other")[0][0]["device"] == "other"
        with pytest.raises(InputError, match="holds figures for other"):
            bench("--device", "replayed", budget=3)
    suite(4099, more=[{"task": "level1/a.py"}])
    with pytest.raises(InputError, match=r"entry 2: .* the same task"):
        bench()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_task_that_was_cut_short_gets_what_is_left_of_its_time(device, ending):
    device.seed, device.delay_s = kernel(5, extra=TUNABLE), 0.05
    suite(FAST, FAST + 10)
    with start(*arguments("--json", "--time", "10m")) as process:
        try:
            wait_until(lambda: any(count(each, "attempts") >= 4 for each in Path("runs/suite").glob("a-*")))
        finally:
            process.send_signal(ending)
        printed, _ = process.communicate()
    if ending == signal.SIGINT:
        assert (process.returncode, json_lines(printed)[-1]["summary"]["outcomes"]["pending"]) == (0, 2)
    (folder,) = Path("runs/suite").glob("a-*")
    before = count(folder, "attempts")
    (row,), _ = bench("--time", "10m", "--only", f"size={FAST}", budget=before + 1)
    assert (row["outcome"], row["evaluations"]) == ("kernel", before + 1)
    with contextlib.closing(sqlite3.connect(folder / "archive.db")) as db:
        limits = [json.loads(text)["search"]["time"] for (text,) in db.execute("SELECT settings FROM runs")]
    assert limits[0] == 600 > limits[1]


def test_a_mode_that_fails_is_shown_and_left_out_of_its_mean():
    two = Ratio(2.0, 1.9, 2.1)
    rows = [
        Row("a", Outcome.KERNEL, speedup={"baseline": two, "max_autotune": two}),
        Row("b", Outcome.LIBRARY, speedup={"baseline": two}, notes=("max-autotune fails on this task: why",)),
    ]
    text = table.as_markdown(rows)
    assert "| fails |" in text and "2.00x (1.90-2.10), of 1" in text and "1 with a kernel, 1 library-only" in text


@pytest.mark.slow
def test_a_real_suite():
    suite(65_539)
    done = kernelfarm("bench", "suite.json", "--tasks", "checkout", "--budget", 3, "--json")
    assert done.returncode == 0, done.stderr
    row, last = json_lines(done.stdout)
    assert row["outcome"] in ("kernel", "library-only", "fallback"), row
    assert {"baseline", "eager", "compile", "max_autotune", "seed"} <= row["speedup"].keys()
    assert all(0 < low <= high < math.inf for low, high in row["interval"].values())
    assert last["summary"]["all"]["geomean"] == pytest.approx(row["speedup"])
