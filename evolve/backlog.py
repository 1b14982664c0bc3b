"""Proposals that are to be measured, in their order."""

from collections.abc import Iterator

from archive.records import Waiting


class Backlog:
    def __init__(self) -> None:
        self._entries: dict[str, Waiting] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Waiting]:
        return iter(self._entries.values())

    def add(self, waiting: Waiting) -> None:
        self._entries[waiting.id] = waiting

    def discard(self, id: str) -> None:
        self._entries.pop(id, None)

    def take(self) -> Waiting:
        return self._entries.pop(next(iter(self._entries)))
