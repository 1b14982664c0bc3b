"""Run a long search with the real agent, compiler and judge, and see that nothing grows and nothing is left behind.

The search runs in a process that outlives the call, as a notebook's does. Its model is a scripted LLM. Exits with 1 if
anything leaked or grew, or if the search stopped early.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import random
import re
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import scripted_kernels

import evolve
from device_agents.sandbox import linux
from evolve.config import parse_duration

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.scripted_llm import ScriptedLLM

NOTEBOOK = """
import json, sys, threading, time
import evolve
print("{}", flush=True)
for line in sys.stdin:
    summary = evolve.run(**json.loads(line), quiet=True).to_dict()
    time.sleep(1)
    threads = [each.name for each in threading.enumerate() if each is not threading.main_thread()]
    print(json.dumps(summary | {"threads": threads}), flush=True)
"""
CONFIG = "{judge: {threads: 1, timeout: 30s}, device: cpu}"
SETTLE_S = 3
WARM_S = 1800  # in a shorter search, caches are still filling
# How far a figure's median may rise from the middle third to the last. Work in hand moves the counts about.
ALLOWED_RISE = {
    "Processes": 6, "Coordinator's threads": 4, "Coordinator's descriptors": 6, "Coordinator's MB": 50,
    "Agent's threads": 6, "Agent's descriptors": 20, "Agent's MB": 30, "Sandbox's MB": 300,
    "Temporary files": 10, "Cache MB": 20,
}  # fmt: skip


class Observer:
    """Orphans become this process's children, so none escapes the count."""

    def __init__(self, notebook: int, tmp: Path, cache: Path) -> None:
        self._notebook, self._tmp, self._cache = psutil.Process(notebook), tmp, cache
        self._shared_files: set[str] = set()  # in /dev/shm, which others use too: those that ours have opened

    def processes(self) -> list[psutil.Process]:
        return [each for each in psutil.Process().children(recursive=True) if each != self._notebook]

    def descriptors(self) -> list[str]:
        return sorted(_open_files(self._notebook.pid))

    def temporary_files(self) -> list[str]:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(OSError):
                names = [*_open_files(process.pid), *Path(f"/proc/{process.pid}/maps").read_text().split()]
                self._shared_files.update(name for name in names if name.startswith("/dev/shm/"))
        drafts = [path for path in _paths(self._cache) if Path(path).name.startswith(("tmp", "draft-", "removed-"))]
        return [*_paths(self._tmp), *filter(os.path.exists, self._shared_files), *drafts]

    def sample(self) -> dict[str, float]:
        processes = self.processes()
        figures: dict[str, float] = {"Processes": len(processes)}
        agent = next((each for each in processes if _is_agent(each, self._notebook.pid)), None)
        for name, process in (("Coordinator", self._notebook), ("Agent", agent)):
            used = (0, 0, 0)
            with contextlib.suppress(psutil.Error, OSError):
                if process:
                    used = process.num_threads(), process.num_fds(), round(process.memory_info().rss / 2**20)
            figures |= dict(zip((f"{name}'s {unit}" for unit in ("threads", "descriptors", "MB")), used, strict=True))
        figures["Sandbox's MB"] = round(sum(_own_bytes(each) for each in processes if each != agent) / 2**20)
        figures["Temporary files"] = len(self.temporary_files())
        figures["Cache MB"] = round(sum(map(_bytes_on_disk, _paths(self._cache))) / 2**20)
        return figures


def _is_agent(process: psutil.Process, parent: int) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        return process.ppid() == parent and any(word.startswith("--listen") for word in process.cmdline())
    return False


def _own_bytes(process: psutil.Process) -> int:
    """Forks share most of their pages, so each counts for its share."""
    with contextlib.suppress(psutil.Error, OSError):
        return process.memory_full_info().pss
    return 0


def _open_files(pid: int) -> list[str]:
    names = []
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                names.append(os.readlink(link))
    return names


def _paths(top: Path) -> list[str]:
    return [os.path.join(root, name) for root, folders, files in os.walk(top) for name in (*folders, *files)]


def _bytes_on_disk(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_blocks * 512
    return 0


def _answer(notebook: subprocess.Popen) -> dict:
    if not (line := notebook.stdout.readline()):
        sys.exit(f"the search failed, with status {notebook.wait()}")
    time.sleep(SETTLE_S)
    return json.loads(line)


def _search(notebook: subprocess.Popen, **arguments: object) -> None:
    print(json.dumps(arguments, default=str), file=notebook.stdin, flush=True)


def _follow(notebook: subprocess.Popen, observer: Observer, out: Path, every_s: float) -> list[dict[str, float]]:
    samples, started = [], time.monotonic()
    while not select.select([notebook.stdout], [], [], every_s)[0]:
        sample = {"Seconds": round(time.monotonic() - started), "Judged": 0}
        with contextlib.suppress(evolve.InputError):  # there is no archive yet
            sample["Judged"] = evolve.status(out).evaluations
        samples.append(sample | observer.sample())
        print(json.dumps(samples[-1]), file=sys.stderr, flush=True)
    return samples


def _left(observer: Observer) -> list[str]:
    processes = [f"process {each.pid} ({each.name()}, {each.status()})" for each in observer.processes()]
    return processes + [f"file {path}" for path in observer.temporary_files()]


def _kinds(descriptors: list[str]) -> collections.Counter[str]:
    return collections.Counter(re.sub(r":\[\d+\]", "", name) for name in descriptors)


def measure(seconds: float, out: Path, work: Path, llm: ScriptedLLM) -> list[str]:
    """Prints the figures, and returns what is wrong with them."""
    tmp, cache = work / "tmp", work / "cache"
    tmp.mkdir()
    (work / "farm.yaml").write_text(CONFIG)
    places = {"TMPDIR": tmp, "KERNELFARM_CACHE": cache, "XDG_DATA_HOME": work / "data", "OPENAI_API_KEY": "none"}
    tasks = [f"example:{name}" for name in scripted_kernels.TASKS]
    shared = {"model": "openai/scripted", "api_base": llm.url, "config": work / "farm.yaml"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NOTEBOOK], env=os.environ | places, cwd=work, **pipes) as notebook:
        observer = Observer(notebook.pid, tmp, cache)
        _answer(notebook)
        before, held = observer.sample(), observer.descriptors()
        started = time.monotonic()
        _search(notebook, task=tasks, out=out, time=seconds, **shared)
        samples = _follow(notebook, observer, out, max(1, seconds / 360))
        took_s, summary = time.monotonic() - started, _answer(notebook)
        after, returned = observer.sample(), _left(observer)
        returned += [f"descriptor {name}" for name in (_kinds(observer.descriptors()) - _kinds(held)).elements()]
        returned += [f"thread {name}" for name in summary["threads"]]
    time.sleep(SETTLE_S)
    exited = _left(observer)

    thirds = [samples[len(samples) * i // 3 : len(samples) * (i + 1) // 3] for i in range(3)]
    medians = [{name: statistics.median(each[name] for each in third) for name in before} for third in thirds]
    judged = [0, *(third[-1]["Judged"] for third in thirds)]
    print("| | Before | Early | Middle | Late | After |\n| --- |" + " ---: |" * 5)
    print("| Candidates judged | | {} | {} | {} | |".format(*(b - a for a, b in itertools.pairwise(judged))))
    for name in before:
        print(f"| {name} |", " | ".join(f"{column[name]:.0f}" for column in (before, *medians, after)), "|")
    print(f"\nMedians of {len(samples)} samples by thirds, over {took_s:.0f} s on {summary['device']}.")
    print(f"The model was a scripted LLM, asked {summary['llm_calls']} times. Outcomes: {summary['outcomes']}")
    print(f"Left when evolve.run had returned: {', '.join(returned) or 'nothing'}")
    print(f"Left when its process had exited: {', '.join(exited) or 'nothing'}")

    faults = ["something was left behind"] if returned or exited else []
    if "time limit" not in summary["stopped"] or judged[3] == judged[2]:
        faults.append(f"the search did not stay busy: {summary['stopped']}")
    if seconds < WARM_S:
        print(f"Growth is judged only in a search of {WARM_S // 60} minutes or more.")
        return faults
    return faults + [
        f"{name} grew" for name, rise in ALLOWED_RISE.items() if medians[2][name] > medians[1][name] + rise
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=parse_duration, default="1h")
    parser.add_argument("--out", type=Path, help="keep the campaign in this folder, which must be new")
    options = parser.parse_args()
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists already")
    linux.adopt_orphans()
    script = functools.partial(scripted_kernels.reply, rng=random.Random(0))
    with tempfile.TemporaryDirectory(prefix="long-search-") as work, ScriptedLLM(script) as llm:
        faults = measure(options.time, (options.out or Path(work, "out")).absolute(), Path(work), llm)
    sys.exit("Failed: " + "; ".join(faults) if faults else 0)


if __name__ == "__main__":
    main()
