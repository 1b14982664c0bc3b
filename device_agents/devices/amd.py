"""An AMD card, through ROCm, which PyTorch drives under the name `torch.cuda`."""

import functools
import os
from pathlib import Path
from typing import Any

from device_agents.devices import card, nvidia, tools
from device_agents.devices.tenants import Tenant
from device_agents.records import Device

NAME = "rocm"
VENDOR = "amd"
TORCH_DEVICE = "cuda"
TORCH_BUILD = "hip"
HOST_MEMORY = False
IDLE_WORKERS = 1
CACHE_POLICY = card.CACHE_POLICY
READABLE: tuple[str, ...] = ("/dev/dri",)
SANITIZER: tools.Tool | None = None
# The Infinity Cache lies behind L2, and HIP does not report it. This is the most that each family has, in MiB.
_INFINITY_CACHE = {"gfx94": 256, "gfx95": 256, "gfx103": 128, "gfx11": 96, "gfx120": 64}
_IN_USE_BYTES = 32 << 20  # a process opens every card that it can see, and keeps a little on each

prepare, stall, synchronize, free_bytes = nvidia.prepare, nvidia.stall, nvidia.synchronize, nvidia.free_bytes


def device_files() -> tuple[str, ...]:
    """Every render node: ROCm does not count a card whose node it cannot open, and the numbers would shift."""
    return card.files("dev/kfd", "dev/dri/renderD*") if card.files("dev/kfd") else card.files("dev/dxg")


def only(index: int) -> dict[str, str]:
    """ROCR_VISIBLE_DEVICES picks from the machine's cards, and then HIP's variable, or else CUDA's, from those."""
    variable = next((name for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if os.environ.get(name)), "")
    chosen = card.listed(variable, index)
    chosen = card.listed("ROCR_VISIBLE_DEVICES", int(chosen)) if chosen.isdecimal() else chosen
    return {"ROCR_VISIBLE_DEVICES": chosen, "HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "0"}


def tenants(identity: str) -> list[Tenant]:
    """From the compute driver's own list, in which a display server has no place."""
    used: dict[int, int] = {}
    for node in card.files("sys/class/kfd/kfd/topology/nodes/*"):
        facts = dict(line.partition(" ")[::2] for line in card.text(f"{node}/properties").splitlines())
        location = int(facts.get("location_id", 0))  # its last three bits number the partitions of one card
        if _address(int(facts.get("domain", 0)), location >> 8, location >> 3 & 31) == identity:
            for path in card.files(f"sys/class/kfd/kfd/proc/[0-9]*/vram_{card.text(f'{node}/gpu_id')}"):
                pid = int(Path(path).parent.name)
                used[pid] = used.get(pid, 0) + int(card.text(path) or 0)
    return [Tenant(pid, memory_bytes=size) for pid, size in used.items() if size >= _IN_USE_BYTES]


def _address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}"


@functools.cache
def _properties() -> tuple[Any, str, int]:
    """With the architecture, less its features (as in gfx942:sramecc+:xnack-), and the last-level cache's size."""
    import torch

    found = torch.cuda.get_device_properties(0)
    isa = found.gcnArchName.partition(":")[0]
    behind = next((mib << 20 for family, mib in _INFINITY_CACHE.items() if isa.startswith(family)), 0)
    return found, isa, max(found.L2_cache_size, behind)


def discover() -> tuple[Device, str]:
    import torch

    found, isa, last_level = _properties()
    details = {
        "torch": str(torch.__version__),
        "L2 cache": f"{found.L2_cache_size >> 20} MiB a die",
        "wavefront size": str(found.warp_size),
    }
    if last_level > found.L2_cache_size:
        details["Infinity Cache"] = f"up to {last_level >> 20} MiB"
    if shared := getattr(found, "shared_memory_per_block", 0):
        details["shared memory per block"] = f"{shared >> 10} KiB"
    name, cores = found.name or "AMD GPU", found.multi_processor_count
    kind = f"{name}, {isa}, {cores} multiprocessors"  # partitions of a card, and many Radeons, share a name
    identity = _address(found.pci_domain_id, found.pci_bus_id, found.pci_device_id)
    # The driver that comes with Linux has no version of its own.
    software = {"AMD driver": card.text("sys/module/amdgpu/version") or f"Linux {os.uname().release}"}
    return Device(kind, name, NAME, isa, cores, found.total_memory, details, software=software), identity


def before_timing(inputs: list[Any]) -> None:
    card.flush(TORCH_DEVICE, _properties()[2])
    synchronize()


def _read_counters(report: str) -> tools.Counters:
    counters: tools.Counters = {}
    for row in tools.rows(report, '"Counter_Name"'):
        if not (kernel := row["Kernel_Name"]).startswith("__amd_rocclr_"):  # the runtime's own copies and fills
            tools.note(counters, kernel, row["Counter_Name"], row["Counter_Value"])
            if row.get("Start_Timestamp", "").isdecimal() and row["End_Timestamp"].isdecimal():
                tools.note(counters, kernel, "Time [ns]", str(int(row["End_Timestamp"]) - int(row["Start_Timestamp"])))
    # In its usual power mode a Radeon counts nothing in some blocks, and the tool writes zero.
    return {kernel: {name: value for name, value in found.items() if value} for kernel, found in counters.items()}


# No more counters than the hardware gathers in one pass.
PROFILER = tools.Tool(
    "rocprofv3",
    "install ROCm's rocprofiler-sdk",
    ("--pmc", "SQ_WAVES", "OccupancyPercent", "FETCH_SIZE", "--output-format", "csv", "-d", "report", "--"),
    "report/**/*counter_collection.csv",
    _read_counters,
    folders=("/opt/rocm*/bin",),
)
