"""The processor."""

import functools
import platform
import re
from pathlib import Path
from typing import Any

from device_agents.devices import tools
from device_agents.devices.tenants import Tenant
from device_agents.native import cpp
from device_agents.records import Device
from device_agents.sandbox import procfs

NAME = VENDOR = TORCH_DEVICE = "cpu"
TORCH_BUILD = ""
HOST_MEMORY = True
IDLE_WORKERS = 4
CACHE_POLICY = "not flushed: a timed call follows two others, and the rewriting of its inputs in place"
READABLE: tuple[str, ...] = ()
SANITIZER: tools.Tool | None = None  # `judge.sanitizers` rebuilds the kernel instead
_EVENTS = "task-clock,page-faults,cycles,instructions,cache-references,cache-misses,branch-misses"
_LARGE_BYTES = 4 << 20


def device_files() -> tuple[str, ...]:
    return ()


def only(index: int) -> dict[str, str]:
    return {}


def tenants(identity: str) -> list[Tenant]:
    return []


def discover() -> tuple[Device, str]:
    import torch

    described = Path("/proc/cpuinfo").read_text()
    found = re.search(r"^model name\s*:\s*(.+)$", described, re.MULTILINE)
    name = " ".join(found[1].split()) if found else platform.machine()
    threads, isa = torch.get_num_threads(), cpp.instruction_set()
    details = {"torch": str(torch.__version__)}
    if numbers := re.search(r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)", described, re.MULTILINE):
        details["generation"] = f"family {numbers[1]}, model {numbers[2]}"  # a virtual machine's name may omit it
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            level, kind, size = ((cache / part).read_text().strip() for part in ("level", "type", "size"))
        except OSError:
            continue
        if kind != "Instruction":
            details[f"L{level} cache"] = size + "iB"
    if extras := sorted(flag for flag in cpp.cpu_features() if re.match(r"avx|fma$|f16c|amx|asimd|sve", flag)):
        details["instructions"] = " ".join(flag for flag in extras if isa != "avx2" or not re.match("avx5|amx", flag))
    kind = f"{name}, {isa}, {threads} thread{'s' * (threads > 1)}"
    return Device(kind, name, NAME, isa, threads, free_bytes(), details), NAME


def prepare(allow_tf32: bool) -> None:
    import torch

    # glibc maps large blocks afresh, with a page fault for every 4 KB, until it has seen one of that size freed.
    # A long-running program is past that stage, and timings that are not past it depend on what ran before.
    torch.empty(31 << 20, dtype=torch.uint8)


@functools.cache
def _a_product_for_each_thread() -> Any:
    import torch

    return torch.ones(2, torch.get_num_threads(), 96, 96).unbind()


def before_timing(inputs: list[Any]) -> None:
    """Undo what rewriting the inputs did to the processor, each part of which would cost the kernel some 0.1 ms.

    Reading large inputs writes their lines back, and a little arithmetic on every core powers its vector unit up.
    """
    import torch

    for tensor in inputs:
        if tensor.nbytes > _LARGE_BYTES and tensor.is_floating_point():
            tensor.sum()
    factor, product = _a_product_for_each_thread()
    for _ in range(5):
        torch.bmm(factor, factor, out=product)


def stall() -> None:
    pass


def synchronize() -> None:
    pass


def free_bytes() -> int:
    return procfs.available_memory()


def _read_counters(report: str) -> tools.Counters:
    counters: tools.Counters = {}
    for value, unit, event in re.findall(r"^([\d.]+),([^,]*),([^,]+),", report, re.MULTILINE):
        tools.note(counters, "the whole call", event + (f" [{unit}]" if unit else ""), value)
    return counters


def _switch(on: bool) -> None:
    Path("control").write_text("enable\n" if on else "disable\n")
    with Path("answer").open("rb", buffering=0) as answer:
        answer.read(16)


PROFILER = tools.Tool(
    "perf",
    "install your distribution's linux-perf or linux-tools package",
    ("stat", "-x", ",", "-o", "report.csv", "-e", _EVENTS, "--delay=-1", "--control", "fifo:control,answer", "--"),
    "report.csv",
    _read_counters,
    _switch,
    environment={"LC_ALL": "C"},
    pipes=("control", "answer"),
)
