"""A lineage that displays as its steps, each with its gain and a coloured diff."""

import pandas

from archive.views.markup import render

MOST_STEPS = 50
MOST_LINES = 200  # of one diff
_SHOWN = ["id", "parent", "mate", "operator", "note", "language", "reason", "latency_ms", "speedup", "gain", "diff"]


class Lineage(pandas.DataFrame):
    """Whatever is selected or computed from it is a plain DataFrame."""

    def _repr_html_(self) -> str | None:
        if not {*_SHOWN, "source"} <= set(self.columns):  # it was changed in place
            return super()._repr_html_()
        last = self.tail(MOST_STEPS).astype(object)
        steps = last.where(last.notna(), None).to_dict("records")
        return render("lineage", steps=steps, earlier=len(self) - len(steps), most_lines=MOST_LINES)
