"""Rewrites of real seeds: each rule fires where it should, and the result passes the judge's tolerance."""

import ast
import copy
import functools
import math
import re

import pytest
import torch

from device_agents.inductor import seeds
from device_agents.native import cpp
from device_agents.records import Device
from mutators.rules import rewrites

DEVICE = Device("test", "test", "cpu", cpp.instruction_set(), 2, 2**30)
pytestmark = pytest.mark.skipif(DEVICE.isa not in ("avx2", "avx512"), reason="the expected rules are those for x86")

TASK = """
import torch
import torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = {layer}

    def forward(self, x):
        return {result}

def get_inputs():
    return [torch.randn{shape}]

def get_init_inputs():
    return []
"""

# name: (layer, result, shape, rules that must fire)
CASES = {
    "softmax": (None, "x.softmax(1)", (600, 1001), ["maths", "hoist", "prefetch", "stream", "accumulators"]),
    "scaled_softmax": (None, "(x * x[0, 0]).softmax(1)", (50, 77), ["maths", "hoist"]),
    "channel_norm": (None, "x * x.square().mean(1, True).add(1e-5).rsqrt()", (3, 40, 4999), ["fuse", "interchange"]),
    "column_max": (None, "x.amax(1)", (3, 70, 1003), ["interchange"]),
    "group_norm": ("nn.GroupNorm(4, 12)", "self.layer(x)", (5, 12, 37, 41), ["fuse", "stack"]),
    "long_variance": (None, "x.var(1)", (2, 70001), ["maths"]),
    "long_sum": (None, "F.softplus(x).mean()", (301, 1003), ["maths"]),
    "activations": (None, "F.elu(x) + F.silu(x) + x.tanh() + F.leaky_relu(x)", (77, 131), ["maths"]),
    "linear": ("nn.Linear(531, 77)", "F.gelu(self.layer(x)).softmax(1)", (45, 531), ["pack", "later passes"]),
    "bare_linear": ("nn.Linear(19, 130, bias=False)", "self.layer(x)", (7, 19), ["pack"]),
    "unknown_function": (None, "(x - x.mean(0)).exp().sum(1) + x[:, 0].sin().exp()", (64, 48), ["maths"]),
}


def run(source):
    namespace = {"__name__": "module"}
    exec(source, namespace)
    return namespace


@functools.cache
def seeded(layer, result, shape):
    source = TASK.format(layer=layer, result=result, shape=shape)
    torch.manual_seed(0)
    model = run(source)["Model"]().eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return model, seeds(source, model, [torch.randn(shape)], "cpu")[0][1]


def instance(source, model):
    new = run(source)["ModelNew"]().eval().requires_grad_(False)
    new.load_state_dict(model.state_dict())
    return new


def assert_right(new, model, x):
    exact, own = copy.deepcopy(model).double()(x.double()), model(x)
    if own.isfinite().all():
        allowed = max(10 * (own - exact).abs().max(), 1e-5 * exact.abs().max())
        assert (new(x) - exact).abs().max() <= allowed


def literal(source, name):
    found = (node for node in ast.parse(source).body if isinstance(node, ast.Assign))
    return next(ast.literal_eval(node.value) for node in found if ast.unparse(node.targets[0]) == name)


def best(name):
    model, seed = seeded(*CASES[name][:3])
    return model, *rewrites(seed, DEVICE)[0]


@pytest.mark.parametrize("name", CASES)
def test_the_first_rewrite_applies_the_rules_and_is_right(name):
    model, note, source = best(name)
    assert [rule for rule in CASES[name][3] if rule not in note] == []
    new, x = instance(source, model), torch.randn(CASES[name][2])
    for values in (x, x * 100, x + 50, x * 1e-3):
        assert_right(new, model, values)


@pytest.mark.parametrize("name", ["softmax", "column_max", "group_norm", "activations"])
def test_nan_and_infinities_appear_where_the_reference_has_them(name):
    model, _, source = best(name)
    x = torch.randn(CASES[name][2])
    x[0].view(-1)[5], x[1].view(-1)[-1], x[2].view(-1)[7] = math.nan, math.nan, -math.inf
    torch.testing.assert_close(instance(source, model)(x), model(x), equal_nan=True, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["channel_norm", "linear"])
@pytest.mark.parametrize("end", [min, max])
def test_the_extreme_choices_are_right(name, end):
    model, _, source = best(name)
    params = {key: end(values) for key, values in literal(source, "CHOICES").items()}
    assert params.keys() == literal(source, "PARAMS").keys()
    new = instance(re.sub(r"(?m)^PARAMS = .*", f"PARAMS = {params}", source), model)
    assert_right(new, model, torch.randn(CASES[name][2]))


def test_a_rule_that_was_left_out_applies_later():
    model, seed = seeded(*CASES["softmax"][:3])
    without = next(source for note, source in rewrites(seed, DEVICE) if "maths" in note and "stream" not in note)
    note, source = rewrites(without, DEVICE)[0]
    assert "stream" in note
    assert_right(instance(source, model), model, torch.randn(CASES["softmax"][2]))


def test_an_unrolled_loop_keeps_its_scopes_when_it_is_rewritten_again():
    model, seed = seeded(None, "(x * 2 + x * 2).clamp(-10, 10).logsumexp(1)", (600, 1024))
    note, once = next(each for each in rewrites(seed, DEVICE) if "prefetch" not in each[0])
    assert "split accumulators" in note
    assert_right(instance(rewrites(once, DEVICE)[0][1], model), model, torch.randn(600, 1024))


@pytest.mark.parametrize("name", CASES)
def test_rewriting_is_deterministic_and_comes_to_an_end(name):
    source = best(name)[2]
    assert source == best(name)[2]
    for _ in range(6):
        if not (found := rewrites(source, DEVICE)):
            return
        source = found[0][1]
    pytest.fail(f"still rewriting: {found[0][0]}")


def test_torch_headers_are_dropped_only_when_nothing_needs_them():
    assert "torch_headers" not in best("softmax")[2]
    assert "torch_headers=True" in best("unknown_function")[2]


def test_packed_weights_follow_every_kind_of_change():
    model, _, source = best("bare_linear")
    new, x = instance(source, model), torch.randn(7, 19)
    weight = new.layer.weight
    changes = [
        lambda: weight.mul_(-3),
        lambda: new.load_state_dict(model.state_dict()),
        lambda: setattr(weight, "data", torch.randn(130, 19)),
    ]
    for change in changes:
        new(x)
        change()
        torch.testing.assert_close(new(x), x @ weight.t())


def test_nests_are_not_fused_across_a_dependence():
    model, seed = seeded(None, "x / x.exp().sum(1).roll(1)[:, None]", (64, 256))
    note, source = rewrites(seed, DEVICE)[0]
    assert "fuse" not in note
    assert_right(instance(source, model), model, torch.randn(64, 256))


FOREIGN = '''
import torch
from device_agents.native import load_cpp

PARAMS = {"STEP": 2}  # kept
CODE = """
extern "C" void twice(const float* x, float* y, int64_t n) {
    #pragma omp parallel for
    for (int64_t i = 0; i < n; i++) y[i] = STEP * x[i];
}
"""
kernels = load_cpp(CODE, defines=PARAMS)
'''


def test_any_kernel_gets_the_general_rules():
    found = dict(rewrites(FOREIGN, DEVICE))
    assert list(found) == ["guided OpenMP schedule", "unroll loops"]
    for source in found.values():
        x, y = torch.randn(1001), torch.empty(1001)
        run(source)["kernels"].twice(x, y, 1001)
        assert torch.equal(y, 2 * x) and "# kept" in source


@pytest.mark.parametrize(
    "source",
    [
        "",
        "def (",
        "\0",
        "lib = load_cpp()",
        "PARAMS = f()",
        "PARAMS = 3",
        "lib = load_cpp(A + B)",
        "def run_kernels(): 1",
    ],
)
def test_foreign_source_gives_nothing(source):
    assert rewrites(source, DEVICE) == []


def test_damaged_kernels_never_raise():
    lines = seeded(*CASES["channel_norm"][:3])[1].splitlines()
    for at in range(len(lines)):
        rewrites("\n".join(lines[:at] + lines[at + 1 :]), DEVICE)
    for old, new in [
        ("kf::load(", "kf::load(), ("),
        ("+= 16", "+= 0"),
        ("x0 < 3", "x0 < 0"),
        ("loadu(in", "loadu(), (in"),
    ]:
        rewrites(best("channel_norm")[2].replace(old, new), DEVICE)
        rewrites("\n".join(lines).replace(old, new), DEVICE)
