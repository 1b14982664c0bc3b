"""What a candidate costs does not depend on the size of the archive. The LLM is scripted and the device replayed."""

import sqlite3
import statistics

import evolve
from archive.journal import Journalled
from tests.long_haul import Author, SteadyDevice
from tests.scripted_llm import ScriptedLLM

COPIES = 100


def age(out):
    """Add older copies of every judged proposal, reply, plan and forecast, which hold no title."""
    with sqlite3.connect(out / "archive.db") as db:
        for table, unique in (("proposals", "id"), ("llm_calls", ""), ("plans", ""), ("forecasts", "proposal")):
            names = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            changed = {unique: f"{unique} || '-' || value", "prompt": "'[]'", "speedup": "speedup / 9"}
            changed["number"] = f"-(number * {COPIES} + value)"
            settled = "state IN ('judged', 'done', 'dropped')" if "state" in names else "1"
            values = ", ".join(changed.get(name, name) for name in names)
            copies = f"{table}, (SELECT value FROM json_each('{[*range(COPIES)]}'))"
            db.execute(f"INSERT INTO {table} ({', '.join(names)}) SELECT {values} FROM {copies} WHERE {settled}")
    db.close()


def test_the_work_of_sqlite_and_the_size_of_prompts_stay_flat(task, out, tmp_path, monkeypatch):
    steps, author, marks, opened = [0], Author(mishaps=0.2, templates=0.2), [], Journalled.open_log

    def counted(db):
        opened(db)
        db.conn.set_progress_handler(lambda: steps.__setitem__(0, steps[0] + 1), 100)

    def script(operation, messages):
        marks.append((steps[0], sum(len(message["content"]) for message in messages)))
        return author(operation, messages)

    def run(budget):
        """For each call, once the run is under way: SQLite's steps, and the size of its prompt."""
        marks.clear()
        evolve.run(task, out, budget=budget, model="openai/m", api_base=llm.url, config=device.config, quiet=True)
        later = marks[len(marks) // 3 :]
        return (later[-1][0] - later[0][0]) / len(later), statistics.median(size for _, size in later)

    monkeypatch.setattr(Journalled, "open_log", counted)
    with SteadyDevice(tmp_path) as device, ScriptedLLM(script) as llm:
        young = run(60)
        age(out)
        old = run(60 * (COPIES + 2))
    assert old[0] < 2 * young[0] and old[1] < 1.3 * young[1], (young, old)
