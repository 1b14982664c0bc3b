"""Split a call's time among its own kernels, the library's operators, and the Python around them.

Nothing is added to a loader for this, so the calls that are timed, and exported kernels, pay nothing.
"""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator
from time import perf_counter_ns, thread_time_ns
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from device_agents.judge.watch import LIBRARIES, UNINITIALISED

_NO_WORK = {*UNINITIALISED, "_unsafe_view", "_reshape_alias", "_reinterpret_tensor", "set_", "resize_", "record_stream"}
# The functions through which kernels are launched, by module and name, and a kernel's name from their locals.
_LAUNCHERS: dict[tuple[str, str], Callable[[dict[str, Any]], str]] = {
    ("device_agents.native.binding", "call"): lambda names: names["entry"].__name__,
    ("device_agents.native.sycl", "call"): lambda names: names["name"],
    ("device_agents.native.launching", "launch"): lambda names: names.get("name", ""),
    ("device_agents.native.opencl_kernel", "launch"): lambda names: names["self"]._name,
    ("triton.runtime.jit", "run"): lambda names: names["self"].fn.__name__,
}
_LAUNCHER_NAMES = {name for _, name in _LAUNCHERS}


class Breakdown(TorchDispatchMode):
    """Of one call, in nanoseconds by name. On a card each part is waited for, so its time includes a launch's delay."""

    def __init__(self, device: str, synchronize: Callable[[], None]) -> None:
        super().__init__()
        self.own, self.library = collections.Counter[str](), collections.Counter[str]()
        self.launches = 0
        self._between_ns = 0  # on this thread's own clock, which a neighbour cannot advance
        self._device, self._synchronize = device, synchronize
        self._launching: FrameType | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # Compiled code that meets a dispatch mode falls back to eager for good.
        with torch.compiler.set_stance("force_eager"), self:
            self._resumed_ns = thread_time_ns()
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
            self._start()

    @property
    def total_ns(self) -> int:
        return self.own.total() + self.library.total() + self._between_ns

    def _start(self) -> None:
        self._between_ns += thread_time_ns() - self._resumed_ns
        self._synchronize()
        self._started_ns = perf_counter_ns()

    def _stop(self, parts: collections.Counter[str], name: str) -> None:
        self._synchronize()
        parts[name] += perf_counter_ns() - self._started_ns
        self.launches += 1
        self._resumed_ns = thread_time_ns()

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        if frame.f_code.co_name not in _LAUNCHER_NAMES or event not in ("call", "return"):
            return
        if (name_of := _LAUNCHERS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))) is None:
            return
        if event == "call" and self._launching is None:
            self._launching = frame
            self._start()
        elif self._launching is frame:
            self._launching = None
            self._stop(self.own, name_of(frame.f_locals))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace not in LIBRARIES:  # the candidate's own operator, which may launch or call anything
            with self:
                key = torch._C._dispatch_key_parse(self._device.upper())
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
        idle = func.is_view or name in _NO_WORK or torch.Tag.inplace_view in func.tags or func.namespace == "profiler"
        if idle or self._launching:
            return func(*args, **kwargs)
        self._start()
        result = func(*args, **kwargs)
        self._stop(self.library, f"{func.namespace}::{name}")
        return result

    def shares(self, latency_ns: float) -> dict[str, Any]:
        """`latency_ns` is an unwatched call's. Watching slows Python, so the rest is no more than that leaves over."""
        parts_ns = self.own.total() + self.library.total()
        other_ns = max(min(self.total_ns, latency_ns) - parts_ns, 0)
        whole_ns = max(parts_ns + other_ns, 1)
        return {
            "own": {name: ns / whole_ns for name, ns in self.own.most_common()},
            "library": {name: ns / whole_ns for name, ns in self.library.most_common()},
            "other": other_ns / whole_ns,
        }
