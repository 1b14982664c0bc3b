"""A new compiler under a campaign, on a replayed device."""

import pytest

import archive
import evolve
from evolve import upgrades
from tests.command import count, kernelfarm, query, start, wait_until
from tests.replayed_device import ReplayedDevice, in_language, kernel, listing, stated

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
        wait_until(lambda: not query(out, "SELECT 1 FROM elites WHERE outdated"))
        judged = count(out, "attempts")
        wait_until(lambda: count(out, "attempts") > judged + 5)
        wait_until(lambda: evolve.status(out).best.latency_ms == 7)
    finally:
        live.kill()
        live.communicate()


def test_an_earlier_best_that_returns_is_measured_too(task, out, device):
    first_run(task, out, device, (4, 30, ""))
    (better := task.with_name("better.py")).write_text(kernel(2, extra="MS_13 = 30"))
    evolve.run(task, out, budget=3, start=better, config=device.config, quiet=True)
    device.upgrade()
    assert evolve.run(task, out, budget=3, config=device.config, quiet=True).best.mutator == "baseline"
    assert "Nothing beat the baseline" in (out / "best.py").read_text()


def test_figures_that_cannot_be_taken_yet_are_marked_and_stay_owed(task, out, device):
    with Upgradable(task.parent, name="b", languages=("cpp", "opencl")) as other:
        device.config.write_text(listing(device, other) + "lease: 1s\n")
        (file := task.with_name("k.py")).write_text(in_language("opencl", 2, "MS_13 = 8"))
        options = {"budget": 2, "config": device.config, "quiet": True}
        assert evolve.run(task, out, start=file, **options).best.confirmed
        other.away = "outside its hours"
        device.upgrade()
        other.upgrade()
        summary = evolve.run(task, out, **options)
        assert summary.best.outdated and not summary.best.confirmed and "since an upgrade" in summary.stopped
        assert "has changed since" in (out / "best.py").read_text()
        assert "from before an upgrade" in kernelfarm("status", out).stdout
        with archive.open(out) as opened:
            assert list(opened.elites().outdated) == [True]
            assert "before an upgrade" in opened.plot_progress().layout.title.subtitle.text
        other.away = ""
        best = evolve.run(task, out, **options).best
    assert (best.latency_ms, best.confirmed, best.outdated) == (8, True, False)


def test_a_tell_after_an_upgrade_does_not_repeat_the_old_figure(task, out, device):
    first_run(task, out, device, (2, 8, ""))
    device.upgrade()
    verdict = evolve.tell(out, evolve.ask(out).id, kernel(9), config=device.config, quiet=True)
    assert verdict.best["latency_ms"] == 8


def test_a_version_stands_while_some_device_has_it_or_none_has_the_tool():
    known = {"g++": "12", "CUDA": "12"}
    assert upgrades.newest(known, [{"g++": "12"}, {"g++": "12", "CUDA": "13"}]) == {"g++": "12", "CUDA": "13"}
    assert upgrades.newest(known, []) == upgrades.newest(known, [{"g++": "13"}, known]) == known
    assert upgrades.newest(known, [{"icpx": "2025"}]) == known | {"icpx": "2025"}
