"""Advice in the prompt that evolves beside the kernels, credited by the gains that it brought.

A model's edit can only replace the text of a region, so it reaches neither the task nor the rules.
"""

import collections
import functools
import json
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from archive.records import Attempt
from archive.rows import Rows
from device_agents.languages import LANGUAGES
from device_agents.records import Problem
from mutators import prompts
from mutators.replies import MAX_REPLY_CHARS
from mutators.reply_asides import LEAD, SUMMARY, plain
from mutators.reply_parts import split_thought

FIRST = {
    "philosophy": (
        "Remove work before you speed it up. Look for exact algebra first, then for passes over memory that can be "
        "merged, and only then at instructions. One structural change gains more than many small ones."
    ),
    "strategies": (
        "Finish each tile while it is in registers or cache, and write each output once. Keep the innermost accesses "
        "contiguous, with several independent accumulators. Rearrange weights once and cache them. Where a library "
        "product is near the peak, keep it and fuse what surrounds it. Declare uncertain sizes as parameters."
    ),
    "pitfalls": (
        "Before you answer, trace the first, the last and a partial tile: bounds, padding, strides and 64-bit offsets. "
        "Start every accumulator, and a maximum at minus infinity. Sum long rows in blocks. Give each output one "
        "writer. Check that the call passes its arguments in the kernel's order and types."
    ),
    "analysis": (
        "Estimate bytes over bandwidth and operations over peak, and compare the larger with the measured time. Near "
        "it, only less work helps. Far from it, look for scalar code, idle cores, temporaries and per-call overhead."
    ),
}
MOST_REGION_CHARS = 360
MOST_LIVING = 6

_MOST_EDITS = 3
_PERIOD, _MOST_DOUBLINGS = 10, 6
_LOST_AFTER = 100  # results, after which a request with no answer is no longer waited for
IN_USE = "The edits give guidance that is already in use."
_WINDOW = 64  # results
_BONUS = 1.5

_PREAMBLE = re.compile(rf"^{LEAD}(?:region|edit ?\d?)[*_]{{0,2}}:[*_]{{0,2}}", re.I)
_LABEL = re.compile(rf"(?:# )?{LEAD}(?:(?:replace|edit|new) )?[\"<]?([a-z]+)(?: guidance)?[*_`\" ]*", re.I)


@dataclass(frozen=True)
class Variant:
    """One wording of the advice. `gain` sums the rewards of its `uses`, and `best` is the largest of them."""

    number: int
    regions: dict[str, str]
    note: str = ""
    uses: int = 0
    gain: float = 0.0
    best: float = 0.0

    def text(self) -> str:
        """Four lines, each of which begins with its region's name."""
        return "\n".join(f"{name.title()}: {plain(self.regions[name], MOST_REGION_CHARS)}" for name in FIRST)


@dataclass(frozen=True)
class _Schedule:
    """When to ask for edits. It is stored with the first variant, which never retires."""

    results: int = 0  # since the last request
    fruitless: int = 0  # requests since one whose variant gained
    waiting: bool = False
    newest: int | None = None  # the variant that the last request made
    recent: Sequence[tuple[int, float]] = ()  # variants and their rewards, since there has been more than one


@functools.lru_cache(maxsize=8)
def _schedule_from(text: str | None) -> _Schedule:
    return _Schedule(**json.loads(text or "{}"))


class Guide:
    """The guidance for one task, device and language. All of its state is in `rows`."""

    def __init__(self, rows: Rows, language: str) -> None:
        self._rows, self._language = rows, language

    def choose(self, rng: random.Random) -> Variant:
        living = self._living()
        return rng.choices(living, [promise**3 for promise in self._promise(living)])[0]

    def credit(self, number: int, child: Attempt) -> None:
        """Count a judged child of a prompt that held this variant."""
        if (variant := self._variant(number)) is None:
            return
        gain, best = variant.gain + child.reward, max(variant.best, child.reward)
        self._rows.update(number, uses=variant.uses + 1, gain=gain, best=best)
        now = self._schedule()
        paid = child.reward > 0 and number == now.newest
        recent = [*now.recent, (number, child.reward)][-_WINDOW:] if self._has_rivals() else []
        self._keep(replace(now, results=now.results + 1, fruitless=0 if paid else now.fruitless, recent=recent))

    def _has_rivals(self) -> bool:
        return len(self._rows.select("state = 'living' LIMIT 2", "number")) > 1

    def due(self) -> bool:
        """Whether to ask for edits. `prompt` starts the count again."""
        now = self._schedule()
        period = _PERIOD * 2 ** min(max(now.fruitless - 1, 0), _MOST_DOUBLINGS)
        return now.results >= max(period, _LOST_AFTER if now.waiting else 0)

    def prompt(self, problem: Problem, recent: Sequence[Attempt]) -> tuple[int, prompts.Messages]:
        """The number of the variant with the best record, and a request for edits to it."""
        living = self._living()
        _, variant = max(zip(self._means(living), living, strict=True), key=lambda pair: (pair[0], pair[1].number))
        messages = prompts.prompt(
            problem, "guidance", variant=variant, others=[each for each in living[1:] if each is not variant],
            recent=list(recent)[-12:], label=LANGUAGES[self._language].label, most_chars=MOST_REGION_CHARS,
        )  # fmt: skip
        self._reschedule(results=0, fruitless=self._schedule().fruitless + 1, waiting=True, newest=None)
        return variant.number, messages

    def absorb(self, number: int, reply: str) -> Variant | str:
        """The variant that the reply's edits make of variant `number`, or a complaint."""
        self._reschedule(waiting=False)
        if (parent := self._variant(number)) is None:
            return f"There is no guidance with the number {number}."
        if len(reply) > MAX_REPLY_CHARS:
            return f"The reply is longer than the limit of {MAX_REPLY_CHARS:,} characters."
        said = _labelled(split_thought(reply.lstrip("\ufeff"))[1])
        if not (texts := {name: text for name in said if name in FIRST and (text := _fitted(said[name]))}):
            return f"The reply holds no edit. An edit is a line `REGION: its new text`, for one of {', '.join(FIRST)}."
        edits = dict([(name, text) for name, text in texts.items() if text != parent.regions[name]][:_MOST_EDITS])
        regions, living = parent.regions | edits, self._living()
        if not edits or any(each.regions == regions for each in living):
            return IN_USE
        if len(living) >= MOST_LIVING:
            _, worst = min(zip(self._promise(living)[1:], living[1:], strict=True), key=lambda pair: pair[0])
            self._rows.update(worst.number, state="retired")
        note = plain(f"new {' and '.join(edits)}: {said.get('summary', '')}", 200).rstrip(":")
        child = self._add(regions, note, number)
        self._reschedule(newest=child.number)
        return child

    def _add(self, regions: dict[str, str], note: str, parent: int | None) -> Variant:
        number = self._rows.add(
            parent=parent, regions=json.dumps(regions), note=note, state="living", uses=0, gain=0.0, best=0.0
        )
        return Variant(number, regions, note)

    def _select(self, condition: str, **parameters: Any) -> list[Variant]:
        rows = self._rows.select(
            f"{condition} ORDER BY number", "number, regions, note, uses, gain, best", **parameters
        )
        return [
            Variant(r["number"], json.loads(r["regions"]), r["note"], r["uses"], r["gain"], r["best"]) for r in rows
        ]

    def _variant(self, number: int) -> Variant | None:
        return next(iter(self._select("number = :number", number=number)), None)

    def _living(self) -> list[Variant]:
        """Oldest first, so the first variant leads."""
        return self._select("state = 'living'") or [self._add(FIRST, "", None)]

    @functools.cached_property
    def _first(self) -> int:
        return self._living()[0].number

    def _schedule(self) -> _Schedule:
        return _schedule_from(self._rows.select("number = :first", "schedule", first=self._first)[0]["schedule"])

    def _reschedule(self, **changes: Any) -> None:
        self._keep(replace(self._schedule(), **changes))

    def _keep(self, schedule: _Schedule) -> None:
        self._rows.update(self._first, schedule=json.dumps(vars(schedule)))

    def _means(self, variants: list[Variant]) -> list[float]:
        """Over the same recent results for all, since a search's large gains come early, whatever the advice."""
        rewards = collections.defaultdict(list)
        for number, reward in self._schedule().recent:
            rewards[number].append(reward)
        return [sum(rewards[each.number]) / (len(rewards[each.number]) + 1) for each in variants]

    def _promise(self, variants: list[Variant]) -> list[float]:
        """Mean gain as a share of the highest, plus a bonus for the little used."""
        top = max(means := self._means(variants)) or 1.0
        return [mean / top + _BONUS / math.sqrt(each.uses + 1) for mean, each in zip(means, variants, strict=True)]


def _labelled(answer: str) -> dict[str, str]:
    """The paragraph after each label, such as `Pitfalls:` or `## Pitfalls`. Of two with one label, the later counts."""
    said: dict[str, str] = {}
    name = ""
    for line in answer.replace('{"', '\n"').replace('", "', '"\n"').splitlines():
        head, colon, rest = _PREAMBLE.sub("", line[: 4 * MOST_REGION_CHARS]).partition(":")
        label = _LABEL.fullmatch(head.rstrip(">")) if len(head) < 60 else None
        known = label and (label[1].lower() in FIRST or SUMMARY.match(f"{label[1]}:"))
        if label and (known or colon):
            name = label[1].lower() if known else ""
            said[name] = rest.strip("*_ ")
        elif line.lstrip().startswith(("#", "```", "~~~", "</")) or (not line.strip() and said.get(name)):
            name = ""
        elif name and len(said[name]) < 4 * MOST_REGION_CHARS:
            said[name] += " " + line.strip().removeprefix("- ")
    return said


def _fitted(text: str) -> str:
    """Plain, and cut after a sentence if it is too long. Empty for a word such as "unchanged"."""
    text = plain(text, 2 * MOST_REGION_CHARS).strip('"{},*_ ')
    if len(text) > MOST_REGION_CHARS and (end := text.rfind(". ", 0, MOST_REGION_CHARS)) > MOST_REGION_CHARS // 3:
        text = text[: end + 1]
    return plain(text, MOST_REGION_CHARS) if len(text) >= 16 else ""
