"""What is installed for a device, as its scout finds it: versions, and the files whose change means an upgrade."""

import dataclasses
import importlib.metadata
import importlib.util
import os
import re
import shutil
import sysconfig
from pathlib import Path

import torch

from device_agents.devices import Backend
from device_agents.languages import LANGUAGES, offered_by
from device_agents.native import COMPILERS
from device_agents.records import Device, Toolchain


def with_software(device: Device, backend: Backend) -> Device:
    """`device` comes with its driver's version, and gains PyTorch's and its toolchains'."""
    device = dataclasses.replace(device, toolchains=_toolchains(backend))
    runs = offered_by(device)
    tools = {LANGUAGES[tool.language].label: str(tool.version) for tool in device.toolchains if tool.language in runs}
    return dataclasses.replace(device, software={"PyTorch": str(torch.__version__), **tools, **device.software})


def files() -> list[str]:
    """The toolchains' own, and every library that this process has loaded, among which is the card's driver."""
    loaded = re.findall(r" (/\S.*\.so[.\d]*)(?: \(deleted\))?$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    packages = [spec.origin for name in ("torch", "triton") if (spec := importlib.util.find_spec(name))]
    tools = [file for compiler in COMPILERS.values() for file in compiler.files()]
    return [str(file) for file in dict.fromkeys([*tools, *packages, *loaded]) if file]


def _toolchains(device: Backend) -> tuple[Toolchain, ...]:
    versions = {name: compiler.version() for name, compiler in COMPILERS.items()}
    remedies = {name: language.remedy for name, language in LANGUAGES.items()}
    for name in importlib.metadata.packages_distributions().get("triton", [])[:1]:
        versions["triton"] = f"Triton {importlib.metadata.version(name)}"
    if versions.get("triton") and not device.HOST_MEMORY and not _can_build_extensions():
        # Triton builds its launcher at the first launch, and the failure would read as the candidate's.
        versions["triton"], remedies["triton"] = None, "sudo apt-get install g++ python3-dev, which Triton needs"
    return tuple(Toolchain(name, versions.get(name), remedy) for name, remedy in remedies.items())


def _can_build_extensions() -> bool:
    compilers = (os.environ.get("CC", "gcc"), "clang", "icpx")
    return any(map(shutil.which, compilers)) and os.path.exists(f"{sysconfig.get_path('include')}/Python.h")
