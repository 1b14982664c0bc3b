"""A worker's look at its own candidate, after the timing: a few more calls, which are watched and sampled."""

import contextlib
from collections.abc import Callable
from resource import RUSAGE_SELF, getrusage
from time import perf_counter_ns
from typing import Any

from device_agents.devices import Backend
from device_agents.judge import hot_spots, sampler
from device_agents.judge.breakdown import Breakdown

_SAMPLED_NS, _WATCHED_NS = 20e6, 5e6  # for how long a short call is repeated
_SAMPLES = 300  # of each thread
_MOST_WATCHED, _MOST_SAMPLED = 5, 4000  # calls


class Profile:
    """Making one runs the calls, and wants the device alone. `report` does not."""

    def __init__(self, call: Callable[[], object], backend: Backend, latency_ms: float) -> None:
        self._call, self._backend, self._latency_ns = call, backend, max(latency_ms * 1e6, 1e3)
        self._threads: list[sampler.Thread] = []
        self._watched: list[Breakdown] = []
        self._page_faults: float | None = None
        if self._latency_ns > _SAMPLED_NS:  # one call must do for all, and watching adds little to it
            self._sample(self._watch, 1)
            return
        call()  # caches and threads have gone cold
        watched = max(min(round(_WATCHED_NS / self._latency_ns), _MOST_WATCHED), 1)
        self._sample(call, min(round(_SAMPLED_NS / self._latency_ns), _MOST_SAMPLED))
        for _ in range(watched):
            self._watch()

    def _watch(self) -> None:
        self._watched.append(Breakdown(self._backend.TORCH_DEVICE, self._backend.synchronize))
        with self._watched[-1].watching():
            self._call()

    def _sample(self, call: Callable[[], object], calls: int) -> None:
        if not self._backend.HOST_MEMORY:
            call()
            return
        with sampler.sampled(int(max(self._latency_ns * calls, _SAMPLED_NS) / _SAMPLES)) as self._threads:
            before, made, until_ns = getrusage(RUSAGE_SELF).ru_minflt, 0, perf_counter_ns() + _SAMPLED_NS
            # A latency that was taken beside a busy neighbour asks for too few calls to be sampled.
            while made < calls or (made < _MOST_SAMPLED and perf_counter_ns() < until_ns):
                made += 1
                started = perf_counter_ns()
                call()
                self._latency_ns = min(self._latency_ns, perf_counter_ns() - started)
            self._page_faults = (getrusage(RUSAGE_SELF).ru_minflt - before) / made

    def report(self, scratch: str) -> dict[str, Any]:
        quickest = min(self._watched, key=lambda each: each.total_ns)
        found = {"launches": quickest.launches, "page_faults": self._page_faults} | quickest.shares(self._latency_ns)
        with contextlib.suppress(OSError):
            found |= hot_spots.summary(self._threads, scratch) if self._threads else {}
        return found
