"""`load_hip`: build HIP kernels from a string with hipRTC, and launch them through HIP's module API."""

import ctypes
import functools
import glob
import importlib
import os
import re
import struct
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from device_agents.native import core, launching, rtc

_REMEDY = "install ROCm, or PyTorch's build for it"
_SUPPLIED = r"hip/hip_(?:runtime|runtime_api|fp16|bf16|bfloat16|cooperative_groups|math_constants)\.h"
_CODES = {"__half": "e", "_Float16": "e", "hip_bfloat16": "E"}
_SINCE_ROCM_7 = r"(?:identifier|type name) '(__\w+_sync|__syncwarp|__hip_(?:bfloat16|fp8)\w*)'"
_MAX_THREADS_ALONG_AN_AXIS = 2**32 - 1
_MAX_SHARED_PER_BLOCK = 74  # from hip_runtime_api.h


def load_hip(source: str, defines: Mapping[str, Any] | None = None, flags: Sequence[str] = ()) -> Any:
    """Compile `source` for the current card, and return its `extern "C" __global__` kernels as attributes.

    Launch one as `lib.name[grid, block](...)` or `lib.name[grid, block, shared_bytes](...)`, on torch's current stream.
    Pass a tensor (or None) for a pointer and a Python number for a scalar; the C signature decides the conversion.
    `defines` become macros, and `flags` go to hipRTC. Builds are cached by content.
    """
    unit = rtc.unit(source, defines, "kernel.hip", _SUPPLIED, "", _CODES)

    def build(architecture: str) -> tuple[str, dict[str, Any]]:
        if not architecture.startswith("gfx"):
            raise core.CompileError(f"error: HIP is built for AMD's cards, and not for {architecture}")
        return core.build("hip", {"unit": unit, "flags": list(flags), "target": architecture}, compile, identity)

    # Registers never stop a launch, since the compiler fits them to the launch bounds, which are 1024 by default.
    return launching.Library(source, build, _connect, lambda usage, grid, block: grid_refusal(grid, block))


def grid_refusal(grid: tuple[int, ...], block: tuple[int, ...]) -> str | None:
    if any(blocks * threads > _MAX_THREADS_ALONG_AN_AXIS for blocks, threads in zip(grid, block, strict=True)):
        return f"the grid {grid} of blocks {block} is over the limit of {_MAX_THREADS_ALONG_AN_AXIS} threads an axis"
    return None


class _Driver:
    def __init__(self, index: int) -> None:
        torch = importlib.import_module("torch")
        if not torch.version.hip:
            raise core.CompileError("error: HIP is built for AMD's cards, and this is NVIDIA's")
        # Streams and memory belong to the copy of the runtime that torch has loaded.
        loaded = re.search(r"/.*/libamdhip64[^/\s]*$", Path("/proc/self/maps").read_text(errors="replace"), re.M)
        self._api = ctypes.CDLL(loaded[0] if loaded else "libamdhip64.so")
        self._api.hipGetErrorString.restype = ctypes.c_char_p
        shared = ctypes.c_int()
        self._call("hipDeviceGetAttribute", ctypes.byref(shared), _MAX_SHARED_PER_BLOCK, index)
        # Without its features, such as ":xnack-", a binary runs with any setting of them.
        self.architecture: str = torch.cuda.get_device_properties(index).gcnArchName.partition(":")[0]
        self.limits = {"threads_per_block": 1024, "shared_bytes": shared.value}
        self.launch: Any = self._api.hipModuleLaunchKernel

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._api, name)(*arguments):
            raise self._error(name, status)

    def _error(self, name: str, status: int) -> RuntimeError:
        self._api.hipGetLastError()  # or torch would find it, and blame its own next call
        return RuntimeError(f"HIP error: {self._api.hipGetErrorString(status).decode()} ({name} returned {status})")

    def load(self, binary: bytes) -> Any:
        module = ctypes.c_void_p()
        self._call("hipModuleLoadData", ctypes.byref(module), binary)
        return module

    def function(self, module: Any, name: str) -> Any:
        function = ctypes.c_void_p()
        self._call("hipModuleGetFunction", ctypes.byref(function), module, name.encode())
        return function

    def allow_shared(self, function: Any, dynamic_bytes: int) -> None:
        """All of it may be used without asking."""

    def recover(self, status: int) -> None:
        raise self._error("hipModuleLaunchKernel", status)


_connect = functools.cache(_Driver)


def _library() -> Path | None:
    """torch's own comes first, since its runtime is known to load what that builds."""
    named = [os.environ.get("ROCM_PATH"), os.environ.get("HIP_PATH")]
    roots = [*rtc.package_folders("torch"), *rtc.package_folders("_rocm_sdk_core")]
    roots += [*(glob.escape(root) for root in named if root), "/opt/rocm"]
    roots += [glob.escape(str(core.toolchain_folder("hip"))), glob.escape(sys.prefix), "/usr"]
    found = rtc.find([f"{folder}/libhiprtc.so*" for folder in ("lib", "lib64", "lib/*-linux-gnu")], roots)
    return found[0].resolve() if found else None


def version() -> str | None:
    if (library := _library()) is None:
        return None
    numbered = re.search(r"\.so\.(\d+\.\d+)", library.name)
    return f"hipRTC {numbered[1] if numbered else rtc.torch_was_built_with('hip')}".strip()


def folders() -> list[str]:
    library = _library()
    return [str(library.parent)] if library else []


def files() -> list[str | Path | None]:
    return [_library()]


def identity() -> str:
    return rtc.identity(_library())


def compile(order: core.Order, folder: Path) -> core.Built:
    if (library := _library()) is None:
        raise core.ToolchainError(f"hipRTC was not found; {_REMEDY}")
    options = [f"--offload-arch={order['target']}", "-std=c++17", "-ferror-limit=8", "-fno-color-diagnostics"]
    done, log = rtc.run(library, "hiprtc", "Code", options, order, folder)
    if not done:
        # What another machine's hipRTC may have is neither a certain error, nor our fault.
        if re.match(r"hipRTC [56]\.", version() or "") and (newer := re.search(_SINCE_ROCM_7, log)):
            raise RuntimeError(f"{version()} does not have {newer[1]}, which ROCm 7 may")
        if missing := re.search(r"'((?:hip|roc)\w*/[^']*)' file not found", log):
            raise RuntimeError(f"<{missing[1]}> is not among the headers that {version()} has")
        raise core.CompileError(re.sub(r"(?m)^(?:\d+ (?:warning|error)s? .*generated|Error: Failed to).*\n?", "", log))
    binary = (folder / "Code").read_bytes()
    return binary, usage(binary)


def usage(binary: bytes) -> dict[str, dict[str, int]]:
    """From the notes of an AMD code object. `spills` counts the 32-bit words of scratch memory that a thread has."""
    note = binary.index(struct.pack("<I", 32) + b"AMDGPU\0\0")  # NT_AMDGPU_METADATA, and its padded name
    return {
        kernel[".name"]: {
            "registers": kernel[".vgpr_count"],
            "shared_bytes": kernel[".group_segment_fixed_size"],
            "spills": kernel[".private_segment_fixed_size"] // 4,
            "launch_bounds": kernel[".max_flat_workgroup_size"],
        }
        for kernel in _unpack(binary, note + 12)[0]["amdhsa.kernels"]
    }


def _unpack(data: bytes, at: int) -> tuple[Any, int]:
    """One MessagePack value of the kinds that those notes hold, and where it ends."""
    tag, at = data[at], at + 1
    if tag < 0x80 or tag in (0xC0, 0xC2, 0xC3):
        return {0xC0: None, 0xC2: False, 0xC3: True}.get(tag, tag), at
    if tag < 0xC0:
        kind, count = ("map", tag & 15) if tag < 0x90 else ("list", tag & 15) if tag < 0xA0 else ("text", tag & 31)
    else:
        kind, width = {
            0xCC: ("number", 1), 0xCD: ("number", 2), 0xCE: ("number", 4), 0xCF: ("number", 8), 0xD9: ("text", 1),
            0xDA: ("text", 2), 0xDB: ("text", 4), 0xDC: ("list", 2), 0xDD: ("list", 4), 0xDE: ("map", 2),
        }[tag]  # fmt: skip
        count, at = int.from_bytes(data[at : at + width], "big"), at + width
    if kind == "number":
        return count, at
    if kind == "text":
        return data[at : at + count].decode(errors="replace"), at + count
    items = []
    for _ in range(2 * count if kind == "map" else count):
        item, at = _unpack(data, at)
        items.append(item)
    return dict(zip(items[::2], items[1::2], strict=True)) if kind == "map" else items, at
