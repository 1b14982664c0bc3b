"""The task of another task's backward pass. Its reference is autograd."""

from device_agents.records import InputError, Task
from evolve.adapters.text import global_names, renamed

SUFFIX = "_backward"
CAVEAT = (
    "A backward kernel is given only the inputs, so it and its baselines compute again what they need of the forward "
    "pass, and eager computes all of it. Autograd keeps those values instead, so time a whole step before you ship it."
)
_NAMES = {"Model": "ForwardModel", "get_inputs": "get_forward_inputs"}
_BACKWARD = '''

import torch


def leaves_of(value):
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    return [leaf for item in value for leaf in leaves_of(item)] if isinstance(value, (tuple, list)) else [value]


def is_real(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class Model(torch.nn.Module):
    """The backward pass of ForwardModel. Returns the gradient of each floating-point input, then of each parameter."""

    def __init__(self, *settings):
        super().__init__()
        self.layer = ForwardModel(*settings)

    def forward(self, inputs, grad_outputs):
        places = [at for at, value in enumerate(inputs) if is_real(value)]
        weights = dict(self.layer.named_parameters())

        def run(*values):
            given = list(inputs)
            for at, value in zip(places, values):
                given[at] = value
            result = torch.func.functional_call(self.layer, dict(zip(weights, values[len(places) :])), tuple(given))
            return tuple(value for value in leaves_of(result) if is_real(value))

        _, pull_back = torch.func.vjp(run, *[inputs[at] for at in places], *weights.values())
        return pull_back(tuple(grad_outputs))


OUTPUT_FORMS = []


def get_inputs():
    inputs = list(get_forward_inputs())
    if sum(map(is_real, inputs)) != sum(map(is_real, leaves_of(inputs))):
        raise TypeError("a backward pass needs each floating-point input as an argument of its own, and not in a list")
    if not OUTPUT_FORMS:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            result = ForwardModel(*(get_init_inputs() or [])).eval()(*inputs)
        OUTPUT_FORMS.extend((value.shape, value.dtype) for value in leaves_of(result) if is_real(value))
    if not OUTPUT_FORMS:
        raise TypeError("forward returns no floating-point tensor, so it has no backward pass")
    return [inputs, [torch.randn(shape).to(dtype) for shape, dtype in OUTPUT_FORMS]]
'''


def backward_of(task: Task) -> Task:
    if task.harness:
        raise InputError(f"--backward is for PyTorch tasks, and {task.harness.file} is judged by its own harness")
    if clashes := global_names(task.source) & {*_NAMES.values(), "leaves_of", "is_real", "OUTPUT_FORMS"}:
        raise InputError(f"--backward needs the name {min(clashes)}, which {task.name} uses; rename it there")
    return Task(task.name + SUFFIX, renamed(task.source, _NAMES).rstrip() + "\n" + _BACKWARD)


def forward_of(task: Task) -> Task | None:
    """None unless it was made by `backward_of`."""
    source, mark, _ = task.source.rpartition(_BACKWARD[: _BACKWARD.index("class Model")])
    if not mark or not task.name.endswith(SUFFIX):
        return None
    return Task(task.name.removesuffix(SUFFIX), renamed(source, {new: old for old, new in _NAMES.items()}))
