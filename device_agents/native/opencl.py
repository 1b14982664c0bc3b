"""`load_opencl`: build OpenCL C from a string, and launch its kernels on tensors."""

import ctypes
import functools
import math
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from device_agents.native import core, icd, ocloc, opencl_kernel

_NO_RUNTIME = "no OpenCL runtime was found; install pocl-opencl-icd for a processor, or intel-opencl-icd for a card"

simulators: list[icd.Device] = []  # the judge puts Oclgrind here: each launch is first made there, on copies


def load_opencl(source: str, defines: Mapping[str, Any] | None = None, flags: Sequence[str] = ()) -> Any:
    """Compile `source`, and return its kernels as attributes: `lib.name[global_size, local_size](arguments)`.

    Sizes are ints or tuples, and `local_size` may be left out. Pass a tensor (or None) for a `__global` or `__constant`
    pointer, a size in bytes for a `__local` one, and a number for a scalar. The results are complete on return.
    `defines` become macros, and `flags` are build options. Builds are cached by content.
    """
    return Library(source, f'{core.macros(defines)}#line 1 "kernel.cl"\n{source}\n', list(flags))


@functools.cache
def _processor() -> icd.Device | None:
    icd.share_threads()
    return next((device for library in icd.libraries() for device in icd.devices(library, icd.CPU)), None)


def _card(index: int | None) -> tuple[icd.Device | None, str]:
    """The OpenCL device that is PyTorch's card of this index, and ocloc's name for it."""
    import torch

    card = torch.xpu.get_device_properties(index)
    found = [device for library in icd.libraries() for device in icd.devices(library, icd.GPU)]
    same = [device for device in found if device.uuid == str(getattr(card, "uuid", "")).replace("-", "")]
    return next(iter(same or [device for device in found if device.name == card.name]), None), f"{card.device_id:#06x}"


class Library:
    def __init__(self, source: str, unit: str, flags: list[str]) -> None:
        import torch

        self._order = {"unit": unit, "flags": ["-cl-kernel-arg-info", *flags]}
        self._aliases = {new: old for old, new in re.findall(r"\btypedef\s+([\w ]+?)\s+(\w+)\s*;", source)}
        self._built: dict[Any, dict[str, opencl_kernel.Kernel]] = {}
        card = not core.rehearsal and torch.xpu.is_available()
        self._home = torch.device("xpu", torch.xpu.current_device()) if card else torch.device("cpu")
        self._names = list(self._kernels(self._home))

    def __deepcopy__(self, memo: object) -> "Library":
        return self

    def __getattr__(self, name: str) -> "Launcher":
        if name.startswith("__") or name == "_names":
            raise AttributeError(name)
        if name not in self._names:
            raise AttributeError(f"the OpenCL source has no `__kernel void {name}(...)`; it has {self._names}")
        setattr(self, name, Launcher(name, functools.partial(self._launch, name)))
        return getattr(self, name)

    def _kernels(self, place: Any) -> dict[str, opencl_kernel.Kernel]:
        """`place` is a torch device or a simulator."""
        if place not in self._built:
            device, target = None, None
            if core.rehearsal:
                target = core.rehearsal[-1]
            elif isinstance(place, icd.Device) or place.type == "cpu":
                device = place if isinstance(place, icd.Device) else _processor()
            elif place.type == "xpu":
                device, target = _card(place.index)
                target = target if device else None
            else:
                raise TypeError(f"OpenCL kernels take tensors on the processor or on an Intel card, not on {place}")
            runtime = device and [device.library, device.runtime, device.name]
            path, facts = core.build("opencl", self._order | {"target": target, "runtime": runtime}, compile, identity)
            program = device.program(Path(path).read_bytes(), self._order["flags"]) if device else 0
            self._built[place] = {
                name: opencl_kernel.Kernel(name, facts[name], self._aliases, device, program) for name in facts
            }
        return self._built[place]

    def _launch(self, name: str, sizes: Any, *arguments: Any) -> None:
        places = {value.device for value in arguments if hasattr(value, "data_ptr")}
        if len(places) > 1 and not core.rehearsal:
            raise TypeError(f"{name} was given tensors on different devices: {sorted(map(str, places))}")
        for simulator in simulators:
            self._kernels(simulator)[name].launch(sizes, arguments, keep=False)
        self._kernels(places.pop() if places and not core.rehearsal else self._home)[name].launch(sizes, arguments)


class Launcher:
    def __init__(self, name: str, launch: Callable[..., None]) -> None:
        self._name, self._launch = name, launch

    def __deepcopy__(self, memo: object) -> "Launcher":
        return self

    def __call__(self, *arguments: Any) -> None:
        raise TypeError(f"launch it as lib.{self._name}[global_size, local_size](...)")

    def __getitem__(self, sizes: Any) -> Callable[..., None]:
        whole, group, *more = (*sizes, None, None)[: max(2, len(sizes))] if type(sizes) is tuple else (sizes, None)
        if more:
            raise TypeError(f"write {self._name}[global_size, local_size], each an int or a tuple, not {list(sizes)}")
        return functools.partial(
            self._launch, _geometry(self._name, _tuple(whole), group is not None and _tuple(group))
        )


def _tuple(size: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, size)) if isinstance(size, tuple | list) else (operator.index(size),)


@functools.lru_cache(maxsize=256)
def _geometry(name: str, whole: tuple[int, ...], group: Any) -> tuple[Any, Any, int]:
    """The global and local sizes as C arrays, and the items in a work-group. With no work, the first is None."""
    if not 1 <= len(whole) <= 3 or min(whole) < 0:
        raise ValueError(f"{name}: the global size must be one to three numbers, none negative, not {whole}")
    if group and (len(group) != len(whole) or any(b < 1 or a % b for a, b in zip(whole, group, strict=True))):
        raise ValueError(
            f"{name}: the global size {whole} must be a multiple of the local size {group} in each dimension. "
            "It counts work-items, not work-groups"
        )
    array = ctypes.c_size_t * len(whole)
    return array(*whole) if all(whole) else None, array(*group) if group else None, math.prod(group or ())


def version() -> str | None:
    import torch

    if torch.xpu.is_available():
        device = _card(None)[0]
        return device.runtime if device and ocloc.program() else None
    device = _processor()
    return device.runtime if device else None


def folders() -> list[str]:
    homes = [Path(library).parent for library in icd.libraries() if os.path.isabs(library)]
    return [*map(str, icd.vendor_folders()), *(str(home) for home in homes if "lib" in home.parts[-3:])]


def files() -> list[str | Path | None]:
    return [ocloc.program()]


def identity() -> str:
    """An order names its own runtime."""
    return f"OpenCL, {ocloc.identity()}"


def compile(order: core.Order, folder: Path) -> core.Built:
    try:
        if order["target"]:
            return ocloc.build(order["unit"], order["flags"], order["target"], folder)
        found = icd.devices(order["runtime"][0], icd.CPU) if order["runtime"] else []
        if not found:
            raise core.ToolchainError(_NO_RUNTIME)
        program = found[0].program(order["unit"], order["flags"])
    except core.CompileError as error:
        raise core.CompileError(_readable(str(error), order["unit"])) from None
    kernels = found[0].kernels(program)
    if not kernels:
        raise core.CompileError("error: the source defines no `__kernel` function")
    return found[0].binary(program), kernels


def _readable(log: str, unit: str) -> str:
    """PoCL puts the place after the word "error", and leaves out the line itself."""
    lines = unit.partition('#line 1 "kernel.cl"\n')[2].split("\n")

    def reword(found: re.Match[str]) -> str:
        at = int(found[3])
        return f"kernel.cl:{at}:{found[4]}: {found[1]}: {found[5]}\n{''.join(lines[at - 1 : at])}"

    return re.sub(r"(?m)^(error|warning): (kernel\.cl):(\d+):(\d+)(?: <[^>]*>)?: (.*)$", reword, log)
