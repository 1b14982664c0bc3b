"""Several models and the caps, through the real litellm against scripted servers."""

import asyncio
import contextlib
import random
import threading
from types import SimpleNamespace

import pytest

from device_agents.records import InfrastructureError, InputError
from evolve import llm
from evolve.config import LlmConfig
from evolve.models import CapReached, ModelOut, Models
from tests.scripted_llm import ScriptedLLM, billed, error

PROMPT = [{"role": "user", "content": "x" * 400}]
PRICED = {"input_price": 1000, "output_price": 4000}
NO_QUOTA = error(429, "You exceeded your current quota", "insufficient_quota")


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(llm, "FIRST_WAIT_S", 0.02)


def use(work, say=lambda line: None, **settings):
    async def main():
        models = Models(LlmConfig(**settings), say)
        try:
            await models.start()
            return await asyncio.wait_for(work(models), 60)
        finally:
            await models.close()

    return asyncio.run(main())


def spend_all(tally, **settings):
    """Eight callers, each of which goes on until it is refused."""

    async def caller(models):
        with contextlib.suppress(CapReached):
            while True:
                reply = await models.complete("m", PROMPT)
                tally.llm_calls += 1
                tally.tokens += reply.tokens_in + reply.tokens_out
                tally.cost_usd = (tally.cost_usd or 0) + reply.cost_usd

    async def work(models):
        models.count_from(tally)
        await asyncio.gather(*(caller(models) for _ in range(8)))
        return models.capped

    return use(work, model="m", **PRICED, **settings)


def nothing_spent():
    return SimpleNamespace(llm_calls=0, tokens=0, cost_usd=None)


@pytest.mark.parametrize(
    ("cap", "spent", "largest_call", "words"),
    [({"max_total_tokens": 9000}, "tokens", 732, "9,000 tokens"), ({"max_cost_usd": 15}, "cost_usd", 1.632, "$15.00")],
)
def test_with_max_tokens_a_cap_is_nearly_met_and_never_passed(cap, spent, largest_call, words):
    rng, tally, [limit] = random.Random(1), nothing_spent(), cap.values()
    with ScriptedLLM(lambda operation, messages: billed("ok", rng.randint(100, 400), rng.randint(1, 300))) as server:
        for _ in range(2):
            assert f"the cap of {words} was reached" in spend_all(tally, api_base=server.url, max_tokens=300, **cap)
            assert limit - largest_call < getattr(tally, spent) <= limit
    assert len(server.requests) == tally.llm_calls


@pytest.mark.parametrize(("sizes", "total"), [([100] * 11, 1000), ([100] * 9 + [700, 100], 1600)])
def test_with_no_max_tokens_only_the_last_call_can_pass_a_cap(sizes, total):
    tally, left = nothing_spent(), iter(sizes)
    with ScriptedLLM(lambda operation, messages: billed("ok", 50, next(left) - 50)) as server:
        for _ in range(2):
            spend_all(tally, api_base=server.url, max_total_tokens=1050)
            assert (tally.tokens, len(server.requests)) == (total, 10)


def test_far_from_a_cap_calls_overlap():
    async def work(models):
        models.count_from(nothing_spent())
        return await asyncio.gather(*(models.complete("m", PROMPT) for _ in range(4)))

    together = threading.Barrier(4, timeout=20)
    with ScriptedLLM(lambda operation, messages: str(together.wait())) as server:
        assert len(use(work, model="m", api_base=server.url, max_total_tokens=10**6)) == 4


def test_a_call_that_fails_or_is_cancelled_gives_its_room_back():
    async def work(models):
        models.count_from(nothing_spent())
        with pytest.raises(InfrastructureError):
            await models.complete("m", PROMPT, patient=False)
        stuck = asyncio.create_task(models.complete("m", PROMPT))
        while not models.outage:
            await asyncio.sleep(0.01)
        waiting = asyncio.create_task(models.complete("m", PROMPT))
        await asyncio.sleep(0)
        stuck.cancel()
        answer[0] = "ok"
        return (await waiting).text, models.capped

    answer = [503]
    with ScriptedLLM(lambda operation, messages: answer[0]) as server:
        assert use(work, model="m", api_base=server.url, max_tokens=100, max_total_tokens=600) == ("ok", None)


@pytest.mark.parametrize("names", [{"model": "m"}, {"models": "gpt-4o, m"}, {"model": "gpt-4o", "forecast_model": "m"}])
def test_a_cap_on_money_needs_every_price(names):
    with ScriptedLLM(pytest.fail) as server, pytest.raises(InputError, match=r'"m".*input_price and output_price'):
        use(pytest.fail, api_base=server.url, max_cost_usd=1, **names)


def test_costs_are_in_one_unit_for_all_models():
    async def costs(models):
        return [models.cost_of(name, 100, 20, usd) for name, usd in [("a", None), ("b", None), ("gone", 3), ("b", 0)]]

    a = {"model": "a", **PRICED}
    with ScriptedLLM(pytest.fail) as server:
        assert use(costs, api_base=server.url, models=[a, "b"]) == [180] * 4
        *paid, free = use(costs, api_base=server.url, models=[a, "b"], input_price=100, output_price=400)
    assert paid == pytest.approx([0.18, 0.018, 3]) and 0 < free < 1e-5


@contextlib.contextmanager
def two_models(answers):
    with ScriptedLLM(lambda *_: answers["a"]) as a, ScriptedLLM(lambda *_: answers["b"]) as b:
        yield [{"model": "a", "api_base": a.url}, {"model": "b", "api_base": b.url}]


def test_a_model_that_is_out_gives_way_and_is_tried_again_after_its_pause():
    async def work(models):
        with pytest.raises(ModelOut):
            await models.complete("a", PROMPT)
        assert (models.available(), models.forecaster, models.outage) == (["b"], "b", None)
        answers["a"] = "back"
        while "a" not in models.available():
            await asyncio.sleep(0.01)
        return (await models.complete("a", PROMPT)).text, models.available()

    answers = {"a": error(429, headers={"Retry-After": "1"}), "b": "ok"}
    with two_models(answers) as entries:
        assert use(work, models=entries) == ("back", ["a", "b"])


def test_when_all_are_out_the_first_to_come_back_is_found():
    async def ask(models):
        while True:
            with contextlib.suppress(ModelOut):
                return await models.complete(models.available()[0], PROMPT)

    async def work(models):
        call = asyncio.create_task(ask(models))
        while not models.outage:
            await asyncio.sleep(0.01)
        assert "a: HTTP 503" in models.outage and "b: HTTP 502" in models.outage
        answers["b"] = "back"
        return (await call).text, models.outage

    answers = {"a": error(503, headers={"Retry-After": "600"}), "b": 502}
    with two_models(answers) as entries:
        assert use(work, models=entries) == ("back", None)


def test_a_model_with_no_quota_is_dropped_unless_it_is_the_last():
    async def work(models):
        failures = await asyncio.gather(*(models.complete("a", PROMPT) for _ in range(3)), return_exceptions=True)
        assert {type(each) for each in failures} == {ModelOut} and models.available() == ["b"]
        await models.complete("b", PROMPT)

    said = []
    with two_models({"a": NO_QUOTA, "b": NO_QUOTA}) as entries, pytest.raises(InfrastructureError, match='"b" is used'):
        use(work, said.append, models=entries)
    assert len(said) == 1 and said[0].startswith('warning: the run goes on with b, as the quota for the model "a"')
