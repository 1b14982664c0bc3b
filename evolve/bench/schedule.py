"""Give a suite's tasks their turns, one after another, and keep its table on the disk."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console

from device_agents.records import InfrastructureError, InputError, Task
from evolve import folder, terminal
from evolve.bench import table
from evolve.bench.row import BASELINE, Outcome, Row
from evolve.bench.running import TaskRun
from evolve.bench.suite import Entry
from evolve.config import Config
from evolve.progress import LogLines, Progress

_MOST_FAULTS = 3  # in a row, which are then not the tasks' doing


class Schedule:
    """Making it loads the tasks, and changes nothing."""

    def __init__(
        self, entries: Sequence[Entry], root: Path, out: Path, config: Config, baselines: tuple[str, ...]
    ) -> None:
        self._out, self._config, self._baselines, self._say = out, config, baselines, LogLines().say
        self._tasks: dict[str, Task] = {}
        self._rows: dict[str, Row] = {}
        seen: dict[tuple[str, str], Entry] = {}
        for entry in entries:
            if entry.name in self._rows:
                raise InputError(f"{entry.place}: another entry is also named {entry.name}; rename one of the files")
            try:
                task = entry.load(root)
                if task.harness:
                    raise InputError("it is timed by its own harness, and bench compares with PyTorch")
            except InputError as error:
                self._rows[entry.name] = Row(entry.name, Outcome.FAILED, str(error).removeprefix("--"))
                continue
            if (first := seen.setdefault((task.name, task.id), entry)) is not entry:
                raise InputError(f"{entry.place}: {entry.name} is the same task as {first.name}; remove one")
            self._tasks[entry.name], self._rows[entry.name] = task, Row(entry.name, Outcome.PENDING)

    @property
    def rows(self) -> list[Row]:
        return [*self._rows.values()]

    def run(self) -> InfrastructureError | None:
        """Returns the last fault of ours, if there was one. Its task stays pending. An interrupt ends it cleanly."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(folder.locked(self._out))
            except folder.Taken:
                raise InputError(f"{self._out} is in use by another run; wait, or choose another --out") from None
            runs = {
                name: TaskRun(name, task, self._out, self._config, self._baselines)
                for name, task in self._tasks.items()
            }
            self._rows |= {name: row for name, run in runs.items() if (row := run.latest_row)}
            if other := sum(run.has_other_models for run in runs.values()):
                self._say(f"warning: {other} of the tasks had another --model; to compare models, use another --out")
            fault, in_a_row = None, 0
            with contextlib.suppress(KeyboardInterrupt):
                for number, name in enumerate(self._rows, 1):
                    if name in runs and not runs[name].row:
                        self._say(f"{number} of {len(self._rows)}: {name}")
                        device = next((run.device for run in runs.values() if run.device), "")
                        error = self._give_a_turn(name, runs[name], device)
                        fault, in_a_row = error or fault, in_a_row + 1 if error else 0
                        self._write()
                    elif name in runs:
                        in_a_row = 0
                    if in_a_row == _MOST_FAULTS:
                        break
            self._rows |= {name: row for name, run in runs.items() if (row := run.latest_row)}
            self._write()
            return fault

    def _give_a_turn(self, name: str, run: TaskRun, device: str) -> InfrastructureError | None:
        try:
            with _progress() as progress:
                run.finish(device, progress)
        except InfrastructureError as error:
            self._rows[name] = run.latest_row or Row(name, Outcome.PENDING, str(error))
            self._say(f"warning: {name} is left for the next call: {error}")
            return error
        assert run.row is not None
        row = self._rows[name] = run.row
        self._say(f"{name}: {row.outcome}, {row.cause or f'{row.speedup[BASELINE].value:.2f}x the baseline'}")
        return None

    def _write(self) -> None:
        folder.write_whole(self._out / "table.md", table.as_markdown(self.rows))
        folder.write_whole(self._out / "table.json", json.dumps(table.as_plain(self.rows), indent=1) + "\n")


@contextlib.contextmanager
def _progress() -> Iterator[Progress]:
    console = Console(stderr=True)
    live = sys.stderr.isatty() and not console.is_dumb_terminal
    with terminal.LiveView(console) if live else contextlib.nullcontext(LogLines()) as progress:
        yield progress
