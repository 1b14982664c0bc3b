"""Lineage and yields, as a notebook reads them."""

import contextlib
import random
import subprocess

import pytest

import archive
from archive import lineage, queries
from archive.records import BEST, Attempt, Proposal, title_of
from archive.writer import Writer
from device_agents.records import Depth, Device, InputError, Measurement, Ratio, Reason, Task, TaskInfo
from tests.replayed_device import TASK, kernel


class Family:
    """An archive whose writer stays open, as that of a live run does."""

    def __init__(self, folder):
        self.writer = Writer(folder / queries.FILE_NAME, {})
        self.store = self.on("here")

    def on(self, kind):
        return self.writer.store(Task("task", TASK), Device(kind, kind, "cpu", "avx2", 2, 1 << 30), TaskInfo((), ()))

    def add(self, ms, *parents, mutator="mutation", best=False, store=None, fails=False):
        store, source, ratio = store or self.store, kernel(ms), Ratio(12 / ms, 11 / ms, 13 / ms)
        timed = Measurement(Reason.OK, "", Depth.FULL, ms, {"eager": ratio})
        id = store.propose(Proposal(source, mutator, parents, f"to {ms}")).id
        won = dict.fromkeys([BEST, title_of(store.cell_for(source, timed), "cpp")]) if best else {}
        return store.record_verdict(id, source, Measurement(Reason.COMPILE_ERROR) if fails else timed, won).id


@pytest.fixture
def family(tmp_path):
    made = Family(tmp_path)
    with contextlib.closing(made.writer):
        yield made


@pytest.fixture
def opened(family, tmp_path):
    with archive.open(tmp_path) as reader:
        yield reader


def test_it_runs_from_the_seed_to_the_best_with_gains_diffs_and_mates(family, opened):
    seed = family.add(12, mutator="inductor")
    first, cousin = family.add(8, seed), family.add(9, seed)
    broken = family.add(1, first, fails=True)
    mended = family.add(4, broken, mutator="repair")
    crossed = family.add(3, mended, cousin, mutator="crossover", best=True)
    frame = opened.lineage()
    assert list(frame.id) == [seed, first, broken, mended, crossed]
    assert list(frame.gain.fillna(0)) == pytest.approx([0, 1.5, 0, 2, 4 / 3])
    assert list(frame.mate.fillna("")) == ["", "", "", "", cousin]
    assert frame["diff"][0] == ""
    assert f"--- {seed}\n+++ {first}\n" in frame["diff"][1]
    assert "\n-MS = 12\n+MS = 8\n" in frame["diff"][1]
    assert list(opened.lineage(f" {cousin.upper()}\n").id) == [seed, cousin]


def test_times_on_two_kinds_of_device_are_not_compared(family, opened):
    donor = family.add(8)
    frame = opened.lineage(family.add(2, donor, mutator="port", store=family.on("there")))
    assert frame.parent[1] == donor
    assert frame.gain.isna().all()


def test_a_long_line_is_cut_to_its_last_steps(family, tmp_path):
    ids = [family.add(100)]
    for ms in range(99, 88, -1):
        ids.append(family.add(ms, ids[-1]))
    with contextlib.closing(queries.connect_read_only(tmp_path)) as db:
        steps = lineage.lineage(db, ids[-1], most=5)
    assert [step.attempt.id for step in steps] == ids[-5:]
    assert (steps[0].parent, steps[0].gain) == (ids[-6], pytest.approx(94 / 93))
    assert "+MS = 93" in steps[0].diff


def test_what_has_no_lineage_is_named(family, opened):
    with pytest.raises(InputError, match="no result yet"):
        opened.lineage()
    for id in ("", "0123456789", "' OR 1 --", "\ud800"):
        with pytest.raises(InputError, match="has no attempt"):
            opened.lineage(id)
    with pytest.raises(InputError, match="was not judged: it is pending"):
        opened.lineage(family.store.propose(Proposal(kernel(1), "rule")).id)


@pytest.mark.parametrize("lines", [30, 20_000])
def test_a_diff_turns_one_source_into_the_other(lines, tmp_path):
    rng = random.Random(lines)
    for _ in range(6):
        old = [f"x = {rng.randrange(9)}\n" for _ in range(lines)]
        at, new = rng.randrange(lines), old.copy()
        new[at : at + rng.choice([0, 0, 3])] = ["y = 1\n"] * rng.choice([0, 2])
        new += ["z = 1\n"] * (new == old)
        before, after = (Attempt("k.py", "".join(each), "rule", Measurement(Reason.OK)) for each in (old, new))
        (tmp_path / "k.py").write_text(before.source)
        patch = lineage.diff(before, after)
        subprocess.run(["git", "apply", "-p0", "--unidiff-zero"], input=patch, text=True, cwd=tmp_path, check=True)
        assert (tmp_path / "k.py").read_text() == after.source
        assert len(patch) < 200


def test_cells_operators_and_yields_are_in_the_frames(family, opened):
    assert opened.yields().empty
    assert "reward" in opened.yields()
    assert opened.attempts().empty
    best = family.add(6, best=True)
    family.add(1, best, fails=True)
    family.add(7, best, mutator="rule")
    attempts, yields = opened.attempts(), opened.yields().set_index("operator")
    assert list(attempts.operator) == ["mutation", "mutation", "rule"]
    assert list(attempts.cell[:2]) == [family.store.attempt(best).cell, None]
    assert list(opened.elites().cell) == [attempts.cell[0]]
    assert list(yields.loc["mutation", ["judged", "accepted", "bests"]]) == [2, 1, 1]
    assert list(yields.loc["rule", ["judged", "accepted", "bests"]]) == [1, 1, 0]
