"""The `mcp` command. The SDK is imported only when it is used."""

import asyncio
import signal
from pathlib import Path
from typing import Annotated

import typer

from evolve.config import load_config


def mcp_command(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="The campaign for tools that name none. It may be new.")
    ] = None,
    config: Annotated[Path | None, typer.Option("--config", help="By default, ./farm.yaml if there is one.")] = None,
) -> None:
    """Let a coding agent be the model: serve ask, tell and the archive over MCP, on standard input and output."""
    load_config(config)
    # The SDK's read of standard input cannot be interrupted. This process holds nothing, and its worker tidies up.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    from evolve.mcp_tools import Tools

    asyncio.run(Tools(folder, config).serve())
