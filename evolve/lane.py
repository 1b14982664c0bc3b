"""What a search asks of the side that proposes with no model."""

import abc

from archive.records import Attempt, Proposal, Waiting


class Lane(abc.ABC):
    """By default it has no rewrite rules, and takes no winners from other devices."""

    @abc.abstractmethod
    def learn(self, attempt: Attempt) -> None:
        """Note a verdict in this language, whatever proposed it."""

    @abc.abstractmethod
    def offer(self, proposal: Proposal) -> Waiting | None:
        """Store it, if it is new."""

    @abc.abstractmethod
    async def propose(self) -> Waiting | None:
        """None if nothing new was found."""

    async def rewrite(self, parent: Attempt, only_the_first: bool = False) -> Waiting | None:
        return None

    def migrants(self) -> list[Attempt]:
        return []
