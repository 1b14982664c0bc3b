"""The task's reference: its inputs and weights under secret seeds, and the right outputs for them."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from device_agents.judge import compare, taskfile, tensors, variants
from device_agents.judge.compare import Expected
from device_agents.judge.taskfile import TaskError

_FEW_VALUES = 256  # an output this small shows too little of PyTorch's error in one draw
_CHECKS_VALUES = re.compile(r"binary_cross_entropy|nll_loss|index|gather|scatter|take|put|embedding|assert|margin")


@dataclass
class Case:
    label: str
    inputs: list[torch.Tensor]
    weights: str
    expected: list[Expected]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.inputs) + sum(item.values.nbytes for item in self.expected)


class _InFloat64(TorchDispatchMode):
    """Reaches the tensors that `Model.double()` misses: plain attributes, new tensors and explicit casts."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.view.dtype:
            raise NotImplementedError("the reference reinterprets bits")
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def _widen(value: Any) -> Any:
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex):
        return value
    wide = torch.float64 if dtype.is_floating_point else torch.complex128
    return value.to(wide) if isinstance(value, torch.Tensor) else wide


@contextlib.contextmanager
def _float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _InFloat64():
            yield
    finally:
        torch.set_default_dtype(before)


class Reference:
    """Inputs and outputs are lists of tensors on the host. Weights go by name: any string gives a set of its own."""

    def __init__(self, source: str, device: str, secret: str, init_seed: int) -> None:
        self._device, self._secret = device, secret
        self._task = taskfile.run_file("task", source)
        self.settings = taskfile.read_settings(self._task)
        # Never a deep copy, in which a lambda or a bound method would still reach the original's weights.
        self._construct = functools.partial(taskfile.construct, self._task, self._task.Model, init_seed)
        self._initial = self._construct()
        if not isinstance(self._initial, torch.nn.Module):
            raise TaskError("Model must be a torch.nn.Module")
        self._model = self._construct().to(device).eval()
        self._exact_model: torch.nn.Module | None = None
        self._loaded: dict[int, str] = {}
        self._weights: dict[str, dict[str, torch.Tensor]] = {}
        self.keep_signs = False
        self.has_float64 = True
        self.input_template: Any = None
        self.output_template: Any = None
        self._forms: list[tuple[torch.Size, torch.dtype]] = []
        self.quantities = [i for i, x in enumerate(self.draw("first")) if variants.holds_quantities(x)]

    def seed(self, *purpose: object) -> int:
        return int.from_bytes(hashlib.sha256(repr((self._secret, purpose)).encode()).digest()[:7])

    def draw(self, *purpose: object) -> list[torch.Tensor]:
        """The task's own inputs."""
        taskfile.seed_everything(self.seed("draw", purpose))
        values = self._task.get_inputs()
        if not isinstance(values, list | tuple):
            raise TaskError(f"get_inputs() must return a list, not {type(values).__name__}")
        leaves: list[torch.Tensor] = []
        template = tensors.flatten(values, leaves, numbers=False)
        forms = [(leaf.shape, leaf.dtype) for leaf in leaves]
        if self.input_template is None:
            self.input_template, self._forms = template, forms
        if forms != self._forms:
            raise TaskError('get_inputs() gives other shapes each time; list them in JUDGE["extra_shapes"] instead')
        return [leaf.detach().cpu() for leaf in leaves]

    def initial_weights(self) -> dict[str, torch.Tensor]:
        return dict(self._initial.state_dict())

    def weights(self, name: str) -> dict[str, torch.Tensor]:
        name = f"{name} {self.keep_signs}"
        if name not in self._weights:
            self._weights = dict(list(self._weights.items())[-2:])
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(self.seed("weights", name))
                self._weights[name] = variants.random_weights(self._initial, self.keep_signs)
        return self._weights[name]

    def _with_weights(self, model: torch.nn.Module, name: str) -> torch.nn.Module:
        if self._loaded.get(id(model)) != f"{name} {self.keep_signs}":
            model.load_state_dict(self.weights(name))
            self._loaded[id(model)] = f"{name} {self.keep_signs}"
        return model

    def call(self, inputs: list[torch.Tensor], weights: str) -> list[torch.Tensor]:
        """Run the model on these very tensors, which are on its device."""
        leaves: list[torch.Tensor] = []
        result = self._with_weights(self._model, weights)(*tensors.unflatten(self.input_template, inputs))
        self.output_template = tensors.flatten(result, leaves, numbers=True)
        return leaves

    def on_device(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [x.to(self._device, copy=True) for x in inputs]

    def run(self, inputs: list[torch.Tensor], weights: str) -> list[torch.Tensor]:
        return [leaf.detach().cpu() for leaf in self.call(self.on_device(inputs), weights)]

    def run_exactly(self, inputs: list[torch.Tensor], weights: str) -> list[torch.Tensor] | None:
        """In float64, on the host if the device cannot. None if the reference has no float64 form."""
        if self._exact_model is None:
            self._exact_model = self._construct().double().eval()
        for device in dict.fromkeys((self._device, "cpu")) if self.has_float64 else ():
            with contextlib.suppress(RuntimeError, TypeError):
                model = self._with_weights(self._exact_model.to(device), weights)
                arguments = [_widen(x.to(device, copy=True)) for x in inputs]
                with _float64_by_default():
                    result = model(*tensors.unflatten(self.input_template, arguments))
                leaves: list[torch.Tensor] = []
                tensors.flatten(result, leaves, numbers=True)
                return [leaf.detach().cpu() for leaf in leaves]
        return None

    def expect(self, inputs: list[torch.Tensor], weights: str, own: list[torch.Tensor] | None = None) -> list[Expected]:
        own = self.run(inputs, weights) if own is None else own
        exact = self.run_exactly(inputs, weights) or own
        return [compare.expect(*pair, self.settings.tolerance) for pair in zip(own, exact, strict=True)]

    def case(self, variant: str, draw: str, weights: str) -> Case | None:
        """None where the variant changes nothing, or the reference does not stay finite on it."""
        case = self._one_case(variant, draw, weights)
        if case and any(item.tolerance and len(item.values) < _FEW_VALUES for item in case.expected):
            for other in filter(None, (self._one_case(variant, f"{draw}+{n}", weights) for n in range(2))):
                for item, sibling in zip(case.expected, other.expected, strict=True):
                    item.tolerance = max(item.tolerance, sibling.tolerance)
        return case

    def _one_case(self, variant: str, draw: str, weights: str) -> Case | None:
        inputs = self.draw(draw)
        if variant == "own":
            return Case("the task's own inputs", inputs, weights, self.expect(inputs, weights))
        torch.manual_seed(self.seed(variant, draw))
        # A cache may be keyed on some of the inputs only, so the smallest changes touch one input each.
        subjects = {"one": self.quantities[-1:], "swapped": self.quantities[:1]}.get(variant, self.quantities)
        varied = {i: variants.vary(variant, inputs[i], self.settings.domain) for i in subjects}
        for chosen in dict.fromkeys([tuple(varied), *((i,) for i in varied)]) if varied else ():
            trial = [varied[i] if i in chosen else x for i, x in enumerate(inputs)]
            try:
                self.try_on_host(trial, weights)
                own = self.run(trial, weights)
            except torch.OutOfMemoryError:  # a full card must not excuse every later candidate from this case
                raise
            except (RuntimeError, ValueError, AssertionError):  # outside the reference's domain
                continue
            if self._no_less_finite(own, inputs, weights):
                return Case(variants.VARIANTS[variant][0], trial, weights, self.expect(trial, weights, own))
        return None

    @functools.cached_property
    def _host_model(self) -> torch.nn.Module | None:
        """Only for a reference on a card that has an operator which checks its operands' values."""
        if self._device == "cpu":
            return None
        inputs = self.on_device(self.draw("first"))
        with _Operators() as used:
            self._model(*tensors.unflatten(self.input_template, inputs))
        return self._construct().eval() if any(map(_CHECKS_VALUES.search, used.names)) else None

    def try_on_host(self, inputs: list[torch.Tensor], weights: str) -> None:
        """Where the host raises for a value out of range, a card asserts, and this process could not use it again."""
        if self._host_model is not None:
            arguments = tensors.unflatten(self.input_template, [x.clone() for x in inputs])
            try:
                self._with_weights(self._host_model, weights)(*arguments)
            except (RuntimeError, IndexError) as error:
                if not re.search("not implemented|Could not run|same device", str(error)):  # or the host cannot tell
                    raise ValueError from error

    def _no_less_finite(self, outputs: list[torch.Tensor], plain_inputs: list[torch.Tensor], weights: str) -> bool:
        if all(output.isfinite().all() for output in outputs):
            return True
        pairs = zip(outputs, self.run(plain_inputs, weights), strict=True)
        return all(a.shape == b.shape and bool((a.isfinite() | ~b.isfinite()).all()) for a, b in pairs)

    def excuse_jumps(self, case: Case, index: int, got: torch.Tensor, mask: torch.Tensor, at: Any) -> torch.Tensor:
        """Clear from `mask` the few elements that rounding alone can push over a step, as in a near tie for argmax.

        The inputs are moved by a few rounding errors, equal values alike, so a true tie must still go PyTorch's way.
        """
        expected = case.expected[index]
        if int(mask.count_nonzero()) > max(2, len(expected.values) // 1000):
            return mask
        right = expected.values if at is None else expected.values[at]
        for attempt in range(9):
            nudged = [_nudge(x, attempt) if i in self.quantities else x for i, x in enumerate(case.inputs)]
            if self._host_model is not None:
                try:
                    self.try_on_host([a.to(b.dtype) for a, b in zip(nudged, case.inputs, strict=True)], case.weights)
                except ValueError:
                    break
            if (outputs := self.run_exactly(nudged, case.weights)) is None:
                break
            other = outputs[index].flatten().to(right.dtype)
            other = other if at is None else other[at]
            jumped = ~compare.close(other, right, 100 * expected.tolerance)
            mask = mask & ~(jumped & compare.close(got, other, expected.tolerance))
            if not mask.any():
                break
        return mask


def _nudge(tensor: torch.Tensor, attempt: int) -> torch.Tensor:
    if not attempt:
        return tensor
    wide = tensor.double()
    noise = torch.sin(torch.frexp(wide).mantissa * (1e9 + 7919.0 * ((attempt + 1) // 2))).nan_to_num_(0.0)
    size = min(8 * torch.finfo(torch.float32).eps * 2 ** ((attempt - 1) // 4), 1.0)
    size = size if tensor.element_size() >= 4 else torch.finfo(tensor.dtype).eps / 4
    return wide * (1 + (-1) ** attempt * size * noise)
