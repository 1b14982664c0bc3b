"""Pausing and hints, on a replayed device, with a scripted LLM."""

import itertools
import signal
import time

import pytest

import evolve
from tests.command import count, fenced, json_lines, kernelfarm, start, wait_until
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
        ({"hint": "x", "pause": True}, "no run is live"),
    ],
)
def test_a_bad_request_changes_nothing(task, out, replayed, options, cause):
    evolve.run(task, out, budget=2, config=replayed.config, quiet=True)
    with pytest.raises(evolve.InputError, match=cause):
        evolve.steer(out, **options)
    assert count(out, "hints") == 0
