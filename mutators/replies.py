"""Turn a model's reply into a candidate file, or into a complaint that the model can act on."""

import itertools
import re
from dataclasses import dataclass

from device_agents.languages import clip, one_line
from mutators.edits import Edit, Unusable, apply_edits
from mutators.reply_asides import SUMMARY, is_idea, without_asides
from mutators.reply_checks import check_candidate, defines_model, module_level_names, parse_or_none, unbound_names
from mutators.reply_parts import Block, Parts, is_marker, split_thought, take_apart
from mutators.splicing import is_cpp, join_blocks, splice

MAX_REPLY_CHARS = 2_000_000
MAX_REPLY_LINES = 100_000
_MAX_BLOCKS = 12

_MODEL = re.compile(r"^[ \t]{0,16}(?:class ModelNew\b|ModelNew ?=)", re.MULTILINE)
_CODE_START = re.compile(r'(?:import \w[\w.]*(?:$|,| as )|from [\w.]+ import |class \w+[(:]|@\w|[A-Z_]+ = |""")')
_CPP_START = re.compile(r'#(?:include|define|pragma)\b|extern "C"|static |template ?<|constexpr |inline |using ')
_SENTENCE = re.compile(r"(?:\*\*|- |\d\. )?[A-Z][a-z']*[:,.]?(?:\*\*)?(?: [^=\s]|$)")
_CUT_OFF = "The reply was cut off at the length limit. Think less, and send a few short edits or a shorter file."


@dataclass(frozen=True)
class Reading:
    """Either `source` is a file worth judging, or it is None and `complaint` says why. `note` is the summary."""

    source: str | None
    note: str = ""
    complaint: str = ""


class _NoCode(Unusable):
    def __init__(self) -> None:
        super().__init__("The reply holds neither edits nor a Python file that defines `ModelNew`.")


def read_reply(text: str, parent_source: str | None, truncated: bool = False) -> Reading:
    """Read edits to `parent_source`, or a whole file. `truncated` says that the model hit its token limit.

    Never raises. A reply past MAX_REPLY_CHARS or MAX_REPLY_LINES is refused unread, and a file may be at most 1 MB.
    """
    if _too_long(text):
        limit = f"{MAX_REPLY_CHARS:,} characters or {MAX_REPLY_LINES:,} lines"
        return Reading(None, complaint=f"The reply is longer than the limit of {limit}.")
    thought, answer = split_thought(normalise(text))
    parent = None if parent_source is None else normalise(parent_source)
    try:
        try:
            return _read(answer, parent, truncated)
        except _NoCode:
            if truncated or not thought:
                raise
            return _read(thought, parent, truncated)
    except Unusable as unusable:
        return Reading(
            None, note_in(answer.split("\n"), fallback=False), clip(_CUT_OFF if truncated else str(unusable), 2600)
        )


def prose_of(text: str) -> tuple[list[str], bool]:
    """The lines of a reply's answer that are not code, and whether it offers a candidate. Never raises."""
    answer = "" if _too_long(text) else split_thought(normalise(text))[1]
    try:
        parts = take_apart(answer)
    except Unusable:
        return list(
            itertools.takewhile(lambda line: not is_marker(line) and "```" not in line, answer.split("\n"))
        ), True
    if parts.blocks or parts.edits or not _has_model(answer):
        return parts.prose, bool(parts.edits) or _last_file(parts) is not None
    code = {line for block in _unfenced_code(parts.prose) for line in block.text.split("\n")}
    return [line for line in parts.prose if line not in code], True


def _has_model(text: str) -> bool:
    first = text.find("ModelNew")
    return first >= 0 and _MODEL.search(text, text.rfind("\n", 0, first) + 1) is not None


def _too_long(text: str) -> bool:
    return len(text) > MAX_REPLY_CHARS or max(text.count("\n"), text.count("\r")) > MAX_REPLY_LINES


def normalise(text: str) -> str:
    text = text.lstrip("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _read(text: str, parent: str | None, truncated: bool) -> Reading:
    lines = text.strip("\n").split("\n")
    bare = "\n".join(without_asides(lines))
    if not truncated and not bare.startswith("```") and (tree := parse_or_none(bare)) and defines_model(tree):
        return Reading(check_candidate(bare.strip("\n") + "\n", parent), note_in(lines, fallback=False))

    parts = take_apart(text)
    note = note_in(parts.prose, fallback=bool(parts.blocks or parts.edits))
    if not parts.blocks and not parts.edits:
        parts.blocks = _unfenced_code(bare.split("\n"))
    # More edits or blocks may have been on their way, so only a finished whole file survives a cut.
    if truncated and (parts.edits or not parts.blocks or not parts.blocks[-1].closed or _last_file(parts) is None):
        raise Unusable(_CUT_OFF)
    try:
        return Reading(_source(parts, parent), note)
    except Unusable:
        if (source := _across_fences(lines)) is None:
            raise
        return Reading(check_candidate(source, parent), note)


def _source(parts: Parts, parent: str | None) -> str:
    """Of edits and a whole file, the later is the model's last word. The earlier helps only where that fails."""
    last = _last_file(parts)
    if not parts.edits:
        return _from_blocks(parts, parent)
    if last is not None and last >= parts.blocks_before_edits:
        try:
            return _from_blocks(parts, parent)
        except Unusable:
            return _edited(parent, parts.edits)
    draft = None if last is None else parts.blocks[last].text
    if draft is not None and not _left_in_parent(draft, parent or ""):
        try:
            return _edited(draft, parts.edits)
        except Unusable:
            pass
    return _edited(parent, parts.edits)


def _last_file(parts: Parts) -> int | None:
    return next((at for at in reversed(range(len(parts.blocks))) if _has_model(parts.blocks[at].text)), None)


def _edited(parent: str | None, edits: list[Edit]) -> str:
    if len(edits) == 1 and not "".join(edits[0].search).strip() and _has_model(new := "\n".join(edits[0].replace)):
        return check_candidate(new + "\n", parent)
    if parent is None:
        raise Unusable("The reply holds edits, but there is no file to edit. Send the whole file.")
    source = apply_edits(parent, edits)
    if source == parent:
        raise Unusable("The edits change nothing in the file.")
    try:
        return check_candidate(source, parent)
    except Unusable as fault:
        raise Unusable(f"The edits matched, but their result cannot be used. {fault}") from None


def _from_blocks(parts: Parts, parent: str | None) -> str:
    blocks = [block.text for block in parts.blocks]
    last = _last_file(parts)
    if last is None:
        if any(re.search(r"^class \w", block, re.MULTILINE) and "def forward" in block for block in blocks):
            raise Unusable("The file does not define the class `ModelNew`. The class must have exactly that name.")
        source = splice(parent, blocks[-_MAX_BLOCKS:]) if parent else None
        if source is not None and source != parent:
            return check_candidate(source, parent)
        raise _NoCode

    earlier = blocks[:last][-_MAX_BLOCKS:]
    source = join_blocks(blocks[last], earlier)
    if parent and _left_in_parent(source, parent):
        source = splice(parent, [*earlier, blocks[last]]) or source
    source = check_candidate(source, parent)
    if parent and (names := _left_in_parent(source, parent)):
        raise Unusable(f"The file uses `{min(names)}` but never defines it. Send the whole file, or edits.")
    return source


def _left_in_parent(source: str, parent: str) -> frozenset[str]:
    """The names that `source` lacks and the parent has, which show that it is only a part of a file."""
    missing = unbound_names(source)
    if not missing or (parent_tree := parse_or_none(parent)) is None:
        return frozenset()
    return missing & {name for statement in parent_tree.body for name in module_level_names(statement)} - {"Model"}


def _unfenced_code(lines: list[str]) -> list[Block]:
    """Code with no fence, between sentences."""
    model = next((at for at, line in enumerate(lines) if _MODEL.match(line)), None)
    opening = _CPP_START if model is None and is_cpp("\n".join(lines)) else _CODE_START
    start = next((at for at, line in enumerate(lines) if opening.match(line)), None)
    if start is None:
        return []
    after = range(max(start, model or 0) + 1, len(lines))
    end = next((at for at in after if _SENTENCE.match(lines[at]) or _is_outer_idea(lines[at])), len(lines))
    return [Block("\n".join(lines[start:end]).rstrip() + "\n", closed=False)]


def _is_outer_idea(line: str) -> bool:
    return not line.startswith((" ", "#")) and is_idea(line)


def _across_fences(lines: list[str]) -> str | None:
    """A file with fences in its own strings looks like several blocks, so try all between the outermost two."""
    fences = [at for at, line in enumerate(lines) if line.lstrip().startswith("```")]
    if len(fences) < 3:
        return None
    source = "\n".join(lines[fences[0] + 1 : fences[-1]]) + "\n"
    return source if (tree := parse_or_none(source)) and defines_model(tree) else None


def note_in(prose: list[str], fallback: bool) -> str:
    summaries = [found[1] for line in prose if (found := SUMMARY.match(line)) and found[1].strip()]
    if summaries:
        return one_line(summaries[-1], 200)
    sentences = (line for line in prose if fallback and _SENTENCE.match(line) and not SUMMARY.match(line))
    return one_line(next(itertools.filterfalse(is_idea, sentences), ""), 200)
