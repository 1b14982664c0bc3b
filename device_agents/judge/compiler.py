"""The child that runs a compiler once. The source is a candidate's, so it is confined like one."""

import base64
import shlex
import socket
import subprocess
from pathlib import Path
from typing import Any

from device_agents.judge import remarks
from device_agents.native import COMPILERS, core, cpp, icpx
from device_agents.sandbox import role


def serve(channel: socket.socket) -> None:
    role.answer_calls(channel, Compiler())


class Compiler:
    def identity(self, language: str) -> str | None:
        """None if the toolchain is missing. OpenCL has one for each device, and its builds say which is missing."""
        if language != "opencl" and not COMPILERS[language].version():
            return None
        return COMPILERS[language].identity() + (str(remarks.flags()) if language == "cpp" else "")

    def compile(self, language: str, order: core.Order, header: str | None) -> dict[str, Any]:
        """The binary and the facts about it, or the compiler's complaint."""
        try:
            folder = Path.cwd()
            if language == "cpp":
                binary, _ = cpp.compile(order | {"flags": [*remarks.flags(), *order["flags"]]}, folder, header)
                facts: dict[str, Any] = {"remarks": remarks.read(folder)}
            elif header:
                binary, facts = icpx.compile(order, folder, header)
            else:
                binary, facts = COMPILERS[language].compile(order, folder)
        except core.CompileError as error:
            return {"error": str(error)[:100_000]}
        except core.ToolchainError as error:
            return {"missing": str(error)}
        return {"binary": base64.b64encode(binary).decode(), "facts": facts}

    def precompile(self, language: str, header: str, torch_headers: bool) -> str:
        """Write the prelude to `header`, and its precompiled form beside it. If that fails, builds do without.

        Returns what the compiler printed.
        """
        if language == "sycl":
            return _precompile_sycl(header)
        Path(header).write_text(cpp.recipe(torch_headers)[0])
        command = [cpp.compiler() or "g++", *cpp.recipe(torch_headers)[1], *remarks.LINES, "-x", "c++-header", header]
        done = subprocess.run([*command, "-o", f"{header}.gch"], capture_output=True, check=False)
        if done.returncode:
            Path(f"{header}.gch").unlink(missing_ok=True)
        return done.stderr.decode(errors="replace")[-4000:]


def _precompile_sycl(header: str) -> str:
    """icpx plans one for the device and one for the host, but fails to bundle them. So its two steps are run here."""
    command = [icpx.compiler() or "icpx", *icpx.FLAGS, "-fpch-instantiate-templates", "-x", "c++-header", "-c", "-###"]
    plan = subprocess.run([*command, "/dev/null", "-o", "unit.pch"], capture_output=True, text=True, check=False).stderr
    printed = b""
    for step in (shlex.split(line) for line in plan.splitlines() if '"-emit-pch"' in line):
        kept, words = [], iter(step[:-1])
        for word in words:
            if word in ("-include-internal-header", "-include-internal-footer", "-dependency-filter", "-o"):
                next(words)
            elif not word.startswith(("-fsycl-int-", "-fsycl-unique-prefix")):
                kept.append(word)
        # Text that is read from a pipe is kept in the result, which can then be moved.
        kept += ["-", "-o", f"{header}.{'device' if '-fsycl-is-device' in step else 'host'}"]
        printed += subprocess.run(kept, input=icpx.PRELUDE.encode(), capture_output=True, check=False).stderr
    return printed.decode(errors="replace")[-4000:]
