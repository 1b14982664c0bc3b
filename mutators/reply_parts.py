"""Take a reply apart into prose, code blocks and edits, whatever the markup."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from device_agents import parsing
from mutators.edits import Edit, Unusable
from mutators.reply_asides import has_idea, is_idea, without_asides

_START = re.compile(r"(?:<{3,}|-{3,}) ?(?:SEARCH|ORIGINAL|FIND|OLD|HEAD)\b[ :>]*|<{7}|<search>", re.I)
_DIVIDER = re.compile(r"={3,}(?: ?REPLACE[ =]*)?|(?:</search> ?)?<replace>", re.I)
_END = re.compile(r"(?:>{3,}|\+{3,}|<{3,}) ?(?:END ?)?(?:REPLACE|UPDATED|NEW|END)\b[ >]*|>{7}|</replace>", re.I)
_OPENING = re.compile(r"(?:[^`~]{0,200}[:.] ?)?(`{3,}|~{3,}) ?([\w+#.-]*)[^`]*")
_HUNK = re.compile(r"@@(?: -(\d{1,9})(?:,(\d{1,9}))? \+[\d,]+ @@.*| .*)?")
_FILE_HEADER = re.compile(r"(?:---|\+\+\+|\*\*\*|diff|index) \S|\\ No newline")
_THOUGHT_END = re.compile(r"</(?:think|thinking|thought|reasoning)>(?![\"'])|<\|channel\|>final<\|message\|>", re.I)
_THOUGHT_START = re.compile(r"\s*<(?:think|thinking|thought|reasoning)>", re.I)
_WRAPPER = re.compile(r"^</?(?:answer|code|python|file|solution|output|diff)> *$", re.I | re.MULTILINE)

_OPENS_MARKER = {"<", ">", "-", "+", "*", "`"}

_SEARCH_KEYS = ("search", "old", "find", "old_string", "old_str", "original")
_REPLACE_KEYS = ("replace", "new", "replacement", "new_string", "new_str", "updated")
_NOTE_KEYS = ("summary", "note", "description", "explanation")


@dataclass(frozen=True)
class Block:
    """Fenced text. `closed` is False when the reply ended inside it."""

    text: str
    closed: bool = True


@dataclass
class Parts:
    """What a reply holds, in order. `blocks_before_edits` is the number of blocks that precede the last edit."""

    prose: list[str] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    blocks_before_edits: int = 0

    def add_edits(self, edits: list[Edit]) -> None:
        if edits:
            self.edits += edits
            self.blocks_before_edits = len(self.blocks)


def split_thought(text: str) -> tuple[str, str]:
    """The reasoning and the answer, less their tags. Some chat templates supply the opening tag themselves."""
    if text.startswith("<") or "\n<" in text:
        text = _WRAPPER.sub("", text)
    ends = list(_THOUGHT_END.finditer(text)) if "</" in text or "<|" in text else []
    opening = _THOUGHT_START.match(text)
    start = opening.end() if opening else 0
    if ends:
        return text[start : ends[-1].start()], text[ends[-1].end() :]
    return (text[start:], "") if opening else ("", text)


def is_marker(line: str) -> bool:
    """Whether a line opens or closes an edit."""
    if line.lstrip()[:1] not in _OPENS_MARKER:
        return False
    return bool(_START.fullmatch(_bare(line)) or _END.fullmatch(_bare(line)))


def take_apart(text: str) -> Parts:
    """Raises Unusable for an edit whose markers are incomplete."""
    parts = _take_apart(text)
    return Parts([*parts.prose], [*parts.blocks], [*parts.edits], parts.blocks_before_edits)


@parsing.remembered(4, parsing.LONGEST_SHARED)
def _take_apart(text: str) -> Parts:
    parts = Parts()
    if not _add_json(parts, text):
        _add_markdown(parts, text)
    return parts


def _add_markdown(parts: Parts, text: str) -> None:
    lines = text.split("\n")
    body: list[str] = []
    marks, tag, indent, at = "", "", 0, 0
    while at < len(lines):
        line, at = lines[at], at + 1
        stripped = line.strip()
        if marks and stripped[:1] not in _OPENS_MARKER and "```" not in line and "~~~" not in line:
            body.append(_unindent(line, indent) if indent else line)
        elif _START.fullmatch(_bare(line)):
            edit, at = _read_edit(lines, at)
            parts.add_edits([edit])
        elif _END.fullmatch(_bare(line)):
            raise Unusable(f"The reply has the marker `{stripped[:40]}` with no `<<<<<<< SEARCH` before it.")
        elif marks and stripped.endswith(marks) and (marks[0] == "`" or not stripped.strip("~")):
            last = line.rstrip().rstrip(marks[0])
            _add_block(parts, [*body, _unindent(last, indent)] if last.strip() else body, tag, closed=True)
            marks = ""
        elif len(stripped) < 400 and (opening := _OPENING.fullmatch(stripped)) and _opens(opening, marks):
            if marks:
                _add_block(parts, body, tag, closed=True)
            marks, tag, indent, body = opening[1], opening[2].lower(), len(line) - len(line.lstrip()), []
            parts.prose.append(stripped[: opening.start(1)])
        elif marks:
            body.append(_unindent(line, indent))
        elif _HUNK.fullmatch(line.rstrip()):
            end = _end_of_bare_diff(lines, at - 1)
            parts.add_edits(_read_diff(lines[at - 1 : end]))
            at = end
        else:
            parts.prose.append(line)
    if marks:
        _add_block(parts, body, tag, closed=False)


def _opens(opening: re.Match[str], marks: str) -> bool:
    """Inside a block, a tagged fence like the open one starts a new block: the model forgot to close the last."""
    return not marks or (opening.start(1) == 0 and opening[1] == marks and bool(opening[2]))


def _bare(line: str) -> str:
    return line.strip().strip("*`") if len(line) < 200 else ""


def _unindent(line: str, width: int) -> str:
    return line[min(width, len(line) - len(line.lstrip())) :]


def _add_block(parts: Parts, lines: list[str], tag: str, closed: bool) -> None:
    if has_idea("\n".join(lines)) and len(code := without_asides(lines)) < len(lines):
        kept = set(code)
        parts.prose += [line for line in lines if line not in kept]
        lines = code
    text = "\n".join(lines)
    filled = [line for line in lines if line.strip()]
    if not filled:
        return
    marked_as_diff = tag in ("diff", "patch", "udiff") and any(line[0] in "+-" for line in filled)
    if marked_as_diff or ("@@" in text and any(_HUNK.fullmatch(line.rstrip()) for line in filled)):
        parts.add_edits(_read_diff(lines))
    elif not _add_json(parts, text):
        width = len(filled[0]) - len(filled[0].lstrip())
        text = "\n".join(_unindent(line, width) for line in lines) if width else text
        parts.blocks.append(Block(text.strip("\n") + "\n", closed))


def _read_edit(lines: list[str], start: int) -> tuple[Edit, int]:
    """The edit whose first line is `start`, and the line after its end marker."""
    end = next((at for at in range(start, len(lines)) if is_marker(lines[at])), None)
    if end is None or not _END.fullmatch(_bare(lines[end])):
        raise Unusable("An edit has `<<<<<<< SEARCH` but no `>>>>>>> REPLACE` to end it.")
    body = [line for line in lines[start:end] if line.strip().lower() != "</search>"]
    dividers = [at for at, line in enumerate(body) if _DIVIDER.fullmatch(_bare(line))]
    if len(dividers) > 1 and dividers[-1] == len(body) - 1:
        del body[dividers.pop()]
    if len(dividers) > 1:
        dividers = [at for at in dividers if body[at].strip() == "======="]
    if len(dividers) != 1:
        raise Unusable("An edit needs exactly one `=======` line between `<<<<<<< SEARCH` and `>>>>>>> REPLACE`.")
    return Edit(_unfenced(body[: dividers[0]]), _unfenced(body[dividers[0] + 1 :])), end + 1


def _unfenced(lines: list[str]) -> tuple[str, ...]:
    if len(lines) >= 2 and lines[0].strip().startswith("```") and lines[-1].strip() == "```":
        return tuple(lines[1:-1])
    return tuple(lines)


def _end_of_bare_diff(lines: list[str], start: int) -> int:
    """With no fence, a diff ends at the first line that cannot be in one, or at a gap after a complete hunk."""
    left = 0
    for at in range(start, len(lines)):
        line = lines[at]
        if hunk := _HUNK.fullmatch(line.rstrip()):
            left = int(hunk[2] or 1) if hunk[1] else len(lines)
        elif line[:1] not in " +-\\" or (not line and left <= 0) or (line.startswith("- ") and is_idea(line)):
            return at
        elif line[:1] in " -":
            left -= 1
    return len(lines)


def _read_diff(lines: list[str]) -> list[Edit]:
    """Models miscount lines, so a hunk's numbers are no more than a hint."""
    hunks: list[tuple[int | None, list[str]]] = [(None, [])]
    for line in lines:
        if hunk := _HUNK.fullmatch(line.rstrip()):
            hunks.append((int(hunk[1]) - 1 if hunk[1] else None, []))
        elif not _FILE_HEADER.match(line) or (line.startswith(("diff", "index")) and len(hunks) > 1):
            hunks[-1][1].append(line)
    edits, shift = [], 0
    for first, body in hunks:
        while body and not body[-1].strip():
            body.pop()
        search = tuple(line[1:] if line[:1] in " -" else line for line in body if not line.startswith("+"))
        replace = tuple(line[1:] if line[:1] in " +" else line for line in body if not line.startswith("-"))
        if search != replace:
            edits.append(Edit(search, replace, None if first is None else first + shift))
            shift += len(replace) - len(search)
    return edits


def _add_json(parts: Parts, text: str) -> bool:
    """Add what a JSON document holds, if `text` is one."""
    if text.lstrip()[:1] not in ("{", "[", '"'):
        return False
    try:
        _add_value(parts, json.loads(text, strict=False), "")
    except (ValueError, RecursionError):
        return False
    return True


def _add_value(parts: Parts, value: Any, key: str) -> None:
    if isinstance(value, list):
        for item in value:
            _add_value(parts, item, key)
    elif isinstance(value, dict):
        named = {name.lower(): item for name, item in value.items()}
        search, replace = (
            next((named[name] for name in names if name in named), None) for names in (_SEARCH_KEYS, _REPLACE_KEYS)
        )
        if isinstance(search, str) and isinstance(replace, str):
            parts.add_edits([Edit(_lines(search), _lines(replace))])
        else:
            for name, item in named.items():
                _add_value(parts, item, name)
    elif isinstance(value, str) and key in ("idea", "ideas"):
        parts.prose.append(value if is_idea(value) else f"Idea: {value}")
    elif isinstance(value, str) and key in _NOTE_KEYS:
        parts.prose.append(f"Summary: {value}")
    elif isinstance(value, str) and "\n" in value and not _add_json(parts, value):
        lines = _lines(value)
        if any(line.startswith(("```", "~~~")) or is_marker(line) for line in lines):
            _add_markdown(parts, "\n".join(lines))
        else:
            _add_block(parts, list(lines), key, closed=True)


def _lines(text: str) -> tuple[str, ...]:
    return tuple(re.split(r"\r\n?|\n", text.removesuffix("\n"))) if text else ()
