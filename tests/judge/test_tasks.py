"""What the judge says of a task, and what a task may say of itself."""

import ast
import re

import pytest

from device_agents.constants import with_constants
from device_agents.judge.taskfile import memory_needed
from device_agents.records import Depth, InputError, Reason, TensorSpec
from device_agents.sandbox.procfs import available_memory
from tests.judge.samples import GATE, candidate, task


def test_description(judge):
    info = judge.describe(GATE)
    assert info.outputs == (TensorSpec("output 0", (24, 1021), "float32"),)
    assert [weight.name for weight in info.weights] == ["scale", "shift"]
    assert info.bytes_moved == 4 * 1021 * (3 * 24 + 2) and info.roofline_ms > 0 and not info.warnings


def test_attention_s_arithmetic_is_counted(judge):
    info = judge.describe(task("nn.functional.scaled_dot_product_attention(*[x[None, None, :4, :8].clone()] * 3)"))
    assert info.flops == 2 * 2 * 4 * 4 * 8


def test_a_reference_that_reaches_its_weights_through_a_lambda(evaluate):
    init = "self.layer = nn.LayerNorm(37)\nself.apply_it = lambda x: self.layer(x)"
    subject = task("self.apply_it(x)", init=init)
    verdict = evaluate(subject, subject.source + "\nModelNew = Model\n", library_only=True)
    assert verdict.accepted, verdict.message


REFUSED = {
    "random": (task("x + torch.randn_like(x)"), "draws random numbers"),
    "dropout that ignores eval": (task("nn.functional.dropout(x)"), "self.training"),
    "stateful": (task("self.calls += 1\nreturn x * self.calls", init="self.calls = 0"), "keeps state"),
    "broken": (task("x @ x"), "the reference does not run"),
    "no output": (task("None"), "returns no tensor"),
    "shape depends on values": (task("x[x > 0]"), "depends on the values"),
    "misspelt key": (task("x + 1", top="JUDGE = {'tolerence': 0.1}"), 'did you mean "tolerance"'),
    "bad domain": (task("x + 1", top="JUDGE = {'domain': (1, 0)}"), r"\(low, high\)"),
    "bad tolerance": (task("x + 1", top="JUDGE = {'tolerance': 'loose'}"), "fraction"),
    "bad allow_tf32": (task("x + 1", top="JUDGE = {'allow_tf32': 'no'}"), "True or False"),
    "unknown size": (task("x + 1", top="JUDGE = {'extra_shapes': [{'rows': 3}]}"), "extra_shapes.*rows"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_task_that_cannot_be_judged_is_explained(judge, name):
    problem, explanation = REFUSED[name]
    with pytest.raises(InputError, match=explanation):
        judge.describe(problem)


@pytest.mark.parametrize(
    ("problem", "warning"),
    [
        (task("x - x"), "Zeros would pass"),
        (task("x + 0 * y", "torch.rand(9), torch.rand(9)", "x, y"), "does not depend on input 1"),
        (task("x.add_(1)"), "changes its inputs"),
        (task("x.view(torch.int32) + 1"), "float64"),
    ],
)
def test_warnings(judge, problem, warning):
    assert warning in " ".join(judge.describe(problem).warnings)


def test_a_stated_domain_bounds_the_variants(evaluate):
    source, inputs = candidate("x.clamp(0, 1) * 2"), "torch.rand(16, 37)"
    assert evaluate(task("x * 2", inputs), source, library_only=True).reason is Reason.WRONG_RESULT
    result = evaluate(task("x * 2", inputs, top="JUDGE = {'domain': (0, 1)}"), source, Depth.FULL, library_only=True)
    assert result.accepted, result.message


def test_a_stated_tolerance_is_used(evaluate):
    problem = task("x * 2", top="JUDGE = {'tolerance': 1e-2}")
    assert evaluate(problem, candidate("x * 2.01"), library_only=True).accepted
    assert not evaluate(problem, candidate("x * 2.1"), library_only=True).accepted


def test_extra_shapes_are_checked(evaluate):
    problem = task("x.mean(1)", "torch.randn(4, n)", top="n = 32\nJUDGE = {'extra_shapes': [{'n': 7}]}")
    result = evaluate(problem, candidate("x.sum(1) / 32"), Depth.FULL, library_only=True)
    assert result.reason is Reason.WRONG_RESULT and "{'n': 7}" in result.message


def test_a_task_that_is_too_big_is_refused_with_sizes_that_fit(judge, tmp_path, monkeypatch):
    top = "batch = 1024\nrows = 65536\nshape = (4096, 4096)\ndim = 1"
    problem = task("x.softmax(dim)", "torch.rand(batch, rows, *shape)", top=top)
    with pytest.raises(InputError, match="would fit with") as refusal:
        judge.describe(problem)
    sets = {k: ast.literal_eval(v) for k, v in re.findall(r"--set '?(\w+)=(\(.*?\)|\d+)", str(refusal.value))}
    monkeypatch.chdir(tmp_path)
    assert "dim" not in sets and 0 < memory_needed(with_constants(problem.source, sets)) < available_memory()
