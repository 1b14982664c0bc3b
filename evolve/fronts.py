"""The fronts of a run: each of its tasks on each kind of device, as agents bring new kinds."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from archive.summary import Scope
from archive.writer import Writer
from device_agents.records import Device, InfrastructureError, InputError, Task, TaskInfo
from evolve.adapters.backward import CAVEAT, forward_of
from evolve.exporting import write_best
from evolve.front import Front
from evolve.means import Means
from evolve.running import Running
from evolve.seats import Need, NoAgent

_DESCRIBE_TRIES = 10

Described = tuple[Task, Device, TaskInfo]


class TaskRefused(InputError):
    """The task itself cannot be judged, whatever the flags and the configuration."""


class Fronts:
    """`all` is empty until `open`."""

    def __init__(self, tasks: Sequence[Task], out: Path, means: Means, say: Callable[[str], None]) -> None:
        self._tasks, self._out, self._means, self._say = tasks, out, means, say
        self.all: list[Front] = []
        self._met: set[tuple[Task, str]] = set()  # each task with each kind of device that has been asked about it
        self._unwritten: set[Scope] = set()  # those whose best has yet to reach its file

    def _unmet(self) -> list[tuple[Task, Device]]:
        """Each task with each kind of device that is serving and has yet to be asked about it, which it now will be."""
        pool, kinds = self._means.pool, dict[str, Device]()
        for _, device in pool.devices:
            if self._means.languages.searched_on(device) and pool.capacity(Need(device.kind)):
                kinds.setdefault(device.kind, device)
        pairs = [(t, device) for t in self._tasks for device in kinds.values() if (t, device.kind) not in self._met]
        self._met.update((task, device.kind) for task, device in pairs)
        return pairs

    async def _describe(self, task: Task, device: Device) -> TaskInfo:
        try:
            return await self._means.pool.ask(Need(device.kind, task=task.id), lambda agent: agent.describe(task))
        except NoAgent:
            self._met.discard((task, device.kind))
            raise
        except InputError as error:
            raise TaskRefused(str(error)) from None

    async def describe_all(self) -> list[Described] | None:
        """None if no agent is serving. Raises if some task runs on no device."""
        pairs = self._unmet()
        answers = await asyncio.gather(*(self._describe(*pair) for pair in pairs), return_exceptions=True)
        if all(isinstance(answer, NoAgent) for answer in answers):
            return None
        found = [(*pair, info) for pair, info in zip(pairs, answers, strict=True) if isinstance(info, TaskInfo)]
        for (task, device), answer in zip(pairs, answers, strict=True):
            if isinstance(answer, BaseException) and not isinstance(answer, NoAgent):
                if not isinstance(answer, InputError | InfrastructureError) or all(task != t for t, _, _ in found):
                    raise answer
                self._met.discard((task, device.kind))  # the loop asks again, and says if it is left out
        return found

    def open(self, writer: Writer, described: list[Described]) -> None:
        self._writer = writer
        self._keep_the_lead()
        for each in described:
            self._add(*each)
        self._write(*writer.tally.names)

    def _keep_the_lead(self) -> None:
        """`best.py` stays with its task and device, as long as both may have a part in this run."""
        pool = self._means.pool
        for task, kind in list(self._writer.tally.names)[:1]:
            listed = pool.expects_more or any(device.kind == kind for _, device in pool.devices)
            if listed and any(each.id == task for each in self._tasks):
                self._writer.store(*self._writer.subject((task, kind)))

    def admit(self, running: Running) -> None:
        """Call it after each change in the pool."""
        for task, device in self._unmet():
            running.launch("describe", self._join(task, device))

    async def _join(self, task: Task, device: Device) -> None:
        for tries in itertools.count(1):
            try:
                self._add(task, device, await self._describe(task, device))
                return self._write(*self._writer.tally.names) if len(self._writer.tally.names) == 2 else None
            except NoAgent:
                return
            except (InputError, InfrastructureError) as error:
                if isinstance(error, InputError) or tries == _DESCRIBE_TRIES:
                    return self._say(f"warning: {task.name} is left out on {device.kind}: {error}")
            await asyncio.sleep(self._means.config.lease)

    def _add(self, task: Task, device: Device, info: TaskInfo) -> None:
        gaps = () if any(front.device.kind == device.kind for front in self.all) else device.sandbox_gaps
        store = self._writer.store(task, device, info)
        front = Front(task, device, info, store, self._means, self._say_for, lambda front: self._write(front.scope))
        self.all.append(front)
        for line in (f"{task.name} on {device.kind}", *warnings_about(task, gaps, info.warnings)):
            self._say(line)
        front.follow_the_pool()

    def _say_for(self, front: Front, line: str) -> None:
        names = [front.task.name] if len(self._tasks) > 1 else []
        names += [front.device.kind] if len(self._met) > len(self._tasks) else []
        self._say(f"[{' on '.join(names)}] {line}" if names else line)

    def _write(self, *scopes: Scope) -> None:
        """A file that cannot be written now is no reason to end the search, since the archive has its kernel."""
        warned = bool(self._unwritten)
        self._unwritten.update(scopes)
        try:
            self.write_the_owed()
        except OSError as error:
            if not warned:
                self._say(f"warning: the best kernel will be written to {self._out} later: {error.strerror}")

    def write_the_owed(self) -> None:
        """Raises OSError."""
        for scope in list(self._unwritten):
            write_best(self._out, self._writer, scope)
            self._unwritten.discard(scope)


def warnings_about(task: Task, sandbox_gaps: tuple[str, ...], task_warnings: tuple[str, ...]) -> list[str]:
    gaps = [f"the sandbox is incomplete here: {gap}" for gap in sandbox_gaps]
    return [f"warning: {text}" for text in (*gaps, *task_warnings, *[CAVEAT] * bool(forward_of(task)))]
