"""Turn samples of a processor's threads into how many were at work, on what kind of code, and on which lines."""

import bisect
import collections
import itertools
import re
from pathlib import Path
from typing import Any

from device_agents.judge import build_client, machine_code
from device_agents.judge.machine_code import Block
from device_agents.judge.sampler import Thread

_FEWEST_SAMPLES = 60
_SPOTS_OF_A_KIND, _MOST_LIBRARIES = 2, 3
_LOOP = re.compile(r"\b(?:for|while)\s*\(")
_OWNERS = re.compile(r"(?P<waiting>lib[gi]?omp)|(?P<libm>libm[.-])|(?P<libc>libc[.-])")


def summary(threads: list[Thread], scratch: str) -> dict[str, Any]:
    """Shares are of work: the time that the threads ran, less what they spun in OpenMP's runtime."""
    starts, files, bases = _mappings()
    own: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    code, work = collections.Counter[str](), []
    for thread in threads:
        waited, system = code["waiting"], max(round(thread.periods) - thread.addresses.total(), 0)
        for address, count in thread.addresses.items():
            path = files[bisect.bisect(starts, address) - 1]
            if path.startswith(scratch):
                own[path][address - bases[path]] += count
            else:
                code[_owner(path)] += count
        code["system"] += system
        work.append(thread.addresses.total() + system - (code["waiting"] - waited))
    if (total := sum(work)) < _FEWEST_SAMPLES:
        return {}
    spots = []
    for path in sorted(own, key=lambda each: -own[each].total())[:_MOST_LIBRARIES]:
        blocks = machine_code.sampled_blocks(path, own[path])
        for block in blocks:
            code[block.kind] += block.samples.total()
        spots += _spots(path, blocks, code["libm"], total)
    spots.sort(key=lambda spot: -spot["share"])
    # The busiest thread stands for the call's length, so that a core which was lent to a neighbour is not called idle.
    return {
        "busy_threads": total / max(work),
        "code": {kind: count / total for kind, count in code.items() if count and kind not in ("", "waiting")},
        "spots": [
            spot
            for kind in ("libm", "scalar", "spilling", "vector")
            for spot in [each for each in spots if each["kind"] == kind and each["share"] >= 0.03][:_SPOTS_OF_A_KIND]
        ],
    }


def _owner(path: str) -> str:
    found = _OWNERS.match(path.rpartition("/")[2])
    return (found and found.lastgroup) or ""


def _mappings() -> tuple[list[int], list[str], dict[str, int]]:
    """Where each mapping starts, its file, and where each file's first one starts."""
    starts, files, bases = [0], [""], {"": 0}
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, _, _, _, _, *path = line.split(maxsplit=5)
        starts.append(int(span.partition("-")[0], 16))
        files.append("".join(path))
        bases.setdefault(files[-1], starts[-1])
    return starts, files, bases


def _spots(path: str, blocks: list[Block], in_libm: int, total: int) -> list[dict[str, Any]]:
    """The samples by loop and kind of code. A sample lands a little after its cause, so a single line would mislead."""
    blocks = sorted(blocks, key=lambda block: -block.samples.total())[:80]
    # Unrolled loops keep their lines, but the jump that repeats a block belongs to the loop that is left.
    voters = [{block.repeats_at: 1} if block.repeats_at else dict(block.samples.most_common(12)) for block in blocks]
    wanted = {address for block, each in zip(blocks, voters, strict=True) for address in (*each, *block.calls)}
    chains = machine_code.lines(path, wanted) if wanted else {}
    source, remarks = build_client.sources.get(path, ([], {}))

    def place(line: int) -> dict[str, Any]:
        return {"line": line, "text": " ".join(source[line - 1].split())} if 0 < line <= len(source) else {}

    groups: dict[tuple[str, int], list[Block]] = collections.defaultdict(list)
    for block, addresses in zip(blocks, voters, strict=True):
        votes = collections.Counter[int]()
        for address, count in addresses.items():
            if line := next(filter(None, (_loop_around(source, each) for each in chains.get(address, []))), 0):
                votes[line] += count
        groups[block.kind, votes.most_common(1)[0][0] if votes else 0].append(block)
    spots = [
        {"kind": kind, "share": sum(block.samples.total() for block in group) / total, **place(line)}
        | _counts(group)
        | ({"remark": remarks[str(line)]} if kind == "scalar" and str(line) in remarks else {})
        for (kind, line), group in groups.items()
    ]
    if in_libm and (callers := [block for block in blocks if block.calls]):
        names = ", ".join(dict.fromkeys(name for block in callers for name in block.calls.values()))
        line = next(iter(chains.get(min(callers[0].calls), [])), 0)
        spots.append({"kind": "libm", "share": in_libm / total, "calls": names, **place(line)})
    return spots


def _counts(blocks: list[Block]) -> dict[str, int]:
    """Of the instructions in the hottest of `blocks`, which come first, and between them hold most of the samples."""
    running = list(itertools.accumulate(block.samples.total() for block in blocks))
    hot = blocks[: bisect.bisect_left(running, 0.75 * running[-1]) + 1]
    return {
        name: sum(getattr(block, name) for block in hot) for name in ("arithmetic", "shuffles", "accesses", "spills")
    }


def _loop_around(source: list[str], line: int) -> int:
    """The line of the innermost loop that holds `line`, going by indentation, or 0."""
    indent = None
    for number in range(min(line, len(source)), 0, -1):
        text = source[number - 1].expandtabs()
        depth = len(text) - len(text.lstrip())
        if text.strip()[:1] in ("", "#", "/", "{") or (indent is not None and depth >= indent):
            continue
        if _LOOP.search(text):
            return number
        if not (indent := depth):
            break
    return 0
