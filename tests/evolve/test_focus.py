"""The budget of a campaign over several tasks, with a scripted LLM and a replayed device."""

import itertools

import pytest

import evolve
from tests.command import fenced
from tests.replayed_device import TASK, kernel
from tests.scripted_llm import ScriptedLLM


def spent(task, out, replayed, focus, gaining):
    numbers, ideas = itertools.count(), itertools.count()

    def script(operation, messages):
        gains = gaining and "size = 77" in messages[0]["content"]
        return fenced(kernel(9 * 0.97 ** next(ideas) if gains else 9, extra=f"NUMBER = {next(numbers)}"))

    (other := task.with_name("other.py")).write_text(TASK.replace("4099", "77"))
    replayed.seed = None
    replayed.configure(f"surrogate: {{width: 1}}\nsearch: {{focus: {focus}, guidance: false, plans: false}}")
    with ScriptedLLM(script) as llm:
        model = {"model": "openai/m", "api_base": llm.url}
        summary = evolve.run([task, other], out, budget=160, config=replayed.config, quiet=True, **model)
    return [each.evaluations for each in summary.results]


def test_it_moves_to_the_task_that_still_gains(task, out, replayed):
    stalled, gaining = spent(task, out, replayed, focus=True, gaining=True)
    assert 30 < stalled < 50 and stalled + gaining == 160


@pytest.mark.parametrize(("focus", "gaining"), [(False, True), (True, False)])
def test_it_is_shared_evenly_when_that_is_asked_for_or_no_task_gains(task, out, replayed, focus, gaining):
    assert all(70 <= each <= 90 for each in spent(task, out, replayed, focus, gaining))
