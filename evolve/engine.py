"""Where the coordinator's computing is done: in threads of its own, or on Ray."""

import asyncio
from collections.abc import Callable
from typing import Any, Self, TypeVar

from device_agents.records import Device, Measurement, Task
from evolve.config import Config

T = TypeVar("T")


class Engine:
    """Threads of this process. An async context manager."""

    @property
    def width(self) -> int:
        """How many computations are worth having in flight."""
        return 4

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        pass

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function` is pure and lives at module level, so it may run anywhere, and more than once."""
        return await asyncio.to_thread(function, *arguments)

    async def compute_briefly(self, function: Callable[..., T], *arguments: Any) -> T:
        """For what takes no longer than handing it to a thread would."""
        return function(*arguments)

    async def rehearse(self, task: Task, source: str, device: Device, timeout_s: float) -> Measurement | None:
        """Whether a candidate builds for a card. None leaves that to the card's agent."""
        return None


def open_engine(config: Config, say: Callable[[str], None]) -> Engine:
    if config.ray.address is None:
        return Engine()
    from evolve.ray_engine import RayEngine

    return RayEngine(config.ray.address, say)
