"""Watch the PyTorch operators that a candidate calls: guard the memory they hand it, and see what is left to do."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from device_agents.judge import own_code
from device_agents.judge.tensors import GUARD_BYTES, GUARD_VALUE, dtype_name

UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
LIBRARIES = {"aten", "prims", "mkl", "mkldnn", "mkldnn_prepacked", "onednn", "quantized", "_quantized", "profiler"}
_MARGINS = {True: GUARD_BYTES + 64, False: GUARD_BYTES + 512}  # aligned as the host's allocator does, or a card's
_MAX_RECORDED = 20_000
_NUMPY_MAKERS = {name: getattr(numpy, name) for name in ("empty", "empty_like", "zeros", "zeros_like")}


@functools.cache
def _guard(number: int, device: torch.device) -> torch.Tensor:
    """Signalling NaNs, which arithmetic alters, with a payload that no neighbouring tensor's guard has.

    With one pattern for all, a loop that runs too far would copy its input's guard onto its output's, unseen.
    """
    pattern = torch.tensor([0x81 + number, 0xFF, 0xBF, 0xFF], dtype=torch.uint8, device="cpu")
    return pattern.repeat(_MARGINS[device.type == "cpu"] // 4).to(device)


@functools.cache
def _spare_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device, priority=-1)  # from another pool than the streams that candidates take


def _tensors(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized


class Watch(TorchDispatchMode):
    """Under this mode each new tensor or numpy array lies between guard bytes, and `empty` is filled with NaN."""

    def __init__(self, device: str, record: bool = False) -> None:
        super().__init__()
        self._device, self._record = device, record
        self._blocks: list[tuple[torch.Tensor, torch.Tensor, str]] = []
        self._calls: list[tuple[Any, Any, Any, Any]] = []
        self._made: list[torch.Tensor] = []
        self._depth = 0

    def __enter__(self) -> Any:
        if not self._depth:
            # Compiled code that meets a dispatch mode falls back to eager for good, and would be timed so.
            self._stance = contextlib.ExitStack()
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
        self._depth += 1
        for name, maker in _NUMPY_MAKERS.items() if not own_code.uses_jit() else ():  # a JIT knows them by identity
            setattr(numpy, name, functools.partial(self._guarded_array, maker))
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._stance.close()
            for name, maker in _NUMPY_MAKERS.items():
                setattr(numpy, name, maker)
        super().__exit__(*details)

    def _guarded_array(self, maker: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        array = maker(*args, **kwargs)
        if not self._depth or sys._getframe(1).f_globals.get("__name__") != "candidate":
            return array
        plain = type(array) is numpy.ndarray and array.dtype.kind in "biuf" and array.dtype.isnative
        if not (plain and array.size and array.itemsize <= 8) or len(self._blocks) >= _MAX_RECORDED:
            return array
        with _disable_current_modes():
            return self.guarded(torch.from_numpy(array), copy="zeros" in maker.__name__).numpy()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in LIBRARIES:
            # The candidate's own operator, which may itself only call the library.
            key = torch._C._dispatch_key_parse(self._device.upper())
            with self:
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
        if func.overloadpacket.__name__ in ("resize_", "resize_as_") and not args[0].untyped_storage().resizable():
            x = args[0]  # memory between guards cannot grow
            if (args[1].numel() if isinstance(args[1], torch.Tensor) else math.prod(args[1])) > x.numel():
                x.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        result = func(*args, **kwargs)
        uninitialised = func.overloadpacket.__name__ in UNINITIALISED
        makes_new = not any(item.alias_info for item in func._schema.returns)
        if makes_new and len(self._blocks) < _MAX_RECORDED:
            given = {x.untyped_storage().data_ptr() for x in _tensors((args, kwargs)) if x.layout is torch.strided}
            result = tree_map(lambda x: self._rehouse(x, given, uninitialised), result)
            self._made += map(_frozen_view, _tensors(result)) if self._record else ()
        if self._record and not uninitialised and not func.is_view and len(self._calls) < _MAX_RECORDED:
            self._calls.append((func, *tree_map(_frozen_view, (args, kwargs, result if makes_new else None))))
        return result

    def _rehouse(self, tensor: Any, given: set[int], uninitialised: bool) -> Any:
        if not isinstance(tensor, torch.Tensor) or not _is_plain(tensor) or tensor.device.type != self._device:
            return tensor
        storage = tensor.untyped_storage()
        if not tensor.numel() or storage.data_ptr() in given or tensor.is_conj() or tensor.is_neg():
            return tensor
        return self.guarded(tensor, copy=not uninitialised)

    def guarded(self, tensor: torch.Tensor, copy: bool = True) -> torch.Tensor:
        """A tensor with the same layout, between guards."""
        storage, guard = tensor.untyped_storage(), _guard(len(self._blocks) % 120, tensor.device)
        margin = len(guard)
        # A real `empty` queues no work, so any stream may use its result at once. The filling must be over by then.
        aside = _spare_stream(tensor.device) if not copy and not tensor.is_cpu else None
        with aside or contextlib.nullcontext():
            block = torch.full((storage.nbytes() + 2 * margin,), GUARD_VALUE, dtype=torch.uint8, device=tensor.device)
            block[:margin], block[-margin:] = guard, guard
        if aside:
            aside.synchronize()
        inner: Any = block.untyped_storage()[margin : margin + storage.nbytes()]
        if copy:
            inner.copy_(storage)
        self._blocks.append((block, guard, f"a {dtype_name(tensor)} tensor of shape {list(tensor.shape)}"))
        return tensor.new_empty(0).set_(inner, tensor.storage_offset(), tensor.shape, tensor.stride())

    def trespass(self) -> str | None:
        """Where a guard was overwritten, in words."""
        for block, guard, what in self._blocks:
            margin = len(guard)
            if not torch.equal(block[-margin:], guard):
                reach = int((block[-margin:] != guard).nonzero().max()) // 4 * 4 + 4
                return f"it wrote up to {reach} bytes past the end of {what}"
            if not torch.equal(block[:margin], guard):
                reach = margin - int((block[:margin] != guard).nonzero().min()) // 4 * 4
                return f"it wrote up to {reach} bytes before the start of {what}"
        return None

    def copies_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """The tensors made during the recording that now hold just what `tensor` holds, in the same layout."""
        alike = (x for x in self._made if _is_plain(x) and (x.dtype, x.device) == (tensor.dtype, tensor.device))
        return [x for x in alike if x.stride() == tensor.stride() and torch.equal(x, tensor)]

    def library_gives(
        self, outputs: list[torch.Tensor], before: list[torch.Tensor], wanted: list[torch.Tensor]
    ) -> bool:
        """Repeat the recorded operators, and nothing else, on inputs that have since been overwritten.

        `outputs` are what the recorded call returned, `before` their values then, and `wanted` the candidate's for the
        new inputs. What its own kernels wrote is now stale, so if some operator still yields `wanted`, those kernels
        did no work that counts.
        """
        pending = []
        for old, new in zip(before, wanted, strict=True):
            changed = (old != new).flatten() & ~new.isnan().flatten()
            if changed.any():
                pending.append((changed, new.flatten()[changed]))
        if not pending:
            return False
        for func, args, kwargs, recorded in self._calls:
            try:
                result = func(*args, **kwargs)
                for target, value in zip(_tensors(recorded), _tensors(result), strict=False):
                    if _is_plain(target):
                        target.copy_(value)
            except (RuntimeError, IndexError):
                return False
            pending = [item for item in pending if not any(_matches(value, *item) for value in _tensors(result))]
        return not pending or all(any(_matches(x, *item) for x in outputs) for item in pending)


def _frozen_view(value: Any) -> Any:
    """The same memory, proof against later changes to the tensor's shape."""
    return value.detach() if isinstance(value, torch.Tensor) else value


def _matches(value: torch.Tensor, changed: torch.Tensor, wanted: torch.Tensor) -> bool:
    if not _is_plain(value) or value.numel() != len(changed) or value.dtype != wanted.dtype:
        return False
    same = torch.isclose(value.flatten().to(wanted.device)[changed], wanted, rtol=1e-6, atol=0)
    return float(same.float().mean()) > 0.98
