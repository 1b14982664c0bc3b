"""A lack of room and an upgrade, as a station meets them. Its judge is a mock."""

import errno
import threading

import pytest

from device_agents.daemon import space, upgrades
from device_agents.daemon.station import Away, Manners, WatchedStation
from device_agents.records import InfrastructureError
from device_agents.service import Service
from tests.command import wait_until
from tests.device_agents.agents import TOKEN, MockJudge
from tests.namespaces import SmallDisk

BRISK = Manners(look_every_s=0.01)


def test_a_write_that_a_quota_refuses_is_no_fault_but_a_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(space, "_REST_AFTER_A_FAILURE_S", 0.5)
    room, judge = space.Space(tmp_path, tmp_path / "scratch"), MockJudge()
    station = WatchedStation(judge, BRISK, guard=room.watching, hindrance=room.shortage)

    def fail(number):
        raise OSError(number, "refused", "/cache/file")

    with pytest.raises(OSError, match="refused"):
        station.carry_out(lambda: fail(errno.EIO), threading.Event())
    with pytest.raises(Away, match="could not write to /cache/file: refused"):
        station.carry_out(lambda: fail(errno.EDQUOT), threading.Event())
    wait_until(lambda: station.away() and judge.released)
    wait_until(lambda: not station.away())
    station.close()


def test_a_disk_that_a_candidate_has_filled_is_no_excuse(tmp_path):
    with SmallDisk(tmp_path / "disk", 40) as disk:
        (own := disk.path / "scratch/tmp-of-a-child").mkdir(parents=True)
        (own / "hoard").write_bytes(bytes(20 << 20))
        room = space.Space(tmp_path, own.parent)
        assert not room.shortage()
        (own / "hoard").rename(disk.path / "someone else's")
        assert room.shortage().endswith("is nearly full; it needs 32 MB free")


def test_half_an_upgrade_is_waited_out(tmp_path, monkeypatch):
    monkeypatch.setattr(upgrades, "SETTLE_S", 0.05)
    monkeypatch.setattr(upgrades, "_RETRY_S", 0.05)
    (driver := tmp_path / "libdriver.so").write_text("1")
    old, new = MockJudge(), MockJudge()
    old.software_files = [str(driver)]
    watch = upgrades.Upgrades([old])
    station = WatchedStation(old, BRISK, hindrance=watch.pending)

    def reopen():
        if not driver.exists():
            raise InfrastructureError("there is no driver")
        return [new]

    threading.Thread(target=watch.follow, args=(Service([station], TOKEN), [station], reopen), daemon=True).start()
    assert not watch.pending()
    driver.unlink()
    wait_until(lambda: station.away() == "its software has changed, and does not start: there is no driver")
    driver.write_text("2")
    wait_until(lambda: not station.away())
    assert station.judge is new
    station.close()
