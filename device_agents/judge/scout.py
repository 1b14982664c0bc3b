"""A short-lived child that surveys the device, or draws seeds for a task from TorchInductor."""

import dataclasses
import importlib.metadata
import os
import shutil
import socket
import sysconfig
import time
from collections.abc import Callable
from resource import RUSAGE_SELF, getrusage
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from device_agents.devices import BACKENDS, Backend
from device_agents.judge import canary, taskfile
from device_agents.languages import LANGUAGES
from device_agents.native import COMPILERS
from device_agents.records import Toolchain
from device_agents.sandbox import role


def serve(channel: socket.socket) -> None:
    torch.set_grad_enabled(False)
    role.answer_calls(channel, Scout())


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


class Scout:
    def discover(self, backend: str) -> tuple[dict[str, Any], str]:
        device, identity = BACKENDS[backend].discover()
        return dataclasses.asdict(dataclasses.replace(device, toolchains=_toolchains(BACKENDS[backend]))), identity

    def health(self, backend: str) -> None:
        BACKENDS[backend].prepare(allow_tf32=False)
        canary.look(BACKENDS[backend].TORCH_DEVICE)

    def measure(self, backend: str) -> dict[str, Any]:
        """Bytes a second by the size of the working set, and the best rate of a matrix product by dtype."""
        device = BACKENDS[backend]
        device.prepare(allow_tf32=False)

        def quickest(work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
            """A run in which a thread lost its core does not count toward the few that are needed."""
            times: list[float] = []
            quiet = 0
            while len(times) < 3 or sum(times[1:]) < (0.02 if quiet >= 3 else 0.3):
                preempted, started = getrusage(RUSAGE_SELF).ru_nivcsw, time.perf_counter()
                work(*arguments, **keywords)
                device.synchronize()
                times.append(time.perf_counter() - started)
                quiet += getrusage(RUSAGE_SELF).ru_nivcsw == preempted
            return min(times)

        bandwidth = []
        for mebibytes in (1, 4, 16, 32, 64, 192) if device.HOST_MEMORY else (1024,):
            whole = torch.ones(2, mebibytes << 17, device=device.TORCH_DEVICE)
            seconds = min(quickest(torch.neg, whole[0], out=whole[1]), quickest(torch.sum, whole))
            bandwidth.append((mebibytes << 20, (mebibytes << 20) / seconds))
        side, peak = (768 if device.HOST_MEMORY else 8192), {}
        for dtype in ("float32",) if device.HOST_MEMORY else ("float32", "float16"):
            a, b, out = torch.ones(3, side, side, device=device.TORCH_DEVICE, dtype=getattr(torch, dtype))
            peak[dtype] = 2 * side**3 / quickest(torch.mm, a, b, out=out)
        return {"bandwidth": bandwidth, "peak": peak}

    def seeds(self, source: str, backend: str, allow_tf32: bool) -> list[tuple[str, str]]:
        from device_agents import inductor

        BACKENDS[backend].prepare(allow_tf32)
        device = BACKENDS[backend].TORCH_DEVICE
        task = taskfile.run_file("task", source)
        model = taskfile.construct(task, task.Model, 0).to(device).eval()
        inputs = tree_map_only(torch.Tensor, lambda x: x.to(device), list(task.get_inputs()))
        return inductor.seeds(source, model, inputs, device)
