"""Time the model-written candidates again, closely, and write model_written/timings.csv.

Each task's candidates are dealt into races, twice over and differently. A race's own pace is then taken out by least
squares. Run it with nothing else going.
"""

import csv
import json
import math
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import suite

from device_agents.judge import timing
from device_agents.judge.judge import Judge
from device_agents.records import Depth, Task
from mutators.parameters import read_template

FOLDER = Path(__file__).with_name("model_written")
PASSES, RACE, ROUNDS = 2, 22, 16


@dataclass(frozen=True)
class Written:
    """`rough` is its speed-up as the search recorded it. Only an answer, and no tuning point, has a `turn`."""

    id: str
    run: str
    turn: int | None
    parent: str
    note: str
    source: str
    rough: float | None


def written() -> dict[str, list[Written]]:
    """By the task's name, in the order in which they were made."""
    pools: dict[str, list[Written]] = {}
    sources: dict[str, str] = {}
    for row in map(json.loads, (FOLDER / "candidates.jsonl").read_text().splitlines()):
        source = sources[row["id"]] = row["source"]
        if source is None:
            template = read_template(sources[row["parents"][0]])
            assert template is not None
            source = template.at(tuple(row["params"][name] for name in template.space.choices))[1]
        turn = row["turn"] if row["source"] else None
        each = Written(row["id"], row["run"], turn, row["parents"][0], row["note"] or "", source, row["speedup"])
        pools.setdefault(row["task"], []).append(each)
    return pools


def speeds() -> dict[str, float]:
    """By id, the speed-up over eager PyTorch of each that passed: the geometric mean of its passes."""
    with (FOLDER / "timings.csv").open() as file:
        rows = [(id, list(map(float, passes))) for _, id, *passes in list(csv.reader(file))[1:]]
    return {id: math.prod(passes) ** (1 / len(passes)) for id, passes in rows}


def measure(judge: Judge, task: Task, pool: list[Written], rng: random.Random) -> np.ndarray:
    """A row for each candidate, and a column for each pass. NaN where it failed."""
    count, results = math.ceil(len(pool) / RACE), []
    for number in range(PASSES):
        order = rng.sample(range(len(pool)), len(pool))
        for race, members in enumerate((order[start::count] for start in range(count)), number * count):
            verdicts = judge.time_together(task, [pool[index].source for index in members], ("eager",), 300.0)
            results += [
                (i, race, math.log(m.fitness)) for i, m in zip(members, verdicts, strict=True) if m and m.fitness
            ]
    design = np.array([np.eye(len(pool) + PASSES * count)[[i, len(pool) + race]].sum(0) for i, race, _ in results])
    paces = np.linalg.lstsq(design, np.array([value for _, _, value in results]))[0][len(pool) :]
    table = np.full((len(pool), PASSES), np.nan)
    for index, race, value in results:
        table[index, race // count] = math.exp(value - paces[race] + paces.mean())
    return table


def main() -> None:
    tasks, pools = suite.tasks(suite.parser(__doc__).parse_args()), written()
    timing.EFFORT[Depth.CONFIRM] = timing.Effort(ROUNDS, 0.0, 0.0, ROUNDS)  # the same rounds for every race
    with tempfile.TemporaryDirectory() as scratch, (FOLDER / "timings.csv").open("w", newline="") as file:
        writer, judge = csv.writer(file, lineterminator="\n"), Judge(Path(scratch), "cpu")
        writer.writerow(["task", "id", *(f"pass_{number + 1}" for number in range(PASSES))])
        try:
            for task in (each for each in tasks if each.name in pools):
                pool = [each for each in pools[task.name] if each.rough]
                table = measure(judge, task, pool, random.Random(0))
                passed = ~np.isnan(table).any(axis=1)
                rows = (r for r, ok in zip(zip(pool, table, strict=True), passed, strict=True) if ok)
                writer.writerows([task.name, each.id, *(f"{value:.4g}" for value in row)] for each, row in rows)
                file.flush()
                error = np.sqrt(np.log(table[passed]).var(axis=1, ddof=1).mean() / PASSES)
                print(
                    f"{task.name}: {passed.sum()} of {len(pool)} timed, with a standard error of {error:.1%}",
                    flush=True,
                )
        finally:
            judge.close()


if __name__ == "__main__":
    main()
