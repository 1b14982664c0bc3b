"""Replies that were paid for, kept on disk as they arrive."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Self

from device_agents.records import InputError

_OPENING = b'{"key": '


class ReplyFile:
    """JSON Lines of `key`, `model` and `reply`.

    With no `path` it is a temporary file, which stays only if the block fails or `keep` is set.
    """

    def __init__(self, path: Path | None, say: Callable[[str], None]) -> None:
        self._path, self._say = path, say
        self.replies: dict[str, str] = {}
        self.keep = False

    def __enter__(self) -> Self:
        if self._path is None:
            handle, name = tempfile.mkstemp(prefix="kernelfarm-replies-", suffix=".jsonl")
            os.close(handle)
        self._name = self._path or Path(name)
        try:
            self._ending = self._read() if self._name.is_file() else ""
            self._file = self._name.open("a", encoding="utf-8")
        except OSError as error:
            raise InputError(f"--replies: cannot open {self._name}: {error.strerror or error}") from None
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        if self.replies and (error or self.keep):
            self._say(f"{len(self.replies):,} replies are kept; go on from them with --replies {self._name}")
        elif self._path is None:
            self._name.unlink(missing_ok=True)

    def add(self, key: str, model: str, reply: str) -> None:
        self.replies[key] = reply
        print(self._ending + json.dumps({"key": key, "model": model, "reply": reply}), file=self._file, flush=True)
        self._ending = ""

    def _read(self) -> str:
        """Returns the line end that the file lacks, if a write was cut short."""
        line = b"\n"
        with self._name.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                    self.replies[row["key"]] = str(row["reply"])
                except (ValueError, KeyError, TypeError) as error:
                    torn = isinstance(error, ValueError) and _OPENING.startswith(line.strip()[: len(_OPENING)])
                    if not torn:
                        raise InputError(
                            f"--replies: {self._name}, line {number} is not a saved reply; name a new file"
                        ) from None
        return "" if line.endswith(b"\n") else "\n"
