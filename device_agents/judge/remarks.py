"""Have the C++ compiler say where its code came from, and why it left a loop scalar. Neither changes the code."""

import contextlib
import functools
import re
from pathlib import Path

from device_agents.native import cpp

LINES = ("-gdwarf-4", "-g1")  # in version 5, addr2line can take the name of the wrong file
_FILE = "remarks.txt"
_MOST_BYTES, _MOST_LOOPS = 4 << 20, 200
_SAYS_NOTHING = ("no vectype", "unsupported data-type")  # from a last try, with vectors too narrow for the type
_GCC = re.compile(r"^(\S+?):(\d+):\d+: missed: +(.*)$", re.MULTILINE)


@functools.cache
def flags() -> tuple[str, ...]:
    return LINES if "clang" in (cpp.version() or "") else (*LINES, f"-fopt-info-vec-missed={_FILE}")


def read(folder: Path) -> dict[str, str]:
    """By the line of each loop that was not vectorised, the first reason given."""
    text = ""
    with contextlib.suppress(OSError), (folder / _FILE).open(errors="replace") as file:
        text = file.read(_MOST_BYTES)
    found: dict[str, str] = {}
    loop = ""
    for name, line, remark in _GCC.findall(text):
        if remark.startswith("couldn't vectorize loop"):
            loop = line if name == "kernel.cpp" and len(found) < _MOST_LOOPS else ""
        elif loop:
            # What follows a second colon is the compiler's own form of a statement.
            found.setdefault(loop, remark.removeprefix("not vectorized:").partition(":")[0].strip(" .")[:100])
            loop = ""
    return {line: reason for line, reason in found.items() if not reason.startswith(_SAYS_NOTHING)}
