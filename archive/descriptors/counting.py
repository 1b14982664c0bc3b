"""Count what a candidate's live code holds, word by word, so that comments and layout count for nothing."""

import ast
import copy
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from archive.descriptors.c_preprocessor import preprocess
from archive.descriptors.live_code import live_code

_WORD = re.compile(r"\w+|\S")
_PYTHON_STRING = re.compile(r"""("{3}|'{3}|"|')(?:\\.|(?!\1)[^\\])*\1""", re.DOTALL)
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")


class _Reading(NamedTuple):
    words: str  # each between two spaces of its own, so that a match neither splits a word nor hides the next
    lines: int
    params: Mapping[str, Any]


def occurrences(source: str, texts: Iterable[str]) -> int:
    """How often any of `texts` stands in the code, as whole words. C is counted after its preprocessor."""
    words = _read(source).words
    return sum(words.count(text) for text in set(map(_spaced, texts)))


def logical_lines(source: str) -> int:
    """Python's statements, and the semicolons, blocks and pragmas of C."""
    return _read(source).lines


def declared_parameters(source: str) -> Mapping[str, Any]:
    return _read(source).params


def _spaced(text: str) -> str:
    return "".join(f" {word} " for word in _WORD.findall(text))


@functools.lru_cache(maxsize=64)
def _read(source: str) -> _Reading:
    try:
        code = live_code(source)
        python = [_own_text(node) for node in code.nodes if isinstance(node, ast.stmt)]
        native = preprocess(code.c_source, code.params)
    except (RecursionError, ValueError):
        return _Reading("", 0, {})
    lines = len(python) + sum(token in (";", "{") or token.startswith("#pragma") for token in native)
    return _Reading("\n".join(map(_spaced, [*python, " ".join(native)])), lines, code.params)


def _own_text(statement: ast.stmt) -> str:
    """Without its strings, or the statements inside it, of which the live ones come by themselves."""
    alone = copy.copy(statement)
    vars(alone).update({block: [] for block in _BLOCKS if hasattr(alone, block)})
    return _PYTHON_STRING.sub("''", ast.unparse(alone))
