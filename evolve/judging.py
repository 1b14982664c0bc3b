"""One proposal's way through the contest. A promising template is tuned before it is ranked."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from archive.records import BEST, Attempt, Proposal, Waiting
from archive.store import Store
from device_agents.records import InfrastructureError
from evolve.contest import Contest, Queueing, Screened
from evolve.pool import KillsAgents
from evolve.tuner import Tuner
from mutators.parameters import read_template

_PROMISING = 0.7  # of the best's speed: tuning seldom makes up more
_INHERITED = 3  # a child with its parent's parameters starts near a good point, and gets this much less tuning
_CLEAR_GAIN = 1.03  # a smaller one, between two screens, is luck


class Judged(NamedTuple):
    attempt: Attempt
    ranked: Attempt  # the same, or its tuned form


@dataclasses.dataclass(frozen=True)
class Judging:
    """`points` bounds the tuning of one template. `on_point` hears of each that is not the one to be ranked."""

    store: Store
    contest: Contest
    rng: random.Random
    points: int
    queueing: Queueing
    on_point: Callable[[Attempt], None]
    put_back: Callable[[Waiting], None]  # takes a point that no agent could judge just now

    async def judge(self, waiting: Waiting, tune_while: Callable[[], bool] | None, thorough: bool = False) -> Judged:
        """`tune_while` says whether the budget has room for one more point."""
        first = await self.contest.screen(waiting)
        if isinstance(first, Attempt):
            return Judged(first, first)
        return await self._after_the_screen(waiting.proposal, first, tune_while, thorough)

    async def resume(self, screened: Attempt) -> Judged:
        """Carry on with a told answer whose tuning or ranking was cut short."""
        a = screened
        proposal = Proposal(a.source, a.mutator, a.parents, a.note, a.operator, a.island)
        return await self._after_the_screen(proposal, self.contest.again(a), lambda: True, thorough=True)

    async def _after_the_screen(
        self, proposal: Proposal, first: Screened, tune_while: Callable[[], bool] | None, thorough: bool
    ) -> Judged:
        best = await self._tune(proposal, first, tune_while) if tune_while else first
        if best is not first:
            ranked = await self.contest.rank(best, self.queueing, thorough)
            # The fastest of several screens was in part lucky. If it fell short, the declared point has its chance.
            fell_short = self.store.holders[BEST].id != best.id and _seems_ahead(first)
            if ranked.measurement.accepted and not fell_short:
                self.store.record_tuning(first.id, best.id)
                return Judged(self.store.attempt(first.id), ranked)
        attempt = await self.contest.rank(first, self.queueing, thorough)
        return Judged(attempt, attempt)

    async def _tune(self, template: Proposal, first: Screened, may_go_on: Callable[[], bool]) -> Screened:
        store = self.store
        promising = self.points and _fitness(first) >= _PROMISING * (store.holders[BEST].measurement.fitness or 1.0)
        if not promising or (tuner := Tuner(template.source, self.rng)).size < 2:
            return first
        store.record_verdict(first.id, template.source, first.measurement, {})
        tuner.observe(template.source, _fitness(first))
        rows = store.points_of(first.id)  # from before an interruption
        earlier = [store.attempt(row["id"]) for row in rows if row["state"] == "judged"]
        for each in earlier:
            tuner.observe(each.source, each.measurement.fitness)
        passed, points = [self.contest.again(each) for each in earlier if each.measurement.accepted], len(earlier)
        left = filter(None, (store.pending(row["id"]) for row in rows))
        queue = itertools.chain(left, self._new_points(tuner, template, first.id))
        most = -(-self.points // _INHERITED) if self._inherits_its_space(template) else self.points
        while points < most and may_go_on() and (point := next(queue, None)):
            source = point.proposal.source
            try:
                result = await self.contest.screen(point)
            except InfrastructureError as error:  # the template is not to blame
                if isinstance(error, KillsAgents):
                    store.set_aside(point.id, str(error), for_good=True)
                else:
                    self.put_back(point)
                break
            points += 1
            tuner.observe(source, _fitness(result) if isinstance(result, Screened) else None)
            if isinstance(result, Screened):
                self.on_point(store.record_verdict(point.id, source, result.measurement, {}))
                passed.append(result)
        best = max(passed, key=_fitness, default=first)
        return best if _fitness(best) > _CLEAR_GAIN * _fitness(first) else first

    def _new_points(self, tuner: Tuner, template: Proposal, id: str) -> Iterator[Waiting]:
        for change, source in iter(tuner.next, None):
            note = f"{template.note} ({change})" if template.note else change
            proposal = Proposal(source, "parameters", (id,), note, "tuning", template.island)
            if not self.store.twin_of(source) and (point := self.store.propose(proposal)):
                yield point

    def _inherits_its_space(self, template: Proposal) -> bool:
        ours = read_template(template.source)
        parents = [self.store.attempt(id) for id in template.parents[:1] if template.operator != "rewrite"]
        return any(ours and each.measurement.accepted and ours.point_of(each.source) for each in parents)


def _fitness(screened: Screened) -> float:
    """Through the best where it can be, as two like kernels drift alike with the machine's pace."""
    m, best = screened.measurement, screened.rivals.get(BEST)
    return m.versus[BEST].value * (best.measurement.fitness or 1.0) if best and BEST in m.versus else m.fitness or 0.0


def _seems_ahead(screened: Screened) -> bool:
    return BEST in screened.measurement.versus and screened.measurement.versus[BEST].value > _CLEAR_GAIN
