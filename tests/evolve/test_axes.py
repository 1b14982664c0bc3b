"""What the choice of axes does to a search, and re-binning, on a replayed device."""

import dataclasses
import json
import signal
import subprocess
import sys

import pytest

import evolve
from archive import rebinning
from archive.axes import Axis
from archive.grid import DEFAULT_GRID
from device_agents.records import InputError
from evolve import folder
from evolve.rebinning import rebin
from tests.command import json_lines, kernelfarm, query
from tests.replayed_device import kernel, stated

TEMPLATE = f'PARAMS = {{"OTHER": 0}}\nCHOICES = {{"OTHER": {list(range(200))}}}\n'
KERNELS = {
    **{f"plain{ms}": kernel(ms, extra=TEMPLATE) for ms in (3, 4, 5, 6)},
    "threaded": kernel(7, pragma="#pragma omp parallel for", extra=TEMPLATE),
    "split": kernel(8, extra=TEMPLATE + "LAUNCHES = 3"),
}
ELITES = "SELECT note, cell FROM elites ORDER BY latency_ms"
ON_THE_DEFAULT_GRID = {"plain3", "threaded", "split"}


@pytest.fixture
def search(task, out, replayed, tmp_path):
    """Runs until `kernels` are judged, or to `budget`. A kernel may state its LAUNCHES."""
    replayed.seed, judge = None, replayed.evaluate

    def evaluate(job):
        m, source = judge(job), job.candidate.source
        evidence = {"launches": int(stated(source, "LAUNCHES", 1))}
        evidence |= {"counters": {"f": {"cycles": 100 * m.latency_ms}}} if job.profile else {}
        return dataclasses.replace(m, evidence=m.evidence | evidence)

    def run(kernels=(), budget=None, **settings):
        replayed.configure(f"search: {json.dumps({'tuning': 0, 'seed': 1} | settings)}")
        for name in kernels:
            (tmp_path / name).write_text(kernels[name])
        starts = [tmp_path / name for name in kernels]
        done = evolve.status(out).evaluations if out.exists() else 1
        limit = budget or done + len(starts)
        return evolve.run(task, out, budget=limit, start=starts, config=replayed.config, quiet=True)

    replayed.evaluate = evaluate
    return run


def elites(out):
    return dict(query(out, ELITES))


def everything(out):
    return [query(out, f"SELECT * FROM {table}") for table in ("proposals", "promotions", "grids", "runs")]


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        (None, ON_THE_DEFAULT_GRID),
        ([], {"plain3"}),
        (["launches"], {"plain3", "split"}),
        ([{"name": "threads", "count": "omp parallel", "edges": [1]}], {"plain3", "threaded"}),
        ([{"name": "cycles", "of": "counters.cycles", "edges": [650]}], {"plain3", "threaded"}),
    ],
    ids=["default", "single cell", "measured", "counted", "profiled"],
)
def test_axes_decide_who_is_an_elite_and_a_parent(search, out, axes, expected):
    search(KERNELS, axes=axes)
    assert set(elites(out)) == expected
    search(budget=37, parameter_selection="uniform", bandit=False)
    sql = "SELECT p.note FROM attempts c, json_each(c.parents) j JOIN attempts p ON p.id = j.value"
    slow = {"threaded", "split"}  # nothing but a cell makes these parents
    assert {note for (note,) in query(out, sql)} & slow == expected & slow


def test_there_and_back_loses_nothing(search, out, replayed, monkeypatch):
    monkeypatch.setattr(rebinning, "_BATCH", 2)
    before = search(KERNELS | {"wrong": kernel(1, extra="FAILS = 'wrong_result'")})
    held, attempts, jobs = elites(out), query(out, "SELECT * FROM attempts"), len(replayed.jobs)
    assert rebin(out, []).cells == 1
    assert elites(out) == {"plain3": ""}
    assert query(out, "SELECT note FROM attempts WHERE cell IS NULL AND mutator != 'baseline'") == [("wrong",)]
    rebin(out, "Launches, parallelism")
    assert elites(out) == {"plain3": "0,0", "threaded": "0,1", "split": "2,0"}
    assert rebin(out, DEFAULT_GRID.names) == before
    assert (elites(out), query(out, "SELECT * FROM attempts"), len(replayed.jobs)) == (held, attempts, jobs)
    settled = everything(out)
    rebin(out, DEFAULT_GRID.names)
    assert everything(out) == settled


def test_a_screened_attempt_is_promoted_only_after_the_next_run_checks_it(search, out):
    search({"plain3": KERNELS["plain3"]}, axes=[])
    search({name: KERNELS[name] for name in ("threaded", "split")})
    rebin(out, DEFAULT_GRID.names)
    assert set(elites(out)) == {"plain3"}
    search(budget=5)
    assert set(elites(out)) == ON_THE_DEFAULT_GRID
    assert query(out, "SELECT count(*) FROM elites WHERE depth = 'screen'") == [(0,)]


def test_the_best_keeps_its_cell_against_a_time_within_the_noise(search, out):
    search({"best": kernel(6)})
    best = search({"close": kernel(5.95, extra="LAUNCHES = 3")}).best
    assert (best.latency_ms, set(elites(out))) == (6, {"best", "close"})
    assert rebin(out, "none").best == best
    assert set(elites(out)) == {"best"}


def test_a_run_takes_new_axes_from_its_configuration(search, out):
    search(KERNELS)
    assert search(axes=["launches"]).cells == 2
    assert search().cells == 2


def test_each_kind_of_device_is_re_binned_apart(search, out, replayed):
    search({"plain3": KERNELS["plain3"]})
    replayed.__exit__()
    replayed.kind = "another"
    replayed.__enter__()
    search({"split": KERNELS["split"]}, budget=6)
    rebin(out, [])
    assert query(out, "SELECT device FROM elites ORDER BY device") == [("another",), ("replayed",)]


KILLED_HALFWAY = """
import os, signal, sys
from archive import rebinning
from evolve.rebinning import rebin

def place(db, whole=rebinning._placeable):
    db.execute("PRAGMA cache_size = 1")  # so that changes reach the disk, as a large archive's do
    yield from whole(db)
    os.kill(os.getpid(), signal.SIGKILL)

rebinning._placeable = place
rebin(sys.argv[1], [])
"""


def test_an_interrupted_re_bin_changes_nothing(search, out, monkeypatch):
    summary, before = search(KERNELS), everything(out)
    assert subprocess.run([sys.executable, "-c", KILLED_HALFWAY, out], check=False).returncode == -signal.SIGKILL
    assert (evolve.status(out), everything(out)) == (summary, before)

    def level(axis, source, *rest):
        if source == KERNELS["split"]:
            raise KeyboardInterrupt
        return 0

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Axis, "level", level)
        rebin(out, ["launches"])
    assert (evolve.status(out), everything(out)) == (summary, before)
    assert rebin(out, ["launches"]).cells == 2


def test_the_command_finds_axes_in_the_configuration_and_in_the_archive(search, out, tmp_path):
    search(KERNELS)
    (tmp_path / "own.yaml").write_text("search:\n  axes:\n    - {name: slow, of: latency_ms, edges: [6.5, 7.5]}\n")
    done = kernelfarm("rebin", out, "--config", "own.yaml", "--json")
    assert json_lines(done.stdout) == [json.loads(json.dumps(evolve.status(out).to_dict()))], done.stderr
    assert elites(out) == {"plain3": "0", "threaded": "1", "split": "2"}
    rebin(out, "none")
    assert "axes are now: launches, slow." in kernelfarm("rebin", out, "--axes", "launches,slow").stdout
    assert elites(out) == {"plain3": "0,0", "threaded": "0,1", "split": "2,2"}


def test_a_re_bin_that_is_refused_says_why(search, out):
    with pytest.raises(InputError, match="there is no campaign"):
        rebin(out, [])
    assert not out.exists()
    search({"plain3": KERNELS["plain3"]})
    before = everything(out)
    with pytest.raises(InputError, match="the archive's are memory,algorithm,parallelism,launches"):
        rebin(out)
    with pytest.raises(InputError, match='did you mean "roofline"'):
        rebin(out, "memory,rooflin")
    with folder.locked(out), pytest.raises(InputError, match=r"cannot be re-binned; stop it first.*already running"):
        rebin(out, [])
    assert everything(out) == before
