"""The share of a multiprocessor's threads that a kernel can keep resident, from its resources and its block's size."""

import math

from device_agents.languages.targets import Target

# As in NVIDIA's cuda_occupancy.h. Elsewhere it is 32.
_MOST_BLOCKS = {"sm_75": 16, "sm_86": 16, "sm_87": 16, "sm_89": 24, "sm_110": 24, "sm_120": 24, "sm_121": 24}
_UNIFIED_CDNA = ("gfx90a", "gfx942", "gfx950")
# On both vendors' cards, a quarter of a multiprocessor has 512 registers a lane, which a warp takes 8 at a time.
_QUARTERS, _REGISTERS, _GRANULE = 4, 512, 8


def theoretical(target: Target, registers: int, shared_bytes: int, threads: int) -> float | None:
    """None for Intel's cards, Radeons and the MI100, whose rules differ."""
    if threads < 1 or (target.backend != "cuda" and target.name not in _UNIFIED_CDNA):
        return None
    warps, most_warps = math.ceil(threads / target.warp_size), target.threads_per_multiprocessor // target.warp_size
    by_registers = _QUARTERS * (_REGISTERS // _rounded_up(max(registers, 1), _GRANULE)) // warps
    blocks = min(most_warps // warps, by_registers, _MOST_BLOCKS.get(target.name, 32))
    reserved = 1024 if target.backend == "cuda" and target.name != "sm_75" else 0  # the driver's, in each block
    if taken := _rounded_up(shared_bytes + reserved, 128 if reserved else 256):
        blocks = min(blocks, (target.shared_bytes + reserved) // taken)
    return round(blocks * warps / most_warps, 3)


def _rounded_up(value: int, step: int) -> int:
    return -(-value // step) * step
