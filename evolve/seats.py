"""Which piece of work goes to which device, and in what order."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field

from device_agents.languages import languages_in, offered_by
from device_agents.records import Device, InfrastructureError, Task
from evolve.member import Member

_WARM_TASKS = 3  # an agent keeps about this many loaded


class NoAgent(InfrastructureError):
    """No device that could do this work is serving just now."""


@dataclass(frozen=True)
class Need:
    """A kind of device, with these languages, on behalf of a task."""

    kind: str
    languages: frozenset[str] = frozenset()
    task: str = ""

    @classmethod
    def to_run(cls, sources: Iterable[str], task: Task, kind: str) -> "Need":
        return cls(kind, frozenset(name for source in sources for name in languages_in(source)), task.id)


def accepted_by(device: Device) -> frozenset[str]:
    """The languages that it runs, and Triton wherever it is installed, since an interpreter can check that."""
    installed = {tool.language for tool in device.toolchains if tool.version}
    return frozenset(offered_by(device)) | (installed & {"triton"})


@dataclass(eq=False)
class Seat:
    """One device of one agent. It holds a few jobs, so that one builds while another is timed."""

    member: Member
    index: int
    device: Device
    busy: int = 0
    counted_until: float = 0.0  # of the time for which it has been busy
    resting_until: float = 0.0  # after a fault, others are preferred
    warm: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.languages = accepted_by(self.device)
        self.capacity = 2 if self.device.cores <= 4 else 3

    def suits(self, need: Need) -> bool:
        return need.kind == self.device.kind and need.languages <= self.languages

    def displaces(self, need: Need) -> bool:
        return need.task not in self.warm and len(self.warm) >= _WARM_TASKS

    @property
    def serving(self) -> bool:
        return self.member.up and not self.member.leaving and not self.member.away[self.index]


@dataclass(eq=False)
class _Request:
    need: Need
    alone: bool
    avoiding: frozenset[Member]
    granted: asyncio.Future[Seat]


class Seats:
    """A free seat goes to the task that has had the least time on its kind of device."""

    def __init__(self) -> None:
        self.all: list[Seat] = []
        self.turn_s = 60.0  # how far behind a task must be to displace a loaded one, whose baselines are slow to start
        self.device_s = 0.0  # for which a seat has held any work, added up over seats
        self._waiting: list[_Request] = []
        self._used_s: dict[tuple[str, str], float] = collections.defaultdict(float)
        self._holding: collections.Counter[tuple[str, str]] = collections.Counter()
        self._held: collections.Counter[Member] = collections.Counter()
        self._freed = asyncio.Event()

    def serving(self, need: Need) -> list[Seat]:
        return [seat for seat in self.all if seat.suits(need) and seat.serving]

    def in_use(self, member: Member) -> bool:
        return self._held[member] > 0

    @contextlib.asynccontextmanager
    async def take(self, need: Need, alone: bool = False, avoiding: Iterable[Member] = ()) -> AsyncIterator[Seat]:
        """Wait for a seat; with `alone`, until its agent has no other work of ours. Raises NoAgent."""
        request = _Request(need, alone, frozenset(avoiding), asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self.dispatch()
        started = None
        try:
            seat = await request.granted
            while alone and self._held[seat.member] > 1:
                self._freed.clear()
                await self._freed.wait()
            started = time.monotonic()
            yield seat
        finally:
            if request in self._waiting:
                self._waiting.remove(request)
            elif not request.granted.cancelled() and not request.granted.exception():
                self._release(request, time.monotonic() - started if started else 0.0)

    def _release(self, request: _Request, seconds: float) -> None:
        seat, owner = request.granted.result(), (request.need.task, request.need.kind)
        seat.busy -= 1
        now = time.monotonic()
        self.device_s, seat.counted_until = self.device_s + now - seat.counted_until, now
        seat.member.cordoned &= not request.alone
        self._held[seat.member] -= 1
        self._holding[owner] -= 1
        self._used_s[owner] += seconds
        self._freed.set()
        self.dispatch()

    def dispatch(self) -> None:
        """Call this whenever a seat may have come or gone."""
        self._waiting = [request for request in self._waiting if not request.granted.done()]
        able = {need: self.serving(need) for need in {request.need for request in self._waiting}}
        for request in [request for request in self._waiting if not able[request.need]]:
            self._waiting.remove(request)
            request.granted.set_exception(NoAgent(f"no agent with {request.need.kind} is taking work"))
        while self._waiting:
            wishes = {(request.need, request.avoiding) for request in self._waiting}
            best = {(need, avoiding): self._best_seat(need, avoiding, able[need]) for need, avoiding in wishes}
            offers = [(request, seat) for request in self._waiting if (seat := best[request.need, request.avoiding])]
            if not offers:
                return
            self._grant(*min(offers, key=lambda offer: self._claim(offer[0].need, offer[1])))

    @staticmethod
    def _best_seat(need: Need, avoiding: frozenset[Member], seats: list[Seat]) -> Seat | None:
        now, seats = time.monotonic(), [seat for seat in seats if seat.member not in avoiding] or seats
        rested = [seat for seat in seats if seat.resting_until <= now] or seats
        free = [seat for seat in rested if seat.busy < seat.capacity and not seat.member.cordoned]
        return min(free, key=lambda seat: (seat.displaces(need), seat.busy, need.task not in seat.warm), default=None)

    def _claim(self, need: Need, seat: Seat) -> tuple[float, int]:
        owner = (need.task, need.kind)
        return self._used_s[owner] + seat.displaces(need) * self.turn_s, self._holding[owner]

    def _grant(self, request: _Request, seat: Seat) -> None:
        task = request.need.task
        self._waiting.remove(request)
        seat.counted_until = seat.counted_until if seat.busy else time.monotonic()
        seat.busy += 1
        seat.warm = [*(other for other in seat.warm if other != task), task][-_WARM_TASKS:]
        seat.member.cordoned |= request.alone
        self._held[seat.member] += 1
        self._holding[task, request.need.kind] += 1
        request.granted.set_result(seat)
