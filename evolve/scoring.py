"""Put the same cases to several forecasters, and score each."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from device_agents.records import InputError
from evolve.batches import Batch, PathLike, paths_of, read_batches, replay
from evolve.config import load_config, parse_duration
from evolve.driver import drive
from evolve.forecast_calls import ForecastCalls, forecaster_settings
from evolve.progress import LogLines, Progress
from evolve.reply_file import ReplyFile
from evolve.training.extra import model_folder
from evolve.training.recipe import REPLY_TOKENS, require_counts
from surrogate import metrics
from surrogate.bins import BINS, bin_of
from surrogate.cases import Forecast, Labelled

Answers = dict[int, Forecast | None]  # by case; one that was never asked is absent

FREE = ("chance", "base-rate", "learned")
RECORDED = {f"recorded-{name}": name for name in ("llm", "learned", "combined")}
FORECASTERS = (*FREE, "llm", "recorded", *RECORDED)


def score(
    data: PathLike | Sequence[PathLike],
    forecasters: str | Sequence[str] = (),
    *,
    model: str | None = None,
    api_base: str | None = None,
    local: PathLike | Sequence[PathLike] = (),
    limit: int | None = None,
    batch: int | None = None,
    replies: PathLike | None = None,
    max_cost_usd: float | None = None,
    patience: str | float = "2m",
    reply_tokens: int = REPLY_TOKENS,
    config: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, metrics.Scores]:
    """Scores by forecaster, all on the same cases. `data` are campaigns, archives or JSON Lines files.

    By default the forecasters are those that cost nothing. `model` adds "llm", and `local` adds models in folders.
    """
    say = (Progress() if quiet else LogLines()).say
    names = _chosen(forecasters, bool(model or api_base))
    require_counts(limit=limit, batch=batch, reply_tokens=reply_tokens)
    if max_cost_usd is not None and not 0 < max_cost_usd < math.inf:
        raise InputError(f"--max-cost must be a number above zero, not {max_cost_usd!r}")
    patience_s = parse_duration(patience)
    llm = forecaster_settings(load_config(config).llm, model, api_base, max_cost_usd) if "llm" in names else None
    folders = [model_folder(path) for path in paths_of(local)]
    batches = read_batches(data, batch)
    names = _with_recorded(names, batches)
    cases, answers = _answer_in_order(batches, names, limit, bool(llm or folders), say)
    if "learned" in answers and (unknown := list(answers["learned"].values()).count(None)) > len(cases) / 2:
        say(
            f"warning: learned defers on {unknown:,} of {len(cases):,} cases, as it knows only earlier batches;"
            " a smaller --batch N lets it learn within a pool"
        )
    for folder in folders:  # before any money is spent, since a model may not load
        from evolve.training.local import forecast_locally

        found = forecast_locally(folder, [item.case for item in cases], reply_tokens, say)
        answers[f"local {folder}"] = dict(enumerate(found))
    if llm:
        with ReplyFile(Path(replies).expanduser() if replies else None, say) as saved:
            answers["llm"] = drive(ForecastCalls(llm, saved, patience_s, say).forecast([item.case for item in cases]))
    common = [index for index in range(len(cases)) if all(index in each for each in answers.values())]
    scored = [cases[index] for index in common]
    return {name: metrics.score(scored, [each[index] for index in common]) for name, each in answers.items()}


def _chosen(given: str | Sequence[str], with_llm: bool) -> list[str]:
    spelt = given if isinstance(given, str) else ",".join(given)
    names = spelt.lower().replace("_", "-").replace(",", " ").split() or list(FREE)
    for name in names:
        if name not in FORECASTERS:
            raise InputError(f'unknown forecaster "{name}"; choose from {", ".join(FORECASTERS)}')
    return [*names, "llm"] if with_llm else names


def _with_recorded(names: list[str], batches: Sequence[Batch]) -> list[str]:
    """With "recorded" spelt out as those that the data has."""
    present = {name for batch in batches for item in batch for name in item.recorded}
    recorded = [name for name, key in RECORDED.items() if key in present]
    for name in names:
        if name.startswith("recorded") and not (name in recorded or (name == "recorded" and recorded)):
            have = f"it has {', '.join(recorded)}" if recorded else "only a search with the surrogate on records any"
            raise InputError(f"the data has no {name} forecasts; {have}")
    return list(dict.fromkeys(each for name in names for each in (recorded if name == "recorded" else [name])))


def _answer_in_order(
    batches: Sequence[Batch], names: Sequence[str], limit: int | None, prompted: bool, say: Callable[[str], None]
) -> tuple[list[Labelled], dict[str, Answers]]:
    """The cases to score, and the answers of those forecasters that need no model."""
    needed = {RECORDED[name] for name in names if name in RECORDED}
    cases: list[Labelled] = []
    answers: dict[str, Answers] = {name: {} for name in names}
    outcomes: Counter[int | None] = Counter()
    for batch, learner in replay(batches, say):
        chosen = [item for item in batch if needed <= item.recorded.keys()][: limit and limit - len(cases)]
        chosen = [replace(item, case=learner.with_examples(item.case)) for item in chosen] if prompted else chosen
        for name in names:
            if name == "learned":
                answers[name].update(enumerate(learner.forecast([item.case for item in chosen]), len(cases)))
            elif name in RECORDED:
                answers[name].update(enumerate((item.recorded[RECORDED[name]] for item in chosen), len(cases)))
            elif name != "llm":
                constant = metrics.IGNORANCE if name == "chance" else _base_rate(outcomes)
                answers[name].update(enumerate([constant] * len(chosen), len(cases)))
        cases += chosen
        if len(cases) == limit:
            break
        outcomes.update(None if item.speedup is None else bin_of(item.speedup) for item in batch)
    if not cases:
        raise InputError("no case has a forecast from each of the recorded forecasters; name one, such as recorded-llm")
    return cases, answers


def _base_rate(outcomes: Counter[int | None]) -> Forecast:
    """How often each bin has come up, and failure, with one more of each so that none is ruled out."""
    accepted = outcomes.total() - outcomes[None]
    chances = tuple((outcomes[bin] + 1) / (accepted + len(BINS)) for bin in range(len(BINS)))
    return Forecast(chances, (outcomes[None] + 1) / (outcomes.total() + 2))
