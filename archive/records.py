"""What the search hands around: proposals on their way to the judge, and attempts that came back."""

from dataclasses import dataclass
from typing import NamedTuple

from device_agents.records import Measurement


class Levels(NamedTuple):
    """What a kernel's parsed code does. Each runs from 0 to 3."""

    memory: int
    algorithm: int
    parallelism: int


Cell = tuple[int, ...]
"""A place in the MAP-Elites grid: a level for each of its axes. A grid with no axes has one cell, which is ()."""


@dataclass(frozen=True)
class Proposal:
    """A candidate that has not been judged. `note` says in a line what was changed, and `operator` how exactly."""

    source: str
    mutator: str
    parents: tuple[str, ...] = ()
    note: str = ""
    operator: str = ""  # empty where the mutator has only one
    island: int | None = None


@dataclass(frozen=True)
class Attempt:
    """A judged candidate. One with no kernel of its own, such as the baseline, has no cell."""

    id: str
    source: str
    mutator: str
    measurement: Measurement
    cell: Cell | None = None
    parents: tuple[str, ...] = ()
    note: str = ""
    language: str | None = None  # None for a baseline
    device: str = ""  # the kind on which it was judged
    operator: str = ""
    model: str = ""
    island: int | None = None
    reward: float = 0.0  # for the titles that it, or its tuned form, won
    call: int | None = None  # the reply that it came from
    outdated: bool = False  # its device's software has changed since it was measured


@dataclass(frozen=True)
class Waiting:
    """A stored proposal that has yet to be judged."""

    id: str
    proposal: Proposal
    library_only: bool = False


@dataclass(frozen=True)
class Question:
    """A prompt. `kind` is what it asks, and `mutator`, `plan` and `guidance` are credited with what comes of it.

    Only one that was handed out through `ask` has an `id`.
    """

    kind: str
    mutator: str
    parents: tuple[str, ...]
    messages: list[dict[str, str]]
    language: str
    plan: int | None = None
    guidance: int | None = None
    island: int | None = None
    id: str | None = None


@dataclass(frozen=True)
class Call:
    """A question and its reply."""

    question: Question
    model: str
    reply: str
    raw: str = ""
    truncated: bool = False
    tokens_in: int | None = None
    tokens_out: int | None = None
    cost_usd: float | None = None
    seconds: float | None = None


BEST = "best"
"""The title of the fastest attempt of all. Each cell of each language is a title too."""


def cell_text(cell: Cell) -> str:
    return ",".join(map(str, cell))


def title_of(cell: Cell, language: str) -> str:
    return f"{language} {cell_text(cell)}"
