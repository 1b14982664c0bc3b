"""The commands with which a person or a coding agent stands in for the model."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from device_agents.records import Ratio
from evolve import desk_api
from evolve.director import KINDS
from evolve.progress import printable, speedups
from evolve.sources import read_reply
from evolve.verdicts import Verdict
from mutators.prompts import beside_the_best

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A campaign's folder, live or stopped.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="By default, ./farm.yaml if there is one.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON lines alone on standard output.")]


def ask(
    out: Folder,
    kind: Annotated[str | None, typer.Option(help=f"kernel (the default), or one of {', '.join(KINDS)}.")] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="One of a campaign's several tasks.")] = None,
    device: Annotated[str | None, typer.Option(help="One of its devices, by a part of the name.")] = None,
    language: Annotated[str | None, typer.Option(help="By default, the campaign's first for that device.")] = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Print the prompt that a model would get next. Answer it with tell."""
    prompt = desk_api.ask(out, kind=kind, task=task, device=device, language=language, config=config)
    if as_json:
        return print(json.dumps(prompt.to_dict()))
    for message in prompt.messages:
        print(f"======== {message['role']} ========\n{_shown(message['content'])}\n")
    print(printable(f"======== id: {prompt.id} ========\nAnswer with: kernelfarm tell {out} {prompt.id} FILE"))


def _shown(text: str) -> str:
    return "\t".join(map(printable, text.split("\t")))


def tell(
    out: Folder,
    id: Annotated[str, typer.Argument(metavar="ID", help="The id that ask gave.")],
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="The reply, or just the candidate; - for standard input.")
    ],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Who wrote it, for the archive.")] = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Judge an answer to a prompt into the campaign's archive."""
    verdict = desk_api.tell(out, id, read_reply(None if file == "-" else file, "reply"), model=model, config=config)
    print(json.dumps({"candidate": file} | verdict.to_dict()) if as_json else verdict_text(file, verdict))
    raise typer.Exit(int(not verdict.accepted))


def _timed(figures: dict[str, Any]) -> str:
    share = f", {figures['roofline_share']:.0%} of the roofline" if figures["roofline_share"] else ""
    return f"{figures['latency_ms']:.4g} ms, {speedups(figures['speedup'])}{share}"


def verdict_text(file: str, verdict: Verdict) -> str:
    return _shown("\n".join(_lines(file, verdict)))


def _lines(file: str, verdict: Verdict) -> list[str]:
    if not verdict.accepted:
        return [f"{file}: rejected ({verdict.reason})", verdict.message]
    timed = f", {_timed(verdict.to_dict())}" if verdict.latency_ms is not None else ""
    lines = [f"{file}: accepted{f' as {verdict.id}' if verdict.id else ''}{timed}", verdict.message]
    if verdict.tuned:
        lines.append(f"tuned, as {verdict.tuned['id']}: {_timed(verdict.tuned)}; {verdict.tuned['note']}")
    if verdict.points:
        lines.append(f"Its points, timed roughly beside the best: {'; '.join(verdict.points)}.")
    if verdict.over_the_best:
        lines.append(f"Side by side, it has {beside_the_best(Ratio(**verdict.over_the_best))}.")
    if verdict.new_best:
        lines.append("It is the new best.")
    elif verdict.best:
        held = "It holds a cell of the grid. " * verdict.elite
        lines.append(f"{held}The best is {verdict.best['id']}: {_timed(verdict.best)}.")
    if verdict.bottleneck:
        lines.append("Its bottleneck: {name}. {finding}".format(**verdict.bottleneck))
    return list(filter(None, (*lines, *verdict.notes)))


def serve(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="A stopped campaign's folder.")],
    time: Annotated[str | None, typer.Option(help="How long: 10m, 8h. By default, until Ctrl-C.")] = None,
    config: ConfigFile = None,
) -> None:
    """Keep a stopped campaign's judge warm, so that tell answers in seconds. It searches nothing itself."""
    desk_api.serve(out, time, config)
