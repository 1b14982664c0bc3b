"""One run of a campaign, from its first check of the input to its last write of `best.py`."""

import asyncio
import contextlib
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
from device_agents.declarations import MOST_SEARCHED
from device_agents.languages import languages_in
from device_agents.records import InfrastructureError, InputError, Task
from evolve import file_systems, folder
from evolve.config import Config, LlmConfig, load_config
from evolve.desk import Desk
from evolve.desk_socket import Closing, Listener
from evolve.director import Director
from evolve.engine import open_engine
from evolve.front import Front
from evolve.fronts import Described, Fronts
from evolve.gates import Gates
from evolve.language_plan import LanguagePlan
from evolve.loop import Loop
from evolve.means import Directors, Means, Surrogate
from evolve.models import Models
from evolve.pool import Pool
from evolve.progress import WAITING_FOR_AN_AGENT, Progress
from evolve.run_log import RunLog
from evolve.seats import Need, NoAgent
from evolve.tuning_lane import Tuning

DEFAULT_BUDGET = 200  # for each task
_CONFIRMATION_S = 14.0
_LAST_WAIT_LEASES = 4  # for an agent that is missing when its best is to be confirmed
NO_MODEL = (
    "No model is configured, so the search uses starter kernels, TorchInductor's code, rules and parameters. To add "
    "one, set its key in the environment and pass --model PROVIDER/NAME (and --api-base URL for a local server)."
)
_NEEDS_A_MODEL = (
    "No model is configured, and only a model edits your own code. Pass --model, or answer `ask` with `tell`."
)

Around = Callable[[Pool], contextlib.AbstractAsyncContextManager[object]]


@dataclass(frozen=True)
class Plan:
    tasks: tuple[Task, ...]
    out: Path
    config: Config  # with the flags already applied
    starts: tuple[Proposal, ...] = ()
    tuning: Tuning | None = None  # if there is one, nothing else is searched


class Campaign:
    """Cancelling `run` stops it cleanly. `summary` then says where it got to.

    `around` is entered once the agents are reached, and left after the search, while they still have the task loaded.
    """

    def __init__(self, plan: Plan, progress: Progress, around: Around = contextlib.nullcontext) -> None:
        self._around = around
        self._plan, self._config, self._progress = plan, plan.config, RunLog(progress)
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
        self._models, self._room = Models(llm, self._progress.say), file_systems.Room(plan.out)
        self._woken = asyncio.Event()
        self._fronts: list[Front] = []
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
                await self._take_the_folder(stack)
            models = await self._start_models(stack)
            self._progress.phase("reaching the agents" if self._config.agents else "starting the agent")
            pool = await stack.enter_async_context(Pool(self._config, say))
            await stack.enter_async_context(self._around(pool))
            engine = await stack.enter_async_context(open_engine(self._config, say))
            languages = await self._plan_languages(pool)
            directors = Directors(self._config.search, say, models.cost_of if models else None)
            stack.callback(directors.close)
            self._means = Means(
                self._config, pool, engine, directors, surrogate, languages, models, plan.starts, self._woken.set,
                self._within_budget, plan.tuning,
            )  # fmt: skip
            fronts = Fronts(plan.tasks, plan.out, self._means, say)
            self._fronts = fronts.all
            while (described := await fronts.describe_all()) is None:
                await self._await_a_seat(pool, languages)
            if not resumed:
                await self._take_the_folder(stack)
                folder.require_usable(plan.out, plan.tasks)
            try:
                with queries.naming_damage(plan.out):
                    return await self._with_archive(fronts, described)
            except (sqlite3.Error, OSError) as error:
                raise InfrastructureError(f"cannot write to {plan.out}: {error}. What was finished is kept") from None

    async def _take_the_folder(self, stack: contextlib.AsyncExitStack) -> None:
        await folder.take(stack, self._plan.out, self._progress.say)
        stack.enter_context(self._progress.kept_in(self._plan.out))
        stack.push(lambda _kind, error, _trace: self._note_the_end(error))

    def _note_the_end(self, error: BaseException | None) -> None:
        early = f"error: {error}" if isinstance(error, Exception) else "interrupted"
        self._progress.note(f"stopped: {self.summary.stopped if self.summary else early}")

    async def _start_models(self, stack: contextlib.AsyncExitStack) -> Models | None:
        models = self._models
        stack.push_async_callback(models.close)
        if not models.names:
            if not self._plan.tuning:
                self._progress.say(_NEEDS_A_MODEL if all(task.harness for task in self._plan.tasks) else NO_MODEL)
            return None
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
            self._progress.phase(WAITING_FOR_AN_AGENT)
        if not await pool.wait_until(serving, self._left_s()):
            raise InfrastructureError("no agent took any work before the time limit")

    async def _with_archive(self, fronts: Fronts, described: list[Described]) -> Summary:
        out, config, say = self._plan.out, self._config, self._progress.say
        writer = self._writer = Writer(out / queries.FILE_NAME, config.stored(), config.search.grid)
        if writer.rebinned:
            say("search.axes have changed, so the archive was re-binned")
        self._models.count_from(writer.tally)
        stopped = "interrupted; the same command resumes"
        try:
            fronts.open(writer, described)
            if judged := writer.tally.outcomes.total():
                self._progress.say(f"resuming after {judged} judged candidates")
            try:
                async with Listener(out, Desk(writer, config, self).answer, say):
                    reason = await self._search(fronts)
            except (InputError, InfrastructureError):
                # A model's quota, say, is no reason to leave the best unconfirmed.
                await asyncio.gather(*(self._settle(front, patient=False) for front in self._fronts))
                raise
            finished = [front for front in self._fronts if (goal := front.goals.met()) and goal in reason]
            await asyncio.gather(*(self._settle(front, patient=not front.failure) for front in self._fronts))
            if not all(front.goals.met() for front in finished):
                reason += ", but that did not hold once the best was confirmed; the same command goes on"
            fronts.write_the_owed()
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

    async def _search(self, fronts: Fronts) -> str:
        limit, pool = self._config.search.time, self._means.pool
        turns = math.ceil(len(self._fronts) / max(len(pool.devices), 1))
        shapes = min(max(len(task.workloads) for task in self._plan.tasks), MOST_SEARCHED) or 1
        reserve_s = min(_CONFIRMATION_S * turns * shapes, limit / 4) if limit else 0.0
        loop = self._loop = Loop(
            fronts, self._means, self._writer, self._budget, self._woken, self._room, self._progress
        )
        loop.publish = self._publish
        pool.shorten_turns((self._left_s() or math.inf) / (4 * turns))
        deadline = self._ends_at - reserve_s
        try:
            reason = await loop.run(deadline, reserve_s) or f"the time limit of {limit:g} s was reached"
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

    async def add_model(self, name: str, api_base: str | None) -> list[str]:
        if self._loop is None or not self._searching:
            raise Closing
        if self._plan.tuning:
            raise InputError("the live run is a `tune`, which uses no model")
        own = (load_config(self._config.file).llm if self._config.file else LlmConfig()).settings_of(name)
        await self._models.add(own.model_copy(update={"api_base": api_base} if api_base else {}))
        self._means.models = self._models
        self._means.directors.serve_a_model(self._models.cost_of)
        for lane in (search.model for front in self._fronts for search in front.searches.values() if search.model):
            lane.fruitless = 0
        self._woken.set()
        self._progress.say(f"a model was added; now: {'; '.join(self._models.addresses)}")
        return self._models.addresses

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
        if lack := self._room.lacking():
            reason += f", and the disk was short of room ({lack})"
        if not any(BEST in front.store.holders for front in self._fronts):
            raise InfrastructureError(f"{reason}, before any agent had timed the baseline")
        if any(each.outdated for front in self._fronts for each in front.store.holders.values()):
            reason += ", and some elites have yet to be measured since an upgrade; the same command goes on"
        if absent := self._means.pool.absent:
            reason += f", and {', '.join(absent)} was not answering"
        if (models := self._means.models) and models.outage:
            reason += f", and the model was not answering ({models.outage})"
            if not models.replies:
                raise InfrastructureError(f"{reason}. It gave no reply in this run; the same command resumes")
        return reason
