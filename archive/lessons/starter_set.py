"""The general advice that ships in `starters/`, and the choice of what fits a problem."""

import functools
import tomllib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from archive.lessons.lesson import Lesson
from archive.lessons.traits import WEIGHTS, traits_of, weight_of
from device_agents.languages import LANGUAGES
from device_agents.records import Problem

PROMPT_LIMIT = 2500
_FOR_BOTTLENECK = 1.5  # on the scale of the traits' weights
_REPEAT = 0.8  # what is left of a family's weight after each lesson about it, so that the lesser ones get a turn


@dataclass(frozen=True)
class Starter:
    """It fits a task that has all the traits of one entry in `when`, and no trait of `unless`.

    With no `when` it fits any task under one of its bottlenecks, or under all of them if `always`.
    """

    lesson: Lesson
    when: tuple[frozenset[str], ...]
    unless: frozenset[str]
    always: bool
    on: str | None  # "cpu" or "card"

    def worth(self, traits: frozenset[str], bottleneck: str | None, told: Counter[str]) -> tuple[float, str]:
        """0 if it does not fit. Also gives the trait that it is chiefly about."""
        bonus = _FOR_BOTTLENECK * (bottleneck in self.lesson.bottlenecks)
        if self.unless & traits:
            return 0, ""
        if not self.when:
            return (2 * bonus or self.always) * _REPEAT ** told[""], ""
        fits = [(0.0, "")]
        for entry in filter(traits.issuperset, self.when):
            chief = max(sorted(entry), key=WEIGHTS.__getitem__)
            weight = WEIGHTS[chief] + weight_of(entry - {chief}) / 4
            fits.append(((weight + bonus) * _REPEAT ** told[chief], chief))
        return max(fits)


def _entries(name: str) -> list[dict[str, Any]]:
    table = tomllib.loads((Path(__file__).parent / "starters" / f"{name}.toml").read_text(encoding="utf-8"))
    own = [{"on": table.get("on")} | entry for entry in table["lesson"]]
    return own + [entry for shared in table.get("include", ()) for entry in _entries(shared)]


@functools.cache
def starters(language: str) -> tuple[Starter, ...]:
    found = []
    for entry in _entries(language) if language in LANGUAGES else ():
        when = [each.split("+") for each in entry.get("when", ())]
        traits = tuple(dict.fromkeys(name for each in when for name in each))
        lesson = Lesson(" ".join(entry["text"].split()), language, tuple(entry.get("bottlenecks", ())), traits)
        unless = frozenset(entry.get("unless", ()))
        found.append(Starter(lesson, tuple(map(frozenset, when)), unless, entry.get("always", False), entry["on"]))
    return tuple(found)


def fitting(problem: Problem, bottleneck: str | None, limit: int) -> list[Lesson]:
    """The best fits first, and the earlier in its file among equals. Their lines total at most `PROMPT_LIMIT`."""
    traits, on = traits_of(problem.task.source), "cpu" if problem.device.backend == "cpu" else "card"
    return list(_fitting(problem.language, on, traits, bottleneck)[:limit])


@functools.lru_cache(maxsize=256)
def _fitting(language: str, on: str, traits: frozenset[str], bottleneck: str | None) -> tuple[Lesson, ...]:
    told: Counter[str] = Counter()
    left = [each for each in starters(language) if each.on in (None, on) and each.worth(traits, bottleneck, told)[0]]
    chosen, room = [], PROMPT_LIMIT
    while left := [each for each in left if len(each.lesson.line()) <= room]:
        best = max(left, key=lambda each: each.worth(traits, bottleneck, told)[0])
        told[best.worth(traits, bottleneck, told)[1]] += 1
        left.remove(best)
        chosen.append(best.lesson)
        room -= len(best.lesson.line())
    return tuple(chosen)
