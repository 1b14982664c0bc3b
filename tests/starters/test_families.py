"""Each family of starter equals PyTorch at awkward sizes, and leaves nothing of its operators to the library."""

import math

import pytest
import torch

from device_agents.native import cpp
from tests.starters.models import Drawn

ACTIVATIONS = [
    "F.gelu(x)", "F.gelu(x, approximate='tanh')", "F.mish(x)", "F.silu(x)", "F.softplus(x, 2, 5)", "F.selu(x)",
    "F.celu(x, 2)", "F.hardswish(x)", "F.hardsigmoid(x)", "F.leaky_relu(x, 0.2)", "F.hardtanh(x, -0.5, 2)", "x.relu()",
    "x.abs().log1p()", "(x / 50).expm1()", "x.clamp(max=0.3)", "torch.minimum(x, y)", "(1 - x) ** 3", "x.abs() ** -0.5",
    "torch.where(mask, x, y)", "x.masked_fill(mask, -torch.inf)", "x * mask", "torch.add(x, y, alpha=3)", "x / y",
    "torch.xlogy(x.relu(), y.abs())",
]  # fmt: skip
ROWS = [
    "x.softmax(-1)", "x.log_softmax(-1)", "x.logsumexp(-1)", "layer(x)", "group(x)", "x.amin((1, 2))", "x.std(-1)",
    "F.normalize(x, dim=-1)", "x.argmax(-1)", "x.cumsum(-1)", "x.flip(-1).cumsum(-1).flip(-1)", "F.mse_loss(x, 2 * x)",
    "torch._safe_softmax(x.masked_fill(x[..., :1] > 0, -torch.inf), -1)", "F.instance_norm(x)", "norm(x)",
]  # fmt: skip
COLUMNS = ["x.softmax(1)", "x.mean((0, 2))", "x.min(1)[1]", "x.cumsum(1)", "(x / 9 + 1).cumprod(1)", "x.var(1)"]
SWEPT = {"x": "torch.randn(3, 6, 851)"}
NORMS = {"layer": "nn.LayerNorm(851)", "group": "nn.GroupNorm(2, 6)", "norm": "nn.BatchNorm1d(6)"}

FAMILIES = {
    "elementwise": (
        ACTIVATIONS, {"x": "4 * torch.randn(5, 37)", "y": "torch.randn(5, 1)", "mask": "torch.rand(37) < 0.5"},
    ),
    "reduction": ([*ROWS, *COLUMNS], SWEPT, NORMS),
    "matmul": (
        ["F.gelu(linear(x)) + y", "(x @ x.T).triu(3)", "(x @ x.T).tril(-2)", "z @ z.mT", "x @ x[0]"],
        {"x": "torch.randn(79, 531)", "y": "torch.randn(79, 1)", "z": "torch.randn(3, 17, 33)"},
        {"linear": "nn.Linear(531, 141)"},
    ),
    "attention": (
        ["F.scaled_dot_product_attention(q, k, v)", "F.scaled_dot_product_attention(q, k, v, None, 0, True, scale=2)"],
        {"q": "torch.randn(1, 3, 77, 19)", "k": "torch.randn(1, 3, 70, 19)", "v": "torch.randn(1, 3, 70, 19)"},
    ),
    "convolution": (
        ["strided(x).relu()", "up(x)", "line(x.flatten(2))", "cube(x.unflatten(2, (3, 7)))"],
        {"x": "torch.randn(2, 6, 21, 67)"},
        {
            "strided": "nn.Conv2d(6, 10, (3, 4), (3, 2), (2, 1), (2, 1), 2)",
            "up": "nn.ConvTranspose2d(6, 9, (2, 5), (3, 2), (1, 2), (2, 1), 3)",
            "line": "nn.Conv1d(6, 5, 4, padding=7, dilation=3)",
            "cube": "nn.ConvTranspose3d(6, 4, (3, 2, 3), (2, 1, 1), 1, bias=False)",
        },
    ),
    "Winograd convolution": (
        ["conv(x).tanh()", "strided(x)", "line(x.flatten(2))"],
        {"x": "torch.randn(2, 24, 29, 37)"},
        {
            "conv": "nn.Conv2d(24, 27, (3, 5), padding=1)", "strided": "nn.Conv2d(24, 43, (6, 7), 2)",
            "line": "nn.Conv1d(24, 59, 3)",
        },
    ),
    "depthwise": (
        ["plain(x)", "strided(x)"],
        {"x": "torch.randn(2, 5, 23, 41)"},
        {"plain": "nn.Conv2d(5, 10, (3, 2), groups=5)", "strided": "nn.Conv2d(5, 5, 3, 2, 2, 2, groups=5)"},
    ),
    "pool": (
        [
            "F.max_pool2d(x, (4, 3), (1, 2), 1, (1, 2))", "F.max_pool3d(x, 2, ceil_mode=True)",
            "F.avg_pool2d(x, 5, 3, 2, True, False)", "F.avg_pool1d(x[0], 4, 4, 1)", "F.adaptive_avg_pool2d(x, (1, 5))",
        ],
        {"x": "torch.randn(2, 5, 23, 45)"},
    ),
}  # fmt: skip


def with_a_hole(inputs, value):
    first = inputs[0].clone()
    first.view(-1)[first.numel() // 2 + 1] = value
    return [first, *inputs[1:]]


def check_family(family):
    drawn = Drawn(*FAMILIES[family])
    assert family in drawn.notes[0]
    assert "convolution<" not in drawn.sources[0] or family == "convolution"
    calls = {word.split(".")[0] for word in drawn.sources[0].split("torch.ops.aten.")[1:]}
    assert calls <= {"select", "expand", "slice", "t", "gt"}
    built = drawn.build(drawn.sources[0])
    drawn.check(built)
    drawn.check(
        built, [x * 25 + 3 if x.is_floating_point() else x for x in drawn.inputs] if family != "reduction" else None
    )
    if family == "matmul" and len(drawn.sources) > 1:  # the first is on AMX
        drawn.check(drawn.build(drawn.sources[1]))
    if family in ("elementwise", "reduction", "pool", "depthwise"):
        drawn.check(built, with_a_hole(drawn.inputs, math.nan))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_right(family):
    check_family(family)


@pytest.mark.parametrize(
    "family",
    [name if name in ("pool", "matmul") else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
def test_a_family_is_right_with_avx2(family, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    check_family(family)


@pytest.mark.skipif("amx_bf16" not in cpp.cpu_features(), reason="needs a processor with AMX")
def test_tiles_keep_every_bit_of_a_float():
    drawn = Drawn(["x @ y", "linear(x)"], {"x": "torch.randn(67, 99)", "y": "torch.randn(99, 99)"},
                  {"linear": "nn.Linear(99, 99, bias=False)"})  # fmt: skip
    assert drawn.notes == ("matmul on AMX", "matmul")
    built, (x, y), weight = drawn.build(drawn.sources[0]), drawn.inputs, drawn.model.linear.weight
    with torch.no_grad():
        for scale in (1e-20, 1, 1e30):
            assert torch.equal(built(x * scale, torch.eye(99))[0], x * scale)
        by_input, by_weight = built(torch.eye(67, 99), y)
        assert torch.equal(by_input, y[:67]) and torch.equal(by_weight, weight.T[:67])
        exact = x.double() @ y.double()
        assert (built(x, y)[0] - exact).norm() < 4e-7 * exact.norm()  # any of the six products is worth more


def test_tiles_are_not_offered_with_avx2(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    assert Drawn(["x @ x"], {"x": "torch.randn(64, 64)"}).notes == ("matmul",)


def test_a_variance_survives_a_large_mean_and_an_outlier():
    drawn = Drawn(["F.layer_norm(x, [9001])", "x.logsumexp(1)", "x.argmax(1)"], {"x": "torch.randn(2, 9001) + 1000"})
    built = drawn.build(drawn.sources[0])
    drawn.check(built)
    outlier = drawn.inputs[0] - 1000
    outlier[:, 0] = 1e4
    drawn.check(built, [outlier])
    drawn.check(built, [torch.randint(3, (2, 9001)).float()])
    drawn.check(built, with_a_hole(drawn.inputs, math.inf))


def test_cross_entropy_ignores_and_checks_labels():
    drawn = Drawn(
        ["F.cross_entropy(x, labels, ignore_index=2)", "F.cross_entropy(x, labels, reduction='none')"],
        {"x": "torch.randn(33, 7)", "labels": "torch.arange(33) % 7"},
    )
    built = drawn.build(drawn.sources[0])
    drawn.check(built)
    with torch.no_grad(), pytest.raises(IndexError, match="Target 7 is out of bounds"):
        built(drawn.inputs[0], drawn.inputs[1] + 1)


def test_values_that_random_inputs_never_hold():
    drawn = Drawn(
        [
            "(x.masked_fill(x >= 0, -1e30) * 0.1).softmax(1)", "(x.masked_fill(x >= 0, -1e9) / 0.07).log_softmax(0)",
            "(x / 41).floor()", "(x / 41 + 1).long()", "(x * 1e-42) / (x * 1e-42).sum(1, True)",
            "(x * 1e18).cumprod(1)", "torch.xlogy(x, 2.0)", "(x.long() >> 1) * x.relu()",
        ],
        {"x": "41.0 * torch.arange(40).repeat(3, 1)"},
    )  # fmt: skip
    with torch.no_grad():
        results = zip(
            drawn.expressions, drawn.build(drawn.sources[0])(*drawn.inputs), drawn.model(*drawn.inputs), strict=True
        )
        for expression, ours, eager in results:
            assert torch.allclose(ours, eager, rtol=1e-5, atol=0), expression
