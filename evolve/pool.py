"""The agents that a command works with: those in the configuration, as it changes, or else one of its own."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar

from device_agents.records import Device, InfrastructureError, InputError
from evolve.agent_client import AgentAway, AgentLost, AgentRefused, Remote
from evolve.config import AgentConfig, Config, load_config
from evolve.member import Listed, Local, Loss, Member
from evolve.seats import Need, NoAgent, Seat, Seats

T = TypeVar("T")

_TRIES = 3
_MOST_DEATHS = 3
_MOST_ABORTS = 30
_LONGEST_S = 7200.0  # for an agent that still answers renewals, but is stuck
_REREAD_S = 1.0


class KillsAgents(InfrastructureError):
    """Agents keep dying under this piece of work, even when they have no other."""


def is_wanted(device: Device, wanted: str | None) -> bool:
    """`wanted` is a back end, such as "cuda" or "cuda:1", or a part of the device's name."""
    text = (wanted or "").strip().lower()
    return text in (device.backend, f"{device.backend}:{device.index}") or text in device.kind.lower()


class Pool:
    """An async context manager. Entering it fails unless at least one agent answers."""

    def __init__(self, config: Config, say: Callable[[str], None]) -> None:
        self._config, self._say = config, say
        self._members: dict[AgentConfig | None, Member] = {}
        self._tasks: dict[Member | None, asyncio.Task[None]] = {}
        self._seats = Seats()
        self._losses: dict[str, list[Loss]] = {}
        self._change = asyncio.Event()
        self.on_change: Callable[[], None] = lambda: None

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks.values():
            task.cancel()
        try:
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        finally:
            for member in self._members.values():
                member.close()

    async def _start(self) -> None:
        for entry in self._config.agents:
            self._members[entry] = Listed(entry, self._config.lease, self._say, self._changed)
        if not self._members:
            self._members[None] = Local(self._config, self._say, self._changed)
        answers = await asyncio.gather(*(each.connect() for each in self._members.values()), return_exceptions=True)
        failures = [answer for answer in answers if answer]
        for failure in failures:
            if not isinstance(failure, InfrastructureError):
                raise failure
        if len(failures) == len(answers) and not any(isinstance(failure, AgentAway) for failure in failures):
            raise InfrastructureError("; ".join(map(str, failures)))
        if not failures and not self.devices:
            kinds = dict.fromkeys(d.kind for each in self._members.values() if each.roster for d in each.roster.devices)
            raise InputError(f'no agent has the device "{self._config.device}"; they have {"; ".join(kinds)}')
        for failure in failures:
            self._say(f"warning: {failure}; it may join later")
        self._tasks = {member: asyncio.create_task(member.watch()) for member in self._members.values()}
        if self._config.file:
            self._tasks[None] = asyncio.create_task(self._follow_the_file())

    async def _follow_the_file(self) -> None:
        """A change counts once it has stood for a moment, since editors save in steps."""
        assert self._config.file is not None
        applied = seen = None
        complaint = ""
        while True:
            await asyncio.sleep(_REREAD_S)
            before, seen = seen, None
            with contextlib.suppress(OSError):
                seen = self._config.file.read_bytes()
            if seen is not None and seen == before != applied:
                try:
                    self._list(load_config(self._config.file).agents)
                    applied, complaint = seen, ""
                except InputError as error:  # it is read again, since a token's file may yet appear
                    if str(error) != complaint:
                        complaint = str(error)
                        self._say(f"warning: the agents stay as they were: {error}")
            for entry, member in list(self._members.items()):
                if member.leaving and not self._seats.in_use(member):
                    self._tasks.pop(member).cancel()
                    self._members.pop(entry).close()
                    self._say(f"{member.label} has left")
                    self._changed()

    def _list(self, entries: tuple[AgentConfig, ...]) -> None:
        new = {e: Listed(e, self._config.lease, self._say, self._changed) for e in entries if e not in self._members}
        for member in new.values():
            member.new_client().close()
        for entry, member in new.items():
            self._members[entry], member.gets_grace = member, True
            self._tasks[member] = asyncio.create_task(member.watch())
        for known, each in self._members.items():
            each.leaving = known is not None and known not in entries
        self._changed()

    def _changed(self) -> None:
        known = {(seat.member, seat.index): seat for seat in self._seats.all}
        self._seats.all = [
            seat if (seat := known.get((member, index))) and seat.device is device else Seat(member, index, device)
            for entry, member in self._members.items()
            for index, device in enumerate(member.roster.devices if member.roster else ())
            if entry is None or is_wanted(device, self._config.device)
        ]
        self._seats.dispatch()
        self._change.set()
        self.on_change()

    @property
    def devices(self) -> list[tuple[str, Device]]:
        """Each device that has been seen, with its agent's label, in the configuration's order."""
        return [(seat.member.label, seat.device) for seat in self._seats.all if not seat.member.leaving]

    def software_on(self, kind: str) -> list[dict[str, str]]:
        """Of each device of that kind whose agent is answering."""
        return [seat.device.software for seat in self._seats.all if seat.device.kind == kind and seat.member.up]

    @property
    def absent(self) -> list[str]:
        return [member.label for member in self._members.values() if not member.up and not member.leaving]

    def shorten_turns(self, seconds: float) -> None:
        """Let tasks that wait for a device displace a loaded one after this long."""
        self._seats.turn_s = min(self._seats.turn_s, seconds)

    @property
    def expects_more(self) -> bool:
        """Whether a listed agent has yet to say what it has."""
        return any(not (each.roster or each.given_up or each.leaving) for each in self._members.values())

    def capacity(self, need: Need) -> int:
        """How many jobs of this sort can be under way just now."""
        return sum(seat.capacity for seat in self._seats.serving(need))

    @property
    def device_s(self) -> float:
        return self._seats.device_s

    def overlap(self, need: Need) -> int:
        """How many such jobs one device has under way at once."""
        return max((seat.capacity for seat in self._seats.serving(need)), default=1)

    def expects(self, need: Need) -> bool:
        """Whether some agent that suits is there, or may yet come."""
        members = [seat.member for seat in self._seats.all if seat.suits(need)]
        return self.expects_more or any(not member.given_up and not member.leaving for member in members)

    def require_members(self) -> None:
        """Raises if every agent has refused us."""
        if self._members and all(member.given_up for member in self._members.values()):
            raise AgentRefused("; ".join(str(member.refusal) for member in self._members.values()))

    async def wait_until(self, condition: Callable[[], object], patience_s: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                while not condition():
                    self.require_members()
                    self._change.clear()
                    await self._change.wait()
        return bool(condition())

    async def ask(
        self, need: Need, request: Callable[[Remote], Awaitable[T]], patience_s: float | None = 0, subject: str = ""
    ) -> T:
        """Put a request to a device that suits, and to another if it fails through no fault of the request's.

        Raises NoAgent if none is serving for `patience_s`. Work under which an agent died runs alone from then on, and
        after three deaths raises KillsAgents. `subject` names it, so that the count holds from one call to the next.
        """
        losses, failed_on = self._losses.pop(subject, []), set[Member]()
        faults = aborts = 0
        longest_s = max(_LONGEST_S, 10 * self._config.judge.timeout)
        while True:
            deaths = sum(not loss.only_the_link for loss in losses)
            if deaths >= _MOST_DEATHS:
                raise KillsAgents(f"{deaths} agents in a row died while they had this work")
            if len(losses) >= 2 * _MOST_DEATHS:
                raise InfrastructureError(f"agents fell silent {len(losses)} times while they had this work")
            alone = deaths > 0 or len(losses) > 1
            try:
                async with self._seats.take(need, alone, avoiding=failed_on) as seat:
                    member = seat.member
                    # A suspect is not blamed for an agent that was gone before it arrived.
                    if (alone and not await member.renew()) or not member.up:
                        continue
                    try:
                        return await member.call(seat.index, request, longest_s)
                    except AgentLost:
                        losses += [member.loss] if member.loss else []
                    except AgentAway:
                        if (aborts := aborts + 1) >= _MOST_ABORTS:
                            raise
                        await asyncio.sleep(0.5)  # by then a renewal has said whether it will take the next
                    except InfrastructureError as error:
                        if (faults := faults + 1) >= _TRIES:
                            raise
                        seat.resting_until = time.monotonic() + self._config.lease
                        self._say(f"{error}; trying again")
                    failed_on.add(member)
            except NoAgent:
                if patience_s == 0 or not await self.wait_until(lambda: self.capacity(need), patience_s):
                    if subject and losses:
                        self._losses[subject] = losses
                    raise
