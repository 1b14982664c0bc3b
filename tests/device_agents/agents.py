"""A mock judge, which runs nothing and does as the test says, and ways to serve and call it.

As a program, this is the real `python -m device_agents` around one such judge.
"""

import asyncio
import sys
import threading
import time
import types
from pathlib import Path

from device_agents.records import Candidate, Device, Job, Measurement, Reason, Task, Toolchain
from device_agents.sandbox import children
from evolve.agent_client import Remote

TOKEN = "token-of-this-test"
TASK = Task("task", "size = 1\n")


class MockJudge:
    """A candidate's verdict waits until `go` is set; one that reads "# wait for PATH", until that file exists."""

    def __init__(self):
        tools = (Toolchain("cpp", "mock"), Toolchain("opencl", "mock"), Toolchain("sycl", None, "make sycl"))
        self.specification = Device("mock", "Mock card", "cuda", "sm_90", 1, 1, toolchains=tools)
        self.others, self.fault, self.cure = [], "", False
        self.jobs, self.checks, self.measured, self.released = [], [], 0, 0
        self.software_files = []
        self.go = threading.Event()
        self.go.set()

    def device(self):
        self.measured += 1
        return Device(**vars(self.specification) | {"bandwidth_gb_s": 1.0})

    def evaluate(self, job):
        self.jobs.append(job)
        awaited = Path(job.candidate.source.partition("# wait for ")[2] or "/")
        if awaited.name:
            awaited.with_suffix(".started").touch()
        while not (self.go.is_set() and awaited.exists()):
            if children.cancelled.get().wait(0.01):
                raise children.Cancelled
        return Measurement(Reason.OK, latency_ms=1.0)

    def neighbours(self):
        return self.others

    def release(self):
        self.released += 1

    def check_health(self):
        self.checks.append(time.monotonic())
        self.fault = "" if self.cure else self.fault
        return self.fault

    def close(self):
        pass


def evaluate(client, source="pass", task=TASK, **fields):
    return asyncio.run(Remote(client, **fields).evaluate(Job(task, Candidate(source))))


def away(client):
    return asyncio.run(client.renew([], 30)).away


if __name__ == "__main__":
    from device_agents.__main__ import run

    sys.modules["device_agents.judge.opening"] = types.SimpleNamespace(open_judges=lambda *_: [MockJudge()])
    run()
