"""`kernelfarm tune` on a device: a replayed one, but for the last test."""

import signal
from pathlib import Path

import pytest

import evolve
from tests.command import count, json_lines, kernelfarm, query, start, wait_until
from tests.replayed_device import ReplayedDevice, kernel

SPACE = (
    'PARAMS = {"COST": 9, "OTHER": 0}\nCHOICES = {"COST": [0, 1, 2, 3, 5, 7, 9], "OTHER": [0, 1, 2, 3]}\n'
    'CONSTRAINTS = ["COST + OTHER >= 2"]'
)


@pytest.fixture
def template(tmp_path):
    (tmp_path / "mine.py").write_text(kernel(3, extra=SPACE))
    return tmp_path / "mine.py"


def tune(task, template, replayed, **options):
    return evolve.tune(task, template, config=replayed.config, quiet=True, **{"seed": 0} | options)


def test_only_allowed_points_of_the_template_are_measured_and_each_once(task, template, replayed):
    done = kernelfarm("tune", task, template, "--budget", 14, "--repeats", 2, "--json", "--config", replayed.config)
    assert done.returncode == 0 and "No model" not in done.stderr
    lines = json_lines(done.stdout)
    assert len(lines) == 2
    for line in lines:
        points = [(step["params"]["COST"], step["params"]["OTHER"]) for step in line["trace"]]
        assert points[0] == (9, 0) and len(set(points)) == len(points) == 14 and min(map(sum, points)) >= 2
        assert [step["time_ms"] for step in line["trace"]] == [3 + cost for cost, _ in points]
        assert line["best"]["time_ms"] == 3 + min(points)[0] == pytest.approx(12 / line["speedup"]["eager"])
    screened = [job.candidate.source for job in replayed.jobs if job.depth == "screen"]
    assert len(screened) == 28 and replayed.seed not in screened


def test_it_resumes_toward_the_same_budget_and_ends_with_the_space(task, template, replayed, out):
    [first] = tune(task, template, replayed, budget=5, out=out)
    jobs = len(replayed.jobs)
    assert tune(task, template, replayed, budget=5, out=out) == [first] and len(replayed.jobs) == jobs
    [whole] = tune(task, template, replayed, budget=500, out=out)
    assert whole.trace[:5] == first.trace and len(whole.trace) == 25
    chosen = f'{{"COST": 0, "OTHER": {whole.best.params["OTHER"]}}}'
    assert (out / "tuned.py").read_text() == template.read_text().replace('{"COST": 9, "OTHER": 0}', chosen)
    assert evolve.status(out).best.latency_ms == 3


def test_an_edited_template_starts_afresh_in_the_same_folder(task, template, replayed, out):
    tune(task, template, replayed, budget=4, out=out)
    template.write_text(kernel(30, extra=SPACE))
    [edited] = tune(task, template, replayed, budget=4, out=out)
    assert len(edited.trace) == 4 and min(step.time_ms for step in edited.trace) >= 30
    assert edited.best.time_ms >= 30


def test_a_template_that_is_slower_than_the_baseline_still_has_a_best(task, template, replayed):
    template.write_text(kernel(50, extra=SPACE))
    [found] = tune(task, template, replayed, budget=25)
    assert found.best.time_ms <= 51 and found.speedup["compile"] < 1


def test_a_declared_point_that_breaks_a_constraint_is_not_run(task, template, replayed):
    template.write_text(kernel(3, extra=SPACE.replace('"COST": 9,', '"COST": 0,')))
    [found] = tune(task, template, replayed, budget=3)
    assert len(found.trace) == 3 and all(sum(step.params.values()) >= 2 for step in found.trace)


def test_when_every_point_fails_it_says_why(task, template, replayed):
    template.write_text(kernel(3, extra=SPACE + "\nFAILS = 'wrong_result'"))
    done = kernelfarm("tune", task, template, "--budget", 3, "--config", replayed.config)
    assert done.returncode == 1 and done.stdout.count(" failed ") == 3 and "wrong_result" in done.stdout


@pytest.mark.parametrize("prior", ["campaign", "recording"])
def test_another_device_shows_where_to_start(task, template, replayed, tmp_path, prior):
    if prior == "campaign":
        with ReplayedDevice(tmp_path, kind="other", name="other") as other:
            tune(task, template, other, budget=25, out=tmp_path / prior)
        replayed.configure()
    else:
        rows = (f"{cost},{other},ok,{1 + cost}\n" for cost in (0, 1, 2, 3, 5, 7, 9) for other in range(4))
        (tmp_path / prior).write_text("cost,other,status,time_ms\n" + "".join(rows))
    [found] = tune(task, template, replayed, budget=2, prior=tmp_path / prior)
    assert found.best.time_ms == 3


def test_an_interrupt_prints_what_was_measured(task, template, replayed, out):
    replayed.delay_s = 0.2
    process = start("tune", task, template, "--out", out, "--repeats", 3, "--json", "--config", replayed.config)
    wait_until(lambda: count(out, "attempts") >= 3)
    process.send_signal(signal.SIGINT)
    [line] = json_lines(process.communicate(timeout=60)[0])
    assert len(line["trace"]) == count(out, "attempts") - 1 >= 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"candidate": None}, "needs a TASK and a CANDIDATE"),
        ({"candidate": "plain.py"}, "plain.py cannot be tuned, as it declares no PARAMS"),
        ({"replay": "x.csv"}, "takes no TASK"),
        ({"budget": 0}, "--budget must be"),
        ({"repeats": -1}, "--repeats must be"),
        ({"prior": "missing.csv"}, "prior missing.csv does not exist"),
        ({"prior": "."}, "there is no campaign at"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(task, template, replayed, out, arguments, cause):
    Path("plain.py").write_text(kernel(3))
    with pytest.raises(evolve.InputError, match=cause):
        evolve.tune(**{"task": task, "candidate": template, "out": out, "config": replayed.config} | arguments)
    assert not replayed.jobs and not out.exists()


@pytest.mark.slow
def test_a_real_template_is_tuned_on_the_processor(task, template, out):
    space = 'PARAMS = {"STEP": 1}\nCHOICES = {"STEP": [1, 2]}'  # a step of 2 leaves half of the output unwritten
    source = kernel(0, extra=space).replace("i++", "i += STEP").replace('""")', '""", defines=PARAMS)')
    template.write_text(source)
    [found] = evolve.tune(task, template, out=out, quiet=True)
    assert [(step.params, step.time_ms is None) for step in found.trace] == [({"STEP": 1}, False), ({"STEP": 2}, True)]
    assert found.best == found.trace[0] and query(out, "SELECT 1 FROM proposals WHERE mutator = 'inductor'") == []
