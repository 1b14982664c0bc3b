"""What a forecaster is shown, and what it says."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from archive.descriptors.figures import MEASURED
from archive.records import Attempt
from device_agents.languages import LANGUAGES
from device_agents.records import Depth, Measurement, Problem
from surrogate.bins import BINS

EXAMPLES = 6  # in one prompt
_RESOURCES = ("registers", "shared_bytes", "spills", "occupancy")
_MOST_LINES = 20
_TIMING_ON_A_PROCESSOR = (
    "timing: a steady loop, with threads awake, nothing flushed, inputs just rewritten in place, and each output from "
    "PyTorch's ordinary allocator"
)
_TIMING_ON_A_CARD = "timing: the cache is flushed before each batch of calls"


@dataclass(frozen=True)
class Setting:
    """A task on a kind of device. Speeds are compared only within one. The other fields are words for a prompt."""

    task: str
    device: str
    hardware: tuple[str, ...] = field(default=(), compare=False)
    reference: str = field(default="", compare=False)
    tensors: tuple[str, ...] = field(default=(), compare=False)
    roofline_ms: float | None = field(default=None, compare=False)
    guidance: str = field(default="", compare=False)  # what a kernel's author is told of its language

    @classmethod
    def of(cls, problem: Problem) -> "Setting":
        device, info = problem.device, problem.info
        units = "threads" if device.backend == "cpu" else "multiprocessors"
        hardware = [f"{device.name}, instruction set {device.isa}, {device.cores} {units}"]
        if device.bandwidth_gb_s:
            hardware.append(f"bandwidth of main memory: {device.bandwidth_gb_s} GB/s")
        if device.peak_gflop_s:
            hardware.append(f"PyTorch's best rate on a matrix product: {device.peak_gflop_s} GFLOP/s")
        hardware.append(_TIMING_ON_A_PROCESSOR if device.backend == "cpu" else _TIMING_ON_A_CARD)
        hardware += [f"{name}: {value}" for name, value in device.details.items()]
        specs = (*info.inputs[:_MOST_LINES], *info.weights[:_MOST_LINES])
        tensors = tuple(f"{spec.name}: {spec.dtype} {list(spec.shape)}" for spec in specs)
        guidance = LANGUAGES[problem.language].guidance if problem.language in LANGUAGES else ""
        task = problem.task
        return cls(task.id, device.kind, tuple(hardware), task.shown, tensors, info.roofline_ms, guidance)


def resources_of(m: Measurement | None) -> tuple[tuple[str, float], ...]:
    """What the compiler says that its kernels use."""
    figures = ((name, MEASURED[name](m)) for name in _RESOURCES) if m else ()
    return tuple((name, value) for name, value in figures if value is not None)


@dataclass(frozen=True)
class Kernel:
    """A candidate. Once measured it has a `speed`, on any scale that its setting shares, or else a `failure`."""

    source: str
    speed: float | None = None
    failure: str = ""
    latency_ms: float | None = None
    resources: tuple[tuple[str, float], ...] = ()
    rough: bool = False  # its speed is from a screen
    id: str = ""

    @classmethod
    def of(cls, attempt: Attempt) -> "Kernel":
        m = attempt.measurement
        failure = "" if m.accepted else m.reason.value
        rough = m.depth is Depth.SCREEN
        return cls(attempt.source, m.fitness, failure, m.latency_ms, resources_of(m), rough, attempt.id)

    @property
    def unmeasured(self) -> "Kernel":
        return Kernel(self.source, resources=self.resources, id=self.id)


@dataclass(frozen=True)
class Case:
    """How much faster than the measured `anchor` is `candidate`? `examples` are the measured kernels most like it."""

    setting: Setting
    anchor: Kernel
    candidate: Kernel
    examples: tuple[Kernel, ...] = ()


@dataclass(frozen=True)
class Forecast:
    """`failure` is the chance of rejection. `probabilities` are over `BINS`, given acceptance, and add up to 1.

    A forecaster that sees more finely than the bins also gives the `centre` and `spread` of the speed-up's logarithm.
    """

    probabilities: tuple[float, ...]
    failure: float = 0.0
    centre: float | None = None
    spread: float | None = None

    @property
    def expected(self) -> float:
        """The speed-up to rank by, with a failure counted as none."""
        by_bins = sum(p * math.log(bin.typical) for p, bin in zip(self.probabilities, BINS, strict=True))
        return (1 - self.failure) * math.exp(by_bins if self.centre is None else self.centre)

    @property
    def confidence(self) -> float:
        return confidence_of(self.probabilities)


def confidence_of(chances: Sequence[float]) -> float:
    """One minus their entropy, as a share of its most: 0 for an even spread, and 1 for certainty."""
    return max(0.0, 1 + sum(p * math.log(p) for p in chances if p > 0) / math.log(len(chances)))


@dataclass(frozen=True)
class Labelled:
    """A case with its answer. `speedup` is over the anchor, and None for a failure.

    Cases of one `pool` compete for the device. `recorded` has the forecasts made before it was measured, by forecaster.
    """

    case: Case
    speedup: float | None
    pool: str = ""
    recorded: Mapping[str, Forecast] = field(default_factory=dict)
