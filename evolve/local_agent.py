"""The agent that a command starts for itself, on a private socket."""

import asyncio
import contextlib
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

from device_agents.daemon.scratch import scratch_folder
from device_agents.records import InfrastructureError, InputError
from device_agents.sandbox.policy import clean_environment
from device_agents.sandbox.role import python_command
from evolve.agent_client import AgentClient
from evolve.config import Config

_ENDING_S = 20.0  # on a busy machine, ending several tasks' workers takes a while
_LONGEST_FOLDER = 70  # a socket's path holds 107 bytes


def agent_flags(config: Config) -> list[str]:
    values = {"device": config.device, "threads": config.judge.threads, "memory-limit-gb": config.judge.memory_limit_gb}
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


class LocalAgent:
    """It ends when its standard input closes, so it does not outlive this process, however that dies."""

    def __init__(self, config: Config) -> None:
        short = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_FOLDER and tempfile.gettempdir().isascii()
        with contextlib.ExitStack() as stack:
            folder = Path(tempfile.mkdtemp(prefix="kernelfarm-", dir=None if short else "/tmp"))
            self._folder = stack.enter_context(scratch_folder(folder))
            try:
                self._start(config, stack)
            except OSError as error:
                raise InfrastructureError(f"the local agent cannot start in {folder.parent}: {error}") from None
            self._held = stack.pop_all()

    def _start(self, config: Config, stack: contextlib.ExitStack) -> None:
        token, address = secrets.token_hex(32), f"unix:{self._folder}/socket"
        (self._folder / "token").write_text(token)
        flags = [f"--listen={address}", f"--token-file={self._folder}/token", f"--private-folder={self._folder}"]
        places = {
            name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME", "KERNELFARM_CACHE") if name in os.environ
        }
        self._log = stack.enter_context((self._folder / "log").open("w+", errors="replace"))
        self.process = subprocess.Popen(
            [*python_command("device_agents.__main__:run"), *flags, *agent_flags(config)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=clean_environment() | places,
            start_new_session=True,  # Ctrl-C is for the coordinator to act on
        )
        self.client = AgentClient(address, token, "the local agent")

    async def ready(self) -> None:
        assert self.process.stdout is not None
        if not await asyncio.to_thread(self.process.stdout.readline):
            status = await asyncio.to_thread(self.process.wait)
            self._log.seek(0)
            cause = self._log.read().strip().rpartition("\n")[2].removeprefix("error: ") or f"it exited with {status}"
            raise InputError(cause) if status == 2 else InfrastructureError(f"the local agent did not start: {cause}")

    def close(self) -> None:
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(_ENDING_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        for stream in (self.process.stdin, self.process.stdout):
            if stream:
                stream.close()
        self._held.close()
