"""What the loaders share: the build cache, and the hooks through which the judge builds for them and watches them."""

import atexit
import collections
import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Order = dict[str, Any]  # all that decides a build, beside the toolchain, as JSON
Built = tuple[bytes, dict[str, Any]]  # the binary, and what the compiler said of it, as JSON

builders: list[Callable[[str, Order], tuple[str, dict[str, Any]]]] = []  # the judge puts its own compiler here
rehearsal: list[str] = []  # the judge puts a target here: loaders then build for it, check launches, and run nothing
limits: dict[str, int] = {}  # that target's, such as threads_per_block and shared_bytes
kernels: dict[str, dict[str, Any]] = {}  # by name, what each loaded kernel uses: registers, shared_bytes, spills
launches: collections.Counter[str] = collections.Counter()  # by name, of kernels that a device's runtime runs


class CompileError(RuntimeError):
    """The compiler refused the source, or a kernel exceeds its device's limits. The message says which."""


class ToolchainError(RuntimeError):
    """A compiler or a runtime is missing, which is no fault of the source. The message says what to install."""


def macros(defines: Mapping[str, Any] | None) -> str:
    return "".join(f"#define {k} {int(v) if isinstance(v, bool) else v}\n" for k, v in (defines or {}).items())


def toolchain_folder(language: str) -> Path:
    """Where `make sycl` and the like put a toolchain: inside the Python environment, so that no setting is needed."""
    return Path(sys.prefix, "toolchains", language)


def find_tool(name: str, *folders: str | os.PathLike[str] | None) -> str | None:
    """The program in the `bin` of the first of `folders` that has it, or else on the PATH."""
    places = [os.path.join(folder, "bin") for folder in folders if folder]
    return shutil.which(name, path=os.pathsep.join([*places, os.environ.get("PATH", os.defpath)]))


def run_compiler(
    command: Sequence[str], folder: Path, output: str = "unit.so", environment: Mapping[str, str] | None = None
) -> tuple[bytes, str]:
    """Run `command` in `folder`. Returns the `output` file and what was printed, or raises CompileError with that."""
    with (folder / "log").open("w+", errors="replace") as log:
        variables = {**os.environ, **(environment or {})}
        status = subprocess.run(command, cwd=folder, stdout=log, stderr=log, env=variables, check=False).returncode
        log.seek(0)
        printed = log.read(100_000)
    if status or not (folder / output).is_file():
        raise CompileError(printed or "error: the compiler wrote no output")
    return (folder / output).read_bytes(), printed


def cache_folder() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("KERNELFARM_CACHE") or root / "kernelfarm")


def cache_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _own_folder() -> Path:
    folder = cache_folder() / "exported"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = Path(tempfile.mkdtemp(prefix="kernelfarm-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _cached(folder: Path, name: str) -> dict[str, Any] | None:
    """The facts, if they and the binary are there and whole."""
    with contextlib.suppress(OSError, ValueError):
        size, facts = json.loads((folder / f"{name}.json").read_bytes())
        if (folder / f"{name}.so").stat().st_size == size:
            return dict(facts)
    return None


def build(
    language: str, order: Order, compile: Callable[[Order, Path], Built], identity: Callable[[], str]
) -> tuple[str, dict[str, Any]]:
    """The path of the binary and the compiler's facts, from the cache if it can be. Raises CompileError."""
    if builders:
        return builders[-1](language, order)
    name = cache_key(language, identity(), order, "sized")
    folder = cache_folder() / "exported"
    if (facts := _cached(folder, name)) is None:
        folder = _own_folder()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            data, facts = compile(order, Path(scratch))
            for suffix, content in ((".so", data), (".json", json.dumps([len(data), facts]).encode())):
                with open(Path(scratch, "result"), "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(file.name, folder / f"{name}{suffix}")
    with contextlib.suppress(OSError):  # the cache is trimmed by age
        os.utime(folder / f"{name}.so")
        os.utime(folder / f"{name}.json")
    return str(folder / f"{name}.so"), facts
