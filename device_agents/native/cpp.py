"""`load_cpp`: build C++ for this processor from a string, and call it with tensors."""

import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from device_agents.native import binding, core

_PRELUDE = """\
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <vector>
#include <omp.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif
"""
_TORCH_PRELUDE = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
_BUNDLED_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"](kernelfarm/\w+\.h)[>"].*$', re.MULTILINE)

embedded_headers: dict[str, str] = {}
verified_isa: list[str] = []  # an exported kernel is built only for the instructions that it was checked with


def load_cpp(
    source: str, defines: Mapping[str, Any] | None = None, flags: Sequence[str] = (), torch_headers: bool = False
) -> Any:
    """Compile `source` for this processor, with OpenMP, and return its `extern "C"` functions as attributes.

    Pass a tensor (or None) for a pointer and a Python number for a scalar; the C signature decides the conversion.
    `defines` become macros. `flags` go to the compiler after the defaults. `torch_headers` gives `at::vec` and the
    helpers that TorchInductor's code uses, and builds more slowly. Builds are cached by content.
    """
    headers = "".join(_header(name) + "\n" for name in dict.fromkeys(_BUNDLED_INCLUDE.findall(source)))
    unit = f'{headers}{core.macros(defines)}#line 1 "kernel.cpp"\n{_BUNDLED_INCLUDE.sub("", source)}\n'
    order = {"unit": unit, "flags": list(flags), "torch_headers": bool(torch_headers)}
    return binding.Library(core.build("cpp", order, compile, identity)[0], source)


def _header(name: str) -> str:
    if name in embedded_headers:
        return embedded_headers[name]
    try:
        return (Path(__file__).parents[1] / "include" / name).read_text()
    except FileNotFoundError:
        raise core.CompileError(f"error: there is no header <{name}>") from None


def compiler() -> str | None:
    names = [os.environ.get("CXX"), "g++", "c++", "clang++"]
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


@functools.cache
def cpu_features() -> frozenset[str]:
    try:
        found = re.search(r"^(?:flags|Features)\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        found = None
    return frozenset(found[1].split() if found else ())


def instruction_set() -> str:
    """The widest vector instructions to use. ATEN_CPU_CAPABILITY=avx2 holds PyTorch back, and so holds this back."""
    features = cpu_features()
    needs = {"avx512": {"avx512f", "avx512dq", "avx512bw", "avx512vl"}, "avx2": {"avx2", "fma"}, "neon": {"asimd"}}
    present = [isa for isa, needed in needs.items() if needed <= features] or ["generic"]
    for isa in verified_isa:
        if isa not in present:
            raise RuntimeError(f"this kernel was verified with {isa} instructions, and this processor has {present[0]}")
        return isa
    return "avx2" if "avx2" in present and os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" else present[0]


def recipe(torch_headers: bool) -> tuple[str, list[str], list[str]]:
    """The text that precedes every source, the flags to compile with, and those to link with."""
    isa = instruction_set()
    flags = ["-O3", "-std=c++20", "-fPIC", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]
    flags.append("-march=native" if platform.machine() == "x86_64" else "-mcpu=native")
    flags += {"avx512": ["-mprefer-vector-width=512"], "avx2": ["-mno-avx512f"]}.get(isa, [])
    if not torch_headers:
        return _PRELUDE, flags, ["-shared"]
    torch = _torch_folder()
    flags += [f"-I{torch}/include", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DNDEBUG"]
    flags += [f"-DCPU_CAPABILITY_{isa.upper()}"] if isa != "generic" else []
    return _TORCH_PRELUDE + _PRELUDE, flags, ["-shared", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]


def _torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'torch'")
    return Path(spec.origin).parent


def version() -> str | None:
    path = compiler()
    done = subprocess.run([path, "--version"], capture_output=True, text=True, check=False) if path else None
    return done.stdout.partition("\n")[0] if done and done.returncode == 0 else None


def folders() -> list[str]:
    return []


def files() -> list[str | Path | None]:
    if (path := compiler()) is None:
        return []
    asked = ([path, f"-print-prog-name={name}"] for name in ("cc1plus", "as", "ld"))
    named = (subprocess.run(each, capture_output=True, text=True, check=False).stdout.strip() for each in asked)
    return [path, *map(shutil.which, named)]


@functools.cache
def _toolchain_identity() -> str:
    return f"{version()}{sorted(cpu_features())}{(_torch_folder() / 'version.py').read_text()}"


def identity() -> str:
    return f"{_toolchain_identity()}{recipe(True)}"


def compile(order: core.Order, folder: Path, header: str | None = None) -> core.Built:
    """`header` is the prelude as a file, with its precompiled form beside it."""
    path = compiler()
    if path is None:
        raise core.CompileError("no C++ compiler was found; install g++ (Debian and Ubuntu: sudo apt-get install g++)")
    prelude, flags, link_flags = recipe(order["torch_headers"])
    (folder / "unit.cpp").write_text(("" if header else prelude) + order["unit"], encoding="utf-8", errors="replace")
    flags += ["-pipe", "-fmax-errors=8", *(["-include", header] if header else [])]
    return core.run_compiler([path, *flags, "unit.cpp", "-o", "unit.so", *link_flags, *order["flags"]], folder)[0], {}
