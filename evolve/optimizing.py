"""`optimize`: a live function or model in, a faster one out."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any, TypeVar

from device_agents.records import Task
from evolve.api import carry_out
from evolve.arguments import PathLike, languages_named, override, require_a_count, seconds_in, with_model
from evolve.campaign import Plan
from evolve.config import load_config
from evolve.progress import LogLines, Progress

T = TypeVar("T")

_PART_S = 90.0


def optimize(
    function_or_module: T,
    example_inputs: Any,
    *,
    out: PathLike | None = None,
    time: str | float | None = None,
    budget: int | None = None,
    parts: int = 6,
    backward: bool = False,
    model: str | None = None,
    api_base: str | None = None,
    language: str | None = None,
    config: PathLike | None = None,
    quiet: bool = False,
) -> T:
    """A drop-in that is faster on calls like `example_inputs`: a tensor, a tuple of arguments or a dict of keywords.

    A model is profiled, and up to `parts` of its costliest layers are searched. They share `time`; with no limit, each
    gets 90 s. `budget` is each one's total of judged candidates. With `out` their campaigns are kept, and the same call
    resumes. With `backward`, kernels are found for training too. The result's `kernelfarm` attribute has the figures.
    The original is left as it is, and shares its weights with the result.
    """
    from evolve.live import flow

    require_a_count("budget", budget)
    require_a_count("parts", parts)
    settings = with_model(load_config(config), model, api_base)
    settings = override(settings, "search", budget=budget, language=languages_named(language) or None)
    total_s, llm = seconds_in("time", time) or settings.search.time, settings.llm
    progress = Progress() if quiet else LogLines()

    def search(tasks: tuple[Task, ...], folder: Path, portion: float, device: str) -> None:
        limit_s = total_s * portion if total_s else None if settings.search.budget else _PART_S * len(tasks)
        cost, tokens = llm.max_cost_usd, llm.max_total_tokens
        caps = {"max_cost_usd": cost and cost * portion, "max_total_tokens": tokens and max(int(tokens * portion), 1)}
        own = override(override(settings, "search", time=limit_s), "llm", **caps)
        own = own if own.device else own.model_copy(update={"device": device})
        if (carry_out(Plan(tasks, folder, own), progress).stopped or "").startswith("interrupted"):
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory(prefix="kernelfarm-") if out is None else contextlib.nullcontext(out) as home:
        folder = Path(home).expanduser()
        return flow.optimized(function_or_module, example_inputs, folder, parts, backward, search, progress.say)
