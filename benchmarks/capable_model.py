"""Measure what a model gains through `ask` and `tell`, beside the same search with no key.

  open     seeds a campaign for each task under FOLDER/model, for the model to take its turns on
  no-key   searches each task again under FOLDER/no-key, to the same number of judged candidates
  report   times both bests beside the baselines, in a separate program, and prints the table
  keep     writes every answer with its measurement to --file, as JSON Lines

Lessons are kept in FOLDER, so that no earlier campaign helps.
"""

import argparse
import contextlib
import json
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

SEEDING_BUDGET = 4  # the baseline, TorchInductor's seed, and its first rewrites
FIGURES = ("accepted", "reason", "message", "depth", "latency_ms", "speedup", "speedup_eager", "speedup_compile")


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
        bests = [f"{name}={out / 'best.py'}" for name, out in (("keyless", theirs), ("model", ours)) if out.exists()]
        command = [sys.executable, Path(__file__).with_name("plain_timing.py"), ours.with_suffix(".py"), *bests]
        timed = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        summary, outcomes = evolve.status(ours), [bool(each["accepted"]) for each in answers(ours)]
        assert summary.best is not None
        keyless = timed["speedup"].get("keyless", float("nan"))
        figures.append((keyless, timed["speedup"]["model"], min(summary.best.speedup.values())))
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
    """A seed holds the reference's own text, so it is named but left out, as is any answer that quotes that text."""
    everything = {row["id"]: row for row in rows(out, "SELECT * FROM proposals")}
    for turn, answer in enumerate(answers(out), 1):
        parents = json.loads(answer["parents"])
        points = [row for row in everything.values() if row["operator"] == "tuning" and answer["id"] in row["parents"]]
        for row in (answer, *points):
            parent = everything[json.loads(row["parents"])[0]]
            evidence = json.loads(row["measurement"] or "{}").get("evidence", {})
            yield {
                "run": run,
                "task": task.name,
                "device": row["device"],
                "turn": turn,
                "id": row["id"],
                "operator": row["operator"],
                "parents": parents if row is answer else [answer["id"]],
                "parent_mutator": parent["mutator"],
                "parent_speedup": parent["speedup"],
                "note": row["note"],
                **{name: row[name] for name in FIGURES},
                "accepted": bool(row["accepted"]),
                "reason": row["reason"] or row["state"],
                "launches": evidence.get("launches"),
                "source": None if quotes(row["source"], task) else row["source"],
            }


def quotes(source: str, task: Task) -> bool:
    prose = [line.strip() for line in task.source.splitlines() if len(line.split()) > 7 and "=" not in line]
    return "def get_inputs" in source or any(line in source for line in prose if not line.startswith("def "))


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
