"""Ask a model how fast a proposal will be beside a measured anchor, and read its answer."""

import difflib
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import jinja2

from device_agents.languages import fence, one_line
from surrogate.bins import BINS, bin_of
from surrogate.cases import EXAMPLES, Case, Forecast, Kernel

SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "reasoning": {"type": "string"},
        "failure": {"type": "number"},
        "estimate": {"type": "number"},
        "probabilities": {"type": "array", "items": {"type": "number"}},
    },
    "required": ["reasoning", "failure", "estimate", "probabilities"],
    "additionalProperties": False,
}
"""For providers with structured output. It uses only the keywords that all of them take."""

_LONGEST_SOURCE, _LONGEST_CHANGE = 20_000, 4000
_LONGEST_EXAMPLE, _MOST_WHOLE = 10_000, 20_000  # characters of one that is not a change, and of all such
_SPREAD = 0.1  # of the logarithm, about an estimate
_TAIL_CHARS = 20_000  # the answer comes last, however long the reasoning
_NUMBER = r"-?(?:\d{1,9}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][-+]?\d{1,2})?[ ]?%?"
_LIST = re.compile(r"\[([^\[\]]*)\]")
_ENTRY = re.compile(rf"""[:=|][ \t"'*]{{0,8}}({_NUMBER})[ \t"'*|]{{0,8}}(?=[,;}}(\n]|$)""")
_FAILURE = re.compile(rf"""fail[a-z_ ]{{0,24}}["'*]{{0,3}} ?(?:[:=|]|\bis\b)[\s"'*]{{0,8}}({_NUMBER})""", re.I)
_ESTIMATE = re.compile(rf"""estimate["'*]{{0,3}} ?[:=|][\s"'*]{{0,8}}({_NUMBER})x?""", re.I)


def forecast_prompt(case: Case) -> list[dict[str, str]]:
    """Chat messages of bounded size. The first is the same for all the cases of a setting."""
    system = _templates().get_template("system.md.j2").render(setting=case.setting, bins=BINS)
    user = (
        _templates()
        .get_template("forecast.md.j2")
        .render(**vars(case) | {"examples": [*_as_changes(case)]}, longest=_LONGEST_EXAMPLE)
    )
    return [{"role": "system", "content": system.strip()}, {"role": "user", "content": user.strip()}]


def _as_changes(case: Case) -> Iterator[tuple[Kernel, str, str]]:
    """Each example, with the kernel shown before it that it differs from least, and how, if that is the shorter."""
    shown, whole = {"the candidate": case.candidate, "the anchor": case.anchor}, 0
    for example in case.examples[:EXAMPLES]:
        changes = {name: _diff(kernel.source, example.source) for name, kernel in shown.items()}
        base = min(changes, key=lambda name: len(changes[name]))
        is_short = len(changes[base]) < min(len(example.source), _LONGEST_CHANGE)
        whole += 0 if is_short else min(len(example.source), _LONGEST_EXAMPLE)
        if is_short or whole <= _MOST_WHOLE:
            shown[f"example {len(shown) - 1}"] = example
            yield example, base if is_short else "", changes[base]


def _diff(old: str, new: str) -> str:
    before, after = (text[:_LONGEST_SOURCE].splitlines() for text in (old, new))
    return "\n".join(list(difflib.unified_diff(before, after, n=0, lineterm=""))[2:])


def read_forecast(text: str) -> Forecast | None:
    """The last forecast in a reply, or None if it holds none.

    Takes JSON, valid or not, a bare list, or one labelled entry per bin in order; as fractions or percentages.
    """
    text = text[-_TAIL_CHARS:].replace("\r", "").rpartition("</think>")[2]
    failures, estimates = _FAILURE.findall(text), _ESTIMATE.findall(text)
    text = _ESTIMATE.sub("", _FAILURE.sub("", text))
    chances = _listed(text) or _labelled(text)
    if chances is None:
        return None
    failure = _value(failures[-1]) if failures else 0.0
    if failure > 1 or (sum(chances) > 50 and failures and "%" not in failures[-1] and failure == 1):
        failure /= 100
    if not 0 <= failure <= 1:
        return None
    probabilities = tuple(chance / sum(chances) for chance in chances)
    estimate = _value(estimates[-1]) if estimates else 0.0
    # One that is far from the median of the bins was not meant as this forecast's.
    below, within = sum(probabilities[: bin_of(estimate)]), probabilities[bin_of(estimate)]
    if 0.01 < estimate < 100 and below < 0.75 and below + within > 0.25:
        return Forecast(probabilities, failure, math.log(estimate), _SPREAD)
    return Forecast(probabilities, failure)


def _listed(text: str) -> list[float] | None:
    for body in reversed(_LIST.findall(text)):
        items = [item.strip(" \t\n\"'") for item in re.sub(r"(//|#).*", "", body).strip(", \t\n").split(",")]
        if all(re.fullmatch(_NUMBER, item) for item in items) and (chances := _distribution(items)):
            return chances
    return None


def _labelled(text: str) -> list[float] | None:
    return _distribution(_ENTRY.findall(text)[-len(BINS) :])


def _distribution(items: list[str]) -> list[float] | None:
    """Models add up badly, and some give the failure its share of the total, so only a wild sum is refused."""
    chances = [_value(item) for item in items]
    plausible = 0.05 <= sum(chances) <= 2 or 50 <= sum(chances) <= 150
    return chances if len(chances) == len(BINS) and min(chances) >= 0 and plausible else None


def _value(number: str) -> float:
    return float(number.rstrip("% ")) / (100 if number.endswith("%") else 1)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("surrogate"), undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(fence=fence, one_line=one_line)
    return templates
