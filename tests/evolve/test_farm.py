"""Several replayed devices behind real gRPC, and a scripted LLM: the pool, migration, ports and many tasks."""

import collections
import contextlib
import dataclasses
import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import archive
import evolve
from device_agents.embedding import with_loaders
from device_agents.languages import languages_in
from device_agents.records import Candidate, InfrastructureError, InputError, Measurement, Reason
from evolve.shares import level_up
from tests.command import count, fenced, json_lines, kernelfarm, query, wait_until
from tests.evolve.conftest import TUNABLE
from tests.replayed_device import TASK, ReplayedDevice, in_language, kernel, listing, stated
from tests.scripted_llm import ScriptedLLM, error

SEED = kernel(5, extra=TUNABLE)
CONFIG = Path("lab.yaml")


@pytest.fixture
def agent(tmp_path):
    """Starts one more, and lists all so far unless told not to."""
    listed, numbers = [], itertools.count()
    with contextlib.ExitStack() as stack:

        def start(list_it=True, **options):
            device = stack.enter_context(ReplayedDevice(tmp_path, name=f"agent{next(numbers)}", **options))
            listed.extend([device] * list_it)
            CONFIG.write_text(listing(*listed) + "lease: 3s\n")
            return device

        yield start


@pytest.fixture
def background():
    with ThreadPoolExecutor(1) as thread:
        yield lambda *arguments, **options: thread.submit(run, *arguments, **options)


def run(task, out, llm=None, **options):
    model = {"model": "openai/scripted", "api_base": llm.url} if llm else {}
    return evolve.run(task, out, config=CONFIG, quiet=True, **{"time": 80} | model | options)


def start_file(source, name="start.py"):
    Path(name).write_text(source)
    return name


def assert_counted_once(out, summary, budget):
    assert summary.outcomes == {"ok": budget}
    assert query(out, "SELECT count(*), count(DISTINCT task || device || source) FROM attempts") == [(budget, budget)]
    assert set(summary.unjudged) <= {"pending", "skipped"}


def test_agents_of_one_kind_share_the_work_and_one_grid(task, out, agent):
    devices = [agent(seed=SEED, delay_s=0.02) for _ in range(3)]
    summary = run(task, out, budget=60)
    assert_counted_once(out, summary, 60)
    assert all(device.jobs for device in devices)
    assert (len(summary.results), (out / "kernels").exists()) == (1, False)


def test_each_kind_has_its_own_best_and_winners_migrate(task, out, agent):
    agent(kind="first", seed=kernel(3, extra="MS_ON_second = 4"))
    second = agent(kind="second", seed=kernel(8, extra="MS_ON_first = 2"))
    summary = run(task, out, budget=50)
    found = [(r.device, r.best.mutator, r.best.latency_ms, r.best.confirmed) for r in summary.results]
    assert found == [("first", "migration", 2, True), ("second", "migration", 4, True)]
    assert summary == evolve.status(out)
    with archive.open(out) as opened:
        attempts = opened.attempts().set_index("id")
    for migrant in attempts.query("mutator == 'migration'").itertuples():
        parent = attempts.loc[migrant.parents[0]]
        assert (parent.device != migrant.device, parent.source) == (True, migrant.source)
    judged_there = set(attempts.query("device == 'second'").source)
    assert {rival.source for job in second.jobs for rival in job.rivals.values()} <= judged_there
    assert (out / "best.py").read_text() == (out / "kernels/double_relu/first.py").read_text()
    exported = evolve.export(out, "second.py", device="SECOND").read_text()
    assert summary.results[1].best.id in (out / "kernels/double_relu/second.py").read_text()
    assert summary.results[1].best.id in exported and summary.results[0].best.id not in exported
    assert all(each.best.id in evolve.export(out, "both.py").read_text() for each in summary.results)
    with pytest.raises(InputError, match="first; second"):
        evolve.export(out, "none.py", device="third")
    assert re.search(r"second +\d C\+\+ +\d+ +4 +3.00x +2.50x", kernelfarm("status", out).stdout)


def test_winners_of_an_earlier_run_migrate_to_a_new_device(task, out, agent):
    agent(kind="laptop", seed=kernel(3))
    run(task, out, budget=2)
    CONFIG.write_text(listing(agent(kind="server")))
    summary = run(task, out, budget=4)
    assert (summary.device, summary.best.mutator, summary.best.latency_ms) == ("server", "migration", 3)


def test_a_port_carries_a_winner_from_cuda_to_hip_to_sycl(task, out, agent):
    for kind, backend, language in (("green", "cuda", "cuda"), ("red", "rocm", "hip"), ("blue", "xpu", "sycl")):
        agent(kind=kind, backend=backend, languages=(language,), delay_s=0.02)
    steps, numbers = {("CUDA", "HIP"): "hip", ("HIP", "SYCL"): "sycl"}, itertools.count()

    def script(operation, messages):
        text = messages[-1]["content"]
        if found := re.search(r"This (\w+) kernel.*Carry it into (\w+)", text, re.DOTALL):
            language = steps.get(found.groups())
            if language:
                return fenced(in_language(language, stated(text, "MS")))
            return fenced(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])  # not ported at all
        return fenced(in_language("", 30, f"N = {next(numbers)}").replace("from device_agents.native import load_", ""))

    CONFIG.write_text(CONFIG.read_text() + "llm: {forecast: false}")
    with ScriptedLLM(script) as llm:
        run(task, out, llm, budget=40, start=start_file(in_language("cuda", 2)))
    with archive.open(out) as opened:
        attempts, elites = opened.attempts().set_index("id"), opened.elites().set_index("language")
    assert dict(elites.device) == {"cuda": "green", "hip": "red", "sycl": "blue"}
    assert (elites.mutator["sycl"], elites.parents["sycl"]) == ("port", (elites.id["hip"],))
    assert attempts.loc[elites.parents["hip"][0]].mutator == "start"
    assert not query(out, "SELECT * FROM proposals WHERE state = 'unparsable' AND message NOT LIKE '%write it in%'")
    assert "load_sycl" in evolve.export(out, "k.py", language="SYCL").read_text()


def test_work_goes_by_language_and_each_language_has_elites(task, out, agent):
    plain = agent(seed=kernel(5), delay_s=0.01)
    other = agent(languages=("opencl",), delay_s=0.01)
    summary = run(task, out, budget=30, start=start_file(in_language("opencl", 6, TUNABLE)))
    for device in (plain, other):
        sources = [each.source for job in device.jobs for each in (job.candidate, *job.rivals.values())]
        assert {name for source in sources for name in languages_in(source)} == set(device.languages)
    assert set(summary.results[0].elites) == {"cpp", "opencl"}
    assert (summary.best.language, summary.best.latency_ms) == ("cpp", 5)


@pytest.mark.parametrize(("ms", "winner"), [(4.9, "cpp"), (4, "opencl")])
def test_kernels_that_no_agent_can_race_are_compared_through_the_baseline(task, out, agent, ms, winner):
    agent(seed=kernel(5))
    agent(languages=("opencl",))
    run(task, out, budget=2, language="cpp")
    assert run(task, out, budget=3, start=start_file(in_language("opencl", ms))).best.language == winner


def test_a_language_that_no_device_runs_is_refused(task, out, agent):
    agent()
    with pytest.raises(InputError, match="CUDA kernels do not run on replayed"):
        run(task, out, language="cpp,cuda")
    with pytest.raises(InputError, match="--language opencl"):
        run(task, out, start=start_file(in_language("opencl", 1)))
    assert not out.exists()


def test_agents_join_and_leave_as_the_file_changes(task, out, agent, background):
    first = agent(seed=SEED, delay_s=0.05)
    running = background(task, out, budget=400)
    wait_until(lambda: count(out, "attempts") >= 3)
    CONFIG.write_text("agents: [ oops")
    seen = len(first.jobs)
    wait_until(lambda: len(first.jobs) > seen + 10)
    second, another = agent(delay_s=0.05), agent(kind="another", delay_s=0.05)
    wait_until(lambda: second.jobs and count(out, "attempts WHERE mutator = 'migration'"))
    CONFIG.write_text(listing(second, another))
    wait_until(lambda: _stands_still(first, second))
    left_with, second.delay_s, another.delay_s = len(first.jobs), 0, 0
    assert_counted_once(out, running.result(), 400)
    assert (len(first.jobs), [result.device for result in running.result().results]) == (
        left_with,
        ["replayed", "another"],
    )


def _stands_still(idle, working):
    before, others = len(idle.jobs), len(working.jobs)
    wait_until(lambda: len(working.jobs) > others + 8)
    return len(idle.jobs) == before


def test_an_agent_that_is_down_at_the_start_joins_later(task, out, agent, background):
    first, late = agent(seed=SEED, delay_s=0.1), agent()
    late.__exit__()
    running = background(task, out, budget=150)
    wait_until(lambda: count(out, "attempts") >= 3)
    late.__enter__()
    wait_until(lambda: late.jobs)
    first.delay_s = 0
    assert_counted_once(out, running.result(), 150)


def test_a_kind_that_is_lost_for_good_leaves_its_budget_to_the_others(task, out, agent, background):
    staying, lost = agent(seed=SEED, delay_s=0.05), agent(kind="lost", seed=SEED, delay_s=0.2)
    CONFIG.write_text(listing(staying, lost) + "lease: 1s")
    running = background(task, out, budget=100)
    wait_until(lambda: count(out, "attempts WHERE device = 'lost'") >= 3)
    lost.__exit__()
    staying.delay_s = 0
    assert_counted_once(out, running.result(), 100)
    assert [result.best.confirmed for result in running.result().results] == [True, False]


def test_a_candidate_that_kills_agents_is_quarantined_and_no_other_is_blamed(task, out, agent):
    devices = [agent(seed=SEED, delay_s=0.05) for _ in range(2)]
    starts = [start_file(kernel(ms, extra=f"KILLS = {ms}" if ms == 7 else ""), f"k{ms}.py") for ms in range(6, 11)]
    summary = run(task, out, budget=20, start=starts)
    assert summary.outcomes == {"ok": 20}
    assert query(out, "SELECT note FROM proposals WHERE state = 'quarantined'") == [("k7.py",)]
    assert count(out, "attempts WHERE mutator = 'start'") == 4
    run(task, out, budget=25, start=starts)
    assert sum(device.deaths for device in devices) == 3


def test_an_agent_that_falls_silent_loses_its_work_and_its_late_answer_is_ignored(task, out, agent, background):
    silent, other = agent(seed=SEED, delay_s=0.05), agent(seed=SEED, delay_s=0.05)
    CONFIG.write_text(listing(silent, other) + "lease: 1s")
    answer, held = silent.evaluate, []

    def freeze(job):
        held.append(job)
        silent.answering.clear()
        silent.answering.wait(30)
        return answer(job)

    running = background(task, out, budget=60)
    wait_until(lambda: count(out, "attempts") >= 5)
    silent.evaluate = freeze
    wait_until(lambda: held and held[0] in other.jobs, 30)
    silent.evaluate = answer
    silent.answering.set()
    assert_counted_once(out, running.result(), 60)


def test_an_agent_that_gives_way_is_waited_for(task, out, agent, background):
    device = agent(seed=SEED, delay_s=0.02)
    device.away = "someone else is using its card"
    with pytest.raises(InfrastructureError, match="no agent took any work"):
        run(task, out, time=1)
    assert (device.jobs, out.exists()) == ([], False)
    running = background(task, out, budget=40)
    device.away = ""
    wait_until(lambda: count(out, "attempts") >= 5)
    device.away = "it is outside its hours"
    with pytest.raises(TimeoutError):
        running.result(1.5)
    device.away = ""
    assert_counted_once(out, running.result(), 40)


def test_an_agent_with_a_fault_of_its_own_costs_nothing(task, out, agent):
    def full_disk(job):
        raise OSError("No space left on device")

    agent(seed=SEED).evaluate = full_disk
    agent(seed=SEED, delay_s=0.01)
    assert_counted_once(out, run(task, out, budget=30), 30)


def test_a_search_that_fails_lets_the_others_finish_and_is_no_success(task, out, agent):
    def broken(task, baselines):
        raise OSError("the card fell off the bus")

    agent(seed=SEED)
    agent(kind="broken").prepare = broken
    with pytest.raises(InfrastructureError, match=r"on broken: .*fell off the bus"):
        run(task, out, budget=20)
    assert (evolve.status(out).evaluations, evolve.status(out).best.confirmed) == (20, True)


@pytest.mark.parametrize(("fails_alone", "best_ms"), [(False, 1), (True, 9)])
def test_a_best_that_drops_out_of_a_race_is_unseated_only_if_it_fails_alone(task, out, agent, fails_alone, best_ms):
    device = agent()
    run(task, out, budget=2, start=start_file(kernel(1)))
    answer = device.evaluate

    def evaluate(job):
        if fails_alone and job.candidate.source == kernel(1):
            return Measurement(Reason.CRASH, depth=job.depth)
        return dataclasses.replace(answer(job), versus={})

    device.evaluate = evaluate
    assert run(task, out, budget=3, start=start_file(kernel(9))).best.latency_ms == best_ms


def test_a_fault_that_passes_costs_nothing(task, out, agent, background):
    device, failures = agent(seed=SEED, delay_s=0.02), []
    CONFIG.write_text(listing(device) + "lease: 1s")
    answer = device.evaluate

    def no_memory(job):
        failures.append(job)
        raise OSError("someone else has the card's memory")

    running = background(task, out, budget=40)
    wait_until(lambda: count(out, "attempts") >= 5)
    device.evaluate = no_memory
    wait_until(lambda: len(failures) > 30 or running.done())
    device.evaluate = answer
    assert_counted_once(out, running.result(), 40)


def test_an_agent_that_dies_under_any_kernel_gets_none_quarantined(task, out, agent, background):
    device = agent(seed=SEED, delay_s=0.02)
    CONFIG.write_text(listing(device) + "lease: 1s")
    answer = device.evaluate
    running = background(task, out, budget=30)
    wait_until(lambda: count(out, "attempts") >= 5)
    device.evaluate = lambda job: answer(dataclasses.replace(job, candidate=Candidate(kernel(1, extra="KILLS = 1"))))
    wait_until(lambda: device.deaths > 12 or running.done())
    device.evaluate = answer
    assert_counted_once(out, running.result(), 30)


@pytest.mark.parametrize("mistake", ["token_file: absent", "token_file: agent0.token, tls_ca: absent"])
def test_a_mistake_in_the_only_agents_entry_changes_nothing(task, out, agent, background, mistake):
    device = agent(seed=SEED, delay_s=0.1)
    running = background(task, out, budget=150)
    wait_until(lambda: count(out, "attempts") >= 3)
    CONFIG.write_text(f"agents: [{{address: '{device.address}', {mistake}}}]")
    with pytest.raises(TimeoutError):
        running.result(3.5)
    device.delay_s = 0
    assert_counted_once(out, running.result(), 150)


def test_eval_rejects_a_language_that_no_device_runs_and_judges_the_rest(task, agent):
    agent()
    files = [start_file(in_language("cuda", 1), "a.py"), start_file(kernel(2), "b.py")]
    foreign, own = evolve.evaluate(task, files, config=CONFIG, quiet=True)
    assert (foreign.reason, "--target" in foreign.message, own.latency_ms) == ("invalid", True, 2)


def test_eval_sends_a_cpp_export_as_it_stands_and_another_under_its_language(task, agent):
    device = agent(languages=("cpp", "opencl"))
    pinned, opencl = with_loaders(kernel(1), "avx2"), in_language("opencl", 9)
    files = [start_file(pinned, "a.py"), start_file(with_loaders(opencl, "avx2"), "b.py")]
    evolve.evaluate(task, files, config=CONFIG, quiet=True)
    assert [job.candidate.source for job in device.jobs] == [pinned, opencl]


def test_an_agent_can_be_replaced_by_one_that_is_slow_to_answer(task, out, agent, background):
    agent(seed=SEED, delay_s=0.1)
    running = background(task, out, budget=100)
    wait_until(lambda: count(out, "attempts") >= 3)
    new = agent(list_it=False)
    new.answering.clear()
    CONFIG.write_text(listing(new))
    with pytest.raises(TimeoutError):
        running.result(4)
    new.answering.set()
    assert_counted_once(out, running.result(), 100)


def test_best_py_stays_with_its_device_while_that_gives_way(task, out, agent):
    card = agent(kind="card", seed=kernel(1))
    run(task, out, budget=2)
    before, card.away = (out / "best.py").read_text(), "someone else is using it"
    agent(kind="laptop")
    summary = run(task, out, budget=3)
    assert (out / "best.py").read_text() == (out / "kernels/double_relu/card.py").read_text() == before
    assert ([result.device for result in summary.results], summary) == (["card", "laptop"], evolve.status(out))


def test_the_best_is_confirmed_though_the_model_ends_the_run(task, out, agent):
    agent(seed=kernel(1, extra="FAILS_CONFIRM = 'memory_error'"))
    spent = error(429, "You exceeded your current quota", "insufficient_quota")
    with ScriptedLLM(lambda operation, messages: spent) as llm, pytest.raises(InfrastructureError, match="quota"):
        run(task, out, llm, budget=10)
    assert "Nothing beat the baseline" in (out / "best.py").read_text()


def tasks_of(*sizes):
    return [start_file(TASK.replace("4099", str(size)), f"size_{size}.py") for size in sizes]


def test_many_tasks_share_one_archive_and_its_budget(out, agent):
    agent(seed=SEED)
    files = tasks_of(10, 20, 30)
    done = kernelfarm("run", *files, "--out", out, "--config", CONFIG, "--budget", 30, "--json")
    (summary,) = json_lines(done.stdout)
    assert [(r["task"], r["evaluations"]) for r in summary["results"]] == [(f"size_{n}", 10) for n in (10, 20, 30)]
    assert "size_20:" in (out / "kernels/size_20/replayed.py").read_text()
    assert "size_30:" in evolve.export(out, "k.py", task="size_30.py").read_text()
    grown = run([files[1], *tasks_of(40)], out, budget=40)
    assert {result.task: result.evaluations for result in grown.results}["size_40"] == 10
    with pytest.raises(InputError, match="size_10 with size=10"):
        run(files, out, set={"size": 7})


@pytest.mark.alone
def test_tasks_get_equal_time_on_a_device_however_long_their_jobs(out, agent):
    device, seconds = agent(seed=SEED), collections.Counter()
    answer, delays = device.evaluate, {"size_1": 0.04, "size_2": 0.16}

    def evaluate(job):
        threading.Event().wait(delays[job.task.name])
        seconds[job.task.name] += delays[job.task.name]
        return answer(job)

    device.evaluate = evaluate
    quick, slow = run(tasks_of(1, 2), out, time=6).results
    assert quick.evaluations > slow.evaluations > 1
    assert seconds["size_2"] < 2.5 * seconds["size_1"]  # turn and turn about would give four times


def test_two_tasks_with_one_name_are_refused(out, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    other = start_file(TASK, "elsewhere/size_1.py")
    with pytest.raises(InputError, match="two different tasks are named size_1"):
        evolve.run([*tasks_of(1), other], out)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.integers(0, 100))
def test_shares_add_up_and_go_to_those_who_have_had_least(spent, free):
    shares = level_up(spent, free)
    totals = [a + b for a, b in zip(spent, shares, strict=True)]
    assert (sum(shares), min(shares) >= 0) == (free, True)
    assert all(total <= min(totals) + 1 for total, share in zip(totals, shares, strict=True) if share)
