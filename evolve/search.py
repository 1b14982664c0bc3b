"""One task, on one kind of device, in one language. Proposing, building and measuring overlap, joined by a backlog."""

import asyncio
import collections
import contextlib
import math
import random
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from archive.records import BEST, Attempt, Call, Proposal, Waiting
from archive.store import Store
from device_agents.records import InfrastructureError, Reason
from evolve.backlog import Backlog
from evolve.contest import Contest
from evolve.director import MUTATORS, Director
from evolve.faults import Faults
from evolve.gates import KEYLESS, MODEL, Gates
from evolve.judging import Judged, Judging
from evolve.lane import Lane
from evolve.means import Means
from evolve.model_lane import ModelLane
from evolve.pool import KillsAgents
from evolve.running import Running
from evolve.seats import NoAgent
from surrogate.learned import load_libraries

SEEDS = ("start", "starter", "inductor")
_INEXACT_SEED = ("inductor", Reason.WRONG_RESULT)
_WARY_AFTER = 8
_QUEUED_PER_SLOT = 3
_MODEL_PROPOSALS_PER_KEYLESS = 3
_UNHURRIED = 2  # with more free slots than this waiting for keyless proposals, each takes the first that is made


class Search:
    """Driven by `step`. Cancelling its work loses nothing: what is not yet judged stays in the archive."""

    def __init__(
        self, director: Director, gates: Gates, store: Store, contest: Contest, keyless: Lane, means: Means,
        rng: random.Random, say: Callable[[str], None],
    ) -> None:  # fmt: skip
        self.language, self.director, self.keyless = director.problem.language, director, keyless
        self._store, self._contest, self._means, self._say = store, contest, means, say
        self.gates, self.backlog, self.running = gates, Backlog(), Running(means.wake)
        points = 0 if means.tuning else means.config.search.tuning
        self._judging = Judging(store, contest, rng, points, self._queueing, self._learn, self.backlog.add)
        gates.revives, gates.on_skip = not means.tuning, director.note_skip
        self._in_hand: set[str] = set()
        self.model: ModelLane | None = None
        self.proposes = False  # otherwise it only judges the seeds, their first rewrites, and what it is given
        self.faults = Faults(store, contest, self.language, means.config.lease, say)
        self._stage = "seeds"
        self._passed: collections.Counter[str] = collections.Counter()  # by each gate
        self._queued = self._verdicts = 0
        self._asked_at = -1  # the count of verdicts when the model was last asked
        self._exhausted_at = -1  # `_news`, when the keyless mutators last had nothing new

    @property
    def judging(self) -> int:
        return len(self._in_hand)

    @property
    def spent(self) -> int:
        """What it has taken of the budget, with what is being judged."""
        return self._store.judged(self.language) + self.judging

    @property
    def _news(self) -> int:
        """It changes when the keyless mutators may have more to offer. Beside a model, that takes a new elite."""
        return self._store.tally.revision if self.model else self._verdicts

    @property
    def hungry(self) -> bool:
        """Whether it has a use for more of the budget."""
        if self.backlog or self.running or self._stage != "open" or self.gates.holds_work(MODEL):
            return True
        if not self.proposes:
            return False
        lane_is_fresh = self._exhausted_at != self._news
        return bool(self.keyless.migrants()) or (not self.model.worn_out if self.model else lane_is_fresh)

    @property
    def matters(self) -> bool:
        """Whether it is worth waiting for its agent."""
        return self.proposes or bool(self.backlog) or bool(self.gates.lanes[MODEL])

    def step(self, share: float, slots: int, width: int) -> None:
        """Start what can be started. `share` is how many more it may judge, and `slots` how many at once."""
        slots += min(self._queued, _QUEUED_PER_SLOT * slots)
        slots = min(slots, 1) if self.trying_starters else slots
        self._advance(share)
        may_propose = self._stage == "open" and self.proposes and slots > 0
        while may_propose and len(self.backlog) < min(share, slots) and (migrants := self.keyless.migrants()):
            winner = migrants.pop(0)
            migrant = Proposal(winner.source, "migration", (winner.id,), f"from {winner.device}")
            if waiting := self.keyless.offer(migrant):
                self.backlog.add(waiting)
        while share > 0 and self.judging < slots and (waiting := self._next()):
            share -= 1
            self._take_in_hand(waiting)
            self.running.launch("judge", self._judge(waiting))
        if may_propose:
            self._propose(share - len(self.backlog) - self.running.count("keyless"), slots, width)

    @property
    def trying_starters(self) -> bool:
        """Until one beats the baseline, each has the device to itself: the first good kernel then comes soonest."""
        best = self._store.holders.get(BEST)
        if self._stage != "seeds" or best is None or best.mutator != "baseline":
            return False
        waiting = (*self.backlog, *filter(None, map(self._store.unjudged, self._in_hand)))
        return any(each.proposal.mutator == "starter" for each in waiting)

    def _next(self) -> Waiting | None:
        """A model's proposals are paid for, so even its skipped ones come before any new keyless one."""
        if self.backlog:
            return self.backlog.take()
        return self._through(MODEL) if self._stage == "open" else None  # or the earlier stages would never run dry

    def _through(self, lane: str) -> Waiting | None:
        waiting = self.gates.take(lane)
        self._passed[lane] += waiting is not None
        return waiting

    def _take_in_hand(self, waiting: Waiting) -> None:
        self.backlog.discard(waiting.id)
        self.gates.claim(waiting)
        self._in_hand.add(waiting.id)

    def _advance(self, share: float) -> None:
        """Strong parents come first: the seeds, and then the rewrite of each that most often pays."""
        waiting = {each.proposal.mutator for each in self.backlog} if self._stage != "open" else set()
        if self._stage == "seeds" and not self.running and waiting.isdisjoint(SEEDS):
            seeds = [each for mutator in ("start", "inductor") for each in self._store.made_by(mutator)]
            # A seed that misses the tolerance is rewritten too, since the rules sum more carefully.
            run = [s for s in seeds if s.measurement.accepted or (s.mutator, s.measurement.reason) == _INEXACT_SEED]
            room = min(share - len(self.backlog) - bool(self.model), len(run))
            for seed in [seed for seed in run if seed.language == self.language][: max(int(room), 0)]:
                self.running.launch("keyless", self._enter(self.keyless.rewrite(seed, only_the_first=True)))
            self._stage = "rewrites"
        if self._stage == "rewrites" and not self.running and "rule" not in waiting:
            if self.proposes and self.gates.will_learn:
                self.running.launch("loading", asyncio.to_thread(load_libraries))
            self._stage = "loading"
        if self._stage == "loading" and not self.running.count("loading"):
            self._stage = "open"

    def _propose(self, share: float, slots: int, width: int) -> None:
        model, running, gate = self.model, self.running, self.gates.lanes[MODEL]
        if model and model.worn_out:
            return
        idle, room = slots - self.judging - len(self.backlog), share - len(gate) - running.count("ask")
        while running.count("keyless") < min(width, idle) and room > 0 and self._keyless_may_propose(room):
            running.launch("keyless", self._propose_keyless())
            room -= 1
        if model is None:
            return
        while share > 0 and running.count("ask", "forecast") < model.calls and (ticket := gate.for_the_llm()):
            running.launch("forecast", model.forecast(ticket))
        self.gates.trim(MODEL, model.most_waiting)
        if len(gate) > 1 and gate.active:  # the device is the scarcer, so the budget is worth more proposals
            room = share * self.gates.policy.width - len(gate) - running.count("ask")
        while room > 0 and running.count("ask", "forecast") < model.calls:
            if len(self.backlog) + running.count("ask") >= gate.room(model.most_waiting):
                break
            # A model that repeats itself needs news more than another call, if any is on its way.
            if model.fruitless >= _WARY_AFTER and self.judging and self._asked_at == self._verdicts:
                break
            self._asked_at, room = self._verdicts, room - 1
            running.launch("ask", self._ask(model))

    def _keyless_may_propose(self, room: float) -> bool:
        if self._exhausted_at == self._news:
            return False
        if self.model is None or math.isinf(room):
            return True  # an idle device costs nothing
        keyless = self._passed[KEYLESS] + self.running.count("keyless") + 1
        return self._passed[MODEL] >= _MODEL_PROPOSALS_PER_KEYLESS * keyless

    async def _enter(self, proposing: Coroutine[Any, Any, Waiting | None]) -> None:
        if waiting := await proposing:
            self.backlog.add(waiting)

    async def _to_its_gate(self, waiting: Waiting, lane: str) -> None:
        """One that is known not to build takes no device time, so there is nothing to decide."""
        built = None
        if self.gates.lanes[lane].active:
            with contextlib.suppress(InfrastructureError):  # its screen will meet the fault again, and deal with it
                built = await self._contest.rehearse(waiting)
        if built is None or built.accepted:
            self.gates.enter(waiting, built)
        elif waiting.id not in self._in_hand and self._store.unjudged(waiting.id):
            self.backlog.add(waiting)

    async def _propose_keyless(self) -> None:
        """Make as many as the gate wants to choose from, and pass on its choice."""
        news, gate = self._news, self.gates.lanes[KEYLESS]
        keep = gate.keep
        for _ in range(min(gate.room(keep), keep if self.running.count("keyless") <= _UNHURRIED else 1)):
            if not (waiting := await self.keyless.propose()):
                break
            await self._to_its_gate(waiting, KEYLESS)
        self.gates.trim(KEYLESS, keep)
        if waiting := self._through(KEYLESS):
            self.backlog.add(waiting)
        else:
            self._exhausted_at = news

    async def _ask(self, model: ModelLane) -> None:
        if waiting := await model.propose():
            await self._to_its_gate(waiting, MODEL)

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
                self.gates.forget(waiting.id)
        except InfrastructureError as error:
            if await self.faults.may_try_again(waiting.id, error):
                self.backlog.add(waiting)
            else:
                self.gates.forget(waiting.id)
        else:
            self._note(judged)
        finally:
            self._in_hand.discard(waiting.id)

    async def judge_now(self, id: str) -> None:
        """Give a told proposal the full check, ahead of the backlog and whatever the budget."""
        while id in self._in_hand:
            await asyncio.sleep(0.1)
        if (waiting := self._store.unjudged(id)) is None and not self._store.was_cut_short(id):
            return
        for each in (id, *(row["id"] for row in self._store.points_of(id))):
            self.backlog.discard(each)
        self._in_hand.add(id)
        if waiting:
            self.gates.claim(waiting)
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
        self._verdicts += 1
        self.faults.note_verdict(judged.attempt.id)
        self._report(judged.attempt)
        with self._store.at_once():
            self.director.learn(judged.attempt, judged.ranked)
            self.gates.settle(judged.attempt, judged.ranked.reward > 0, self._contest.turn_s, self._contest.devices)
        self._learn(judged.attempt)

    def _learn(self, attempt: Attempt) -> None:
        self.keyless.learn(attempt)
        self.gates.observe(attempt)

    async def read_stored_replies(self, calls: list[tuple[int, Call]]) -> None:
        """Use what was paid for, or told, but not read before the process ended."""
        for number, call in calls:
            if not call.question.mutator:
                self.director.read_advice(number, call)
            elif waiting := self._store.pending(await self.read_kernel(number, call)):
                self.backlog.add(waiting)

    async def read_kernel(self, number: int, call: Call) -> str:
        return await self.director.read_kernel(number, call, self._means.engine)

    def _report(self, attempt: Attempt) -> None:
        m = attempt.measurement
        if attempt.mutator in SEEDS:
            unranked = "right" if m.accepted else f"rejected ({m.reason}): {m.message}"
            wide = any(ratio.high > 1.5 * ratio.low for ratio in m.speedup.values())
            rough = ", but only roughly: the timings were noisy" if wide else ""
            kind = "starter" if attempt.mutator == "starter" else "seed"
            self._say(f"{kind} ({attempt.note}): {f'{m.fitness:.2f}x the baseline' if m.fitness else unranked}{rough}")
