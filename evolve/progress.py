"""How a command tells its user what is going on."""

import sys
import time
from collections.abc import Mapping
from typing import TextIO

from archive.summary import Summary
from device_agents.baselines import LABELS

WAITING_FOR_AN_AGENT = "waiting for an agent"
_HEARTBEAT_S = 30.0


def speedups(ratios: Mapping[str, float]) -> str:
    return ", ".join(f"{value:.2f}x {LABELS[name]}" for name, value in ratios.items())


def duration(seconds: float) -> str:
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    return (
        f"{hours}h{minutes % 60:02}m"
        if hours
        else f"{minutes}m{int(seconds % 60):02}s"
        if minutes
        else f"{seconds:.0f}s"
    )


def dollars(amount: float) -> str:
    """To the cent, or finer where cents would hide it."""
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.5f}".rstrip("0").ljust(5, "0")


def spend(summary: Summary) -> str:
    money = dollars(summary.cost_usd) if summary.cost_usd is not None else "no price known"
    return f"{summary.llm_calls:,} calls, {summary.tokens:,} tokens, {money}" if summary.llm_calls else "no model calls"


def printable(text: str) -> str:
    """Models and compilers write parts of what we show, and must not be able to steer the terminal."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


class Progress:
    """Says nothing. Its subclasses do."""

    def say(self, line: str) -> None:
        pass

    def plan(self, budget: int | None, time_s: float | None) -> None:
        pass

    def phase(self, text: str) -> None:
        pass

    def update(self, summary: Summary) -> None:
        pass


class LogLines(Progress):
    """For logs and notebooks: a line for each event, and a count now and then."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stderr
        self._started = self._last_count = time.monotonic()

    def say(self, line: str) -> None:
        try:
            print(f"[{duration(time.monotonic() - self._started):>6}] {printable(line)}", file=self._stream, flush=True)
        except (OSError, ValueError):  # a closed pipe or terminal must not end a night's search
            return

    def phase(self, text: str) -> None:
        self.say(text)

    def update(self, summary: Summary) -> None:
        if time.monotonic() - self._last_count >= _HEARTBEAT_S:
            self._last_count = time.monotonic()
            best = f"; best {speedups(summary.best.speedup)}" if summary.best else ""
            counts = f"{summary.evaluations} judged, {summary.accepted} accepted, {summary.cells} cells"
            self.say(f"{counts}{best}; {spend(summary)}")
