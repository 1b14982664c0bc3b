"""`load_cuda`: build CUDA kernels from a string with NVRTC, and launch them through the driver API."""

import ctypes
import functools
import glob
import importlib
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from device_agents.native import core, launching, rtc

_REMEDY = "pip install nvidia-cuda-nvrtc nvidia-cuda-runtime"
_SUPPLIED = r"cuda\.h|cuda_runtime(?:_api)?\.h|device_launch_parameters\.h"
_NARROW_TYPES = (("half", "cuda_fp16.h", "__half", "e"), ("bfloat16", "cuda_bf16.h", "__nv_bfloat16", "E"))
_TOOLKIT_HEADER = r"cuda[_/]|cub/|crt/|nv/|mma\.h|cooperative_groups|\w+_types\.h|\w+_functions\.h|math_constants"
_MAX_GRID, _MAX_BLOCK_DEPTH, _REGISTERS_PER_BLOCK = (2**31 - 1, 65535, 65535), 64, 65536
_MAX_SHARED_OPT_IN, _MAX_DYNAMIC_SHARED, _INVALID_CONTEXT, _INVALID_HANDLE = 97, 8, 201, 400  # from cuda.h


def load_cuda(source: str, defines: Mapping[str, Any] | None = None, flags: Sequence[str] = ()) -> Any:
    """Compile `source` for the current card, and return its `extern "C" __global__` kernels as attributes.

    Launch one as `lib.name[grid, block](...)` or `lib.name[grid, block, shared_bytes](...)`, on torch's current stream.
    Pass a tensor (or None) for a pointer and a Python number for a scalar; the C signature decides the conversion.
    `defines` become macros, and `flags` go to NVRTC. Builds are cached by content.
    """
    used = [row for row in _NARROW_TYPES if row[0] in f"{source}{defines}"]
    prelude = "".join(f"#include <{header}>\n" for _, header, _, _ in used)
    unit = rtc.unit(source, defines, "kernel.cu", _SUPPLIED, prelude, {name: code for _, _, name, code in used})

    def build(architecture: str) -> tuple[str, dict[str, Any]]:
        if not architecture.startswith("sm_"):
            raise core.CompileError(f"error: CUDA runs on NVIDIA's cards, and not on {architecture}")
        return core.build("cuda", {"unit": unit, "flags": list(flags), "target": architecture}, compile, identity)

    return launching.Library(source, build, _connect, _refusal)


def grid_refusal(grid: tuple[int, ...]) -> str | None:
    fits = all(size <= limit for size, limit in zip(grid, _MAX_GRID, strict=True))
    return None if fits else f"the grid {grid} is over the limits of {_MAX_GRID}"


def _refusal(usage: dict[str, int], grid: tuple[int, ...], block: tuple[int, ...]) -> str | None:
    if block[2] > _MAX_BLOCK_DEPTH:
        return f"the block {block} is over the limit of {_MAX_BLOCK_DEPTH} in z"
    # As in cuda_occupancy.h: a warp takes registers 256 at a time, and a block takes warps four at a time.
    most = _REGISTERS_PER_BLOCK // (256 * max(1, math.ceil(usage["registers"] / 8))) // 4 * 128
    if (threads := math.prod(block)) > most:
        remedy = f"use fewer threads, or declare __launch_bounds__({threads})"
        return f"with {usage['registers']} registers each, a block holds {most} threads and not {threads}; {remedy}"
    return grid_refusal(grid)


class _Driver:
    def __init__(self, index: int) -> None:
        torch = importlib.import_module("torch")
        if torch.version.hip:
            raise core.CompileError("error: CUDA runs on NVIDIA's cards, and this is AMD's")
        self._api, self._context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self._allowed: dict[int, int] = {}
        device, shared = ctypes.c_int(), ctypes.c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)  # the one that torch uses
        self._call("cuDeviceGetAttribute", ctypes.byref(shared), _MAX_SHARED_OPT_IN, device)
        self.architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(index))
        self.limits = {"threads_per_block": 1024, "shared_bytes": shared.value}
        self.launch: Any = self._api.cuLaunchKernel

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._api, name)(*arguments):
            raise self._error(name, status)

    def _error(self, name: str, status: int) -> RuntimeError:
        text = ctypes.c_char_p()
        self._api.cuGetErrorString(status, ctypes.byref(text))
        return RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()} ({name} returned {status})")

    def load(self, binary: bytes) -> Any:
        module = ctypes.c_void_p()
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleLoadData", ctypes.byref(module), binary)
        return module

    def function(self, module: Any, name: str) -> Any:
        function = ctypes.c_void_p()
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        return function

    def allow_shared(self, function: Any, dynamic_bytes: int) -> None:
        if dynamic_bytes > self._allowed.get(function.value, 0):  # never lowered, since other launches count on it
            self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, dynamic_bytes)
            self._allowed[function.value] = dynamic_bytes

    def recover(self, status: int) -> None:
        if status not in (_INVALID_CONTEXT, _INVALID_HANDLE):
            raise self._error("cuLaunchKernel", status)
        self._call("cuCtxSetCurrent", self._context)  # a thread has none until it has called CUDA's runtime


_connect = functools.cache(_Driver)


def _toolkits() -> list[str]:
    wheels = [os.path.join(folder, "*") for folder in rtc.package_folders("nvidia")]
    named = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), sys.prefix]
    return [*wheels, *(glob.escape(root) for root in named if root), "/usr/local/cuda", "/opt/cuda", "/usr"]


def _library() -> Path | None:
    """Of torch's own major version if there is one, since the driver is known to load what that builds."""
    found = rtc.find([f"{folder}/libnvrtc.so.1[2-9]" for folder in ("lib", "lib64", "lib/*-linux-gnu")], _toolkits())
    own = "." + rtc.torch_was_built_with("cuda").partition(".")[0]
    return min(found, key=lambda path: path.suffix != own, default=None)


def _includes(library: Path) -> list[str]:
    """The headers of the nearest toolkit, or else Triton's copies. They must not be newer than the compiler."""
    places = ["include", "targets/*/include", "backends/nvidia/include"]
    roots = [glob.escape(str(library.parents[1])), *_toolkits(), *rtc.package_folders("triton")]
    folders = []
    for marker in ("cuda_fp16.h", "crt/mma.h", "cuda/std/cstdint", "cccl/cuda/std/cstdint"):  # wheels split them up
        for header in rtc.find([f"{place}/{marker}" for place in places], roots):
            folder = header.parents[marker.count("/")]
            if _major_version(folder) <= int(library.suffix[1:]):
                folders.append(str(folder / "cccl" if marker.startswith("cccl") else folder))
                break
    return list(dict.fromkeys(folders))


def _major_version(include: Path) -> int:
    header = include / "cuda_runtime_api.h"
    found = re.search(rb"#define CUDART_VERSION +(\d+)", header.read_bytes()) if header.exists() else None
    return int(found[1]) // 1000 if found else 0


def version() -> str | None:
    if (library := _library()) is None:
        return None
    builtins = rtc.find([f"libnvrtc-builtins.so{library.suffix}.*"], [glob.escape(str(library.parent))])
    return f"NVRTC {(builtins or [library])[-1].name.partition('.so.')[2]}"


def folders() -> list[str]:
    library = _library()
    return [str(library.resolve().parent), *_includes(library)] if library else []


def files() -> list[str | Path | None]:
    return [_library()]


def identity() -> str:
    return rtc.identity(_library(), folders())


def compile(order: core.Order, folder: Path) -> core.Built:
    if (library := _library()) is None:
        raise core.ToolchainError(f"NVRTC was not found; install it with: {_REMEDY}")
    target = order["target"]
    # A binary is for one architecture alone, so it may use the instructions that are special to it, such as wgmma.
    options = [f"--gpu-architecture={target}{'a' if int(target[3:]) >= 90 else ''}", "--ptxas-options=-v"]
    options += [] if any("std=" in flag for flag in order["flags"]) else ["--std=c++17"]
    options += ["--device-as-default-execution-space", *(f"-I{path}" for path in _includes(library))]
    done, log = rtc.run(library, "nvrtc", "CUBIN PTX", options, order, folder)
    if not done:
        if missing := re.search(rf'open source file "((?:{_TOOLKIT_HEADER})[^"]*)"', log):
            # Another machine may have it, and it may be a mere typo: neither a certain error, nor our fault.
            raise RuntimeError(f"<{missing[1]}> is not among the CUDA headers that are installed")
        raise core.CompileError(_plain(log))
    return (folder / "CUBIN").read_bytes(), _usage(log, (folder / "PTX").read_text(errors="replace"))


def _plain(log: str) -> str:
    """Diagnostics in the form that other compilers give them."""
    log = re.sub(r"(?m)^(\S+)\((\d+)\): (?:catastrophic )?(error|warning)(?: #[\w-]+)?:", r"\1:\2: \3:", log)
    log = re.sub(r"(?m)^ ?ptxas .*?\b(?:error|fatal) +:", "ptxas: error:", log)
    return re.sub(r"(?m)^(?: ?ptxas +(?:info|\.).*|\d+ .*errors? detected.*|Compilation terminated\.| *)\n", "", log)


def _usage(log: str, ptx: str) -> dict[str, dict[str, int]]:
    """`spills` counts the 32-bit words of local memory that a thread has, as Triton's does."""

    def number(pattern: str, text: str) -> int:
        found = re.search(pattern, text)
        return int(found[1]) if found else 0

    usage = {}
    for part in log.split("Compiling entry function '")[1:]:
        usage[part.partition("'")[0]] = {
            "registers": number(r"Used (\d+) registers", part),
            "shared_bytes": number(r"(\d+) bytes smem", part),
            "spills": number(r"(\d+) bytes stack frame", part) // 4,
        }
    for name, heading in re.findall(r"\.entry\s+(\w+)([^{;]*)\{", ptx):
        usage.setdefault(name, dict.fromkeys(("registers", "shared_bytes", "spills"), 0))
        if bounds := re.search(r"\.maxntid\s+([\d, ]+)", heading):
            usage[name]["launch_bounds"] = math.prod(map(int, bounds[1].split(",")))
    return usage
