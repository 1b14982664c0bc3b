"""Read a campaign, and put its data, the scripts that show them and a policy that allows nothing else in one page."""

import base64
import contextlib
import hashlib
import os
import time
import zlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from archive import queries
from archive.report import kernels, tables
from archive.report.charts import Charts, chart
from archive.report.pack import Pack
from archive.summary import Summary, summarise
from archive.views.calibration import calibration
from archive.views.progress import Campaign, in_common
from archive.views.subjects import Subject, subjects
from device_agents.languages import LANGUAGES

MOST_SUBJECTS = 2000
MOST_ELITES = 20_000  # in all
_SCRIPTS = ("dom", "figures", "code", "kernel", "grid", "charts", "campaign", "main")


def document(out: Path, task: str | None, other: Path | None, diagnose: kernels.Diagnose) -> str:
    paths, pack = [out] if other is None else [out, other], Pack()
    suspects = Path(" or ".join(map(str, paths)))  # SQLite does not say which file it found damaged
    with queries.naming_damage(suspects), contextlib.ExitStack() as stack:
        sides = []
        for path, name in zip(paths, _names(paths), strict=True):
            db = stack.enter_context(contextlib.closing(queries.connect_read_only(path)))
            stack.enter_context(db.atomic())  # one snapshot, though a run may be writing
            sides.append(Campaign(db, name))
        summary = _fill(pack, sides, task, diagnose)
    return _page(sides[0].name, summary, pack.close())


def _names(paths: Sequence[Path]) -> list[str]:
    """No more of each folder's path than tells them apart, since a page is passed around."""
    folders = [each.parent if each.name == queries.FILE_NAME else each for each in map(Path.resolve, paths)]
    names = [os.fsencode(each.name).decode(errors="replace") for each in folders]
    if len(set(names)) == len(set(folders)):
        return names
    return [os.fsencode(each.relative_to(os.path.commonpath(folders))).decode(errors="replace") for each in folders]


def _fill(pack: Pack, sides: Sequence[Campaign], task: str | None, diagnose: kernels.Diagnose) -> Summary:
    db = sides[0].db
    chosen = subjects(db, task)
    found = [chosen[:MOST_SUBJECTS]]
    found += [in_common([found[0], subjects(side.db)])[1][:MOST_SUBJECTS] for side in sides[1:]]
    summaries = [summarise(side.db) for side in sides]
    ours, *theirs = (_standings(*each) for each in zip(sides, found, summaries, strict=True))
    ranks: dict[str, int] = {}
    for subject, standing in zip(found[0], ours, strict=True):
        standing |= tables.titles(db, subject, MOST_ELITES // len(ours))
        for rank, row in enumerate(filter(None, [standing["holder"], *standing["elites"]]), 1):
            ranks.setdefault(row["id"], rank)
    calls = tables.latest_calls(db)
    pack.add("page", "subjects", ours)
    pack.add("page", "other", {"name": sides[1].name, "subjects": theirs[0]} if theirs else None)
    pack.add("page", "totals", tables.totals(summaries[0]))
    pack.add("page", "axes", tables.axes(db))
    pack.add("page", "calls", calls)
    pack.add("charts", "calibration", chart(calibration(db, task, None)))
    charts = Charts(sides, found, priced=any(each.cost_usd is not None for each in summaries))
    charted = charts.pack(pack)
    called = [row["id"] for row in calls if row["state"] == "judged"]
    kernels.Kernels(db, found[0], diagnose).pack(ranks, [*called, *charts.marked], pack)
    about = {"name": sides[0].name, "written_at": time.time(), "charted": charted, "most_steps": kernels.MOST_STEPS}
    counts = {"chosen": len(chosen), "searches": len(summaries[0].results)}
    pack.add("page", "about", about | counts | {"languages": {name: each.label for name, each in LANGUAGES.items()}})
    return summaries[0]


def _standings(side: Campaign, found: Sequence[Subject], summary: Summary) -> list[dict[str, Any]]:
    results = dict(zip((each.scope for each in subjects(side.db)), summary.results, strict=True))
    return [tables.standing(each, results[each.scope]) for each in found]


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _page(name: str, summary: Summary, data: str) -> str:
    script, plotly = "\n".join(_asset(f"{each}.js") for each in _SCRIPTS), get_plotlyjs()
    return jinja2.Template(_asset("page.html.j2"), autoescape=True, undefined=jinja2.StrictUndefined).render(
        name=name,
        summary=summary._repr_html_(),
        style=_asset("page.css"),
        data=data,
        plotly=base64.b64encode(zlib.compress(plotly.encode(), level=3)).decode(),
        script=script,
        hashes=[_hash(script), _hash(plotly)],
    )
