"""Compare the parameter tuner with Kernel Tuner's strategies on recorded timings, and time its choices.

Files whose columns are the same count as one kernel on several devices, and serve as each other's priors.
Kernel Tuner is not a dependency: `pip install kernel_tuner==1.5.0`, or pass `--strategies` with no name.
"""

import argparse
import gc
import importlib.util
import json
import math
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from device_agents.records import InputError
from evolve.recordings import Recording, prior_for, read_recording
from evolve.replay import replay
from evolve.tuner import PointTuner
from mutators.parameters import read_template
from mutators.space import Point

BUDGETS = (10, 25, 50, 100)
STRATEGIES = ("random_sample", "genetic_algorithm", "pso", "adaptive_tabu_greywolf", "hybrid_vndx")
TIMED_CHOICES = 500

Shares = list[list[float]]  # of the optimum, by seed and then by budget


def share(recording: Recording, times_ms: Iterable[float | None]) -> float:
    return recording.optimum_ms / min(filter(None, times_ms), default=math.inf)


def ours(path: Path, recording: Recording, priors: Sequence[Path], seeds: range) -> Shares:
    traces = (next(replay(path, priors, max(BUDGETS), seed, 1)).trace for seed in seeds)
    return [[share(recording, (step.time_ms for step in trace[:budget])) for budget in BUDGETS] for trace in traces]


def theirs(strategy: str, recording: Recording, seeds: range) -> Shares:
    """A run for each budget, as some strategies plan by it. Like ours, it counts distinct points, failures included."""
    import kernel_tuner
    from constraint import FunctionConstraint

    choices = {name: list(values) for name, values in recording.space.choices.items()}
    listed = FunctionConstraint(lambda *point: point in recording.times_ms)

    def run(cache: Path, seed: int, budget: int) -> float:
        random.seed(seed)
        np.random.seed(seed)
        results, _ = kernel_tuner.tune_kernel(
            "recorded",
            "__global__ void recorded() {}",
            1,
            [],
            choices,
            restrictions=[listed],
            strategy=strategy,
            strategy_options={"max_fevals": budget},
            cache=cache,
            simulation_mode=True,
            quiet=True,
        )
        paid = {tuple(result[name] for name in choices) for result in results} & recording.times_ms.keys()
        if len(paid) > budget:
            raise RuntimeError(f"{strategy} measured {len(paid)} points on a budget of {budget}")
        return share(recording, map(recording.times_ms.get, paid))

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        cache = Path(folder, "cache.json")
        cache.write_text(as_cache(recording))
        return [[run(cache, seed, budget) for budget in BUDGETS] for seed in seeds]


def as_cache(recording: Recording) -> str:
    names = list(recording.space.choices)
    entries = {
        ",".join(map(str, point)): dict(zip(names, point, strict=True), time=time_ms or "RuntimeFailedConfig")
        for point, time_ms in recording.times_ms.items()
    }
    return json.dumps({"device_name": "replay", "kernel_name": "recorded", "tune_params_keys": names, "cache": entries})


def choice_times_ms(tuner: PointTuner, speed: Callable[[Point], float | None]) -> list[float]:
    gc.collect()  # of what imports and earlier runs left
    times_ms = []
    for _ in range(TIMED_CHOICES):
        start = time.perf_counter()
        point = tuner.next()
        times_ms.append(1000 * (time.perf_counter() - start))
        if point is None:
            break
        tuner.observe(point, speed(point))
    return times_ms


def in_a_recording(recording: Recording, priors: Sequence[Recording]) -> list[float]:
    tuner = PointTuner(recording.space, random.Random(0), [prior_for(recording.space, each) for each in priors])
    return choice_times_ms(tuner, lambda point: (time_ms := recording.times_ms[point]) and 1 / time_ms)


def in_a_million_points() -> list[float]:
    """A declared space of ten values for each of six parameters, with constraints, failures and made-up speeds."""
    values = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    template = read_template(
        f"PARAMS = {dict.fromkeys('ABCDEF', 1)}\nCHOICES = {dict.fromkeys('ABCDEF', values)}\n"
        "CONSTRAINTS = ['A * B <= 256', 'C % D == 0 or E > F']"
    )
    assert template

    def speed(point: Point) -> float | None:
        return None if point[2] * point[4] > 300 else 1 / (1 + sum(math.log(value / 6) ** 2 for value in point))

    return choice_times_ms(PointTuner(template.space, random.Random(0)), speed)


def row(name: str, spaces: Sequence[Shares]) -> str:
    """Means over spaces and seeds. The standard error is over seeds, since the spaces are fixed."""
    by_budget = np.mean(spaces, axis=0).T
    return f"| {name} | {' | '.join(f'{c.mean():.3f} ± {c.std(ddof=1) / len(c) ** 0.5:.3f}' for c in by_budget)} |"


def header(*names: object) -> str:
    return f"| {' | '.join(map(str, names))} |\n| --- |" + " ---: |" * (len(names) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replay", type=Path, help="a folder of .csv or .csv.gz files, one for each kernel and device")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--strategies", nargs="*", default=STRATEGIES, help="of Kernel Tuner")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("--seeds must be at least 2")
    if options.strategies and not importlib.util.find_spec("kernel_tuner"):
        parser.error("Kernel Tuner is not installed; install kernel_tuner==1.5.0, or pass --strategies with no name")
    try:
        recordings = {path: read_recording(path) for path in sorted(options.replay.glob("*.csv*"))}
    except InputError as error:
        parser.error(str(error))
    if not recordings:
        parser.error(f"{options.replay} holds no .csv or .csv.gz file")
    seeds, columns = range(options.seeds), {path: set(each.space.choices) for path, each in recordings.items()}
    others = {path: [each for each in columns if each != path and columns[each] == columns[path]] for path in columns}

    alone = {path: ours(path, each, [], seeds) for path, each in recordings.items()}
    helped = {path: ours(path, each, others[path], seeds) for path, each in recordings.items() if others[path]}
    print(header("Tuner", *BUDGETS))
    print(row("kernelfarm", list(alone.values())), flush=True)
    if helped:
        print(row(f"kernelfarm with priors ({len(helped)} spaces)", list(helped.values())), flush=True)
    for strategy in options.strategies:
        spaces = [theirs(strategy, each, seeds) for each in recordings.values()]
        print(row(f"Kernel Tuner `{strategy}`", spaces), flush=True)
    print(f"\nShare of the optimum ± standard error, on {len(recordings)} recorded spaces and {len(seeds)} seeds.\n")

    print(header("Space", *BUDGETS, f"{BUDGETS[0]} with priors"))
    for path, shares in alone.items():
        with_priors = f"{np.mean(helped[path], axis=0)[0]:.3f}" if path in helped else ""
        cells = " | ".join(f"{mean:.3f}" for mean in np.mean(shares, axis=0))
        print(f"| {path.name.partition('.csv')[0]} | {cells} | {with_priors} |")

    timed = {
        "Recordings": [ms for each in recordings.values() for ms in in_a_recording(each, [])],
        "Recordings, with priors": [
            ms for path in helped for ms in in_a_recording(recordings[path], [recordings[p] for p in others[path]])
        ],
        "A million points": in_a_million_points(),
    }
    print("\n" + header(f"Choosing each of {TIMED_CHOICES} points", "Median, ms", "Worst, ms"))
    for name, times_ms in timed.items():
        if times_ms:
            print(f"| {name} | {statistics.median(times_ms):.1f} | {max(times_ms):.1f} |")


if __name__ == "__main__":
    main()
