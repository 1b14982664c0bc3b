"""Takes the keyless lane's place when all that is searched is one template's parameters."""

import random
from dataclasses import dataclass

from archive.fingerprint import fingerprint
from archive.records import Attempt, Proposal, Waiting
from archive.store import Store
from device_agents.records import Depth
from evolve.contest import Contest
from evolve.lane import Lane
from evolve.tuner import PointTuner, Speeds
from mutators.parameters import Template
from mutators.space import Point


@dataclass(frozen=True)
class Tuning:
    """`budget` is the number of the template's points to judge on each kind of device."""

    template: Template
    budget: int
    priors: tuple[Speeds, ...] = ()

    def point_of(self, source: str) -> Point | None:
        """None unless it is this very code, since a folder may also hold another version's points."""
        point = self.template.point_of(source)
        return point if point and fingerprint(self.template.at(point)[1]) == fingerprint(source) else None

    def results(self, store: Store) -> list[Attempt]:
        return [each for each in store.templates() if self.point_of(each.source)]

    async def check_a_winner(self, store: Store, contest: Contest) -> None:
        """See that some point has had the full check, even if none was in time, or had a title to fight for."""
        passed = [each for each in self.results(store) if each.measurement.accepted]
        if all(each.measurement.depth is Depth.SCREEN for each in passed):
            for each in sorted(passed, key=lambda each: -(each.measurement.fitness or 0.0)):
                if (await contest.rank(contest.again(each), thorough=True)).measurement.accepted:
                    return


class TuningLane(Lane):
    """The tuner weighs many points for each that it proposes, so it is its own gate."""

    def __init__(self, store: Store, tuning: Tuning, rng: random.Random) -> None:
        self._store, self._tuning = store, tuning
        self._tuner = PointTuner(tuning.template.space, rng, tuning.priors)
        self._taken: set[Point] = set()
        self._parents: tuple[str, ...] = ()
        for attempt in tuning.results(store):
            self.learn(attempt)
        self._taken.update(filter(None, (tuning.point_of(each.proposal.source) for each in store.waiting())))

    def learn(self, attempt: Attempt) -> None:
        if point := self._tuning.point_of(attempt.source):
            self._taken.add(point)
            self._tuner.observe(point, attempt.measurement.fitness)
            self._parents = (attempt.id,) if point == self._tuning.template.point else self._parents

    def offer(self, proposal: Proposal) -> Waiting | None:
        """Nothing is stored past the budget."""
        skipped = self._store.skipped_twin(proposal.source)
        if len(self._taken) >= self._tuning.budget or (self._store.twin_of(proposal.source) and not skipped):
            return None
        self._taken.update(filter(None, [self._tuning.point_of(proposal.source)]))
        return skipped or self._store.propose(proposal)

    async def propose(self) -> Waiting | None:
        while len(self._taken) < self._tuning.budget and (point := self._tuner.next()):
            note, source = self._tuning.template.at(point)
            if waiting := self.offer(Proposal(source, "parameters", self._parents, note, "tune")):
                return waiting
            self._tuner.skip(point)
        return None
