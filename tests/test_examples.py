import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from device_agents.embedding import with_loaders
from device_agents.judge import runtimes
from device_agents.languages import LANGUAGES, detect_language
from device_agents.native import COMPILERS
from evolve.tasks import examples, load_task
from mutators.parameters import read_template

KERNELS = Path(__file__).parents[1] / "examples" / "kernels"
COMPARE = """
import sys, torch
sys.modules["device_agents"] = None
import first, second, task
for candidate in (first, second):
    for features in (1, 37, 256, 1100):
        expected, model = task.Model(features, 0.7), candidate.ModelNew(features, 0.7)
        model.load_state_dict(expected.state_dict())
        x = 10 * torch.randn(19, features)
        torch.testing.assert_close(model(x), expected(x))
"""


def execute(source):
    namespace = {}
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize("name", examples())
def test_an_example_runs_and_fits_a_laptop(name):
    task = execute(load_task(f"example:{name}").source)
    inputs = task["get_inputs"]()
    with torch.no_grad():
        output = task["Model"](*task["get_init_inputs"]())(*inputs)
    assert output.isfinite().all() and output.std() > 0
    assert 5e6 < sum(tensor.nbytes for tensor in [*inputs, output]) < 25e6


@pytest.mark.parametrize("name", LANGUAGES)
def test_each_language_has_a_tunable_example_kernel(name):
    source = (KERNELS / f"scaled_softmax_{name}.py").read_text()
    assert detect_language(source) == name and read_template(source).space.size > 4


@pytest.mark.filterwarnings("ignore:This kernel was timed with")
@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("cpp", {"UNROLL": 4, "ROWS_PER_CHUNK": 4, "STREAM": 1}),
        ("opencl", {"GROUP": 16, "WIDTH": 4}),
        pytest.param("sycl", {"GROUP": 64, "UNROLL": 4}, marks=pytest.mark.slow),
    ],
)
def test_an_exported_kernel_is_right_with_other_parameters_and_sizes(name, other, tmp_path):
    if not COMPILERS[name].version():
        pytest.skip(f"{name} is not installed")
    source = (KERNELS / f"scaled_softmax_{name}.py").read_text()
    (tmp_path / "first.py").write_text(with_loaders(source, None))
    (tmp_path / "second.py").write_text(with_loaders(re.sub(r"(?m)^PARAMS = .*", f"PARAMS = {other}", source), None))
    (tmp_path / "task.py").write_text((KERNELS.parent / "scaled_softmax.py").read_text())
    environment = os.environ | {"KERNELFARM_CACHE": str(tmp_path)} | runtimes.needs(source, "cpu").get("at_start", {})
    done = subprocess.run(
        [sys.executable, "-c", COMPARE], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
