"""A campaign as one HTML page. Plotly and Jinja are imported only to build one."""

from pathlib import Path

from archive.report.kernels import Diagnose

_HEAD = "<!DOCTYPE html>\n<!-- A kernelfarm report. -->\n"


def is_report(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(_HEAD)) == _HEAD.encode()


def page(out: Path, task: str | None, other: Path | None, diagnose: Diagnose) -> str:
    """Of the campaign in `out` at one moment. Raises InputError for an unknown `task`, or an unrelated `other`."""
    from archive.report.document import document

    return _HEAD + document(out, task, other, diagnose)
