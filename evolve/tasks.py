"""Turn a path or a bundled example, and `--set` values into a `Task`. Nothing in it is executed."""

import ast
import difflib
import os
import re
import symtable
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from device_agents import parsing
from device_agents.constants import constants, with_constants
from device_agents.declarations import declared, has_markers
from device_agents.records import InputError, Task
from evolve.adapters import own_code, robust_kbench, sol_execbench, workloads
from evolve.adapters.backward import backward_of
from evolve.sources import read_source

EXAMPLE_PREFIX = "example:"
_REQUIRED = ("Model", "get_inputs", "get_init_inputs")
_PEERS_FILES = ("definition.json", "workload.jsonl", "func_forward.py")


def load_task(path_or_example: str | os.PathLike[str], sets: Mapping[str, object] = {}, backward: bool = False) -> Task:
    """Read a task from a path or from `example:NAME`, and write `sets` into it. Raises InputError."""
    given = os.fspath(path_or_example)
    path = _locate(given)
    with warnings.catch_warnings(action="ignore"):  # the task's own, such as a bad escape in a docstring
        task = _as_found(path, backward)
        if task.harness and sets:
            raise InputError(f"--set is for PyTorch tasks, and {given} is judged by its own harness")
        task = task if task.harness else task_from(task.name, task.source, sets, given)
        return backward_of(task) if backward else task


def task_from(name: str, source: str, sets: Mapping[str, object], given: str) -> Task:
    """`given` names it in errors."""
    _check_definitions(source, given)
    try:
        if not isinstance(declared(source, "INSTRUCTIONS") or "", str):
            raise ValueError("INSTRUCTIONS must be a string")
    except ValueError as error:
        raise InputError(f"task {given}: {error}") from None
    return Task(name, workloads.pinned(_apply(source, sets, given), sets, given))


def _as_found(path: Path, backward: bool) -> Task:
    path = Path(os.path.expanduser(path))
    folder = path.parent if path.name.lower() in _PEERS_FILES and path.is_file() else path
    if folder.is_dir():
        if sol_execbench.recognises(folder):
            return sol_execbench.load(folder)
        if robust_kbench.recognises(folder):
            return robust_kbench.load(folder, backward)
        raise InputError(
            f"task {path} is a folder, with neither SOL-ExecBench's definition.json nor robust-kbench's func_forward.py"
        )
    source = read_source(path, "task")
    is_marked = has_markers(source) and not re.search(r"^def get_init_inputs\b", source, re.MULTILINE)
    if not is_marked and "KERNELFARM_HARNESS" in source:
        raise InputError(f"task {path} uses the name KERNELFARM_HARNESS, which is reserved")
    return own_code.load(path, source) if is_marked else Task(path.stem, source)


def load_tasks(
    given: Sequence[str | os.PathLike[str]], sets: Mapping[str, object], backward: bool = False
) -> tuple[Task, ...]:
    """Each of `sets` goes to the tasks that have that constant, and some task must. A task named twice counts once."""
    if not given:
        raise InputError("no task was given")
    known = [constants(load_task(path, {}, backward).source) for path in given]
    strays = [name for name in sets if not any(name in each for each in known)]
    tasks: dict[str, Task] = {}
    for path, own in zip(given, known, strict=True):
        task = load_task(path, {name: value for name, value in sets.items() if name in own or name in strays}, backward)
        if task.id not in tasks and any(other.name == task.name for other in tasks.values()):
            raise InputError(f"two different tasks are named {task.name}; rename one of the files")
        tasks.setdefault(task.id, task)
    return tuple(tasks.values())


def parse_sets(items: Sequence[str]) -> dict[str, object]:
    """Read `--set NAME=VALUE` arguments, where VALUE is a Python literal. The last value for a name wins."""
    sets: dict[str, object] = {}
    for item in items:
        name, _, text = (part.strip() for part in item.partition("="))
        if not name.isidentifier() or not text:
            raise InputError(f'--set expects NAME=VALUE, such as batch_size=64; got "{item}"')
        try:
            sets[name] = parsing.literal(text)
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise InputError(
                f"--set {name}: expected a Python literal, such as 512, 1e-5, True, (3, 3) or 'text' with its quotes;"
                f" got {text}"
            ) from None
    return sets


def examples() -> dict[str, str]:
    """Each bundled example's name, with the first line of its docstring."""
    return {
        name: (ast.get_docstring(parsing.module(read_source(path, "example"))) or "").partition("\n")[0]
        for name, path in _example_paths().items()
    }


def _example_paths() -> dict[str, Path]:
    package = Path(__file__).resolve().parent
    folder = package / "_examples" if (package / "_examples").is_dir() else package.parent / "examples"
    return {path.stem: path for path in sorted(folder.glob("[!_.]*.py"))}


def _locate(given: str) -> Path:
    bundled = _example_paths()
    if given.startswith(EXAMPLE_PREFIX):
        name = given.removeprefix(EXAMPLE_PREFIX).removesuffix(".py")
        if name not in bundled:
            raise InputError(
                f'there is no example "{name}"{_did_you_mean(name, bundled)} The examples are {", ".join(bundled)}.'
            )
        return bundled[name]
    if not os.path.lexists(os.path.expanduser(given)) and (similar := _nearest(Path(given).stem, bundled)):
        raise InputError(f"task {given} does not exist; for the bundled example, use {EXAMPLE_PREFIX}{similar}")
    return Path(given)


def _check_definitions(source: str, given: str) -> None:
    try:
        compile(source, "<task>", "exec", dont_inherit=True)  # finds more than parsing does, such as a stray `return`
        symbols = symtable.symtable(source, "<task>", "exec").get_symbols()
    except SyntaxError as error:
        raise InputError(f"task {given}, line {error.lineno}: not valid Python: {error.msg}") from None
    except (MemoryError, RecursionError):
        raise InputError(f"task {given} is nested too deeply for Python to parse") from None
    defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    if missing := [name for name in _REQUIRED if name not in defined]:
        advice = "a task defines the class Model and the functions get_inputs and get_init_inputs, as in KernelBench"
        if "ModelNew" in defined and "Model" in missing:
            advice = "it defines ModelNew, so it looks like a candidate, and the task comes first"
        raise InputError(f"task {given} does not define {' or '.join(missing)}; {advice}")


def _apply(source: str, sets: Mapping[str, object], given: str) -> str:
    known = constants(source)
    for name in sets:
        if name not in known:
            listed = ", ".join(key if value is None else f"{key}={value!r:.40}" for key, value in known.items())
            listing = f"Its constants are {listed}." if known else "It assigns none at module level."
            raise InputError(f'--set: task {given} has no constant "{name}"{_did_you_mean(name, known)} {listing}')
    try:
        return with_constants(source, sets)
    except ValueError as error:
        raise InputError(f"--set: {error}") from None


def _nearest(name: str, known: Iterable[str]) -> str | None:
    folded = {key.lower(): key for key in known}
    close = difflib.get_close_matches(name.lower(), folded, n=1)
    close += [key for key in folded if len(name) > 2 and name.lower() in key]
    return folded[close[0]] if close else None


def _did_you_mean(name: str, known: Iterable[str]) -> str:
    nearest = _nearest(name, known)
    return f'; did you mean "{nearest}"?' if nearest else "."
