"""The notebook's figures, for as many tasks and devices as the page has room for."""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from plotly import graph_objects as go

from archive.report.pack import Pack
from archive.views.devices import devices_of
from archive.views.progress import MOST_DOTS, Campaign, comparison_of, progress_of
from archive.views.roofline import roofline_of
from archive.views.subjects import Subject

MOST_FIGURES = 100
_ROOM = 0.5  # the share of the pack, past which it is kept for kernels


def chart(figure: go.Figure) -> dict[str, Any]:
    """The page sets the words around a figure, where they can wrap."""
    plain = figure.to_dict()
    if not plain["data"]:
        return {"caption": plain["layout"]["annotations"][0]["text"]}
    subtitle = plain["layout"].pop("title").get("subtitle", {}).get("text")
    return plain | {"caption": f"{html.unescape(subtitle)}." if subtitle else ""}


class Charts:
    """`marked` collects the ids of the kernels that they have marks for."""

    def __init__(self, sides: Sequence[Campaign], found: Sequence[Sequence[Subject]], priced: bool) -> None:
        self._sides, self._found = sides, found
        self._measures = ["measurements", "time", *["money"] * priced]
        self.marked: list[str] = []

    def pack(self, into: Pack) -> int:
        """Returns how many subjects, from the first on, have their figures."""
        drawn, tasks = 0, set()
        for place, subject in enumerate(self._found[0]):
            if drawn >= MOST_FIGURES or into.used > _ROOM:
                return place
            shared = () if subject.task in tasks else self._of_task(subject.task)
            tasks.add(subject.task)
            for key, figure in itertools.chain(self._of_subject(place, subject), shared):
                plain = chart(figure)
                into.add("charts", key, plain)
                drawn += 1
                if not key.startswith("comparison"):
                    self.marked += [id for trace in plain.get("data", ()) for id in trace.get("customdata", ())]
        return len(self._found[0])

    def _of_subject(self, place: int, subject: Subject) -> Iterator[tuple[str, go.Figure]]:
        dots = max(MOST_DOTS // len(self._found[0]), MOST_DOTS // 5)
        for by in self._measures:
            yield f"progress {place} {by}", progress_of(self._sides[0], [subject], by, dots)
        yield f"roofline {place}", roofline_of(self._sides[0].db, subject)

    def _of_task(self, task: str) -> Iterator[tuple[str, go.Figure]]:
        found = [[each for each in side if each.task == task] for side in self._found]
        if len(found[0]) > 1 or self._languages(found[0][0]) > 1:
            yield f"devices {task}", devices_of(self._sides[0].db, found[0])
        for by in self._measures if len(found) > 1 and found[1] else ():
            yield f"comparison {task} {by}", comparison_of(self._sides, found, by)

    def _languages(self, subject: Subject) -> int:
        sql = "SELECT count(DISTINCT language) FROM proposals WHERE task = ? AND device = ? AND speedup NOT NULL"
        return int(self._sides[0].db.execute(sql, subject.scope).fetchone()[0])
