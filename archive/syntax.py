"""Parse a candidate's Python, and the Python, C or C++ that it holds in strings."""

import ast
import re
import textwrap

from device_agents import parsing

MACRO_PARAMETERS = "(parameters"  # `#define F(x)` and `#define F (x)` differ, so the first has its own token for "("

_C_TOKEN = re.compile(
    r"""
    ( [^\S\n]* (?: (?: //[^\n]* | /\*.*?(?:\*/|\Z) ) [^\S\n]* )* )  # the gap before the token
    ( [][(){},;\n] | [^\W\duULR][\w$]*  # the commonest first; u, U, L and R may open a string
    | (?:u8|[uUL])? R"(?P<fence>[^\s()\\]{0,16})\( .*? (?:\)(?P=fence)"|\Z)
    | (?:u8|[uUL])? (?: "(?:\\.|[^"\\\n])*"? | '(?:\\.|[^'\\\n])*'? )
    | \.?\d(?:[eEpP][+-]|'\w|[\w.])*
    | [\w$]+
    | <<=|>>=|<=>|\.\.\.|->\*?|\.\*|::|\+\+|--|<<|>>|&&|\|\||\#\#|[-+*/%&|^!=<>]=
    | \S | \Z )
    """,
    re.VERBOSE | re.DOTALL,
)
_DEPENDS_ON_PLACE = {"\n", "#", "(", ""}
_DEFINES_FUNCTION = re.compile(r"^[ \t]*def \w+\s*\(", re.MULTILINE)


def parse_python(source: str) -> ast.Module | None:
    """The module's tree, or None if it does not parse. The tree is shared, so it must not be changed."""
    try:
        return parsing.shared_module(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def embedded_python(text: str) -> ast.Module | None:
    """The tree of a string that holds Python functions, as TorchInductor's Triton kernels do; otherwise None."""
    if "def " not in text or not _DEFINES_FUNCTION.search(text):
        return None
    return parse_python(text) or parse_python(textwrap.dedent(text))


def is_docstring(node: object) -> bool:
    """Whether this is a string used as a statement, wherever it stands."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def c_tokens(text: str) -> list[str]:
    """The tokens of C or C++, without comments. Each preprocessor directive stands between two newline tokens."""
    tokens: list[str] = []
    in_directive, line_start = False, 0
    for gap, token, _ in _C_TOKEN.findall(text.replace("\\\n", "") + "\n"):
        if token not in _DEPENDS_ON_PLACE:
            tokens.append(token)
        elif token == "(":
            opens_macro = not gap and tokens[-3:-1] == ["#", "define"] and len(tokens) > line_start
            tokens.append(MACRO_PARAMETERS if opens_macro else token)
        elif token == "\n":
            if in_directive:
                tokens.append("\n")
            in_directive, line_start = False, len(tokens)
        elif token == "#":
            if len(tokens) == line_start:
                in_directive = True
                tokens.append("\n")
            tokens.append(token)
    return tokens


tokens_of = parsing.remembered(16, parsing.LONGEST_SHARED)(c_tokens)
"""`c_tokens` for a whole kernel, which is read several times. The list is shared, so it must not be changed."""
