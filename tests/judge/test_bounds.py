"""What a judge remembers of candidates and tasks does not grow with their number."""

import os

from device_agents.judge.preflight import Preflight
from device_agents.records import Candidate, Job
from device_agents.sandbox import procfs
from tests.judge.samples import GATE, eventually, gate, task


def test_further_candidates_hold_no_more_processes_descriptors_or_folders(judge, evaluate, scratch, monkeypatch):
    monkeypatch.setattr(judge._workshop.backend, "IDLE_WORKERS", 1)
    judge.release()

    def held():
        children = [
            pid for process, _ in judge._workshop.nursery._zygotes.values() for pid in procfs.family(process.pid)
        ]
        return len(children), len(os.listdir("/proc/self/fd")), len(list(scratch.iterdir()))

    assert evaluate(GATE, gate()).accepted
    before = held()
    for top in ("ctypes.string_at(0)", "kept = open('file', 'w')", "number = 2"):
        evaluate(GATE, gate(top=top))
    assert eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 5)


def test_only_the_latest_tasks_stay_open(judge, monkeypatch):
    monkeypatch.setattr(judge._benches, "_kept", 1)
    tasks = [task(f"x + {number}") for number in range(2)]
    for each in tasks:
        judge.describe(each)
    assert list(judge._benches._open) == [tasks[-1].id]


def test_only_the_latest_rehearsals_are_remembered(judge, monkeypatch):
    monkeypatch.setattr("device_agents.judge.preflight._REMEMBERED", 3)
    preflight = Preflight(judge._workshop)
    for number in range(9):
        preflight.clear(Job(GATE, Candidate(f"number = {number}")))
    assert len(preflight._cleared) == 3
