"""A short-lived child that surveys the device, or draws seeds and starters for a task."""

import dataclasses
import socket
import time
from collections.abc import Callable, Sequence
from resource import RUSAGE_SELF, getrusage
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from device_agents.devices import BACKENDS
from device_agents.judge import canary, software, taskfile
from device_agents.sandbox import role


def serve(channel: socket.socket) -> None:
    torch.set_grad_enabled(False)
    role.answer_calls(channel, Scout())


class Scout:
    def discover(self, backend: str) -> tuple[dict[str, Any], str, list[str]]:
        device, identity = BACKENDS[backend].discover()
        return dataclasses.asdict(software.with_software(device, BACKENDS[backend])), identity, software.files()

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

    def seeds(
        self, source: str, backend: str, allow_tf32: bool, other_sizes: Sequence[str] = ()
    ) -> list[tuple[str, str]]:
        from device_agents import inductor

        model, inputs, device = _instance(source, backend, allow_tf32)
        others = [list(taskfile.run_file("task", each).get_inputs()) for each in other_sizes]
        return inductor.seeds(source, model, inputs, device, others)

    def starters(
        self, source: str, backend: str, allow_tf32: bool, other_sizes: Sequence[str] = ()
    ) -> list[tuple[str, str]]:
        from device_agents.starters import starters

        others = [(each, *_instance(each, backend, allow_tf32)[:2]) for each in other_sizes]
        return starters(source, *_instance(source, backend, allow_tf32), others)


def _instance(source: str, backend: str, allow_tf32: bool) -> tuple[torch.nn.Module, list[Any], str]:
    BACKENDS[backend].prepare(allow_tf32)
    device = BACKENDS[backend].TORCH_DEVICE
    task = taskfile.run_file("task", source)
    model = taskfile.construct(task, task.Model, 0).to(device).eval()
    return model, tree_map_only(torch.Tensor, lambda x: x.to(device), list(task.get_inputs())), device
