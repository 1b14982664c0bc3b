"""Kills, a full disk, a power cut and a damaged file, with a scripted LLM and a replayed device."""

import os
import shutil
import subprocess
import threading
import time

import pytest

import evolve
from archive.writer import Writer
from evolve import run_log
from evolve.progress import Progress
from tests.command import COMMAND, count, kernelfarm, query, wait_until
from tests.long_haul import Author, SteadyDevice
from tests.namespaces import SmallDisk
from tests.scripted_llm import ScriptedLLM
from tests.soak import soak


def test_kills_at_random_moments_lose_nothing_and_repeat_nothing(tmp_path):
    summary, tally = soak(tmp_path, budget=300, kills=2, seed=3)
    assert tally.kills == 2 and len(summary.outcomes) > 1 and summary.unjudged.keys() >= {"unparsable", "duplicate"}


def test_a_full_disk_is_waited_out_and_the_replies_in_flight_are_kept(task, tmp_path):
    author, flowing = Author(), threading.Event()
    flowing.set()

    def script(operation, messages):
        flowing.wait(60)
        return author(operation, messages)

    with SmallDisk(tmp_path / "disk", 128) as disk, SteadyDevice(tmp_path) as device, ScriptedLLM(script) as llm:
        device.configure("surrogate: {width: 1}")
        model = "--model", "openai/m", "--api-base", llm.url
        command = [*COMMAND, "run", task, "--out", disk.folder / "out", "--budget", "150", "--config", device.config]
        live, out = subprocess.Popen([*disk.enter, *command, *model], stderr=subprocess.PIPE), disk.path / "out"

        def ask(sql):  # SQLite follows links, which lead out of the namespace
            program = "import sqlite3, sys; print(sqlite3.connect(sys.argv[1]).execute(sys.argv[2]).fetchone()[0])"
            return subprocess.check_output(
                [*disk.enter, COMMAND[0], "-c", program, disk.folder / "out/archive.db", sql]
            )

        try:
            wait_until(lambda: author.sent > 20)
            flowing.clear()
            wait_until(lambda: len(llm.requests) == author.sent + 4)
            with disk.full():
                flowing.set()
                wait_until(lambda: "waiting for room on the disk" in (out / ".lock").read_text())
                wait_until(lambda: int(ask("SELECT count(*) FROM llm_calls")) == len(llm.requests), 30)
                assert live.poll() is None and int(ask("SELECT count(*) FROM attempts")) < 150
            assert live.wait(120) == 0
        finally:
            live.kill()
            log = live.communicate()[1]
        assert ask("PRAGMA integrity_check") == b"ok\n" and int(ask("SELECT count(*) FROM attempts")) == 150, log
        assert int(ask("SELECT count(*) FROM llm_calls")) == author.sent
        assert ask("SELECT attempt FROM holders WHERE title = 'best'").strip() in (out / "best.py").read_bytes()


def test_the_limit_on_device_time_waits_for_the_replies_that_are_paid_for(task, out, tmp_path):
    author = Author()
    with SteadyDevice(tmp_path, delay_s=0.1) as device, ScriptedLLM(lambda *a: time.sleep(0.3) or author(*a)) as llm:
        options = {"model": "openai/m", "api_base": llm.url, "config": device.config, "quiet": True}
        summary = evolve.run(task, out, device_time=0.6, **options)
    assert "device time" in summary.stopped and summary.llm_calls == len(llm.requests) > 0


def test_a_best_that_cannot_be_written_is_written_later(task, out, replayed):
    (obstacle := out / ".best.py.draft").mkdir(parents=True)

    class Clears(Progress):
        def say(self, line):
            if "will be written" in line:
                obstacle.rmdir()

    plan = evolve.api.plan_run(task, out, 2, *[None] * 7, (), replayed.config, None, None)
    assert evolve.api.carry_out(plan, Clears()).best.id in (out / "best.py").read_text() and not obstacle.exists()


def test_a_commit_reaches_the_disk_unasked_and_a_failed_flush_is_not_passed_over(task, out, replayed, monkeypatch):
    """A power cut leaves what the files held at the last flush."""
    evolve.run(task, out, budget=2, config=replayed.config, quiet=True)
    (after := out.with_name("after")).mkdir()
    shutil.copy(out / "archive.db", after)
    flush, flushed, cut = os.fdatasync, [], threading.Event()

    def watched(fd):
        if cut.is_set():
            raise OSError(5, "Input/output error")
        flush(fd)
        flushed.append((out / "archive.db-wal").read_bytes())

    monkeypatch.setattr(os, "fdatasync", watched)
    writer = Writer(out / "archive.db", None)
    writer.hints.add("survives the cut", None)
    wait_until(lambda: flushed and b"survives the cut" in flushed[-1], 10)
    cut.set()
    (after / "archive.db-wal").write_bytes(flushed[-1])
    assert query(after, "SELECT text FROM hints") == [("survives the cut",)] and count(after, "attempts") == 2
    with pytest.raises(OSError, match="Input/output"):
        wait_until(lambda: writer.hints.add("and this?", None), 10)
    with pytest.raises(OSError, match="Input/output"):
        writer.close()


def in_the_middle(data, out):
    [(page,)] = query(out, "SELECT rootpage FROM sqlite_master WHERE name = 'plans'")
    return data[: (page - 1) * 4096] + b"\xa5" * 4096 + data[page * 4096 :]


@pytest.mark.parametrize("harm", [in_the_middle, lambda data, out: data[: len(data) // 2], lambda data, out: b""])
def test_a_damaged_archive_is_named_and_left_as_it_is(task, out, replayed, harm):
    evolve.run(task, out, budget=5, config=replayed.config, quiet=True)
    file, best = out / "archive.db", (out / "best.py").read_bytes()
    file.write_bytes(damaged := harm(file.read_bytes(), out))
    with pytest.raises(evolve.InputError, match=r"archive\.db is damaged.*left as it is"):
        evolve.run(task, out, budget=9, config=replayed.config, quiet=True)
    with pytest.raises(evolve.InputError, match=r"archive\.db is damaged.*left as it is"):
        evolve.steer(out, hint="more")
    if damaged:
        with pytest.raises(evolve.InputError, match=r"campaign/archive\.db is damaged"):
            evolve.snapshot(out, out.with_name("copy"))
    assert not out.with_name("copy").joinpath("archive.db").exists()
    assert file.read_bytes() == damaged and (out / "best.py").read_bytes() == best


def test_damage_that_a_reader_meets_is_named(task, out, replayed):
    evolve.run(task, out, budget=5, config=replayed.config, quiet=True)
    [(page,)] = query(out, "SELECT rootpage FROM sqlite_master WHERE name = 'yields'")
    with (out / "archive.db").open("r+b") as file:
        os.pwrite(file.fileno(), b"\xa5" * 4096, (page - 1) * 4096)
    shown = kernelfarm("status", out)
    assert shown.returncode == 2 and "archive.db is damaged" in shown.stderr


def test_the_log_has_a_run_from_its_first_line_and_rotates(task, out, replayed, monkeypatch):
    evolve.run(task, out, budget=3, config=replayed.config, quiet=True)
    lines = (out / "run.log").read_text().splitlines()
    assert "No model is configured" in lines[0] and lines[-1].endswith("stopped: the budget of 3 candidates is spent")
    monkeypatch.setattr(run_log, "MOST_BYTES", 2000)
    with (log := run_log.RunLog(Progress())).kept_in(out):
        for number in range(500):
            log.say(f"100% of \x1b[2Jline {number} \ud800")
    sizes = [each.stat().st_size for each in out.glob("run.log*")]
    assert len(sizes) == 4 and max(sizes) <= 2000 and "100% of  [2Jline 499" in (out / "run.log").read_text()
