"""`ast.parse` and `ast.literal_eval`, for code that runs on several threads, and caches for what is read.

Early releases of Python 3.11 and 3.12 keep one count of the parser's depth for all threads, and raise SystemError when
two of them parse at once (python/cpython#106905).
"""

import ast
import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

LONGEST_SHARED = 50_000  # characters; what is read from a longer source is too large to keep
_TRIES = 5  # the lock keeps our own threads apart, but libraries parse too
_lock = threading.RLock()
_Result = TypeVar("_Result")


def remembered(count: int, longest: int) -> Callable[[Callable[[str], _Result]], Callable[[str], _Result]]:
    """Keep the results for the latest `count` texts of at most `longest` characters. Callers must not change them."""

    def decorate(function: Callable[[str], _Result]) -> Callable[[str], _Result]:
        cached = functools.lru_cache(maxsize=count)(function)

        @functools.wraps(function)
        def recall(text: str) -> _Result:
            return cached(text) if len(text) <= longest else function(text)

        return recall

    return decorate


def _parse(source: str, mode: str) -> Any:
    with _lock, warnings.catch_warnings(action="ignore"):  # C++ in a plain string is full of unknown escapes
        for _ in range(_TRIES - 1):
            with contextlib.suppress(SystemError):
                return ast.parse(source, mode=mode)
        return ast.parse(source, mode=mode)


def module(source: str) -> ast.Module:
    return _parse(source, "exec")


@remembered(16, LONGEST_SHARED)
def shared_module(source: str) -> ast.Module:
    """Like `module`, but the readers of one source get the same tree, so none of them may change it."""
    return module(source)


def expression(source: str) -> ast.Expression:
    return _parse(source, "eval")


def literal(value: str | ast.expr) -> Any:
    return ast.literal_eval(expression(value.lstrip(" \t")) if isinstance(value, str) else value)
