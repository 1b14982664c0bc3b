"""Command-line arguments that choose KernelBench tasks, and the tasks that they choose."""

import argparse
from pathlib import Path

from device_agents.records import Task
from evolve.bench.suite import chosen, read_suite, tasks_folder


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("kernelbench", type=Path, help="KernelBench's repository, or its KernelBench/ folder")
    result.add_argument("only", nargs="*", help="run the tasks whose path contains one of these; by default, all")
    result.add_argument("--suite", type=Path, default=Path(__file__).with_name("cpu-24.json"))
    return result


def tasks(options: argparse.Namespace) -> list[Task]:
    entries = read_suite(options.suite)
    root = tasks_folder(options.kernelbench, entries)
    return [entry.load(root) for entry in chosen(entries, options.only)]
