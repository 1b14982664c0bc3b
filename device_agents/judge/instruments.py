"""What compilers, profilers and memory checkers say of a kernel. It all comes by way of the candidate's own process or
its folder, so it is cut down to a few names and numbers, and can never make a candidate pass."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from device_agents.devices.tools import Counters, Tool
from device_agents.judge import occupancy, runtimes
from device_agents.judge.bench import Bench, Contestant
from device_agents.languages.targets import TARGETS
from device_agents.records import Reason
from device_agents.sandbox import placement
from device_agents.sandbox.children import Allowance
from device_agents.sandbox.role import Finding

_MOST = 32  # kernels, and counters of each
_RESOURCES = ("registers", "shared_bytes", "spills")
_MOST_PARTS = 8  # of each kind, in a breakdown
_SPOT_WORDS = ("kind", "text", "calls", "remark")
_SPOT_NUMBERS = ("share", "line", "arithmetic", "shuffles", "accesses", "spills")
_PATIENCE_S = 10.0


def _words(text: object, limit: int = 120) -> str:
    return "".join(filter(str.isprintable, str(text)[:limit]))


def _number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e18


def resource_use(reported: object, target: str = "") -> list[dict[str, Any]]:
    """Each kernel's name, resources and occupancy on `target`, once. A figure that is not known is None."""
    kernels = []
    for item in reported if isinstance(reported, list) else []:
        if isinstance(item, dict):
            use: dict[str, Any] = {k: int(item[k]) if _number(item.get(k)) else None for k in _RESOURCES}
            figures = [item.get(key) for key in ("registers", "shared_bytes", "threads")]
            known = target in TARGETS and all(type(value) is int and _number(value) for value in figures)
            use["occupancy"] = occupancy.theoretical(TARGETS[target], *cast(list[int], figures)) if known else None
            kernels.append({"name": _words(item.get("name"))} | use)
    return list({tuple(kernel.values()): kernel for kernel in kernels}.values())[:_MOST]


def _figures(reported: object, names: Sequence[str] = ()) -> dict[str, float]:
    """Those of `names`, or else the first few."""
    table = reported if isinstance(reported, dict) else {}
    return {
        _words(name, 60): round(table[name], 3)
        for name in names or itertools.islice(table, _MOST_PARTS)
        if _number(table.get(name))
    }


def breakdown(bench: Bench, subject: Contestant, latency_ms: float, own_kernel: bool) -> dict[str, Any]:
    """Evidence of its `launches`, and its `profile`. Gathered once for each worker, and empty after any failure."""
    if subject.profile is None:
        subject.profile = {}
        try:
            subject.profile = cut_down(_watch(bench, subject, latency_ms), own_kernel)
        except Finding:
            if not subject.trusted:  # whatever state it was left in must not reach a later verdict
                subject.child.close()
    return subject.profile


def _watch(bench: Bench, subject: Contestant, latency_ms: float) -> object:
    allowance = Allowance(_PATIENCE_S + 5e-3 * latency_ms)
    with bench.lock, bench.workshop.timing(), placement.beside_main_threads():
        subject.may_build = False  # a build would wait for others that are now frozen
        try:
            subject.child.call("profile", allowance, latency_ms=latency_ms)
        finally:
            subject.may_build = True
    with bench.lock if subject.trusted else contextlib.nullcontext(), bench.workshop.using():  # baselines are shared
        return subject.child.call("profile_report", allowance)


def cut_down(reported: object, own_kernel: bool) -> dict[str, Any]:
    if not isinstance(reported, dict) or not _number(reported.get("launches")):
        return {}
    found: dict[str, Any] = {key: _figures(reported.get(key)) for key in ("own", "library", "code")}
    found["spots"] = [
        {key: _words(spot[key]) for key in _SPOT_WORDS if key in spot} | _figures(spot, _SPOT_NUMBERS)
        for spot in (reported["spots"][:_MOST_PARTS] if isinstance(reported.get("spots"), list) else [])
        if isinstance(spot, dict)
    ]
    figures = _figures(reported, ("other", "busy_threads", "page_faults"))
    unseen = own_kernel and not found["own"]  # it was not built by a loader, but is known to run
    return {"launches": int(reported["launches"]) + unseen, "profile": {k: v for k, v in found.items() if v} | figures}


def profile(bench: Bench, source: str, timeout_s: float) -> tuple[Counters, str]:
    """The counters of one call, by kernel, or else why there are none."""
    tool = bench.workshop.backend.PROFILER
    found, complaint = _run_under(tool, bench, source, timeout_s)
    counters = {
        _words(kernel): {_words(k): v for k, v in itertools.islice(values.items(), _MOST) if _number(v)}
        for kernel, values in itertools.islice(found.items() if isinstance(found, dict) else (), _MOST)
        if isinstance(values, dict)
    }
    return counters, complaint or f"{tool.program} counted nothing"


def sanitize(bench: Bench, source: str, timeout_s: float) -> str:
    """Returns what to record as evidence. Raises `Finding` if the card's checker faults one of its own kernels."""
    if (tool := bench.workshop.backend.SANITIZER) is None:
        return "not run: this kind of card has no memory checker"
    found, complaint = _run_under(tool, bench, source, timeout_s)
    faults = [item for item in found if isinstance(item, list) and len(item) == 2] if isinstance(found, list) else []
    own_names = set(re.findall(r"(?:def|void)\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\s*\(", source))
    for what, where in faults:
        # Vendors' libraries read a little past a tensor's end, knowing that the allocator rounds sizes up.
        if own_names.intersection(re.findall(r"(?<![\w:])(\w+)(?=[(<+]|$)", str(where))):
            raise Finding(Reason.MEMORY_ERROR, f"{tool.program}: {_words(what)} at {_words(where, 300)}")
    if faults:
        return f"not completed: {tool.program} stopped in a library's kernel, {_words(faults[0][1])}"
    return f"not run: {complaint}" if complaint else f"{tool.program} found nothing"


def _run_under(tool: Tool, bench: Bench, source: str, timeout_s: float) -> tuple[Any, str]:
    """What the tool's report says, and what went wrong, if anything."""
    if (program := tool.find()) is None:
        return None, f"{tool.program} is not installed; {tool.remedy}"
    workshop, home = bench.workshop, Path(program).resolve().parent
    limits: dict[str, Any] = runtimes.needs(source, workshop.backend.NAME) | {"limit_address_space": False}
    limits["may_connect"] = tool.connects
    own_files = [home, home.parent / "lib"] if home.name == "bin" else [Path(program).resolve()]
    limits["readable"] = (*limits.get("readable", ()), *map(str, own_files))
    with workshop.using(), contextlib.closing(workshop.spawn("instrumented", bench.memory_cap, **limits)) as child:
        try:
            found, complaint = child.call(
                "run",
                Allowance(timeout_s),
                backend=workshop.backend.NAME,
                profiling=tool is workshop.backend.PROFILER,
                program=program,
                task=bench.task.source,
                source=source,
                allow_tf32=bench.settings["allow_tf32"],
            )
        except (Finding, TypeError, ValueError) as error:
            found, complaint = None, str(error).partition("\n")[0]
    return found, complaint and f"{tool.program} failed: {_words(complaint, 300)}"
