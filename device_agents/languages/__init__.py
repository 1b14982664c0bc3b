"""The languages that kernels are written in. Loads with the standard library alone."""

import ast
import functools

from device_agents import parsing
from device_agents.languages.cpp import CPP
from device_agents.languages.cuda import CUDA
from device_agents.languages.hip import HIP
from device_agents.languages.language import Language
from device_agents.languages.opencl import OPENCL
from device_agents.languages.quoting import clip, fence, one_line
from device_agents.languages.sycl import SYCL
from device_agents.languages.triton import TRITON
from device_agents.records import Device

__all__ = [
    "LANGUAGES", "Language", "clip", "default_language", "detect_language", "fence", "languages_in", "offered_by",
    "one_line",
]  # fmt: skip

LANGUAGES: dict[str, Language] = {language.name: language for language in (CPP, TRITON, CUDA, HIP, SYCL, OPENCL)}
"""In order of preference."""

_SIMPLE = (ast.Assign, ast.Expr, ast.Return)
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")  # only these can hold an import


def default_language(backend: str) -> str:
    """The language of TorchInductor's code on this kind of device."""
    return next((language.name for language in LANGUAGES.values() if backend in language.backends), CPP.name)


def offered_by(device: Device) -> list[str]:
    """The languages that it runs natively and has a toolchain for, in order of preference."""
    present = {tool.language for tool in device.toolchains if tool.version}
    return [name for name, language in LANGUAGES.items() if name in present and device.backend in language.backends]


@functools.lru_cache(maxsize=512)
def languages_in(source: str) -> tuple[str, ...]:
    """The languages that a candidate uses, by what it imports. None for plain PyTorch, or if it does not parse."""
    imported = _imported_names(source)
    return tuple(name for name, language in LANGUAGES.items() if imported.intersection(language.imports))


def detect_language(source: str) -> str:
    """The one language that a candidate counts under. C++, which may serve any other as a helper, comes last."""
    return (CPP.name, *languages_in(source))[-1]


def _imported_names(source: str) -> set[str]:
    """Each imported name in full, and each package above it."""
    try:
        tree = parsing.shared_module(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()
    names: list[str] = []
    statements: list[ast.AST] = [*tree.body]
    for node in statements:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif not isinstance(node, _SIMPLE):
            for block in _BLOCKS:
                statements += getattr(node, block, ())
    return {name.rsplit(".", depth)[0] for name in names for depth in range(min(name.count("."), 16) + 1)}
