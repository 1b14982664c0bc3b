"""Use an exported operator of examples/ways_in/training.py where kernelfarm cannot be imported."""

import contextlib
import copy
import runpy
import sys

import torch
from torch.testing import assert_close

sys.modules.update(dict.fromkeys(["device_agents", "evolve", "archive", "mutators", "surrogate"]))
task, shipped = map(runpy.run_path, sys.argv[1:3])
shipped["test_kernels"]()

calls, run = [], shipped["Kernel"].run
shipped["Kernel"].run = lambda self, *given: calls.append(self.evidence["backward"]) or run(self, *given)


@contextlib.contextmanager
def using(*kernels):
    calls.clear()
    yield
    assert set(calls) == {name == "backward" for name in kernels}, (kernels, calls)


torch.manual_seed(0)
theirs, ours = task["Model"](256), shipped["ModelNew"](width=256)
torch.nn.init.normal_(theirs.gain)
ours.load_state_dict(theirs.state_dict())
x = torch.randn(128, 256)

with torch.no_grad():
    with using("forward"):
        for given in (x, torch.randn(128 * 256 + 1)[1:].view(128, 256)):
            assert_close(ours(given), theirs(given))
        with torch.inference_mode():
            assert_close(ours(x), theirs(x))
    with using():
        for given in (x[:7], torch.randn(256, 128).T, torch.randn(128, 512)[:, ::2], x.double(), x[None], x[:0]):
            assert_close(ours(given), theirs(given))
            assert_close(shipped["op"](given, ours.gain), theirs(given))
        assert_close(torch.vmap(ours)(x[None]), theirs(x[None]))
        assert_close(shipped["ModelNew"](3)(x[:, :3]), task["Model"](3)(x[:, :3]))

for given in (x, x[:5], torch.randn(256, 128).T):
    torch.library.opcheck(shipped["op"], (given.clone().requires_grad_(), ours.gain))


def final_loss(layer, prepare=lambda model: model):
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(16, 256), copy.deepcopy(layer), torch.nn.Linear(256, 1))
    optimiser, step = torch.optim.Adam(model.parameters(), 0.01, fused=True), prepare(model)
    data, losses = torch.randn(128, 16), []
    for _ in range(40):
        optimiser.zero_grad()
        losses.append((step(data) - data[:, :1].sin()).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 10
    return losses[-1].detach()


wanted = final_loss(theirs)
with using("forward", "backward"):
    assert_close(final_loss(ours), wanted, rtol=1e-3, atol=0)
with using("forward", "backward"):
    assert_close(final_loss(ours, lambda model: torch.compile(model, fullgraph=True)), wanted, rtol=1e-3, atol=0)


def second_derivative(layer):
    given = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(layer(given).sum(), given, create_graph=True)
    return torch.autograd.grad(first.square().sum(), given)


assert_close(second_derivative(ours), second_derivative(theirs), rtol=1e-4, atol=1e-4)

shipped["EVIDENCE"]["operator"] += "_elsewhere"
for kernel in shipped["EVIDENCE"]["forms"][0]["kernels"]:
    kernel["device"]["name"] = "another processor"
(elsewhere,) = shipped["operators_from"](shipped["EVIDENCE"], shipped["TASKS"], shipped["KERNELS"])
with using():
    assert_close(elsewhere.op(x, ours.gain), theirs(x))
