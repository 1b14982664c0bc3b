"""How often the judge sees a gain that is not there, and how well it sees a small loss that is."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import subjects

import evolve
from device_agents.judge import timing
from device_agents.judge.bench import Bench
from device_agents.judge.judge import Judge
from device_agents.records import Depth, Ratio
from device_agents.sandbox.children import Allowance

_NEIGHBOUR = """
import sys, threading
threading.Thread(target=lambda: (sys.stdin.read(), __import__("os")._exit(0)), daemon=True).start()
block = bytearray(64 << 20)
while True:
    bytes(block)
"""


@contextlib.contextmanager
def busy_neighbour() -> Iterator[None]:
    """A process that takes one core and all the memory bandwidth that it can."""
    with subprocess.Popen([sys.executable, "-c", _NEIGHBOUR], stdin=subprocess.PIPE):
        yield


def challenge(bench: Bench, challenger: str, holder: str) -> Ratio:
    """The race that decides a promotion, between two new processes."""
    with bench.temporary(challenger, Allowance(300), "run") as a, bench.temporary(holder, Allowance(300), "run") as b:
        for contestant in (a, b):
            bench.warm_up(contestant)
        return timing.challenge(bench, a, [b], Depth.FULL).over(b)


def comparisons(parts: list[str], count: int) -> None:
    plain, ten, eleven = (subjects.native("", passes) for passes in (1, 10, 11))
    with tempfile.TemporaryDirectory() as folder:
        judge = Judge(Path(folder))
        print(f"On {judge.device().kind}")
        with judge._bench(subjects.TASK) as bench:
            for part, conditions in (("quiet", contextlib.nullcontext), ("busy", busy_neighbour)):
                if part in parts:
                    with conditions():
                        ratios = [challenge(bench, plain, plain) for _ in range(count)]
                    spread = statistics.stdev(ratio.value for ratio in ratios)
                    gains = sum(ratio.is_gain for ratio in ratios)
                    print(f"Against itself, {part}: {gains} of {count} called a gain; spread {spread:.1%}", flush=True)
            if "slower" in parts:
                ratios = [challenge(bench, eleven, ten) for _ in range(count)]
                lower, plainly = sum(r.value < 1 for r in ratios), sum(r.high < 1 for r in ratios)
                print(f"With 10% more work: ranked lower in {lower} of {count}, and its whole interval in {plainly}")
        judge.close()


def twelve_equals() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.py") for number in range(13)]
        for file, source in zip(files, [subjects.TASK.source, *map(subjects.native, "abcdefghijkl")], strict=True):
            file.write_text(source)
        verdicts = evolve.evaluate(files[0], files[1:], quiet=True)
    figures = {"latency": [m.latency_ms for m in verdicts]}
    figures |= {f"speed-up over {name}": [m.speedup[name].value for m in verdicts] for name in ("eager", "compile")}
    for name, values in figures.items():
        middle = statistics.median(values)
        low, high = min(values) / middle - 1, max(values) / middle - 1
        print(f"Twelve equal kernels, {name}: {low:+.1%} to {high:+.1%} of their median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["quiet", "busy", "slower", "equals"], help="by default, all four")
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    if set(options.parts) - {"equals"}:
        comparisons(options.parts, options.count)
    if "equals" in options.parts:
        twelve_equals()


if __name__ == "__main__":
    main()
