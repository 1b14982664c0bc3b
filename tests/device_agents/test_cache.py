import os
import threading
import time

from device_agents.daemon.cache import condemn, in_use, mend, trim
from tests.command import wait_until
from tests.namespaces import SmallDisk

MB = 1 << 20


def put(folder, ages_h):
    for name, hours in ages_h.items():
        path, when = folder / name, time.time() - 3600 * hours
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(MB))
        for each in (path, path.parent):
            os.utime(each, (when, when))


def left(folder):
    return {str(path.relative_to(folder)) for path in folder.glob("*/**/*") if path.is_file()}


def test_the_least_recently_used_go_first_and_whole(tmp_path):
    old = {"binaries/a.json": 9, "headers/b/prelude.h": 8, "headers/b/prelude.h.gch": 8, "inductor/fx/c/graph": 7}
    old |= {"exported/d.so": 6, "exported/d.json": 20}
    new = {"binaries/e.json": 30, "headers/f/prelude.h": 3, "inductor/g/one.so": 50, "inductor/g/one.cpp": 2}
    put(tmp_path, old | new | {"not-ours/thesis": 999})
    os.utime(tmp_path / "binaries/e.json")
    assert trim(tmp_path, 11 * MB) == 0
    assert trim(tmp_path, 6 * MB) // MB == 6
    assert left(tmp_path) == {*new, "not-ours/thesis"}
    assert [path.name for path in (tmp_path / "headers").iterdir()] == ["f"]


def test_what_running_work_may_need_stays(tmp_path):
    kept = {"headers/draft-a/prelude.h": 0, "exported/b.so": 0.5, "inductor/c/kernel.so": 99}
    put(tmp_path, kept | {"binaries/d.json": 0})
    with in_use(tmp_path):
        trim(tmp_path, 1, patience_s=0.1)
    assert left(tmp_path) == set(kept)
    assert (tmp_path / "binaries").is_dir()


def test_a_trim_gets_its_turn_on_an_agent_that_is_never_idle(tmp_path):
    put(tmp_path, {"inductor/a/kernel.so": 1})
    done, seen = threading.Event(), []

    def work():
        while not done.is_set():
            with in_use(tmp_path):
                before = (tmp_path / "inductor/a/kernel.so").exists()
                time.sleep(0.03)
                seen.append((before, (tmp_path / "inductor/a/kernel.so").exists()))

    workers = [threading.Thread(target=work) for _ in range(3)]
    for worker in workers:
        worker.start()
    try:
        wait_until(lambda: len(seen) > 3)
        trim(tmp_path, 1)
        wait_until(lambda: (False, False) in seen, 10)
    finally:
        done.set()
        for worker in workers:
            worker.join()
    assert set(seen) == {(True, True), (False, False)}


def test_links_are_not_followed_and_a_missing_cache_is_no_fault(tmp_path):
    put(tmp_path, {"mine/thesis": 99, "cache/binaries/a.json": 99})
    for part in ("binaries", "inductor"):
        (tmp_path / "cache" / part).mkdir(exist_ok=True)
        (tmp_path / "cache" / part / "link").symlink_to(tmp_path / "mine")
    trim(tmp_path / "cache", 1)
    assert left(tmp_path) == {"mine/thesis"}
    with in_use(tmp_path / "absent"):
        assert trim(tmp_path / "absent", 1) == 0


def test_only_the_latest_binaries_are_kept_however_small_the_cache(tmp_path):
    (tmp_path / "binaries").mkdir()
    for number in range(600):
        (path := tmp_path / f"binaries/{number}.json").touch()
        os.utime(path, (number, number))
    os.utime(tmp_path / "binaries/0.json")
    trim(tmp_path, 1 << 40)
    assert left(tmp_path) == {f"binaries/{number}.json" for number in (0, *range(101, 600))}


def test_on_a_full_disk_it_gives_up_all_but_a_working_set(tmp_path, monkeypatch):
    monkeypatch.setattr("device_agents.daemon.cache._WORKING_SET", 3 * MB)
    with SmallDisk(tmp_path / "disk", 8) as disk:
        put(disk.path, {f"inductor/{hours}/kernel.so": hours for hours in range(1, 7)})
        trim(disk.path, 1 << 40)
        assert left(disk.path) == {"inductor/1/kernel.so", "inductor/2/kernel.so"}


def test_drafts_that_killed_processes_left_are_swept(tmp_path):
    left_behind = ["headers/draft-a/prelude.h.gch", "headers/removed-b/x", "binaries/tmpc", "inductor/ccD3fg5H.s"]
    kept = {"headers/draft-e/prelude.h": 0.1, "inductor/cc/kernel.cpp": 99, "binaries/f.json": 99, "mine/tmp": 99}
    put(tmp_path, dict.fromkeys(left_behind, 2) | kept)
    mend(tmp_path)
    assert left(tmp_path) == set(kept)


def test_a_damaged_inductor_cache_goes_once_no_work_needs_it(tmp_path):
    put(tmp_path, {"inductor/a/kernel.cubin": 0, "binaries/b.json": 0})
    condemn(tmp_path)
    with in_use(tmp_path):
        mend(tmp_path, patience_s=0.1)
    assert len(left(tmp_path)) == 2
    mend(tmp_path)
    assert left(tmp_path) == {"binaries/b.json"}
    put(tmp_path, {"inductor/a/kernel.cubin": 0})
    mend(tmp_path)
    assert len(left(tmp_path)) == 2
