"""The `kernelfarm` command."""

import contextlib
import dataclasses
import importlib.metadata
import json
import signal
import sqlite3
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from archive.summary import Summary
from device_agents.languages import LANGUAGES
from device_agents.records import InfrastructureError, InputError
from evolve import agent_commands, api, desk_commands, folder, forecast_commands, tasks, terminal, verdicts
from evolve.bench.command import bench_command
from evolve.drafting import new_command
from evolve.mcp_server import mcp_command
from evolve.progress import LogLines, printable
from evolve.rebinning import rebin_command
from evolve.reporting import report_command
from evolve.snapshots import snapshot_command
from evolve.steering import steer_command
from evolve.tune_command import tune
from evolve.verifying import verify_command

app = typer.Typer(
    help="Give it a PyTorch operator, get back a faster kernel that is proven right.",
    epilog="Exit status: 0 success, 1 a rejected candidate, 2 bad usage or input, 3 a failure of the infrastructure.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

TaskArgument = Annotated[str, typer.Argument(metavar="TASK", help="A task file or folder, or example:NAME.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A campaign's folder.")]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Replace one of the task's constants.")
]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="By default, ./farm.yaml if there is one.")]
OnlyDevice = Annotated[str | None, typer.Option(help="Use only this one: cpu, cuda, rocm, xpu or such as cuda:1.")]
Backward = Annotated[bool, typer.Option("--backward", help="The task's backward pass, checked against autograd.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON lines alone on standard output.")]


def _emit(value: Any) -> None:
    print(json.dumps(value), flush=True)


def _show(summary: Summary, as_json: bool) -> None:
    if as_json:
        _emit(summary.to_dict())
    else:
        Console(width=None if sys.stdout.isatty() else 200).print(terminal.summary_table(summary))


def _version(wanted: bool) -> None:
    if wanted:
        print(f"kernelfarm {importlib.metadata.version('kernelfarm')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Print it.")] = False,
) -> None:
    pass


@app.command()
def run(
    task: Annotated[list[str], typer.Argument(metavar="TASK...", help="Task files or folders, or example:NAME.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where archive.db and best.py go.")],
    budget: Annotated[int | None, typer.Option(help="The campaign's total of judged candidates.")] = None,
    time: Annotated[str | None, typer.Option(help="Bounds this call: 90s, 10m, 3d.")] = None,
    seed: Annotated[int | None, typer.Option(help="For the search's choices, never for the judge's inputs.")] = None,
    model: Annotated[str | None, typer.Option(help="A litellm name, as PROVIDER/NAME.")] = None,
    api_base: Annotated[str | None, typer.Option(metavar="URL", help="A local or self-hosted model server.")] = None,
    language: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(LANGUAGES)}; may be repeated. By default, each device's own.")
    ] = None,
    device: OnlyDevice = None,
    sets: Sets = None,
    start: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="A kernel of yours to start from.")] = None,
    max_cost: Annotated[float | None, typer.Option(metavar="USD", help="The campaign's cap on money.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The campaign's cap on tokens, in and out.")] = None,
    target_speedup: Annotated[float | None, typer.Option(metavar="X", help="End a search at this speed-up.")] = None,
    roofline_share: Annotated[float | None, typer.Option(metavar="S", help="End one at this share, as 0.9.")] = None,
    stall: Annotated[int | None, typer.Option(metavar="N", help="End one after N candidates with no new best.")] = None,
    device_time: Annotated[str | None, typer.Option(help="The campaign's total, over all devices: 8h.")] = None,
    metrics: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve figures to Prometheus.")] = None,
    backward: Backward = False,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Search for a faster kernel. The same command resumes. With no limit given, the budget is 200 a task."""
    values = tasks.parse_sets(sets or [])
    plan = api.plan_run(
        task, out, budget, time, seed, model, api_base, language, device, values, start or [], config, max_cost,
        max_tokens, target_speedup, roofline_share, stall, device_time, metrics, backward,
    )  # fmt: skip
    console = Console(stderr=True)
    live = sys.stderr.isatty() and not console.is_dumb_terminal
    with terminal.LiveView(console) if live else contextlib.nullcontext(LogLines()) as progress:
        summary = api.carry_out(plan, progress)
    _show(summary, as_json)
    if summary.best and not as_json:
        others = f", and each best under {out / folder.KERNELS}" if len(summary.results) > 1 else ""
        print(f"\nWrote {folder.best_file(out, plan.tasks[0])}{others}")


@app.command("eval")
def evaluate(
    task: TaskArgument,
    candidates: Annotated[list[str], typer.Argument(metavar="CANDIDATE...", help="Files that define ModelNew.")],
    sets: Sets = None,
    timeout: Annotated[str | None, typer.Option(help="For one candidate, build included. By default, 5m.")] = None,
    baseline: Annotated[str | None, typer.Option(help='"eager" skips torch.compile.')] = None,
    device: OnlyDevice = None,
    target: Annotated[str | None, typer.Option(help="Only compile, for a card such as sm_90 or gfx942.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Add hardware counters to the evidence.")] = False,
    backward: Backward = False,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Give each candidate the full check, and time it beside the baselines."""
    values = tasks.parse_sets(sets or [])
    results = api.evaluate(
        task, candidates, set=values, timeout=timeout, baseline=baseline, device=device, target=target, profile=profile,
        backward=backward, config=config,
    )  # fmt: skip
    for path, m in zip(candidates, results, strict=True):
        if as_json:
            _emit({"candidate": path} | verdicts.figures(m))
        else:
            Console().print(terminal.verdict_text(path, m), soft_wrap=True)
    raise typer.Exit(int(not all(m.accepted for m in results)))


@app.command()
def status(
    out: Folder,
    watch: Annotated[bool, typer.Option("--watch", help="Follow it until its run ends, or Ctrl-C.")] = False,
    as_json: Json = False,
) -> None:
    """Show a live or finished campaign."""
    if not watch:
        return _show(api.status(out), as_json)
    with contextlib.suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not as_json:
            return terminal.follow(api.changes(out))
        for summary in api.changes(out):
            _show(summary, as_json)


@app.command()
def export(
    out: Folder,
    file: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.py", help="The file to write.")],
    task: Annotated[str | None, typer.Option(metavar="NAME", help="One of a campaign's several tasks.")] = None,
    device: Annotated[str | None, typer.Option(help="Only this one of its devices, by a part of the name.")] = None,
    language: Annotated[str | None, typer.Option(help="The fastest elite in this language.")] = None,
    as_json: Json = False,
) -> None:
    """Write the best kernels as a torch.library operator, in one file that runs without kernelfarm."""
    written = api.export(out, file, task=task, device=device, language=language)
    print(json.dumps({"file": str(written)}) if as_json else f"Wrote {written}")


@app.command()
def devices(config: ConfigFile = None, as_json: Json = False) -> None:
    """List devices and toolchains, with what is missing and how to get it."""
    for agent, device in api.agents_and_devices(config):
        if as_json:
            _emit(dataclasses.asdict(device) | {"agent": agent})
        else:
            Console().print(terminal.device_table(agent, device), "")


app.command()(desk_commands.ask)
app.command()(desk_commands.tell)
app.command()(desk_commands.serve)
app.command()(tune)
app.command()(forecast_commands.score)
app.command()(forecast_commands.train)
app.command("bench")(bench_command)
app.command("mcp")(mcp_command)
app.command("report")(report_command)
app.command("verify")(verify_command)
app.command("new")(new_command)
app.command("steer")(steer_command)
app.command("snapshot")(snapshot_command)
app.command("rebin")(rebin_command)
app.command()(agent_commands.agent)
app.command()(agent_commands.credentials)


@app.command()
def examples(as_json: Json = False) -> None:
    """List the bundled tasks."""
    for name, text in tasks.examples().items():
        task = tasks.EXAMPLE_PREFIX + name
        print(json.dumps({"task": task, "description": text}) if as_json else f"{task:<28}{text}")


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup keeps its meaning
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="kernelfarm")
    except (InputError, InfrastructureError, OSError, sqlite3.Error) as error:
        Console(stderr=True).print(Text.assemble(("error: ", "bold red"), printable(str(error))), soft_wrap=True)
        sys.exit(2 if isinstance(error, InputError) else 3)
