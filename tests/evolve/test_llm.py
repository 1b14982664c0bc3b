"""The real litellm against a scripted server."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time

import pytest

from device_agents.records import InfrastructureError, InputError
from evolve import llm
from evolve.llm import ModelClient, PromptRefused
from evolve.llm_prices import Price
from tests.scripted_llm import Response, ScriptedLLM, completion, error

HELLO = [{"role": "user", "content": "Operation: mutate"}]
KEY = "sk-test-0123456789abcdef"


@pytest.fixture(autouse=True)
def clean_environment_and_short_waits(monkeypatch):
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_API_BASE", "_BASE_URL", "_AUTH_TOKEN")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(llm, "FIRST_WAIT_S", 0.02)


def in_turn(*answers):
    remaining = iter(answers)
    return lambda operation, messages: next(remaining)


def use(client, work):
    async def main():
        await client.start()
        try:
            return await asyncio.wait_for(work(), 60)
        finally:
            await client.close()

    return asyncio.run(main())


def ask(server, model="scripted", **options):
    client = ModelClient(model, api_base=server.url, **options)
    return use(client, lambda: client.complete(HELLO))


def address_of(model, **options):
    client = ModelClient(model, **options)
    use(client, lambda: asyncio.sleep(0))
    return client.address


@pytest.mark.parametrize(
    ("model", "sent"),
    [
        ("local", "local"),
        ("Org/Coder-7B", "Org/Coder-7B"),
        ("openai/m", "m"),
        ("hosted_vllm/m", "m"),
        ("claude", "claude"),
    ],
)
def test_a_local_server_needs_no_key_or_provider(model, sent):
    with ScriptedLLM(lambda operation, messages: f"did {operation}") as server:
        reply = ask(server, model, temperature=0.3, max_tokens=77)
    assert (reply.text, reply.truncated, reply.cost_usd) == ("did mutate", False, None)
    assert (reply.tokens_in, reply.tokens_out) == (100, 20)
    assert json.loads(reply.raw)["choices"][0]["message"]["content"] == "did mutate"
    [request] = server.requests
    assert (request["model"], request["temperature"], request["max_tokens"]) == (sent, 0.3, 77)


def test_a_priced_model_has_a_cost():
    with ScriptedLLM(in_turn("ok")) as server:
        assert ask(server, "gpt-4o").cost_usd > 0


def test_a_stated_price_comes_before_litellms_and_a_default_after():
    with ScriptedLLM(lambda operation, messages: "ok") as server:
        listed = ask(server, "gpt-4o").cost_usd
        assert ask(server, "gpt-4o", default_price=Price(0, 0)).cost_usd == listed
        assert ask(server, "gpt-4o", price=Price(1000, 5000)).cost_usd == pytest.approx(0.2)
        assert ask(server, "local", default_price=Price(1000, 5000)).cost_usd == pytest.approx(0.2)
        assert ask(server, "local", default_price=Price(0, 0)).cost_usd == 0


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}])
def test_what_the_server_does_not_count_is_estimated(usage):
    with ScriptedLLM(in_turn(completion("x" * 3000) | {"usage": usage})) as server:
        reply = ask(server, "gpt-4o")
    assert (reply.tokens_in, reply.tokens_out) == (6, 1000) and reply.cost_usd > 0


ANTHROPIC_REPLY = {"id": "1", "type": "message", "role": "assistant", "model": "local", "stop_reason": "end_turn"}
ANTHROPIC_REPLY |= {"content": [{"type": "text", "text": "ok"}], "usage": {"input_tokens": 1, "output_tokens": 1}}
MARKED = [{"type": "text", "text": "The rules.", "cache_control": {"type": "ephemeral"}}]


@pytest.mark.parametrize(
    ("model", "reply", "system"),
    [
        ("anthropic/claude-sonnet-4-5", ANTHROPIC_REPLY, MARKED),
        ("openrouter/anthropic/claude-sonnet-4.5", "ok", MARKED),
        ("openrouter/openai/gpt-4o", "ok", "The rules."),
        ("hosted_vllm/claude-distilled", "ok", "The rules."),
        ("gpt-4o", "ok", "The rules."),
    ],
)
def test_the_system_message_is_marked_for_caching_only_where_that_is_needed(model, reply, system):
    with ScriptedLLM(in_turn(reply)) as server:
        client = ModelClient(model, api_base=server.url)
        use(client, lambda: client.complete([{"role": "system", "content": "The rules."}, *HELLO]))
    [request] = server.requests
    assert request.get("system", request["messages"][0]["content"]) == system
    assert json.dumps(request).count("cache_control") == (system is MARKED)


def test_cached_tokens_are_counted_and_cost_less():
    def reply(**usage):
        return ANTHROPIC_REPLY | {
            "model": "claude-sonnet-4-5",
            "usage": {"input_tokens": 1, "output_tokens": 9} | usage,
        }

    answers = reply(cache_read_input_tokens=5000), reply(input_tokens=5001), reply(cache_creation_input_tokens=5000)
    with ScriptedLLM(in_turn(*answers)) as server:
        client = ModelClient("anthropic/claude-sonnet-4-5", api_base=server.url)
        read, plain, written = (use(client, lambda: client.complete(HELLO)) for _ in answers)
    assert read.tokens_in == plain.tokens_in == written.tokens_in == 5001
    assert read.cost_usd < plain.cost_usd < written.cost_usd <= client.highest_price.of(5001, 9)


@pytest.mark.parametrize(
    ("body", "text", "truncated"),
    [
        (completion(None, reasoning_content="the answer"), "the answer", False),
        (completion("", reasoning="the answer"), "the answer", False),
        (completion("half", "length"), "half", True),
        (completion(None), "", False),
        (completion("a\ud800b"), "a?b", False),
    ],
)
def test_odd_replies_are_replies(body, text, truncated):
    with ScriptedLLM(in_turn(body)) as server:
        reply = ask(server)
    assert (reply.text, reply.truncated) == (text, truncated)
    reply.raw.encode()


@pytest.mark.parametrize("model", ["scripted", "hosted_vllm/scripted"])
@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (429, "HTTP 429"),
        (500, "HTTP 500"),
        (503, "HTTP 503"),
        (Response(502, b"<html>Bad gateway</html>"), "HTTP 502"),
        (Response(body=None), "no connection"),
        (Response(200, b'{"choices": [', {"Content-Length": "999"}), "no connection"),
        (Response(200, b"not JSON"), "malformed"),
        ({"choices": []}, "malformed"),
        ({"error": {"message": "upstream hiccup"}}, "malformed"),
    ],
)
def test_an_outage_is_announced_and_waited_out(model, failure, cause):
    waits = []
    with ScriptedLLM(in_turn(failure, failure, "ok")) as server:
        client = ModelClient(
            model, api_base=server.url, on_wait=lambda line: waits.append((line, client.outage, client.outage_since))
        )
        assert use(client, lambda: client.complete(HELLO)).text == "ok"
    assert len(waits) == 2, "litellm must not retry by itself"
    assert all(cause in line and cause in outage and since == waits[0][2] for line, outage, since in waits), waits
    assert client.outage is None and client.outage_since is None


def test_a_slow_call_times_out_and_is_tried_again():
    waits, released = [], threading.Event()

    def on_wait(line):
        waits.append(line)
        released.set()

    with ScriptedLLM(lambda operation, messages: released.wait(20) and "ok") as server:
        assert ask(server, timeout_s=0.5, on_wait=on_wait).text == "ok"
    assert "no answer in time" in waits[0]


def test_retry_after_holds_back_every_call():
    arrivals, waiting = [], asyncio.Event()

    def script(operation, messages):
        arrivals.append(time.monotonic())
        return error(429, headers={"Retry-After": "0.6"}) if len(arrivals) == 1 else "ok"

    async def two_calls():
        first = asyncio.create_task(client.complete(HELLO))
        await waiting.wait()
        await asyncio.gather(first, client.complete(HELLO))

    with ScriptedLLM(script) as server:
        client = ModelClient("scripted", api_base=server.url, on_wait=lambda line: waiting.set())
        use(client, two_calls)
    assert len(arrivals) == 3 and min(arrivals[1:]) - arrivals[0] >= 0.6


def test_waits_grow_up_to_a_cap(monkeypatch):
    monkeypatch.setattr(llm, "LONGEST_WAIT_S", 0.3)
    waits = []
    with ScriptedLLM(in_turn(*[503] * 7, "ok")) as server:
        ask(server, on_wait=lambda line: waits.append(float(line.split()[-2])))
    assert waits[0] < waits[-1] and max(waits) <= 0.3


def test_calls_overlap():
    together = threading.Barrier(4, timeout=20)
    with ScriptedLLM(lambda operation, messages: str(together.wait())) as server:
        client = ModelClient("scripted", api_base=server.url)
        replies = use(client, lambda: asyncio.gather(*(client.complete(HELLO) for _ in range(4))))
    assert sorted(reply.text for reply in replies) == list("0123")


@pytest.mark.parametrize("hang", [True, False])
def test_cancellation_is_prompt_in_a_call_and_in_a_wait(hang):
    released = threading.Event()

    def script(operation, messages):
        released.wait(30 if hang else 0)
        return error(429, headers={"Retry-After": "30"})

    async def cancel():
        call = asyncio.create_task(client.complete(HELLO))
        while not (server.requests if hang else client.outage):
            await asyncio.sleep(0.01)
        call.cancel()
        await asyncio.wait([call], timeout=2)
        return call.cancelled()

    with ScriptedLLM(script) as server:
        client = ModelClient("scripted", api_base=server.url)
        assert use(client, cancel)
        released.set()


@pytest.mark.parametrize("model", ["scripted", "hosted_vllm/scripted"])
@pytest.mark.parametrize(
    ("failure", "kind", "words"),
    [
        (403, InputError, "_API_KEY"),
        (error(404, "The model `scripted` does not exist"), InputError, "does not serve"),
        (error(400, "Invalid model name"), InputError, "does not serve"),
        (error(400, f"temperature is out of range for {KEY}"), InputError, "temperature is out of range"),
        (error(429, "You exceeded your current quota", "insufficient_quota"), InfrastructureError, "quota"),
        (402, InfrastructureError, "quota"),
        (error(400, "This model's maximum context length is 8192 tokens"), PromptRefused, "8192"),
        (error(400, "the request exceeds the available context size"), PromptRefused, "context size"),
        (error(400, "The prompt was filtered", "content_filter"), PromptRefused, "filtered"),
        (413, PromptRefused, "refused the prompt"),
        (completion(None, "content_filter"), PromptRefused, "content filter"),
    ],
)
def test_what_waiting_cannot_mend_is_raised_in_one_line(model, failure, kind, words, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ScriptedLLM(in_turn(failure)) as server, pytest.raises(kind, match=words) as raised:
        ask(server, model)
    assert "\n" not in str(raised.value) and KEY not in str(raised.value)


def test_a_bad_request_after_a_good_one_is_the_prompts_fault():
    async def twice():
        await client.complete(HELLO)
        await client.complete(HELLO)

    with ScriptedLLM(in_turn("ok", 400)) as server, pytest.raises(PromptRefused):
        client = ModelClient("scripted", api_base=server.url)
        use(client, twice)


def test_the_key_comes_from_the_environment_and_is_never_shown(monkeypatch):
    with ScriptedLLM(in_turn("ok"), api_key=KEY) as server:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        assert ask(server).text == "ok"
        for wrong in ("sk-wrong", "sk-wrong\n"):
            monkeypatch.setenv("OPENAI_API_KEY", wrong)
            with pytest.raises(InputError, match="OPENAI_API_KEY") as raised:
                ask(server)
            assert "sk-wrong" not in str(raised.value)


@pytest.mark.parametrize(
    ("model", "api_base", "words"),
    [
        ("gpt-4o", None, "OPENAI_API_KEY"),
        ("anthropic/some-model", None, "ANTHROPIC_API_KEY"),
        ("gemini/some-model", None, "_API_KEY"),
        ("groq/some-model", None, "GROQ_API_KEY"),
        ("hosted_vllm/some-model", None, "HOSTED_VLLM_API_BASE"),
        ("nobody/some-model", None, "no provider"),
        ("", None, "empty"),
        ("local", "127.0.0.1:8080", "not a URL"),
        ("local", "http://127.0.0.1:port", "not a URL"),
    ],
)
def test_start_names_what_is_missing(model, api_base, words):
    with pytest.raises(InputError, match=words):
        address_of(model, api_base=api_base)


def test_the_address_shown_is_the_one_used(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert address_of("openai/m") == "https://api.openai.com/v1"
    with ScriptedLLM(in_turn("variable")) as by_variable, ScriptedLLM(in_turn("argument")) as by_argument:
        monkeypatch.setenv("OPENAI_API_BASE", by_variable.url)
        for api_base, server, text in [(None, by_variable, "variable"), (by_argument.url, by_argument, "argument")]:
            client = ModelClient("openai/m", api_base=api_base)
            assert use(client, lambda client=client: client.complete(HELLO)).text == text
            assert client.address == server.url


def test_the_address_is_shown_without_credentials():
    assert address_of("m", api_base="http://me:secret@127.0.0.1:9/v1?key=secret") == "http://***@127.0.0.1:9/v1?***"


def test_closing_one_client_leaves_another_working():
    async def after_another():
        other = ModelClient("other", api_base=server.url)
        await other.start()
        await client.complete(HELLO)
        await other.close()
        return await client.complete(HELLO)

    with ScriptedLLM(in_turn("one", "two")) as server:
        client = ModelClient("scripted", api_base=server.url, on_wait=pytest.fail)
        assert use(client, after_another).text == "two"


QUIET_PROGRAM = """
import asyncio, os, sys, threading
from urllib.parse import urlsplit
url, strays, replies = sys.argv[1], [], []

def allow_only_the_server(event, arguments):
    target = arguments[1] if event == "socket.connect" else arguments[:2] if event == "socket.getaddrinfo" else None
    if target is not None and (target[0] not in ("127.0.0.1", b"127.0.0.1") or target[1] != urlsplit(url).port):
        strays.append(target)
        raise OSError("blocked")

sys.addaudithook(allow_only_the_server)
from evolve.llm import ModelClient
assert "litellm" not in sys.modules

async def call(model):
    client = ModelClient(model, api_base=url)
    await client.start()
    replies.append((await client.complete([{"role": "user", "content": model}])).text)
    await client.close()

for model in ("llama-3-local", "llama-3-local", "ollama_chat/local", "anthropic/local"):
    thread = threading.Thread(target=asyncio.run, args=(call(model),))
    thread.start()
    thread.join()
assert (replies, strays) == (["ok"] * 4, []), (replies, strays)
assert "FROM_DOTENV" not in os.environ
"""


def test_litellm_is_silent_stays_on_the_named_host_and_works_in_one_thread_after_another(tmp_path):
    (tmp_path / ".env").write_text("FROM_DOTENV=1\n")
    ollama = {"model": "local", "message": {"role": "assistant", "content": "ok"}, "done": True}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LITELLM")}
    with ScriptedLLM(in_turn(503, "ok", completion("ok") | {"usage": None}, ollama, ANTHROPIC_REPLY)) as server:
        command = [sys.executable, "-c", QUIET_PROGRAM, server.url]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
