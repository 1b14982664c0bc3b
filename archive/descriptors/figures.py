"""The numbers that an axis can be cut from: read from a candidate's source, or from its measurement."""

import math
from collections.abc import Callable
from typing import Any

from archive.descriptors.counting import declared_parameters, logical_lines
from device_agents.records import Measurement

PARAMETER, COUNTER = "params.", "counters."


def _number(value: object) -> float | None:
    """Evidence and parameters come from a candidate, so they may hold anything."""
    return value if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)) else None


def _over_kernels(worst: Callable[[list[float]], float], key: str, kernels: Any) -> float | None:
    records = kernels.values() if isinstance(kernels, dict) else kernels if isinstance(kernels, list) else ()
    values = [value for each in records if isinstance(each, dict) and (value := _number(each.get(key))) is not None]
    return worst(values) if values else None


MEASURED: dict[str, Callable[[Measurement], float | None]] = {
    "latency_ms": lambda m: m.latency_ms,
    "roofline_share": lambda m: m.roofline_share,
    "launches": lambda m: _number(m.evidence.get("launches")),
    "registers": lambda m: _over_kernels(max, "registers", m.evidence.get("kernels")),
    "shared_bytes": lambda m: _over_kernels(max, "shared_bytes", m.evidence.get("kernels")),
    "spills": lambda m: _over_kernels(max, "spills", m.evidence.get("kernels")),
    "occupancy": lambda m: _over_kernels(min, "occupancy", m.evidence.get("kernels")),
}


def is_measured(name: str) -> bool:
    return name in MEASURED or name.startswith(COUNTER)


def figure(name: str, source: str, measurement: Measurement | None) -> float | None:
    """None if the candidate or its measurement lacks it. A counter is summed over the kernels."""
    if name == "lines":
        return logical_lines(source)
    if name.startswith(PARAMETER):
        return _number(declared_parameters(source).get(name.removeprefix(PARAMETER)))
    if measurement is None:
        return None
    if name.startswith(COUNTER):
        return _over_kernels(sum, name.removeprefix(COUNTER), measurement.evidence.get("counters"))
    return MEASURED[name](measurement)
