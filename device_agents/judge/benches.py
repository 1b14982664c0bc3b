"""The benches that are open on one device: one for each task in use, and a few that were."""

import collections
import contextlib
import threading
from collections.abc import Iterator

from device_agents.judge.bench import Bench, TaskTooBig
from device_agents.judge.workshop import Workshop
from device_agents.records import Task

_KEPT_IDLE = 4


class Benches:
    def __init__(self, workshop: Workshop) -> None:
        self._workshop, self._kept = workshop, _KEPT_IDLE
        self._open: dict[str, Bench] = {}  # the latest used come last
        self._users: collections.Counter[Bench] = collections.Counter()
        self._lock, self._opening = threading.Lock(), threading.Lock()

    @contextlib.contextmanager
    def use(self, task: Task) -> Iterator[Bench]:
        bench = self._take(task)
        try:
            yield bench
        finally:
            self._leave(bench)
            self.close_idle(keep=self._kept)

    def keep_room_for(self, count: int) -> None:
        """One candidate visits this many, and opening one again would cost a run of torch.compile."""
        self._kept = max(self._kept, count + 1)

    def _take(self, task: Task) -> Bench:
        with self._opening:
            with self._lock:
                bench = self._open.pop(task.id, None)
                if bench and not bench.broken:
                    return self._enter(bench)
                unused = bench if bench and not self._users[bench] else None
            if unused:
                unused.close()
            try:
                bench = Bench(self._workshop, task)
            except TaskTooBig:
                if self._workshop.backend.HOST_MEMORY or not self._open:
                    raise
                self.close_idle()  # they may hold what the card lacks
                bench = Bench(self._workshop, task)
            with self._lock:
                return self._enter(bench)

    def _enter(self, bench: Bench) -> Bench:
        self._open[bench.task.id] = bench
        self._users[bench] += 1
        return bench

    def _leave(self, bench: Bench) -> None:
        with self._lock:
            self._users -= collections.Counter([bench])
            replaced = bench not in self._open.values() and not self._users[bench]
        if replaced:
            bench.close()

    def replace_spoilt(self) -> bool:
        """End each process that has lost its hold on the card. Returns whether there was one."""
        with self._lock:
            benches = collections.Counter(self._open.values())
            self._users += benches
        try:
            return sum(bench.replace_spoilt() for bench in benches) > 0
        finally:
            for bench in benches:
                self._leave(bench)

    def close_idle(self, keep: int = 0) -> None:
        with self._lock:
            idle = [key for key, bench in self._open.items() if not self._users[bench]]
            surplus = [self._open.pop(key) for key in idle[: max(len(idle) - keep, 0)]]
        for bench in surplus:
            bench.close()

    def close(self) -> None:
        for bench in list(self._open.values()):
            bench.close()
