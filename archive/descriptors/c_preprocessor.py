"""Enough of the C preprocessor to see the code that the compiler would: macros, conditionals and pragmas."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tree_sitter
import tree_sitter_cpp

from archive.descriptors.c_nodes import OPERATORS, integer, text_of
from archive.syntax import MACRO_PARAMETERS, c_tokens, tokens_of

# A cell must not depend on the machine that works it out, so conditionals always see the same wide processor.
_PREDEFINED = ("__cplusplus", "__GNUC__", "_OPENMP", "__x86_64__", "__FMA__", "__AVX__", "__AVX2__", "__AVX512F__")
_IGNORED_WORDS = {"__restrict__", "__restrict", "restrict", "KF_INLINE", "C10_ALWAYS_INLINE", "C10_LIKELY"}
_IGNORED_CALLS = {"__attribute__", "alignas", "_Alignas"}
_TRIPS_PARSER = {"_Pragma", "[", *_IGNORED_WORDS, *_IGNORED_CALLS}
_MAX_EXPANDED_TOKENS = 50_000
_PRAGMA = "#pragma "
_CPP = tree_sitter.Language(tree_sitter_cpp.language())


@dataclass(frozen=True)
class Unit:
    """Parsed source. `pragmas` are keyed by the first byte of the statement that follows them."""

    root: tree_sitter.Node
    pragmas: dict[int, list[str]]
    text: str  # in ASCII, so that the bytes of a node are its characters


def preprocess(text: str, defines: Mapping[str, Any]) -> list[str]:
    """The tokens that the compiler would see, with each pragma as one. Includes are skipped."""
    return _Preprocessor(defines, list).run(tokens_of(text))


def plain_tokens(text: str, defines: Mapping[str, Any]) -> list[str]:
    """Like `preprocess`, without the attributes that trip the parser."""
    return _Preprocessor(defines, _without_attributes).run(tokens_of(text))


def parse_tokens(tokens: Sequence[str]) -> Unit:
    """What cannot be parsed as C++ becomes error nodes."""
    stretches: list[str] = []
    pragmas: dict[int, list[str]] = {}
    start = offset = 0
    ends = [index for index, token in enumerate(tokens) if _PRAGMA in token and token.startswith(_PRAGMA)]
    for end in [*ends, len(tokens)]:
        if start < end:
            stretches.append(" ".join(tokens[start:end]))
            offset += len(stretches[-1]) + 1
        if end < len(tokens):
            pragmas.setdefault(offset, []).append(tokens[end].removeprefix(_PRAGMA))
        start = end + 1
    text = _ascii(stretches)
    return Unit(_parse(text), pragmas, text.decode())


def _ascii(words: list[str]) -> bytes:
    return " ".join(words).encode("ascii", "replace")


def _parse(text: bytes) -> tree_sitter.Node:
    return tree_sitter.Parser(_CPP).parse(text).root_node


class _Preprocessor:
    def __init__(self, defines: Mapping[str, Any], tidy: Callable[[list[str]], list[str]]) -> None:
        self._tidy = tidy
        self._macros: dict[str, tuple[list[str] | None, list[str]]] = dict.fromkeys(_PREDEFINED, (None, ["1"]))
        for name, value in defines.items():
            self._macros[name] = (None, c_tokens(str(int(value) if isinstance(value, bool) else value)))
        self._branches: list[str] = []  # for each open #if: "active", "waiting" for a true branch, or "done"
        self._allowance = _MAX_EXPANDED_TOKENS
        self._output: list[str] = []

    def run(self, tokens: list[str]) -> list[str]:
        start = 0
        ends = [index for index, token in enumerate(tokens) if token == "\n"]
        for count, end in enumerate([*ends, len(tokens)]):
            if count % 2:
                self._directive("".join(tokens[start + 1 : min(start + 2, end)]), tokens[start + 2 : end])
            elif self._is_active():
                self._output += self._tidy(self._expand(tokens[start:end], frozenset()))
            start = end + 1
        return self._output

    def _is_active(self) -> bool:
        return self._branches.count("active") == len(self._branches)

    def _directive(self, name: str, rest: list[str]) -> None:
        if name in ("if", "ifdef", "ifndef"):
            test = {"if": [], "ifdef": ["defined"], "ifndef": ["!", "defined"]}[name] + rest
            self._branches.append("active" if self._holds(test) else "waiting")
        elif name in ("elif", "else") and self._branches:
            if self._branches[-1] != "waiting":
                self._branches[-1] = "done"
            elif name == "else" or self._holds(rest):
                self._branches[-1] = "active"
        elif name == "endif":
            del self._branches[-1:]
        elif rest and self._is_active():
            if name == "pragma":
                self._output.append(_PRAGMA + " ".join(self._expand(rest, frozenset())))
            elif name == "undef":
                self._macros.pop(rest[0], None)
            elif name == "define" and rest[1:2] == [MACRO_PARAMETERS]:
                parameters, end = parenthesised(rest, 1)
                self._macros[rest[0]] = (["".join(p).replace("...", "__VA_ARGS__") for p in parameters], rest[end:])
            elif name == "define":
                self._macros[rest[0]] = (None, rest[1:])

    def _holds(self, tokens: list[str]) -> bool:
        test = re.sub(
            r"\bdefined (?:\( (\w+) \)|(\w+))", lambda m: str(int((m[1] or m[2]) in self._macros)), " ".join(tokens)
        )
        return bool(_evaluate(_parse(_ascii(["int x = (", *self._expand(test.split(), frozenset()), ");"]))))

    def _expand(self, tokens: list[str], expanding: frozenset[str]) -> list[str]:
        if self._macros.keys().isdisjoint(tokens):
            return tokens
        output: list[str] = []
        done = 0
        for index in [index for index, token in enumerate(tokens) if token in self._macros]:
            token = tokens[index]
            if index < done or token in expanding or self._allowance < 0:
                continue
            parameters, body = self._macros[token]
            if parameters is not None and tokens[index + 1 : index + 2] != ["("]:
                continue
            output += tokens[done:index]
            done = index + 1
            if parameters is not None:
                arguments, done = parenthesised(tokens, done)
                body = _substitute(body, parameters, [self._expand(argument, expanding) for argument in arguments])
            self._allowance -= len(body) + 1
            output += self._expand(body, expanding | {token})
        return output + tokens[done:]


def parenthesised(tokens: list[str], opening: int) -> tuple[list[list[str]], int]:
    """The comma-separated lists inside the parenthesis at `opening`, and the index after its partner."""
    arguments: list[list[str]] = [[]]
    depth = 0
    for index in range(opening + 1, len(tokens)):
        token = tokens[index]
        depth += (token == "(") - (token == ")")
        if depth < 0:
            return arguments, index + 1
        if token == "," and depth == 0:
            arguments.append([])
        else:
            arguments[-1].append(token)
    return arguments, len(tokens)


def _substitute(body: list[str], parameters: list[str], arguments: list[list[str]]) -> list[str]:
    values = dict(zip(parameters, arguments, strict=False))
    values["__VA_ARGS__"] = [token for argument in arguments[len(parameters) - 1 :] for token in [",", *argument]][1:]
    output: list[str] = []
    for token in body:
        new = values.get(token, [token])
        if output[-1:] == ["#"]:
            output[-1] = f'"{" ".join(new)}"'
        elif output[-1:] == ["##"]:
            output[-2:] = ["".join(output[-2:-1] + new[:1]), *new[1:]]
        else:
            output += new
        if len(output) > _MAX_EXPANDED_TOKENS:
            break
    return output


def _without_attributes(tokens: list[str]) -> list[str]:
    """Drop what trips the parser, and restate `_Pragma` and GCC's vector types in ordinary ways."""
    if _TRIPS_PARSER.isdisjoint(tokens):
        return tokens
    output: list[str] = []
    index = 0
    for found in [found for found, token in enumerate(tokens) if token in _TRIPS_PARSER]:
        if found < index:
            continue
        output += tokens[index:found]
        token, index = tokens[found], found + 1
        if token == "_Pragma":
            arguments, index = parenthesised(tokens, index)
            output.append(_PRAGMA + " ".join(c_tokens("".join(arguments[0]).strip('"'))))
        elif token in _IGNORED_CALLS:
            arguments, index = parenthesised(tokens, index)
            if {"vector_size", "__vector_size__"} & set(arguments[0]):
                output[-2:] = ["__m256" if word in ("float", "double") else word for word in output[-2:]]
        elif token == "[" and tokens[index : index + 1] == ["["] and "]" in tokens[index : index + 8]:
            index = tokens.index("]", index) + 2
        elif token not in _IGNORED_WORDS:
            output.append(token)
    return output + tokens[index:]


def _evaluate(node: tree_sitter.Node) -> int:
    """The value of the last expression under `node`, by the rules of `#if`: an unknown name is zero."""
    operands = node.named_children
    symbol = text_of(node.child_by_field_name("operator"))
    if len(operands) == 2 and symbol in OPERATORS:
        return OPERATORS[symbol](_evaluate(operands[0]), _evaluate(operands[1]))
    if not operands:
        return integer(text_of(node)) or 0
    value = _evaluate(operands[-1])
    return {"!": int(not value), "-": -value}.get(symbol, value)
