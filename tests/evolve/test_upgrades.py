"""A new compiler under a campaign, on a replayed device."""

import pytest

import evolve
from evolve import upgrades
from tests.command import count, query, start, wait_until
from tests.replayed_device import ReplayedDevice, kernel, stated

THREADED, DYNAMIC = "#pragma omp parallel for", "#pragma omp parallel for schedule(dynamic)"


class Upgradable(ReplayedDevice):
    """Under g++ 13 a kernel takes the `MS_13` that it states, and with 0 it is wrong."""

    def _ms(self, task, source, depth):
        later = self.software["g++"] == "13" and stated(source, "MS_13")
        return float(later or super()._ms(task, source, depth))

    def evaluate(self, job):
        if self.software["g++"] == "13" and stated(job.candidate.source, "MS_13") == "0":
            job = type(job)(job.task, type(job.candidate)("FAILS = 'wrong_result'\n"), job.depth)
        return super().evaluate(job)

    def upgrade(self):
        self.__exit__()
        self.software = {"g++": "13"}
        self.__enter__()


@pytest.fixture
def device(tmp_path):
    with Upgradable(tmp_path) as device:
        device.configure("lease: 2s\n")
        yield device


def first_run(task, out, device, *kernels):
    files = [task.with_name(f"k{number}.py") for number in range(len(kernels))]
    for file, (before, after, pragma) in zip(files, kernels, strict=True):
        file.write_text(kernel(before, pragma=pragma, extra=f"MS_13 = {after}"))
    options = {"budget": len(kernels) + 1, "config": device.config, "quiet": True}
    assert evolve.run(task, out, start=files, **options).best.latency_ms == min(each[0] for each in kernels)
    return lambda: evolve.run(task, out, **options)


@pytest.mark.parametrize(
    ("kernels", "best_ms", "elites"),
    [
        ([(2, 8, ""), (4, 3, THREADED), (5, 6, DYNAMIC)], 3, [3, 6, 8]),
        ([(2, 0, ""), (4, 5, THREADED)], 5, [5]),
        ([(2, 30, ""), (4, 20, THREADED)], 10, [20, 30]),
    ],
    ids=["another is now the fastest", "the best is now wrong", "the baseline is now the fastest"],
)
def test_the_same_command_measures_again_though_its_budget_is_spent(task, out, device, kernels, best_ms, elites):
    again, jobs = first_run(task, out, device, *kernels), device.jobs
    before = len(jobs)
    assert again() and len(jobs) == before
    device.upgrade()
    summary = again()
    assert (summary.best.latency_ms, summary.evaluations) == (best_ms, len(kernels) + 1)
    assert [ms for (ms,) in query(out, "SELECT latency_ms FROM elites ORDER BY 1")] == elites
    assert summary.best.id in (out / "best.py").read_text() or summary.best.mutator == "baseline"
    assert any("load_cpp" not in job.candidate.source for job in jobs[before:]), "the baseline was not timed"
    assert "g++ from 12 to 13" in (out / "run.log").read_text()
    before = len(jobs)
    assert again().best.id == summary.best.id and len(jobs) == before


def test_an_agent_that_comes_back_upgraded_is_noticed_by_a_live_run(task, out, device):
    wide = f'PARAMS = {{"A": 0, "B": 0}}\nCHOICES = {{"A": {[*range(99)]}, "B": {[*range(99)]}}}\nMS_13 = 7'
    (file := task.with_name("k.py")).write_text(kernel(2, extra=wide))
    device.delay_s = 0.02
    live = start("run", task, "--out", out, "--time", "3m", "--start", file, "--config", device.config)
    try:
        wait_until(lambda: count(out, "attempts") > 10 and evolve.status(out).best.latency_ms == 2)
        device.upgrade()
        wait_until(lambda: count(out, "software") == 2)
        judged = count(out, "attempts")
        wait_until(lambda: count(out, "attempts") > judged + 5)
        assert evolve.status(out).best.latency_ms == 7
    finally:
        live.kill()
        live.communicate()


def test_a_mixed_farm_and_a_tool_that_comes_or_goes_are_no_change():
    known = {"g++": "12", "driver": "550"}
    assert upgrades.changes(known, [{"g++": "12", "driver": "560"}]) == "driver from 550 to 560"
    for in_use in ([], [{"g++": "13"}, known], [{"g++": "12", "icpx": "2025"}]):
        assert upgrades.changes(known, in_use) == ""
