"""Notice that a compiler, a driver or a library was replaced under a live agent, and open the devices again."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from device_agents.daemon.station import WatchedStation, one_plain_line

if TYPE_CHECKING:
    from device_agents.judge.judge import Judge
    from device_agents.service import Service

SETTLE_S = 5.0  # an upgrade replaces many files, one by one
_RETRY_S = 30.0
_Stamps = dict[str, tuple[int, int, int] | None]
_log = logging.getLogger(__name__)


def _stamps(files: Iterable[str]) -> _Stamps:
    found: _Stamps = dict.fromkeys(files)
    for file in found:
        try:
            facts = os.stat(file)
        except OSError:
            continue
        found[file] = facts.st_ino, facts.st_size, facts.st_mtime_ns
    return found


class Upgrades:
    """A file stays watched after it has gone, so that a toolchain which comes back is noticed too."""

    def __init__(self, judges: Sequence["Judge"]) -> None:
        self._known = _stamps(file for judge in judges for file in judge.software_files)
        self._why = ""

    def pending(self) -> str:
        """Why the judges are out of date, or nothing. It costs one `stat` a file."""
        known = self._known
        if not self._why:
            changed = next((file for file, stamp in _stamps(known).items() if stamp != known[file]), None)
            if changed and known is self._known:
                self._why = f"{changed} has changed, so it is opening its devices again"
        return self._why

    def follow(
        self, service: "Service", stations: Sequence[WatchedStation], reopen: Callable[[], Sequence["Judge"]]
    ) -> None:
        """For ever. The new instance is presented with no work in hand, since coordinators count that as lost."""
        while True:
            time.sleep(SETTLE_S / 5)
            if not self._why:
                continue
            before = _stamps(self._known)
            time.sleep(SETTLE_S)
            if service.in_hand or _stamps(before) != before:
                continue
            try:
                judges = reopen()
            except Exception as error:  # half an upgrade, or a driver that needs a reboot
                self._why = one_plain_line(f"its software has changed, and does not start: {error}")
                time.sleep(_RETRY_S)
                continue
            old = [station.replace_judge(judge) for station, judge in zip(stations, judges, strict=True)]
            self._known = _stamps(file for judge in judges for file in judge.software_files) | before
            service.present_as_new()
            self._why = ""
            for station, judge in zip(stations, old, strict=True):
                station.look()
                judge.close()
                software = station.judge.specification.software
                _log.info("%s now has %s", station.name, "; ".join(f"{k}: {v}" for k, v in software.items()))
