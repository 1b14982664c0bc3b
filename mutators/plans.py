"""A scored backlog of optimisation ideas, kept apart from code so that a good idea outlives a buggy first try."""

import functools
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from archive.records import Attempt
from archive.rows import Rows
from device_agents.records import MIN_GAIN, Problem
from mutators import prompts
from mutators.replies import prose_of
from mutators.reply_asides import LEAD, Idea, figure_in, ideas_in, plain

MOST_PLANS = 24
"""The most that are open or being tried. Past it, the lowest score is dropped."""

_IDEAS_WITH_A_KERNEL, _IDEAS_ON_REQUEST = 3, 8
_REMEMBERED = 200  # an idea is compared with this many of the latest plans, closed ones too
_ALIKE = 0.7
_USUAL_GAIN, _LEAST_GAIN, _MOST_GAIN = 1.15, 1.01, 4.0
_KEPT_BY_A_TRY, _KEPT_BY_NO_GAIN = 0.85, 0.2
_MOST_FAILURES, _MOST_TRIES = 4, 6
_CLEAR_LOSS = 0.8

_LIVE = "state IN ('open', 'trying')"
_FILLER = re.compile(r"an?|and|as|at|by|for|in|into|is|its?|of|on|so|that|the|to|use|using|with")
_REVISION = re.compile(rf"{LEAD}(?:(drop)[*_: ]{{1,4}}(?:plans? )?|plan )#?(\d{{1,15}})\b(.{{0,80}})", re.I)
_FIGURE_NEXT = re.compile(r"[*_:\u2013\u2014 -]*(?:[(\[]|(?:now |about )?[~\d])")
_DROP = re.compile(
    r"[*_ ]*(?:\([^()]*\))?[*_:(\u2013\u2014 -]*drop(?:ped)?\b[*_ ]*(?:$|[.,;:()\u2013\u2014-]|it\b|because|since)",
    re.I,
)


@dataclass(frozen=True)
class Plan:
    """`expected` and `gain`, the best measured, are speed-ups over the parent. `tries` counts hand-outs.

    `origin` is the attempt whose reply proposed it or, once it has `failures`, the latest that failed at it.
    `state` is open, trying, done or dropped.
    """

    number: int
    text: str
    expected: float
    origin: str | None
    tries: int
    failures: int
    gain: float | None
    state: str

    @property
    def score(self) -> float:
        return math.log(self.expected) * _KEPT_BY_A_TRY**self.tries

    def line(self) -> str:
        facts = [f"{self.expected:.2f}x expected"]
        if self.gain is not None:
            facts.append(f"{self.gain:.2f}x measured")
        if self.failures:
            facts.append(f"{self.failures} buggy {'try' if self.failures == 1 else 'tries'}")
        return f"Plan {self.number} ({', '.join(facts)}): {self.text}"


_COLUMNS = ", ".join(field.name for field in fields(Plan))


class Planner:
    """The plans for one task, device and language. All of its state is in `rows`."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def open(self, limit: int) -> list[Plan]:
        """The plans that are not closed, best first."""
        return sorted(self._select(_LIVE), key=lambda plan: (-plan.score, -plan.number))[:limit]

    def has_open(self) -> bool:
        return bool(self._rows.select(f"{_LIVE} LIMIT 1", "number"))

    def choose(self, rng: random.Random) -> Plan | None:
        """Hand out a plan. Until it is settled or released, it is handed out again only if no other is open."""
        live = self.open(MOST_PLANS)
        if not (pool := [plan for plan in live if plan.state == "open"] or live):
            return None
        [plan] = rng.choices(pool, [plan.score**2 for plan in pool])
        # The last hand-out closes it, since no verdict may ever come. One that gains still marks it done.
        self._rows.update(
            plan.number, tries=plan.tries + 1, state="trying" if plan.tries + 1 < _MOST_TRIES else "dropped"
        )
        return plan

    def release(self, plan: int | None) -> None:
        """Take back a plan whose call gave nothing to judge."""
        if plan is not None and self._select("number = :plan AND state = 'trying'", plan=plan):
            self._rows.update(plan, state="open")

    def reopen(self, plan: int | None) -> None:
        """The kernel that seemed to carry it out has proved wrong."""
        if plan is not None and self._select("number = :plan AND state = 'done'", plan=plan):
            self._rows.update(plan, state="open", gain=None)

    def absorb(self, reply: str, origin: str | None) -> int:
        """File a reply's ideas. One with no candidate may also re-score or drop plans. Returns how many changed."""
        prose, has_kernel = prose_of(reply)
        revised = 0 if has_kernel else self._revise(prose)
        ideas = ideas_in(prose, _IDEAS_WITH_A_KERNEL if has_kernel else _IDEAS_ON_REQUEST)
        return revised + sum(self._file(idea, origin) for idea in ideas)

    def settle(self, plan: int | None, child: Attempt, parent: Attempt) -> None:
        """Learn from the verdict on `child`, which tried `plan`, or no plan. A repair carries its parent's plan."""
        repair = child.mutator == "repair" or not parent.measurement.accepted
        if plan is not None:
            tried = next(iter(self._select("number = :plan", plan=plan)), None)
        else:
            tried = self._left_by(parent) if repair else None
        if tried is None:
            if plan is None and not repair and not child.measurement.accepted:
                for idea in ideas_in([f"Idea: {child.note}"], 1):
                    self._file(idea, child.id, failed=True)
        elif child.measurement.accepted:
            self._measured(tried, _gain(child, parent), child.reward > 0, repair)
        elif tried.state in ("open", "trying"):
            failures = max(1, tried.failures + (not repair))  # a try and its repairs fail as one
            state = "dropped" if failures >= _MOST_FAILURES else tried.state if repair else "open"
            self._rows.update(tried.number, failures=failures, origin=child.id, state=state)

    def prompt(
        self, problem: Problem, best: Attempt, recent: Sequence[str], bottleneck: str | None
    ) -> prompts.Messages:
        """Ask for new ideas, and for a review of the backlog. `recent` has a line for each of the latest outcomes."""
        closed = [plan for plan in self._latest() if plan.state in ("done", "dropped") and plan.tries]
        return prompts.prompt(
            problem, "plans", best=best, recent=list(recent)[-12:], bottleneck=bottleneck,
            plans=self.open(MOST_PLANS), closed=closed[:8], most=_IDEAS_ON_REQUEST,
        )  # fmt: skip

    def _select(self, condition: str, **parameters: Any) -> list[Plan]:
        return [Plan(**row) for row in self._rows.select(condition, _COLUMNS, **parameters)]

    def _latest(self) -> list[Plan]:
        return self._select(f"1 ORDER BY number DESC LIMIT {_REMEMBERED}")

    def _file(self, idea: Idea, origin: str | None, failed: bool = False) -> bool:
        live, expected = self.open(MOST_PLANS), _bounded(idea.expected or _USUAL_GAIN)
        twin = _twin(idea.text, live)
        if twin and failed:
            self._rows.update(twin.number, origin=origin, failures=max(1, twin.failures))
        elif twin and idea.expected and not twin.tries:
            self._rows.update(twin.number, expected=math.sqrt(twin.expected * expected))
        if twin or _twin(idea.text, [plan for plan in self._latest() if plan.tries]):
            return False
        if len(live) == MOST_PLANS:
            if live[-1].score > math.log(expected) * _KEPT_BY_A_TRY**failed:
                return False
            self._rows.update(live[-1].number, state="dropped")
        counts = {"tries": int(failed), "failures": int(failed)}
        self._rows.add(text=idea.text, expected=expected, origin=origin, gain=None, state="open", **counts)
        return True

    def _revise(self, prose: list[str]) -> int:
        live, changed = {plan.number: plan for plan in self.open(MOST_PLANS)}, 0
        for found in filter(None, map(_REVISION.match, prose)):
            listed = re.match(r"(?:(?:,|,? and) #?\d+\b)*", found[3]) if found[1] else None
            numbers = [found[2], *re.findall(r"\d+", listed[0] if listed else "")]
            for plan in [live.pop(number) for number in dict.fromkeys(map(int, numbers)) if number in live]:
                figure = figure_in(found[3][:30]) if _FIGURE_NEXT.match(found[3]) else None
                if found[1] or _DROP.match(found[3]) or (figure is not None and figure <= 1):
                    self._rows.update(plan.number, state="dropped")
                elif figure is not None:
                    self._rows.update(plan.number, expected=_bounded(figure), state="open")
                else:
                    continue
                changed += 1
        return changed

    def _left_by(self, failed: Attempt) -> Plan | None:
        buggy = [plan for plan in self.open(MOST_PLANS) if plan.failures]
        return next((plan for plan in buggy if plan.origin == failed.id), None) or _twin(plain(failed.note, 240), buggy)

    def _measured(self, plan: Plan, gain: float | None, won: bool, repair: bool) -> None:
        if plan.state == "done" or (won if gain is None else gain > MIN_GAIN):
            state = "done"
        elif repair or plan.state == "dropped" or plan.gain is not None or (gain or 1) < _CLEAR_LOSS:
            state = "dropped"
        else:
            state = "open"
        expected = _bounded(plan.expected**_KEPT_BY_NO_GAIN) if state == "open" else plan.expected
        best = max(filter(None, (plan.gain, gain)), default=None)
        self._rows.update(plan.number, state=state, expected=expected, gain=best)


def _bounded(expected: float) -> float:
    return min(max(expected, _LEAST_GAIN), _MOST_GAIN)


def _gain(child: Attempt, parent: Attempt) -> float | None:
    after, before = child.measurement.fitness, parent.measurement.fitness
    return after / before if after and before and child.device == parent.device else None


def _twin(text: str, plans: list[Plan]) -> Plan | None:
    words = _words(text)
    return next((p for p in plans if len(words & (other := _words(p.text))) >= _ALIKE * len(words | other)), None)


@functools.lru_cache(maxsize=2 * _REMEMBERED)
def _words(text: str) -> frozenset[str]:
    words = (word for word in re.findall(r"\w+", text.lower()) if not _FILLER.fullmatch(word))
    return frozenset(re.sub(r"(?<=\w{3})(?:ing|ed|es|e|s)$", "", word) for word in words)
