"""Score a model's forecasts of the model-written candidates, beside the learned forecaster's and chance.

On each task the first run's candidates count as measured, and the second run's answers are the pool to forecast.

  open     makes a campaign for each task under FOLDER, in which the pool waits, shuffled and with no timings.
           The model then takes `kernelfarm ask FOLDER/TASK --kind forecast` and `tell` until none is left.
  keep     writes its replies to model_written/forecasts.jsonl
  report   scores that file, and needs neither FOLDER nor KernelBench
"""

import argparse
import contextlib
import json
import random
import sqlite3
import tempfile
from pathlib import Path

import numpy as np
import pools
import suite

from archive import queries
from archive.records import BEST, Proposal
from archive.writer import Writer
from device_agents.judge.judge import Judge
from device_agents.records import Measurement, Ratio, Reason, Task
from evolve.config import Config
from surrogate import metrics, odds
from surrogate.bins import BINS, bin_of
from surrogate.cases import Case, Forecast, Kernel, Labelled, Setting
from surrogate.learned import Learner
from surrogate.llm import read_forecast
from surrogate.record import TrackRecord
from surrogate.tickets import LEARNED, LLM

REPLIES = pools.FOLDER / "forecasts.jsonl"


def split(pool: list[pools.Written], speeds: dict[str, float]) -> tuple[list[pools.Written], list[pools.Written]]:
    """Those that count as measured, with the fastest last, and those to forecast."""
    known = sorted((each for each in pool if each.run == pool[0].run and each.id in speeds), key=lambda e: speeds[e.id])
    return known, [each for each in pool if each.run != pool[0].run and each.turn is not None]


def open_campaign(judge: Judge, task: Task, pool: list[pools.Written], out: Path) -> None:
    speeds = pools.speeds()
    known, asked = split(pool, speeds)
    info = judge.prepare(task, ("eager",))
    out.mkdir(parents=True)
    with contextlib.closing(Writer(out / queries.FILE_NAME, Config().stored())) as writer:
        store = writer.store(task, judge.device(), info)
        for each in known:
            speed, waiting = speeds[each.id], store.propose(Proposal(each.source, "start", note=each.id))
            ratios = {"eager": Ratio(speed, speed, speed)}
            m = Measurement(Reason.OK, latency_ms=info.baseline_ms["eager"] / speed, speedup=ratios, own_kernel=True)
            if waiting:
                store.record_verdict(waiting.id, each.source, m, {BEST: None} if each is known[-1] else {})
        for each in random.Random(task.name).sample(asked, len(asked)):
            store.propose(Proposal(each.source, "mutation", note=each.id))


def keep(folder: Path) -> None:
    """The first reply about each, so that none is a second guess."""
    sql = """
        SELECT p.note, c.reply, min(c.number) FROM llm_calls c JOIN proposals p ON p.id = c.proposal
        WHERE c.kind = 'forecast' GROUP BY p.id ORDER BY c.number
        """
    with REPLIES.open("w") as file:
        for path in sorted(folder.glob(f"*/{queries.FILE_NAME}")):
            with contextlib.closing(sqlite3.connect(path)) as db:
                for id, reply, _ in db.execute(sql):
                    print(json.dumps({"task": path.parent.name, "id": id, "reply": reply}), file=file)


def report() -> None:
    replies = {row["id"]: row["reply"] for row in map(json.loads, REPLIES.read_text().splitlines())}
    speeds, cases = pools.speeds(), list[Labelled]()
    made = {name: list[Forecast | None]() for name in ("Capable model", "Learned", "Both, evenly", "Base rate")}
    for task, pool in pools.written().items():
        (known, asked), learner, setting = split(pool, speeds), Learner(), Setting(task, "device")
        for each in known:
            learner.observe(setting, anchor := Kernel(each.source, speeds[each.id]))
        seen = np.bincount([bin_of(speeds[each.id] / speeds[known[-1].id]) for each in known], minlength=len(BINS)) + 1
        usual = Forecast(tuple(seen / seen.sum()), 1 / (len(known) + 2))
        for each in (each for each in asked if each.id in replies):
            case = Case(setting, anchor, Kernel(each.source))
            cases.append(Labelled(case, speeds[each.id] / speeds[known[-1].id] if each.id in speeds else None, task))
            both = {LLM: read_forecast(replies[each.id]), LEARNED: learner.forecast([case])[0]}
            mixed = odds.forecast_of(TrackRecord().combine({name: f for name, f in both.items() if f}))
            for column, forecast in zip(made.values(), (*both.values(), mixed, usual), strict=True):
                column.append(forecast)
    made["Chance"] = [metrics.IGNORANCE] * len(cases)
    print(f"{len(cases)} candidates in {len({case.pool for case in cases})} pools\n")
    print("| Forecaster | Accuracy | Brier | CRPS | Calibration | Failure Brier | Top tenth | Top quarter | Top half |")
    print("| --- |" + " ---: |" * 8)
    for name, forecasts in made.items():
        s = metrics.score(cases, forecasts)
        figures = (s.accuracy, s.brier, s.crps, s.calibration_error, s.failure_brier, *s.recovered.values())
        print(f"| {name} | {' | '.join(f'{figure:.3f}' for figure in figures)} |")
    print(f"\nFrom the top tenth of each pool:\n\n| Task | {' | '.join(made)} |\n| --- |" + " ---: |" * len(made))
    for task in dict.fromkeys(case.pool for case in cases):
        at = [index for index, case in enumerate(cases) if case.pool == task]
        scores = (metrics.score([cases[i] for i in at], [each[i] for i in at]) for each in made.values())
        print(f"| {task} | {' | '.join(f'{each.recovered[0.1]:.2f}' for each in scores)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--step", choices=("open", "keep", "report"), default="report")
    parser.add_argument("--folder", type=Path)
    options, rest = parser.parse_known_args()
    if options.step == "report":
        return report()
    if options.folder is None:
        parser.error(f"the step {options.step} needs --folder")
    if options.step == "keep":
        return keep(options.folder)
    written = pools.written()
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Judge(Path(scratch), "cpu")) as judge:
        for task in (each for each in suite.tasks(suite.parser(__doc__).parse_args(rest)) if each.name in written):
            open_campaign(judge, task, written[task.name], options.folder / task.name)


if __name__ == "__main__":
    main()
