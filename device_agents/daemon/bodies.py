"""The body of each request, checked before any of it reaches a judge."""

import dataclasses
import functools
import json
import math
import types
import typing
from dataclasses import dataclass
from typing import Any

from device_agents.baselines import AUTOTUNE, BASELINES, baseline_named
from device_agents.languages import detect_language, languages_in
from device_agents.records import InputError, Job, Task, from_plain


@dataclass(frozen=True)
class Identify:
    pass


@dataclass(frozen=True)
class Renew:
    leases: tuple[str, ...]


@dataclass(frozen=True)
class OnTask:
    task: Task


@dataclass(frozen=True)
class Prepare:
    task: Task
    baselines: tuple[str, ...]


@dataclass(frozen=True)
class Build:
    task: Task
    source: str
    target: str
    timeout_s: float


@dataclass(frozen=True)
class Race:
    task: Task
    sources: tuple[str, ...]
    baselines: tuple[str, ...]
    timeout_s: float


def read(kind: type, text: str) -> Any:
    """Raises InputError unless `text` is a `kind` in JSON."""
    try:
        body: Any = from_plain(kind, json.loads(text))
        _check(kind, body, "the body")
        if not set(getattr(body, "baselines", ())) <= {*BASELINES, AUTOTUNE}:
            raise ValueError(f"the baselines are {', '.join(BASELINES)} and {AUTOTUNE}")
        if getattr(body, "timeout_s", 1) <= 0:
            raise ValueError("timeout_s must be above zero")
        if hasattr(body, "task"):
            _ = body.task.id, body.task.workloads, body.task.harness  # which parses it
    except (ValueError, TypeError, AttributeError, SyntaxError, OverflowError, RecursionError, MemoryError) as error:
        raise InputError(f"the request is malformed: {str(error)[:200]}") from None
    return body


_hints = functools.cache(typing.get_type_hints)


def _check(kind: Any, value: Any, name: str) -> None:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or origin in (types.UnionType, typing.Union):
        return None if kind is Any or value is None else _check(arguments[0], value, name)
    expected: Any = int | float if kind is float else origin or kind
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be of type {(origin or kind).__name__}")
    if kind is float and not math.isfinite(value):
        raise ValueError(f"{name} must be finite")
    if origin in (tuple, dict):
        for item in value.values() if origin is dict else value:
            _check(arguments[origin is dict], item, f"each of {name}")
    elif dataclasses.is_dataclass(expected):
        for field, hint in _hints(kind).items():
            _check(hint, getattr(value, field), field)


def language_needed(body: Any) -> str | None:
    """That of the candidate which a request puts forward. Plain PyTorch and the baselines need none."""
    if not isinstance(body, Job | Build):
        return None
    source = body.candidate.source if isinstance(body, Job) else body.source
    if body.task.harness or not languages_in(source) or baseline_named(body.task, source):
        return None
    return detect_language(source)
