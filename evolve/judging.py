"""One proposal's way through the contest. A promising template is tuned before it is ranked."""

import dataclasses
import random
from collections.abc import Callable
from typing import NamedTuple

from archive.records import BEST, Attempt, Proposal, Waiting
from archive.store import Store
from device_agents.records import InfrastructureError
from evolve.contest import Contest, Queueing, Screened
from evolve.pool import KillsAgents
from mutators.tuning import Tuner

_PROMISING = 0.7  # of the best's speed: tuning seldom makes up more
_CLEAR_GAIN = 1.03  # a smaller one, between two screens, is luck


class Judged(NamedTuple):
    attempt: Attempt
    ranked: Attempt  # the same, or its tuned form
    points: int = 0  # how many other points of its template were measured


@dataclasses.dataclass(frozen=True)
class Judging:
    """`points` bounds the tuning of one template. `on_point` hears of each that is not the one to be ranked."""

    store: Store
    contest: Contest
    rng: random.Random
    points: int
    queueing: Queueing
    on_point: Callable[[Attempt], None]

    async def judge(self, waiting: Waiting, tune_while: Callable[[], bool] | None, thorough: bool = False) -> Judged:
        """`tune_while` says whether the budget has room for one more point."""
        first = await self.contest.screen(waiting)
        if isinstance(first, Attempt):
            return Judged(first, first)
        best, points = await self._tune(waiting, first, tune_while) if tune_while else (first, 0)
        if best is not first:
            ranked = await self.contest.rank(best, self.queueing, thorough)
            if ranked.measurement.accepted:
                self.store.record_tuning(first.id, best.id)
                return Judged(self.store.attempt(first.id), ranked, points)
        attempt = await self.contest.rank(first, self.queueing, thorough)
        return Judged(attempt, attempt, points)

    async def _tune(self, waiting: Waiting, first: Screened, may_go_on: Callable[[], bool]) -> tuple[Screened, int]:
        store, template = self.store, waiting.proposal
        tuner, to_beat = Tuner(template.source, self.rng), store.holders[BEST].measurement.fitness or 1.0
        if not self.points or tuner.size < 2 or _fitness(first) < _PROMISING * to_beat:
            return first, 0
        store.record_verdict(first.id, template.source, first.measurement, {})
        tuner.observe(template.source, _fitness(first))
        best, points = first, 0
        while points < self.points and may_go_on() and (step := tuner.next()):
            change, source = step
            if store.twin_of(source):
                continue
            note = f"{template.note} ({change})" if template.note else change
            point = store.propose(Proposal(source, "parameters", (first.id,), note, "tuning", template.island))
            assert point is not None
            try:
                result = await self.contest.screen(point)
            except InfrastructureError as error:  # the template is not to blame
                store.set_aside(point.id, str(error), for_good=isinstance(error, KillsAgents))
                break
            points += 1
            tuner.observe(source, result.measurement.fitness)
            if isinstance(result, Screened):
                self.on_point(store.record_verdict(point.id, source, result.measurement, {}))
                if _fitness(result) > max(_fitness(best), _CLEAR_GAIN * _fitness(first)):
                    best = result
        return best, points


def _fitness(screened: Screened) -> float:
    return screened.measurement.fitness or 0.0
