"""Read a user's text file as people really save it."""

import codecs
import os
import re
import sys
from pathlib import Path

from device_agents.records import InputError

MAX_SOURCE_BYTES = 1 << 20

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_COOKIE = re.compile(r"\A((?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*)([-\w.]+)", re.ASCII)  # PEP 263
_BINARY = re.compile(r"[\x00-\x06\x0e-\x19]")


def read_source(path: str | os.PathLike[str], what: str, most_bytes: int = MAX_SOURCE_BYTES) -> str:
    """The file's text, with LF line ends and no byte-order mark. `what` names it in errors, as in "task".

    A coding cookie is honoured and then made to say utf-8, since that is how the text is written from here on.
    Raises InputError if the file is missing, a folder, unreadable, binary or over 1 MB.
    """
    label = f"{what} {os.fspath(path)}"
    return _COOKIE.sub(r"\g<1>utf-8", _text(_read_bytes(Path(path), label, most_bytes), label, True, most_bytes))


def find_in(folder: Path, name: str) -> Path | None:
    """The file of that name, in whatever case."""
    try:
        return (
            folder / name
            if (folder / name).is_file()
            else next((p for p in folder.iterdir() if p.name.lower() == name), None)
        )
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}") from None


def read_reply(path: str | None, what: str) -> str:
    """As `read_source`, with None for standard input. In prose, "# Positional encoding: fused" is no cookie."""
    label = f"{what} {path or '-'}"
    data = sys.stdin.buffer.read(MAX_SOURCE_BYTES + 1) if path is None else _read_bytes(Path(path), label)
    try:
        return _text(data, label, cookies=False)
    except InputError:
        return _text(data, label, cookies=True)


def _text(data: bytes, label: str, cookies: bool, most_bytes: int = MAX_SOURCE_BYTES) -> str:
    if len(data) > most_bytes:
        raise InputError(f"{label} is over the limit of {most_bytes >> 20} MB")
    text = _unix_lines(_decode(data, label, _encoding(data, cookies)))
    if _BINARY.search(text):
        raise InputError(f"{label} is a binary file; expected text")
    return text


def _read_bytes(path: Path, label: str, most_bytes: int = MAX_SOURCE_BYTES) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(most_bytes + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{label} does not exist") from None
    except IsADirectoryError:
        raise InputError(f"{label} is a folder; expected a file") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{label} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _decode(data: bytes, label: str, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise InputError(f'{label} declares the unknown encoding "{encoding}"; save it as UTF-8') from None
    except UnicodeError as error:
        if b"\0" in data:
            raise InputError(f"{label} is a binary file; expected text") from None
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        name = encoding.removesuffix("-sig").upper()
        raise InputError(f"{label}, line {line}: the text is not valid {name}; save it as UTF-8") from None


def _encoding(data: bytes, cookies: bool) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows as a zero in every other byte of the ASCII that source files start with.
    if re.match(rb"(?:[\t\n\r -~]\0){4}", data):
        return "utf-16-le"
    if re.match(rb"(?:\0[\t\n\r -~]){4}", data):
        return "utf-16-be"
    cookie = _COOKIE.match(_unix_lines(data[:1024].decode("latin-1")))
    return re.sub(r"-(unix|dos|mac)$", "", cookie[2]) if cookie and cookies else "utf-8"


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
