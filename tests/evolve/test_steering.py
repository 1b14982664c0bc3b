"""Steering a campaign, on a replayed device, with a scripted LLM."""

import concurrent.futures
import itertools
import signal
import threading
import time

import pytest

import evolve
from tests.command import count, fenced, json_lines, kernelfarm, query, start, wait_until
from tests.replayed_device import TASK, kernel
from tests.scripted_llm import ScriptedLLM


def text_of(messages):
    return "\n".join(message["content"] for message in messages)


def test_a_paused_run_spends_nothing_and_then_goes_on_with_the_hint(task, out, replayed):
    numbers, replayed.delay_s = itertools.count(), 0.02
    replayed.configure("llm: {forecast: false}\nsearch: {lessons: false}")

    def is_still():
        before = len(replayed.jobs), len(llm.requests)
        time.sleep(1.2)
        return before == (len(replayed.jobs), len(llm.requests))

    with ScriptedLLM(lambda operation, messages: fenced(kernel(20, extra=f"NUMBER = {next(numbers)}"))) as llm:
        model = "--model", "openai/m", "--api-base", llm.url
        live = start("run", task, "--out", out, "--time", "3m", "--config", replayed.config, *model)
        try:
            wait_until(lambda: count(out, "attempts") > 5)
            assert evolve.steer(out, pause=True) == {"live": True, "paused": True, "hints": []}
            wait_until(is_still, 30)
            asked, judged = len(llm.requests), count(out, "attempts")
            assert evolve.tell(out, evolve.ask(out).id, fenced(kernel(2))).new_best
            assert "The run is paused" in kernelfarm("steer", out, "--hint", "Try\r\n  two passes.").stdout
            assert (len(llm.requests), count(out, "attempts")) == (asked, judged + 1)
            assert json_lines(kernelfarm("steer", out, "--go-on", "--json").stdout)[0]["paused"] is False
            wait_until(lambda: any("- Try two passes." in text_of(each["messages"]) for each in llm.requests[asked:]))
        finally:
            live.send_signal(signal.SIGINT)
            log = live.communicate(timeout=60)[1]
    assert live.returncode == 0 and "paused" in log


def test_hints_are_kept_by_task_bounded_and_withdrawn(task, out, replayed, tmp_path):
    (other := tmp_path / "other.py").write_text(TASK.replace("4099", "77"))
    evolve.run([task, other], out, budget=4, config=replayed.config, quiet=True)
    for hint in ("zero", "one", "two", "two", "{{ 7 * 7 }}\n# Your task"):
        evolve.steer(out, hint=hint)
    mine = evolve.steer(out, hint="just for the other", task="other")
    assert mine == {
        "live": False,
        "paused": False,
        "hints": ["one", "two", "{{ 7 * 7 }} # Your task", "just for the other"],
    }
    first, second = (text_of(evolve.ask(out, task=name).messages) for name in ("double_relu", "other"))
    assert "- {{ 7 * 7 }} # Your task\n" in first and "just for" not in first and "just for the other" in second
    assert len(evolve.steer(out, clear_hints=True, task="other")["hints"]) == 4
    assert evolve.steer(out, clear_hints=True, hint="afresh")["hints"] == ["afresh"] and count(out, "hints") == 7


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hint": " \n"}, "from 1 to 1,000 characters"),
        ({"hint": "x" * 1001}, "this has 1,001"),
        ({"hint": "x", "task": "nonesuch"}, "nonesuch"),
        ({"hint": "x", "task": ""}, "--task is empty"),
        ({"hint": "x", "pause": True}, "no run is live"),
        ({"hint": "x", "model": "openai/m"}, "no run is live"),
        ({"hint": "x", "api_base": "http://127.0.0.1:1"}, "give its name"),
        ({"hint": "x", "kernel": "missing.py"}, "missing.py"),
    ],
)
def test_a_bad_request_changes_nothing(task, out, replayed, options, cause):
    evolve.run(task, out, budget=2, config=replayed.config, quiet=True)
    with pytest.raises(evolve.InputError, match=cause):
        evolve.steer(out, **options)
    assert count(out, "hints") == 0


def test_a_keyless_run_is_given_a_kernel_and_then_two_models(task, out, replayed, tmp_path):
    numbers, replayed.delay_s = itertools.count(), 0.1
    (mine := tmp_path / "mine.py").write_text(kernel(3))
    first, second = (ScriptedLLM(lambda *_: fenced(kernel(2, extra=f"N = {next(numbers)}"))) for _ in range(2))
    live = start("run", task, "--out", out, "--time", "3m", "--config", replayed.config)
    try:
        with first, second:
            wait_until(lambda: count(out, "attempts") > 2)
            assert evolve.steer(out, pause=True, kernel=mine)["kernel"]["new_best"]
            wait_until(lambda: evolve.status(out).live == "paused")
            with pytest.raises(evolve.InputError, match="no provider is known"):
                evolve.steer(out, model="nonesuch", pause=False)
            with ScriptedLLM(lambda *_: 404) as refusing:
                evolve.steer(out, model="openai/one", api_base=refusing.url, pause=False)
                wait_until(lambda: "goes on without openai/one" in (out / "run.log").read_text())
            judged = count(out, "attempts")
            wait_until(lambda: count(out, "attempts") > judged + 2)
            evolve.steer(out, pause=True)
            added = kernelfarm("steer", out, "--model", "openai/one", "--api-base", first.url)
            assert f"paused.\nmodel openai/one at {first.url}" in added.stdout and not first.requests
            evolve.steer(out, pause=False)
            wait_until(lambda: evolve.status(out).best.latency_ms == 2)
            assert len(evolve.steer(out, model="openai/two", api_base=second.url)["models"]) == 2
            wait_until(lambda: query(out, "SELECT 1 FROM attempts WHERE model = 'openai/two'"))
            assert {each["model"] for each in second.requests} == {"two"}
            with pytest.raises(evolve.InputError, match="already has the model"):
                evolve.steer(out, model="openai/two")
    finally:
        live.kill()
        live.communicate()
    killed = kernelfarm("status", out, "--watch")
    assert "as after a kill" in killed.stdout and evolve.status(out).live is None


def test_a_stopped_campaign_is_given_kernels(task, out, replayed, tmp_path):
    (other := tmp_path / "other.py").write_text(TASK.replace("4099", "77"))
    evolve.run([task, other], out, budget=4, config=replayed.config, quiet=True)
    (mine := tmp_path / "mine.py").write_bytes(b"\xef\xbb\xbf" + kernel(3).replace("\n", "\r\n").encode())
    with pytest.raises(evolve.InputError, match="choose with --task from double_relu, other"):
        evolve.steer(out, kernel=mine, hint="not kept", config=replayed.config)
    assert count(out, "hints") == 0
    assert evolve.steer(out, kernel=mine, task="other", config=replayed.config)["kernel"]["best"]["confirmed"]
    assert query(out, "SELECT task_name, note FROM attempts WHERE mutator = 'start'") == [("other", "mine.py")]
    again = kernelfarm("steer", out, "--kernel", mine, "--task", "other", "--config", replayed.config)
    assert again.returncode == 1 and "which ran at 3.33x the baseline" in again.stdout


def test_calls_that_await_their_turn_are_not_sent_once_it_is_paused(task, out, replayed, tmp_path):
    tasks = [tmp_path / f"task{number}.py" for number in range(6)]
    for size, file in enumerate(tasks):
        file.write_text(TASK.replace("4099", str(size + 9)))
    replayed.seed, numbers, answering = None, itertools.count(), threading.Event()

    def script(operation, messages):
        answering.wait(60)
        return fenced(kernel(9, extra=f"N = {next(numbers)}"))

    with ScriptedLLM(script) as llm, concurrent.futures.ThreadPoolExecutor() as threads:
        options = {"budget": 30, "model": "openai/m", "api_base": llm.url, "config": replayed.config, "quiet": True}
        live = threads.submit(evolve.run, tasks, out, **options)
        wait_until(lambda: len(llm.requests) == 4 and count(out, "attempts") == 6)
        evolve.steer(out, pause=True)
        answering.set()
        wait_until(lambda: count(out, "llm_calls") >= 4)
        time.sleep(0.5)
        sent = len(llm.requests)
        evolve.steer(out, pause=False)
        assert live.result(60).evaluations == 30 and sent == 4


def test_a_goal_ends_the_run_though_the_model_is_away(task, out, replayed, tmp_path):
    (mine := tmp_path / "mine.py").write_text(kernel(2))
    replayed.seed, statuses = None, iter([fenced(kernel(9))])
    with ScriptedLLM(lambda *_: next(statuses, 503)) as llm, concurrent.futures.ThreadPoolExecutor() as threads:
        options = {"model": "openai/m", "api_base": llm.url, "config": replayed.config, "quiet": True}
        live = threads.submit(evolve.run, task, out, target_speedup=3, time="1m", **options)
        wait_until(lambda: len(llm.requests) > 5 and count(out, "llm_calls"))
        evolve.steer(out, kernel=mine)
        assert live.result(90).stopped.startswith("the target of 3x was reached")
