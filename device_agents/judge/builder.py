"""Serve candidates' builds from a cache that only the sandboxed compiler fills and no candidate can see."""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from device_agents.daemon import space
from device_agents.languages import LANGUAGES
from device_agents.native import COMPILERS, core
from device_agents.records import InfrastructureError
from device_agents.sandbox.children import Allowance, Nursery
from device_agents.sandbox.role import Finding
from device_agents.sandbox.wire import Message

_COMPILER_MEMORY = 6 << 30
_KEPT_HEADERS = 6
_ROOM_FOR_A_HEADER = 4 * space.CACHE_RESERVE
_SIZES = "sizes.json"
_ERROR = re.compile(r"\b[Ee]rror:|undefined (symbol|reference)|\bld: (?!warning)")


def first_errors(output: str, limit: int = 2500) -> str:
    """A compiler's output from its first error on, without the trail of includes and rejected overloads."""
    lines = [line[:240] for line in output.splitlines() if not re.match(r"In file included|\s+from \S+:\d", line)]
    starts = [index for index, line in enumerate(lines) if _ERROR.search(line)]
    ends = [*starts[1:], len(lines)]
    chosen = [line for start, end in list(zip(starts, ends, strict=False))[:4] for line in lines[start:end][:4]]
    own = [line for line in lines[: starts[0]] if "required from here" in line][-1:] if starts else []
    return "\n".join(own + chosen)[:limit] if chosen else output[-limit:]


def require_room(printed: str, folder: Path) -> None:
    """Raise OSError if `printed` tells of a full disk. No candidate may have had a say in it."""
    for number in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(number).lower() in printed.lower():
            raise OSError(number, os.strerror(number), str(folder))


class Builder:
    """`cache.trim` keeps its folder within bounds."""

    def __init__(self, nursery: Nursery, folder: Path) -> None:
        self._nursery, self._binaries, self._headers = nursery, folder / "binaries", folder / "headers"
        for path in (self._binaries, self._headers):
            path.mkdir(parents=True, exist_ok=True)
        self._header_locks = {kind: threading.Lock() for kind in (("cpp", False), ("cpp", True), ("sycl", False))}
        self._identities: dict[str, str] = {}
        self._drafts: set[Path] = set()

    def serve(self, request: Message, allowance: Allowance) -> Message:
        """Answer a worker's request, which may hold anything, with a binary and the facts about it, or an error."""
        language, order = request.get("language"), request.get("order")
        if not isinstance(language, str) or language not in COMPILERS or not isinstance(order, dict):
            return {"error": "error: that is not a request for a build"}
        path = self._binaries / f"{core.cache_key(language, self._identity(language), order)}.json"
        with contextlib.suppress(FileNotFoundError, ValueError):
            os.utime(path)
            return dict(json.loads(path.read_bytes()))
        kind = (language, bool(order.get("torch_headers")))
        header = self.precompiled(kind[1], language) if kind in self._header_locks else None
        access = {"readable": (str(header.parent),)} if header else {}
        result = self._call("compile", allowance, access, language=language, order=order, header=header and str(header))
        if "missing" in result:
            raise InfrastructureError(str(result["missing"])[:500])
        if "binary" in result:
            with contextlib.suppress(OSError):  # a full disk costs only the caching
                self._store(path, json.dumps(result).encode())
        return dict(result)

    def _identity(self, language: str) -> str:
        if language not in self._identities:
            label, remedy = LANGUAGES[language].label, LANGUAGES[language].remedy
            try:
                identity = self._call("identity", Allowance(600), {}, language=language)
            except Finding as finding:
                raise InfrastructureError(f"the {label} toolchain does not start: {finding}") from None
            if identity is None:
                raise InfrastructureError(f"no {label} compiler was found; install one with: {remedy}")
            self._identities[language] = identity
        return self._identities[language]

    def precompiled(self, torch_headers: bool, language: str = "cpp") -> Path | None:
        """The prelude, as a header with its precompiled form beside it. Built once, at no candidate's expense.

        None while the disk has no room to spare for it.
        """
        folder = self._headers / core.cache_key(self._identity(language), torch_headers, _SIZES)
        with self._header_locks[language, torch_headers]:
            if not _is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
                if space.free_bytes(folder) < _ROOM_FOR_A_HEADER:
                    return None
                self._precompile(folder, language, torch_headers)
                for stale in sorted(self._headers.iterdir(), key=_last_used)[:-_KEPT_HEADERS]:
                    shutil.rmtree(stale, ignore_errors=True)
            os.utime(folder)
        return folder / "prelude.h"

    def _precompile(self, folder: Path, language: str, torch_headers: bool) -> None:
        self._headers.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=self._headers, prefix="draft-"))
        self._drafts.add(draft)
        try:
            arguments = {"language": language, "header": str(draft / "prelude.h"), "torch_headers": torch_headers}
            require_room(self._call("precompile", Allowance(600), {"writable": (str(draft),)}, **arguments), draft)
            (draft / _SIZES).write_text(json.dumps({path.name: path.stat().st_size for path in draft.iterdir()}))
            for path in draft.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # another agent was first
                draft.rename(folder)
        except Finding as finding:
            require_room(finding.message, draft)
            raise InfrastructureError(f"the compiler failed on its own headers: {finding}") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            self._drafts.discard(draft)

    def close(self) -> None:
        """An agent ends without waiting for its threads to tidy up."""
        for draft in self._drafts.copy():
            shutil.rmtree(draft, ignore_errors=True)

    def _call(self, name: str, allowance: Allowance, access: dict[str, Any], **arguments: Any) -> Any:
        child = self._nursery.spawn("device_agents.judge.compiler", _COMPILER_MEMORY, niceness=5, **access)
        with contextlib.closing(child):
            return child.call(name, allowance, **arguments)

    def _store(self, path: Path, content: bytes) -> None:
        self._binaries.mkdir(parents=True, exist_ok=True)  # someone may have cleared the cache
        descriptor, draft = tempfile.mkstemp(dir=self._binaries)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)


def _is_whole(folder: Path) -> bool:
    """A compiler blames the source for a torn header."""
    try:
        sizes = json.loads((folder / _SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _last_used(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0
