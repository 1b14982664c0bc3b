"""The agent as a process. Its judge is a mock, except where a test says that it is real."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from device_agents.__main__ import main
from device_agents.daemon import options
from device_agents.daemon.scratch import scratch_folder
from device_agents.records import InfrastructureError
from device_agents.sandbox.policy import PACKAGE
from device_agents.service import start_server
from evolve import credentials
from evolve.agent_client import AgentAway, AgentClient, AgentLost
from evolve.credentials import make_credentials
from tests.command import wait_until
from tests.device_agents.agents import TOKEN, MockJudge, away, evaluate
from tests.replayed_device import free_port

ROOT = Path(__file__).parents[2]


@pytest.fixture
def launch(tmp_path):
    """Gives an agent's process and a client."""
    (tmp_path / "token").write_text(TOKEN)
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "KERNELFARM_CACHE": str(tmp_path / "cache")}
    with contextlib.ExitStack() as stack:

        def launch(*flags, program=("-m", "tests.device_agents.agents"), cwd=ROOT, tls_ca=None, **popen):
            address = f"127.0.0.1:{free_port()}"
            command = [sys.executable, *program, "--listen", address, "--token-file", tmp_path / "token", *flags]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, cwd=cwd, env=environment, **pipes, **popen))
            stack.callback(process.kill)
            process.address = address
            if not process.stdout.readline():
                return process, None
            return process, stack.enter_context(contextlib.closing(AgentClient(address, TOKEN, "the agent", tls_ca)))

        yield launch


@contextlib.contextmanager
def working(client, folder):
    """A call that is in hand until the file `go` is made."""
    with ThreadPoolExecutor(1) as background:
        call = background.submit(evaluate, client, f"# wait for {folder}/go")
        try:
            wait_until((folder / "go.started").exists)
            yield call
        finally:
            (folder / "go").touch()


def test_it_drains_on_sigterm(launch, tmp_path):
    process, client = launch()
    with working(client, tmp_path) as call, grpc.insecure_channel(process.address) as channel:
        changes = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(changes).status == health_pb2.HealthCheckResponse.SERVING
        process.terminate()
        assert next(changes).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert away(client) == ("draining",)
        with pytest.raises(AgentAway, match="draining"):
            evaluate(client)
    assert call.result().accepted
    assert process.wait() == 0
    assert not any((tmp_path / "tmp").iterdir())
    log = process.stderr.read()
    assert "draining, with 1 in hand" in log
    assert TOKEN not in log


@pytest.mark.parametrize("cause", ["a second signal", "the time limit"])
def test_a_drain_can_be_cut_short(launch, tmp_path, cause):
    process, client = launch(*["--drain-seconds=0.2"] * (cause == "the time limit"))
    with working(client, tmp_path) as call:
        process.terminate()
        if cause == "a second signal":
            wait_until(lambda: away(client) == ("draining",))
            process.send_signal(signal.SIGINT)
        assert isinstance(call.exception(), AgentLost)
        assert process.wait() == 0


def test_a_local_agent_ends_at_once(launch, tmp_path):
    (tmp_path / "own").mkdir()
    process, client = launch(f"--private-folder={tmp_path}/own", stdin=subprocess.PIPE)
    with working(client, tmp_path) as call:
        process.terminate()
        assert isinstance(call.exception(), AgentLost)
        assert process.wait() == 0
    assert not (tmp_path / "own").exists()


def test_a_start_clears_what_killed_agents_left_and_trims_the_cache(launch, tmp_path):
    def folders():
        return set((tmp_path / "tmp").iterdir())

    (tmp_path / "tmp/kernelfarm-notes").mkdir()
    launch()
    kept = folders()
    killed, _ = launch()
    killed.kill()
    killed.wait()
    (abandoned,) = folders() - kept
    stale = tmp_path / "cache/binaries/stale.json"
    stale.parent.mkdir(parents=True)
    stale.write_bytes(os.urandom(2 << 20))
    launch("--cache-gb=0.001")
    assert kept < folders()
    assert not abandoned.exists()
    wait_until(lambda: not stale.exists())


def test_a_local_agent_writes_nothing_once_it_serves(launch, tmp_path):
    (tmp_path / "own").mkdir()
    process, client = launch(f"--private-folder={tmp_path}/own", stdin=subprocess.PIPE)
    with pytest.raises(AgentAway, match="no device 7"):
        evaluate(client, device=7)
    assert process.communicate() == ("", "")


def test_a_local_agents_folder_is_cleared_though_the_agent_never_started():
    script = "import os, sys; from evolve import local_agent; sys.executable = 'true'\n"
    script += "agent = local_agent.LocalAgent(local_agent.Config()); os._exit(0)"
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": short}, check=True)
        (abandoned,) = Path(short).iterdir()
        with scratch_folder(Path(tempfile.mkdtemp(dir=short))):
            assert not abandoned.exists()


def test_a_log_file_is_rotated(launch, tmp_path):
    small = "from device_agents.daemon import log; log.FILE_BYTES = 200"
    program = f"{small}; import runpy; runpy.run_module('tests.device_agents.agents', run_name='__main__')"
    process, client = launch("--log", tmp_path / "agent.log", program=("-c", program))
    for device in range(1, 16):
        with pytest.raises(AgentAway):
            evaluate(client, device=device)
    assert "it has no device 15" in (tmp_path / "agent.log").read_text()
    assert [path.stat().st_size <= 200 for path in tmp_path.glob("agent.log*")] == [True] * 4
    process.terminate()
    assert process.communicate() == ("", "")


def test_a_language_with_no_toolchain_is_refused_at_the_start(launch):
    process, _ = launch("--language", "C++, SYCL")
    assert process.wait() == 3
    assert process.stderr.read().endswith("sycl: no device here has its toolchain; install it with: make sycl\n")


def test_bad_flags_and_files_get_one_clear_error(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("device_agents.daemon.scratch.scratch_folder", lambda _: pytest.fail("it went ahead"))
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    a, _ = make_credentials(tmp_path, ["a", "b"])
    monkeypatch.setattr(credentials, "HOST_DAYS", -1)
    make_credentials(tmp_path, ["old"])
    Path("empty").touch()
    for whole, name in ((a.tls_cert, "torn.pem"), (a.tls_key, "torn.key")):
        lines = whole.read_text().splitlines()
        Path(name).write_text("\n".join(lines[:1] + lines[2:]))
    Path("locked.key").write_text(a.tls_key.read_text().replace("PRIVATE", "ENCRYPTED PRIVATE"))
    for flags, words in {
        "--listen 7411": "must be HOST:PORT",
        "--listen 127.0.0.1:0": "must be HOST:PORT",
        "--listen 0.0.0.0:7411": "needs TLS",
        "--token-file absent": "cannot read the token file absent",
        "--token-file empty": "must hold a token",
        "--tls-cert agent-a.pem": "go together",
        "--tls-cert absent --tls-key agent-a.key": "cannot read the TLS certificate absent",
        "--tls-cert agent-a.key --tls-key agent-a.pem": "holds no certificate",
        "--tls-cert torn.pem --tls-key agent-a.key": "torn.pem is damaged",
        "--tls-cert agent-a.pem --tls-key torn.key": "torn.key is damaged",
        "--tls-cert agent-a.pem --tls-key locked.key": "has a passphrase",
        "--tls-cert agent-a.pem --tls-key agent-b.key": "does not belong to",
        "--tls-cert agent-old.pem --tls-key agent-old.key": "has expired",
        "--language fortran": "expected one of cpp",
        "--threads 0": "whole number above zero",
        "--cache-gb nan": "number above zero",
        "--log absent/log": "--log: cannot write to absent/log",
        "--hours never": "is not a day",
        "--colour": "--help",
    }.items():
        assert main(["--listen", f"127.0.0.1:{free_port()}", "--token-file", "token", *flags.split()]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InfrastructureError, match="already in use"):
        start_server([MockJudge()], f"127.0.0.1:{taken.getsockname()[1]}", TOKEN)


LIGHT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["cryptography", "grpc_health", "evolve", "typer", "yaml", "pydantic", "torch"]))
runpy.run_module("device_agents", run_name="__main__")
"""


def test_a_real_agent_runs_over_tls_from_a_copied_folder(launch, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "copy/device_agents")
    (entry,) = make_credentials(tmp_path, ["127.0.0.1"])
    flags = ["--tls-cert", entry.tls_cert, "--tls-key", entry.tls_key, "--device=CPU", "--threads=1", "--language=cpp"]
    process, client = launch(*flags, program=("-c", LIGHT), cwd=tmp_path / "copy", tls_ca=entry.tls_ca)
    assert client, process.stderr.read()
    (device,) = asyncio.run(client.identify()).devices
    assert (device.backend, device.cores, [tool.language for tool in device.toolchains]) == ("cpu", 1, ["cpp"])
    assert device.bandwidth_gb_s > 0
    process.terminate()
    assert process.wait() == 0


def test_the_systemd_unit(tmp_path):
    text = (ROOT / "deploy/kernelfarm-agent.service").read_text().replace("\\\n", "")
    settings = dict(line.split("=", 1) for line in text.splitlines() if "=" in line and line[0] != "#")
    program, _, _, *flags = settings["ExecStart"].split()
    assert options.parser("agent").parse_args(flags).drain_seconds < int(settings["TimeoutStopSec"])
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    unit = tmp_path / "kernelfarm-agent.service"
    unit.write_text(text.replace(program, sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, check=False)
    assert done.returncode == 0
    assert unit.name not in done.stderr
