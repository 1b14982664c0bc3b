"""The coordinator's own time and memory for each candidate, young and old, beside OpenEvolve's.

The model is scripted and answers at once with a whole new kernel. Unless a case says otherwise it does so from inside
the process, so that no client library is counted. The device is replayed, behind real gRPC in another process. The gate
and the tuning of templates, which is a forecaster's work too, are off. All else has its default.

Each campaign is one process that stays alive. They take turns, since the machine's pace wanders.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))
import overhead_peer

import evolve
from evolve.llm import ModelClient, Reply
from tests.command import query
from tests.long_haul import TINY, Author, SteadyDevice
from tests.replayed_device import TASK
from tests.scripted_llm import ScriptedLLM, completion, operation_of

YOUNG, ROUNDS, TURN = 1000, 5, 200
_CONTEXT = multiprocessing.get_context("spawn")


def kernels(size: str) -> list[str]:
    """The large ones are the model-written kernels of 6 to 10 KB."""
    lines = (Path(__file__).with_name("model_written") / "candidates.jsonl").read_text().splitlines()
    written = [json.loads(line)["source"] or "" for line in lines]
    return [TINY] if size == "tiny" else [each for each in written if 6000 <= len(each) <= 10_000]


@dataclass(frozen=True)
class Reading:
    judged: int
    cpu_s: float
    wall_s: float  # of its own turns
    memory_mb: float
    prompt_kb: float


def _serve(folder: Path, size: str, pipe: Connection) -> None:
    with SteadyDevice(folder) as device, ScriptedLLM(Author(kernels(size))) as llm:
        llm.requests = collections.deque(maxlen=0)  # type: ignore[assignment]
        device.configure("surrogate: {width: 1}\nsearch: {tuning: 0, lessons: lessons.db}\n")
        pipe.send((llm.url, device.config))
        pipe.recv()


def _coordinate(folder: Path, size: str, over_http: bool, url: str, config: Path, pipe: Connection) -> None:
    """Its model answers only until the count that it has been sent is reached."""
    author, turn, send = Author(kernels(size)), asyncio.Lock(), ModelClient._try
    sizes: collections.deque[int] = collections.deque(maxlen=TURN)
    goal, allowed, wall_s, began = 0, 0, 0.0, time.monotonic()

    async def answer(client: ModelClient, endpoint: Any, messages: Any, more: Any) -> Any:
        nonlocal goal, allowed, wall_s, began
        async with turn:
            while not allowed:
                judged = query(folder / "out", "SELECT sum(judged) FROM yields")[0][0]
                if not (allowed := max((goal - judged + 1) // 2, 0)):
                    wall_s += time.monotonic() - began
                    resident_mb = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
                    pipe.send(
                        Reading(judged, time.process_time(), wall_s, resident_mb, statistics.fmean(sizes or [0]) / 1e3)
                    )
                    goal = await asyncio.to_thread(pipe.recv)
                    began = time.monotonic()
            allowed -= 1
        sizes.append(sum(len(message["content"]) for message in messages))
        if over_http:
            return await send(client, endpoint, messages, more)
        text = author(operation_of(messages), messages)
        await asyncio.sleep(0)
        return Reply(text, json.dumps(completion(text)), False, 100, 20, 0.001, 0.0)

    ModelClient._try = answer  # type: ignore[method-assign, assignment]
    (folder / "task.py").write_text(TASK)
    evolve.run(
        folder / "task.py", folder / "out", budget=10**9, model="openai/m", api_base=url, config=config, quiet=True
    )


class Campaign:
    def __init__(self, stack: contextlib.ExitStack, size: str, over_http: bool = False) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._servers = self._start(stack, _serve, folder, size)
        self._pipe = self._start(stack, _coordinate, folder, size, over_http, *self._servers.recv())
        self.latest: Reading = self._pipe.recv()

    @staticmethod
    def _start(stack: contextlib.ExitStack, target: Any, *arguments: Any) -> Connection:
        ours, theirs = _CONTEXT.Pipe()
        (process := _CONTEXT.Process(target=target, args=(*arguments, theirs))).start()
        theirs.close()
        stack.callback(process.join)
        stack.callback(process.kill)
        return ours

    def advance(self, to: int) -> Reading:
        self._pipe.send(to)
        self.latest = self._pipe.recv()
        return self.latest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old", type=int, default=100_000, help="candidates; it needs 25 KB of TMPDIR for each")
    parser.add_argument("--no-peer", action="store_true", help="leave out OpenEvolve (pip install openevolve==0.4.1)")
    options, lead = parser.parse_args(), ROUNDS * TURN // 2
    with contextlib.ExitStack() as stack:
        old = Campaign(stack, "tiny")
        for count in (YOUNG, *range(10_000, options.old, 10_000), options.old - lead):
            now = old.advance(count)
            print(f"{now.judged:,} judged: {now.memory_mb:.0f} MB, prompts of {now.prompt_kb:.1f} KB", flush=True)
        cases = {
            f"Tiny kernel, at {options.old:,}": old,
            f"Tiny kernel, at {YOUNG:,}": Campaign(stack, "tiny"),
            f"Tiny kernel, at {YOUNG:,}, with litellm over HTTP": Campaign(stack, "tiny", over_http=True),
            f"8 KB kernels, at {YOUNG:,}": Campaign(stack, "large"),
        }
        firsts = {name: each.advance(YOUNG - lead) for name, each in cases.items()}
        print("taking turns", flush=True)
        turns = {name: [first] for name, first in firsts.items()}
        for _ in range(ROUNDS):
            for name, each in cases.items():
                turns[name].append(each.advance(each.latest.judged + TURN))
    print("| Case | Processor ms | Wall ms | Memory MB | Prompt KB |\n| --- | ---: | ---: | ---: | ---: |")
    for name, (first, *_, last) in turns.items():
        cpu, wall = (
            1e3 * (getattr(last, n) - getattr(first, n)) / (last.judged - first.judged) for n in ("cpu_s", "wall_s")
        )
        print(f"| {name} | {cpu:.1f} | {wall:.1f} | {last.memory_mb:.0f} | {last.prompt_kb:.1f} |", flush=True)
    for size, label in () if options.no_peer else (("tiny", "tiny kernel"), ("large", "8 KB kernels")):
        cpu, wall = overhead_peer.measure(kernels(size), YOUNG)
        print(f"| OpenEvolve, {label}, its first {YOUNG:,} | {cpu:.1f} | {wall:.1f} | | |", flush=True)


if __name__ == "__main__":
    main()
