"""What a power cut or a full disk leaves in the cache is built again, and never held against a candidate or task."""

import errno
import os

import pytest

from device_agents.daemon import debris
from device_agents.judge.judge import Judge
from device_agents.native import core, load_cpp
from device_agents.records import Candidate, Depth, Job
from tests.judge.samples import GATE, gate, task

# It stands in for Inductor, which fails like this on a file of its own, and is turned off to save the time.
READS_THE_CACHE = """
if "_compiled_forward" in vars(self) and os.path.exists(file := os.environ["TORCHINDUCTOR_CACHE_DIR"] + "/{}"):
    raise OSError(open(file).read())
return x * 2
"""


def reads_the_cache(name):
    return task(READS_THE_CACHE.format(name), top="torch._dynamo.config.disable = True")


def tear(paths, share):
    for path in (paths := list(paths)):
        os.truncate(path, int(path.stat().st_size * share))
        os.utime(path, (0, 0))
    assert paths


def test_torn_binaries_and_headers_are_built_again(judge, evaluate, build_cache):
    before, source = set(build_cache.glob("binaries/*")), gate(pragma="// to be torn")
    assert evaluate(GATE, source).accepted
    header = judge._workshop.builder.precompiled(False).with_suffix(".h.gch")
    size = header.stat().st_size
    tear([header, *set(build_cache.glob("binaries/*")) - before], 0.5)
    assert evaluate(GATE, f"{source}\n# in a new worker").accepted
    assert header.stat().st_size > 0.9 * size


@pytest.mark.parametrize(("suffix", "share"), [(".so", 0.5), (".json", 0)])
def test_an_exports_torn_build_is_built_again(tmp_path, monkeypatch, suffix, share):
    monkeypatch.setenv("KERNELFARM_CACHE", str(tmp_path))
    builds = []

    def build():
        return core.build("text", {}, lambda *_: builds.append(1) or (b"a whole binary", {"registers": 1}), str)

    assert build() == build() and len(builds) == 1
    tear(tmp_path.glob(f"exported/*{suffix}"), share)
    path, facts = build()
    assert (os.path.getsize(path), facts, len(builds)) == (14, {"registers": 1}, 2)


def test_only_the_torn_among_inductors_libraries_are_swept(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELFARM_CACHE", str(tmp_path))
    load_cpp('extern "C" void nothing() {}')
    whole = next(tmp_path.glob("exported/*.so")).read_bytes()
    (folder := tmp_path / "inductor/ab").mkdir(parents=True)
    for name, content in {"whole": whole, "cut": whole[:-1], "empty": b"", "zeros": bytes(len(whole))}.items():
        (folder / f"{name}.so").write_bytes(content)
        os.utime(folder / f"{name}.so", (1, 1))
    (folder / "being-linked.so").touch()
    debris.sweep(tmp_path)
    assert (folder / "whole.so").stat().st_atime == 1
    assert {path.stem for path in folder.iterdir()} == {"whole", "being-linked"}


def test_a_baseline_that_fails_on_the_shared_cache_does_without_it(judge, build_cache):
    (torn := build_cache / "inductor/torn").write_text("file too short")
    assert set(judge.prepare(reads_the_cache("torn"), ("eager", "compile")).baseline_ms) == {"eager", "compile"}
    (build_cache / "inductor.damaged").unlink()  # other tests need what is there
    torn.unlink()


def test_a_full_disk_does_not_pass_for_a_task_that_does_not_compile(judge, build_cache):
    (full := build_cache / "inductor/full").write_text(os.strerror(errno.EDQUOT))
    with pytest.raises(OSError, match="quota"):
        judge.prepare(reads_the_cache("full"), ("eager", "compile"))
    full.unlink()
    assert "compile" in judge.prepare(reads_the_cache("full"), ("eager", "compile")).baseline_ms


@pytest.mark.slow
def test_inductor_itself_survives_a_cache_in_which_every_file_is_torn(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELFARM_CACHE", str(tmp_path / "cache"))
    for _ in range(2):
        judge = Judge(tmp_path, "cpu", threads=1)
        try:
            assert set(judge.evaluate(Job(GATE, Candidate(gate()), Depth.SCREEN)).speedup) == {"eager", "compile"}
        finally:
            judge.close()
        tear((path for path in tmp_path.glob("cache/*/**/*") if path.is_file()), 0.5)
        debris.sweep(tmp_path / "cache")
