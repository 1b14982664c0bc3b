"""Read measured pairs of kernels from JSON Lines, in the columns of the GPU Forecasters set."""

import gzip
import hashlib
import json
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from device_agents.languages import one_line
from device_agents.records import InputError
from surrogate.cases import Case, Kernel, Labelled, Setting

MOST_BYTES = 256 << 20  # once unpacked
MOST_ROWS = 100_000
COLUMNS = ("anchor_code", "candidate_code", "hardware", "aggregated_speedup")
_START = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks


def read_file(path: Path) -> list[Labelled]:
    """The rows in order, gzipped or not. Raises InputError, with the line, for the first that is wrong."""
    cases: list[Labelled] = []
    for place, row in _rows(_text(path), path):
        if len(cases) == MOST_ROWS:
            raise InputError(f"{path} is over the limit of {MOST_ROWS:,} rows")
        try:
            cases.append(_labelled(row))
        except ValueError as error:
            raise InputError(f"{path}, {place}: {error}") from None
    if not cases:
        raise InputError(f"{path} has no rows; expected a JSON object on each line, with {', '.join(COLUMNS)}")
    return cases


def _text(path: Path) -> str:
    too_large = InputError(f"{path} is over the limit of {MOST_BYTES >> 20} MB, unpacked")
    try:
        if path.stat().st_size > MOST_BYTES:
            raise too_large
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(MOST_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist; expected a campaign's folder or a JSON Lines file") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MOST_BYTES:
        raise too_large
    if data.startswith(b"PAR1"):
        raise InputError(
            f'{path} is Parquet; convert it with pandas.read_parquet(FILE).to_json(NEW, orient="records", lines=True)'
        )
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not valid UTF-8; save it as JSON Lines in UTF-8") from None


def _rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each row with its place. A row may span lines, and an array's items are rows."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            opening = one_line(text[start : start + 80].partition("\n")[0], 40)
            raise InputError(
                f"{path}, line {line}: expected JSON Lines, but the row that starts {opening!r} is not valid: {error}"
            ) from None
        if isinstance(value, list):
            yield from ((f"line {line}, item {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _labelled(row: Any) -> Labelled:
    if not isinstance(row, dict):
        raise ValueError(f"expected a JSON object with {', '.join(COLUMNS)}; got {_shown(row)}")
    row = {name.strip().lower(): value for name, value in row.items()}
    if missing := [name for name in COLUMNS if name not in row]:
        raise ValueError(f"missing {', '.join(missing)}; its columns are {one_line(', '.join(row), 200) or 'none'}")
    anchor, candidate = _words(row, "anchor_code"), _words(row, "candidate_code")
    if isinstance(row["hardware"], dict):
        row["hardware"] = "\n".join(f"{name}: {value}" for name, value in sorted(row["hardware"].items()))
    hardware = _words(row, "hardware").strip()
    reference = "" if row.get("reference") in (None, "") else _words(row, "reference")
    setting = Setting(hashlib.sha256(anchor.encode()).hexdigest()[:16], hardware, (*hardware.splitlines(),), reference)
    pool = f"{setting.task} on {hardware}" if row.get("pool") in (None, "") else str(row["pool"])
    return Labelled(Case(setting, Kernel(anchor, 1.0), Kernel(candidate)), _speedup(row["aggregated_speedup"]), pool)


def _words(row: dict[str, Any], column: str) -> str:
    if not isinstance(value := row[column], str) or not value.strip():
        raise ValueError(f"expected text in {column}; got {_shown(value)}")
    return value.replace("\r\n", "\n").encode(errors="replace").decode()  # JSON can carry half of a surrogate pair


def _speedup(value: Any) -> float | None:
    """None for a failure, which exporters write as null, NaN or 0."""
    if value is None:
        return None
    try:
        number = float(str(value))
    except ValueError:
        number = -1
    if number < 0 or math.isinf(number):
        raise ValueError(
            f"expected a number such as 1.25 in aggregated_speedup, or null for a failure; got {_shown(value)}"
        )
    return number if number > 0 else None


def _shown(value: Any) -> str:
    return one_line(json.dumps(value), 60)
