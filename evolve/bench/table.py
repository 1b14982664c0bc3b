"""A suite's table, for a terminal, as Markdown and as JSON. The first two draw the same cells."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from device_agents.baselines import AUTOTUNE, BASELINES, LABELS
from device_agents.records import Ratio
from evolve.bench.means import THRESHOLDS, Means, Totals, add_up
from evolve.bench.row import BASELINE, RIVALS, Outcome, Row
from evolve.progress import dollars, duration, printable

_COLUMNS = (BASELINE, *BASELINES, AUTOTUNE, *RIVALS)
_WORDS = ("task", "tasks", "export", "found by", "over")  # the columns that hold no figures
_SHORT = {LABELS["compile"]: "compile", LABELS[AUTOTUNE]: "autotune", "roofline": "roof"}
_OUTCOMES = {
    Outcome.KERNEL: "with a kernel",
    Outcome.LIBRARY: "library-only",
    Outcome.FALLBACK: "fell back",
    Outcome.FAILED: "failed",
    Outcome.PENDING: "pending",
}
_LEGEND = (
    "Each ratio is the export's speed over that column's, with its 99% interval, from one race after the search. The "
    "baseline is the faster of eager and torch.compile. A fallback wraps the baseline, and so is 1.00x of it. A failed "
    "task counts as 1.0x in the means, since its user keeps the baseline, and as a miss in fast_p, the share of tasks "
    "that are correct and more than p times as fast. A mean that lacks some tasks says how many it has."
)


@dataclass(frozen=True)
class _Section:
    title: str
    header: list[str]
    lines: list[list[str]]


def _line(text: str, most: int = 400) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _ratio(ratio: Ratio) -> str:
    return f"{ratio.value:.2f}x" + (f" ({ratio.low:.2f}-{ratio.high:.2f})" if ratio.low < ratio.high else "")


def _money(cost_usd: float | None) -> str:
    return "no price" if cost_usd is None else dollars(cost_usd)


def _fails(row: Row, key: str) -> bool:
    return any(note.startswith((f"{LABELS.get(key)} fails", f"the {key} fails")) for note in row.notes)


def _speed(row: Row, key: str) -> str:
    return _ratio(row.speedup[key]) if key in row.speedup else "fails" if _fails(row, key) else "-"


def _speeds(title: str, rows: Sequence[Row], keys: list[str]) -> _Section:
    lines = [
        [
            row.task,
            row.outcome,
            f"{row.latency_ms:.4g}" if row.latency_ms else "-",
            *(_speed(row, key) for key in keys),
            f"{row.roofline_share:.0%}" if row.roofline_share else "-",
        ]
        for row in rows
    ]
    return _Section(title, ["task", "export", "ms", *(LABELS.get(key, key) for key in keys), "roofline"], lines)


def _searches(rows: Sequence[Row]) -> _Section:
    lines = [
        [
            row.task,
            _line(row.found_by, 48) or "-",
            duration(row.seconds),
            _money(row.cost_usd),
            f"{row.evaluations:,}",
            f"{row.evaluations_per_hour or 0:,.0f}",
            "-" if row.first_win_s is None else f"{row.first_win_s:.0f}s",
        ]
        for row in rows
        if row.evaluations
    ]
    return _Section("The searches", ["task", "found by", "time", "money", "judged", "an hour", "first win"], lines)


def _mean(means: Means, key: str) -> str:
    if key not in means.geomean:
        return "-"
    return _ratio(means.geomean[key]) + f", of {means.counted[key]}" * (means.counted[key] < means.tasks)


def _sections(rows: Sequence[Row], totals: Totals) -> list[_Section]:
    keys = [key for key in _COLUMNS if key == BASELINE or any(_speed(row, key) != "-" for row in rows)]
    groups = [("without algebra", totals.headline)] * bool(totals.algebra)
    groups.append(("all finished" if totals.outcomes[Outcome.PENDING] else "all", totals.all))
    named = [(f"{name} ({means.tasks})", means) for name, means in groups if means.tasks]
    sections = [
        _speeds("Speed", [row for row in rows if not row.algebra], keys),
        _speeds("Speed, where algebra removes most of the work", [row for row in rows if row.algebra], keys),
        _searches(rows),
        _Section(
            "Geometric means",
            ["tasks", *(LABELS.get(key, key) for key in keys)],
            [[name, *(_mean(means, key) for key in keys)] for name, means in named],
        ),
        _Section(
            "fast_p",
            ["tasks", "over", *(f"p = {p:g}" for p in THRESHOLDS)],
            [
                [name, key, *(f"{share:.0%}" for share in shares.values())]
                for name, means in named
                for key, shares in means.fast_p.items()
            ],
        ),
    ]
    return [section for section in sections if section.lines]


def _remarks(rows: Sequence[Row]) -> Iterator[str]:
    noted: dict[str, list[str]] = {}
    for row in rows:
        if row.cause:
            yield _line(f"{row.task} ({row.outcome}): {row.cause}")
        if row.algebra:
            yield _line(f"{row.task} is listed apart: {row.algebra}")
        for note in row.notes:
            noted.setdefault(note, []).append(row.task)
    yield from (f"{_line(', '.join(tasks))}: {_line(note)}" for note, tasks in noted.items())


def _in_sum(totals: Totals) -> str:
    counts = ", ".join(f"{totals.outcomes[each]} {words}" for each, words in _OUTCOMES.items() if totals.outcomes[each])
    text = f"{totals.tasks} task{'s' * (totals.tasks != 1)}{f' on {totals.device}' * bool(totals.device)}: {counts}. "
    text += f"{totals.evaluations:,} candidates in {duration(totals.seconds)}; money: {_money(totals.cost_usd)}."
    if totals.outcomes[Outcome.PENDING]:
        text += " The suite is unfinished, and pending tasks are in no mean; the same command goes on."
    return _line(text, 1000)


def for_a_terminal(rows: Sequence[Row], width: int) -> Group:
    """Where `width` is too little for a ratio and its interval side by side, the interval goes below."""
    totals, parts = add_up(rows), list[Table | Text]()
    for section in _sections(rows, totals):
        header, lines = section.header, [[_line(cell) for cell in line] for line in section.lines]
        if sum(max(map(len, column)) + 2 for column in zip(header, *lines, strict=True)) > width:
            header = [_SHORT.get(name, name) for name in header]
            lines = [[re.sub(r"^([\d.]+x) \((\S+)\)(?:,( ))?", _stacked, cell) for cell in line] for line in lines]
        table = Table(box=None, pad_edge=False, header_style="dim", collapse_padding=width < 120)
        for name in header:
            table.add_column(name, justify="left" if name in _WORDS else "right", overflow="fold")
        for line in lines:
            table.add_row(*map(Text, line))
        parts += [Text(section.title, "bold"), table, Text()]
    return Group(*parts, *map(Text, _remarks(rows)), Text(_in_sum(totals), "bold"), Text(_LEGEND, "dim"))


def _stacked(found: re.Match[str]) -> str:
    return f"{found[1]}\n{found[2]}" + "\n" * bool(found[3])


def _escaped(text: str) -> str:
    """An underscore within a word marks nothing, and task names are full of them."""
    return re.sub(
        r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )|(?<=\d)[.)](?= )", r"\\\g<0>", _line(text, 1000)
    )


def as_markdown(rows: Sequence[Row]) -> str:
    totals, blocks = add_up(rows), []
    for section in _sections(rows, totals):
        rule = ["---" if name in _WORDS else "---:" for name in section.header]
        lines = [section.header, rule, *([*map(_escaped, line)] for line in section.lines)]
        blocks += [f"### {section.title}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    blocks += ["\n".join(f"- {_escaped(remark)}" for remark in _remarks(rows)), _escaped(_in_sum(totals)), _LEGEND]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _split(record: dict[str, Any], key: str) -> dict[str, Any]:
    """Ratios, as the other commands print them: the values, and beside them the intervals."""
    values = {name: ratio["value"] for name, ratio in record[key].items()}
    return record | {key: values, "interval": {name: [r["low"], r["high"]] for name, r in record[key].items()}}


def as_plain(rows: Sequence[Row]) -> dict[str, Any]:
    summary = dataclasses.asdict(add_up(rows))
    summary |= {group: _split(summary[group], "geomean") for group in ("headline", "all")}
    return {"rows": [_split(dataclasses.asdict(row), "speedup") for row in rows], "summary": summary}
