"""A verified kernel: loading it, knowing when it applies, and giving it a caller's weights."""

import contextlib
import hashlib
import linecache
import platform
import re
import sys
import types
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

_ALIGNMENT = 64  # bytes, as in the judge


def module_from(source: str) -> Any:
    """Triton and torch.compile look a function's source and its module up by name, so both are registered."""
    name = f"kernelfarm_export_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = f"{name}.py"
        linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
        try:
            exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def constructed(model_class: Any, task: Any) -> Any:
    """Without a mark on the caller's random numbers."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        return model_class(*(task.get_init_inputs() or [])).eval()


def plain_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The attributes that are tensors, but neither parameters nor buffers."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in model.named_modules(remove_duplicate=False)
        for name, value in vars(part).items()
        if isinstance(value, torch.Tensor)
    }


def _note_a_step(optimizer: Any, *_: Any) -> None:
    """A fused optimiser changes weights and leaves their versions, by which a kernel knows to pack them again."""
    for group in optimizer.param_groups:
        for weight in group["params"] if group.get("fused") and not torch.compiler.is_compiling() else ():
            if weight.grad is not None:
                torch.autograd.graph.increment_version(weight)


register_optimizer_step_post_hook(_note_a_step)


def flattened(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Move the tensors in a nest of containers to `tensors`, and return what is left."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return {"leaf": "tensor"}
    if isinstance(value, (tuple, list)):
        return [flattened(item, tensors) for item in value]
    if isinstance(value, dict):
        return {"items": {key: flattened(value[key], tensors) for key in sorted(value)}}
    return value


def rebuilt(template: Any, tensors: list[torch.Tensor]) -> Any:
    """The reverse, which empties `tensors`."""
    if isinstance(template, list):
        return [rebuilt(item, tensors) for item in template]
    if isinstance(template, dict) and "items" in template:
        return {key: rebuilt(item, tensors) for key, item in template["items"].items()}
    return tensors.pop(0) if isinstance(template, dict) else template


def devices_like(device: dict[str, str]) -> list[torch.device]:
    """Those here with the name and the instruction set of the one that a kernel was verified on."""
    if device["backend"] == "cpu":
        name = platform.machine()
        with contextlib.suppress(OSError):
            found = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
            name = " ".join(found[1].split()) if found else name
        wide = torch.backends.cpu.get_cpu_capability().lower()
        same = name == device["name"] and (wide == device["isa"] or device["isa"] not in ("avx2", "avx512"))
        return [torch.device("cpu")] * same
    kind = "xpu" if device["backend"] == "xpu" else "cuda"
    cards = getattr(torch, kind)
    indices = range(cards.device_count() if cards.is_available() else 0)
    return [torch.device(kind, at) for at in indices if cards.get_device_name(at) == device["name"]]


class Kernel:
    """One kernel on one shape. `devices` is empty if it is for another processor, or does not load here."""

    def __init__(self, evidence: dict[str, Any], source: str, task: Any, weights: dict[str, torch.Tensor]) -> None:
        """`weights` are the reference's, under each of their names. Only their forms are kept."""
        self.evidence, self.task, self.failure = evidence, task, ""
        self.devices = devices_like(evidence["device"])
        try:
            self._class = module_from(source).ModelNew if self.devices else None
        except Exception as error:
            self.devices, self.failure = [], f"{type(error).__name__}: {str(error)[:500]}"
            warnings.warn(f"kernel {evidence['id']} does not load, so PyTorch runs: {self.failure}", stacklevel=1)
        distinct = list({id(each): each for each in weights.values()}.values())
        places = {id(each): at for at, each in enumerate(distinct)}
        prefix = "layer." * evidence["backward"]
        self._places = {prefix + name: places[id(each)] for name, each in weights.items()}
        self._places |= {own: self._places[theirs] for own, theirs in evidence["renamed"].items()}
        self._inputs = [
            (getattr(torch, dtype), tuple(shape), tuple(stride or torch.empty(shape, device="meta").stride()))
            for dtype, shape, stride in evidence["call"]["inputs"]
        ]
        self._weights = [(each.dtype, tuple(each.shape), each.stride()) for each in distinct]
        self._bound = WeakIdKeyDictionary()

    def fits(self, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> bool:
        """A backward kernel may be asked about the forward pass's inputs alone."""
        tensors = [*inputs, *weights]
        if not tensors or tensors[0].device not in self.devices:
            return False
        for x, (dtype, shape, stride) in zip(tensors, self._inputs[: len(inputs)] + self._weights, strict=True):
            if x.dtype != dtype or x.layout != torch.strided or x.shape != shape or x.device != tensors[0].device:
                return False
            if x.stride() != stride and any(
                n > 1 and a != b for n, a, b in zip(shape, x.stride(), stride, strict=True)
            ):
                return False
        return True

    def run(self, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        call, outputs = self.evidence["call"], list[torch.Tensor]()
        given = [_as_verified(x, form[2], call["changes_inputs"]) for x, form in zip(inputs, self._inputs, strict=True)]
        device = (given or weights)[0].device
        here = contextlib.nullcontext() if device.type == "cpu" else getattr(torch, device.type).device(device)
        with torch.no_grad(), here:
            flattened(self._holding(weights, device)(*rebuilt(call["arguments"], given)), outputs)
        return outputs

    def forget(self, weights: Sequence[torch.Tensor]) -> None:
        """Training changes running statistics, and leaves their versions."""
        for first in weights[:1]:
            self._bound.pop(first, None)

    def _holding(self, weights: Sequence[torch.Tensor], device: torch.device) -> Any:
        """Each set of weights has an instance to itself, since a kernel may keep what it derives from them."""
        # A tensor made in inference mode has no version, so it may have changed at any time.
        state = [(id(w), w.data_ptr(), object() if w.is_inference() else w._version) for w in weights]
        key = weights[0] if weights else self
        model, known, known_device = self._bound.get(key, (None, None, None))
        if model is None or known_device != device:
            model, known = constructed(self._class, self.task).to(device).requires_grad_(False), None
        if known != state:
            with torch.inference_mode(False):
                forms = zip(weights, self._weights, strict=True)
                own = [_as_verified(w.detach(), form[2], w.is_inference()) for w, form in forms]
                given = {name: own[at] for name, at in self._places.items()}
                model.load_state_dict(given, strict=False, assign=True)
                unsaved = given.keys() - model.state_dict().keys()
                for name in {*dict(model.named_buffers(remove_duplicate=False)), *plain_tensors(model)} & unsaved:
                    owner, _, leaf = name.rpartition(".")
                    setattr(model.get_submodule(owner), leaf, given[name])
            self._bound[key] = model, state, device
        return model


def _as_verified(x: torch.Tensor, stride: tuple[int, ...], copy: bool) -> torch.Tensor:
    """Aligned, and with the same strides even along dimensions of size one."""
    x = x.clone() if copy or x.is_neg() or x.is_conj() or x.data_ptr() % _ALIGNMENT else x
    return x if x.stride() == stride else x.as_strided(x.shape, stride)
