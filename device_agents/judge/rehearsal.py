"""Build a candidate for a card that is not there, so that one which cannot work on it costs no time on it."""

import contextlib
import importlib.util
from typing import Any

from device_agents.judge import runtimes
from device_agents.judge.builder import Builder
from device_agents.languages import LANGUAGES, languages_in
from device_agents.languages.targets import TARGETS
from device_agents.records import InfrastructureError, Reason, Task
from device_agents.sandbox.children import Allowance, Nursery
from device_agents.sandbox.role import Finding

_MEMORY_BYTES = 6 << 30
_MOST_KERNELS = 256
_FIGURES = ("registers", "shared_bytes", "spills", "threads")


def rehearse(
    nursery: Nursery, builder: Builder, task: Task, source: str, target: str, allowance: Allowance
) -> list[dict[str, Any]]:
    """Build a candidate for `target` and check its launches against that target's limits, with no device.

    Returns each kernel's `name` and resource use. Raises `Finding`: COMPILE_ERROR if it cannot work on the target, and
    any other reason if the rehearsal itself could not be completed. Raises `InfrastructureError` if no
    installed toolchain builds for the target.
    """
    if target not in TARGETS:
        raise Finding(Reason.RUNTIME_ERROR, f"It could not be checked for {target}, whose limits are not known")
    if "triton" in languages_in(source) and not importlib.util.find_spec("triton"):
        raise InfrastructureError(f"Triton is not installed; install it with: {LANGUAGES['triton'].remedy}")
    limits = runtimes.needs(source, TARGETS[target].backend)
    limits.update(niceness=5, limit_address_space=False)
    child = nursery.spawn("device_agents.judge.rehearser", _MEMORY_BYTES, **limits)
    child.on_request = builder.serve
    with contextlib.closing(child):
        try:
            kernels = child.call("rehearse", allowance, task=task.source, source=source, target=target)
        except Finding as finding:
            if finding.reason in (Reason.COMPILE_ERROR, Reason.INVALID):
                raise
            cause = finding.message.removeprefix("device_agents.records.InfrastructureError: ")
            raise Finding(finding.reason, f"It could not be checked for {target} without the card: {cause}") from None
    # The candidate shared that process, so the answer may hold anything.
    return [
        {"name": str(kernel.get("name"))[:200]} | {k: kernel[k] for k in _FIGURES if type(kernel.get(k)) is int}
        for kernel in (kernels[:_MOST_KERNELS] if isinstance(kernels, list) else ())
        if isinstance(kernel, dict)
    ]
