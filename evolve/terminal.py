"""What the command line draws."""

import json
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from archive.gate_reports import SurrogateSummary
from archive.summary import Best, Result, Summary
from archive.yields import Yield
from device_agents.baselines import BASELINES, LABELS
from device_agents.languages import LANGUAGES
from device_agents.records import YOUR_HARNESS, Device, Measurement
from evolve.progress import Progress, dollars, duration, printable, speedups, spend

_ENOUGH_AUDITS = 10


def _rows(rows: list[tuple[str, RenderableType]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(label, Text(printable(value)) if isinstance(value, str) else value)
    return table


def _check(best: Best) -> str:
    return "from before an upgrade" if best.outdated else "confirmed" if best.confirmed else ""


def _style(best: Best) -> str:
    return "bold green" if best.mutator != "baseline" and not best.outdated and min(best.speedup.values()) > 1 else ""


def _best_rows(best: Best) -> list[tuple[str, RenderableType]]:
    what = "the baseline: nothing has beaten it" if best.mutator == "baseline" else f"{best.id} ({best.mutator})"
    share = f", {best.roofline_share:.0%} of the roofline" if best.roofline_share else ""
    rows: list[tuple[str, RenderableType]] = [
        ("best", f"{what}, {best.latency_ms:.4g} ms{share}" + (f", {check}" if (check := _check(best)) else ""))
    ]
    for name, value in best.speedup.items():
        interval = "  (99% interval {:.2f} to {:.2f})".format(*best.interval[name])
        rows.append(("", Text.assemble((f"{value:.2f}x", _style(best)), f" {LABELS[name]}", (interval, "dim"))))
    rows += [("judged by", best.judged_by)] * (best.judged_by == YOUR_HARNESS)
    lines = _workload_lines(best.workloads, best.sol_score)
    return rows + [("" if at else "workloads", line) for at, line in enumerate(lines)]


def _workload_lines(workloads: Iterable[Mapping[str, Any]], sol_score: float | None) -> list[str]:
    lines = [
        f"{row['sizes']} ({'held back' if row['held_back'] else 'weight ' + format(row['weight'], 'g')}): "
        f"{row['latency_ms']:.4g} ms, {speedups(row['speedup'])}"
        for row in workloads
        if row["latency_ms"]
    ]
    return lines + ([f"SOL score {sol_score:.3f}, by this device's roofline"] if sol_score is not None else [])


def _surrogate_rows(s: SurrogateSummary) -> list[tuple[str, RenderableType]]:
    lines = []
    if s.forecasts:
        saved = f"which saved {duration(s.device_seconds_saved)} of device time"
        lines.append(
            f"skipped {s.skipped:,} of {s.forecasts:,}, {saved}; forecasts took {duration(s.forecast_seconds)}"
        )
    if s.calibration_error is not None:
        lines.append(f"calibration error {s.calibration_error:.2f}, on the last {s.calibrated_on:,} results")
    if s.winners_lost is not None:
        telling = s.audited_winners and s.audited >= _ENOUGH_AUDITS
        lost = f", so about {s.winners_lost:,.0f} winners are still skipped" if telling else ""
        lines.append(f"audit: {s.audited_winners:,} of {s.audited:,} drawn from the skipped won a title{lost}")
    lines += [f"{'standing down' if s.standing_down else 'not heeded'}: {text}" for text in s.objections]
    return [("" if at else "surrogate", line) for at, line in enumerate(lines)]


def _cells(elites: Mapping[str, int]) -> str:
    return (
        ", ".join(f"{count} {LANGUAGES[name].label}" for name, count in elites.items() if name in LANGUAGES) or "none"
    )


def _results_table(results: list[Result], most: int | None) -> Table:
    """What is the same in every row is left to the lines below it."""
    names = [name for name in ("task", "device") if len({getattr(each, name) for each in results}) > 1]
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in (*names, "cells"):
        table.add_column(name, overflow="fold")
    baselines = [*dict.fromkeys(name for each in results if each.best for name in each.best.speedup)] or BASELINES
    for name in ("judged", "best ms", *(f"over {name}" for name in baselines)):
        table.add_column(name, justify="right")
    table.add_column("", style="dim")
    for result in results[:most]:
        cells = [Text(printable(getattr(result, name))) for name in names]
        cells += [Text(_cells(result.elites)), Text(f"{result.evaluations:,}")]
        if best := result.best:
            ratios = (f"{best.speedup[name]:.2f}x" if name in best.speedup else "" for name in baselines)
            standing = "baseline" if best.mutator == "baseline" else _check(best)
            standing += f" (by {YOUR_HARNESS})" * (best.judged_by == YOUR_HARNESS)
            cells += [Text(f"{best.latency_ms:.4g}"), *(Text(each, _style(best)) for each in ratios), Text(standing)]
        table.add_row(*cells)
    if most and len(results) > most:
        table.add_row(f"and {len(results) - most} more")
    return table


def _yields_table(yields: list[Yield]) -> Table:
    """The most rewarding first. Empty columns, such as the spend of a search with no model, are left out."""
    rows = [
        {
            "operator": each.operator,
            "model": each.model,
            "calls": f"{each.calls:,}" if each.calls else "",
            "tokens": f"{each.tokens:,}" if each.tokens else "",
            "cost": "" if each.cost_usd is None else dollars(each.cost_usd),
            **{
                name: f"{getattr(each, name):,}" * bool(each.judged)
                for name in ("judged", "accepted", "elites", "bests")
            },
            "reward": f"{each.reward:.2f}" * bool(each.judged),
        }
        for each in sorted(yields, key=lambda each: (-each.reward, -each.judged))
    ]
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    for name in names:
        is_text = name in ("operator", "model")
        table.add_column(name, justify="left" if is_text else "right", no_wrap=name != "model", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(row[name])) for name in names))
    return table


def summary_table(summary: Summary, most_results: int | None = None) -> RenderableType:
    standing = _standing(summary, _state(summary), most_results=most_results)
    return Group(standing, "", _yields_table(summary.yields)) if summary.yields else standing


def follow(summaries: Iterable[Summary]) -> None:
    """Draw each in the place of the one before."""
    with Live(auto_refresh=False) as live:
        for summary in summaries:
            note = f"last change at {time.strftime('%H:%M:%S')}; Ctrl-C leaves the run going"
            parts: list[RenderableType] = (
                [Text(note, "dim"), "", summary_table(summary, 12)] if summary.live else [summary_table(summary)]
            )
            live.update(Group(*parts), refresh=True)


def _state(summary: Summary) -> tuple[str, RenderableType]:
    if summary.live:
        return "live", Text(printable(summary.live), "green" if summary.live == "searching" else "yellow")
    return "stopped", summary.stopped or "without a word, as after a kill or in a snapshot; the same command resumes"


def _standing(summary: Summary, *state: tuple[str, RenderableType], most_results: int | None = None) -> RenderableType:
    several = len(summary.results) > 1
    shared = (name for name in ("task", "device") if len({getattr(each, name) for each in summary.results}) <= 1)
    rows: list[tuple[str, RenderableType]] = [(name, getattr(summary, name)) for name in shared]
    rows += _best_rows(summary.best) if summary.best and not several else []
    outcomes = ", ".join(f"{count:,} {reason}" for reason, count in summary.outcomes.items())
    rows.append(("judged", f"{summary.evaluations:,}" + (f" ({outcomes})" if outcomes else "")))
    if summary.unjudged:
        rows.append(("not judged", ", ".join(f"{count:,} {state}" for state, count in summary.unjudged.items())))
    rows += [("cells", _cells(result.elites)) for result in summary.results if not several]
    rows += _surrogate_rows(summary.surrogate)
    rows += [("spend", f"{duration(summary.device_seconds)} of device time; {spend(summary)}"), *state]
    return Group(_results_table(summary.results, most_results), "", _rows(rows)) if several else _rows(rows)


def _resource_use(kernel: Mapping[str, Any]) -> str:
    units = {"registers": "registers", "shared_bytes": "bytes of shared memory", "spills": "spills"}
    known = [f"{kernel[key]} {unit}" for key, unit in units.items() if kernel.get(key) is not None]
    return f"{kernel.get('name')}: {', '.join(known)}" if known else ""


def verdict_text(name: str, m: Measurement) -> Text:
    text = Text.assemble((printable(name), "bold"), ": ", ("accepted", "green") if m.accepted else ("rejected", "red"))
    if not m.accepted:
        text.append(f" ({m.reason})\n{printable(m.message)}")
    elif m.latency_ms is not None:
        text.append(f", {m.latency_ms:.4g} ms, {speedups({key: r.value for key, r in m.speedup.items()})}")
        text.append(f", {m.roofline_share:.0%} of the roofline" if m.roofline_share else "")
    lines = [*m.notes, *dict.fromkeys(filter(None, map(_resource_use, m.evidence.get("kernels") or ())))]
    lines += _workload_lines(m.evidence.get("workloads", ()), m.evidence.get("sol_score"))
    lines += [f"counters: {json.dumps(m.evidence['counters'])}"] if m.evidence.get("counters") else []
    return text.append("".join(f"\n{printable(line)}" for line in lines), "dim")


def device_table(agent: str, device: Device) -> Table:
    unit = "threads" if device.backend == "cpu" else "multiprocessors"
    rates = f"{device.bandwidth_gb_s} GB/s from memory, {device.peak_gflop_s} GFLOP/s in float32"
    place = device.backend if device.backend == "cpu" else f"{device.backend}:{device.index}"
    rows: list[tuple[str, RenderableType]] = [
        ("device", Text.assemble((printable(device.name), "bold"), printable(f" ({place}, on {agent})"))),
        ("", f"{device.isa}, {device.cores} {unit}, {device.memory_bytes / 2**30:.0f} GiB"),
        ("measured", rates if device.bandwidth_gb_s else "not yet, as it takes no work just now"),
        *device.details.items(),
    ]
    for tool in device.toolchains:
        runs = tool.language in LANGUAGES and device.backend in LANGUAGES[tool.language].backends
        if tool.version:
            rows.append((tool.language, tool.version + ("" if runs else " (builds for a card; see eval --target)")))
        else:
            missing = printable(f"missing; install it with: {tool.remedy}")
            rows.append((tool.language, Text(missing, "yellow" if runs else "dim")))
    if device.backend == "cpu":
        rows.append(("card", "none in use. For one, install its driver and its vendor's build of PyTorch."))
    gaps = printable("\n".join(device.sandbox_gaps))
    return _rows([*rows, ("sandbox", Text(gaps, "yellow") if gaps else "complete")])


class LiveView(Progress):
    """A panel that is redrawn below the lines of events."""

    def __init__(self, console: Console) -> None:
        self._console, self._started = console, time.monotonic()
        self._summary: Summary | None = None
        self._phase = "starting"
        self._budget: int | None = None
        self._time_s: float | None = None
        # Drawing takes the processor that is being timed, so it is done seldom.
        self._live = Live(console=console, get_renderable=self._panel, refresh_per_second=1, transient=True)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def say(self, line: str) -> None:
        self._console.print(
            Text.assemble((f"{duration(time.monotonic() - self._started):>6}  ", "dim"), printable(line))
        )

    def plan(self, budget: int | None, time_s: float | None) -> None:
        self._budget, self._time_s = budget, time_s

    def phase(self, text: str) -> None:
        self._phase = text

    def update(self, summary: Summary) -> None:
        self._summary = summary

    def _panel(self) -> Panel:
        elapsed, judged = time.monotonic() - self._started, self._summary.evaluations if self._summary else 0
        done = max(elapsed / self._time_s if self._time_s else 0, judged / self._budget if self._budget else 0)
        line = f"{self._phase}  ·  {duration(elapsed)}" + (f" of {duration(self._time_s)}" if self._time_s else "")
        line += f"  ·  {judged:,} of {self._budget:,} candidates" if self._budget else ""
        parts: list[RenderableType] = [Text(line), ProgressBar(total=1, completed=done)]
        parts += [_standing(self._summary, most_results=12)] if self._summary else []
        return Panel(Group(*parts), title="kernelfarm", subtitle="Ctrl-C stops; the same command resumes", expand=True)
