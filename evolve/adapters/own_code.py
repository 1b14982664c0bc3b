"""A user's own source file, with markers around what may change, and its commands in comments."""

import glob
import pprint
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from device_agents.declarations import Harness, has_markers, regions
from device_agents.records import InputError, Task
from evolve.sources import MAX_SOURCE_BYTES, read_source

_MOST_FILES = 200
_LONGEST_FILE = 32_000  # characters, which is what a prompt shows of a parent
_KEYS = ("build", "test", "timing", "files")
_DIRECTIVE = re.compile(r"^\W*kernelfarm[ \t]+(\w+)[ \t]*:[ \t]*(.*?)[ \t]*(?:\*/)?[ \t]*$", re.I | re.MULTILINE)


def load(path: Path, source: str) -> Task:
    try:
        fixed = "".join(regions(source)[::2])
    except ValueError as error:
        raise InputError(f"{path}, {error}") from None
    if len(source) > _LONGEST_FILE:
        raise InputError(
            f"{path} is over the limit of {_LONGEST_FILE:,} characters; give its hot part a file of its own"
        )
    stated: dict[str, list[str]] = {key: [] for key in _KEYS}
    for key, value in _DIRECTIVE.findall(fixed):
        if key.lower() not in stated:
            raise InputError(f'{path}: "kernelfarm {key}:" is not known; use {", ".join(_KEYS)}')
        stated[key.lower()] += [value] * bool(value)
    for key, example in (("test", "pytest -q test_it.py"), ("timing", "./bench")):
        if not stated[key]:
            raise InputError(f"{path} needs a comment, outside its markers, such as: kernelfarm {key}: {example}")
    commands = {
        key: " && ".join(f"(\n{line}\n)" if stated[key][1:] else line for line in stated[key]) for key in _KEYS[:3]
    }
    files = _files(path, " ".join(stated["files"]), " ".join(commands.values()))
    harness = Harness(path.name, source, files=files, **commands)
    return Task(path.stem, f"KERNELFARM_HARNESS = {pprint.pformat(vars(harness), width=120, sort_dicts=False)}\n")


def _files(path: Path, patterns: str, commands: str) -> dict[str, str]:
    """Those that are listed, and the text files beside it that the commands name."""
    files: dict[str, str] = {}
    folder = path.resolve().parent
    for name, required in _names(path, folder, patterns, commands):
        if name in (path.name, *files) or not (folder / name).is_file():
            continue
        try:
            text = read_source(folder / name, "file")
        except InputError:
            if required:
                raise
            continue
        if required or not has_markers(text):  # or it may be a version that a run or an export wrote
            files[name] = text
        if len(files) > _MOST_FILES or sum(map(len, files.values())) > MAX_SOURCE_BYTES:
            raise InputError(f"the files of {path} are over the limit of {_MOST_FILES} files, or 1 MB in all")
    return dict(sorted(files.items()))


def _names(path: Path, folder: Path, patterns: str, commands: str) -> Iterator[tuple[str, bool]]:
    try:
        listed, words = shlex.split(patterns), re.findall(r"[^\s;()|&<>'\"]+", commands)
    except ValueError as error:
        raise InputError(f"{path}: a `kernelfarm` comment cannot be read: {error}") from None
    for word in (*listed, *words):
        inside = not Path(word).is_absolute() and ".." not in Path(word).parts
        if word not in listed:
            yield from [(Path(word).as_posix(), False)] * (inside and len(word) < 200)
            continue
        found = False
        for name in glob.iglob(word, root_dir=folder, recursive=True) if inside else ():
            found = True
            ours = any((folder / parent / "archive.db").exists() for parent in Path(name).parents[:-1])
            if not ours and "__pycache__" not in Path(name).parts and Path(name).name != "run.log":
                yield Path(name).as_posix(), name == word
        if not found:
            raise InputError(f'{path}: "kernelfarm files: {word}" matches nothing in or below {folder}')
