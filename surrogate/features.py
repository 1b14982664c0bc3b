"""What the learned forecaster sees of a candidate: the words of its code, its parameters and its resource use."""

import functools
import itertools
import math
import re
import zlib
from dataclasses import dataclass

import numpy as np

from archive.selection.weights import PARAMS
from device_agents import parsing

WIDTH = 2048  # of the hashed vector of words
_LONGEST = 60_000  # characters that are read
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|#(?!\s*(?:pragma|define|include|if|else|elif|endif)\b)[^\n]*", re.DOTALL)
_DECLARATION = re.compile(r"^(?:CHOICES|CONSTRAINTS)\b[^=\n]*=\s*(?:\{[^{}]*\}|\[.*?\]\s*$)", re.MULTILINE | re.DOTALL)
_WORD = re.compile(r"\w+|[-+*/%<>=!&|?]+")
_NUMBERED = re.compile(r"(?<=[A-Za-z_])\d+$")  # compilers number their temporaries afresh after each change


@dataclass(frozen=True, eq=False)
class Features:
    """`structure` is equal for sources that differ only in their PARAMS. `words` has unit length."""

    structure: int
    words: np.ndarray
    params: dict[str, object]


@functools.lru_cache(maxsize=1024)
def features_of(source: str) -> Features:
    declared = PARAMS.search(source)
    rest = PARAMS.sub("", source, count=1)
    return Features(zlib.crc32(rest.encode(errors="replace")), _words(rest), _params(declared[0]) if declared else {})


def _params(declaration: str) -> dict[str, object]:
    try:
        values = parsing.literal(declaration.partition("=")[2].strip())
    except (ValueError, TypeError, SyntaxError, RecursionError):
        return {}
    if not isinstance(values, dict):
        return {}
    return {str(name): value if _is_a_number(value) else repr(value) for name, value in values.items()}


def _is_a_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < math.inf and abs(value) < 1e300


@functools.lru_cache(maxsize=256)
def _words(code: str) -> np.ndarray:
    """Which words and pairs of words it has, without its comments."""
    from sklearn.feature_extraction import FeatureHasher

    text = _COMMENT.sub(" ", _DECLARATION.sub("", code[:_LONGEST])).encode(errors="replace").decode()
    words = [_NUMBERED.sub("", word) for word in _WORD.findall(text)]
    present = {"", *words, *map(" ".join, itertools.pairwise(words))}
    vector = FeatureHasher(WIDTH, input_type="string", dtype=np.float32).transform([present]).toarray()[0]
    return np.asarray(vector / (np.linalg.norm(vector) or 1.0))
