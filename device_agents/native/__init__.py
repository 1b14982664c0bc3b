"""The loaders, which candidates import: each builds source from a string and lets tensors be passed to it.

An exported kernel carries a copy of each module that it needs, inside a function. So they use the standard library
alone (and torch, inside functions), no `global`, and name one another only as `from device_agents.native import core`.
"""

from pathlib import Path
from typing import Protocol

from device_agents.native import core, cpp, cuda, hip, opencl, sycl
from device_agents.native.cpp import load_cpp
from device_agents.native.cuda import load_cuda
from device_agents.native.hip import load_hip
from device_agents.native.opencl import load_opencl
from device_agents.native.sycl import load_sycl

__all__ = ["load_cpp", "load_cuda", "load_hip", "load_opencl", "load_sycl"]


class Compiler(Protocol):
    """What each loader's module gives the judge, which calls all but `folders` in its sandbox."""

    def version(self) -> str | None:
        """The toolchain's name and version, in a line. None if it is missing."""

    def folders(self) -> list[str]:
        """Where the toolchain and its runtime are installed, for the sandbox to let them be read. Loads nothing."""

    def files(self) -> list[str | Path | None]:
        """Its programs and libraries, of which an upgrade replaces at least one. None stands for a missing one."""

    def identity(self) -> str:
        """All that decides a build beside its order."""

    def compile(self, order: core.Order, folder: Path) -> core.Built:
        """Build in the empty `folder`. Raises `core.CompileError`."""


COMPILERS: dict[str, Compiler] = {"cpp": cpp, "cuda": cuda, "hip": hip, "opencl": opencl, "sycl": sycl}
