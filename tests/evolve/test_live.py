"""Capturing a live module, and the drop-in. The kernel here is the reference itself, with a cache as a real one has."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from device_agents.exported.kernels import devices_like, flattened, module_from
from device_agents.exported.operators import operators_from, through
from device_agents.records import Task
from evolve.adapters.backward import backward_of
from evolve.live.capture import NotCapturable, capture, copied, sharing_weights
from evolve.live.stand_in import Route, install

CACHING = """
class ModelNew(Model):
    runs, state = [], None

    def forward(self, *inputs):
        self.runs.append(1)
        weights = [*self.parameters(), *self.buffers()]
        if self.state != (state := [(each.data_ptr(), each._version) for each in weights]):
            self.state, self.copies = state, {k: v.clone() for k, v in self.state_dict().items()}
        with torch.nn.utils.stateless._reparametrize_module(self, self.copies):
            return super().forward(*inputs)
"""


@pytest.fixture(autouse=True)
def any_processor(monkeypatch):
    monkeypatch.setattr("device_agents.exported.kernels.devices_like", lambda device: [torch.device("cpu")])


def operator_of(source, backward=False):
    """And the list that grows with each run of a kernel."""
    tasks = [source, *([backward_of(Task("t", source)).source] if backward else [])]
    kernels = []
    for at, task in enumerate(tasks):
        inputs = []
        arguments = flattened(module_from(task).get_inputs(), inputs)
        forms = [[str(x.dtype)[6:], x.shape, x.stride()] for x in inputs]
        call = {"inputs": forms, "arguments": arguments, "changes_inputs": False}
        facts = {"id": "k", "device": {}, "renamed": {}, "is_baseline": False}
        kernels.append(facts | {"call": call, "task": at, "source": at, "backward": bool(at)})
    evidence = {"operator": "under_test", "forms": [{"task": 0, "call": kernels[0]["call"], "kernels": kernels}]}
    sources = [tasks[0] + CACHING, *([BACKWARD_OF_TWO] if backward else [])]
    runs = module_from(sources[0]).ModelNew.runs
    runs.clear()
    return operators_from(evidence, tasks, sources)[0], runs


def stood_in(module, *args, in_training_too=False):
    captured, twin = capture(module, args, {}), sharing_weights(module)
    operator, runs = operator_of(captured.task("part").source)
    install(twin, Route(operator, captured, in_training_too))
    return twin, runs


def test_a_kernel_follows_weights_through_a_fused_optimiser_and_training_mode():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(8, 4)
    fast, runs = stood_in(model, x)

    def check():
        with torch.no_grad():
            assert_close(fast.eval()(x), model(x))

    check()
    fast(x).square().sum().backward()
    torch.optim.Adam(model.parameters(), 0.5, fused=True).step()
    check()
    with torch.no_grad():
        fast.train()(3 * x + 1)
    check()
    assert len(runs) == 3


def test_a_drop_in_can_be_copied_saved_and_given_slices():
    model, x = nn.Linear(4, 3).eval(), torch.randn(8, 9)[:, :4]
    fast, runs = stood_in(model, x)
    other = copy.deepcopy(fast)
    with torch.no_grad():
        other.weight.zero_()
        assert_close(fast(x), model(x))
        assert_close(other(x), model.bias.expand(8, 3))
        assert len(runs) == 2
        assert_close(pickle.loads(pickle.dumps(fast))(x), model(x))
        assert_close(fast.double()(x.double()), model(x.double()))
    assert len(runs) == 2
    (a, b), _ = copied(((x, x), {}))
    assert a is b and a.stride() == x.stride() and a.data_ptr() != x.data_ptr() and torch.equal(a, x)


class Doing(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action, self.seen, self.last = action, [], None

    def forward(self, x):
        return self.action(self, x)


TOTAL = torch.zeros(3)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda self, x: x.add_(1) * 2, "changes its inputs"),
        (lambda self, x: setattr(self, "last", x.mean()) or x * 2, "changes its inputs or its state"),
        (lambda self, x: self.seen.append(x) or x * 2, "changes its inputs or its state"),
        (lambda self, x: TOTAL.add_(x) * 2, "changes its inputs or its state"),
        (lambda self, x: x * x.tolist()[0], "reads a tensor's values"),
        (lambda self, x: x * 2 if x.sum() > 0 else x * 3, "reads a tensor's values"),
        (lambda self, x: x.nonzero() + 1, "depends on values"),
        (lambda self, x: x + torch.rand(3), "random"),
    ],
)
def test_what_a_graph_would_get_wrong_is_not_captured(action, cause):
    with pytest.raises(NotCapturable, match=cause):
        capture(Doing(action), (torch.ones(3),), {})


def test_a_closures_trainable_tensor_is_a_parameter_of_its_task():
    weight = torch.randn(3, requires_grad=True)
    captured = capture(Doing(lambda self, x: x * weight), (torch.ones(3),), {})
    assert captured.weights[0] is weight and "nn.Parameter" in captured.constructor


TWO_OUTPUTS = """
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = torch.randn(3)
        self.register_buffer("unsaved", torch.randn(3), persistent=False)

    def forward(self, x):
        return {"z": x * self.plain, "a": [x * self.unsaved], "i": x.argmax()}


def get_inputs():
    return [torch.randn(3)]


def get_init_inputs():
    return []
"""
BACKWARD_OF_TWO = f"""{TWO_OUTPUTS}
class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Model()

    def forward(self, inputs, grads):
        return (grads[0] * self.layer.unsaved + grads[1] * self.layer.plain,)
"""


def test_an_operator_keeps_containers_unsaved_tensors_and_the_order_of_gradients():
    operator, runs = operator_of(TWO_OUTPUTS, backward=True)
    again, _ = operator_of(TWO_OUTPUTS)
    torch.rand(1)
    model, x = module_from(TWO_OUTPUTS).Model(), torch.randn(3, requires_grad=True)
    ours, theirs = through([operator], [0], model, [x]), model(x)
    assert [*ours] == [*theirs] and type(ours["a"]) is list and len(runs) == 1 and again.op._name != operator.op._name
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad((2 * each["z"] + 5 * each["a"][0]).sum(), x) for each in (ours, theirs)))
    pulls = [torch.full((3,), 5.0), torch.full((3,), 2.0)]
    reference = module_from(backward_of(Task("t", TWO_OUTPUTS)).source).Model()
    assert_close(reference([x], pulls)[0], 5 * reference.layer.unsaved + 2 * reference.layer.plain)


def test_no_device_is_like_one_of_another_name():
    assert devices_like({"backend": "cpu", "name": "another", "isa": "generic"}) == []
    assert devices_like({"backend": "cuda", "name": "another", "isa": "sm_90"}) == []
