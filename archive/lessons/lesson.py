"""One lesson, and how it reads in a prompt."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from device_agents.languages import one_line

NOTE_LIMIT = 240
LINE_LIMIT = 520


@dataclass(frozen=True)
class Lesson:
    """General advice if `tried` is 0. Otherwise a change, with all its tries under one bottleneck on one `device`."""

    text: str
    language: str
    bottlenecks: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    tried: int = 0
    gain: float | None = None  # over the parent: the geometric mean of the tries that were accepted
    rejected: int = 0
    reason: str = ""  # of the latest rejection
    device: str = ""
    this_device: bool | None = None  # None unless it was recalled for a problem

    @property
    def measured(self) -> bool:
        return self.tried > 0

    def line(self) -> str:
        """One line of plain text, of at most `LINE_LIMIT` characters."""
        if not self.measured:
            return one_line(f"General advice: {self.text}", LINE_LIMIT)
        kind = one_line(self.device, 40)
        where = {True: "this device", False: f"another device ({kind})", None: kind}[self.this_device]
        facts = [f"Measured on {where}"]
        if self.traits:
            facts.append(f"for {' + '.join(self.traits[:3])}")
        if self.bottlenecks:
            facts.append(f"with bottleneck {one_line(self.bottlenecks[0], 24)}")
        quoted = self.text.replace('"', "'")
        return one_line(f'{", ".join(facts)}: {self._outcome()}. The change: "{quoted}"', LINE_LIMIT)

    def _outcome(self) -> str:
        accepted, parts = self.tried - self.rejected, []
        if self.gain is not None:
            speed = f"{self.gain:.2f}x its parent's speed{' (slower)' if round(self.gain, 2) < 1 else ''}"
            parts.append(f"typically {speed} in {accepted} tries" if accepted > 1 else speed)
        if self.rejected:
            often = f" in {self.rejected} of {self.tried} tries" if self.tried > 1 else ""
            parts.append(f"rejected ({one_line(self.reason, 20)}){often}")
        return "; ".join(parts)

    def to_dict(self) -> dict[str, Any]:
        lists = {"bottlenecks": list(self.bottlenecks), "traits": list(self.traits)}
        return dataclasses.asdict(self) | lists | {"measured": self.measured, "line": self.line()}
