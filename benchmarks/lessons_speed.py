"""What a large book of lessons costs a campaign: `python -m benchmarks.lessons_speed [LESSONS] [TASKS]`."""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from archive.lessons import LessonBook, measured
from archive.lessons.file import transaction
from archive.records import Attempt
from device_agents.records import Device, Measurement, Problem, Ratio, Reason, Task, TaskInfo
from mutators.bottleneck import NAMES

CALLS = ("matmul", "conv2d", "softmax", "layer_norm", "sum", "gelu", "relu", "cumsum", "max_pool2d")


def main(lessons=100_000, tasks=1000):
    rng = random.Random(0)

    def problem(number):
        steps = ", ".join(f"torch.{call}(x)" for call in rng.sample(CALLS, 3))
        device = Device(f"kind {number % 3}", "", "cpu", "avx2", 2, 0)
        return Problem(Task("", f"def forward(x):\n    return {steps}, {number}"), TaskInfo((), ()), device, "cpp")

    def trial(number):
        note = f"change {number}, " + "described in a sentence " * 4
        where = problems[number * tasks // lessons]
        return measured.Trial(where, rng.choice(NAMES), f"{number:016x}", note, rng.lognormvariate(0, 0.3), "")

    def attempt(number):
        return Attempt(str(number), "", "", Measurement(Reason.OK, speedup={"eager": Ratio(number, number, number)}))

    problems = [problem(number) for number in range(tasks)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "lessons.db"
        with transaction(path, write=True) as db:
            measured.count(db, map(trial, range(lessons)))
        print(f"{lessons} lessons from {tasks} tasks: {path.stat().st_size / 1e6:.0f} MB")
        book, asking = LessonBook(path, sys.exit), problems[0]
        for name, action in {
            "recall": lambda number: book.recall(asking, rng.choice(NAMES)),
            "record": lambda number: book.record(asking, NAMES[0], attempt(1), attempt(number), f"note {number}"),
            "search": lambda number: book.search(text=f"change {number}"),
        }.items():
            seconds = []
            for number in range(2, 23):
                start = time.perf_counter()
                action(number)
                seconds.append(time.perf_counter() - start)
            print(f"{name}: {statistics.median(seconds) * 1e3:.1f} ms")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
