"""Measure what a model gains through `ask` and `tell`, beyond where `kernelfarm bench` got with no key.

open     copies each chosen task's campaign from bench's folder into FOLDER, for the model to take its turns on
report   times both bests beside the baselines, in a separate program, and prints the table
keep     writes every answer with its measurement to --file, as JSON Lines
"""

import argparse
import contextlib
import json
import re
import sqlite3
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cross_check import plain_timing

import evolve
from device_agents.records import Task
from mutators.parameters import read_template


def rows(out: Path, sql: str) -> list[dict[str, Any]]:
    with contextlib.closing(sqlite3.connect(f"{(out / 'archive.db').resolve().as_uri()}?mode=ro", uri=True)) as db:
        db.row_factory = sqlite3.Row
        return [dict(row) for row in db.execute(sql)]


def answers(out: Path) -> list[dict[str, Any]]:
    return rows(out, "SELECT * FROM proposals WHERE llm_call IS NOT NULL ORDER BY number")


def report(campaigns: list[Path], folder: Path) -> None:
    print("| Task | Accepted | No key | With the model | Gain |\n| --- |" + " ---: |" * 4)
    figures, given = [], []
    for keyless in campaigns:
        ours = folder / keyless.name
        evolve.run(task_file(ours), ours, budget=1)  # the budget is spent, so this only confirms the best
        speedup = plain_timing(ours, keyless=keyless / "best.py", model=ours / "best.py")["speedup"]
        outcomes = [bool(each["accepted"]) for each in answers(ours)]
        figures.append((speedup["keyless"], speedup["model"], speedup["model"] / speedup["keyless"]))
        given += outcomes
        cells = " | ".join(f"{figure:.2f}x" for figure in figures[-1])
        print(f"| {task_of(ours).name} | {sum(outcomes)} of {len(outcomes)} | {cells} |", flush=True)
    means = " | ".join(f"{statistics.geometric_mean(column):.2f}x" for column in zip(*figures, strict=True))
    print(f"| All, or geometric mean | {sum(given)} of {len(given)} | {means} |\n\nOn {evolve.status(ours).device}.")


def task_of(out: Path) -> Task:
    return Task(**rows(out, "SELECT name, source FROM tasks")[0])


def task_file(out: Path) -> Path:
    task = task_of(out)
    (file := out / f"{task.name}.py").write_text(task.source)
    return file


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bench", type=Path, help="the folder that bench wrote")
    parser.add_argument("only", nargs="+", help="the tasks whose path contains one of these")
    parser.add_argument("--step", choices=("open", "report", "keep"), required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--file", type=Path, help="for keep; it is added to")
    options = parser.parse_args()
    table = json.loads((options.bench / "table.json").read_text())["rows"]
    campaigns = [options.bench / row["campaign"] for row in table if any(part in row["task"] for part in options.only)]
    if options.step == "report":
        return report(campaigns, options.folder)
    for keyless in campaigns:
        ours = options.folder / keyless.name
        if options.step == "open":
            print(evolve.snapshot(keyless, ours))
        else:
            with options.file.open("a") as file:
                found = candidates(task_of(ours), ours, options.folder.name)
                file.writelines(json.dumps(each) + "\n" for each in found)


if __name__ == "__main__":
    main()
