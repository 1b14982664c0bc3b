"""The child that holds a copy of a user's project, and runs its commands."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from device_agents.sandbox import role

_OUTPUT_BYTES = 20_000
_CODE = (".pyc", ".so", ".o")


def serve(channel: socket.socket) -> None:
    role.answer_calls(channel, Commander())


class Commander:
    def __init__(self) -> None:
        self._project, self._home = Path("project").resolve(), Path("home").resolve()
        self._home.mkdir()
        self._built: set[Path] = set()

    def _files(self) -> set[Path]:
        return {path for top in (self._project, self._home) for path in top.rglob("*") if not path.is_dir()}

    def note_the_build(self) -> None:
        self._built = self._files()

    def clear_results(self) -> None:
        """Remove the data written since the build, so that no run is served from an earlier one. Code stays."""
        for path in self._files() - self._built:
            if path.suffix not in _CODE and not os.access(path, os.X_OK):
                path.unlink()

    def unpack(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            (path := self._project / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="replace")
            path.chmod(0o755 if text.startswith("#!") else 0o644)

    def run(self, command: str) -> dict[str, Any]:
        """Its exit status, and the end of what it printed."""
        with tempfile.TemporaryFile(dir=self._project.parent) as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            shell = [bash, "-o", "pipefail"] if (bash := shutil.which("bash")) else ["sh"]
            variables = os.environ | dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(self._home))
            done = subprocess.run([*shell, "-c", command], cwd=self._project, env=variables, check=False, **streams)
            log.seek(max(log.seek(0, 2) - _OUTPUT_BYTES, 0))
            return {"status": done.returncode, "output": log.read().decode(errors="replace").strip()}
