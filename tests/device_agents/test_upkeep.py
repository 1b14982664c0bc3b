"""A real agent on a small disk that fills, and whose compiler is replaced. The compiler is g++ behind a script."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from device_agents.records import Candidate, Depth, Job, Reason
from evolve.agent_client import AgentAway, AgentClient, Remote
from evolve.config import AgentConfig, Config
from evolve.pool import Pool
from evolve.seats import Need
from tests.command import wait_until
from tests.device_agents.agents import TOKEN, away
from tests.judge.samples import GATE, gate
from tests.namespaces import SmallDisk
from tests.replayed_device import free_port

BRISK = """
from device_agents.__main__ import run
from device_agents.daemon import space, upgrades
space._LEAST_REST_S, upgrades.SETTLE_S = 0.5, 0.5
run()
"""
FULL = "No space left on device"


def install_compiler(path, release):
    draft = path.with_name("draft")
    version = f'[ "$1" = --version ] && echo "g++ release {release}" && exit'
    draft.write_text(f'#!/bin/sh\n{version}\nexec {shutil.which("g++")} -DRELEASE={release} "$@"\n')
    draft.chmod(0o755)
    draft.replace(path)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("upkeep"), f"127.0.0.1:{free_port()}"
    (folder / "token").write_text(TOKEN)
    (compiler := folder / "bin/c++").parent.mkdir()
    install_compiler(compiler, 1)
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(SmallDisk(folder / "disk", 300))
        places = {"TMPDIR": str(disk.folder), "KERNELFARM_CACHE": f"{disk.folder}/cache", "CXX": str(compiler)}
        flags = ["--listen", address, "--token-file", folder / "token", "--device=cpu", "--threads=1"]
        command = [*disk.enter, sys.executable, "-c", BRISK, *flags]
        process = stack.enter_context(subprocess.Popen(command, env=os.environ | places, stdout=subprocess.PIPE))
        stack.callback(process.kill)
        assert process.stdout.readline()
        client = stack.enter_context(contextlib.closing(AgentClient(address, TOKEN, "the agent")))
        config = Config(agents=(AgentConfig(address=address, token_file=folder / "token"),), lease=6)
        yield types.SimpleNamespace(client=client, disk=disk, compiler=compiler, config=config)


def job(source):
    return Job(GATE, Candidate(source), Depth.SCREEN, baselines=("eager",))


def judged(agent, source):
    return asyncio.run(Remote(agent.client).evaluate(job(source)))


def binaries(agent):
    return set((agent.disk.path / "cache/binaries").iterdir())


@contextlib.contextmanager
def in_hand(agent, source):
    """A coordinator's pool has the agent judge `source`. Gives its verdict to come, and what the pool has said."""
    said, before = [], binaries(agent)

    async def ask():
        async with Pool(agent.config, said.append) as pool:
            need = Need(pool.devices[0][1].kind)
            return await pool.ask(need, lambda remote: remote.evaluate(job(source)), patience_s=120)

    with ThreadPoolExecutor(1) as background:
        verdict = background.submit(asyncio.run, ask())
        wait_until(lambda: verdict.done() or any(path.suffix == ".json" for path in binaries(agent) - before))
        yield verdict, said


def test_a_candidate_cannot_plead_a_full_disk(agent):
    assert judged(agent, gate(cpp=f"#error {FULL}")).reason is Reason.COMPILE_ERROR
    assert judged(agent, gate(top=f"raise OSError(28, {FULL!r})")).reason is Reason.RUNTIME_ERROR
    assert away(agent.client) == ("",)


def test_work_waits_while_the_disk_is_full(agent):
    source = gate(pragma="// on a full disk", top="time.sleep(1)")
    with in_hand(agent, source) as (verdict, said):
        with agent.disk.full():
            wait_until(lambda: any("takes no work: the disk of" in line for line in said))
            with pytest.raises(AgentAway, match="nearly full; it needs 256 MB free"):
                judged(agent, gate())
            assert not verdict.done()
        assert verdict.result().accepted
    assert said[-1].endswith("takes work again")
    assert {path.suffix for path in binaries(agent)} == {".json"}


def test_the_cache_may_be_removed_to_make_room(agent):
    shutil.rmtree(agent.disk.path / "cache")
    assert judged(agent, gate()).accepted
    assert len(binaries(agent)) == 1


def test_a_new_compiler_is_noticed_and_no_death_is_counted(agent, monkeypatch):
    monkeypatch.setattr("evolve.pool._MOST_DEATHS", 1)
    before = asyncio.run(agent.client.identify())
    assert before.devices[0].software.items() >= {"PyTorch": torch.__version__, "C++": "g++ release 1"}.items()
    assert "Triton" not in before.devices[0].software  # a processor only interprets it
    source = gate(pragma='static_assert(RELEASE == 1, "built afresh");', top="time.sleep(1)")
    with in_hand(agent, source) as (verdict, said):
        install_compiler(agent.compiler, 2)
        assert "built afresh" in verdict.result().message
    assert any("c++ has changed" in line for line in said)
    after = asyncio.run(agent.client.identify())
    assert after.instance != before.instance
    assert after.devices[0].software == before.devices[0].software | {"C++": "g++ release 2"}
    assert after.devices[0].bandwidth_gb_s
