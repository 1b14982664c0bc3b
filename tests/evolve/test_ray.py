"""Real Ray, always inside network namespaces."""

import asyncio
import dataclasses
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from device_agents.languages import LANGUAGES
from device_agents.records import Device, InfrastructureError, InputError, Reason, Task, Toolchain
from evolve.config import parse_duration
from evolve.ray_engine import RayEngine
from mutators.rules import rewrites
from tests.command import COMMAND, json_lines, query, wait_until
from tests.evolve.conftest import TUNABLE
from tests.evolve.ray_coordinator import Coordinator, held, kill_workers, surroundings, unpicklable, where
from tests.namespaces import Network
from tests.ray_cluster import Cluster, needs_ray
from tests.replayed_device import kernel

pytestmark = needs_ray

ROOT = Path(__file__).parents[2]
CPU = Device("cpu", "cpu", "cpu", "avx2", 2, 1 << 30)
TRITON_TASK = Task("example", LANGUAGES["triton"].example_task)


def opened(host, address, **options):
    coordinator = Coordinator(host, address, **options)
    coordinator.opened.result()
    return coordinator


def refusal(host, address, **options):
    coordinator = Coordinator(host, address, **options)
    error = coordinator.opened.exception()
    assert isinstance(error, InfrastructureError)
    assert coordinator.close() == (0, "", "")
    return str(error)


def on_ray(coordinator):
    return coordinator.compute(where).result()[2]


def left_on(host):
    return [*host.processes().values(), *host.tmp.iterdir()]


@pytest.fixture
def desk():
    with Network("desk") as network:
        yield network["desk"]


@pytest.fixture(scope="module")
def private():
    with Network("desk") as network:
        stray = {"OPENAI_API_KEY": "sk-secret", "RAY_AUTH_MODE": "disabled", "RAY_ADDRESS": "desk:1"}
        yield network["desk"], opened(network["desk"], "local", env=stray)


def test_a_function_runs_as_a_task_of_its_name_and_sees_no_key(private):
    _, coordinator = private
    name, environment = coordinator.compute(surroundings).result()
    assert name == "surroundings"
    assert "sk-secret" not in str(environment)
    assert coordinator.compute(rewrites, kernel(1), CPU).result() == rewrites(kernel(1), CPU)
    assert coordinator.compute(bytes, 3 << 20).result() == bytes(3 << 20)


def test_its_own_exception_comes_back_as_itself(private):
    error = private[1].compute(parse_duration, "soon").exception()
    assert type(error) is InputError
    assert str(error).endswith('got "soon"')
    assert "On Ray node desk" in error.__notes__[0]


def test_a_result_that_cannot_travel_is_computed_here(private):
    _, coordinator = private
    assert isinstance(coordinator.compute(unpicklable).exception(), TypeError)  # nor can it travel on to this test
    assert "unpicklable or its result cannot be pickled" in coordinator.said[-1]


def test_a_task_is_cancelled_with_its_caller(private, tmp_path):
    _, coordinator = private
    call = coordinator.compute(held, tmp_path, 1)
    wait_until((tmp_path / "desk-1").exists)
    coordinator.cancel(call)
    wait_until((tmp_path / "cancelled").exists)
    assert on_ray(coordinator)


@pytest.mark.parametrize(("deaths", "ends_on_ray"), [(1, True), pytest.param(3, False, marks=pytest.mark.slow)])
def test_a_task_outlives_its_workers(private, tmp_path, deaths, ends_on_ray):
    assert private[1].compute(kill_workers, tmp_path, deaths).result()[2] is ends_on_ray
    assert len(os.listdir(tmp_path)) == deaths


def triton_version():
    names = importlib.metadata.packages_distributions().get("triton") or pytest.skip("Triton is not installed")
    return f"Triton {importlib.metadata.version(names[0])}"


def card(isa, version):
    return Device(isa, isa, "cuda" if "sm" in isa else "rocm", isa, 100, 1 << 36, {}, (Toolchain("triton", version),))


@pytest.mark.parametrize("isa", ["sm_90", "gfx942"])
def test_a_triton_kernel_is_cross_compiled(private, isa):
    device, source = card(isa, triton_version()), LANGUAGES["triton"].example
    _, coordinator = private
    built = coordinator.rehearse(TRITON_TASK, source, device, 300).result()
    assert built and built.accepted, coordinator.said
    assert built.latency_ms is None
    broken = coordinator.rehearse(TRITON_TASK, source.replace("tl.store(", "tl.stow("), device, 300).result()
    assert broken.reason is Reason.COMPILE_ERROR
    assert "stow" in broken.message


def test_a_build_that_says_nothing_of_the_card_is_left_to_its_agent(private):
    device, source = card("sm_90", triton_version()), LANGUAGES["triton"].example
    _, coordinator = private
    assert coordinator.rehearse(TRITON_TASK, source, dataclasses.replace(device, isa="avx2"), 300).result() is None
    assert coordinator.rehearse(TRITON_TASK, f"{source}\nimport os; os.abort()", device, 300).result() is None
    for _ in range(2):
        assert coordinator.rehearse(TRITON_TASK, source, card("sm_90", "0.1"), 300).result() is None
    assert sum("here and 0.1 there" in line for line in coordinator.said) == 1


def test_a_private_instance_is_closed_to_others_and_reaches_for_nothing(private):
    host, coordinator = private
    _, environment = coordinator.compute(surroundings).result()
    assert {address for address, _ in host.listeners()} == {"127.0.0.1"}
    assert host.strays() == 0
    assert not (host.home / ".ray").exists()
    assert Path(environment["RAY_AUTH_TOKEN_PATH"]).parent.stat().st_mode & 0o077 == 0
    raylet = next(line for line in host.processes().values() if "--raylet_socket_name" in line)
    assert "token" in refusal(host, raylet.partition("--gcs-address=")[2].split()[0], env={"RAY_AUTH_TOKEN": "other"})


def test_nothing_is_printed_or_left_behind(private):
    host, coordinator = private
    assert on_ray(coordinator)
    assert coordinator.close() == (0, "", "")
    assert left_on(host) == []


@pytest.mark.slow
def test_a_private_instance_is_replaced_and_ends_with_a_killed_coordinator(desk, tmp_path):
    coordinator = opened(desk, "local")
    call = coordinator.compute(held, tmp_path, 1)
    wait_until((tmp_path / "desk-1").exists)
    os.kill(next(pid for pid, line in desk.processes().items() if "--raylet_socket_name" in line), signal.SIGKILL)
    wait_until(lambda: any("it is lost" in line for line in coordinator.said))
    (tmp_path / "go").touch()
    assert call.result() == (1, "desk", False)
    wait_until(lambda: on_ray(coordinator))
    coordinator.process.kill()
    wait_until(lambda: not left_on(desk))


@pytest.mark.slow
def test_it_runs_twice_in_one_process_and_leaves_it_as_it_was(desk):
    script = """
import signal, sys
from evolve.driver import drive
from evolve.ray_engine import RayEngine
from tests.evolve.ray_coordinator import where

async def once():
    async with RayEngine("local", lambda text: None) as engine:
        return (await engine.compute(where))[2]

print(drive(once()), drive(once()), "ray" in sys.modules, signal.getsignal(signal.SIGTERM).name)
"""
    done = desk.run([sys.executable, "-c", script])
    assert (done.stdout, done.stderr) == ("True True False SIG_DFL\n", "")
    assert left_on(desk) == []


def test_an_address_that_does_not_answer_is_an_error(desk):
    assert "Ray at desk:6379 cannot be used: nothing answers there" in refusal(desk, "desk:6379")
    assert "no Ray node is running on this machine" in refusal(desk, "auto")
    assert left_on(desk) == []


@pytest.mark.parametrize("address", ["head", "ray://head:10001", "head:port", ":6379", "head:99999", ""])
def test_an_address_of_another_form_is_refused(address):
    with pytest.raises(InputError, match="expected local, auto or the head's HOST:PORT"):
        RayEngine(address, print)


def test_a_missing_ray_names_its_remedy(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InfrastructureError, match="pip install ray"):
        asyncio.run(RayEngine("local", print).__aenter__())


@pytest.mark.parametrize("fate", ["kill", pytest.param("cut", marks=pytest.mark.slow)])
def test_every_result_arrives_once_though_a_node_is_lost(tmp_path, fate):
    with Network("head", "worker") as network:
        cluster = Cluster(network["head"], network["worker"])
        coordinator = opened(network["head"], cluster.address, patience_s=120)
        assert coordinator.width() == 2
        calls = [coordinator.compute(held, tmp_path, value) for value in range(6)]
        wait_until(lambda: any(tmp_path.glob("worker-*")))
        getattr(network["worker"], fate)()
        (tmp_path / "go").touch()
        assert [call.result() for call in calls] == [(value, "head", True) for value in range(6)]
        assert coordinator.close() == (0, "", "")


@pytest.mark.slow
def test_the_search_goes_on_without_the_head_and_returns_to_it(tmp_path):
    with Network("head", "desk") as network:
        head, desk = network["head"], network["desk"]
        cluster = Cluster(head)
        assert "copy ~/.ray/auth_token" in refusal(desk, cluster.address)
        cluster.share_token(desk)
        assert "this machine is not one of its nodes" in refusal(desk, cluster.address)
        cluster.join(desk, cpus=0)
        coordinator = opened(desk, "auto")
        calls = [coordinator.compute(held, tmp_path, value) for value in range(3)]
        wait_until(lambda: any(tmp_path.glob("head-*")))
        head.kill()
        (tmp_path / "go").touch()
        assert [call.result() for call in calls] == [(value, "desk", False) for value in range(3)]
        assert coordinator.width() == 4  # the coordinator's own threads
        cluster.start_head()
        cluster.join(desk, cpus=0)
        wait_until(lambda: len(coordinator.said) > 2, 240)
        assert coordinator.compute(where).result() == (None, "head", True)
        lost = "it is lost; the search goes on without it for now"
        assert coordinator.said == [f"Ray at auto: {news}" for news in ("1 CPU on 1 node", lost, "1 CPU on 1 node")]
        assert coordinator.close() == (0, "", "")


@pytest.mark.slow
def test_a_full_cluster_holds_nothing_up(desk, tmp_path):
    cluster = Cluster(desk)
    other, coordinator = opened(desk, "localhost:6379"), opened(desk, cluster.address, patience_s=5)
    other.compute(held, tmp_path, 1)
    wait_until((tmp_path / "desk-1").exists)
    assert not on_ray(coordinator)
    wait_until(lambda: "no worker is free" in coordinator.said[-1])
    (tmp_path / "go").touch()
    wait_until(lambda: on_ray(coordinator))


@pytest.mark.slow
def test_a_node_with_another_kernelfarm_or_none_gets_no_work(tmp_path):
    for package in ("archive", "device_agents", "evolve", "mutators", "surrogate"):
        shutil.copytree(ROOT / package, tmp_path / "other" / package)
    (tmp_path / "other/mutators/extra.py").write_text("NEW = 1\n")
    (tmp_path / "none").mkdir()
    (tmp_path / "none/evolve.py").write_text("raise ModuleNotFoundError(\"No module named 'evolve'\")\n")
    with Network("head", "other", "none") as network:
        cluster = Cluster(network["head"])
        for name in ("other", "none"):
            cluster.join(network[name], env={"PYTHONPATH": str(tmp_path / name)})
        coordinator = opened(network["head"], cluster.address, patience_s=120)

        def settled():
            assert {call.result() for call in [coordinator.compute(where) for _ in range(6)]} == {(None, "head", True)}
            return coordinator.width() == 1

        wait_until(settled)
        warnings = sorted(line.partition(": ")[2].partition(";")[0] for line in coordinator.said if "no work" in line)
        assert warnings == [
            "node none gets no work, since it cannot import kernelfarm (No module named 'evolve')",
            "node other gets no work, since its kernelfarm differs from this run's",
        ]


@pytest.mark.slow
def test_a_node_keeps_one_agent_warm_until_the_run_ends(desk):
    device, cluster = card("sm_90", triton_version()), Cluster(desk)
    coordinator = opened(desk, cluster.address)

    def agents():
        return {pid for pid, line in desk.processes().items() if "--private-folder" in line}

    def build():
        return coordinator.rehearse(TRITON_TASK, LANGUAGES["triton"].example, device, 300).result()

    assert build().accepted
    (first,) = agents()
    assert build().accepted
    assert agents() == {first}
    os.kill(first, signal.SIGTERM)
    wait_until(lambda: not agents())
    assert build().accepted
    assert coordinator.close() == (0, "", "")
    wait_until(lambda: not any("device_agents" in line for line in desk.processes().values()))


def test_a_run_proposes_on_a_private_instance(desk, task, out, tmp_path):
    serve = """
import pathlib, sys
from tests.replayed_device import ReplayedDevice

with ReplayedDevice(pathlib.Path(sys.argv[1]), seed=sys.argv[2]) as device:
    device.configure("ray: local\\n")
    print(device.config, flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    device = desk.start([sys.executable, "-c", serve, tmp_path, kernel(5, extra=TUNABLE)], **pipes)
    options = ["--config", device.stdout.readline().strip(), "--budget", 30, "--seed", 1, "--json"]
    run = desk.start([*COMMAND, "run", task, "--out", out, *options], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    # A private instance starts no worker until it is given a task.
    wait_until(lambda: run.poll() is not None or any(line.startswith("ray::") for line in desk.processes().values()))
    assert run.poll() is None, run.communicate()
    output, errors = run.communicate()
    assert run.returncode == 0, errors
    assert json_lines(output)[-1]["evaluations"] == 30
    assert query(out, "SELECT count(*) FROM attempts WHERE mutator = 'parameters'")[0][0] > 10
    (notice,) = (line for line in errors.splitlines() if "Ray" in line)
    assert "on 1 node" in notice
    device.communicate()
    assert left_on(desk) == []
    assert desk.strays() == 0
