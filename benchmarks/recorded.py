"""Recorded timings of a tunable kernel: a CSV file with a column for each parameter, then `status` and `time_ms`."""

import math
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from device_agents.records import InputError
from mutators.space import Point, Space


@dataclass(frozen=True)
class Recording:
    """A point that is not listed breaks the kernel's constraints. One that failed has None for its time."""

    space: Space
    times_ms: dict[Point, float | None]
    optimum_ms: float


def read_recording(path: Path) -> Recording:
    """The file may be compressed."""
    try:
        table = pd.read_csv(path).rename(columns=str.strip)
        worked = table.pop("status").astype(str).str.strip().str.lower() == "ok"
        times = [float(ms) if ok else None for ms, ok in zip(table.pop("time_ms"), worked, strict=True)]
    except (OSError, EOFError, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a table of parameters, status and time_ms: {error}") from None
    measured = [ms for ms in times if ms is not None]
    if table.empty or not measured or not all(0 < ms < math.inf for ms in measured):
        raise InputError(f"{path} needs a parameter, a row whose status is ok, and a positive time in each such row")
    columns = {name: table[name].tolist() for name in table}
    times_ms = dict(zip(zip(*columns.values(), strict=True), times, strict=True))
    choices = {name: sorted(set(values)) for name, values in columns.items()}
    return Recording(
        Space(choices, times_ms.__contains__, math.prod(map(len, choices.values()))), times_ms, min(measured)
    )
