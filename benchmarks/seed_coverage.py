"""Load each task, draw its starters and TorchInductor's seed, and give the first of each kind the judge's check."""

import collections
import tempfile
from pathlib import Path

import suite

from device_agents.judge.judge import Judge
from device_agents.records import Candidate, Depth, InputError, Job, Task


def first_accepted(judge: Judge, task: Task, found: dict, depth: Depth) -> tuple[bool, str]:
    """Whether one passes, and what happened up to it."""
    lines = []
    for note, source in found["seeds"]:
        m = judge.evaluate(Job(task, Candidate(source, library_only=True), depth, baselines=("eager",)))
        lines.append(f"{m.fitness:.2f}x ({note})" if m.accepted else f"{m.reason} ({note}): {m.message[:200]}")
        if m.accepted:
            return True, "; ".join(lines)
    return False, "; ".join(lines) or f"none: {found['why_not'] or 'no template applies'}"


def main() -> None:
    tasks = suite.tasks(suite.parser(__doc__).parse_args())
    counts: collections.Counter[str] = collections.Counter()
    print("| Task | Starter, fully checked, over eager | Seed, screened |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        judge = Judge(Path(folder))
        for task in tasks:
            try:
                has_starter, starter = first_accepted(judge, task, judge.starters(task), Depth.FULL)
                has_seed, seed = first_accepted(judge, task, judge.seeds(task), Depth.SCREEN)
                counts.update(starter=has_starter, seed=has_seed, neither=not (has_starter or has_seed))
            except InputError as error:
                starter, seed = f"refused: {error}", ""
                counts["refused"] += 1
            print(f"| {task.name} | {starter} | {seed} |".replace("\n", " "), flush=True)
        judge.close()
    print(f"\nOf {len(tasks)} tasks:", ", ".join(f"{name} {count}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
