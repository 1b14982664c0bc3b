"""One device as the agent serves it: the queue of its work, and when it takes none."""

import contextlib
import dataclasses
import logging
import random
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from device_agents.daemon.hours import Hours
from device_agents.records import Device, InfrastructureError
from device_agents.sandbox import children

if TYPE_CHECKING:
    from device_agents.judge.judge import Judge

T = TypeVar("T")

AT_ONCE, IN_HAND = 8, 64  # requests that run on one device, and that run or wait for it
_log = logging.getLogger(__name__)


class Away(Exception):
    """The device takes no work just now, or dropped this piece."""


def one_plain_line(text: str, limit: int = 300) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text[:limit])


@dataclass(eq=False)
class _Ticket:
    ended: threading.Event
    dropped: str = ""


class Station:
    """`excuse` says why the device takes no work, if so. With `languages`, only those are offered."""

    def __init__(self, judge: "Judge", excuse: Callable[[], str] = str, languages: Collection[str] = ()) -> None:
        self.judge, self.languages, self.draining = judge, languages, False
        self._excuse = excuse
        self._tickets: list[_Ticket] = []
        self._changed = threading.Condition()
        self._measured: Device | None = None

    def away(self) -> str:
        return "draining" if self.draining else self._excuse()

    def device(self) -> Device:
        """It is measured once it is ours to use. Until then it goes without bandwidth and peak."""
        if self._measured is None:
            with contextlib.suppress(Away):  # no caller's deadline ends this, or an impatient one would never learn
                self._measured = self.carry_out(self.judge.device, threading.Event())
        return self._offer(self._measured or getattr(self.judge, "specification", None) or self.judge.device())

    def _offer(self, device: Device) -> Device:
        offered = (tool for tool in device.toolchains if not self.languages or tool.language in self.languages)
        return dataclasses.replace(device, toolchains=tuple(offered))

    def carry_out(self, work: Callable[[], T], ended: threading.Event) -> T:
        """Run `work` in its turn. Setting `ended` cancels it. Raises Away rather than give a doubtful result."""
        with self._turn(ended) as ticket, self._attended(ticket):
            children.cancelled.set(ended)
            return work()

    @contextlib.contextmanager
    def _attended(self, ticket: _Ticket) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def _turn(self, ended: threading.Event) -> Iterator[_Ticket]:
        ticket = _Ticket(ended)
        with self._changed:
            if self.away() or len(self._tickets) >= IN_HAND:
                raise Away(self.away() or f"the device already has {IN_HAND} requests in hand")
            self._tickets.append(ticket)
        try:
            with self._changed:
                while not (why := self.away()) and self._tickets.index(ticket) >= AT_ONCE and not ended.is_set():
                    self._changed.wait(0.25)
            if why or ticket.dropped:
                raise Away(why or ticket.dropped)
            if ended.is_set():
                raise children.Cancelled
            yield ticket
        finally:
            with self._changed:
                self._tickets.remove(ticket)
                self._changed.notify_all()


@dataclass(frozen=True)
class Manners:
    """When a device is left to others. After a neighbour has gone, it waits between one and two `quiet_s`."""

    give_way: bool = True
    hours: Hours | None = None
    look_every_s: float = 1.0  # with no work in hand, a fifth as often: a look may start the vendor's tool
    quiet_s: float = 30.0
    idle_s: float = 600.0
    first_retry_s: float = 5.0
    last_retry_s: float = 300.0


class WatchedStation(Station):
    """It gives way to neighbours, keeps hours, and rests while its device is faulty.

    `guard` encloses all its work. `hindrance` says why the whole agent cannot work, if so.
    """

    def __init__(
        self,
        judge: "Judge",
        manners: Manners,
        languages: Collection[str] = (),
        guard: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
        hindrance: Callable[[], str] = str,
    ) -> None:
        super().__init__(judge, lambda: self._ceded or one_plain_line(self.judge.fault), languages)
        self._manners, self._guard, self._hindrance = manners, guard, hindrance
        device = judge.specification
        self.name = "cpu" if device.backend == "cpu" else f"{device.backend}:{device.index}"
        self._ceded = self._neighbour = self._told = self._trouble = ""
        self._looking = threading.Lock()
        self._looked_at = self._quiet_until = self._retry_at = self._retry_s = 0.0
        self._last_used: float | None = time.monotonic()  # None once our processes have left the device
        self._stopped = threading.Event()
        self.look()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        """With its judge, which may not be the one that it was given."""
        self._stopped.set()
        self.judge.close()

    def replace_judge(self, judge: "Judge") -> "Judge":
        """Only while it has no work. Returns the old one."""
        old, self.judge, self._measured = self.judge, judge, None
        return old

    def device(self) -> Device:
        try:
            return super().device()
        except InfrastructureError as error:  # one bad card must not hide the others
            _log.warning("%s cannot be measured: %s", self.name, one_plain_line(str(error)))
            return self._offer(self.judge.specification)

    @contextlib.contextmanager
    def _attended(self, ticket: _Ticket) -> Iterator[None]:
        """A neighbour may be why work failed as well as why it was slow, so errors are dropped too."""
        with self._guard():
            try:
                self.look()
                if not ticket.dropped:
                    yield
                    self.look()
            except Exception:
                self.look()
                if not ticket.dropped:
                    raise
            finally:
                self._last_used = time.monotonic()
        if ticket.dropped:
            raise Away(ticket.dropped)

    def look(self) -> None:
        """See whether the device is ours to use, and drop the work in hand if it is not."""
        asked_at = time.monotonic()
        with self._looking:
            if self._looked_at > asked_at:  # another thread has looked since
                return
            started = time.monotonic()
            closed = self._manners.hours.closed() if self._manners.hours else ""
            closed = one_plain_line(self._hindrance()) or closed
            if self._manners.give_way and not closed and (others := self.judge.neighbours()):
                if not self._ceded or self._ceded != self._neighbour:
                    self._neighbour = one_plain_line(f"giving way to {', '.join(others)}")
                self._quiet_until = time.monotonic() + self._manners.quiet_s * random.uniform(1, 2)
            with self._changed:
                self._ceded = closed or (self._neighbour if time.monotonic() < self._quiet_until else "")
                for ticket in self._tickets if self._ceded else ():
                    ticket.dropped = self._ceded
                    ticket.ended.set()
            self._looked_at = started
            if (why := self._excuse()) != self._told:
                self._told = why
                _log.info("%s %s", self.name, f"takes no work: {why}" if why else "takes work again")

    def _watch(self) -> None:
        while not self._stopped.wait(self._manners.look_every_s):
            try:
                if self._tickets or time.monotonic() > self._looked_at + 5 * self._manners.look_every_s:
                    self.look()
                self._tend()
            except Exception as error:  # whatever a driver's tool does, the watch goes on
                if str(error) != self._trouble:
                    self._trouble = str(error)
                    _log.warning("%s cannot be watched: %s", self.name, one_plain_line(self._trouble))

    def _tend(self) -> None:
        """Between pieces of work: leave the device if it is not ours or not needed, and see if a faulty one is well."""
        manners, now = self._manners, time.monotonic()
        if self._tickets:
            return
        used = self._last_used
        if used is not None and (self._excuse() or (manners.give_way and now - used > manners.idle_s)):
            self._last_used = None
            self.judge.release()
        if not self.judge.fault:
            self._retry_s = 0.0
        elif not self._ceded and now >= self._retry_at:
            self._retry_s = min(2 * self._retry_s or manners.first_retry_s, manners.last_retry_s)
            try:
                self.judge.check_health()
            finally:
                self._retry_at = time.monotonic() + self._retry_s
