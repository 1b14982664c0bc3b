"""A page's data: lines of JSON, compressed and in base 64, so that no text in them can be taken for markup."""

import base64
import json
import math
import zlib
from typing import Any

MOST_BYTES = 7_500_000  # compressed. Base 64 adds a third, and Plotly's script is over 2 MB
MOST_CHARACTERS = 30_000_000  # which a browser has to parse


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _finite(value: Any) -> Any:
    """JSON has no word for NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Pack:
    def __init__(self) -> None:
        self._compressor, self._packed, self._characters = zlib.compressobj(), bytearray(), 0

    def add(self, kind: str, key: str, value: Any) -> None:
        try:
            line = json.dumps([kind, key, value], separators=(",", ":"), allow_nan=False)
        except ValueError:
            return self.add(kind, key, _finite(value))
        self._characters += len(line)
        self._packed += self._compressor.compress(f"{line}\n".encode())

    @property
    def used(self) -> float:
        """The share of its room that is taken. Whoever adds to it stops in time."""
        return max(len(self._packed) / MOST_BYTES, self._characters / MOST_CHARACTERS)

    def close(self) -> str:
        return base64.b64encode(self._packed + self._compressor.flush()).decode()
