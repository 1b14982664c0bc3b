"""The commands that score and train forecasters. What they need is imported when they run."""

import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from evolve.progress import printable
from evolve.training.recipe import REPLY_TOKENS, Recipe

if TYPE_CHECKING:
    from surrogate.metrics import Scores

Data = Annotated[list[Path], typer.Argument(metavar="DATA...", help="Campaigns' folders, or JSON Lines files.")]
Limit = Annotated[int | None, typer.Option(metavar="N", help="Only the first N cases.")]
BatchSize = Annotated[
    int | None, typer.Option(metavar="N", help="Cut pools into batches of N. By default, 20 for an archive only.")
]
ReplyTokens = Annotated[int, typer.Option(metavar="N", help="The longest reply of a model that runs here.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON lines alone on standard output.")]


def score(
    data: Data,
    forecaster: Annotated[
        list[str] | None,
        typer.Option(help="chance, base-rate, learned, llm or recorded; may be repeated. By default, the first three."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Add this model as llm: a litellm name, PROVIDER/NAME.")] = None,
    api_base: Annotated[str | None, typer.Option(metavar="URL", help="A local or self-hosted model server.")] = None,
    local: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Add the model that train wrote here; may be repeated.")
    ] = None,
    limit: Limit = None,
    batch: BatchSize = None,
    replies: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep and reuse the llm's replies here.")] = None,
    max_cost: Annotated[float | None, typer.Option(metavar="USD", help="This call's cap on money.")] = None,
    patience: Annotated[str, typer.Option(metavar="TIME", help="How long an outage is waited out.")] = "2m",
    reply_tokens: ReplyTokens = REPLY_TOKENS,
    config: Annotated[Path | None, typer.Option("--config", help="By default, ./farm.yaml if there is one.")] = None,
    as_json: Json = False,
) -> None:
    """Score forecasters of speed-ups on kernels that have been measured."""
    from evolve import scoring

    scores = scoring.score(
        data, forecaster or (), model=model, api_base=api_base, local=local or (), limit=limit, batch=batch,
        replies=replies, max_cost_usd=max_cost, patience=patience, reply_tokens=reply_tokens, config=config,
    )  # fmt: skip
    if not as_json:
        return _show(scores)
    for name, each in scores.items():
        print(json.dumps({"forecaster": name} | each.to_dict()))


def _show(scores: Mapping[str, "Scores"]) -> None:
    first = next(iter(scores.values()))
    quality = {
        name: (s.answered / s.cases, s.accuracy, s.within_one, s.brier, s.crps, s.calibration_error, s.failure_brier)
        for name, s in scores.items()
    }
    risks = {name: (*s.risk.values(), s.risk_area) for name, s in scores.items()}
    found = {name: (*s.recovered.values(),) for name, s in scores.items()}
    _table(
        f"Cases: {first.cases:,}, of which {first.accepted:,} accepted. From Brier on, lower is better.",
        ["answered", "accuracy", "±1 bin", "Brier", "CRPS", "calibration", "failure Brier"],
        quality,
    )
    _table(
        "\nRisk against coverage: the share of wrong bins among the most confident forecasts.",
        [*(f"{share:.0%}" for share in first.risk), "area"],
        risks,
    )
    _table(
        f"\nSpeed-up recovered: the best in the top share, over the pool's best. Pools: {first.pools:,}.",
        [f"{share:.0%}" for share in first.recovered],
        found | {"(in random order)": (*first.recovered_at_random.values(),)},
    )


def _table(title: str, columns: Sequence[str], rows: Mapping[str, Sequence[float | None]]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("forecaster", overflow="fold")
    for column in columns:
        table.add_column(column, justify="right")
    for name, figures in rows.items():
        table.add_row(Text(printable(name)), *("-" if figure is None else f"{figure:.3f}" for figure in figures))
    Console(width=None if sys.stdout.isatty() else 200).print(Text(title), table)


def train(
    data: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, for train.jsonl and the adapter.")],
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A Hugging Face name or a folder. With none, only export.")
    ] = None,
    reward: Annotated[str, typer.Option(help="correctness, brier or crps.")] = Recipe.reward,
    steps: Annotated[int, typer.Option(help="Updates of the weights.")] = Recipe.steps,
    prompts: Annotated[int, typer.Option(help="Cases in each step.")] = Recipe.prompts,
    generations: Annotated[int, typer.Option(help="Replies drawn for each case.")] = Recipe.generations,
    reply_tokens: ReplyTokens = REPLY_TOKENS,
    learning_rate: Annotated[float, typer.Option(help="It stays constant.")] = Recipe.learning_rate,
    rank: Annotated[int, typer.Option(help="The LoRA adapter's.")] = Recipe.rank,
    seed: Annotated[int, typer.Option(help="For the order of cases, and the replies.")] = Recipe.seed,
    limit: Limit = None,
    batch: BatchSize = None,
    as_json: Json = False,
) -> None:
    """Export forecasting prompts with their answers, and fine-tune a model on them by GRPO."""
    from evolve.training import run

    recipe = Recipe(reward.strip().lower(), steps, prompts, generations, reply_tokens, learning_rate, rank, seed)
    report = run.train(data, out, base=base, recipe=recipe, limit=limit, batch=batch)
    if as_json:
        return print(json.dumps(report))
    print(printable(f"Wrote {report['data']}: {report['cases']:,} cases, of which {report['failures']:,} failed."))
    if not base:
        return print("Nothing was trained. To fine-tune a model, add --base MODEL.")
    print(f"Steps done: {report['steps_done']:,}. Readable replies: {report['readable']:,} of {report['replies']:,}.")
    print(printable(f"Score it on other data with: kernelfarm score DATA --local {shlex.quote(str(out))}"))
