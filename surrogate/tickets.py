"""One proposal's passage through a gate."""

import enum
from dataclasses import dataclass, field

from surrogate.cases import Case, Forecast

LLM, LEARNED, COMBINED = "llm", "learned", "combined"


class Decision(enum.StrEnum):
    WAITING = "waiting"
    CHOSEN = "chosen"  # it had the best chance
    DEFERRED = "deferred"  # its forecast was unsure, or failed
    SKIPPED = "skipped"
    AUDITED = "audited"  # skipped, and then drawn at random
    REVIVED = "revived"  # skipped, and then given to a device that had nothing else
    UNGATED = "ungated"  # taken in its turn while the gate stood down, or past the gate


@dataclass
class Outcome:
    """`speedup` is over the anchor, and None for a failure. A winner took a cell, or the title of best."""

    speedup: float | None
    won: bool


@dataclass
class Passage:
    """All that is kept of it. `seconds` are what each forecaster spent on it, so the LLM is there even if it failed."""

    id: str
    anchor: str = ""
    decision: Decision = Decision.WAITING
    forecasts: dict[str, Forecast] = field(default_factory=dict)
    combined: Forecast | None = None
    chance: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    cost_usd: float | None = None
    passed_over: bool = False  # it has been skipped before, and so has had its one draw for the audit
    outcome: Outcome | None = None


@dataclass
class Ticket:
    """A proposal that waits. `titles` are those that it could win: its cell's, and that of the best."""

    passage: Passage
    case: Case
    titles: tuple[str, ...]
    sure: bool = False
    awaits_llm: bool = False
