"""One module for each kind of device. They load without torch, and import it only in a child of the agent."""

from typing import Any, Protocol

from device_agents.devices import amd, cpu, intel, nvidia
from device_agents.devices.tenants import Tenant
from device_agents.devices.tools import Tool
from device_agents.records import Device


class Backend(Protocol):
    NAME: str  # `Device.backend`
    VENDOR: str  # another name that users may give it
    TORCH_DEVICE: str  # torch's device type
    TORCH_BUILD: str  # for a card, the attribute of `torch.version` that is set in a build for it
    HOST_MEMORY: bool  # whether its tensors are ordinary memory, which the judge can fill and read from outside
    IDLE_WORKERS: int  # how many loaded candidates are kept for later comparisons
    CACHE_POLICY: str
    READABLE: tuple[str, ...]  # what its runtime reads beside installed software
    PROFILER: Tool
    SANITIZER: Tool | None

    # In the agent.

    def device_files(self) -> tuple[str, ...]:
        """What a child must be able to open to use the device. For a card, none means that there is no driver."""

    def only(self, index: int) -> dict[str, str]:
        """The environment in which a child sees just this one of the devices that the agent sees."""

    def tenants(self, identity: str) -> list[Tenant]:
        """The processes that compute on the device, ours included, as far as its driver tells."""

    # In a child.

    def discover(self) -> tuple[Device, str]:
        """The specification, with its driver as `software`, and an identity that is the same in every process here."""

    def prepare(self, allow_tf32: bool) -> None:
        """Bring a new process to the state in which kernels are checked and timed."""

    def before_timing(self, inputs: list[Any]) -> None:
        """Apply the cache policy, once the input tensors have their new values and before the clock starts."""

    def stall(self) -> None:
        """Keep the current stream busy for a moment, so that work which is not ordered with it gets ahead or behind."""

    def synchronize(self) -> None:
        """Return when all queued work is done."""

    def free_bytes(self) -> int: ...


BACKENDS: dict[str, Backend] = {backend.NAME: backend for backend in (nvidia, amd, intel, cpu)}
"""In order of preference."""
