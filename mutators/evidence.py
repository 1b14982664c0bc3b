"""Read a measurement's evidence, which may come from an older agent or hold anything. What is absent or odd is zero."""

from typing import Any, NamedTuple

from device_agents.languages import one_line
from device_agents.records import Measurement, Problem


class Spot(NamedTuple):
    """A hot place in C++. `share` is of all work; the counts are of instructions in its hottest code."""

    share: float
    line: int
    arithmetic: int
    shuffles: int
    accesses: int
    spills: int
    text: str
    calls: str
    remark: str


def number(value: object) -> float:
    return float(value) if isinstance(value, int | float) and 1e-12 < value < 1e18 else 0.0


def _table(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _tables(value: object) -> list[dict[Any, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list | tuple) else []


def _words(value: object, limit: int = 100) -> str:
    return one_line(value.replace("`", "'"), limit) if isinstance(value, str) else ""


def _share(value: object) -> float:
    return min(number(value), 1.0)


def _shares(value: object) -> dict[str, float]:
    shares = {_words(name, 60): _share(share) for name, share in _table(value).items()}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _spot(item: dict[Any, Any]) -> Spot:
    readers: dict[type, Any] = {float: _share, int: lambda value: int(number(value)), str: _words}
    return Spot._make(readers[kind](item.get(name)) for name, kind in Spot.__annotations__.items())


class Evidence:
    """`own` and `library` give shares of a call's time by name, the largest first, and `other` is the rest."""

    def __init__(self, problem: Problem, measurement: Measurement) -> None:
        self.device, self.info, self.has_own_kernel = problem.device, problem.info, measurement.own_kernel
        self.latency_ms, self.roofline_share = number(measurement.latency_ms), number(measurement.roofline_share)
        self._all = _table(measurement.evidence)
        self._profile = _table(self._all.get("profile"))
        self.launches = int(number(self._all.get("launches")))
        self.own, self.library = _shares(self._profile.get("own")), _shares(self._profile.get("library"))
        self.other = _share(self._profile.get("other"))

    @property
    def compute_bound(self) -> bool:
        """Whether the roofline is set by arithmetic, and not by bytes."""
        peak, bandwidth = number(self.device.peak_gflop_s), number(self.device.bandwidth_gb_s)
        if not peak:
            return False
        arithmetic_ms = self.info.flops / peak / 1e6
        if self.info.roofline_ms:  # it knows the bandwidth at this task's size
            return arithmetic_ms >= 0.98 * self.info.roofline_ms
        return bool(bandwidth) and arithmetic_ms > self.info.bytes_moved / bandwidth / 1e6

    def figure(self, name: str) -> float:
        return number(self._profile.get(name))

    def count(self, event: str) -> float:
        """A processor's hardware counter. perf may add a modifier to its name, as in `cycles:u`."""
        counters = _table(_table(self._all.get("counters")).get("the whole call"))
        return sum(number(value) for name, value in counters.items() if str(name).partition(":")[0] == event)

    def code(self, kind: str) -> float:
        """The share of the threads' work that was sampled in this kind of code."""
        return _share(_table(self._profile.get("code")).get(kind))

    def spots(self, kind: str) -> list[Spot]:
        """The hottest first."""
        found = [_spot(item) for item in _tables(self._profile.get("spots")) if item.get("kind") == kind]
        return sorted(found, reverse=True)

    def main_kernel(self) -> tuple[str, dict[str, Any], dict[str, float]]:
        """The name, resources and counters of the own kernel that takes longest. Empty if that cannot be told."""
        kernels = {_words(item.get("name"), 60): item for item in _tables(self._all.get("kernels"))}
        counted = {
            _words(name, 60).partition("(")[0]: {_words(key): number(value) for key, value in _table(found).items()}
            for name, found in _table(self._all.get("counters")).items()
        }
        times = {
            name: value
            for name in kernels
            for key, value in counted.get(name, {}).items()
            if key.startswith(("gpu__time_duration", "Time", "GpuTime"))
        }
        ranked = [*sorted(times, key=times.__getitem__, reverse=True), *(name for name in self.own if name in kernels)]
        name = next(iter(ranked or (kernels if len(kernels) == 1 else ())), "")
        return name, kernels.get(name, {}), counted.get(name, {})
