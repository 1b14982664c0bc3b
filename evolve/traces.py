"""What a tuning run measured, in order."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Step:
    params: dict[str, Any]
    time_ms: float | None  # None for a failure


@dataclasses.dataclass(frozen=True)
class Trace:
    trace: list[Step]

    @property
    def best(self) -> Step | None:
        """The first of the fastest, or None if nothing worked."""
        worked = (step for step in self.trace if step.time_ms is not None)
        return min(worked, key=lambda step: step.time_ms or 0.0, default=None)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
