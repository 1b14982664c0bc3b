"""The side of a search that needs no model: rewrite rules, parameters, and winners from other devices."""

import asyncio
import functools
import random

from archive.records import BEST, Attempt, Proposal, Waiting
from archive.selection import Selector
from archive.store import Store
from device_agents.records import Device
from evolve.config import SearchConfig
from evolve.contest import OUR_OWN
from evolve.engine import Engine
from evolve.lane import Lane
from mutators.bandit import Bandit
from mutators.keyless import RULE, Climber, Move
from mutators.parameters import mutate_parameters
from mutators.rules import rewrites

_MIGRANTS = 3  # the fastest from each other kind of device
_REPLAYED = 256  # verdicts from which a restart rebuilds what was learnt


class KeylessLane(Lane):
    def __init__(
        self, store: Store, device: Device, language: str, engine: Engine, rng: random.Random, settings: SearchConfig
    ) -> None:
        self._store, self._device, self._language, self._engine, self._rng = store, device, language, engine, rng
        self._rewrites = functools.lru_cache(maxsize=64)(
            lambda source: asyncio.ensure_future(engine.compute(rewrites, source, device))
        )
        self._migrants: list[Attempt] = []
        self._revision = -1
        selector = Selector(settings.parameter_selection, store.grid.shape, rng, settings.islands)
        self._climber = Climber(selector, Bandit(rng) if settings.bandit else None, rng)
        for attempt in store.recent(_REPLAYED, language):
            self.learn(attempt)

    def learn(self, attempt: Attempt) -> None:
        self._climber.learn(attempt, self._store.attempt(attempt.parents[0]) if attempt.parents else None)

    def offer(self, proposal: Proposal, again: bool = True) -> Waiting | None:
        """Store it, if it is new. One that a gate has skipped may be made `again`."""
        if self._store.twin_of(proposal.source):
            return self._store.skipped_twin(proposal.source) if again else None
        return self._store.propose(proposal, library_only=proposal.mutator in OUR_OWN)

    def migrants(self) -> list[Attempt]:
        """Winners in this language on other kinds of device that have not been tried here. Pop each that is."""
        if self._revision != self._store.tally.revision:
            self._revision = self._store.tally.revision
            others = (each for each in self._store.winners(_MIGRANTS) if each.device != self._device.kind)
            self._migrants = [each for each in others if each.language == self._language and self._untried(each.source)]
        return self._migrants

    def _untried(self, source: str) -> bool:
        return not self._store.twin_of(source) or self._store.skipped_twin(source) is not None

    async def rewrite(self, parent: Attempt, only_the_first: bool = False) -> Waiting | None:
        """The most promising of its rewrites that is new, or else that was skipped."""
        found = await asyncio.shield(self._rewrites(parent.source))
        proposals = [Proposal(source, RULE, (parent.id,), note) for note, source in found]
        offers = (self.offer(proposal, again) for again in (False, True) for proposal in proposals)
        return next(offers if only_the_first else filter(None, offers), None)

    async def propose(self) -> Waiting | None:
        store, language = self._store, self._language
        pool = {each.id: each for each in (*store.elites(language), *store.fastest(4, language), *self._seeds())}
        best = store.holders[BEST]
        pool |= {best.id: best} if best.language == language else {}
        parents = [each for each in pool.values() if each.measurement.accepted]
        if not parents:
            return None
        leader = best if best.language == language else max(parents, key=lambda each: each.measurement.fitness or 0)
        for move in self._climber.moves(leader, parents):
            if waiting := await (self.rewrite(move.parents[0]) if move.operator == RULE else self._vary(move)):
                return waiting
        return None

    def _seeds(self) -> list[Attempt]:
        seeds = (*self._store.made_by("starter"), *self._store.made_by("inductor"))
        return [seed for seed in seeds if seed.language == self._language]

    async def _vary(self, move: Move) -> Waiting | None:
        source, *mate = (parent.source for parent in move.parents)
        rng = random.Random(self._rng.random())
        moved = await self._engine.compute(mutate_parameters, source, rng, move.operator, *mate)
        if moved is None:
            return None
        ids = tuple(parent.id for parent in move.parents)
        return self.offer(Proposal(moved[1], "parameters", ids, moved[0], move.operator, move.island))
