"""The command that runs a suite."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from device_agents.baselines import AUTOTUNE, BASELINES
from device_agents.records import InputError
from evolve.arguments import languages_named, override, require_a_count, seconds_in, settings_from, with_model
from evolve.bench import table
from evolve.bench.schedule import Schedule
from evolve.bench.suite import chosen, read_suite, tasks_folder

_DEFAULT_TIME_S = 180.0
_UNBOUNDED_WIDTH = 400


def bench_command(
    suite: Annotated[Path, typer.Argument(metavar="SUITE.json", help="A list of tasks, with their sizes.")],
    tasks: Annotated[Path, typer.Option(metavar="DIR", help="The folder that the suite's paths start from.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default, runs/ and the suite's name.")] = None,
    time: Annotated[str | None, typer.Option(help="Each task's total, over all calls. By default, 3m.")] = None,
    budget: Annotated[int | None, typer.Option(help="Each task's total of judged candidates.")] = None,
    seed: Annotated[int | None, typer.Option(help="For the search's choices, never for the judge's inputs.")] = None,
    model: Annotated[str | None, typer.Option(help="A litellm name, as PROVIDER/NAME.")] = None,
    api_base: Annotated[str | None, typer.Option(metavar="URL", help="A local or self-hosted model server.")] = None,
    language: Annotated[list[str] | None, typer.Option(help="May be repeated. By default, the device's own.")] = None,
    device: Annotated[str | None, typer.Option(help="Only this one: cpu, cuda, rocm, xpu or such as cuda:1.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="The tasks with this in their path; may be repeated.")
    ] = None,
    every: Annotated[int, typer.Option(metavar="N", help="Every Nth task, from the first.")] = 1,
    max_autotune: Annotated[bool, typer.Option(help="Time torch.compile's max-autotune mode too.")] = True,
    config: Annotated[Path | None, typer.Option("--config", help="By default, ./farm.yaml if there is one.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the table as Markdown.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines alone on standard output.")] = False,
) -> None:
    """Search each task of a suite, and print the table. The same command resumes."""
    if markdown and as_json:
        raise InputError("choose --markdown or --json; table.md and table.json are both written in any case")
    require_a_count("budget", budget)
    require_a_count("every", every)
    settings = with_model(settings_from(config, device), model, api_base)
    seconds = seconds_in("time", time) or settings.search.time or _DEFAULT_TIME_S
    languages = languages_named(language) or None
    settings = override(settings, "search", time=seconds, budget=budget, seed=seed, language=languages)
    entries = read_suite(suite)
    folder = (out or Path("runs", suite.stem)).expanduser()
    baselines = (*BASELINES, AUTOTUNE) if max_autotune else BASELINES
    schedule = Schedule(chosen(entries, only or (), every), tasks_folder(tasks, entries), folder, settings, baselines)
    fault = schedule.run()
    if as_json:
        plain = table.as_plain(schedule.rows)
        print(*map(json.dumps, (*plain["rows"], {"summary": plain["summary"]})), sep="\n")
    elif markdown:
        print(table.as_markdown(schedule.rows), end="")
    else:
        console = Console(width=None if sys.stdout.isatty() else _UNBOUNDED_WIDTH)
        console.print(table.for_a_terminal(schedule.rows, console.width))
    if fault:
        raise fault
