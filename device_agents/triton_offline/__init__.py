"""Check Triton candidates on a machine with no card: run them in the interpreter, or compile them for a target.

`interpret` and `compile_only` patch torch and Triton for good. Call one of them, once, in a process of its own, before
the candidate's module is executed. Triton may already have been imported.
"""

import importlib.util
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from device_agents.languages.targets import TARGETS
from device_agents.records import InfrastructureError
from device_agents.triton_offline import driver, fake_cuda, interpreter

_NOT_THE_KERNELS = (AttributeError, ImportError, InfrastructureError, MemoryError, OSError)

_launches: list[dict[str, Any]] = []


def interpret() -> None:
    """Run every launch in Triton's interpreter, on CPU tensors that the candidate takes for CUDA ones.

    An autotuned kernel runs its first configuration. Times mean nothing.
    """
    compile_only()
    interpreter.install(_launches)


def compile_only(target: str = "sm_90", on_guess: Callable[[str], None] = lambda why: None) -> None:
    """Compile every launch for `target` as a real launch would, and run nothing, so outputs hold garbage.

    A launch raises what it would on that card, also for too much shared memory. An autotuned kernel compiles each of
    its configurations and keeps the first that fits. `on_guess` hears when the candidate is told something that
    differs among the target's cards. Raises ValueError for an unknown `target`.
    """
    if target not in TARGETS:
        raise ValueError(f'unknown target "{target}"; expected one of {", ".join(TARGETS)}')
    card = fake_cuda.Card(TARGETS[target], on_guess)
    fake_cuda.install(card)
    if importlib.util.find_spec("triton"):
        driver.install(card, _launches)


def launches() -> list[dict[str, Any]]:
    """Each launch so far, with its `name` and `grid`.

    After `compile_only` also `registers` and `spills` (32-bit words of local memory) per thread, and a block's
    `shared_bytes` and `threads`.
    """
    return [dict(launch) for launch in _launches]


def causes(exc: BaseException) -> Iterator[BaseException]:
    """An exception, and then each that led to it."""
    seen: list[BaseException] = []
    error: BaseException | None = exc
    while error is not None and error not in seen:
        yield error
        seen.append(error)
        error = error.__cause__


def is_compile_error(exc: BaseException) -> bool:
    """Whether Triton refused to build or load a kernel, as opposed to something failing while it ran."""
    for error in causes(exc):
        kinds = {kind.__name__ for kind in type(error).__mro__ if kind.__module__.startswith("triton.")}
        if kinds & {"CompilationError", "OutOfResources", "PTXASError"}:
            return True
        # A failed compiler pass is a plain RuntimeError, so only its origin tells.
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
        if "triton.compiler.compiler" in modules and not isinstance(error, _NOT_THE_KERNELS):
            return True
    return False
