"""An Intel card, or one tile of it, through `torch.xpu`."""

import contextlib
import functools
import os
import re
import struct
from pathlib import Path
from typing import Any

from device_agents.devices import card, tools
from device_agents.devices.tenants import Tenant
from device_agents.records import Device

NAME = TORCH_DEVICE = TORCH_BUILD = "xpu"
VENDOR = "intel"
HOST_MEMORY = False
IDLE_WORKERS = 1
CACHE_POLICY = card.CACHE_POLICY
READABLE: tuple[str, ...] = ("/dev/dri", "/etc/OpenCL")  # oneDNN builds its kernels through OpenCL
SANITIZER: tools.Tool | None = None
_INTEL = 0x8086
# ocloc's names, by the major and minor version of the graphics IP.
_FAMILIES = {
    (12, 55): "dg2", (12, 56): "dg2", (12, 57): "dg2", (12, 60): "pvc", (12, 61): "pvc", (12, 70): "mtl",
    (12, 71): "mtl", (20, 1): "bmg", (20, 2): "bmg", (20, 4): "lnl", (30, 0): "ptl", (30, 1): "ptl",
}  # fmt: skip
_COMPUTES = re.compile(r"^drm-(engine-compute|cycles-ccs):\s*[1-9]", re.MULTILINE)  # i915's word, and xe's
_COMPUTE_ENGINES = 4  # I915_ENGINE_CLASS_COMPUTE
_METRICS = ("GpuTime[", "GPU_MEMORY_BYTE_", "XVE_ACTIVE[", "XVE_STALL[", "XVE_THREADS_OCCUPANCY_ALL[")


def device_files() -> tuple[str, ...]:
    return card.files("dev/dri/renderD*", "dev/dxg")


def only(index: int) -> dict[str, str]:
    """Level Zero puts discrete cards first, and PyTorch counts no others beside them, so their numbers agree."""
    if not (mask := os.environ.get("ZE_AFFINITY_MASK")):
        return {"ZE_AFFINITY_MASK": str(index)}
    entries = {entry.strip() for entry in mask.split(",")} - {""}  # a mask hides cards, and does not reorder them
    return {"ZE_AFFINITY_MASK": sorted(entries, key=lambda entry: [*map(int, re.findall(r"\d+", entry))])[index]}


def tenants(identity: str) -> list[Tenant]:
    """The data-centre driver lists everyone's processes. Linux's own drivers show only those that we may inspect."""
    found: dict[int, Tenant] = {}
    for address in identity.split():
        for client in card.files(f"sys/bus/pci/devices/{address}/drm/card*/clients/[0-9]*"):
            pid = card.text(f"{client}/pid")  # in angle brackets once the process has closed the card
            if pid.isdecimal() and card.text(f"{client}/busy/{_COMPUTE_ENGINES}") not in ("", "0"):
                found[int(pid)] = Tenant(int(pid), card.text(f"{client}/name"))
    if found:
        return list(found.values())
    for link in card.files("proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("/dev/dri/"):
                process = Path(link).parents[1]
                facts = card.text(process / "fdinfo" / Path(link).name)
                if _COMPUTES.search(facts) and any(address in facts for address in identity.split()):
                    found[int(process.name)] = Tenant(int(process.name), our_numbering=True)
    return list(found.values())


def _addresses(uuid: str, device_id: int) -> str:
    """Most cards' UUID holds their PCI address. For the others, every card of the same model has to stand for it."""
    vendor, _, _, domain, bus, device, function = struct.unpack_from("<4H3B", bytes.fromhex(uuid.replace("-", "")))
    if vendor == _INTEL:
        return f"{domain:04x}:{bus:02x}:{device:02x}.{function:x}"
    alike = [
        Path(folder).name
        for folder in card.files("sys/bus/pci/devices/*")
        if [card.text(f"{folder}/{name}") for name in ("vendor", "device")] == [f"{_INTEL:#06x}", f"{device_id:#06x}"]
    ]
    return " ".join(alike) or uuid


@functools.cache
def _properties() -> tuple[Any, str, int]:
    """With the architecture and the last-level cache's size."""
    import torch

    found = torch.xpu.get_device_properties(0)
    version = found.architecture >> 8  # SYCL's number for an architecture holds the IP's version
    major, minor = version >> 22, version >> 14 & 255
    isa = _FAMILIES.get((major, minor)) or (f"{major}.{minor}.{version & 63}" if major < 1024 else "generic")
    # Older builds of PyTorch do not report the cache, so the largest of its kind is assumed.
    return found, isa, getattr(found, "last_level_cache_size", 0) or (408 if isa == "pvc" else 32) << 20


def discover() -> tuple[Device, str]:
    import torch

    found, isa, last_level = _properties()
    details = {
        "torch": str(torch.__version__),
        "vector engines": str(found.gpu_eu_count),
        "sub-group sizes": " ".join(map(str, found.sub_group_sizes)),
        "largest work-group": str(found.max_work_group_size),
        "matrix engines": "yes" if found.has_subgroup_matrix_multiply_accumulate else "no",
        "float64": "yes" if found.has_fp64 else "no",
    }
    if hasattr(found, "last_level_cache_size"):
        details["last-level cache"] = f"{last_level >> 20} MiB"
    if shared := getattr(found, "local_mem_size", 0):
        details["shared memory per block"] = f"{shared >> 10} KiB"
    cores = found.gpu_subslice_count
    kind = f"{found.name}, {isa}, {cores} Xe-cores"  # a tile has its whole card's name
    software = {"Intel driver": str(found.driver_version)}
    device = Device(kind, found.name, NAME, isa, cores, found.total_memory, details, software=software)
    return device, _addresses(str(found.uuid), found.device_id)


def prepare(allow_tf32: bool) -> None:
    import torch

    onednn: Any = torch.backends.mkldnn
    onednn.allow_tf32 = allow_tf32
    torch.zeros(1, device=TORCH_DEVICE)


def before_timing(inputs: list[Any]) -> None:
    card.flush(TORCH_DEVICE, _properties()[2])
    synchronize()


def stall() -> None:
    """`torch.xpu` has no kernel that only waits."""
    for _ in range(50):
        card.flush(TORCH_DEVICE, 64 << 20)


def synchronize() -> None:
    import torch

    torch.xpu.synchronize()  # every stream of PyTorch's, though not a queue that a kernel makes for itself


def free_bytes() -> int:
    import torch

    try:
        return torch.xpu.mem_get_info()[0]
    except RuntimeError:  # some cards and drivers cannot say
        return _properties()[0].total_memory - torch.xpu.memory_reserved()


def _read_counters(report: str) -> tools.Counters:
    """A kernel's name may have commas, in quotes or not, so each line is split from its end."""
    counters: tools.Counters = {}
    names: list[str] = []
    for line in report.splitlines():
        if line.startswith("Kernel,"):
            names = [name.strip() for name in line.split(",")[1:]]
        elif names and line.count(",") >= len(names) and not line.lstrip('"').startswith("zeCommandList"):
            kernel, *values = line.rsplit(",", len(names))
            for name, value in zip(names, values, strict=True):
                if name.startswith(_METRICS):
                    tools.note(counters, kernel.strip('" '), name, value)
    return counters


def _switch(on: bool) -> None:
    os.environ["PTI_ENABLE_COLLECTION"] = str(int(on))


PROFILER = tools.Tool(
    "unitrace",
    "build it from Intel's pti-gpu, and put it on the PATH",
    ("--metric-query", "--start-paused", "--output", "report.csv"),
    "report*.csv",
    _read_counters,
    _switch,
)
