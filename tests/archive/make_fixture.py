"""Write the fixture of the current archive format: python -m tests.archive.make_fixture

A released format's fixture is never written again.
"""

import contextlib
import itertools
import json
import sqlite3
import tempfile
from pathlib import Path

import archive
import evolve
from archive import migrations
from tests.command import fenced
from tests.forecast_trial import sure_of
from tests.replayed_device import TASK, ReplayedDevice, in_language, kernel, listing
from tests.scripted_llm import ScriptedLLM

TEMPLATE = 'PARAMS = {"COST": 2}\nCHOICES = {"COST": [0, 2]}'


def campaign(folder):
    """Two devices and languages, with a repair, a port, a tuned template, a plan, guidance, a gate and a re-binning."""
    numbers = itertools.count()

    def script(operation, messages):
        extra = f"NUMBER = {next(numbers)}"
        if operation == "port":
            return fenced(in_language("opencl", 7, extra))
        return fenced(kernel(6, extra=extra if operation == "repair" else f"{extra}\nFAILS = 'wrong_result'"))

    task, out, config = folder / "task.py", folder / "out", folder / "farm.yaml"
    task.write_text(TASK)
    settings = "llm: {concurrency: 1, forecast: false}\nsearch: {lessons: false}\n"
    first = ReplayedDevice(folder, seed=kernel(9, extra=TEMPLATE.replace("[0, 2]", "[2, 3, 4, 5]")))
    second = ReplayedDevice(folder, kind="another", languages=("cpp", "opencl"), name="other")
    with first, second, ScriptedLLM(script) as llm:
        common = {"config": config, "model": "openai/scripted", "api_base": llm.url, "quiet": True}
        config.write_text(listing(first) + settings)
        evolve.run(task, out, budget=4, **common)
        reply = fenced(kernel(3, extra=TEMPLATE)) + "\nIdea (1.3x): stream the stores"
        evolve.tell(out, evolve.ask(out, config=config).id, reply, config=config, quiet=True)
        advice = "Pitfalls: check the tail of every vector loop."
        evolve.tell(out, evolve.ask(out, kind="guidance", config=config).id, advice, config=config)
        evolve.steer(out, hint="The input is never negative.")
        evolve.rebin(out, ["memory", "roofline"], config=config)
        config.write_text(listing(second) + settings)
        evolve.run(task, out, budget=10, language=["cpp", "opencl"], **common)
        config.write_text(listing(first) + settings)
        first.delay_s, wide = 0.3, folder / "wide.py"
        wide.write_text(kernel(2, extra=TEMPLATE.replace("[0, 2]", str([*range(40)]))))
        evolve.run(task, out, budget=22, start=wide, config=config, quiet=True)
        evolve.tell(out, evolve.ask(out, kind="forecast", config=config).id, sure_of(3), config=config)
    return out


def main():
    stem = Path(__file__).with_name("fixtures") / f"format_{len(migrations.MIGRATIONS)}"
    with tempfile.TemporaryDirectory() as folder:
        out = campaign(Path(folder))
        with archive.open(out) as opened:
            summary = opened.summary()
            expected = {
                "attempts": opened.attempts()[["id", "mutator", "reason"]].values.tolist(),
                "elites": list(opened.elites().id),
                "summary": [summary.best.id, summary.llm_calls, summary.unjudged],
            }
        with contextlib.closing(sqlite3.connect(out / "archive.db")) as db:
            marks = [
                f"PRAGMA {n} = {db.execute(f'PRAGMA {n}').fetchone()[0]};" for n in ("application_id", "user_version")
            ]
            stem.with_suffix(".sql").write_text("\n".join([*marks, *db.iterdump()]) + "\n")
    stem.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
