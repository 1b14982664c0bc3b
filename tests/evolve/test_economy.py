"""Where a campaign's calls and money go, on a replayed device with scripted models."""

import itertools
import json
import threading

import pytest
from rich.console import Console

import evolve
from device_agents.records import InputError
from evolve import terminal
from tests.command import count, fenced, kernelfarm, query, start, wait_until
from tests.replayed_device import kernel
from tests.scripted_llm import ScriptedLLM, billed, error

PLAIN = {"plans": False, "guidance": False, "lessons": False}
PRICED = {"input_price": 1, "output_price": 4}
TWO = [{"model": "dear", "input_price": 30, "output_price": 120}, {"model": "cheap", **PRICED}]


@pytest.fixture
def configure(replayed):
    def configure(server, search=PLAIN, **llm):
        replayed.seed = None  # with nothing to tune, every candidate is a model's
        llm = {"api_base": server.url, "forecast": False, "concurrency": 1} | llm
        replayed.configure(f"llm: {json.dumps(llm)}\nsearch: {json.dumps({'seed': 1} | search)}\n")
        return replayed.config

    return configure


def improving(*operations):
    """Each reply to one of `operations` is 3% faster than the last, and every other is slow."""
    numbers, gains = itertools.count(), itertools.count()

    def script(operation, messages):
        ms = 9 * 0.97 ** next(gains) if operation in operations else 9.5
        return fenced(kernel(f"{ms:.6f}", extra=f"NUMBER = {next(numbers)}"))

    return script


def share(requests, **wanted):
    return sum(wanted.items() <= request.items() for request in requests) / len(requests)


@pytest.mark.parametrize("bandit", [True, False])
def test_the_bandit_moves_calls_to_what_yields_most_for_its_cost(task, out, configure, bandit):
    with ScriptedLLM(improving("rewrite")) as server:
        evolve.run(task, out, budget=44, config=configure(server, PLAIN | {"bandit": bandit}, models=TWO), quiet=True)
    later = server.requests[12:]
    assert (share(later, model="cheap") > 0.75, share(later, operation="rewrite") > 0.6) == (bandit, bandit)


def test_a_cap_holds_across_restarts_and_the_run_says_so(task, out, configure):
    script = improving("rewrite", "mutate")
    with ScriptedLLM(lambda *asked: billed(script(*asked), len(str(asked)) // 2, 1000)) as server:
        config = configure(server, model="m", concurrency=4, forecast=True, max_tokens=1000, **PRICED)
        first, again = (evolve.run(task, out, max_cost_usd=0.1, config=config, quiet=True) for _ in range(2))
        assert 0.06 < first.cost_usd <= again.cost_usd <= 0.1
        assert "the cap of $0.10 was reached" in first.stopped and "the cap of $0.10" in again.stopped
        assert first.best.confirmed and "pending" not in first.unjudged, "what was paid for is judged"
        tokens = again.tokens + 40_000
        raised = evolve.run(task, out, max_total_tokens=tokens, config=config, quiet=True)
    assert again.tokens < raised.tokens <= tokens and f"the cap of {tokens:,} tokens was reached" in raised.stopped
    assert raised.llm_calls == len(server.requests)


def test_a_cap_holds_across_a_sigkill(task, out, configure):
    script, killed = improving("rewrite", "mutate"), threading.Event()

    def hang_in_the_fourth(operation, messages):
        if len(server.requests) == 4:
            killed.wait(120)
        return script(operation, messages)

    with ScriptedLLM(hang_in_the_fourth) as server:
        config = configure(server, model="m")
        with start("run", task, "--out", out, "--config", config, "--max-tokens", 1000) as process:
            try:
                wait_until(lambda: len(server.requests) == 4 or process.poll() is not None)
            finally:
                process.kill()
        killed.set()
        assert count(out, "llm_calls") == 3
        summary = evolve.run(task, out, max_total_tokens=1000, config=config, quiet=True)
    assert (summary.tokens, len(server.requests)) == (8 * 120, 8 + 1), "only the reply that never came is not counted"
    assert "the cap of 1,000 tokens was reached" in summary.stopped


@pytest.mark.parametrize(
    ("caps", "words"),
    [
        ({"max_cost_usd": 1}, "input_price and output_price"),
        ({"max_cost_usd": float("nan")}, "--max-cost"),
        ({"max_cost_usd": 0}, "--max-cost"),
        ({"max_total_tokens": -1}, "--max-tokens"),
    ],
)
def test_a_cap_that_cannot_be_kept_is_refused_at_the_start(task, out, configure, caps, words):
    with ScriptedLLM(pytest.fail) as server, pytest.raises(InputError, match=words):
        evolve.run(task, out, config=configure(server, model="m"), quiet=True, **caps)
    assert not out.exists()


@pytest.mark.parametrize("failure", [503, error(429, "You exceeded your current quota", "insufficient_quota")])
def test_a_search_goes_on_with_the_model_that_answers(task, out, configure, failure):
    with ScriptedLLM(lambda *asked: failure) as broken, ScriptedLLM(improving("rewrite")) as server:
        config = configure(server, models=[{"model": "broken", "api_base": broken.url}, "sound"])
        summary = evolve.run(task, out, budget=12, config=config, quiet=True)
    assert broken.requests and summary.stopped == "the budget of 12 candidates is spent"


def test_the_flag_replaces_every_model_of_the_file(task, out, configure):
    with ScriptedLLM(improving()) as server:
        evolve.run(task, out, budget=8, model="other", config=configure(server, models=TWO), quiet=True)
    assert share(server.requests, model="other") == 1


def test_a_duplicate_never_reaches_the_device(task, out, replayed, configure):
    numbers = itertools.count()

    def every_kernel_thrice(operation, messages):
        number, repeat = divmod(next(numbers), 3)
        return fenced(kernel(20, extra=f"NUMBER = {number}" + "  # again\n" * repeat))

    with ScriptedLLM(every_kernel_thrice) as server:
        for budget in (3, 6):
            summary = evolve.run(task, out, budget=budget, config=configure(server, model="m"), quiet=True)
    assert summary.unjudged["duplicate"] >= 8
    assert not [job for job in replayed.jobs if "again" in job.candidate.source]


def test_a_long_campaign_keeps_its_prefix_its_prompt_size_and_its_accounts(task, out, tmp_path, configure):
    script, numbers = improving("mutate", "plan"), itertools.count()

    def varied(operation, messages):
        number = next(numbers)
        if number % 7 == 5:
            return fenced(kernel(1, extra=f"FAILS = 'wrong_result'\nNUMBER = {number}"))
        ideas = f"Idea: unroll the loop {number} times, in the manner of scheme {number}\n"
        return "No code." if number % 11 == 9 else script(operation, messages) + "\n" + ideas

    with ScriptedLLM(varied) as server:
        config = configure(server, {"lessons": str(tmp_path / "lessons.db")}, models=TWO, concurrency=2)
        for budget in (25, 70):
            summary = evolve.run(task, out, budget=budget, config=config, quiet=True)

    asked = [request for request in server.requests if request["operation"] not in ("guidance", "plans")]
    assert {"mutate", "rewrite", "repair", "retry"} <= {request["operation"] for request in asked}
    assert len({json.dumps(request["messages"][0]) for request in asked}) == 1
    assert asked[0]["messages"][0]["role"] == "system"
    sizes = [len(request["messages"][1]["content"]) for request in asked]
    assert max(sizes[50:]) < 1.25 * max(sizes[:35])

    def total(name):
        return sum(getattr(each, name) or 0 for each in summary.yields)

    assert (total("calls"), total("tokens")) == (summary.llm_calls, summary.tokens)
    assert (total("judged"), total("accepted")) == (summary.evaluations, summary.accepted)
    assert total("cost_usd") == pytest.approx(summary.cost_usd)
    assert total("reward") == pytest.approx(query(out, "SELECT total(reward) FROM proposals")[0][0])
    assert evolve.status(out).yields == summary.yields

    top = max(summary.yields, key=lambda each: each.reward)
    lines = [line.split() for line in kernelfarm("status", out).stdout.splitlines()]
    header = next(number for number, line in enumerate(lines) if line[:2] == ["operator", "model"])
    assert lines[header + 1][:3] == [top.operator, top.model, str(top.calls)]
    narrow = Console(width=80)
    with narrow.capture() as drawn:
        narrow.print(terminal.summary_table(summary))
    assert "…" not in drawn.get()
