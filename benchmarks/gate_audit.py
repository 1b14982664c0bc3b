"""What a bad forecaster costs a search, and whether the audit notices. The LLM is scripted and the device replayed.

The real loop runs on each pool of model_written/, whose timings the LLM proposes in a shuffled order. Its forecasts are
right, random, or the inverse of the truth, and all are 93% sure. The learned forecaster is off, so it cannot help.
"""

import argparse
import multiprocessing
import random
import statistics
import sys
import tempfile
from pathlib import Path

import pools

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import forecast_trial
from tests.replayed_device import BASELINE_MS

ARMS = ("none", *forecast_trial.FORECASTERS)


def trial(arm: str, speeds: list[float], budget: int, turn_s: float) -> tuple[float, bool, int]:
    """Its best as a share of the pool's, whether the audit faults the forecasts, and how many were asked for."""
    times_ms = [round(min(BASELINE_MS.values()) / speed, 4) for speed in speeds]
    with tempfile.TemporaryDirectory() as folder:
        forecaster = forecast_trial.FORECASTERS.get(arm)
        summary, requests = forecast_trial.search(Path(folder), times_ms, forecaster, budget, turn_s)
    noticed = any("costs" not in objection for objection in summary.surrogate.objections)
    asked = sum(request["operation"] == "forecast" for request in requests)
    return min(times_ms) / summary.best.latency_ms, noticed, asked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--budget", type=int, default=30)
    parser.add_argument("--turn", type=float, default=1.0, help="the seconds that the device takes over a job")
    options, speeds = parser.parse_args(), pools.speeds()
    timed = {task: [speeds[each.id] for each in pool if each.id in speeds] for task, pool in pools.written().items()}
    orders = [
        random.Random(f"{task} {seed}").sample(pool, len(pool))
        for task, pool in timed.items()
        for seed in range(options.seeds)
    ]
    print("| Forecasts | Share of the pool's best | Over ungated | Faulted | Forecasts asked for |")
    print("| --- |" + " ---: |" * 4)
    means = {}
    with multiprocessing.get_context("spawn").Pool(4) as workers:
        for arm in ARMS:
            jobs = [(arm, order, options.budget, options.turn) for order in orders]
            shares, down, asked = zip(*workers.starmap(trial, jobs, chunksize=1), strict=True)
            means[arm] = statistics.geometric_mean(shares)
            figures = f"{means[arm]:.3f} | {means[arm] / means['none']:.3f} | {sum(down)} of {len(down)}"
            print(f"| {arm} | {figures} | {statistics.fmean(asked):.0f} |", flush=True)


if __name__ == "__main__":
    main()
