"""Copies of a campaign, and the warning about where it is kept."""

import signal

import pytest

import evolve
from evolve import file_systems
from tests.command import count, kernelfarm, query, start, wait_until


def test_a_snapshot_of_a_live_run_is_whole_and_resumes(task, out, replayed, tmp_path):
    replayed.delay_s = 0.01
    live = start("run", task, "--out", out, "--time", "2m", "--config", replayed.config)
    try:
        wait_until(lambda: count(out, "attempts") > 10)
        copies = [evolve.snapshot(out, tmp_path / "copies" / str(number)) for number in range(5)]
        assert live.poll() is None
    finally:
        live.send_signal(signal.SIGINT)
        live.communicate(timeout=60)
    everything = query(out, "SELECT id FROM attempts")
    for copy in copies:
        assert [file.name for file in copy.iterdir()] == ["archive.db"]
        assert query(copy, "PRAGMA integrity_check") == [("ok",)] and not query(copy, "PRAGMA foreign_key_check")
        assert count(copy, "attempts") > 10 and {*query(copy, "SELECT id FROM attempts")} <= {*everything}
    budget = count(copy, "attempts") + 3
    assert evolve.run(task, copy, budget=budget, config=replayed.config, quiet=True).evaluations == budget
    assert (copy / "best.py").exists()


def test_a_snapshot_overwrites_nothing(task, out, replayed, tmp_path):
    evolve.run(task, out, budget=2, config=replayed.config, quiet=True)
    before = (out / "archive.db").read_bytes()
    for taken in (out, task, task / "below"):
        with pytest.raises(evolve.InputError, match=r"already exists|cannot write to"):
            evolve.snapshot(out, taken)
    missing = kernelfarm("snapshot", tmp_path / "none", "-o", tmp_path / "new")
    assert missing.returncode == 2 and "there is no campaign" in missing.stderr and not (tmp_path / "new").exists()
    assert (out / "archive.db").read_bytes() == before


def test_a_folder_on_a_network_file_system_gets_a_warning(task, replayed, tmp_path, monkeypatch, capsys):
    shared, mounts = str(tmp_path / "our lab").replace(" ", r"\040"), tmp_path / "mounts"
    mounts.write_text(f"/dev/sda / ext4 rw 0 0\nhost:/x {shared} nfs4 rw 0 0\ntmpfs {shared}/scratch tmpfs rw 0 0\n")
    monkeypatch.setattr(file_systems, "MOUNTS", mounts)
    (tmp_path / "link").symlink_to(tmp_path / "our lab")
    kinds = [file_systems.network_type(tmp_path / name) for name in ("link/new", "our lab/scratch/a", "our lab 2")]
    assert kinds == ["nfs4", None, None]
    evolve.run(task, tmp_path / "our lab" / "run", budget=1, config=replayed.config)
    assert "is on a network file system (nfs4)" in capsys.readouterr().err
