"""Tune on recorded timings. The tuner is given the listed points, and learns a timing only by paying for it."""

import os
import random
from collections.abc import Iterator, Sequence

from device_agents.records import InputError
from evolve.recordings import Recording, prior_for, read_recording
from evolve.traces import Step, Trace
from evolve.tuner import PointTuner, Speeds
from mutators.space import Point


class ReplayDevice:
    """Answers for one point at a time, and keeps the bill. `space` holds no status and no time."""

    def __init__(self, recording: Recording) -> None:
        self.space = recording.space
        self.paid: list[Step] = []
        self._times_ms = recording.times_ms

    def measure(self, point: Point) -> float | None:
        """Milliseconds, or None for a failure, which costs as much as a success."""
        time_ms = self._times_ms[point]
        self.paid.append(Step(dict(zip(self.space.choices, point, strict=True)), time_ms))
        return time_ms


def replay(
    file: str | os.PathLike[str], priors: Sequence[str | os.PathLike[str]], budget: int, seed: int, repeats: int
) -> Iterator[Trace]:
    """A trace for each repeat, of `budget` measurements or of every point if there are fewer.

    Raises InputError at once, before any trace, for a bad file or number.
    """
    for name, count in (("budget", budget), ("repeats", repeats)):
        if count < 1:
            raise InputError(f"{name} must be at least 1, not {count}")
    recording = read_recording(file)
    speeds = [prior_for(recording.space, read_recording(path, "prior")) for path in priors]
    for path, prior in zip(priors, speeds, strict=True):
        if _is_a_copy(prior, recording):
            raise InputError(
                f"prior {os.fspath(path)} holds the same timings as {recording.label}, and would reveal them unpaid; "
                "a prior must come from another device"
            )
    return (search(ReplayDevice(recording), speeds, budget, seed, repeat) for repeat in range(repeats))


def search(device: ReplayDevice, priors: Sequence[Speeds], budget: int, seed: int, repeat: int = 0) -> Trace:
    """One repeat. A longer budget gives the same trace, continued."""
    tuner = PointTuner(device.space, random.Random(f"{seed} {repeat}"), priors)
    while len(device.paid) < budget and (point := tuner.next()):
        time_ms = device.measure(point)
        tuner.observe(point, time_ms and 1 / time_ms)
    return Trace(device.paid)


def _is_a_copy(prior: Speeds, recording: Recording) -> bool:
    return all(prior.get(point) == (ms and 1 / ms) for point, ms in recording.times_ms.items())
