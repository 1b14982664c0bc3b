"""The MCP tools that block, as the worker runs them. Arguments and results are plain data."""

import dataclasses
from pathlib import Path
from typing import Any

from archive import queries
from device_agents.languages import one_line
from device_agents.records import InputError
from evolve import api, desk_api, mcp_views
from evolve.config import LlmConfig
from evolve.mcp_views import View
from evolve.progress import LogLines
from evolve.sources import MAX_SOURCE_BYTES, read_reply, read_source

_OPENING_BUDGET = 3  # the baseline, and the first two of its starters and seeds


def _text(what: str, text: str | None, file: str | None) -> str:
    if bool(text) == bool(file):
        raise InputError(f"give either `{what}` or `file`{', and not both' * bool(text)}")
    if not text:
        return (read_reply if what == "reply" else read_source)(file or "", "file")
    if len(text.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise InputError(f"`{what}` is over the limit of 1 MB")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _brief(verdict: View) -> View:
    """Evidence is long, and is for `profile` and `kernel` to give."""
    return {name: _brief(v) if isinstance(v, dict) else v for name, v in verdict.items() if name != "evidence"}


def start(
    out: str, config: str | None, task: str, set: dict[str, Any] | None, language: str | None, device: str | None
) -> View:
    plan = api.plan_run(
        task, out, budget=_OPENING_BUDGET, time=None, seed=None, model=None, api_base=None, language=language,
        device=device, set=set, start=(), config=config, max_cost_usd=None, max_total_tokens=None,
    )  # fmt: skip
    settings = plan.config
    if (Path(out) / queries.FILE_NAME).is_file():
        with queries.reading(Path(out)) as db:
            settings = settings.resumed(queries.last_settings(db))
    keyless = settings.model_copy(update={"llm": LlmConfig()})  # the agent is the model
    api.carry_out(dataclasses.replace(plan, config=keyless), LogLines())
    return mcp_views.status(Path(out))


def ask(out: str, config: str | None, system: bool, **choice: str | None) -> View:
    question = desk_api.ask(out, config=config, **choice)
    return question.to_dict() | {"messages": [m for m in question.messages if system or m["role"] != "system"]}


def tell(
    out: str, config: str | None, id: str, reply: str | None, file: str | None, summary: str | None, model: str | None
) -> View:
    text = (f"Summary: {one_line(summary)}\n" if summary else "") + _text("reply", reply, file)
    return mcp_views.verdict(_brief(desk_api.tell(out, id, text, model=model, config=config).to_dict()))


def evaluate(out: str, config: str | None, source: str | None, file: str | None, **where: Any) -> View:
    return mcp_views.verdict(_brief(desk_api.try_out(out, _text("source", source, file), config=config, **where)))


def profile(out: str, config: str | None, source: str | None, file: str | None, id: str | None, **where: Any) -> View:
    if source or file:
        if id:
            raise InputError("give only one of `source`, `file` and `id`")
        return mcp_views.verdict(
            desk_api.try_out(out, _text("source", source, file), profile=True, config=config, **where)
        )
    attempt, problem = mcp_views.attempt_and_problem(Path(out), id, **where)
    if attempt.measurement.accepted and not attempt.measurement.own_kernel:  # as a candidate, it would be refused
        return mcp_views.stored_verdict(attempt, problem)
    found = desk_api.try_out(
        out, attempt.source, profile=True, task=problem.task.name, device=attempt.device, config=config
    )
    return mcp_views.verdict(found) | {"id": attempt.id}
