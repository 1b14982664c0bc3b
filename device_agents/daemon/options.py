"""The agent's flags, for `python -m device_agents` and `kernelfarm agent` alike."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from device_agents.languages import LANGUAGES
from device_agents.records import InputError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if 0 < (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected a {'whole ' * (kind is int)}number above zero, got {text!r}")

    return convert


def _names(text: str) -> list[str]:
    if names := text.lower().replace(",", " ").split():
        return names
    raise argparse.ArgumentTypeError("expected a name")


def _languages(text: str) -> list[str]:
    known = {spelling.lower(): name for name, each in LANGUAGES.items() for spelling in (name, each.label)}
    if not set(_names(text)) <= set(known):
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(LANGUAGES)}, got {text!r}")
    return [known[name] for name in _names(text)]


def _flag(metavar: str, type: Callable[[str], Any], help: str, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "type": type, "help": help, **more}


FLAGS: dict[str, dict[str, Any]] = {
    "--listen": _flag("HOST:PORT", str.strip, "Or unix:PATH. Off loopback it needs TLS.", required=True),
    "--token-file": _flag("F", Path, "Holds the token that callers must present.", required=True),
    "--tls-cert": _flag("F", Path, "This host's certificate, from `kernelfarm credentials`."),
    "--tls-key": _flag("F", Path, "Its key."),
    "--device": _flag(
        "NAME", _names, "cpu, cuda, cuda:1 and so on; repeatable. By default, every card or else the processor.",
        action="extend", default=[],
    ),
    "--language": _flag(
        "NAME", _languages, f"Offer only this, of {', '.join(LANGUAGES)}; repeatable.", action="extend", default=[]
    ),
    "--threads": _flag("N", _positive(int), "For kernels and baselines alike. By default, PyTorch's choice."),
    "--memory-limit-gb": _flag("GB", _positive(float), "For each candidate."),
    "--hours": _flag("WHEN", str, 'Work only then, in local time: "Mon-Fri 19:00-07:00, Sat, Sun".'),
    "--no-give-way": {"action": "store_true", "help": "Go on while others use the card, and disturb the timings."},
    "--cache-gb": _flag("GB", _positive(float), "The disk cache's bound. By default, 10.", default=10),
    "--log": _flag("F", Path, "Log there, not to standard error. It is rotated at 10 MB."),
    "--drain-seconds": _flag("S", _positive(float), "For work in hand, after SIGTERM. By default, 600.", default=600),
}  # fmt: skip
"""Each with its keywords for argparse."""


def parser(program: str) -> argparse.ArgumentParser:
    """Bad flags raise InputError."""
    flags = _Parser(prog=program, description="Serve this machine's devices to coordinators.", allow_abbrev=False)
    for flag, keywords in FLAGS.items():
        flags.add_argument(flag, **keywords)
    flags.add_argument("--private-folder", type=Path, help=argparse.SUPPRESS)
    return flags
