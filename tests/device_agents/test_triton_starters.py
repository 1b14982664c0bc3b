"""Triton starters with no card: right in the interpreter, tunable, and within NVIDIA's and AMD's limits."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from device_agents.judge.judge import Judge
from device_agents.records import Task
from mutators.parameters import read_template
from tests.device_agents.triton_starter_cases import ATTEND, HUGE, ONE_OF_EACH, OTHERS, SMALL, case, sources

pytest.importorskip("triton")

SCRIPT = Path(__file__).with_name("triton_starter_checks.py")
SMALLEST_SHARED_BYTES = 64 << 10


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    judge = Judge(tmp_path_factory.mktemp("scratch"), "cpu", threads=1)
    yield judge
    judge.close()


@pytest.mark.parametrize(
    ("mode", "cases"),
    [
        pytest.param("start", ONE_OF_EACH, id="each family"),
        pytest.param("start", OTHERS, id="other shapes", marks=pytest.mark.slow),
        pytest.param("long", SMALL, id="64-bit offsets", marks=pytest.mark.slow),
        pytest.param("moved", SMALL, id="other parameters", marks=pytest.mark.slow),
    ],
)
def test_starters_equal_pytorch_in_the_interpreter(tmp_path, mode, cases):
    environment = os.environ | {"PYTHONPATH": str(SCRIPT.parents[2]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, SCRIPT, tmp_path, mode, *cases]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{done.stdout.splitlines()[-1:]}\n{done.stderr}"


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_task_has_long_offsets_and_starts_within_its_space(name):
    for source in sources(HUGE[name].source, "meta").values():
        template = read_template(source)
        assert template.space.size > 1 and template.space.allows(template.point)
        assert "tl.int64" in source


def test_products_are_exact_unless_tf32_is_allowed(monkeypatch):
    task = ONE_OF_EACH["linear"].source
    for allowed, precision in ((False, "ieee"), (True, "tf32")):
        monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(allow_tf32=allowed))
        assert f'input_precision="{precision}"' in sources(task)["matmul"]


def test_no_starter_is_a_library_call_alone():
    assert [*sources(case("", "x.T @ y", (19, 33), (19, 5)).source)] == ["matmul"]
    assert not sources(case("", f"{ATTEND}(x, x, x)", (1, 2, 9, 300)).source)


def test_equal_layers_share_a_kernel_and_its_parameters():
    source = sources(case("", "((x @ y).relu() @ y).relu()", (40, 40), (40, 40)).source)["matmul"]
    assert (source.count("def matmul_kernel"), source.count("matmul_kernel_0[")) == (1, 2)
    assert "MATMUL2" not in source


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("task", "device"),
    [
        *(pytest.param(each.source, "cpu", id=name) for name, each in ONE_OF_EACH.items()),
        pytest.param(OTHERS["cross attention"].source, "cpu", id="widest head"),
        pytest.param(OTHERS["deep"].source, "cpu", id="deep"),
        *(pytest.param(each.source, "meta", id=f"huge {name}") for name, each in HUGE.items()),
    ],
)
def test_starters_build_for_a_card(judge, task, device, target):
    found = sources(task, device)
    assert found
    for note, source in found.items():
        result = judge.build(Task("task", task), source, target, 300)
        assert result.accepted, f"{note}: {result.message}"
        assert max(kernel["shared_bytes"] for kernel in result.evidence["kernels"]) <= SMALLEST_SHARED_BYTES
