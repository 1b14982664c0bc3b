"""One command, killed again and again until its budget is spent. The LLM is scripted and the device replayed.

Both keep a ledger, which is held against the archive after every kill.
"""

import collections
import contextlib
import dataclasses
import hashlib
import random
import re
import signal
import sqlite3
import subprocess
import threading
import time

import evolve
from device_agents.records import Depth
from tests.command import COMMAND, query
from tests.long_haul import Author, SteadyDevice
from tests.replayed_device import TASK
from tests.scripted_llm import ScriptedLLM

CALLS = 4  # in flight at once
_IN_HAND = 8  # the most candidates that one device has between their screen and their verdict
_DURING_THE_START = 0.15  # of the kills
_LEDGER = "SELECT id, judged_at FROM proposals WHERE state = 'judged'"
_MUST_BE_EMPTY = {
    "a row with a missing parent": """
        SELECT p.id FROM proposals p, json_each(p.parents) WHERE value NOT IN (SELECT id FROM proposals)""",
    "the same code judged twice": """
        SELECT fingerprint FROM proposals WHERE state = 'judged' GROUP BY fingerprint HAVING count(*) > 1""",
    "a reply that was read twice": """
        SELECT llm_call FROM proposals WHERE llm_call NOT NULL GROUP BY llm_call HAVING count(*) > 1""",
    "a reply that was never read": "SELECT number FROM llm_calls WHERE proposal IS NULL",
    "a reply without its proposal": """
        SELECT c.number FROM llm_calls c LEFT JOIN proposals p ON p.id = c.proposal
        WHERE c.mutator != '' AND p.llm_call IS NOT c.number""",
    "a forecast that was bought twice": """
        SELECT parents FROM llm_calls WHERE kind = 'forecast' GROUP BY parents HAVING count(*) > 1""",
    "a broken reference": "PRAGMA foreign_key_check",
}


@dataclasses.dataclass
class Tally:
    kills: int = 0
    replies_in_flight: int = 0  # sent, but not yet stored when the kill came
    screens_in_flight: int = 0  # likewise, so they were made again
    unread_at_a_kill: int = 0  # stored replies that the next run had to take up


def _key(source):
    return hashlib.blake2b(source.encode(), digest_size=8).digest()


class _Device(SteadyDevice):
    def __init__(self, folder):
        super().__init__(folder)
        self.screens, self._counting = collections.Counter(), threading.Lock()

    def evaluate(self, job):
        if job.depth is Depth.SCREEN:
            with self._counting:
                self.screens[_key(job.candidate.source)] += 1
        return super().evaluate(job)


def _peek(out, sql):
    with contextlib.suppress(sqlite3.OperationalError):  # there is no archive yet
        return query(out, sql)
    return []


def _judged(out):
    return sum(count or 0 for (count,) in _peek(out, "SELECT sum(judged) FROM yields"))


class _Soak:
    def __init__(self, folder, budget, url, author, device):
        self.out, self.tally, self._author, self._device = folder / "out", Tally(), author, device
        (task := folder / "task.py").write_text(TASK)
        device.configure(
            f"llm: {{concurrency: {CALLS}, input_price: 1, output_price: 4}}\nsearch: {{lessons: lessons.db}}"
        )
        self._command = [*COMMAND, "run", task, "--out", self.out, "--budget", str(budget), "--config", device.config]
        self._command += ["--model", "openai/scripted", "--api-base", url]
        self._verdicts, self._settled, self._last_call = set(), {}, 0
        self._replies = set()

    def start(self):
        return subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def kill(self, process):
        """What a reader could see just before must be there after."""
        seen = _judged(self.out), _peek(self.out, "SELECT max(number) FROM llm_calls")
        assert process.poll() is None, (self.out / "run.log").read_text()[-2000:]
        process.kill()
        assert process.wait() == -signal.SIGKILL
        self.tally.kills += 1
        assert _judged(self.out) >= seen[0]
        self.tally.unread_at_a_kill += len(_peek(self.out, "SELECT 1 FROM llm_calls WHERE proposal IS NULL"))
        self.reconcile(_IN_HAND, CALLS)
        assert self._last_call >= ((seen[1] and seen[1][0][0]) or 0)

    def reconcile(self, screens_in_flight, replies_in_flight):
        verdicts, tally = set(_peek(self.out, _LEDGER)), self.tally
        assert verdicts >= self._verdicts, "a verdict was lost"
        new, self._verdicts = verdicts - self._verdicts, verdicts
        screens = self._device.screens
        assert all(screens[key] == count for key, count in self._settled.items()), "a judged kernel was screened again"
        since = min((at for _, at in new), default=time.time())
        for (source,) in _peek(self.out, f"SELECT source FROM proposals WHERE judged_at >= {since - 1}"):
            self._settled.setdefault(key := _key(source), screens[key])
        wasted = screens.total() - sum(count > 0 for count in self._settled.values())
        assert wasted - tally.screens_in_flight <= screens_in_flight, "more screens were lost than were in flight"
        tally.screens_in_flight = wasted

        for number, reply in _peek(self.out, f"SELECT number, reply FROM llm_calls WHERE number > {self._last_call}"):
            serial = int(re.search(r"Reply (\d+)\.$", reply)[1])
            assert serial not in self._replies, "a reply was stored twice"
            self._replies.add(serial)
            self._last_call = number
        assert sum(n for (n,) in _peek(self.out, "SELECT count(*) FROM llm_calls")) == len(self._replies)
        missing = self._author.sent - len(self._replies)
        assert missing - tally.replies_in_flight <= replies_in_flight, "more replies were lost than were in flight"
        tally.replies_in_flight = missing

    def require_that_it_adds_up(self, budget):
        out, summary = self.out, evolve.status(self.out)
        assert query(out, "PRAGMA integrity_check") == [("ok",)]
        for fault, sql in _MUST_BE_EMPTY.items():
            assert not query(out, sql), fault
        assert summary.stopped == f"the budget of {budget} candidates is spent" and summary.best.confirmed
        assert [(budget, summary.accepted)] == query(out, "SELECT count(*), sum(accepted) FROM attempts")
        assert [(budget + sum(summary.unjudged.values()),)] == query(out, "SELECT count(*) FROM proposals")
        assert summary.evaluations == budget and summary.llm_calls == len(self._replies)
        for total, name in ((budget, "judged"), (summary.accepted, "accepted"), (summary.llm_calls, "calls")):
            assert sum(getattr(each, name) for each in summary.yields) == total, name
        assert sum(each.tokens for each in summary.yields) == summary.tokens == 120 * summary.llm_calls
        assert abs(summary.cost_usd - 180e-6 * summary.llm_calls) < 1e-6
        assert [(summary.cells,)] == query(out, "SELECT count(DISTINCT cell) FROM elites")
        [(source, best_ms)] = query(out, f"SELECT source, latency_ms FROM attempts WHERE id = '{summary.best.id}'")
        assert re.search(r"serial_\d+", source)[0] in (out / "best.py").read_text()
        [(least_ms,)] = query(out, "SELECT min(latency_ms) FROM attempts")
        assert best_ms <= 1.06 * least_ms, "a faster kernel lost its title"  # a smaller gain is not proven
        return summary


def soak(folder, budget, kills, seed, say=lambda line: None):
    """Raises AssertionError at the first thing that is amiss. Returns the summary, and the tally of the kills."""
    rng, author = random.Random(seed), Author(mishaps=0.2, templates=0.7)
    with _Device(folder) as device, ScriptedLLM(author) as llm:
        llm.requests = collections.deque(maxlen=0)
        run, starting_s = _Soak(folder, budget, llm.url, author, device), 3.0
        for moment in sorted(rng.randrange(budget - min(budget // 2, 300)) for _ in range(kills)):
            began, before, process = time.monotonic(), _judged(run.out), run.start()
            try:
                if rng.random() < _DURING_THE_START:
                    time.sleep(rng.uniform(0, starting_s))
                else:
                    for least in (before, moment):
                        while _judged(run.out) <= least and process.poll() is None:
                            time.sleep(0.1)
                        starting_s = time.monotonic() - began if least == before else starting_s
                    time.sleep(rng.uniform(0, 0.1))
                run.kill(process)
            finally:
                process.kill()
            say(f"kill {run.tally.kills}, after {_judged(run.out):,} candidates")
        assert run.start().wait() == 0, (run.out / "run.log").read_text()[-2000:]
        run.reconcile(0, CALLS)
    return run.require_that_it_adds_up(budget), run.tally
