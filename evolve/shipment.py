"""What an export holds: for each device and shape of a task, its best kernel for each pass, with the evidence."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from archive import queries
from archive.records import BEST, Attempt
from device_agents.embedding import with_loaders
from device_agents.languages import LANGUAGES
from device_agents.records import MIN_GAIN, Depth, InputError, Task, TaskInfo
from evolve.adapters.backward import SUFFIX, forward_of
from evolve.exporting import matching
from evolve.verdicts import figures

FORMAT = 1


@dataclass(frozen=True)
class Shipment:
    """`evidence` has a form for each shape, with its kernels. It names `tasks` and `sources` by their places."""

    evidence: dict[str, Any]
    tasks: list[str]
    sources: list[str]

    @property
    def kernels(self) -> list[dict[str, Any]]:
        return [kernel for form in self.evidence["forms"] for kernel in form["kernels"]]


def _place(items: list[str], item: str) -> int:
    items += [item] * (item not in items)
    return items.index(item)


def _forward_call(call: dict[str, Any]) -> dict[str, Any]:
    """What a backward kernel's call says of the forward one."""
    arguments, grads = call["arguments"]
    return call | {"inputs": call["inputs"][: -len(grads)], "arguments": arguments}


def gather(out: Path, task: str | None, device: str | None, language: str | None) -> Shipment:
    with queries.reading(out) as db:
        scopes = _scopes(queries.scopes(db), task, device)
        found = [each for scope in scopes for each in _shapes(db, scope, language)]
    if not found or (language and not any(kernel for _, _, kernel, _ in found)):
        raise InputError(
            f"the campaign in {out} has no {f'{LANGUAGES[language].label} elite' if language else 'result'} yet"
        )
    tasks, sources, forms = list[str](), list[str](), dict[str, dict[str, Any]]()
    for sized, call, kernel, source in found:
        forward = forward_of(sized)
        form: dict[str, Any] = {
            "task": _place(tasks, (forward or sized).source),
            "call": _forward_call(call) if forward else call,
        }
        form = forms.setdefault((forward or sized).id, form | {"kernels": []})
        if '"number"' in json.dumps(form["call"]["returns"]):
            raise InputError(f"{sized.name} returns a Python number, which an operator cannot; ship {out / 'best.py'}")
        if kernel:
            places = {"task": _place(tasks, sized.source), "source": _place(sources, source)}
            form["kernels"].append(kernel | places | {"backward": bool(forward), "call": call})
    name = scopes[0]["name"].removesuffix(SUFFIX) if forward_of(queries.subject(scopes[0])[0]) else scopes[0]["name"]
    mark = hashlib.sha256(repr((tasks, sources)).encode()).hexdigest()[:8]
    operator = re.sub(r"^(?![a-z])", "op_", re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:60])
    evidence = {"format": FORMAT, "task": name, "operator": f"{operator}_{mark}", "forms": list(forms.values())}
    return Shipment(json.loads(json.dumps(evidence)), tasks, sources)


def _scopes(scopes: list[dict[str, Any]], task: str | None, device: str | None) -> list[dict[str, Any]]:
    """The chosen task's, and those of its other pass. The forward ones come first."""
    chosen = matching(scopes, task, device)

    def forward_id(scope: dict[str, Any]) -> str:
        subject = queries.subject(scope)[0]
        return (forward_of(subject) or subject).id

    kinds = [scope["device"] for scope in chosen[: 1 if device else None]]
    related = [scope for scope in scopes if chosen and forward_id(scope) == forward_id(chosen[0])]
    related = [scope for scope in related if not device or scope["device"] in kinds]
    return sorted(related, key=lambda scope: scope["task"] != forward_id(scope))


def _rows(attempt: Attempt, info: TaskInfo) -> list[dict[str, Any]]:
    m = attempt.measurement
    whole = {key: value for key, value in figures(m).items() if key in ("latency_ms", "speedup", "interval")}
    return m.evidence.get("workloads") or [whole | {"sizes": "its own sizes", "key": "", "call": info.call()}]


def _shapes(
    db: Database, scope: dict[str, Any], language: str | None
) -> Iterator[tuple[Task, dict[str, Any], dict[str, Any] | None, str]]:
    """For each shape that the leader was verified on: its task, its call, and any kernel with its source."""
    task, device, info = queries.subject(scope)
    holders = queries.holders(db, scope["task"], scope["device"])
    fitting = [each for each in holders.values() if language in (None, each.language) and each.measurement.speedup]
    if not fitting:
        return
    leader = max(fitting, key=lambda each: (each is holders.get(BEST), each.measurement.fitness or 0))
    sized = {each.key: task.at(each) for each in task.workloads}
    for row in _rows(leader, info):
        chosen = leader
        for other, theirs in ((each, theirs) for each in fitting for theirs in _rows(each, info)):
            if (
                row["key"]
                and theirs.get("key") == row["key"]
                and not other.outdated
                and _is_clearly_faster(theirs, row)
            ):
                chosen, row = other, theirs
        one = dataclasses.replace(sized.get(row["key"], task), name=task.name)
        is_baseline = chosen.mutator == "baseline"
        gains = language or row["interval"]["eager"][0] > (MIN_GAIN if is_baseline else 1)
        if not gains or (is_baseline and forward_of(task)):
            yield one, row["call"], None, ""
            continue
        kernel = {key: row[key] for key in ("sizes", "latency_ms", "speedup", "interval")} | {
            "id": chosen.id,
            "is_baseline": is_baseline,
            "confirmed": chosen.measurement.depth is Depth.CONFIRM and not chosen.outdated,
            "outdated": chosen.outdated,
            "device": {"kind": device.kind, "name": device.name, "backend": device.backend, "isa": device.isa},
            "software": device.software,
            "renamed": chosen.measurement.evidence.get("renamed_weights", {}),
        }
        yield one, row["call"], kernel, with_loaders(chosen.source, device.isa if device.backend == "cpu" else None)


def _is_clearly_faster(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    shared = ours["interval"].keys() & theirs["interval"].keys()
    return all(ours["interval"][name][0] > MIN_GAIN * theirs["interval"][name][1] for name in shared)
