"""A candidate's levels on the parsed axes of the grid, by what its code does.

A language is one module with `LEVELS`, and one entry in `_LANGUAGES`. One whose kernels run in work-groups has a
`DIALECT` for the reader that they share; any other has its own `classify`.
"""

import functools
import re
from collections.abc import Mapping

from archive.descriptors import cpp, cuda, hip, opencl, sycl, triton, work_group
from archive.descriptors.dialect import Dialect
from archive.descriptors.live_code import LiveCode, live_code
from archive.records import Levels
from archive.syntax import tokens_of
from device_agents.languages import languages_in

AXES: dict[str, tuple[str, str, str, str]] = {
    "memory": ("scalar", "vector", "tiled", "pipelined"),
    "algorithm": ("direct", "fused", "one-pass", "blocked"),
    "parallelism": ("flat", "one-level", "two-level", "hierarchical"),
}
"""The fields of `Levels`, in order, each with a short label for its four levels."""

_LANGUAGES = {"cpp": cpp, "triton": triton, "cuda": cuda, "hip": hip, "sycl": sycl, "opencl": opencl}


def classify(source: str) -> Levels:
    """For a candidate in any language. Never raises: code that cannot be read has the lowest levels.

    Comments, strings, names of variables and code that cannot run have no effect. Where a candidate has several
    kernels, each axis takes the highest level among them. C++ beside work-group kernels is taken for their host.
    """
    try:
        code = live_code(source)
        dialect = _dialect(source, code)
        cells = [triton.classify(code), *(work_group.cells(code, dialect) if dialect else [cpp.classify(code)])]
    except RecursionError:
        return Levels(0, 0, 0)
    return Levels(*(max(levels) for levels in zip(*cells, strict=True)))


levels = functools.lru_cache(maxsize=512)(classify)
"""`classify`, remembered: a candidate is placed several times on its way through the judge."""


def meanings(language: str) -> Mapping[str, tuple[str, ...]]:
    """For each parsed axis, what a kernel in `language` does to reach each level."""
    return _LANGUAGES[language].LEVELS if language in _LANGUAGES else AXES


def _dialect(source: str, code: LiveCode) -> Dialect | None:
    """The work-group language that it imports and has a kernel in. CUDA needs no import: `load_inline` takes it."""
    text = code.c_source
    names = [*languages_in(source), *["cuda"] * ("__global__" in text)] if text else []
    dialects = [dialect for name in names if (dialect := getattr(_LANGUAGES.get(name), "DIALECT", None))]
    tokens = " ".join(tokens_of(text)) if dialects else ""
    return next((dialect for dialect in dialects if re.search(dialect.sign, tokens)), None)
