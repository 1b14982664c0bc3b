"""Get a request to a campaign's desk: through the process that is running it, or else by opening it here."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from archive import lock, queries
from archive.records import BEST
from archive.store import Store
from archive.summary import Scope
from archive.writer import Writer
from device_agents.records import InfrastructureError, InputError, Problem
from evolve import folder
from evolve.config import Config
from evolve.desk import Desk
from evolve.desk_socket import Listener, Message, send
from evolve.director import Director
from evolve.engine import Engine
from evolve.exporting import write_best
from evolve.front import Front
from evolve.gates import Gates
from evolve.language_plan import LanguagePlan
from evolve.means import Directors, Means, Surrogate
from evolve.pool import Pool
from evolve.progress import WAITING_FOR_AN_AGENT

_LONGEST_WAIT_S = 600.0  # for a run that is starting or ending
_AGENT_WAIT_S = 60.0

Say = Callable[[str], None]


class Visit:
    """A stopped campaign, opened by the holder of its lock. An async context manager. Agents start when needed."""

    def __init__(self, out: Path, config: Config, say: Say) -> None:
        self._out, self._say, self._stack = out, say, contextlib.AsyncExitStack()
        self.writer = Writer(out / queries.FILE_NAME, None)
        self._stack.callback(self.writer.close)
        self.config = config.resumed(self.writer.last_settings())
        self._directors, self._surrogate = Directors(self.config.search, say), Surrogate(self.config, say)
        self._stack.callback(self._directors.close)
        self._pool: Pool | None = None
        self._opening = asyncio.Lock()
        self.fronts: dict[Scope, Front] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    def _store(self, scope: Scope) -> Store:
        store = self.writer.visit(scope)
        if BEST not in store.holders:
            raise InputError(f"the campaign in {self._out} stopped before it had its baseline; run it again first")
        return store

    async def director(self, scope: Scope, language: str) -> Director:
        task, device, info = self.writer.subject(scope)
        return self._directors.of(self._store(scope), Problem(task, info, device, language))

    async def gates(self, scope: Scope, language: str) -> Gates:
        task, device, info = self.writer.subject(scope)
        return self._surrogate.gates(self._store(scope), Problem(task, info, device, language))

    def pause(self, wanted: bool | None) -> None:
        if wanted is not None:
            raise InputError(f"no run is live in {self._out}, so there is none to pause or let go on")

    async def add_model(self, name: str, api_base: str | None) -> list[str]:
        raise InputError(f"no run is live in {self._out}; give the model to the next one, with run --model")

    async def pool(self) -> Pool:
        async with self._opening:
            if self._pool is None:
                self._pool = await self._stack.enter_async_context(Pool(self.config, self._say))
            return self._pool

    async def front(self, scope: Scope) -> Front:
        store, pool = self._store(scope), await self.pool()
        await pool.wait_until(
            lambda: scope[1] in {d.kind for _, d in pool.devices} or not pool.expects_more, _AGENT_WAIT_S
        )
        devices = [device for _, device in pool.devices]
        if scope[1] not in {device.kind for device in devices}:
            kinds = "; ".join(dict.fromkeys(device.kind for device in devices)) or "none"
            raise InfrastructureError(
                f"this search is on {scope[1]}, and the devices at hand are: {kinds}. Name its agents with --config"
            )
        if scope not in self.fronts:
            means = Means(self.config, pool, Engine(), self._directors, self._surrogate, LanguagePlan((), (), devices))
            on_new_best = functools.partial(write_best, self._out, self.writer, scope)
            self.fronts[scope] = Front(
                *self.writer.subject(scope), store, means, lambda _, line: self._say(line), lambda _: on_new_best()
            )
            self.fronts[scope].contest.patience_s = _AGENT_WAIT_S
        self.fronts[scope].follow_the_software()
        return self.fronts[scope]


def _campaign_folder(path: Path) -> Path:
    with queries.reading(path) as db:
        if path.is_dir():
            folder.require_not_emptied(path, queries.scopes(db))
    if not path.is_dir() and path.name != queries.FILE_NAME:
        raise InputError(f"{path} is a file; expected a campaign's folder")
    return path if path.is_dir() else path.parent


async def put(out: Path, request: Message, config: Config, say: Say) -> Message:
    out, waits, since = _campaign_folder(out), 0, time.monotonic()
    while True:
        sent_at = time.monotonic()
        if (answer := await send(out, request)) is not None:
            return answer
        since += time.monotonic() - sent_at  # time spent on being served is no waiting
        async with contextlib.AsyncExitStack() as stack:
            with contextlib.suppress(folder.Taken):
                stack.enter_context(folder.locked(out, lock.VISIT))
                visit = await stack.enter_async_context(Visit(out, config, say))
                desk = Desk(visit.writer, visit.config, visit, confirms=True)
                if request["do"] in ("tell", "try", "add"):  # others need not wait while this one is judged
                    await stack.enter_async_context(Listener(out, desk.answer, say))
                return await desk.answer(request)
        if time.monotonic() > since + _LONGEST_WAIT_S:
            raise InfrastructureError(f"a process holds {out} but does not answer; is it on another machine?")
        if (waits := waits + 1) == 30:
            say("waiting for the process that holds the campaign")
        if waits >= 30 and (holder := lock.holder(out)) and holder.phase == WAITING_FOR_AN_AGENT:
            raise InfrastructureError(f"the run in {out} has yet to find an agent, and takes no request until it has")
        await asyncio.sleep(0.1)


async def serve(out: Path, config: Config, time_s: float | None, say: Say) -> None:
    """Answer requests until `time_s` is up, with the judge kept warm between them. It proposes nothing."""
    async with contextlib.AsyncExitStack() as stack:
        await folder.take(stack, out := _campaign_folder(out), say, lock.SERVE)
        visit = await stack.enter_async_context(Visit(out, config, say))
        await visit.pool()
        async with Listener(out, Desk(visit.writer, visit.config, visit, confirms=True).answer, say):
            say(f"ready for ask and tell on {out}")
            await asyncio.sleep(time_s or math.inf)
