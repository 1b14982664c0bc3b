"""The command that searches parameters alone."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from evolve import api, tasks, terminal
from evolve.progress import LogLines, printable, speedups
from evolve.traces import Step, Trace
from evolve.tuning import TUNED_FILE, DeviceTrace


def tune(
    task: Annotated[str | None, typer.Argument(metavar="[TASK]", help="A KernelBench file, or example:NAME.")] = None,
    candidate: Annotated[str | None, typer.Argument(metavar="[CANDIDATE]", help="It has PARAMS and CHOICES.")] = None,
    replay: Annotated[Path | None, typer.Option(metavar="FILE", help="Recorded timings, in a device's place.")] = None,
    prior: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Timings from another device; may be repeated.")
    ] = None,
    budget: Annotated[int, typer.Option(help="Points to measure.")] = api.TUNING_BUDGET,
    seed: Annotated[int | None, typer.Option(help="For the search's choices. A replay's is 0 by default.")] = None,
    repeats: Annotated[int, typer.Option(help="Independent searches.")] = 1,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the campaign and tuned.py here.")] = None,
    time: Annotated[str | None, typer.Option(help="Bounds each repeat: 90s, 10m, 3d.")] = None,
    device: Annotated[str | None, typer.Option(help="Only this one: cpu, cuda, rocm, xpu or such as cuda:1.")] = None,
    sets: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Replace one of the task's constants.")
    ] = None,
    config: Annotated[Path | None, typer.Option("--config", help="By default, ./farm.yaml if there is one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines alone on standard output.")] = False,
) -> None:
    """Search a kernel's parameters alone, on a device or on recorded timings."""
    console, values = Console(stderr=True), tasks.parse_sets(sets or [])
    live = sys.stderr.isatty() and not console.is_dumb_terminal and not replay
    traces: list[Trace | DeviceTrace] = []
    try:
        with terminal.LiveView(console) if live else contextlib.nullcontext(LogLines()) as progress:
            traces += api.traces(
                task, candidate, replay, prior or (), budget, seed, repeats, out, time, device, values, config, progress
            )
    finally:  # a fault in one repeat does not lose those before it
        for trace in traces:
            print(json.dumps(trace.to_dict()) if as_json else printable(_text(trace)))
    if out and not as_json and traces and traces[0].best:
        print(f"Wrote {out / TUNED_FILE}")
    raise typer.Exit(int(not replay and not all(trace.best for trace in traces)))


def _line(step: Step) -> str:
    time = "failed" if step.time_ms is None else f"{step.time_ms:.4g} ms"
    return f"{time:>11}  {' '.join(f'{name}={value!r}' for name, value in step.params.items())}"


def _text(trace: Trace | DeviceTrace) -> str:
    lines = [f"{number:>4} {_line(step)}" for number, step in enumerate(trace.trace, 1)]
    lines.append(f"best {_line(trace.best)}" if trace.best else "no point passed")
    if isinstance(trace, DeviceTrace):
        lines += [f"On {trace.device}, that is {speedups(trace.speedup)}."] if trace.speedup else []
        lines += [f"The first failure was {trace.first_failure}"] if trace.first_failure else []
    return "\n".join([*lines, ""])
