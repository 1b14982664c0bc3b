"""What the coordinator and the agents say to each other. Loads with the standard library alone."""

import ast
import dataclasses
import enum
import functools
import hashlib
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from device_agents import declarations, parsing
from device_agents.constants import with_constants
from device_agents.declarations import Harness, Workload

T = TypeVar("T")

MIN_GAIN = 1.02
"""Two processes that run the same kernel differ by up to about this much, so a smaller gain is no gain."""

YOUR_HARNESS = "your harness"


class InputError(Exception):
    """The user's task, candidate file, flag or configuration is at fault. The command exits 2."""


class InfrastructureError(Exception):
    """An agent, a toolchain, a model's server or the disk is at fault. The command exits 3."""


class Reason(enum.StrEnum):
    """The outcome of judging a candidate. Only `OK` is an acceptance."""

    OK = "ok"
    INVALID = "invalid"
    COMPILE_ERROR = "compile_error"
    RUNTIME_ERROR = "runtime_error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    WRONG_RESULT = "wrong_result"
    BAD_OUTPUT = "bad_output"
    INPUT_CHANGED = "input_changed"
    MEMORY_ERROR = "memory_error"
    NO_KERNEL = "no_kernel"
    FALSE_TIMING = "false_timing"


class Depth(enum.StrEnum):
    """How much evidence the judge gathers."""

    SCREEN = "screen"
    FULL = "full"
    CONFIRM = "confirm"


@dataclass(frozen=True)
class Task:
    """A KernelBench file, with any `--set` values already written into `source`."""

    name: str
    source: str

    @functools.cached_property
    def id(self) -> str:
        """The same for two files that differ only in comments, layout and instructions."""
        body = [each for each in parsing.module(self.source).body if not declarations.assigns(each, "INSTRUCTIONS")]
        return hashlib.sha256(ast.unparse(ast.Module(body, [])).encode()).hexdigest()[:16]

    @functools.cached_property
    def instructions(self) -> str:
        """The user's words for the model."""
        return str(declarations.declared(self.source, "INSTRUCTIONS") or "").strip()

    @functools.cached_property
    def workloads(self) -> tuple[Workload, ...]:
        return declarations.workloads_in(self.source)

    @functools.cached_property
    def harness(self) -> Harness | None:
        """Only for a user's own code. Its candidates are then versions of that file."""
        stated = declarations.declared(self.source, "KERNELFARM_HARNESS")
        return Harness(**stated) if stated else None

    @functools.cached_property
    def shown(self) -> str:
        """The source as a model may see it."""
        return with_constants(self.source, {"WORKLOADS": "listed below"}) if self.workloads else self.source

    def at(self, workload: Workload) -> "Task":
        """The task of that one workload."""
        source = with_constants(self.source, workload.sizes | {"WORKLOADS": []})
        return Task(f"{self.name} with {workload.label}", source)


@dataclass(frozen=True)
class TensorSpec:
    """One input, output or weight. `dtype` is torch's name without the prefix, such as "float32"."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    stride: tuple[int, ...] | None = None  # of an input


@dataclass(frozen=True)
class TaskInfo:
    """What an agent learnt by running a task's reference. `weights` are the entries of its `state_dict`."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    weights: tuple[TensorSpec, ...] = ()
    flops: int = 0
    bytes_moved: int = 0
    baseline_ms: dict[str, float] = field(default_factory=dict)  # by "eager" and "compile"
    roofline_ms: float | None = None
    warnings: tuple[str, ...] = ()
    arguments: Any = None  # forward's, with {"leaf": "tensor"} for each input and {"items": ...} for a dictionary
    returns: Any = None  # likewise
    changes_inputs: bool = False

    def call(self) -> dict[str, Any]:
        """The call that kernels are verified on. An agent that gives no structure is taken to mean plain tensors."""
        tensor = {"leaf": "tensor"}
        return {
            "inputs": [[x.dtype, x.shape, x.stride] for x in self.inputs],
            "arguments": self.arguments or [tensor] * len(self.inputs),
            "returns": self.returns or (tensor if len(self.outputs) == 1 else [tensor] * len(self.outputs)),
            "changes_inputs": self.changes_inputs,
        }


@dataclass(frozen=True)
class Toolchain:
    """A tool that a language needs. With no `version` it is missing, and `remedy` installs it."""

    language: str
    version: str | None
    remedy: str = ""


@dataclass(frozen=True)
class Device:
    """A processor or a card. Times are compared only between devices of one `kind`."""

    kind: str
    name: str
    backend: str  # "cpu", "cuda", "rocm" or "xpu"
    isa: str  # "avx512", "avx2", "neon", "generic", or a card's architecture such as "sm_90"
    cores: int  # threads on a processor, multiprocessors on a card
    memory_bytes: int
    details: dict[str, str] = field(default_factory=dict)  # caches and the like, worded for people and prompts
    toolchains: tuple[Toolchain, ...] = ()
    bandwidth_gb_s: float | None = None
    peak_gflop_s: float | None = None
    sandbox_gaps: tuple[str, ...] = ()
    index: int = 0  # among its machine's cards of this back end
    software: dict[str, str] = field(default_factory=dict)  # the versions that can change a kernel's speed or result


@dataclass(frozen=True)
class Roster:
    """An agent's devices. `instance` is new each time that it starts, which tells a restart from a cut link."""

    instance: str
    devices: tuple[Device, ...]


@dataclass(frozen=True)
class Standing:
    """An agent's answer to a renewal. For each device in its roster, `away` is why it takes no work, or empty."""

    instance: str
    away: tuple[str, ...]


@dataclass(frozen=True)
class Problem:
    """What is being optimised, where, and in which language: all that a mutator or forecaster knows of a campaign."""

    task: Task
    info: TaskInfo
    device: Device
    language: str


@dataclass(frozen=True)
class Candidate:
    """A Python file that defines `ModelNew`. With `library_only` it need not have a kernel of its own."""

    source: str
    library_only: bool = False


@dataclass(frozen=True)
class Job:
    """One candidate to judge. `rivals` are timed beside it, and come back under the same keys."""

    task: Task
    candidate: Candidate
    depth: Depth = Depth.FULL
    rivals: dict[str, Candidate] = field(default_factory=dict)
    baselines: tuple[str, ...] = ("eager", "compile")
    timeout_s: float = 300.0
    rehearsed: bool = False  # it is known to build for this device, and to keep within its limits
    profile: bool = False  # gather hardware counters too, where the device's profiler is installed
    every_workload: bool = False  # time all that are held back too, and name one that fails


@dataclass(frozen=True)
class Ratio:
    """Another's time over the candidate's, so above 1 the candidate is faster, with a 99% interval."""

    value: float
    low: float
    high: float

    @property
    def is_gain(self) -> bool:
        return self.low > MIN_GAIN


@dataclass(frozen=True)
class Measurement:
    """The judge's verdict. Only an acceptance has times, and a kernel run in an interpreter has none."""

    reason: Reason
    message: str = ""
    depth: Depth = Depth.SCREEN
    latency_ms: float | None = None
    speedup: dict[str, Ratio] = field(default_factory=dict)  # by "eager" and "compile"
    versus: dict[str, Ratio] = field(default_factory=dict)  # by the job's keys for its rivals
    roofline_share: float | None = None
    own_kernel: bool = True
    notes: tuple[str, ...] = ()
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def accepted(self) -> bool:
        return self.reason is Reason.OK

    @functools.cached_property
    def fitness(self) -> float | None:
        """The speed-up over the faster baseline."""
        return min((ratio.value for ratio in self.speedup.values()), default=None)


def fields_of(record: Any) -> dict[str, Any]:
    """A record's fields, one level deep. As `json.dumps`'s `default`, it is a quicker `dataclasses.asdict`."""
    return {name: getattr(record, name) for name in record.__dataclass_fields__}


def from_plain(kind: type[T], value: Any) -> T:
    """Rebuild a record from `dataclasses.asdict` after a trip through JSON. Unknown fields are ignored."""
    return typing.cast(T, _reader(typing.cast(Any, kind))(value))


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    rebuild = _rebuilder(kind)
    return (lambda value: None if value is None else rebuild(value)) if rebuild else lambda value: value


def _rebuilder(kind: Any) -> Callable[[Any], Any] | None:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _rebuilder(arguments[0])
    if origin is tuple:
        return lambda value: tuple(map(_reader(arguments[0]), value))
    if origin is dict:
        return lambda value: dict(zip(value, map(_reader(arguments[1]), value.values()), strict=True))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
        return lambda value: kind(**{name: readers[name](item) for name, item in value.items() if name in readers})
    return kind if isinstance(kind, enum.EnumType) else None
