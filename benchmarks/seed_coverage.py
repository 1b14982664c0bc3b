"""Load each task, and give its starters and then TorchInductor's seeds the full check, until one passes."""

import collections
import tempfile
from pathlib import Path

import suite

from device_agents.judge.judge import Judge
from device_agents.records import Candidate, InputError, Job, Task


def seeded(judge: Judge, task: Task) -> tuple[str, list[str]]:
    """By what, and what happened up to that."""
    lines = []
    for kind, draw in (("starter", judge.starters), ("TorchInductor", judge.seeds)):
        found = draw(task)
        lines += [f"no {kind}: {found['why_not'] or 'no template applies'}"] * (not found["seeds"])
        for note, source in found["seeds"]:
            m = judge.evaluate(Job(task, Candidate(source, library_only=True), baselines=("eager",)))
            lines.append(f"{note}: {m.fitness:.2f}x eager" if m.accepted else f"{note}: {m.reason}: {m.message[:250]}")
            if m.accepted:
                return kind if len(lines) == 1 else f"{kind}, after a failure", lines
    return "nothing", lines


def main() -> None:
    tasks = suite.tasks(suite.parser(__doc__).parse_args())
    counts: collections.Counter[str] = collections.Counter()
    print("| Task | Seeded by | Verdicts |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        judge = Judge(Path(folder))
        for task in tasks:
            try:
                outcome, lines = seeded(judge, task)
            except InputError as error:
                outcome, lines = "refused", [str(error)]
            counts[outcome] += 1
            print(f"| {task.name} | {outcome} | {'; '.join(lines)} |".replace("\n", " "), flush=True)
        judge.close()
    print(f"\nOf {len(tasks)} tasks:", "; ".join(f"{name} {count}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
