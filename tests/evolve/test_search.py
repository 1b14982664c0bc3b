"""The loop, on a replayed device behind real gRPC, with a scripted LLM behind real litellm."""

import dataclasses
import itertools
import random
import signal
import sqlite3
import threading
import time

import pytest

import archive
import evolve
from archive.records import Call, Question
from archive.writer import Writer
from device_agents.records import Depth, InfrastructureError, Ratio
from evolve.tasks import load_task
from tests.command import count, fenced, json_lines, kernelfarm, query, start, wait_until
from tests.replayed_device import ReplayedDevice, kernel
from tests.scripted_llm import ScriptedLLM


def run(task, out, replayed, llm=None, **options):
    model = {"model": "openai/scripted", "api_base": llm.url} if llm else {}
    return evolve.run(task, out, config=replayed.config, quiet=True, **model, **options)


def ever_new(ms=20):
    numbers = itertools.count()
    return lambda operation, messages: fenced(kernel(ms, extra=f"NUMBER = {next(numbers)}"))


def starts(folder, *sources):
    paths = [folder / f"start{index}.py" for index in range(len(sources))]
    for path, source in zip(paths, sources, strict=True):
        path.write_text(source)
    return paths


def test_with_no_key_parameters_are_tuned_and_every_count_adds_up(task, out, replayed):
    summary = run(task, out, replayed, budget=60, seed=1)
    with archive.open(out) as opened:
        attempts, elites = opened.attempts(), opened.elites()
    assert (summary.evaluations, summary.accepted, summary.llm_calls) == (60, 60, 0)
    assert len(attempts) == attempts.source.nunique() == 60
    assert {parent for parents in attempts.parents for parent in parents} <= set(attempts.id)
    assert (summary.best.latency_ms, summary.best.confirmed) == (5, True)
    assert summary.best.speedup == pytest.approx({"eager": 2.4, "compile": 2.0})
    assert len(elites) == summary.cells
    assert elites.id[0] == summary.best.id
    assert "baseline" not in set(elites.mutator)
    assert evolve.status(out) == summary
    assert summary.stopped == "the budget of 60 candidates is spent"


def test_the_budget_is_a_total_across_runs(task, out, replayed):
    assert run(task, out, replayed, budget=5).evaluations == 5
    jobs = len(replayed.jobs)
    assert run(task, out, replayed, budget=5).evaluations == 5
    assert len(replayed.jobs) == jobs
    assert run(task, out, replayed, budget=8).evaluations == 8


def test_a_search_with_nothing_left_says_so_and_wraps_the_baseline(task, out, replayed):
    replayed.seed = None
    summary = run(task, out, replayed, budget=50)
    assert (summary.evaluations, summary.cells, summary.best.mutator) == (1, 0, "baseline")
    assert "has been tried" in summary.stopped
    assert "Nothing beat the baseline, so this file wraps it: torch.compile" in (out / "best.py").read_text()


def test_the_time_limit_stops_it(task, out, replayed):
    replayed.delay_s = 0.05
    assert run(task, out, replayed, time="2s").stopped == "the time limit of 2 s was reached"


def test_each_kind_of_device_has_its_own_grid(task, out, replayed):
    first = run(task, out, replayed, budget=2)
    replayed.__exit__()
    replayed.kind = "another"
    replayed.__enter__()
    second = run(task, out, replayed, budget=4)
    assert first.best.id != second.best.id
    assert query(out, "SELECT device FROM elites ORDER BY device") == [("another",), ("replayed",)]


@pytest.mark.parametrize(
    ("challenger", "outcome"),
    [
        (kernel(8, extra="MS_SCREEN = 1"), "ok"),  # a lucky screen
        (kernel(5.95), "ok"),  # a gain within the noise
        (kernel(1, extra="FAILS_CONFIRM = 'memory_error'"), "memory_error"),
        (kernel(1, extra="MS_CONFIRM = 11"), "ok"),
        (kernel(1, extra="MS_CONFIRM = 9.98"), "ok"),
        (kernel(1, extra="FAILS = 'wrong_result'"), "wrong_result"),
    ],
    ids=["lucky", "noise", "unsafe", "slow when confirmed", "a tie when confirmed", "wrong"],
)
def test_only_evidence_unseats_the_best(task, out, replayed, tmp_path, challenger, outcome):
    replayed.seed = None
    holder, newcomer = starts(tmp_path, kernel(6), challenger)
    run(task, out, replayed, budget=2, start=holder)
    summary = run(task, out, replayed, budget=3, start=newcomer)
    assert query(out, "SELECT reason FROM attempts WHERE note = 'start1.py'") == [(outcome,)]
    assert summary.best.latency_ms == 6
    assert "MS = 6\n" in (out / "best.py").read_text()
    assert query(out, "SELECT count(*) FROM elites WHERE NOT accepted") == [(0,)]


def test_a_kernel_that_a_false_best_kept_out_wins_in_the_end(task, out, replayed, tmp_path):
    replayed.seed = None
    false, true = starts(tmp_path, kernel(2, extra="FAILS_CONFIRM = 'memory_error'"), kernel(4))
    best = run(task, out, replayed, budget=3, start=[false, true]).best
    assert (best.latency_ms, best.confirmed) == (4, True)


def test_a_fault_of_the_agent_loses_no_candidate(task, out, replayed):
    working = replayed.evaluate

    def full_disk(job):
        if "load_cpp" in job.candidate.source:
            raise OSError("No space left on device")
        return working(job)

    replayed.evaluate = full_disk
    with pytest.raises(InfrastructureError, match="tries them again"):
        run(task, out, replayed, budget=2)
    assert count(out, "attempts") == 1
    replayed.evaluate = working
    assert run(task, out, replayed, budget=2).best.mutator == "inductor"


def test_a_kernel_that_lost_on_a_busy_machine_gets_a_rematch(task, out, replayed):
    replayed.busy = True
    assert run(task, out, replayed, budget=2).best.mutator == "baseline"
    replayed.busy = False
    best = run(task, out, replayed, budget=2).best
    assert (best.mutator, best.confirmed) == ("inductor", True)


def test_a_race_too_noisy_to_decide_is_run_again(task, out, replayed):
    answer = replayed.evaluate

    def evaluate(job):
        m = answer(job)
        if job.rivals and job.depth is Depth.FULL and sum(bool(j.rivals) for j in replayed.jobs) == 2:
            wild = Ratio(0.9, 0.3, 3.0)
            return dataclasses.replace(m, speedup=dict.fromkeys(m.speedup, wild), versus=dict.fromkeys(m.versus, wild))
        return m

    replayed.evaluate = evaluate
    assert run(task, out, replayed, budget=2).best.mutator == "inductor"


def test_starters_are_judged_alone_until_one_wins(task, out, replayed):
    starters = [kernel(3, extra="FAILS = 'wrong_result'"), kernel(2)]
    replayed.starters = lambda task: {"seeds": [("a family", each) for each in starters], "why_not": ""}
    replayed.delay_s = 0.05
    best = run(task, out, replayed, budget=4).best
    assert (best.mutator, best.confirmed) == ("starter", True)
    order = [job.candidate.source for job in replayed.jobs if job.rivals]
    assert order[:4] == [starters[0], starters[1], starters[1], replayed.seed]


def test_a_change_to_comments_is_a_duplicate_and_spends_no_budget(task, out, replayed):
    replayed.seed = kernel(9)
    replies = (
        fenced(f"# thought {n}\n" + kernel(9).replace("    for (", f"    // {n}\n    for (")) for n in range(999)
    )
    with ScriptedLLM(lambda operation, messages: next(replies)) as llm:
        summary = run(task, out, replayed, llm, budget=30)
    assert summary.unjudged == {"duplicate": summary.llm_calls}
    assert summary.evaluations < 5
    assert "held nothing new" in summary.stopped


def test_a_missed_edit_is_stored_and_the_model_is_told_what_missed(task, out, replayed):
    replayed.seed = kernel(9)
    replayed.configure("llm: {concurrency: 1, forecast: false}")
    miss = "<<<<<<< SEARCH\nthis line is not there\n=======\nMS = 1\n>>>>>>> REPLACE"
    with ScriptedLLM(lambda operation, messages: fenced(kernel(2)) if operation == "retry" else miss) as llm:
        summary = run(task, out, replayed, llm, budget=4)
    assert summary.best.latency_ms == 2
    assert query(out, "SELECT reply FROM llm_calls ORDER BY number")[0] == (miss,)
    assert summary.unjudged["unparsable"] >= 1
    assert "this line is not there" in llm.requests[1]["messages"][-1]["content"]


def test_an_outage_spends_no_budget_and_is_not_a_success(task, out, replayed):
    with ScriptedLLM(lambda operation, messages: 503) as llm, pytest.raises(InfrastructureError, match="not answering"):
        run(task, out, replayed, llm, budget=100, time=8)
    assert count(out, "attempts") <= 3
    assert (out / "best.py").exists()


def test_several_calls_are_in_flight(task, out, replayed):
    replayed.configure("llm: {concurrency: 3, forecast: false}")
    together, arrivals, answer = threading.Barrier(3), itertools.count(), ever_new()

    def script(operation, messages):
        if next(arrivals) < 3:
            together.wait(30)
        return answer(operation, messages)

    with ScriptedLLM(script) as llm:
        summary = run(task, out, replayed, llm, budget=8)
    assert summary.llm_calls == count(out, "attempts WHERE mutator IN ('mutation', 'crossover')") >= 3


def test_a_stored_reply_is_read_on_resume_and_not_asked_for_again(task, out, replayed):
    first = run(task, out, replayed, budget=2)
    writer = Writer(out / "archive.db", {})
    store = writer.store(load_task(task), replayed.device(), replayed.describe(None))
    store.dialogue.record(Call(Question("mutate", "mutation", (first.best.id,), [], "cpp"), "m", fenced(kernel(1))))
    writer.close("killed")
    with ScriptedLLM(ever_new()) as llm:
        summary = run(task, out, replayed, llm, budget=3)
    assert (summary.best.latency_ms, llm.requests) == (1, [])


def test_sigkill_at_any_moment_loses_nothing(task, out, replayed):
    replayed.delay_s = 0.03
    command = ("run", task, "--out", out, "--config", replayed.config, "--budget", 120, "--json")
    seen, rng = set(), random.Random(0)
    for _ in range(4):
        process = start(*command)
        wait_until(lambda seen=seen: count(out, "attempts") > len(seen))
        time.sleep(rng.uniform(0, 0.2))
        process.kill()
        process.communicate()
        now = set(query(out, "SELECT id, latency_ms FROM attempts"))
        assert seen <= now
        seen = now
    (summary,) = json_lines(kernelfarm(*command).stdout)
    assert seen <= set(query(out, "SELECT id, latency_ms FROM attempts"))
    assert query(out, "SELECT count(*), count(DISTINCT source) FROM attempts") == [(summary["evaluations"], 120)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_live_run_can_be_read_is_not_run_twice_and_stops_cleanly(task, out, replayed, number):
    replayed.delay_s = 0.1
    command = ("run", task, "--out", out, "--config", replayed.config, "--time", "5m", "--json")
    process = start(*command)
    wait_until(lambda: count(out, "attempts") >= 3)
    assert json_lines(kernelfarm("status", out, "--json").stdout)[0]["stopped"] is None
    second = kernelfarm(*command)
    assert (second.returncode, "already running" in second.stderr) == (2, True)
    process.send_signal(number)
    stdout, stderr = process.communicate()
    assert (process.returncode, "Traceback" in stderr) == (0, False)
    assert json_lines(stdout)[0]["stopped"].startswith("interrupted")
    assert json_lines(stdout)[0]["evaluations"] == count(out, "attempts")


def test_an_agent_that_goes_away_and_comes_back_blames_no_kernel(task, out, tmp_path, replayed):
    replayed.delay_s = 0.05
    process = start("run", task, "--out", out, "--config", replayed.config, "--budget", 40, "--json")
    wait_until(lambda: count(out, "attempts") >= 5)
    replayed.__exit__()
    time.sleep(1)
    replayed.__enter__()
    assert json_lines(process.communicate()[0])[0]["outcomes"] == {"ok": 40}


def test_an_agent_that_comes_back_with_another_token_ends_the_run(task, out, replayed):
    replayed.configure("lease: 1s")
    replayed.delay_s = 0.05
    process = start("run", task, "--out", out, "--config", replayed.config, "--budget", 400)
    wait_until(lambda: count(out, "attempts") >= 3)
    replayed.__exit__()
    replayed.token = "another"
    replayed.__enter__()
    assert ("the token is wrong" in process.communicate()[1], process.returncode) == (True, 3)


def test_agents_that_refuse_the_token_end_the_command_at_once(task, out, tmp_path):
    with ReplayedDevice(tmp_path) as device:
        (tmp_path / "lab.token").write_text("another")
        done = kernelfarm("run", task, "--out", out, "--config", device.config)
    assert (done.returncode, "the token is wrong" in done.stderr, device.jobs) == (3, True, [])
    assert not out.exists()


def test_a_reader_cannot_write(task, out, replayed):
    run(task, out, replayed, budget=2)
    with archive.open(out / "archive.db") as opened, pytest.raises(sqlite3.OperationalError, match="readonly"):
        opened._db.execute("DELETE FROM proposals")
