"""The lines that a reply may carry beside its code: a summary, and ideas for later."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from device_agents.languages import one_line

LEAD = r" {0,8}(?:(?:[-*+>•]|\d{1,2}[.)]|#{2,6}) {1,3}){0,2}[*_`]{0,3}"
"""A pattern for the markup that may open a line. A single `#` is left out, since it begins a comment."""

SUMMARY = re.compile(r"[ #*>_-]{0,8}summary[*_ ]{0,4}:[*_ ]{0,4}(.*)", re.I)

_ASIDE = r"[(\[][^()\[\]]{1,60}[)\]]"
_IDEA = re.compile(
    rf"{LEAD}(?:(?:new|next|another) )?idea(?: ?#?\d{{1,2}}(?![.,]?\d|x))?[*_` ]{{0,4}}"
    rf"(?:({_ASIDE}|[~\d.,]{{1,8}} ?[x\xd7%])[*_` ]{{0,4}}[:\u2013\u2014-]?|:|(?<= )[\u2013\u2014-] )(.*)",
    re.I,
)
_LIST_HEAD = re.compile(rf"{LEAD}(?:\w{{1,12}} )?ideas(?: \w{{1,12}}){{0,3}}[*_: ]{{0,6}}", re.I)
_ITEM = re.compile(r" {0,3}(?:[-*+•]|\d{1,2}[.)]) (.*)")
_BESIDE = re.compile(rf"^{_ASIDE}[*_: -]{{0,6}}|{_ASIDE}\.?$")
_FIGURE = re.compile(r"(?<![\d.,])(-?\d{1,4}(?:[.,]\d{1,6})?) ?([x\xd7%])(?!\w)|^[(\[~ ]*x?(\d\.\d{1,6})[)\] ]*$", re.I)
_MARKUP = re.compile(r"\*\*|(?<!#)#+(?= |$)|[<>=]{3,}|<\|[^|]{0,40}\|>|</\w+>|\[/?INST\]|(?<=operation) ?:", re.I)
_IN_MARKUP = re.compile(r"[*#<>=\[:]")  # every match of _MARKUP holds one of them


@dataclass(frozen=True)
class Idea:
    """`expected` is the speed-up that the model foresees, if it named one."""

    text: str
    expected: float | None = None


def plain(text: str, limit: int) -> str:
    """One line of a model's prose that can pass for no heading, fence, marker or `Operation:` line."""
    line, before = one_line(text, 4 * limit), ""
    while line != before:  # taking one mark out may bring another together
        line, before = one_line(_MARKUP.sub(" ", line) if _IN_MARKUP.search(line) else line, 4 * limit), line
    return one_line(line, limit)


def figure_in(text: str) -> float | None:
    """The speed-up that "1.3x" or "30%" states."""
    if not (found := _FIGURE.search(text)):
        return None
    number = float((found[1] or found[3]).replace(",", "."))
    return 1 + number / 100 if found[2] == "%" else number


def is_idea(line: str) -> bool:
    return _IDEA.match(line) is not None or (":" in line[:60] and _LIST_HEAD.fullmatch(line) is not None)


def without_asides(lines: list[str]) -> list[str]:
    """Less the summary and ideas at either end. "Idea: word" is valid Python, so they must go before code is read."""
    first = next((at for at, is_aside in enumerate(_asides(lines)) if not is_aside), None)
    if first is None:
        return []
    last_sure = next((at for at in range(len(lines) - 1, first, -1) if _is_never_aside(lines[at])), first)
    last = max(at for at, is_aside in enumerate(_asides(lines[last_sure:]), last_sure) if not is_aside)
    return lines[first : last + 1]


def _asides(lines: list[str]) -> Iterator[bool]:
    listing = False
    for line in lines:
        listing = bool(_LIST_HEAD.fullmatch(line)) or (listing and (not line.strip() or bool(_ITEM.match(line))))
        yield listing or not line.strip() or is_idea(line) or (line[0] != "#" and bool(SUMMARY.match(line)))


def _is_never_aside(line: str) -> bool:
    """Whatever stands before it."""
    return not _ITEM.match(line) and not next(_asides([line]))


def has_idea(text: str) -> bool:
    """Whether any of its lines is an idea."""
    return "dea" in text.lower() and any(map(is_idea, text.split("\n")))  # the "i" has more cases than two


def ideas_in(prose: Iterable[str], most: int) -> list[Idea]:
    """The first lines such as `Idea (1.3x): pack the weights`, or items of a list headed `Ideas:`."""
    ideas: list[Idea] = []
    listing, looks = False, 4 * most
    for line in prose:
        if len(ideas) == most or not looks:
            break
        found, item = _IDEA.match(line), _ITEM.match(line) if listing else None
        listing = bool(_LIST_HEAD.fullmatch(line)) or (listing and bool(item or not line.strip()))
        if not (said := found[2] if found else item and item[1]):
            continue
        looks -= 1
        text = plain(said, 240).strip("*_ ")
        expected = figure_in(found[1] or "") if found else None
        if expected is None and (beside := _BESIDE.search(text)) and (expected := figure_in(beside[0])):
            text = text.replace(beside[0], "", 1).strip()
        if len(re.findall(r"\w", text)) > 4:  # not "none" or "N/A"
            ideas.append(Idea(text, expected))
    return ideas
