"""Recorded timings of a tunable kernel: a CSV file with a column for each parameter, `status` and `time_ms`."""

import collections
import csv
import gc
import gzip
import io
import itertools
import json
import math
import operator
import os
import re
import statistics
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from device_agents.records import InputError
from mutators.space import Point, Space

MAX_BYTES = 256 << 20  # after unpacking
MAX_LINES = 4_000_000

_MOST_TITLE_LINES = 20
_MANY_POINTS = 50_000
_MOST_PRIOR_POINTS = 2_000_000
_WORKED = frozenset({"", "ok", "success", "correct", "pass", "passed", "valid"})
_NO_TIME = frozenset({"", "-", "na", "n/a", "#n/a", "none", "null"})
_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?", re.ASCII)


@dataclass(frozen=True)
class Recording:
    """A point that is not listed breaks the kernel's constraints. One that failed has None for its time."""

    label: str  # names the file in errors
    space: Space
    times_ms: dict[Point, float | None]
    optimum_ms: float


def read_recording(path: str | os.PathLike[str], what: str = "recording") -> Recording:
    """The file may be compressed with gzip. A point that is listed twice gets the median of its times.

    Raises InputError if it is unreadable, over the limits, malformed, or has no point that worked.
    """
    label = f"{what} {os.fspath(path)}"
    table = _Table(_read_text(path, label), label)
    times_ms: dict[Point, float | None] = {}
    repeated: dict[Point, list[float | None]] = {}
    for point, time_ms in table.rows():
        if point in times_ms:
            repeated.setdefault(point, [times_ms[point]]).append(time_ms)
        times_ms[point] = time_ms
    for point, times in repeated.items():
        times_ms[point] = statistics.median(filter(None, times)) if any(times) else None
    if not any(times_ms.values()):
        raise InputError(f'{label} has no row with a time and the status "ok"')
    choices = {name: sorted(set(values.values()), key=_order) for name, values in table.parameters.items()}
    # The order of the rows could betray their timings, so the space has its own.
    mixed = any(len({isinstance(value, str) for value in values}) > 1 for values in choices.values())
    listed = sorted(times_ms, key=(lambda point: tuple(map(_order, point))) if mixed else None)
    # Unlike a set and a list, these drop out of the garbage collector's sight.
    space = Space(choices, dict.fromkeys(listed).__contains__, math.prod(map(len, choices.values())), tuple(listed))
    if len(listed) > _MANY_POINTS:
        gc.collect()  # its one pass over them would otherwise hold up a choice
    return Recording(label, space, times_ms, min(filter(None, times_ms.values())))


def prior_for(space: Space, recording: Recording) -> dict[Point, float | None]:
    """The recording's speeds at the points of `space`, with None for a failure. Columns are matched by name.

    A parameter that the recording lacks is taken to make no difference. Of rows that differ only in parameters which
    the space lacks, the fastest counts. Raises InputError if the two share no parameter, or no row fits the space.
    """
    theirs = list(recording.space.choices)
    columns = {_plain(name): at for at, name in enumerate(theirs)} | {name: at for at, name in enumerate(theirs)}
    shared = {name: at for name in space.choices if (at := columns.get(name, columns.get(_plain(name)))) is not None}
    if not shared:
        raise InputError(
            f"{recording.label} shares no parameter with what is tuned: "
            f"it has {', '.join(theirs)}; expected some of {', '.join(space.choices)}"
        )
    cells = list(zip(*recording.times_ms, strict=True))
    ours = (
        map(_matches(space.choices[name], recording.space.choices[theirs[at]]).get, cells[at], itertools.repeat(...))
        for name, at in shared.items()
    )
    speeds: dict[Point, float | None] = {}
    for key, time_ms in zip(zip(*ours, strict=True), recording.times_ms.values(), strict=True):
        if ... not in key:
            speeds[key] = max(speeds.get(key) or 0.0, 1 / time_ms if time_ms else 0.0) or None
    if not any(speeds.values()):
        raise InputError(f"{recording.label} has no timed row whose {', '.join(shared)} are among the values tuned")
    if len(shared) < len(space.choices):
        return _spread(speeds, list(shared), space)
    return speeds


def _matches(ours: Sequence[Any], theirs: Sequence[Any]) -> dict[Any, Any]:
    """Our value for each of theirs that has one. A table holds a tuple or None as text."""

    def spelling(value: Any) -> Any:
        return _value("".join(str(value).split()).replace("[", "(").replace("]", ")"))

    known = {spelling(value): value for value in ours} | {value: value for value in ours}
    return {value: known[key] for value in theirs if (key := value if value in known else spelling(value)) in known}


def _spread(speeds: dict[Point, float | None], shared: Sequence[str], space: Space) -> dict[Point, float | None]:
    """Over all values of the other parameters. If that makes too many points, each row gets some of the values."""
    names = list(space.choices)
    if space.listed:
        places = [names.index(name) for name in shared]
        keys = ((point, tuple([point[at] for at in places])) for point in space.listed)
        return {point: speeds[key] for point, key in keys if key in speeds}
    others = [name for name in names if name not in shared]
    arrange = operator.itemgetter(*map([*shared, *others].index, names))
    each = min(math.prod(len(space.choices[name]) for name in others), max(1, _MOST_PRIOR_POINTS // len(speeds)))
    rests = _for_ever([space.choices[name] for name in others])
    return {arrange(key + rest): speed for key, speed in speeds.items() for rest in itertools.islice(rests, each)}


def _for_ever(choices: Sequence[Sequence[Any]]) -> Iterator[Point]:
    while True:
        yield from itertools.product(*choices)


def _read_text(path: str | os.PathLike[str], label: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{label} does not exist") from None
    except IsADirectoryError:
        raise InputError(f"{label} is a folder; expected a .csv or .csv.gz file") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{label} is a damaged or incomplete gzip file") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{label} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{label} is over the limit of {MAX_BYTES >> 20} MB, unpacked")
    text = data.decode(json.detect_encoding(data), "replace")
    if "\0" in text:
        raise InputError(f"{label} is a binary file; expected CSV text, plain or compressed with gzip")
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise InputError(f"{label} is over the limit of {MAX_LINES:,} lines")
    return text


class _Values(dict[str, Any]):
    """The value of each spelling seen in a parameter's column."""

    def __init__(self, name: str, decimal_comma: bool) -> None:
        self._name, self._decimal_comma = name, decimal_comma

    def __missing__(self, cell: str) -> Any:
        text = cell.strip()
        if not text:
            raise ValueError(f"{self._name} has no value")
        if "\ufffd" in text:
            raise ValueError("the text is not valid UTF-8; save it as UTF-8")
        if self._decimal_comma and _NUMBER.fullmatch(text.replace(",", ".")):
            text = text.replace(",", ".")
        self[cell] = _value(text)
        return self[cell]


class _Table:
    """Finds the header, under any title, and then reads the rows."""

    def __init__(self, text: str, label: str) -> None:
        self._label, self._lines = label, io.StringIO(text, newline=None)
        self._header_line, self._delimiter, self._header = self._find_header()
        self._plain_header = plain = [_plain(name) for name in self._header]
        names = [key if key in ("status", "timems") else name for name, key in zip(self._header, plain, strict=True)]
        where = f"{label}, line {self._header_line}"
        for name, count in collections.Counter(filter(None, names)).items():
            if count > 1:
                raise InputError(f'{where}: the column "{self._header[names.index(name)]}" appears {count} times')
        # A column without a name is a data frame's index, or follows a last delimiter.
        self._is_parameter = [name not in ("", "status", "timems") for name in names]
        kept = itertools.compress(names, self._is_parameter)
        self.parameters = {name: _Values(name, self._delimiter == ";") for name in kept}
        if not self.parameters:
            raise InputError(f"{where}: expected a column for each parameter, beside status and time_ms")

    def rows(self) -> Iterator[tuple[Point, float | None]]:
        header, columns, width = self._plain_header, list(self.parameters.values()), len(self._header)
        time_at, status_at = header.index("timems"), header.index("status") if "status" in header else None
        reader = self._reader(self._lines, self._delimiter)
        try:
            for cells in reader:
                if not "".join(cells).strip() or cells[0].startswith("#") or cells == self._header:
                    continue
                if len(cells) != width:
                    cells = self._fitted(cells)
                point = tuple(map(operator.getitem, columns, itertools.compress(cells, self._is_parameter)))
                worked = status_at is None or cells[status_at].strip().lower() in _WORKED
                yield point, self._time_ms(cells[time_at]) if worked else None
        except (ValueError, csv.Error) as error:
            raise InputError(f"{self._label}, line {self._header_line + reader.line_num}: {error}") from None

    def _find_header(self) -> tuple[int, str, list[str]]:
        for number, line in enumerate(itertools.islice(self._lines, _MOST_TITLE_LINES), 1):
            for delimiter in sorted(",;\t|", key=line.count, reverse=True):
                names = [name.strip() for name in next(self._reader([line[:100_000]], delimiter), [])]
                if "timems" in map(_plain, names):
                    return number, delimiter, names
        self._lines.seek(0)
        first = self._lines.read(4096).strip().partition("\n")[0][:80]
        found = f"its first line is {first!r}" if first else "it is empty"
        raise InputError(f"{self._label} needs a header that names each parameter, status and time_ms; {found}")

    @staticmethod
    def _reader(lines: Iterable[str], delimiter: str) -> Any:
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)

    def _fitted(self, cells: list[str]) -> list[str]:
        """Empty cells at the end of a row may be added or left out, as after a failure's status."""
        width, lacking = len(self._header), self._plain_header[len(cells) :]
        if "".join(cells[width:]).strip() or any(name not in ("", "timems") for name in lacking):
            raise ValueError(f"expected {width} values, as in the header, but found {len(cells)}")
        return cells[:width] + [""] * len(lacking)

    def _time_ms(self, cell: str) -> float | None:
        try:
            time_ms = float(cell.replace(",", ".") if self._delimiter == ";" else cell)
        except ValueError:
            if cell.strip().lower() in _NO_TIME:
                return None
            raise ValueError(f"time_ms is {cell.strip()[:40]!r}; expected a number such as 1234.5") from None
        if time_ms < 1e-100:
            raise ValueError(f"time_ms is {cell.strip()}; expected a positive time, or a status that is not ok")
        return time_ms if time_ms < math.inf else None


def _value(text: str) -> Any:
    if _NUMBER.fullmatch(text):
        number = int(text) if text.lstrip("+-").isdigit() else float(text)
        return int(number) if number == int(number) else number
    return {"true": True, "false": False}.get(text.lower(), text)


def _plain(name: str) -> str:
    return re.sub(r"[\s_()\[\]-]", "", name).casefold()


def _order(value: Any) -> tuple[bool, Any]:
    return isinstance(value, str), value
