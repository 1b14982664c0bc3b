"""An NVIDIA card, through `torch.cuda`."""

import contextlib
import re
import shutil
import subprocess
from typing import Any

from device_agents.devices import card, tools
from device_agents.devices.tenants import Tenant, in_container
from device_agents.records import Device

NAME = TORCH_DEVICE = TORCH_BUILD = "cuda"
VENDOR = "nvidia"
HOST_MEMORY = False
IDLE_WORKERS = 1
CACHE_POLICY = card.CACHE_POLICY
READABLE: tuple[str, ...] = ()
_MORE_THAN_A_DESKTOP_MIB = 2048
_METRICS = (
    "gpu__time_duration.sum",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "lts__t_sector_hit_rate.pct",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
)


def device_files() -> tuple[str, ...]:
    """On a machine with no display, the files appear only when CUDA is first used. WSL has /dev/dxg instead."""
    found = card.files("dev/nvidia*", "dev/dxg")
    return found or (("/dev/nvidiactl",) if card.files("proc/driver/nvidia") else ())


def only(index: int) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": card.listed("CUDA_VISIBLE_DEVICES", index)}


def _query(question: str, identity: str) -> list[list[str]]:
    """By UUID, since nvidia-smi numbers cards in another order than CUDA does. It opens no context."""
    command = [shutil.which("nvidia-smi") or "/usr/lib/wsl/lib/nvidia-smi", question, "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, errors="replace", timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = [[cell.strip() for cell in line.split(",", 3)] for line in lines.splitlines()]
    return [row[1:] for row in rows if row[0] == identity]


def tenants(identity: str) -> list[Tenant]:
    found = [
        Tenant(int(row[0]), "" if row[2].startswith("[") else row[2], int(row[1]) << 20 if row[1].isdecimal() else 0)
        for row in _query("--query-compute-apps=gpu_uuid,pid,used_memory,process_name", identity)
        if len(row) == 3 and row[0].isdecimal()
    ]
    if found or not in_container():
        return found
    # Newer drivers hide the processes outside a container, but not their memory.
    used = [int(row[0]) for row in _query("--query-gpu=uuid,memory.used", identity) if row and row[0].isdecimal()]
    return [Tenant(0, "", mib << 20) for mib in used if mib > _MORE_THAN_A_DESKTOP_MIB]


def discover() -> tuple[Device, str]:
    import torch

    found = torch.cuda.get_device_properties(0)
    details = {
        "torch": str(torch.__version__),
        "L2 cache": f"{found.L2_cache_size >> 20} MiB",
        "threads per multiprocessor": str(found.max_threads_per_multi_processor),
    }
    if shared := getattr(found, "shared_memory_per_block_optin", 0):
        details["shared memory per block"] = f"{shared >> 10} KiB"
    isa, cores = f"sm_{found.major}{found.minor}", found.multi_processor_count
    kind, identity = f"{found.name}, {isa}", f"GPU-{found.uuid}"
    software = _software(identity)
    return Device(kind, found.name, NAME, isa, cores, found.total_memory, details, software=software), identity


def _software(identity: str) -> dict[str, str]:
    """WSL has no driver of its own, so there the tool is asked. cuDNN is installed apart from PyTorch."""
    import torch

    loaded = re.findall(r"^NVRM version:.*? (\d+\.[\d.]+) ", card.text("proc/driver/nvidia/version"))
    driver = loaded or [row[0] for row in _query("--query-gpu=uuid,driver_version", identity) if row]
    software = {"NVIDIA driver": driver[0]} if driver else {}
    with contextlib.suppress(RuntimeError):  # it is not the one that PyTorch was built for
        software |= {"cuDNN": str(version)} if (version := torch.backends.cudnn.version()) else {}
    return software


def prepare(allow_tf32: bool) -> None:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = allow_tf32
    torch.backends.cudnn.allow_tf32 = allow_tf32
    torch.zeros(1, device=TORCH_DEVICE)  # a kernel that is loaded through the driver needs a context


def before_timing(inputs: list[Any]) -> None:
    import torch

    card.flush(TORCH_DEVICE, torch.cuda.get_device_properties(0).L2_cache_size)
    synchronize()


def stall() -> None:
    import torch

    torch.cuda._sleep(card.STALL_CYCLES)


def synchronize() -> None:
    import torch

    torch.cuda.synchronize()  # every stream of the device, not only the current one


def free_bytes() -> int:
    import torch

    return torch.cuda.mem_get_info()[0]


def _read_counters(report: str) -> tools.Counters:
    counters: tools.Counters = {}
    for row in tools.rows(report, '"Metric Name"'):
        unit = f" [{row['Metric Unit']}]" if row["Metric Unit"] else ""
        tools.note(counters, row["Kernel Name"], row["Metric Name"] + unit, row["Metric Value"])
    return counters


def _switch(on: bool) -> None:
    import torch

    torch.cuda.profiler.start() if on else torch.cuda.profiler.stop()


def _read_faults(report: str) -> list[tuple[str, str]]:
    return re.findall(r"^=+ (Invalid __\w+__ .*)\n=+ +at (.*)", report, re.MULTILINE)


# Left to itself, ncu locks the card's clocks.
PROFILER = tools.Tool(
    "ncu",
    "install Nsight Compute, which comes with the CUDA Toolkit",
    (
        "--clock-control", "none", "--profile-from-start", "off", "--launch-count", "32", "--print-units", "base",
        "--metrics", ",".join(_METRICS), "--csv", "--log-file", "report.csv",
    ),
    "report.csv",
    _read_counters,
    _switch,
    folders=("/usr/local/cuda/bin", "/opt/nvidia/nsight-compute/*"),
    environment={"NV_COMPUTE_PROFILER_LOCAL_CONNECTION_OVERRIDE": "uds", "LC_ALL": "C"},
    connects=True,
)  # fmt: skip
# Without PyTorch's cache each tensor is an allocation of its own, whose bounds the tool knows.
SANITIZER: tools.Tool | None = tools.Tool(
    "compute-sanitizer",
    "install the CUDA Toolkit",
    ("--tool", "memcheck", "--report-api-errors", "no", "--print-limit", "20", "--log-file", "report.txt"),
    "report.txt",
    _read_faults,
    folders=("/usr/local/cuda/bin",),
    environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "NV_COMPUTE_SANITIZER_LOCAL_CONNECTION_OVERRIDE": "uds"},
    connects=True,
)
