"""The prompts that ask a model for a candidate.

The system message is the same for a whole campaign, so that providers can cache it. The last user message begins
with `Operation: NAME`. Every input is clipped, so a prompt's size has a bound.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from archive.records import Attempt
from device_agents.languages import LANGUAGES, clip, fence, one_line
from device_agents.records import Problem, Ratio
from mutators.bottleneck import Bottleneck

Messages = list[dict[str, str]]

MAX_PARENT_CHARS = 32_000
"""A longer parent is shown in part, so it cannot be edited and the prompt asks for a whole file."""

MAX_QUOTED_REPLY_CHARS = 8_000


@dataclass(frozen=True)
class Brief:
    """What the search has learnt, for one prompt. Whatever is empty is left out of it."""

    bottleneck: Bottleneck | None = None  # the parent's
    tries: Sequence[str] = ()
    points: Sequence[str] = ()  # at which the parent was tuned
    lessons: Sequence[str] = ()
    guidance: str = ""
    target: str = ""
    hints: Sequence[str] = ()
    plan: str = ""
    buggy_tries: int = 0  # at the plan
    wants_ideas: bool = False
    from_the_user: Sequence[str] = ()


def beside_the_best(lead: Ratio) -> str:
    """A comparison with the best of its time, in words."""
    if lead.high > 2 * lead.low and lead.low < 1 < lead.high:
        return f"roughly {lead.value:.2f}x the speed of the best before it, in a noisy timing"
    verdict = "faster" if lead.is_gain else "slower" if lead.high < 1 else "no proven difference"
    return f"{lead.value:.2f}x the speed of the best before it ({lead.low:.2f} to {lead.high:.2f}: {verdict})"


def mutation_prompt(
    problem: Problem, kind: str, parent: Attempt, brief: Brief, *, best: Attempt | None = None
) -> Messages:
    """Ask for a child of `parent`: "mutate" for a change, "rewrite" for a new design, "plan" for the brief's."""
    return _about(problem, kind, parent, brief=brief, best=None if best is None or best.id == parent.id else best)


def crossover_prompt(problem: Problem, first: Attempt, second: Attempt, brief: Brief) -> Messages:
    """Ask for a child with the strengths of both parents. Edits in the reply apply to `first`."""
    return _about(problem, "crossover", first, second=second, brief=brief)


def port_prompt(problem: Problem, donor: Attempt) -> Messages:
    """Ask for a winner in another language, perhaps from another device, to be carried into this problem's."""
    origin, language = LANGUAGES[donor.language or problem.language], LANGUAGES[problem.language]
    return _about(problem, "port", donor, origin=origin, language=language, here=problem.device.kind)


def repair_prompt(problem: Problem, failed: Attempt) -> Messages:
    """Ask for the fault that the judge found to be mended. Edits in the reply apply to `failed`."""
    return _about(problem, "repair", failed)


def retry_prompt(messages: Sequence[Mapping[str, str]], reply: str, complaint: str) -> Messages:
    """Continue a conversation whose `reply` was unusable. Earlier retries are dropped, so it does not grow."""
    roles = [message["role"] for message in messages]
    opening = messages[: roles.index("assistant")] if "assistant" in roles else messages
    return [
        *map(dict, opening),
        {"role": "assistant", "content": clip(reply, MAX_QUOTED_REPLY_CHARS).strip() or "(no text)"},
        {"role": "user", "content": render("retry", complaint=complaint)},
    ]


def prompt(problem: Problem, operation: str, **values: Any) -> Messages:
    """The search's system message, and the template of that name."""
    system = _system(_Itself(problem))
    return [{"role": "system", "content": system}, {"role": "user", "content": render(operation, **values)}]


@dataclass(frozen=True)
class _Itself:
    """A problem as a key. It holds dictionaries, so it has no hash of its own."""

    problem: Problem

    def __hash__(self) -> int:
        return id(self.problem)


@functools.lru_cache(maxsize=64)
def _system(key: _Itself) -> str:
    name = "own_system" if key.problem.task.harness else "system"
    return render(name, problem=key.problem, language=LANGUAGES[key.problem.language])


def _about(problem: Problem, operation: str, parent: Attempt, **values: Any) -> Messages:
    if problem.task.harness:
        return prompt(problem, "own_code", kind=operation, parent=parent, **values)
    return prompt(problem, operation, parent=parent, editable=len(parent.source) <= MAX_PARENT_CHARS, **values)


def render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.md.j2").render(values).strip()


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mutators"), undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True,
        auto_reload=False,
    )  # fmt: skip
    templates.filters.update(fence=fence, one_line=one_line)
    templates.globals.update(MAX_PARENT_CHARS=MAX_PARENT_CHARS)
    return templates
