"""A Triton driver for a card that is not there. Triton's own launch path runs, up to the launch itself."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

from device_agents.native import core, cuda, hip
from device_agents.records import InfrastructureError
from device_agents.triton_offline.fake_cuda import Card


def install(card: Card, launches: list[dict[str, Any]]) -> None:
    """Make Triton compile for `card`, and append to `launches` where it would launch."""
    import triton

    triton.knobs.runtime.interpret = False
    triton.runtime.driver.set_active(_Driver(card, launches))


def checked_grid(grid: Any, amd_threads: int | None = None) -> tuple[int, ...]:
    """Three sizes. Raises CompileError where NVIDIA's cards would refuse it, or AMD's with blocks of `amd_threads`."""
    sizes = (*grid, 1, 1)[: max(3, len(grid))]
    if len(sizes) > 3 or min(sizes) < 0:
        raise ValueError(f"the grid {tuple(grid)} is not three sizes or fewer")
    if problem := hip.grid_refusal(sizes, (amd_threads, 1, 1)) if amd_threads else cuda.grid_refusal(sizes):
        raise core.CompileError(f"error: {problem}")
    return sizes


def build_a_trivial_kernel() -> None:
    """Raises if this Triton cannot build anything for the card."""
    import torch
    import triton

    @triton.jit
    def nothing(x):  # type: ignore[no-untyped-def]
        pass

    nothing.warmup(torch.float32, grid=(1,))


class _Properties(dict[str, Any]):
    def __init__(self, card: Card) -> None:
        super().__init__(max_shared_mem=card.target.shared_bytes, max_num_regs=65536, warpSize=card.warp_size)
        self._card = card

    def __missing__(self, key: str) -> Any:
        return getattr(self._card, {"multiprocessor_count": "multi_processor_count"}.get(key, key))


class _Driver:
    """The methods are those that Triton calls on its CUDA and HIP drivers, and on their `utils`."""

    def __init__(self, card: Card, launches: list[dict[str, Any]]) -> None:
        self.utils = self
        self._card, self._target, self._amd = card, card.target, card.target.backend == "rocm"
        self._launches = launches

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        name, warp_size = self._target.name, self._target.warp_size
        if self._target.backend == "xpu":
            raise InfrastructureError("Triton needs an Intel card to build for one")
        return GPUTarget("hip", name, warp_size) if self._amd else GPUTarget("cuda", int(name[3:]), warp_size)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("xpu" if self._target.backend == "xpu" else "cuda", 0)

    def get_device_properties(self, device: int) -> dict[str, Any]:
        return _Properties(self._card)

    def get_benchmarker(self) -> Callable[..., list[float]]:
        def tie(launch: Callable[[], None], **options: object) -> list[float]:
            known = len(self._launches)
            launch()
            del self._launches[known:]
            return [1.0, 1.0, 1.0]

        return tie

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """The usage stands in for the function's handle, which Triton hands back at each launch."""
        found = hip.usage(binary)[name] if self._amd else _cubin_usage(binary)
        usage = {"registers": found["registers"], "spills": found["spills"], "shared_bytes": shared}
        return name, usage, usage["registers"], usage["spills"], self._target.threads_per_block

    def unload_module(self, module: object) -> None:
        pass

    def launcher_cls(self, source: object, metadata: Any) -> Callable[..., None]:
        threads = metadata.num_warps * self._target.warp_size
        amd_threads = threads if self._amd else None

        def launch(x: int, y: int, z: int, stream: int, usage: dict[str, int], *arguments: object) -> None:
            grid = checked_grid((x, y, z), amd_threads) if x and y and z else (x, y, z)
            self._launches.append({"name": metadata.name, "grid": grid, "threads": threads, **usage})

        return launch


def _cubin_usage(cubin: bytes) -> dict[str, int]:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    found = re.search(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", done.stdout)
    if found is None:
        raise InfrastructureError(f"cuobjdump could not read a compiled kernel: {done.stderr.strip()}")
    return {"registers": int(found[1]), "spills": (int(found[2]) + int(found[3])) // 4}
