"""Take one task from wherever it was left to its row: an ordinary campaign, and then one race."""

import asyncio
import contextlib
import dataclasses
import json
import math
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from archive import queries
from archive.records import BEST
from device_agents.records import Candidate, Depth, InfrastructureError, InputError, Job, Task, from_plain
from evolve.arguments import override
from evolve.bench.clock import Clock
from evolve.bench.row import Outcome, Row, rivals, row_of
from evolve.campaign import Campaign, Plan
from evolve.config import Config
from evolve.driver import drive
from evolve.folder import write_whole
from evolve.fronts import TaskRefused
from evolve.language_plan import LanguagePlan
from evolve.pool import Pool
from evolve.progress import Progress
from evolve.seats import Need

STATE_FILE = "bench.json"
_PATIENCE_S = 60.0
_LEAST_S = 1.0  # a search that was cut short must still confirm its best, which no limit stops


@dataclass(frozen=True)
class _State:
    """What the archive does not know. The limits are those under which the search came to its end, if it has."""

    clock: Clock = field(default_factory=Clock)
    time_s: float | None = None
    budget: int | None = None
    device: str = ""
    models: tuple[str, ...] = ()
    baselines: tuple[str, ...] = ()  # in the race that gave `row`
    row: Row | None = None


class TaskRun:
    """Each step is on the disk before the next begins. `config.search.time` is the task's total over all calls."""

    def __init__(self, name: str, task: Task, out: Path, config: Config, baselines: tuple[str, ...]) -> None:
        self._name, self._task, self._config, self._baselines = name, task, config, baselines
        self._time_s = config.search.time or math.inf
        # The hash covers the sizes, so figures can never be taken for those of other ones.
        self.folder = out / f"{re.sub(r'[^A-Za-z0-9_-]+', '_', task.name)[:80]}-{task.id[:8]}"
        self._state = self._read()

    def _read(self) -> _State:
        file = self.folder / STATE_FILE
        try:
            state = from_plain(_State, json.loads(file.read_text(encoding="utf-8")) or {})
        except (FileNotFoundError, NotADirectoryError):
            return _State()
        except (ValueError, TypeError, AttributeError):
            raise InputError(f"{file} is damaged; remove it, and that task's search goes on with new time") from None
        if not (self.folder / queries.FILE_NAME).exists():
            return state if state.row and not state.row.best else _State()
        with queries.reading(self.folder) as db:
            # After a kill or an outage, the time that counts is that until the last thing which it brought.
            # What came after its time would have run out is the work of a later `tell` or `run`.
            column, table = ("created_at", "llm_calls") if state.models else ("judged_at", "proposals")
            latest = (state.clock.open_since or 0.0) + self._time_s - state.clock.spent_s()
            last = db.execute(f"SELECT max({column}) FROM {table} WHERE {column} <= ?", [latest]).fetchone()[0]
            clock = state.clock.stopped(last or 0.0)
            best = queries.holders(db, self._task.id, state.device).get(BEST)
        overtaken = state.row and state.row.best and (not best or best.id != state.row.best)  # by a `tell`, say
        return dataclasses.replace(state, clock=clock, row=None if overtaken else state.row)

    def _save(self, state: _State) -> None:
        self._state = state
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / STATE_FILE, json.dumps(dataclasses.asdict(state), indent=1) + "\n")

    @property
    def device(self) -> str:
        """The kind that it has been searched on, if any."""
        return self._state.device if self._state.clock.spans else ""

    @property
    def has_other_models(self) -> bool:
        return bool(self.device) and self._state.models != self._config.llm.proposers

    @property
    def _owes_a_search(self) -> bool:
        state = self._state
        if state.time_s is None:
            return True
        raised = self._time_s > state.time_s or (self._config.search.budget or math.inf) > (state.budget or math.inf)
        return raised and state.clock.spent_s() < self._time_s

    @property
    def row(self) -> Row | None:
        """None while it has work to do."""
        row = self._state.row
        if row is None or self._owes_a_search or (row.speedup and not {*self._baselines} <= {*self._state.baselines}):
            return None
        return self.latest_row

    @property
    def latest_row(self) -> Row | None:
        """It stands in the table until more work has given a new one."""
        row = self._state.row
        return row and dataclasses.replace(row, task=self._name, campaign=self.folder.name if row.best else "")

    def finish(self, device: str, progress: Progress) -> None:
        """`device` is the kind that the suite has used so far, if any. A fault of the task's own becomes its row."""
        try:
            drive(self._work(device, progress))
        except TaskRefused as error:
            if self._state.clock.spans:  # it has been judged before, so the machine is at fault: short of memory, say
                raise InfrastructureError(str(error)) from None
            ended = self._ended(self._state.clock.stopped(0.0))
            self._save(dataclasses.replace(ended, row=Row(self._name, Outcome.FAILED, str(error))))
        except KeyboardInterrupt:
            if self._state.clock.open_since and (self.folder / queries.FILE_NAME).exists():
                self._save(dataclasses.replace(self._state, clock=self._state.clock.stopped(time.time())))
            raise

    def _ended(self, clock: Clock) -> _State:
        return dataclasses.replace(self._state, clock=clock, time_s=self._time_s, budget=self._config.search.budget)

    async def _work(self, device: str, progress: Progress) -> None:
        if self._owes_a_search:
            await self._search(device, progress)
        else:
            async with Pool(self._config, progress.say) as pool:
                await self._one_kind(pool, device)
                await self._race(pool, progress)
        await asyncio.sleep(0)  # lets in a Ctrl-C that came while the agent was ending

    async def _search(self, device: str, progress: Progress) -> None:
        clock, models = self._state.clock.started(time.time()), self._config.llm.proposers

        @contextlib.asynccontextmanager
        async def around(pool: Pool) -> AsyncIterator[None]:
            kind = await self._one_kind(pool, device)
            self._save(_State(clock, device=kind, models=models, row=self._state.row))
            yield
            if not pool.capacity(Need(kind)):
                raise InfrastructureError(f"no agent with {kind} was taking work when the search ended")
            self._save(dataclasses.replace(self._ended(clock.stopped(time.time())), row=None))
            await self._race(pool, progress)

        config = override(self._config, "search", time=round(max(self._time_s - clock.spent_s(), _LEAST_S), 1))
        await Campaign(Plan((self._task,), self.folder, config), progress, around).run()

    async def _one_kind(self, pool: Pool, earlier: str) -> str:
        """Times are compared only within a kind of device, and so a table has one."""
        if not await pool.wait_until(lambda: pool.devices, _PATIENCE_S):
            raise InfrastructureError("no agent is taking work")
        devices = [device for _, device in pool.devices]
        plan = LanguagePlan(self._config.search.language, (), devices, pool.expects_more)
        if not any(map(plan.searched_on, devices)):
            plan.check(lambda line: None)
        kinds = [*dict.fromkeys(device.kind for device in devices if plan.searched_on(device))]
        if len(kinds) > 1:
            raise InputError(
                f"a table is for one kind of device, and the agents have {'; '.join(kinds)}. Choose one with --device, "
                "and give each its own --out"
            )
        if earlier and earlier != kinds[0]:
            raise InputError(f"{self.folder.parent} holds figures for {earlier}, not {kinds[0]}; choose another --out")
        return kinds[0]

    async def _race(self, pool: Pool, progress: Progress) -> None:
        task, scope = self._task, (self._task.id, self._state.device)
        with queries.reading(self.folder) as db:
            best, others = queries.holders(db, *scope)[BEST], rivals(db, scope)
        progress.phase("timing the best beside the baselines and the seeds")
        job = Job(
            task,
            Candidate(best.source, library_only=True),
            Depth.FULL,
            {key: Candidate(each.source, library_only=True) for key, each in others.items()},
            self._baselines,
            self._config.judge.timeout,
        )
        need = Need.to_run([best.source, *(each.source for each in others.values())], task, scope[1])
        try:
            race = await pool.ask(need, lambda agent: agent.line_up(job), _PATIENCE_S)
        except InputError as error:
            raise TaskRefused(str(error)) from None
        with queries.reading(self.folder) as db:
            row = row_of(self._name, db, scope, best, race, self._state.clock)
        self._save(dataclasses.replace(self._state, baselines=self._baselines, row=row))
