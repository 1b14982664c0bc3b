"""Intel's SYCL compiler: where it is, and how a source becomes a shared library."""

import functools
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from device_agents.native import core, ocloc

# icpx 2025.3 crashes on reading these four builtins from a precompiled header. They serve one static_assert.
PRELUDE = """\
#define __builtin_field_type(type, index) index
#define __builtin_base_type(type, index) index
#define __builtin_num_fields(type) 0
#define __builtin_num_bases(type) 0
#include <sycl/sycl.hpp>
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
"""
FLAGS = ["-fsycl", "-O3", "-std=c++20", "-fPIC", "-fp-model=precise", "-fno-sycl-instrument-device-code"]


def compiler() -> str | None:
    return core.find_tool("icpx", core.toolchain_folder("sycl"), os.environ.get("CMPLR_ROOT"))


def _prefix() -> Path:
    return Path(compiler() or "/usr/bin/icpx").resolve().parents[1]


def cxx_library() -> str | None:
    """A conda toolchain's own libstdc++, which its runtime needs, and which must be loaded before PyTorch."""
    path = _prefix() / "lib" / "libstdc++.so.6"
    return str(path) if (_prefix() / "conda-meta").is_dir() and path.exists() else None


@functools.cache
def version() -> str | None:
    path = compiler()
    done = subprocess.run([path, "--version"], capture_output=True, text=True, check=False) if path else None
    return done.stdout.partition("\n")[0] if done and done.returncode == 0 else None


def folders() -> list[str]:
    parts = ("bin", "lib", "libexec", "include", "opt/compiler", "etc/OpenCL", "x86_64-conda-linux-gnu")
    return [str(_prefix() / part) for part in parts] if compiler() else []


def files() -> list[str | Path | None]:
    return [compiler()]


def identity() -> str:
    return f"{version()}{_prefix()}{PRELUDE}{FLAGS}{ocloc.identity()}"


def compile(order: core.Order, folder: Path, header: str | None = None) -> core.Built:
    """`header` is the prelude as a file, with its precompiled forms beside it."""
    path = compiler()
    if path is None or "fault" in order:
        raise core.ToolchainError(order.get("fault") or "icpx was not found; put oneAPI's DPC++ compiler on the PATH")
    link = ["-shared", "unit.cpp", "-o", "unit.so", f"-Wl,-rpath,{_prefix() / 'lib'}", "-Wl,-Bsymbolic"]
    if "spy" in order:
        (folder / "unit.cpp").write_text(order["spy"])
        return core.run_compiler([path, "-O2", "-fPIC", *link], folder)[0], {}
    command = [path, *FLAGS, "-ferror-limit=8", *link, *order["flags"]]
    command += ["-save-offload-code=."] if order["target"] else []
    binary = header and _with_header(command, order, folder, header)
    if not binary:
        (folder / "unit.cpp").write_text(PRELUDE + order["unit"], encoding="utf-8", errors="replace")
        binary = core.run_compiler(command, folder)[0]
    return binary, _ahead_of_time(order["target"], folder) if order["target"] else {}


def _with_header(command: list[str], order: core.Order, folder: Path, header: str) -> bytes | None:
    """None where the precompiled header will not do: flags may not suit it, and some features need icpx's footer."""
    if order["flags"] or re.search("device_global|specialization_id", order["unit"]):
        return None
    # The device's pass describes the kernels to the host's, which beside a precompiled header has to ask for that.
    start = '#ifndef __SYCL_DEVICE_ONLY__\n#include "kernels.h"\n#endif\n'
    (folder / "unit.cpp").write_text(start + order["unit"], encoding="utf-8", errors="replace")
    device = ["-Xsycl-target-frontend", f"-Wp,-include-pch,{header}.device,-fsycl-int-header=kernels.h"]
    try:
        return core.run_compiler([*command, *device, "-Xarch_host", f"-Wp,-include-pch,{header}.host"], folder)[0]
    except core.CompileError as error:
        if re.search(r"(?m)^kernel\.cpp:.* error: ", str(error)) and "Stack dump" not in str(error):
            raise
        return None


def _ahead_of_time(target: str, folder: Path) -> dict[str, Any]:
    """The most that any kernel uses. An old ocloc cannot read a new compiler's SPIR-V, so its refusal says nothing."""
    try:
        built = [ocloc.build(file.read_bytes(), [], target, folder)[1] for file in sorted(folder.glob("*.spv"))]
    except RuntimeError:
        return {}
    kernels = [kernel for each in built for kernel in each.values()]
    known = {key: [k[key] for k in kernels if k[key] is not None] for key in ("registers", "spills")}
    return {key: max(values) for key, values in known.items() if values}
