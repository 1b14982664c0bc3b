"""Launch CUDA and HIP kernels as `lib.name[grid, block](...)`, through the vendor's driver, on torch's stream."""

import contextlib
import ctypes
import importlib
import math
import operator
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from device_agents.native import core, rtc

Sizes = tuple[int, int, int]

# Other pointers, such as `void*`, `unsigned*` and `float4*`, are how kernels reinterpret memory, and take any dtype.
_DTYPES = {"f": "float32", "d": "float64", "e": "float16", "E": "bfloat16", "i": "int32", "q": "int64"}
_REMEMBERED_SHAPES = 1024


class Driver(Protocol):
    """One card, as its vendor's driver has it. Methods raise RuntimeError."""

    architecture: str
    limits: dict[str, int]  # as `core.limits`
    launch: Callable[..., int]  # with the arguments of cuLaunchKernel

    def load(self, binary: bytes) -> Any: ...

    def function(self, module: Any, name: str) -> Any: ...

    def allow_shared(self, function: Any, dynamic_bytes: int) -> None: ...

    def recover(self, status: int) -> None:
        """After a failed launch: put right what a second try needs, or raise."""


class Library:
    """Its attributes are the kernels.

    `build` makes the binary for an architecture, `connect` opens a card by its index, and `refusal` says what the
    vendor has against a launch with some resource use, grid and block.
    """

    def __init__(
        self,
        source: str,
        build: Callable[[str], tuple[str, dict[str, Any]]],
        connect: Callable[[int], Driver],
        refusal: Callable[[dict[str, int], Sizes, Sizes], str | None],
    ) -> None:
        self._source, self._build, self._connect, self._refusal = source, build, connect, refusal
        self._builds: dict[str, tuple[bytes, dict[str, Any]]] = {}
        self._modules: dict[int, Any] = {}
        binary, usage = self._built(core.rehearsal[-1] if core.rehearsal else connect(_current()[0]()).architecture)
        self._signatures = {name: found for name, found in rtc.signatures(source, binary).items() if name in usage}
        for name in self._signatures:
            core.kernels[name] = {key: usage[name][key] for key in ("registers", "shared_bytes", "spills")}

    def __deepcopy__(self, memo: object) -> "Library":
        return self

    def __getattr__(self, name: str) -> "Kernel":
        if name.startswith("__") or name == "_signatures":
            raise AttributeError(name)
        if name not in self._signatures:
            known = ", ".join(sorted(self._signatures)) or "none"
            raise AttributeError(f'the source does not spell out `extern "C" __global__ void {name}`; it has {known}')
        kernel = Kernel(self, name, *self._signatures[name])
        setattr(self, name, kernel)
        return kernel

    def _built(self, architecture: str) -> tuple[bytes, dict[str, Any]]:
        if architecture not in self._builds:
            path, usage = self._build(architecture)
            self._builds[architecture] = Path(path).read_bytes(), usage
        return self._builds[architecture]

    def _check(
        self, name: str, architecture: str, limits: dict[str, int], grid: Sizes, block: Sizes, dynamic: int
    ) -> None:
        usage, threads = self._built(architecture)[1][name], math.prod(block)
        shared = usage["shared_bytes"] + dynamic
        if threads > limits["threads_per_block"]:
            problem = f"a block of {threads} threads is over the limit of {limits['threads_per_block']}"
        elif threads > usage.get("launch_bounds", threads):
            problem = f"a block of {threads} threads is over its __launch_bounds__ of {usage['launch_bounds']}"
        elif shared > limits["shared_bytes"]:
            parts = f"{usage['shared_bytes']} static and {dynamic} dynamic"
            problem = f"{shared} bytes of shared memory ({parts}) are over the limit of {limits['shared_bytes']}"
        else:
            problem = self._refusal(usage, grid, block) or ""
        if problem:
            raise core.CompileError(f"error: {name} cannot be launched on {architecture}: {problem}")
        if name in core.kernels:
            core.kernels[name]["shared_bytes"] = max(core.kernels[name]["shared_bytes"], shared)
            core.kernels[name]["threads"] = threads

    def _open(self, name: str, device: int, grid: Sizes, block: Sizes, dynamic: int) -> tuple[Driver, Any]:
        driver = self._connect(device)
        self._check(name, driver.architecture, driver.limits, grid, block, dynamic)
        if device not in self._modules:
            self._modules[device] = driver.load(self._built(driver.architecture)[0])
        function = driver.function(self._modules[device], name)
        if dynamic:
            driver.allow_shared(function, dynamic)
        return driver, function


class Kernel:
    def __init__(self, library: Library, name: str, text: str, parameters: list[tuple[str, str]]) -> None:
        torch = importlib.import_module("torch")
        self._library, self._name = library, name
        self._declaration = f"{name}({text})"
        for index, (form, code) in enumerate(parameters):
            if form == "=" and code in "xeE":
                raise TypeError(f"{self._about(index)} must be a pointer, an integer, a bool, a float or a double")
        self._pointers = [
            (index, getattr(torch, _DTYPES[code]) if code in _DTYPES else None)
            for index, (form, code) in enumerate(parameters)
            if form == "*"
        ]
        # The driver takes the address of each argument, so they are packed into slots whose addresses never change.
        self._codes = ["Q" if form == "*" else code for form, code in parameters]
        self._pack = struct.Struct("=" + "".join(f"{c}{8 - struct.calcsize('=' + c)}x" for c in self._codes)).pack_into
        self._slots = (ctypes.c_uint64 * len(parameters))()
        start = ctypes.addressof(self._slots)
        self._addresses = (ctypes.c_void_p * len(parameters))(*range(start, start + 8 * len(parameters), 8))
        self._lock = threading.Lock()
        self._launchers: dict[Any, Callable[..., None]] = {}

    def __deepcopy__(self, memo: object) -> "Kernel":
        return self

    def __call__(self, *arguments: Any) -> None:
        raise TypeError(f"launch a kernel as lib.{self._name}[grid, block](...)")

    def __getitem__(self, shape: Any) -> Callable[..., None]:
        try:
            return self._launchers[shape]
        except (KeyError, TypeError):
            pass
        sizes = self._read(shape)
        if sizes not in self._launchers:
            if len(self._launchers) > _REMEMBERED_SHAPES:
                self._launchers.clear()
            self._launchers[sizes] = self._rehearser(*sizes) if core.rehearsal else self._launcher(*sizes)
        with contextlib.suppress(TypeError):  # it holds a list
            self._launchers[shape] = self._launchers[sizes]
        return self._launchers[sizes]

    def _read(self, shape: Any) -> tuple[Sizes, Sizes, int]:
        def three(part: Any) -> Sizes:
            sizes = [*map(operator.index, part if isinstance(part, tuple | list) else [part])]
            x, y, z = sizes + [1] * (3 - len(sizes))
            return x, y, z

        try:
            grid, block, dynamic = (*shape, 0) if len(shape) == 2 else shape
            sizes = three(grid), three(block), operator.index(dynamic)
            if min(sizes[0]) >= 0 and min(sizes[1]) > 0 and sizes[2] >= 0:
                return sizes
        except (TypeError, ValueError):
            pass
        raise ValueError(
            f"{self._name}[{shape!r}]: expected [grid, block] or [grid, block, shared_bytes], where a grid or a block "
            "is a positive integer or a tuple of up to three"
        )

    def _rehearser(self, grid: Sizes, block: Sizes, dynamic: int) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
            self._fill(arguments, None)
            if all(grid):
                self._library._check(self._name, core.rehearsal[-1], core.limits, grid, block, dynamic)
                core.launches[self._name] += 1

        return launch

    def _launcher(self, grid: Sizes, block: Sizes, dynamic: int) -> Callable[..., None]:
        name, lock, fill, addresses, launches = self._name, self._lock, self._fill, self._addresses, core.launches
        current_device, current_stream = _current()
        opened: dict[int, tuple[Driver, Any]] = {}
        sizes, empty = (*grid, *block, dynamic), not all(grid)

        def launch(*arguments: Any) -> None:
            device = current_device()
            with lock:
                fill(arguments, device)
                if empty:
                    return
                if device not in opened:
                    opened[device] = self._library._open(name, device, grid, block, dynamic)
                driver, function = opened[device]
                stream = ctypes.c_void_p(current_stream(device))
                if status := driver.launch(function, *sizes, stream, addresses, None):
                    driver.recover(status)
                    if status := driver.launch(function, *sizes, stream, addresses, None):
                        raise RuntimeError(f"{name} was not launched: the driver returned error {status}")
            launches[name] += 1

        return launch

    def _fill(self, arguments: tuple[Any, ...], device: int | None) -> None:
        if len(arguments) != len(self._codes):
            raise TypeError(f"{self._declaration} takes {len(self._codes)} arguments, and was given {len(arguments)}")
        values = list(arguments)
        for index, dtype in self._pointers:
            tensor = values[index]
            if tensor is None:
                values[index] = 0
                continue
            try:
                values[index], its_dtype, its_device = tensor.data_ptr(), tensor.dtype, tensor.get_device()
            except AttributeError:
                raise TypeError(f"{self._about(index)} must be a tensor or None, not {type(tensor).__name__}") from None
            if its_dtype is not dtype and dtype is not None:
                raise TypeError(f"{self._about(index)} must be a tensor of {dtype}, not of {its_dtype}")
            if its_device != device and device is not None:
                remedy = "move it, or launch under `with torch.cuda.device(...)`"
                raise TypeError(f"{self._about(index)} is on {tensor.device}, not the current cuda:{device}; {remedy}")
        try:
            self._pack(self._slots, 0, *values)
        except (struct.error, TypeError, ValueError, OverflowError, RuntimeError):
            for index, (code, value) in enumerate(zip(self._codes, values, strict=True)):
                self._explain(index, code, value)
            raise

    def _explain(self, index: int, code: str, value: Any) -> None:
        try:
            struct.pack("=" + code, value)
        except (struct.error, TypeError, ValueError, OverflowError, RuntimeError):
            kind = "float" if code in "fd" else "integer" if code.islower() else "unsigned integer"
            given = repr(value) if isinstance(value, int | float) else f"a {type(value).__name__}"
            wanted = f"{8 * struct.calcsize('=' + code)}-bit {kind}"
            raise TypeError(f"{self._about(index)} must fit a {wanted}, and was given {given}") from None

    def _about(self, index: int) -> str:
        return f"argument {index + 1} of {self._declaration}"


def _current() -> tuple[Callable[[], int], Callable[[int], int]]:
    """torch's current device, and a device's current stream, as Triton reads them. The public calls cost far more."""
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise RuntimeError("this kernel needs a card, and PyTorch sees none")
    torch.cuda.init()
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
