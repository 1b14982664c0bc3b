"""Starters as whole programs: rewrites of the graph, pipelines, cached weights, and what stays with the library."""

import pytest
import torch

from device_agents.inductor import NoSeedError
from device_agents.starters import starters
from mutators.parameters import read_template
from tests.starters.models import Drawn

IMAGE = {"x": "torch.randn(2, 8, 18, 21)"}
ALGEBRA = {
    "sum of a product": ("((a(x) - 2) * 3).mean(-1)", {"x": "torch.randn(9, 40)"}, {"a": "nn.Linear(40, 50)"}),
    "sum of a convolution": (
        "b(a(x)).mean((2, 3))", IMAGE, {"a": "nn.ConvTranspose2d(8, 32, 3, (2, 1), 1)", "b": "nn.BatchNorm2d(32)"},
    ),
    "pooled convolution": ("F.avg_pool2d(a(x) * 2, 4)", IMAGE, {"a": "nn.Conv2d(8, 5, 3, padding=1)"}),
    "pooled transposed": ("F.avg_pool2d(a(x), 4)", IMAGE, {"a": "nn.ConvTranspose2d(8, 5, 5, 2, 1)"}),
    "diagonal": ("torch.diag(x[:, 0]) @ x", {"x": "torch.randn(9, 40)"}, {}),
    "two products": ("b(a(x))", {"x": "torch.randn(9, 20)"}, {"a": "nn.Linear(20, 90)", "b": "nn.Linear(90, 17)"}),
}  # fmt: skip


@pytest.mark.parametrize("case", ALGEBRA)
def test_algebra_comes_first_beside_the_plain_starter(case):
    expression, inputs, layers = ALGEBRA[case]
    drawn = Drawn([expression], inputs, layers)
    assert "algebra:" in drawn.notes[0] and "algebra:" not in drawn.notes[-1]
    drawn.check(drawn.build(drawn.sources[0]))


@pytest.mark.parametrize(
    "expression", ["a(x).relu().sum(-1)", "(a(x) * x[0]).sum(-1)", "torch.cat([a(x).sum(-1, True), a(x)], 1)"]
)
def test_algebra_is_not_offered_where_it_is_wrong_or_saves_nothing(expression):
    drawn = Drawn([expression], {"x": "torch.randn(9, 40)"}, {"a": "nn.Linear(40, 40)"})
    assert drawn.notes and not any("algebra" in note for note in drawn.notes)


def test_a_pipeline_is_right_however_it_is_sliced():
    drawn = Drawn(
        ["F.max_pool2d(b(y := a(x)) + y, 2).logsumexp(1)"],
        {"x": "torch.randn(5, 2, 67, 71)"},
        {"a": "nn.Conv2d(2, 12, 2)", "b": "nn.GroupNorm(3, 12)"},
    )
    template = read_template(drawn.sources[0])
    assert drawn.sources[0].count("    lib.") == 1
    for changes in ({"SLICE": 2, "SLICE_PER_THREAD": 0}, {"SLICE": 1, "SLICE_PER_THREAD": 1}):
        point = (dict(zip(template.space.choices, template.point, strict=True)) | changes).values()
        drawn.check(drawn.build(template.at(tuple(point))[1]))


def test_packed_weights_follow_their_weights_and_other_calls_go_to_the_reference():
    drawn = Drawn(["a(x)"], {"x": "torch.randn(7, 20)"}, {"a": "nn.Linear(20, 30)"})
    built = drawn.build(drawn.sources[0])
    drawn.check(built)
    with torch.no_grad():
        for model in (built, drawn.model):
            model.a.weight.mul_(-2)
    drawn.check(built)
    built.a.weight = drawn.model.a.weight = torch.nn.Parameter(torch.randn(30, 20))
    drawn.check(built)
    drawn.check(built, [torch.randn(3, 20)])
    drawn.check(built, [torch.randn(20, 7).T])
    assert built(drawn.inputs[0])[0].requires_grad


def test_other_operators_stay_calls_and_outputs_are_new_tensors():
    drawn = Drawn(
        [
            "x.sort(1)[0].exp_().permute(2, 1, 0).reshape(-1) * 2",
            "x",
            "x[1]",
            "(y := x.tanh())",
            "y.view(-1)",
            "w",
            "x.half() + 1",
        ],
        {"x": "torch.randn(3, 4, 5)"},
        {"w": "nn.Parameter(torch.randn(3))"},
    )
    built = drawn.build(drawn.sources[0])
    drawn.check(built)
    with torch.no_grad():
        tensors = [*built(*drawn.inputs), *drawn.inputs, built.w]
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors)


def test_a_library_call_gets_the_contiguous_copy_that_was_made_for_it():
    layers = {"rnn": "nn.LSTM(6, 8, batch_first=True)", "a": "nn.Linear(8, 5)"}
    drawn = Drawn(
        ["a(rnn(x)[0])", "torch.view_as_complex(x[:2].permute(2, 1, 0).contiguous()).abs()"],
        {"x": "torch.randn(3, 4, 6)"},
        layers,
    )
    drawn.check(drawn.build(drawn.sources[0]))


def test_a_task_with_no_template_has_no_starter():
    assert Drawn(["x.sort()[0]"], {"x": "torch.randn(9)"}).found == []
    assert Drawn(["x.softmax(0)"], {"x": "torch.randn(9).double()"}).found == []
    for expression in ("x / x.max().item()", "x[x > 0].sum()"):
        with pytest.raises(NoSeedError):
            Drawn([expression], {"x": "torch.randn(9)"})
    with pytest.raises(NoSeedError, match="one graph"):
        Drawn(["x.exp() if x.sum() > 0 else x"], {"x": "torch.randn(9)"})


def test_each_workload_gets_kernels_of_its_own():
    first, second = (
        Drawn(["a(x).softmax(1)"], {"x": f"torch.randn({rows}, 20)"}, {"a": "nn.Linear(20, 30)"}) for rows in (9, 4)
    )
    ((_, source),) = starters(
        first.source, first.model, first.inputs, "cpu", [(second.source, second.model, second.inputs)]
    )
    built = first.build(source)
    library_calls = []
    built.a.register_forward_hook(lambda module, args, out: library_calls.append(len(out)))
    for rows in (9, 4, 5, 9):
        first.check(built, [torch.randn(rows, 20)])
    assert library_calls == [5]
