"""One run of a campaign, from its first check of the input to its last write of `best.py`."""

import asyncio
import contextlib
import itertools
import math
import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from archive import queries
from archive.records import BEST, Proposal
from archive.summary import Scope, Summary
from archive.writer import Writer
from device_agents.languages import languages_in
from device_agents.records import Device, InfrastructureError, InputError, Task, TaskInfo
from evolve import file_systems, folder
from evolve.config import Config
from evolve.desk import Desk
from evolve.desk_socket import Closing, Listener
from evolve.director import Director
from evolve.engine import open_engine
from evolve.exporting import write_best
from evolve.front import Front
from evolve.gates import Gates
from evolve.language_plan import LanguagePlan
from evolve.loop import Loop
from evolve.means import Directors, Means, Surrogate
from evolve.models import Models
from evolve.pool import Pool
from evolve.progress import Progress
from evolve.running import Running
from evolve.seats import Need, NoAgent
from evolve.tuning_lane import Tuning

DEFAULT_BUDGET = 200  # for each task
_CONFIRMATION_S = 14.0
_LAST_WAIT_LEASES = 4  # for an agent that is missing when its best is to be confirmed
_DESCRIBE_TRIES = 10
NO_MODEL = (
    "No model is configured, so the search uses TorchInductor's code, rewrite rules and parameters. To add one, set "
    "its key in the environment and pass --model PROVIDER/NAME (and --api-base URL for a local server)."
)


@dataclass(frozen=True)
class Plan:
    tasks: tuple[Task, ...]
    out: Path
    config: Config  # with the flags already applied
    starts: tuple[Proposal, ...] = ()
    tuning: Tuning | None = None  # if there is one, nothing else is searched


class Campaign:
    """Cancelling `run` stops it cleanly. `summary` then says where it got to."""

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan, self._config, self._progress = plan, plan.config, progress
        limits = plan.config.search
        self._ends_at = time.monotonic() + (limits.time or math.inf)
        llm = plan.config.llm
        capped = llm.proposers and (llm.max_cost_usd or llm.max_total_tokens)
        unbounded = (
            limits.budget is None
            and limits.time is None
            and not (capped or limits.device_time or limits.stall or plan.tuning)
        )
        self._budget = DEFAULT_BUDGET * len(plan.tasks) if unbounded else limits.budget
        self._woken = asyncio.Event()
        self._fronts: list[Front] = []
        self._met: set[tuple[Task, str]] = set()  # each task with each kind of device that has been asked about it
        self._loop: Loop | None = None
        self._searching = True
        self._publish: Callable[[Summary], None] = lambda summary: None
        self.summary: Summary | None = None

    async def run(self) -> Summary:
        plan, say = self._plan, self._progress.say
        folder.require_usable(plan.out, plan.tasks)
        if kind := file_systems.network_type(plan.out):
            say(
                f"warning: {plan.out} is on a network file system ({kind}), where the archive can be damaged, above "
                "all if another machine opens it. Run on a local disk, and copy it there with: kernelfarm snapshot"
            )
        surrogate = Surrogate(self._config, say, gated=not plan.tuning)
        surrogate.read_priors(plan.tasks)
        self._progress.plan(plan.tuning.budget + 1 if plan.tuning else self._budget, self._config.search.time)
        async with contextlib.AsyncExitStack() as stack:
            if self._config.metrics:
                from evolve import prometheus

                self._publish = stack.enter_context(prometheus.serving(self._config.metrics))
            # A new folder is made only once the tasks and the model are known to be usable.
            if resumed := (plan.out / queries.FILE_NAME).exists():
                await folder.take(stack, plan.out, say)
            models = await self._start_models(stack)
            self._progress.phase("reaching the agents" if self._config.agents else "starting the agent")
            pool = await stack.enter_async_context(Pool(self._config, say))
            engine = await stack.enter_async_context(open_engine(self._config, say))
            languages = await self._plan_languages(pool)
            directors = Directors(self._config.search, say, models.cost_of if models else None)
            stack.callback(directors.close)
            self._means = Means(
                self._config,
                pool,
                engine,
                directors,
                surrogate,
                languages,
                models,
                plan.starts,
                self._woken.set,
                self._within_budget,
                plan.tuning,
            )
            described = await self._describe_all()
            if not resumed:
                await folder.take(stack, plan.out, say)
                folder.require_usable(plan.out, plan.tasks)
            try:
                return await self._with_archive(described)
            except (sqlite3.Error, OSError) as error:
                raise InfrastructureError(f"cannot write to {plan.out}: {error}. What was finished is kept") from None

    async def _start_models(self, stack: contextlib.AsyncExitStack) -> Models | None:
        if not self._config.llm.proposers:
            if not self._plan.tuning:
                self._progress.say(NO_MODEL)
            return None
        models = Models(self._config.llm, self._progress.say)
        stack.push_async_callback(models.close)
        await models.start()
        for line in models.addresses:
            self._progress.say(line)
        return models

    def _within_budget(self) -> bool:
        return self._loop is None or self._loop.free() >= 0

    def _left_s(self) -> float | None:
        return None if math.isinf(self._ends_at) else max(self._ends_at - time.monotonic(), 0.0)

    async def _plan_languages(self, pool: Pool) -> LanguagePlan:
        await self._await_a_seat(pool, None)
        brought = [name for start in self._plan.starts for name in languages_in(start.source)]
        devices = [device for _, device in pool.devices]
        languages = LanguagePlan(self._config.search.language, brought, devices, pool.expects_more)
        languages.check(self._progress.say)
        await self._await_a_seat(pool, languages)
        return languages

    async def _await_a_seat(self, pool: Pool, languages: LanguagePlan | None) -> None:
        def serving() -> bool:
            return any(
                pool.capacity(Need(d.kind)) for _, d in pool.devices if not languages or languages.searched_on(d)
            )

        if not serving():
            self._progress.phase("waiting for an agent")
        if not await pool.wait_until(serving, self._left_s()):
            raise InfrastructureError("no agent took any work before the time limit")

    def _unmet(self) -> list[tuple[Task, Device]]:
        """Each task with each kind of device that is serving and has yet to be asked about it, which it now will be."""
        pool, kinds = self._means.pool, dict[str, Device]()
        for _, device in pool.devices:
            if self._means.languages.searched_on(device) and pool.capacity(Need(device.kind)):
                kinds.setdefault(device.kind, device)
        pairs = [
            (t, device) for t in self._plan.tasks for device in kinds.values() if (t, device.kind) not in self._met
        ]
        self._met.update((task, device.kind) for task, device in pairs)
        return pairs

    async def _describe(self, task: Task, device: Device) -> TaskInfo:
        try:
            return await self._means.pool.ask(Need(device.kind, task=task.id), lambda agent: agent.describe(task))
        except NoAgent:
            self._met.discard((task, device.kind))
            raise

    async def _describe_all(self) -> list[tuple[Task, Device, TaskInfo]]:
        """Raises if some task runs on no device."""
        while True:
            pairs = self._unmet()
            answers = await asyncio.gather(*(self._describe(*pair) for pair in pairs), return_exceptions=True)
            if not all(isinstance(answer, NoAgent) for answer in answers):
                break
            await self._await_a_seat(self._means.pool, self._means.languages)
        found = [(*pair, info) for pair, info in zip(pairs, answers, strict=True) if isinstance(info, TaskInfo)]
        for (task, device), answer in zip(pairs, answers, strict=True):
            if isinstance(answer, BaseException) and not isinstance(answer, NoAgent):
                if not isinstance(answer, InputError | InfrastructureError) or all(task != t for t, _, _ in found):
                    raise answer
                self._met.discard((task, device.kind))  # the loop asks again, and says if it is left out
        return found

    def _admit(self, running: Running) -> None:
        for task, device in self._unmet():
            running.launch("describe", self._join(task, device))

    async def _join(self, task: Task, device: Device) -> None:
        for tries in itertools.count(1):
            try:
                self._add_front(task, device, await self._describe(task, device))
                return self._write_all() if len(self._writer.tally.names) == 2 else None
            except NoAgent:
                return
            except (InputError, InfrastructureError) as error:
                if isinstance(error, InputError) or tries == _DESCRIBE_TRIES:
                    return self._progress.say(f"warning: {task.name} is left out on {device.kind}: {error}")
            await asyncio.sleep(self._config.lease)

    def _add_front(self, task: Task, device: Device, info: TaskInfo) -> None:
        gaps = () if any(front.device.kind == device.kind for front in self._fronts) else device.sandbox_gaps
        store = self._writer.store(task, device, info)
        front = Front(
            task,
            device,
            info,
            store,
            self._means,
            self._say_for,
            lambda f: write_best(self._plan.out, self._writer, f.scope),
        )
        front.follow_the_pool()
        self._fronts.append(front)
        for line in (f"{task.name} on {device.kind}", *warnings_about(gaps, info.warnings)):
            self._progress.say(line)

    def _say_for(self, front: Front, line: str) -> None:
        names = [front.task.name] if len(self._plan.tasks) > 1 else []
        names += [front.device.kind] if len(self._met) > len(self._plan.tasks) else []
        self._progress.say(f"[{' on '.join(names)}] {line}" if names else line)

    def _keep_the_lead(self) -> None:
        """`best.py` stays with its task and device, as long as both may have a part in this run."""
        pool = self._means.pool
        for task, kind in list(self._writer.tally.names)[:1]:
            listed = pool.expects_more or any(device.kind == kind for _, device in pool.devices)
            if listed and any(each.id == task for each in self._plan.tasks):
                self._writer.store(*self._writer.subject((task, kind)))

    def _write_all(self) -> None:
        for scope in self._writer.tally.names:
            write_best(self._plan.out, self._writer, scope)

    async def _with_archive(self, described: list[tuple[Task, Device, TaskInfo]]) -> Summary:
        out, config, say = self._plan.out, self._config, self._progress.say
        writer = self._writer = Writer(out / queries.FILE_NAME, config.stored(), config.search.grid)
        if writer.rebinned:
            say("search.axes have changed, so the archive was re-binned")
        if self._means.models:
            self._means.models.count_from(writer.tally)
        stopped = "interrupted; the same command resumes"
        try:
            self._keep_the_lead()
            for each in described:
                self._add_front(*each)
            self._write_all()
            if judged := writer.tally.outcomes.total():
                self._progress.say(f"resuming after {judged} judged candidates")
            try:
                async with Listener(out, Desk(writer, config, self).answer, say):
                    reason = await self._search()
            except (InputError, InfrastructureError):
                # A model's quota, say, is no reason to leave the best unconfirmed.
                await asyncio.gather(*(self._settle(front, patient=False) for front in self._fronts))
                raise
            finished = [front for front in self._fronts if (goal := front.goals.met()) and goal in reason]
            await asyncio.gather(*(self._settle(front, patient=not front.failure) for front in self._fronts))
            if not all(front.goals.met() for front in finished):
                reason += ", but that did not hold once the best was confirmed; the same command goes on"
            stopped = self._concluded(reason)
        except Exception as error:
            stopped = f"error: {error}"
            raise
        finally:
            with contextlib.suppress(sqlite3.Error):  # a full disk has been reported, or will be by `close`
                writer.note_device_time(self._means.pool.device_s, at_once=True)
            self.summary = writer.tally.summary(stopped)
            writer.close(stopped)
        return self.summary

    async def _search(self) -> str:
        limit, pool = self._config.search.time, self._means.pool
        turns = math.ceil(len(self._fronts) / max(len(pool.devices), 1))
        reserve_s = min(_CONFIRMATION_S * turns, limit / 4) if limit else 0.0
        loop = self._loop = Loop(
            self._fronts, self._means, self._writer, self._budget, self._woken, self._admit, self._progress
        )
        loop.publish = self._publish
        pool.shorten_turns((self._left_s() or math.inf) / (4 * turns))
        deadline = self._ends_at - reserve_s
        try:
            reason = await loop.run(deadline) or f"the time limit of {limit:g} s was reached"
        finally:
            self._searching = False
        for start in self._plan.starts:
            if not any(front.store.twin_of(start.source) for front in self._fronts):
                self._progress.say(f"warning: {start.note} was not judged, as {reason}")
        return reason

    async def front(self, scope: Scope) -> Front:
        """For the desk."""
        if scope[0] not in {task.id for task in self._plan.tasks}:
            raise InputError(f"the live run does not include {self._writer.tally.names[scope]}; try again once it ends")
        while (front := next((each for each in self._fronts if each.scope == scope), None)) and not front.failure:
            if front.settled_in:
                return front
            if not self._searching:
                raise Closing
            await asyncio.sleep(0.1)
        raise InfrastructureError(f"the live run is not searching on {scope[1]}; try again once it is, or has ended")

    def pause(self, wanted: bool | None) -> bool:
        if self._loop is None or not self._searching:
            raise Closing
        if wanted is not None:
            self._loop.paused = wanted
            self._woken.set()
        return self._loop.paused

    async def director(self, scope: Scope, language: str) -> Director:
        return (await self.front(scope)).search_in(language).director

    async def gates(self, scope: Scope, language: str) -> Gates:
        return (await self.front(scope)).search_in(language).gates

    async def _settle(self, front: Front, patient: bool) -> None:
        if BEST not in front.store.holders:
            return front.say("warning: there is no result, as its baseline was not judged; the same command goes on")
        waits = patient and self._means.pool.expects(front.need)
        front.contest.patience_s = _LAST_WAIT_LEASES * self._config.lease if waits else 0.0
        try:
            if self._plan.tuning:
                await self._plan.tuning.check_a_winner(front.store, front.contest)
            await front.contest.settle()
        except NoAgent as error:
            front.say(f"warning: the best is not confirmed, as {error}; the same command tries again")
        except (InputError, InfrastructureError) as error:
            front.failure = front.failure or error

    def _concluded(self, reason: str) -> str:
        """Raises if the run, though it kept its results, should not pass for a success."""
        for front in self._fronts:
            if front.failure:
                where = f"{front.task.name} on {front.device.kind}: " if len(self._fronts) > 1 else ""
                raise type(front.failure)(f"{where}{front.failure}")
        if not any(BEST in front.store.holders for front in self._fronts):
            raise InfrastructureError(f"{reason}, before any agent had timed the baseline")
        if absent := self._means.pool.absent:
            reason += f", and {', '.join(absent)} was not answering"
        if (models := self._means.models) and models.outage:
            reason += f", and the model was not answering ({models.outage})"
            if not models.replies:
                raise InfrastructureError(f"{reason}. It gave no reply in this run; the same command resumes")
        return reason


def warnings_about(sandbox_gaps: tuple[str, ...], task_warnings: tuple[str, ...]) -> list[str]:
    gaps = [f"the sandbox is incomplete here: {gap}" for gap in sandbox_gaps]
    return [f"warning: {text}" for text in (*gaps, *task_warnings)]
