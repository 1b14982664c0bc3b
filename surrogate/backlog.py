"""Proposals that wait for the device, in the order of their promise."""

from collections.abc import Iterator
from dataclasses import dataclass

from archive.records import Waiting
from surrogate.gate import MEASURE

PATIENCE = 8
"""A forecast only orders. A proposal that has been passed over this often goes next, whatever was forecast."""


@dataclass
class _Entry:
    waiting: Waiting
    priority: float | None  # None while its forecast is under way
    passed_over: int = 0


class Backlog:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, id: object) -> bool:
        return id in self._entries

    def __iter__(self) -> Iterator[Waiting]:
        return (entry.waiting for entry in self._entries.values())

    def add(self, waiting: Waiting, awaits_forecast: bool = False) -> None:
        """One that awaits its forecast is taken only if the device would otherwise stand idle."""
        known = MEASURE if waiting.priority is None else waiting.priority
        self._entries[waiting.id] = _Entry(waiting, None if awaits_forecast else known)

    def rank(self, id: str, priority: float) -> None:
        if id in self._entries:
            self._entries[id].priority = priority

    def discard(self, id: str) -> None:
        self._entries.pop(id, None)

    def take(self) -> Waiting:
        """The most promising, and among equals the oldest."""
        chosen = max(
            self._entries.values(), key=lambda e: (e.passed_over >= PATIENCE, -1 if e.priority is None else e.priority)
        )
        for entry in self._entries.values():
            entry.passed_over += 1
        return self._entries.pop(chosen.waiting.id).waiting
