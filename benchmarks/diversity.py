"""Search each task with no key at one budget, on the default grid and in a single cell, and score both on that grid."""

import contextlib
import json
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import suite

import evolve
from archive import queries
from archive.grid import DEFAULT_GRID
from archive.records import Cell
from archive.summary import Summary

CONDITIONS = {"grid": list(DEFAULT_GRID.names), "single cell": []}


class Score(NamedTuple):
    coverage: float  # cells that hold an accepted attempt
    qd_score: float  # the sum over those cells of the best speed-up in each
    best: float
    judged: float


def score(out: Path, summary: Summary) -> Score:
    """Every accepted attempt counts, whatever grid the search had, and so do those that were only screened."""
    leaders: dict[tuple[str | None, Cell | None], float] = {}
    with contextlib.closing(queries.connect_read_only(out)) as db:
        for attempt in map(queries.attempt_from, db.query("SELECT * FROM proposals WHERE accepted")):
            m = attempt.measurement
            if m.own_kernel and m.fitness and attempt.language:
                place = attempt.language, DEFAULT_GRID.cell(attempt.source, m)
                leaders[place] = max(m.fitness, leaders.get(place, 0))
    best = summary.best
    proven = min(best.speedup.values()) if best and best.confirmed and best.mutator != "baseline" else 1.0
    return Score(len(leaders), sum(leaders.values()), proven, summary.evaluations)


def search(task: Path, out: Path, axes: list[str], budget: int, seed: int) -> Summary:
    config = task.with_name("farm.yaml")
    config.write_text(json.dumps({"search": {"axes": axes, "lessons": False}}))
    return evolve.run(task, out, budget=budget, seed=seed, config=config)


def overall(scores: list[Score]) -> Score:
    coverage, qd_score, best, judged = zip(*scores, strict=True)
    return Score(
        *map(statistics.fmean, (coverage, qd_score)), statistics.geometric_mean(best), statistics.fmean(judged)
    )


def show(task: str, scores: dict[str, list[Score]]) -> None:
    for condition, each in scores.items():
        mean, bests = overall(each), [one.best for one in each]
        print(
            f"| {task} | {condition} | {mean.coverage:.1f} | {mean.qd_score:.2f} | {mean.best:.2f}x "
            f"| {min(bests):.2f} to {max(bests):.2f} | {mean.judged:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = suite.parser(__doc__)
    parser.add_argument("--budget", type=int, default=40, help="judged candidates in each search")
    parser.add_argument("--seeds", type=int, default=3, help="searches of each task under each condition")
    parser.add_argument("--keep", type=Path, help="keep the campaigns in this folder; the same command resumes them")
    options = parser.parse_args()
    if min(options.budget, options.seeds) < 1:
        parser.error("--budget and --seeds must be at least 1")
    if not (tasks := suite.tasks(options)):
        parser.error(f"no task of {options.suite} has {' or '.join(options.only)} in its path")
    print("| Task | Search | Coverage | QD-score | Best | Range of best | Judged |")
    print("| --- | --- |" + " ---: |" * 5)
    everything: dict[str, list[Score]] = {condition: [] for condition in CONDITIONS}
    with tempfile.TemporaryDirectory() as scratch:
        for index, task in enumerate(tasks):
            file = Path(scratch, f"{task.name}.py")
            file.write_text(task.source)
            scores: dict[str, list[Score]] = {condition: [] for condition in CONDITIONS}
            for seed in range(options.seeds):
                for condition in sorted(CONDITIONS, reverse=(index + seed) % 2 == 1):  # so that drift favours neither
                    out = Path(options.keep or scratch, task.name, f"{condition.replace(' ', '-')}-{seed}")
                    summary = search(file, out, CONDITIONS[condition], options.budget, seed)
                    scores[condition].append(score(out, summary))
                    everything[condition].append(scores[condition][-1])
            show(task.name, scores)
    show("All", everything)
    print(
        f"\nOn {summary.device}, at a budget of {options.budget}, with {options.seeds} seeds. Best is the geometric"
        " mean of confirmed speed-ups over the faster baseline, with 1 where none was confirmed. The rest are means."
    )


if __name__ == "__main__":
    main()
