"""The child that holds a copy of a user's project, and runs its commands."""

import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from device_agents.sandbox import role

_OUTPUT_BYTES = 20_000


def serve(channel: socket.socket) -> None:
    role.answer_calls(channel, Commander())


class Commander:
    def __init__(self) -> None:
        self._project = Path("project").resolve()

    def unpack(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            (path := self._project / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="replace")
            path.chmod(0o755 if text.startswith("#!") else 0o644)

    def run(self, command: str) -> dict[str, Any]:
        """Its exit status, and the end of what it printed."""
        with tempfile.TemporaryFile(dir=self._project.parent) as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            status = subprocess.run(command, shell=True, cwd=self._project, check=False, **streams).returncode
            log.seek(max(log.seek(0, 2) - _OUTPUT_BYTES, 0))
            return {"status": status, "output": log.read().decode(errors="replace").strip()}
