"""Export training data, and fine-tune on it if there is a base model."""

import dataclasses
import filecmp
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from device_agents.records import InputError
from evolve.batches import Batch, PathLike, read_batches, replay
from evolve.progress import LogLines, Progress
from evolve.training.extra import require_extra
from evolve.training.recipe import Recipe, require_counts
from surrogate.bins import bin_of
from surrogate.llm import forecast_prompt

DATA_FILE = "train.jsonl"
REPORT_FILE = "training.json"


def train(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    base: PathLike | None = None,
    recipe: Recipe | None = None,
    limit: int | None = None,
    batch: int | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write `out/train.jsonl`, and with a `base` model an adapter beside it. Returns the report.

    `out` must be new or empty, or hold the same export and nothing else.
    """
    say, folder, recipe = (Progress() if quiet else LogLines()).say, Path(out).expanduser(), recipe or Recipe()
    require_counts(limit=limit, batch=batch)
    if folder.exists() and (not folder.is_dir() or set(os.listdir(folder)) - {DATA_FILE}):
        raise InputError(f"{folder} is not an empty folder, and nothing is overwritten; name a new one with --out")
    base = _base_model(base) if base else None
    file = folder / DATA_FILE
    _write(itertools.islice(_rows(read_batches(data, batch), say), limit), file)
    failures = [row["bin"] is None for row in _read(file)]
    report = {"data": str(file), "cases": len(failures), "failures": sum(failures)}
    if base is None:
        return report
    if all(failures):
        raise InputError("every case is a failure, and the rewards need a measured speed-up")
    say(f"wrote {file}; loading {base}")
    from evolve.training.grpo import fine_tune

    report |= {"base": base} | dataclasses.asdict(recipe)
    report |= fine_tune((row for row in _read(file) if row["bin"] is not None), base, folder, recipe, say)
    (folder / REPORT_FILE).write_text(json.dumps(report, indent=2) + "\n")
    if not report["weights_moved"]:
        cause = "no two replies to a prompt differed in reward" if report["readable"] else "no reply held a forecast"
        say(f"warning: nothing was learnt, as {cause}; try a stronger --base, or more --reply-tokens or --generations")
    return report


def _base_model(given: PathLike) -> str:
    """A folder is made absolute, as the adapter finds its base by this name."""
    require_extra("fine-tuning")
    path = Path(given).expanduser()
    if (path / "adapter_config.json").is_file():
        raise InputError(f"--base: {path} holds an adapter; expected a whole model")
    if not path.is_dir() and os.fspath(given).startswith((".", "/", "~")):
        raise InputError(f"--base: there is no folder {path}")
    return str(path.resolve()) if path.is_dir() else os.fspath(given)


def _rows(batches: Sequence[Batch], say: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    for batch, learner in replay(batches, say):
        for item in batch:
            prompt = forecast_prompt(learner.with_examples(item.case))
            bin = None if item.speedup is None else bin_of(item.speedup)
            yield {"prompt": prompt, "bin": bin, "speedup": item.speedup, "pool": item.pool}


def _write(rows: Iterable[dict[str, Any]], file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=file.parent)
    except OSError as error:
        raise InputError(f"--out: cannot write in {file.parent}: {error.strerror or error}") from None
    with scratch:
        draft = Path(scratch.name, file.name)
        with draft.open("w", encoding="utf-8") as lines:
            lines.writelines(json.dumps(row) + "\n" for row in rows)
        if file.exists() and not filecmp.cmp(draft, file, shallow=False):
            raise InputError(f"{file} holds other data, and nothing is overwritten; name a new folder with --out")
        draft.replace(file)


def _read(file: Path) -> Iterator[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        yield from map(json.loads, lines)
