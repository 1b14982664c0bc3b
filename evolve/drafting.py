"""`new`: a task file from a description in words."""

import contextlib
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from device_agents.records import InfrastructureError, InputError, TaskInfo
from evolve import folder
from evolve.arguments import with_model
from evolve.config import Config, load_config
from evolve.desk_commands import ConfigFile, Json
from evolve.driver import drive
from evolve.llm import PromptRefused
from evolve.models import CapReached, Models
from evolve.pool import Pool
from evolve.progress import LogLines, printable
from evolve.seats import Need
from evolve.tasks import task_from
from mutators import drafts, prompts

_LONGEST = 4000
_TRIES = 3
_PATIENCE_S = 60.0


async def _draft(words: str, name: str, config: Config, say: Callable[[str], None]) -> tuple[str, TaskInfo | str]:
    """The model's file, and what an agent learnt by running it in the sandbox, or else why that failed."""
    models, messages = Models(config.llm, say), drafts.draft_prompt(words)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(models.close)
        await models.start()
        pool = await stack.enter_async_context(Pool(config, say))
        if not await pool.wait_until(lambda: pool.devices, _PATIENCE_S):
            raise InfrastructureError("no agent is taking work")
        for _ in range(_TRIES):
            try:
                reply = (await models.complete(models.names[0], messages, patient=False)).text
            except (PromptRefused, CapReached) as error:
                raise InputError(f"the model was not asked, or refused: {error}") from None
            source = drafts.read_draft(reply)
            try:
                task = task_from(name, source, {}, "draft")
                need = Need(pool.devices[0][1].kind, task=task.id)
                return source, await pool.ask(need, lambda agent: agent.describe(task), _PATIENCE_S)  # noqa: B023
            except InputError as error:
                say(f"a draft does not work: {error}")
                messages, fault = prompts.retry_prompt(messages, reply, str(error)), str(error)
    return source, fault


def new_command(
    words: Annotated[str, typer.Argument(metavar="WORDS", help='Such as "fused RMSNorm and SiLU, bf16, 4096 wide".')],
    file: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.py", help="By default, from WORDS.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A litellm name. With none, it writes a template.")] = None,
    api_base: Annotated[str | None, typer.Option(metavar="URL", help="A local or self-hosted model server.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Write the model's draft without asking.")] = False,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Have the model draft a task from a description, for you to confirm. It starts no search."""
    if not 0 < len(words := " ".join(words.split())) <= _LONGEST:
        raise InputError(f"a description must have from 1 to {_LONGEST:,} characters, and this has {len(words):,}")
    file = (
        file or Path("_".join(re.findall(r"[^\W_]+", words.lower())[:5])[:60] or "task").with_suffix(".py")
    ).expanduser()
    if file.exists() or not file.parent.is_dir():
        raise InputError(
            f"{file} {'exists' if file.exists() else 'is in no folder that exists'}; choose another with -o"
        )
    settings, say = with_model(load_config(config), model, api_base), LogLines().say
    source, found = drafts.template(words), None
    if settings.llm.proposers:
        source, found = drive(_draft(words, file.stem, settings, say))
        print(printable(source.expandtabs(4)), file=sys.stderr)
    if isinstance(found, TaskInfo):
        for spec in (*found.inputs, *found.weights, *found.outputs):
            say(f"{spec.name}: {spec.dtype} {list(spec.shape)}")
        for warning in found.warnings:
            say(f"warning: {warning}")
        if not yes and sys.stdin.isatty() and not typer.confirm(f"Is this the operator? Write {file}", err=True):
            raise typer.Exit(1)
    folder.write_whole(file, source)
    if isinstance(found, str):
        raise InputError(f"none of the model's {_TRIES} drafts works. The last is in {file}, for you to mend: {found}")
    first = "Read it, since every kernel is held to it" if found else "There is no model, so write its forward"
    done = f"Wrote {file}. {first}. Then: kernelfarm run {file} --out runs/{file.stem}"
    print(json.dumps({"file": str(file), "drafted": bool(found)}) if as_json else done)
