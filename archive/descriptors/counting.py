"""Count what a candidate's live code holds, word by word, so that comments and layout count for nothing."""

import ast
import copy
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from archive.descriptors.c_preprocessor import preprocess
from archive.descriptors.live_code import live_code

_WORD = re.compile(r"\w+|\S")
_PYTHON_STRING = re.compile(r"""("{3}|'{3}|"|')(?:\\.|(?!\1)[^\\])*\1""", re.DOTALL)
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")
_ALWAYS_RUNS = re.compile(r"operator|PYBIND11_MODULE|TORCH_LIBRARY\w*")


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
        native = _called(preprocess(code.c_source, code.params), {*code.attributes, *code.texts})
    except (RecursionError, ValueError):
        return _Reading("", 0, {})
    lines = len(python) + sum(token in (";", "{") or token.startswith("#pragma") for token in native)
    return _Reading("\n".join(map(_spaced, [*python, " ".join(native)])), lines, code.params)


def _own_text(statement: ast.stmt) -> str:
    """Without its strings, or the statements inside it, of which the live ones come by themselves."""
    alone = copy.copy(statement)
    vars(alone).update({block: [] for block in _BLOCKS if hasattr(alone, block)})
    return _PYTHON_STRING.sub("''", ast.unparse(alone))


def _called(tokens: list[str], entries: set[str]) -> list[str]:
    """Without the functions that nothing names. If Python names none of them, they all count."""
    pieces = list(_pieces(tokens))
    definitions: dict[str, list[int]] = {}
    pending = []
    for index, (head, body) in enumerate(pieces):
        names = [name for name, after in itertools.pairwise(head) if after == "("]
        if body and names and not any(map(_ALWAYS_RUNS.fullmatch, head)):
            for name in names:
                definitions.setdefault(name, []).append(index)
        else:
            pending.append(index)
    if not (named := [index for name in entries for index in definitions.pop(name, ())]):
        return tokens
    pending += named
    live = set()
    while pending:
        live.add(index := pending.pop())
        pending += [found for word in pieces[index][1] for found in definitions.pop(word, ())]
    return [token for index in sorted(live) for part in pieces[index] for token in part]


def _pieces(tokens: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Each declaration outside functions and classes, as what stands before its braces and what stands in them."""
    head: list[str] = []
    body: list[str] = []
    depth = 0
    for token in tokens:
        if depth or (token == "{" and "namespace" not in head[-8:] and head[-2:] != ["extern", '"C"']):
            depth += (token == "{") - (token == "}")
            body.append(token)
        else:
            head.append(token)
        if not depth and token in (";", "{", "}"):
            yield head, body
            head, body = [], []
    yield head, body
