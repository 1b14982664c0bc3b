"""One task, on one kind of device, in one language. Proposing, building and measuring overlap, joined by a backlog."""

import asyncio
import collections
import contextlib
import math
import random
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from archive.records import Attempt, Call, Waiting
from archive.store import Store
from device_agents.records import InfrastructureError, Reason
from evolve.contest import Contest
from evolve.director import MUTATORS, Director
from evolve.judging import Judged, Judging
from evolve.keyless_lane import KeylessLane
from evolve.means import Means
from evolve.model_lane import ModelLane
from evolve.pool import KillsAgents
from evolve.running import Running
from evolve.seats import NoAgent
from surrogate.backlog import Backlog

SEEDS = ("start", "inductor")
_INEXACT_SEED = ("inductor", Reason.WRONG_RESULT)
_KEYLESS = ("rule", "parameters")
_WARY_AFTER = 8
_MOST_FAULTS = 3
_QUEUED_PER_SLOT = 3
_PATIENCE_LEASES = 120  # with agents that fail at everything
_MODEL_PROPOSALS_PER_KEYLESS = 3


class Search:
    """Driven by `step`. Cancelling its work loses nothing: what is not yet judged stays in the archive."""

    def __init__(
        self, director: Director, store: Store, contest: Contest, keyless: KeylessLane, means: Means,
        rng: random.Random, say: Callable[[str], None],
    ) -> None:  # fmt: skip
        self.language, self.director, self.keyless = director.problem.language, director, keyless
        self._store, self._contest, self._means, self._say = store, contest, means, say
        self.backlog, self.running = Backlog(), Running(means.wake)
        self._judging = Judging(
            store, contest, rng, means.config.search.tuning, self._queueing, keyless.learn, self.backlog.add
        )
        self._in_hand: set[str] = set()
        self.model: ModelLane | None = None
        self.proposes = False  # otherwise it only judges the seeds, their first rewrites, and what it is given
        self.faults = 0  # candidates in a row that were put aside
        self._lease_s = means.config.lease
        self._cleared: set[str] = set()
        self._unwell_since: float | None = None
        self._stage = "seeds"
        self._proposed: collections.Counter[str] = collections.Counter()
        self._queued = self._verdicts = 0
        self._asked_at = -1  # the count of verdicts when the model was last asked
        self._exhausted_at = -1  # and when the keyless mutators last had nothing new

    @property
    def judging(self) -> int:
        return len(self._in_hand)

    @property
    def spent(self) -> int:
        """What it has taken of the budget, with what is being judged."""
        return self._store.judged(self.language) + self.judging

    @property
    def hungry(self) -> bool:
        """Whether it has a use for more of the budget."""
        if self.backlog or self.running or self._stage != "open":
            return True
        if not self.proposes:
            return False
        lane_is_fresh = self._exhausted_at != self._verdicts
        return bool(self.keyless.migrants()) or (not self.model.worn_out if self.model else lane_is_fresh)

    @property
    def matters(self) -> bool:
        """Whether it is worth waiting for its agent."""
        return self.proposes or bool(self.backlog)

    def step(self, share: float, slots: int, width: int) -> None:
        """Start what can be started. `share` is how many more it may judge, and `slots` how many at once."""
        slots += min(self._queued, _QUEUED_PER_SLOT * slots)
        self._advance(share)
        may_propose = self._stage == "open" and self.proposes and slots > 0
        while may_propose and len(self.backlog) < min(share, slots) and self.keyless.migrants():
            if waiting := self.keyless.migrate():
                self.backlog.add(waiting)
        while self.backlog and share > 0 and self.judging < slots:
            waiting, share = self.backlog.take(), share - 1
            self._in_hand.add(waiting.id)
            self.running.launch("judge", self._judge(waiting))
        if may_propose:
            self._propose(share - len(self.backlog) - self.running.count("ask", "keyless"), slots, width)

    def _advance(self, share: float) -> None:
        """Strong parents come first: the seeds, and then the rewrite of each that most often pays."""
        waiting = {each.proposal.mutator for each in self.backlog} if self._stage != "open" else set()
        if self._stage == "seeds" and not self.running and waiting.isdisjoint(SEEDS):
            seeds = [each for mutator in SEEDS for each in self._store.made_by(mutator)]
            # A seed that misses the tolerance is rewritten too, since the rules sum more carefully.
            run = [s for s in seeds if s.measurement.accepted or (s.mutator, s.measurement.reason) == _INEXACT_SEED]
            room = min(share - len(self.backlog) - bool(self.model), len(run))
            for seed in [seed for seed in run if seed.language == self.language][: max(int(room), 0)]:
                self.running.launch("keyless", self._enter(self.keyless.rewrite(seed, only_the_first=True)))
            self._stage = "rewrites"
        if self._stage == "rewrites" and not self.running and "rule" not in waiting:
            self._stage = "open"

    def _propose(self, room: float, slots: int, width: int) -> None:
        model, running = self.model, self.running
        if model and model.worn_out:
            return
        idle = slots - self.judging - len(self.backlog)
        while running.count("keyless") < min(width, idle) and room > 0 and self._keyless_may_propose(room):
            running.launch("keyless", self._propose_keyless())
            room -= 1
        while model and room > 0 and running.count("ask", "forecast") < model.calls:
            if len(self.backlog) + running.count("ask") >= model.most_waiting:
                break
            # A model that repeats itself needs news more than another call, if any is on its way.
            if model.fruitless >= _WARY_AFTER and self.judging and self._asked_at == self._verdicts:
                break
            self._asked_at, room = self._verdicts, room - 1
            running.launch("ask", self._ask(model))

    def _keyless_may_propose(self, room: float) -> bool:
        if self._exhausted_at == self._verdicts:
            return False
        if self.model is None or math.isinf(room):
            return True  # an idle device costs nothing
        by_model, keyless = (sum(self._proposed[name] for name in names) for names in (MUTATORS, _KEYLESS))
        return by_model >= _MODEL_PROPOSALS_PER_KEYLESS * (keyless + self.running.count("keyless") + 1)

    async def _enter(self, proposing: Coroutine[Any, Any, Waiting | None]) -> Waiting | None:
        if waiting := await proposing:
            self.backlog.add(waiting)
        return waiting

    async def _propose_keyless(self) -> None:
        verdicts = self._verdicts
        if waiting := await self._enter(self.keyless.propose()):
            self._proposed[waiting.proposal.mutator] += 1
        else:
            self._exhausted_at = verdicts

    async def _ask(self, model: ModelLane) -> None:
        if waiting := await model.propose():
            self._proposed[waiting.proposal.mutator] += 1
            self.running.launch("forecast", model.forecast(waiting))

    @contextlib.contextmanager
    def _queueing(self) -> Iterator[None]:
        """Early on, many candidates wait to fight for one title. Others keep the devices busy meanwhile."""
        self._queued += 1
        self._means.wake()
        try:
            yield
        finally:
            self._queued -= 1

    async def _judge(self, waiting: Waiting) -> None:
        try:
            is_a_template = waiting.proposal.mutator in (*MUTATORS, "start")
            judged = await self._judging.judge(waiting, self._means.within_budget if is_a_template else None)
        except NoAgent as error:
            await asyncio.sleep(0.1)
            if self._contest.can_expect_an_agent(waiting.proposal.source):
                self.backlog.add(waiting)
            else:
                self._store.set_aside(waiting.id, str(error))
        except InfrastructureError as error:
            await self._find_the_fault(waiting, error)
        else:
            self._note(judged)
        finally:
            self._in_hand.discard(waiting.id)

    async def judge_now(self, id: str) -> None:
        """Give a told proposal the full check, ahead of the backlog and whatever the budget."""
        while id in self._in_hand:
            await asyncio.sleep(0.1)
        if (waiting := self._store.pending(id)) is None and not self._store.was_cut_short(id):
            return
        for each in (id, *(row["id"] for row in self._store.points_of(id))):
            self.backlog.discard(each)
        self._in_hand.add(id)
        try:
            await self._contest.await_an_agent(self._store.row(id)["source"])
            if waiting:
                self._note(await self._judging.judge(waiting, lambda: True, thorough=True))
            else:
                self._note(await self._judging.resume(self._store.attempt(id)))
        except InfrastructureError as error:
            if isinstance(error, KillsAgents):
                self._store.set_aside(id, str(error), for_good=True)
            raise
        finally:
            self._in_hand.discard(id)
            if waiting := self._store.pending(id):
                self.backlog.add(waiting)
            self._means.wake()

    def _note(self, judged: Judged) -> None:
        self.faults, self._verdicts, self._unwell_since = 0, self._verdicts + 1, None
        self._cleared.discard(judged.attempt.id)
        self._report(judged.attempt)
        self.director.learn(judged.attempt, judged.ranked)
        self.keyless.learn(judged.attempt)

    async def read_stored_replies(self, calls: list[tuple[int, Call]]) -> None:
        """Use what was paid for, or told, but not read before the process ended."""
        for number, call in calls:
            if not call.question.mutator:
                self.director.read_advice(number, call)
            elif waiting := self._store.pending(await self.read_kernel(number, call)):
                self.backlog.add(waiting)

    async def read_kernel(self, number: int, call: Call) -> str:
        return await self.director.read_kernel(number, call, self._means.engine)

    async def _find_the_fault(self, waiting: Waiting, error: InfrastructureError) -> None:
        """A candidate is put aside only if it fails while a kernel that is known to be right does not."""
        kills = isinstance(error, KillsAgents)
        if not await self._contest.agents_are_well(self.language):
            if self._unwell_since is None:
                self._unwell_since = time.monotonic()
                self._say(f"warning: {error}; waiting for that to pass")
            if time.monotonic() > self._unwell_since + _PATIENCE_LEASES * self._lease_s:
                raise error
            self._cleared.discard(waiting.id)
            await asyncio.sleep(self._lease_s / 3)
        elif kills or waiting.id in self._cleared:
            self.faults += not kills
            if self.faults >= _MOST_FAULTS:  # so many in a row are not the candidates' doing
                raise error
            self._store.set_aside(waiting.id, str(error), for_good=kills)
            self._say(f"warning: {waiting.id} is {'quarantined' if kills else 'set aside'}, unjudged: {error}")
            return
        else:
            self._cleared.add(waiting.id)  # the fault may have passed only just now
        self.backlog.add(waiting)

    def _report(self, attempt: Attempt) -> None:
        m = attempt.measurement
        if attempt.mutator in SEEDS:
            unranked = "right" if m.accepted else f"rejected ({m.reason}): {m.message}"
            wide = any(ratio.high > 1.5 * ratio.low for ratio in m.speedup.values())
            rough = ", but only roughly: the timings were noisy" if wide else ""
            self._say(f"seed ({attempt.note}): {f'{m.fitness:.2f}x the baseline' if m.fitness else unranked}{rough}")
