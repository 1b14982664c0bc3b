"""What a search has learnt that a prompt can use: bottlenecks, past tries, lessons, plans and guidance."""

import random
from typing import Any

from archive.dialogue import Answer
from archive.lessons import LessonBook
from archive.lessons.lesson import NOTE_LIMIT
from archive.records import BEST, Attempt, Question
from archive.store import Store
from device_agents.languages import one_line
from device_agents.records import Depth, Problem
from evolve.config import SearchConfig
from mutators.bottleneck import Bottleneck, diagnose
from mutators.guidance import Guide
from mutators.plans import Planner
from mutators.prompts import Brief, beside_the_best
from mutators.reply_asides import plain

_TRIES_SHOWN, _LESSONS = 10, 8


def _change(template: Attempt, point: dict[str, Any]) -> str:
    return one_line(point["note"].removeprefix(template.note).strip(" ()"), 100)


class Experience:
    """For one task, device and language. All of it is read from the archive, so a new process knows it too."""

    def __init__(self, store: Store, language: str, settings: SearchConfig, lessons: LessonBook | None) -> None:
        self._store, self._language, self._settings, self._lessons = store, language, settings, lessons
        self.planner = Planner(store.rows("plans", language)) if settings.plans else None
        self.guide = Guide(store.rows("guidance", language), language) if settings.guidance else None
        self._lines: dict[tuple[Answer, str], str] = {}  # of the last prompt, by answer and the best of the time

    def bottleneck(self, problem: Problem, attempt: Attempt) -> Bottleneck | None:
        here = attempt.device == problem.device.kind and not problem.task.harness
        return diagnose(problem, attempt) if self._settings.bottlenecks and here else None

    def tries(self) -> list[str]:
        """A line for each of the latest replies that has had its verdict."""
        answers = self._store.dialogue.answers(2 * _TRIES_SHOWN, self._language)
        settled = [each for each in answers if each.state in ("judged", "duplicate")][-_TRIES_SHOWN:]
        best = self._store.holders[BEST].id
        self._lines = {(each, best): self._lines.get((each, best)) or self._line(each) for each in settled}
        return list(self._lines.values())

    def _line(self, answer: Answer) -> str:
        return f"{plain(answer.note or 'An attempt', 200)} => {self._outcome(answer)}"

    def _outcome(self, answer: Answer) -> str:
        if answer.state == "duplicate":
            return "the same code as an earlier attempt"
        if answer.reason != "ok":
            return f"rejected ({answer.reason}): {one_line(answer.message or '', 160)}"
        if answer.speedup is None:
            return "right, but not timed"
        store, id = self._store, answer.tuned or answer.id
        tuned = f", once tuned ({_change(store.attempt(answer.id), store.row(id))})" if answer.tuned else ""
        now = "; it is the best now" if store.holders[BEST].id == id else ""
        if lead := store.lead(id):
            return f"{beside_the_best(lead)}{tuned}{now}"
        return f"{answer.speedup:.2f}x the baseline{tuned}{now}"

    def points(self, id: str) -> list[str]:
        """A line for each point at which this kernel's template was tuned."""
        store = self._store
        template = store.untuned(store.attempt(id))
        lines = []
        for row in (row for row in store.points_of(template.id) if row["state"] == "judged"):
            lead = store.lead(row["id"]) if row["accepted"] else None
            closer = " (it led, and this is from a closer look)" if lead and row["depth"] != Depth.SCREEN else ""
            lines.append(f"{_change(template, row)}: {f'{lead.value:.2f}x' if lead else row['reason']}{closer}")
        return lines

    def brief(self, problem: Problem, parent: Attempt, rng: random.Random) -> tuple[Brief, int | None]:
        """And the number of the guidance in it."""
        bottleneck = self.bottleneck(problem, parent)
        lessons = self._lessons.recall(problem, bottleneck and bottleneck.name, _LESSONS) if self._lessons else []
        variant = self.guide.choose(rng) if self.guide else None
        brief = Brief(
            bottleneck=bottleneck,
            tries=self.tries(),
            points=self.points(parent.id),
            lessons=[lesson.line() for lesson in lessons],
            guidance=variant.text() if variant else "",
            wants_ideas=self.planner is not None,
        )
        return brief, variant.number if variant else None

    def give_up(self, question: Question) -> None:
        """It brought nothing to judge."""
        if self.planner:
            self.planner.release(question.plan)

    def learn(self, problem: Problem, question: Question | None, attempt: Attempt, ranked: Attempt) -> None:
        """`ranked` is the attempt, or its tuned form. One with no `question` teaches only a rule's lesson."""
        if not attempt.parents or not (question or attempt.mutator == "rule"):
            return
        parent = self._store.attempt(attempt.parents[0])
        if question and self.planner:
            self.planner.settle(question.plan, ranked if ranked.measurement.accepted else attempt, parent)
        if question and self.guide and question.guidance is not None:
            self.guide.credit(question.guidance, ranked)
        if attempt.mutator == "repair" and ranked.measurement.accepted:  # what it measured is the first idea's due
            attempt = self._store.attempt(self._store.unrepaired(attempt.id)["id"])
        self._keep_a_lesson(problem, attempt, ranked)

    def retract(self, problem: Problem, question: Question | None, attempt: Attempt, fallen: Attempt) -> None:
        """`fallen` is the attempt, or its tuned form. What seemed a gain is now a buggy try."""
        if attempt.parents and question and self.planner:
            self.planner.reopen(question.plan)
            self.planner.settle(question.plan, fallen, self._store.attempt(attempt.parents[0]))
        if question or attempt.mutator == "rule":
            self._keep_a_lesson(problem, self._store.attempt(self._store.unrepaired(attempt.id)["id"]), fallen)

    def _keep_a_lesson(self, problem: Problem, attempt: Attempt, ranked: Attempt) -> None:
        parent = self._store.attempt(attempt.parents[0]) if attempt.parents else None
        if problem.task.harness:  # what holds under a user's harness is no lesson for other tasks
            return
        if self._lessons and parent and parent.measurement.accepted and parent.device == attempt.device:
            bottleneck = diagnose(problem, parent)
            self._lessons.record(
                problem, bottleneck and bottleneck.name, parent, ranked, plain(attempt.note, NOTE_LIMIT)
            )

    def best_here(self) -> Attempt:
        """The best in this language, or else the best of all."""
        best, elites = self._store.holders[BEST], self._store.elites(self._language)
        if best.language in (None, self._language) or not elites:
            return best
        return max(elites, key=lambda each: each.measurement.fitness or 0)
