"""What is settled before a candidate gets any of a device's time: its language, its toolchain, and its build."""

import threading
from collections.abc import Sequence
from typing import Any

from device_agents.judge import instruments, rehearsal
from device_agents.judge.workshop import Workshop
from device_agents.languages import LANGUAGES, Language, languages_in
from device_agents.native import core
from device_agents.records import Device, InfrastructureError, Job, Reason, Task
from device_agents.sandbox.children import Allowance
from device_agents.sandbox.role import Finding

_REMEMBERED = 1024


def foreign_language(source: str, backend: str, also_runs: Sequence[str] = ()) -> Language | None:
    """One that the candidate uses and the back end does not run. Beside another, C++ is only a helper on the host."""
    used = languages_in(source)
    kernels = [LANGUAGES[name] for name in used if name != "cpp" or len(used) == 1]
    return next((each for each in kernels if backend not in each.backends and each.name not in also_runs), None)


def require_toolchains(languages: Sequence[str], device: Device) -> None:
    for tool in device.toolchains:
        if tool.language in languages and tool.version is None:
            label = LANGUAGES[tool.language].label
            raise InfrastructureError(f"the {label} toolchain is not installed; install it with: {tool.remedy}")


class Preflight:
    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._cleared: dict[str, list[dict[str, Any]]] = {}
        self._lock = threading.Lock()

    def rehearse(self, task: Task, source: str, target: str, allowance: Allowance) -> list[dict[str, Any]]:
        found = rehearsal.rehearse(self._workshop.nursery, self._workshop.builder, task, source, target, allowance)
        return instruments.resource_use(found, target)

    def clear(self, job: Job) -> list[dict[str, Any]]:
        """Raises `Finding` only if the candidate cannot work on this card. Returns what is known of its kernels."""
        key = core.cache_key(job.task.id, job.candidate.source)
        if job.rehearsed or key in self._cleared:
            return self._cleared.get(key, [])
        try:
            kernels = self.rehearse(job.task, job.candidate.source, self._workshop.device.isa, Allowance(job.timeout_s))
        except Finding as finding:
            if finding.reason is Reason.COMPILE_ERROR:
                raise
            kernels = []
        except InfrastructureError:  # the card may do without what a rehearsal needs, and will say if it cannot
            kernels = []
        with self._lock:
            self._cleared[key] = kernels
            if len(self._cleared) > _REMEMBERED:
                del self._cleared[next(iter(self._cleared))]
        return kernels
