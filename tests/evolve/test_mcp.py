"""`kernelfarm mcp`, driven over its standard streams by the official client."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

import evolve
from archive import lock
from device_agents.records import InputError
from evolve import desk_api, mcp_calls, mcp_views
from evolve.config import Config, SearchConfig
from tests.command import COMMAND, count, fenced, query, start, wait_until
from tests.replayed_device import kernel
from tests.scripted_llm import ScriptedLLM

READERS = {"status", "elites", "lineage", "kernel", "lessons"}
THREADED = "#pragma omp parallel for"


@pytest.fixture(autouse=True)
def own_lessons(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELFARM_LESSONS", str(tmp_path / "lessons.db"))


class Agent:
    def __init__(self, client):
        self.client, self.progress = client, []

    async def _call(self, tool, arguments):
        async def note(progress, total, message):
            self.progress.append(message)

        return await self.client.call_tool(tool, arguments, progress_callback=note)

    async def __call__(self, tool, **arguments):
        result = await self._call(tool, arguments)
        assert not result.is_error, result.content[0].text
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def error(self, tool, **arguments):
        result = await self._call(tool, arguments)
        assert result.is_error, result.structured_content
        return result.content[0].text


@contextlib.asynccontextmanager
async def connected(*arguments, mode="auto"):
    strays = []

    async def notice(message):
        strays.extend([message] if isinstance(message, Exception) else [])

    words = [*COMMAND[1:], "mcp", *map(str, arguments)]
    server = StdioServerParameters(command=COMMAND[0], args=words, env=dict(os.environ), cwd=Path.cwd())
    async with Client(server, mode=mode, message_handler=notice) as client:
        yield Agent(client)
    assert not strays  # lines on standard output that were not protocol


def running():
    """The processes that this test's server started, and the server."""
    found, mark = [], f"KERNELFARM_LESSONS={os.environ['KERNELFARM_LESSONS']}".encode()
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [int(entry.name)] if mark in (entry / "environ").read_bytes() else []
    return found


def is_free(out):
    return lock.holder(out) is None


def test_an_agent_begins_from_nothing_and_reaches_a_new_elite_and_best(task, out, replayed, tmp_path):
    replayed.seed = kernel(9)
    llm = ScriptedLLM(lambda operation, messages: fenced(kernel(1)))
    draft = tmp_path / "draft.py"
    draft.write_bytes(b"\xef\xbb\xbf" + kernel(3, pragma=THREADED).replace("\n", "\r\n").encode())

    async def session():
        async with connected(out, "--config", replayed.config) as agent:
            tools = (await agent.client.list_tools()).tools
            assert {tool.name for tool in tools} == READERS | {"start", "ask", "tell", "evaluate", "profile"}
            assert {tool.name for tool in tools if tool.annotations.read_only_hint} == READERS
            assert all(each["description"] for tool in tools for each in tool.input_schema["properties"].values())
            assert "open one with `start`" in await agent.error("status")
            assert 'did you mean "size"' in await agent.error("start", task=str(task), set={"sise": 1})

            opening = await agent("start", task=str(task), set={"size": 515})
            seed = opening["best"]["id"]
            assert (opening["best"]["latency_ms"], opening["llm_calls"]) == (9, 0)
            assert (await agent("elites"))["total"] == 1

            before = count(out, "proposals")
            tried = await agent("evaluate", file=str(draft))
            assert (tried["accepted"], tried["latency_ms"]) == (True, 3)
            wrong = await agent("evaluate", source=kernel(1, extra="FAILS = 'wrong_result'"))
            assert (wrong["accepted"], wrong["reason"]) == (False, "wrong_result")
            profiled = await agent("profile")
            assert (profiled["id"], replayed.jobs[-1].profile) == (seed, True)
            assert {"bottleneck", "evidence"} <= set(profiled)
            [(baseline,)] = query(out, "SELECT id FROM attempts WHERE mutator = 'baseline'")
            assert (await agent("profile", id=baseline))["latency_ms"] == 10
            assert count(out, "proposals") == before

            question = await agent("ask")
            assert "size = 515" in json.dumps(question["messages"])
            told = await agent("tell", id=question["id"], file=str(draft), summary="use threads", model="agent")
            assert (told["elite"], told["new_best"]) == (True, True)
            elites = await agent("elites")
            winner = elites["elites"][0]
            assert (elites["total"], elites["best"], winner["latency_ms"]) == (2, winner["id"], 3)
            assert "source" not in winner
            assert (await agent("kernel"))["source"] == kernel(3, pragma=THREADED)
            first, last = (await agent("lineage"))["steps"]
            assert (first["id"], last["id"], last["gain"]) == (seed, winner["id"], 3)
            assert (last["note"], "+MS = 3" in last["diff"]) == ("use threads", True)
            assert (await agent("status"))["yields"][0]["model"] == "agent"
            assert (await agent("lessons", bottleneck="Scalar code"))["lessons"]
            assert [m["role"] for m in (await agent("ask", system=False))["messages"]] == ["user"]
            assert any(line.startswith("tell") for line in agent.progress)

            for tool in ("kernel", "lineage", "profile"):
                assert "no attempt 'nothing'" in await agent.error(tool, id="nothing")
            assert "nothing" in await agent.error("tell", id="nothing", reply=kernel(2))
            for tool in ("ask", "elites", "lessons"):
                assert "there is no campaign in" in await agent.error(tool, campaign=str(tmp_path / "none"))
            assert "either `source` or `file`" in await agent.error("evaluate")
            assert "does not exist" in await agent.error("evaluate", file="none.py")
            assert "over the limit of 1 MB" in await agent.error("evaluate", source="#" * (2 << 20))
            assert "less than or equal to 50" in await agent.error("elites", count=5000)
            replayed.token_file.write_text("another\n")
            assert "token" in await agent.error("evaluate", file=str(draft))
            assert (await agent("status"))["best"]["id"] == winner["id"]

    with llm:
        replayed.configure(f"llm: {{model: openai/scripted, api_base: '{llm.url}'}}\n")
        asyncio.run(session())
    assert not llm.requests
    assert "MS = 3" in (out / "best.py").read_text()
    assert not (tmp_path / "none").exists()


def test_beside_a_live_run_in_the_current_folder_with_an_older_client(task, out, replayed, monkeypatch):
    replayed.delay_s = 0.2

    async def session():
        async with connected("--config", replayed.config, mode="legacy") as agent:
            question = await agent("ask")
            assert (await agent("tell", id=question["id"], reply=fenced(kernel(1, pragma=THREADED))))["accepted"]
            status = await agent("status")
            assert (status["best"]["latency_ms"], status["stopped"]) == (1, None)
            assert (await agent("elites"))["elites"][0]["id"] == status["best"]["id"]
            assert (await agent("lineage"))["steps"][-1]["note"] == "a change"

    with start("run", task, "--out", out, "--time", "5m", "--config", replayed.config) as live:
        try:
            wait_until(lambda: count(out, "elites"))
            monkeypatch.chdir(out)
            asyncio.run(session())
            assert live.poll() is None
        finally:
            live.send_signal(signal.SIGINT)
            live.communicate()


def test_a_cancel_or_a_hang_up_in_mid_call_leaves_nothing_running_and_the_lock_free(task, out, replayed):
    evolve.run(task, out, budget=2, config=replayed.config, quiet=True)
    judge, begun, released = replayed.evaluate, threading.Semaphore(0), threading.Event()

    def stall(job):
        if "STALLS" in job.candidate.source:
            begun.release()
            released.wait(120)
        return judge(job)

    async def in_mid_call(agent, number):
        question = await agent("ask")
        call = asyncio.create_task(agent("tell", id=question["id"], reply=kernel(4, extra=f"STALLS = {number}")))
        assert await asyncio.to_thread(begun.acquire, timeout=60)
        assert not is_free(out)
        return call

    async def session():
        async with connected(out, "--config", replayed.config) as agent:
            call = await in_mid_call(agent, 1)
            assert (await agent("status"))["evaluations"] == 2  # readers do not wait for the judge
            assert len(running()) == 2
            call.cancel()
            await asyncio.to_thread(wait_until, lambda: len(running()) == 1, 30)
            assert is_free(out)
            call = await in_mid_call(agent, 2)
        await asyncio.gather(call, return_exceptions=True)

    replayed.evaluate = stall
    try:
        asyncio.run(session())
        wait_until(lambda: not running(), 30)
        assert is_free(out)
    finally:
        released.set()


@pytest.mark.slow
def test_with_the_real_judge_a_cpp_kernel_becomes_an_elite(task, out):
    evolve.run(task, out, budget=1, device="cpu", quiet=True)

    async def session():
        async with connected(out) as agent:
            assert (await agent("elites"))["total"] == 0
            question = await agent("ask")
            agent.progress.clear()
            told = await agent("tell", id=question["id"], reply=fenced(kernel(0)))
            assert (told["accepted"], told["elite"]) == (True, True)
            assert len(agent.progress) > 1
            [elite] = (await agent("elites", sources=True))["elites"]
            assert (elite["id"], elite["source"]) == (told["id"], kernel(0))

    asyncio.run(session())


def test_results_stay_small_whatever_the_archive_holds(task, out, replayed):
    filler = "".join(f"FILLER_{number} = {number}\n" for number in range(3000))
    replayed.seed = kernel(9)
    evolve.run(task, out, budget=2, config=replayed.config, quiet=True)
    large = kernel(2, pragma=THREADED, extra=filler)
    desk_api.tell(out, desk_api.ask(out, config=replayed.config).id, large, config=replayed.config, quiet=True)
    elites, lineage = mcp_views.elites(out, None, None, None, 50, True), mcp_views.lineage(out, None, 50, 50)
    assert [each["source"] for each in elites["elites"]] == ["[no room here; call kernel with this id]", kernel(9)]
    assert lineage["steps"][-1]["diff"].endswith("more characters]")
    pages = [mcp_views.kernel(out, None, 0)]
    while offset := pages[-1]["next_offset"]:
        pages.append(mcp_views.kernel(out, None, offset))
    assert "".join(page["source"] for page in pages) == large
    inflated = mcp_views.verdict({"message": "e" * 10**6, "evidence": {"kernels": [{"name": "k" * 999}] * 999}})
    assert inflated["evidence"]["kernels"]
    assert max(len(json.dumps(each)) for each in (elites, lineage, inflated, *pages)) < 30_000


def test_lessons_follow_the_configuration_or_else_the_campaign(task, out, replayed, tmp_path):
    def lessons(setting, bottleneck=None):
        return mcp_views.lessons(None, Config(search=SearchConfig(lessons=setting)), "C++", bottleneck, None, 4)

    assert (len(lessons(True)["lessons"]), lessons(True)["warnings"]) == (4, [])
    assert lessons(False)["lessons"] == []
    (tmp_path / "own.db").write_text("not a database, though long enough to be taken for one" * 9)
    assert "own.db" in lessons(str(tmp_path / "own.db"))["warnings"][0]
    with pytest.raises(InputError, match="choose from library-calls"):
        lessons(True, "slowness")
    replayed.configure("search: {lessons: false}\n")
    evolve.run(task, out, budget=2, config=replayed.config, quiet=True)
    found = mcp_views.lessons(out, Config(), None, None, None, 4)
    assert (found["language"], found["lessons"]) == ("cpp", [])


def test_start_on_an_existing_campaign_keeps_its_settings(task, out, replayed):
    replayed.configure("judge: {timeout: 20m}\nsearch: {lessons: false}")
    evolve.run(task, out, budget=1, config=replayed.config, quiet=True)
    replayed.configure()
    mcp_calls.start(str(out), str(replayed.config), str(task), None, None, None)
    first, *_, second = (json.loads(row[0]) for row in query(out, "SELECT settings FROM runs ORDER BY number"))
    assert (second["judge"], second["search"]["lessons"]) == (first["judge"], False)


def test_a_file_named_dash_is_not_the_worker_s_own_input(out):
    with pytest.raises(InputError, match="file - does not exist"):
        mcp_calls.tell(str(out), None, "q", None, "-", None, None)


def test_other_commands_do_not_import_the_sdk():
    subprocess.run([sys.executable, "-c", "import sys, evolve.cli; assert 'mcp' not in sys.modules"], check=True)
