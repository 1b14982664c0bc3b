"""What becomes of a candidate whose judging failed through an agent's fault, or seemed to."""

import asyncio
import time
from collections.abc import Callable

from archive.store import Store
from device_agents.records import InfrastructureError
from evolve.contest import Contest
from evolve.pool import KillsAgents

_MOST_FAULTS = 3
_RESTART_LEASES = 4
_DOUBT_LEASES = 30  # after the control has failed, in which deaths may still be that fault's
_PATIENCE_LEASES = 120  # with agents that fail at everything


class Faults:
    """For one search. `in_a_row` counts the candidates that have been put aside since the last verdict."""

    def __init__(
        self, store: Store, contest: Contest, language: str, lease_s: float, say: Callable[[str], None]
    ) -> None:
        self._store, self._contest, self._language, self._lease_s, self._say = store, contest, language, lease_s, say
        self.in_a_row = 0
        self._cleared: set[str] = set()
        self._unwell_since: float | None = None
        self._doubted_until = 0.0

    def note_verdict(self, id: str) -> None:
        self.in_a_row, self._unwell_since = 0, None
        self._cleared.discard(id)

    async def may_try_again(self, id: str, error: InfrastructureError) -> bool:
        """A candidate is put aside only if it fails while a kernel that is known to be right does not."""
        kills = isinstance(error, KillsAgents)
        if not await self._contest.agents_are_well(self._language, _RESTART_LEASES * self._lease_s if kills else 0.0):
            if self._unwell_since is None:
                self._unwell_since = time.monotonic()
                self._say(f"warning: {error}; waiting for that to pass")
            if time.monotonic() > self._unwell_since + _PATIENCE_LEASES * self._lease_s:
                raise error
            self._cleared.discard(id)
            self._doubted_until = time.monotonic() + _DOUBT_LEASES * self._lease_s
            await asyncio.sleep(self._lease_s / 3)
        elif id in self._cleared or (kills and time.monotonic() > self._doubted_until):
            self.in_a_row += not kills
            if self.in_a_row >= _MOST_FAULTS:  # so many in a row are not the candidates' doing
                raise error
            self._store.set_aside(id, str(error), for_good=kills)
            self._say(f"warning: {id} is {'quarantined' if kills else 'set aside'}, unjudged: {error}")
            return False
        else:
            self._cleared.add(id)  # the fault may have passed only just now
        return True
