"""What `ask`, `tell` and `eval` give back."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from device_agents.records import Measurement


def figures(m: Measurement) -> dict[str, Any]:
    return {
        "accepted": m.accepted,
        "reason": m.reason.value,
        "message": m.message,
        "latency_ms": m.latency_ms,
        "speedup": {name: ratio.value for name, ratio in m.speedup.items()},
        "interval": {name: [ratio.low, ratio.high] for name, ratio in m.speedup.items()},
        "roofline_share": m.roofline_share,
        "notes": list(m.notes),
        "evidence": m.evidence,
    }


@dataclass(frozen=True)
class Prompt:
    """Chat `messages`, exactly as a model would get them. `tell` takes the `id`."""

    id: str
    kind: str
    language: str
    messages: list[dict[str, str]]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Verdict:
    """What came of an answer. `reason` is the judge's, or "unparsable" or "duplicate" for one that was not judged.

    `tuned` has the id, note and figures of a faster point of its template. `over_the_best`, `elite`, `new_best` and
    `bottleneck` are then that point's. `best` is the search's best afterwards.
    """

    accepted: bool
    reason: str
    message: str = ""
    id: str | None = None
    latency_ms: float | None = None
    speedup: dict[str, float] = field(default_factory=dict)
    interval: dict[str, list[float]] = field(default_factory=dict)
    roofline_share: float | None = None
    depth: str | None = None
    elite: bool = False
    new_best: bool = False
    tuned: dict[str, Any] | None = None
    points: list[str] = field(default_factory=list)
    over_the_best: dict[str, float] | None = None
    bottleneck: dict[str, str] | None = None
    best: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
