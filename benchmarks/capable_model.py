"""Measure what a model gains through `ask` and `tell`, beside the same search with no key.

  open     seeds a campaign for each task under FOLDER/model, for the model to take its turns on
  no-key   searches each task again under FOLDER/no-key, with the same budget of judged candidates
  report   times both bests beside the baselines, in a separate program, and prints the table
  keep     writes every answer with its measurement to --file, as JSON Lines

Lessons are kept in FOLDER, so that no earlier campaign helps.
"""

import argparse
import contextlib
import json
import re
import sqlite3
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import suite

import evolve
from device_agents.records import Task
from mutators.parameters import read_template

SEEDING_BUDGET = 4  # the baseline, TorchInductor's seed, and its first rewrites


def search(task: Task, out: Path, budget: int) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    file, config = out.with_suffix(".py"), out.with_name("farm.yaml")
    file.write_text(task.source)
    config.write_text("search: {lessons: lessons.db}\n")
    evolve.run(file, out, budget=budget, config=config)


def rows(out: Path, sql: str) -> list[dict[str, Any]]:
    with contextlib.closing(sqlite3.connect(f"{(out / 'archive.db').resolve().as_uri()}?mode=ro", uri=True)) as db:
        db.row_factory = sqlite3.Row
        return [dict(row) for row in db.execute(sql)]


def answers(out: Path) -> list[dict[str, Any]]:
    return rows(out, "SELECT * FROM proposals WHERE llm_call IS NOT NULL ORDER BY number")


def report(tasks: list[Task], folder: Path) -> None:
    print("| Task | Accepted | Judged | Baseline ms | No key | With the model | As the judge has it |")
    print("| --- |" + " ---: |" * 6)
    figures, given = [], []
    for task in tasks:
        ours, theirs = folder / "model" / task.name, folder / "no-key" / task.name
        if not theirs.exists():
            sys.exit(f"there is no campaign at {theirs}; take the no-key step first")
        bests = [f"keyless={theirs / 'best.py'}", f"model={ours / 'best.py'}"]
        command = [sys.executable, Path(__file__).with_name("plain_timing.py"), ours.with_suffix(".py"), *bests]
        timed = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        summary, outcomes = evolve.status(ours), [bool(each["accepted"]) for each in answers(ours)]
        assert summary.best is not None
        figures.append((timed["speedup"]["keyless"], timed["speedup"]["model"], min(summary.best.speedup.values())))
        given += outcomes
        print(
            f"| {task.name} | {sum(outcomes)} of {len(outcomes)} | {summary.evaluations} "
            f"| {min(timed['ms']['eager'], timed['ms']['compile']):.2f} "
            "| {:.2f}x | {:.2f}x | {:.2f}x |".format(*figures[-1]),
            flush=True,
        )
    means = " | ".join(f"{statistics.geometric_mean(column):.2f}x" for column in zip(*figures, strict=True))
    print(f"| All, or geometric mean | {sum(given)} of {len(given)} | | | {means} |\n\nOn {summary.device}.")


def candidates(task: Task, out: Path, run: str) -> Iterator[dict[str, Any]]:
    """Each answer, then the points at which it was tuned. A seed holds the reference's text, so it is only named."""
    everything = {row["id"]: row for row in rows(out, "SELECT * FROM proposals")}
    for turn, answer in enumerate(answers(out), 1):
        points = [row for row in everything.values() if row["operator"] == "tuning" and answer["id"] in row["parents"]]
        for row in (answer, *points):
            parents, measurement = json.loads(row["parents"]), json.loads(row["measurement"] or "{}")
            parent, template = everything[parents[0]], read_template(row["source"])
            yield {
                "run": run,
                "task": task.name,
                "device": row["device"],
                "turn": turn,
                "id": row["id"],
                "operator": row["operator"],
                "parents": parents,
                "parent_mutator": parent["mutator"],
                "parent_speedup": rounded(parent["speedup"]),
                "accepted": bool(row["accepted"]),
                "reason": row["reason"] or row["state"],
                "message": row["message"],
                "depth": row["depth"],
                "latency_ms": rounded(row["latency_ms"]),
                "speedup": rounded(row["speedup"]),
                "ratios": {
                    name: [rounded(ratio[key]) for key in ("value", "low", "high")]
                    for name, ratio in (measurement.get("speedup", {}) | measurement.get("versus", {})).items()
                    if name in ("eager", "compile", "best")
                },
                "busy_machine": measurement.get("evidence", {}).get("busy_machine"),
                "params": dict(zip(template.space.choices, template.point, strict=True)) if template else {},
                "note": row["note"] if row is answer else None,
                "source": row["source"] if row is answer and not quotes(row["source"], task) else None,
            }


def rounded(figure: float | None) -> float | None:
    return figure and float(f"{figure:.4g}")


def quotes(source: str, task: Task) -> bool:
    """Whether it holds the task's prose or its inputs. Every solution shares the constructor's signature."""
    prose = [line.strip() for line in task.source.splitlines() if len(line.split()) > 7 and "=" not in line]
    copied = any(line in source for line in prose if not line.startswith("def "))
    return copied or bool(re.search(r"^(def get_inputs|class Model\b)", source, re.MULTILINE))


def main() -> None:
    parser = suite.parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--step", choices=("open", "no-key", "report", "keep"), required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--file", type=Path, help="for keep; it is added to")
    options = parser.parse_args()
    tasks, folder = suite.tasks(options), options.folder
    if options.step == "report":
        return report(tasks, folder)
    for task in tasks:
        ours = folder / "model" / task.name
        if options.step == "open":
            search(task, ours, SEEDING_BUDGET)
        elif options.step == "no-key":
            search(task, folder / "no-key" / task.name, evolve.status(ours).evaluations)
        else:
            with options.file.open("a") as file:
                file.writelines(json.dumps(each) + "\n" for each in candidates(task, ours, folder.name))


if __name__ == "__main__":
    main()
