"""`ask`, `tell` and `serve`, as functions."""

import contextlib
from pathlib import Path
from typing import Any

from device_agents.languages import one_line
from device_agents.records import InputError, from_plain
from evolve import visit
from evolve.arguments import PathLike, languages_named, seconds_in
from evolve.config import load_config
from evolve.director import KINDS
from evolve.driver import drive
from evolve.progress import LogLines, Progress
from evolve.sources import MAX_SOURCE_BYTES
from evolve.verdicts import Prompt, Verdict

TOLD = "told"  # the author of an answer that names none


def _at_the_desk(out: PathLike, config: PathLike | None, quiet: bool, **request: Any) -> dict[str, Any]:
    say = (Progress() if quiet else LogLines()).say
    return drive(visit.put(Path(out).expanduser(), request, load_config(config), say))


def ask(
    out: PathLike,
    *,
    kind: str | None = None,
    task: str | None = None,
    device: str | None = None,
    language: str | None = None,
    config: PathLike | None = None,
) -> Prompt:
    """The prompt that a model would get next, from a live or a stopped campaign. Answer it with `tell`.

    By default it asks for a kernel. `task`, `device` and `language` choose among a campaign's searches.
    """
    kind = kind.strip().lower() if kind else None
    if kind not in (None, "kernel", *KINDS):
        raise InputError(f'unknown kind "{kind}"; choose from kernel, {", ".join(KINDS)}')
    if len(languages := languages_named(language)) > 1:
        raise InputError("--language: a prompt is in one language")
    where = {"task": task, "device": device, "language": next(iter(languages), None)}
    return from_plain(
        Prompt, _at_the_desk(out, config, False, do="ask", kind=None if kind == "kernel" else kind, **where)
    )


def tell(
    out: PathLike, id: str, reply: str, *, model: str | None = None, config: PathLike | None = None, quiet: bool = False
) -> Verdict:
    """Judge `reply`, the text of an answer to the prompt `id` or just a candidate, into the campaign's archive.

    A rejection is not an exception. A prompt may be answered more than once. `model` names the author in the archive.
    """
    _require_size(reply, "reply")
    author = one_line(model or "", 100) or TOLD
    return from_plain(Verdict, _at_the_desk(out, config, quiet, do="tell", id=id.strip(), reply=reply, model=author))


def try_out(
    out: PathLike,
    source: str,
    *,
    profile: bool = False,
    task: str | None = None,
    device: str | None = None,
    config: PathLike | None = None,
) -> dict[str, Any]:
    """The full check of a candidate's text on a campaign's task, beside its best. Nothing is stored."""
    _require_size(source, "candidate")
    return _at_the_desk(out, config, True, do="try", source=source, profile=profile, task=task, device=device)


def _require_size(text: str, what: str) -> None:
    if len(text) > MAX_SOURCE_BYTES:
        raise InputError(f"the {what} is over the limit of 1 MB")


def serve(out: PathLike, time: str | float | None, config: PathLike | None) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        drive(visit.serve(Path(out).expanduser(), load_config(config), seconds_in("time", time), LogLines().say))
