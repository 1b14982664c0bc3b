"""From proposal to verdict: screen it, let a would-be elite challenge for its titles, and confirm the last winner."""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import math
import statistics
import textwrap
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager

from archive.records import BEST, Attempt, Proposal, Waiting
from archive.store import Store
from device_agents.baselines import LABELS, baseline_source
from device_agents.languages import languages_in
from device_agents.records import Candidate, Depth, Device, InfrastructureError, Job, Measurement, Ratio, Task
from evolve.agent_client import Remote
from evolve.config import JudgeConfig
from evolve.engine import Engine
from evolve.pool import Pool
from evolve.progress import speedups
from evolve.seats import Need

OUR_OWN = ("inductor", "starter", "rule", "parameters")  # these may lean on libraries alone, and then hold no cell
_MOST_REMATCHES = 3
_SECOND_CHANCES = 2
_REHEARSALS_KEPT = 256
_DESK_PATIENCE_S = 120.0
_WORTH_A_CHALLENGE = 1.015
_WORTH_A_TRY = 0.95  # for the title of best, by one that is getting the full check anyway

Queueing = Callable[[], AbstractContextManager[None]]


def _through_the_baseline(ours: Measurement, theirs: Measurement) -> Ratio:
    """A comparison of two kernels that no one agent can run. Its interval takes the worst of both of theirs."""
    name = min(ours.speedup.keys() & theirs.speedup.keys(), key=lambda each: theirs.speedup[each].value)
    a, b = ours.speedup[name], theirs.speedup[name]
    return Ratio(a.value / b.value, a.low / b.high, a.high / b.low)


def _with_resource_use(m: Measurement, earlier: Measurement | None) -> Measurement:
    """What a kernel uses is learnt when it is first built for its device."""
    kernels = earlier.evidence.get("kernels") if earlier and not m.evidence.get("kernels") else None
    return dataclasses.replace(m, evidence=m.evidence | {"kernels": kernels}) if kernels else m


def _is_undecided(m: Measurement) -> bool:
    return m.depth is Depth.FULL and all(r.high > max(1.5, 2 * r.low) for r in m.speedup.values())


def unconfirmed(best: Attempt) -> bool:
    return best.mutator != "baseline" and (best.outdated or best.measurement.depth is not Depth.CONFIRM)


@dataclasses.dataclass(frozen=True)
class Screened:
    """A candidate that passed its screen, beside `rivals`, and has yet to be ranked."""

    id: str
    candidate: Candidate
    measurement: Measurement
    rivals: dict[str, Attempt]


class Contest:
    """For one task on one kind of device. Its methods raise NoAgent if none serves within `patience_s`."""

    def __init__(
        self, task: Task, device: Device, store: Store, pool: Pool, engine: Engine, config: JudgeConfig,
        say: Callable[[str], None], on_new_best: Callable[[], None],
    ) -> None:  # fmt: skip
        self._task, self._device, self._store, self._pool, self._engine = task, device, store, pool, engine
        self._config, self._say, self._on_new_best = config, say, on_new_best
        self._titles = store.titles_for
        self.patience_s = 0.0
        self.on_fall: Callable[[Attempt], None] = lambda attempt: None  # hears of one that fails a later check
        # A title cannot change hands while it is being fought for.
        self._fights: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._turns_s: collections.deque[float] = collections.deque(maxlen=32)
        self._built: dict[str, Measurement] = {}

    @property
    def turn_s(self) -> float | None:
        """The device time that a screen takes of late."""
        return statistics.median(self._turns_s) if self._turns_s else None

    @property
    def devices(self) -> float:
        """How many are serving it."""
        return max(self._pool.capacity(self.need()) / self._pool.overlap(self.need()), 1.0)

    def need(self, *sources: str) -> Need:
        return Need.to_run(sources, self._task, self._device.kind)

    def can_run(self, source: str) -> bool:
        """Just now."""
        return bool(self._pool.capacity(self.need(source)))

    def can_expect_an_agent(self, source: str) -> bool:
        return self._pool.expects(self.need(source))

    async def await_an_agent(self, source: str, patience_s: float = _DESK_PATIENCE_S) -> None:
        """For a while, if one that could judge it may yet come."""
        need = self.need(source)
        await self._pool.wait_until(lambda: self._pool.capacity(need) or not self._pool.expects(need), patience_s)

    async def _evaluate(
        self, id: str, candidate: Candidate, depth: Depth, rivals: dict[str, Attempt], rehearsed: bool = True,
        profile: bool = False,
    ) -> Measurement:  # fmt: skip
        near = rivals
        if not self._pool.capacity(self.need(candidate.source, *(rival.source for rival in rivals.values()))):
            near = {
                t: r for t, r in rivals.items() if self.need(r.source).languages <= {*languages_in(candidate.source)}
            }
        others = {title: Candidate(rival.source, library_only=True) for title, rival in near.items()}
        job = Job(self._task, candidate, depth, others, timeout_s=self._config.timeout, rehearsed=rehearsed)
        job = dataclasses.replace(job, profile=profile or self._store.grid.needs_counters)
        need = self.need(candidate.source, *(other.source for other in others.values()))

        async def evaluate(agent: Remote) -> Measurement:
            began = time.monotonic()
            found = await agent.evaluate(job)
            if depth is Depth.SCREEN:
                self._turns_s.append((time.monotonic() - began) / self._pool.overlap(need))
            return found

        m = await self._pool.ask(need, evaluate, self.patience_s, subject=id)
        far = {t: _through_the_baseline(m, r.measurement) for t, r in rivals.items() if t not in near and m.speedup}
        return dataclasses.replace(m, versus=m.versus | far)

    async def enter_baseline(self, times_ms: dict[str, float]) -> None:
        """Make the faster baseline the first best, so that there always is one. It must pass the judge too."""
        for name in sorted(times_ms, key=times_ms.__getitem__):
            source = baseline_source(self._task, name)
            measurement = await self._evaluate("", Candidate(source, library_only=True), Depth.FULL, {})
            if measurement.accepted:
                stored = self._store.propose(Proposal(source, "baseline", note=LABELS[name]), library_only=True)
                id = stored.id if stored else self._store.twin_of(source)
                assert id is not None
                self._store.record_verdict(id, source, measurement, {BEST: None})
                self._on_new_best()
                return
            self._say(f"warning: {LABELS[name]} itself fails the check. {measurement.message}")
        raise InfrastructureError("the reference does not pass its own check, so no kernel can")

    def _holders(self, titles: list[str]) -> dict[str, Attempt]:
        return {title: self._store.holders[title] for title in titles if title in self._store.holders}

    async def try_out(self, source: str, profile: bool) -> Measurement:
        """The full check, beside the best, with nothing stored."""
        candidate, rivals = Candidate(source, profile or self._config.allow_library_only), self._holders([BEST])
        await self.await_an_agent(source)
        return await self._evaluate("", candidate, Depth.FULL, rivals, rehearsed=False, profile=profile)

    async def rehearse(self, waiting: Waiting) -> Measurement | None:
        """What building it away from the device shows, where that is done."""
        if self._task.harness:
            return None
        source, timeout_s = waiting.proposal.source, self._config.timeout
        built = self._built.pop(waiting.id, None) or await self._engine.rehearse(
            self._task, source, self._device, timeout_s
        )
        if built:
            self._built = dict([*self._built.items(), (waiting.id, built)][-_REHEARSALS_KEPT:])
        return built

    async def screen(self, waiting: Waiting) -> Screened | Attempt:
        """A verdict that leaves nothing to rank is stored, and returned as an attempt."""
        id, source = waiting.id, waiting.proposal.source
        candidate = Candidate(source, waiting.library_only or self._config.allow_library_only)
        built = await self.rehearse(waiting)
        if built and not built.accepted:
            return self._store.record_verdict(id, source, built, {})
        rivals = self._holders(self._store.likely_titles(waiting, built))
        m = await self._evaluate(id, candidate, Depth.SCREEN, rivals, rehearsed=built is not None)
        if m.accepted and m.latency_ms is None:  # an interpreter's check ranks nothing
            return self._store.record_verdict(id, source, await self._evaluate(id, candidate, Depth.FULL, {}), {})
        m = _with_resource_use(m, built)
        return Screened(id, candidate, m, rivals) if m.accepted else self._store.record_verdict(id, source, m, {})

    async def rank(
        self, screened: Screened, queueing: Queueing = contextlib.nullcontext, thorough: bool = False
    ) -> Attempt:
        """Let it challenge for the titles that it might win. If `thorough`, it challenges in any case.

        `queueing` encloses each wait for a title, during which the candidate needs no device.
        """
        id, candidate, m = screened.id, screened.candidate, screened.measurement
        while titles := self._worth_a_fight(candidate.source, m, screened.rivals, thorough):
            async with self._fighting(titles, queueing):
                if titles != self._worth_a_fight(candidate.source, m, screened.rivals, thorough):
                    continue  # holders changed meanwhile
                attempt = await self._challenge(id, candidate, m, titles)
            moved = set(self._titles(candidate.source, attempt.measurement)) - {
                BEST,
                *self._titles(candidate.source, m),
            }
            if not moved or m.depth is not Depth.SCREEN or attempt.id in {h.id for h in self._store.holders.values()}:
                return attempt
            m = attempt.measurement  # the closer look put it in another cell
        return self._store.record_verdict(id, candidate.source, m, {})

    def again(self, attempt: Attempt) -> Screened:
        return Screened(
            attempt.id, Candidate(attempt.source, self._may_lack_a_kernel(attempt)), attempt.measurement, {}
        )

    async def catch_up(self, screened: list[Attempt]) -> None:
        """Rank attempts that have had only their screen."""
        for attempt in screened:
            await self.rank(self.again(attempt))

    @contextlib.asynccontextmanager
    async def _fighting(self, titles: list[str], queueing: Queueing = contextlib.nullcontext) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            with queueing():
                for title in titles:
                    await stack.enter_async_context(self._fights[title])
            yield

    async def _challenge(self, id: str, candidate: Candidate, earlier: Measurement, titles: list[str]) -> Attempt:
        holders = self._holders(titles)
        rivals = {title: holder for title, holder in holders.items() if holder.id != id}
        measurement = _with_resource_use(await self._evaluate(id, candidate, Depth.FULL, rivals), earlier)
        if measurement.accepted and (absent := {t: r for t, r in rivals.items() if t not in measurement.versus}):
            measurement = await self._in_their_absence(measurement, absent)
        won = self._titles_won(candidate.source, measurement)
        won = {t: gain for t, gain in won.items() if t in rivals or (t in titles and t not in holders)}
        if measurement.accepted and BEST in earlier.versus and BEST not in titles:
            measurement = dataclasses.replace(measurement, versus=measurement.versus | {BEST: earlier.versus[BEST]})
        attempt = self._store.record_verdict(id, candidate.source, measurement, won)
        if BEST in won:
            ratios = speedups({name: ratio.value for name, ratio in measurement.speedup.items()})
            note = f": {textwrap.shorten(attempt.note, 90, placeholder=' ...')}" if attempt.note else ""
            self._say(f"new best, {ratios} ({attempt.mutator}{note})")
        if BEST in won or not measurement.accepted:
            self._on_new_best()
        return attempt

    async def _in_their_absence(self, m: Measurement, absent: dict[str, Attempt]) -> Measurement:
        """A holder that dropped out of a race loses its titles only if it also fails by itself."""
        for holder in {each.id: each for each in absent.values()}.values():
            await self.check_again(holder, keep_figures=True)
        standing = {title: _through_the_baseline(m, h.measurement) for title, h in self._holders([*absent]).items()}
        return dataclasses.replace(m, versus=m.versus | standing)

    async def check_again(self, holder: Attempt, keep_figures: bool = False) -> None:
        """Give it the full check by itself. If it fails it loses its titles, unless it is a baseline."""
        m = await self._evaluate(holder.id, Candidate(holder.source, library_only=True), Depth.FULL, {})
        if keep_figures if m.accepted else holder.mutator == "baseline":
            return
        judged = self._store.record_verdict(holder.id, holder.source, _with_resource_use(m, holder.measurement), {})
        if not m.accepted:
            self._say(f"{holder.id} no longer passes ({m.reason}): {m.message}")
            self.on_fall(judged)
        self._on_new_best()

    async def agents_are_well(self, language: str, restart_s: float) -> bool:
        """Whether a kernel that is known to be right can be judged, once agents have had time to start again."""
        known = [*self._store.elites(language), *self._store.made_by("baseline")]
        try:
            for attempt in known[:1]:
                await self.await_an_agent(attempt.source, restart_s)
                await self._evaluate("", Candidate(attempt.source, library_only=True), Depth.SCREEN, {})
        except InfrastructureError:
            return False
        return True

    async def _rematch(self, only_if_disturbed: bool) -> None:
        """Let the fastest attempt challenge again if it seems to be ahead of the best."""
        best = self._store.holders[BEST]
        for attempt in self._store.fastest(4):
            m = attempt.measurement
            ahead = (m.fitness or 0) > 1.05 * (best.measurement.fitness or 1)
            unranked = m.depth is Depth.SCREEN and (BEST not in m.versus or m.versus[BEST].value > _WORTH_A_CHALLENGE)
            disturbed = m.evidence.get("busy_machine") or unranked
            if ahead and attempt.mutator != "baseline" and (disturbed or not only_if_disturbed):
                await self._challenge_again(attempt)
                return

    async def _give_noise_a_second_chance(self) -> None:
        """With no winner to confirm, there is time for those whose races were too noisy to decide anything."""
        for attempt in [each for each in self._store.fastest(4) if _is_undecided(each.measurement)][:_SECOND_CHANCES]:
            if self._store.holders[BEST].mutator == "baseline":
                await self._challenge_again(attempt)

    async def _challenge_again(self, attempt: Attempt) -> None:
        async with self._fighting(titles := self._titles(attempt.source, attempt.measurement)):
            await self._challenge(attempt.id, self.again(attempt).candidate, attempt.measurement, titles)

    def _may_lack_a_kernel(self, attempt: Attempt) -> bool:
        return self._config.allow_library_only or attempt.mutator in OUR_OWN

    def _worth_a_fight(
        self, source: str, screen: Measurement, screened_against: dict[str, Attempt], thorough: bool
    ) -> list[str]:
        """The best comes first, which is the order in which they are locked."""
        leads = {title: self._lead(title, screen, screened_against) for title in self._titles(source, screen)}
        if thorough and screen.depth is Depth.SCREEN:
            return [*leads]
        if max(leads.values()) <= _WORTH_A_CHALLENGE:
            return []
        return [title for title, lead in leads.items() if title != BEST or lead > _WORTH_A_TRY]

    def _lead(self, title: str, screen: Measurement, screened_against: dict[str, Attempt]) -> float:
        holder = self._store.holders.get(title)
        if holder is None:
            return math.inf
        if title in screened_against and screened_against[title].id == holder.id:
            return screen.versus[title].value if title in screen.versus else math.inf  # the holder dropped out
        return (screen.fitness or 0) / (holder.measurement.fitness or 1)

    def _titles_won(self, source: str, m: Measurement) -> dict[str, Ratio | None]:
        """A title with no figure against it is vacant."""
        if not m.accepted:
            return {}
        won = {t: m.versus.get(t) for t in self._titles(source, m) if t not in m.versus or m.versus[t].is_gain}
        if (m.fitness or 0) <= 1:
            won.pop(BEST, None)
        return won

    async def settle(self) -> None:
        """End with a best that was judged once more, in a new process and on new inputs.

        If it fails, the one before it is the best again. Those that it had kept out get a rematch, as does one that
        lost while something else had the processor, or whose ranking was cut short.
        """
        await self._rematch(only_if_disturbed=True)
        await self._give_noise_a_second_chance()
        for rematches in itertools.count():
            best = self._store.holders[BEST]
            if not unconfirmed(best):
                return
            self._say("confirming the best in a new process")
            m = await self._evaluate(best.id, Candidate(best.source, library_only=True), Depth.CONFIRM, {})
            no_gain = m.accepted and min(ratio.low for ratio in m.speedup.values()) <= 1
            if no_gain and min(ratio.high for ratio in m.speedup.values()) > 1.1:
                self._say("warning: timings are too noisy to confirm the best; the same command tries again")
                return
            judged = self._store.record_verdict(best.id, best.source, _with_resource_use(m, best.measurement), {})
            self._on_new_best()
            if no_gain:
                self._say(f"{best.id} was no faster than the baseline when it was timed again")
            elif not m.accepted:
                self._say(f"{best.id} failed its confirmation ({m.reason}): {m.message}")
                self.on_fall(judged)
            fell = no_gain or (m.fitness or 0) < 0.8 * (best.measurement.fitness or 0)
            if fell and rematches < _MOST_REMATCHES:
                await self._rematch(only_if_disturbed=False)
