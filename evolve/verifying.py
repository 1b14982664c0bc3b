"""`verify`: repeat the check and the timing of an export's kernels, or of a campaign's."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from archive import queries
from archive.records import BEST
from device_agents.embedding import without_loaders
from device_agents.records import Candidate, Depth, InfrastructureError, InputError, Job, Task
from evolve.agent_client import Remote
from evolve.arguments import PathLike, settings_from
from evolve.config import Config
from evolve.desk_commands import ConfigFile, Json
from evolve.driver import drive
from evolve.operator_file import MOST_BYTES, shipment_in
from evolve.pool import Pool
from evolve.progress import LogLines, Progress, printable, speedups
from evolve.seats import Need
from evolve.shipment import Shipment, gather
from evolve.sources import read_source
from evolve.verdicts import figures

_PATIENCE_S = 60.0
_SLACK = 0.9  # of its recorded speed-up, for a kernel that was never faster than both baselines


@dataclass(frozen=True)
class Verification:
    """One kernel on one shape. `reason` is the judge's, or "slower", or "no_device" if it could not be tried here."""

    task: str
    kernel: str
    sizes: str
    recorded: dict[str, float]
    recorded_on: str
    accepted: bool = False
    reason: str = "no_device"
    message: str = "there is no device of its kind here"
    device: str | None = None
    latency_ms: float | None = None
    speedup: dict[str, float] = dataclasses.field(default_factory=dict)
    interval: dict[str, list[float]] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class _Claim:
    task: Task
    source: str
    backend: str
    record: Verification


def verify(
    path: PathLike, *, min_speedup: float | None = None, device: str | None = None, config: PathLike | None = None,
    quiet: bool = False,
) -> list[Verification]:  # fmt: skip
    """Judge each kernel of an exported file, or of a campaign's folder, as a run confirms its best. Nothing is stored.

    One fails if it is wrong, or proven slower than the baseline, or than `min_speedup` times that. A failure is not an
    exception. Raises InfrastructureError if there are kernels, and none can run here.
    """
    if min_speedup is not None and not (isinstance(min_speedup, int | float) and 0 <= min_speedup < math.inf):
        raise InputError(f"--min-speedup must be a number, at least zero, not {min_speedup!r}")
    claims = _claims(Path(path).expanduser())
    say = (Progress() if quiet else LogLines()).say
    found = drive(_judge(claims, min_speedup, settings_from(config, device), say)) if claims else []
    if found and all(each.device is None for each in found):
        raise InfrastructureError(f"no device here runs the kernels of {path}, which are for {found[0].recorded_on}")
    return found


def _claims(path: Path) -> list[_Claim]:
    if not path.is_dir():
        shipment = shipment_in(read_source(path, "export", MOST_BYTES), str(path))
        if shipment is None:
            raise InputError(f"{path} was not written by `export`; check a plain kernel with: eval TASK {path}")
        return _claims_of(shipment)
    claims, names = [], []
    with queries.reading(path) as db:
        for scope in queries.scopes(db):
            task, device, _ = queries.subject(scope)
            best = queries.holders(db, scope["task"], scope["device"]).get(BEST)
            names += [task.name] * bool(best and not task.harness)
            if best and task.harness and best.mutator != "baseline":
                record = Verification(
                    task.name, best.id, "its own sizes", figures(best.measurement)["speedup"], device.kind
                )
                claims.append(_Claim(task, best.source, device.backend, record))
    shipments = {(each := gather(path, name, None, None)).evidence["operator"]: each for name in dict.fromkeys(names)}
    return claims + [claim for each in shipments.values() for claim in _claims_of(each)]


def _claims_of(shipment: Shipment) -> list[_Claim]:
    claims = []
    for each in (each for each in shipment.kernels if not each["is_baseline"]):
        name = shipment.evidence["task"] + "_backward" * each["backward"]
        record = Verification(name, each["id"], each["sizes"], each["speedup"], each["device"]["kind"])
        source = without_loaders(shipment.sources[each["source"]])
        claims.append(_Claim(Task(name, shipment.tasks[each["task"]]), source, each["device"]["backend"], record))
    return claims


async def _judge(
    claims: list[_Claim], min_speedup: float | None, config: Config, say: Callable[[str], None]
) -> list[Verification]:
    if not config.agents and not config.device and all(claim.backend == "cpu" for claim in claims):
        config = config.model_copy(update={"device": "cpu"})
    found = []
    async with Pool(config, say) as pool:
        if not await pool.wait_until(lambda: pool.devices, _PATIENCE_S):
            raise InfrastructureError("no agent is taking work")
        for claim in claims:
            record = claim.record
            kinds = [device.kind for _, device in pool.devices if device.backend == claim.backend]
            if kinds:
                kind = record.recorded_on if record.recorded_on in kinds else kinds[0]
                say(f"verifying {record.kernel} of {record.task}, with {record.sizes}")
                job = Job(claim.task, Candidate(claim.source, True), Depth.CONFIRM, timeout_s=config.judge.timeout)
                need = Need.to_run([claim.source], claim.task, kind)
                m = await pool.ask(need, functools.partial(Remote.evaluate, job=job), _PATIENCE_S)
                now: dict[str, Any] = {key: value for key, value in figures(m).items() if hasattr(record, key)}
                least = min(1, _SLACK * min(record.recorded.values())) if min_speedup is None else min_speedup
                if m.accepted and min(ratio.high for ratio in m.speedup.values()) < least:
                    now |= {"accepted": False, "reason": "slower", "message": f"it is under {least:.2f}x the baseline"}
                record = dataclasses.replace(record, device=kind, **now)
            found.append(record)
    return found


def verify_command(
    path: Annotated[Path, typer.Argument(metavar="FILE|DIR", help="An exported operator, or a campaign's folder.")],
    min_speedup: Annotated[float | None, typer.Option(metavar="X", help="Fail under this. By default, 1.")] = None,
    device: Annotated[
        str | None, typer.Option(help="Use only this one: cpu, cuda, rocm, xpu or such as cuda:1.")
    ] = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Check and time shipped kernels again, as after an upgrade. Exit 1 if one is wrong, or no longer a gain."""
    found = verify(path, min_speedup=min_speedup, device=device, config=config)
    for each in found:
        print(json.dumps(dataclasses.asdict(each)) if as_json else printable(_line(each)))
    if not found:
        LogLines().say("There is no kernel to verify: nothing beat the baseline.")
    raise typer.Exit(int(any(each.device and not each.accepted for each in found)))


def _line(each: Verification) -> str:
    state = "verified" if each.accepted else f"FAILED ({each.reason})" if each.device else "skipped"
    line = f"{each.task}, {each.sizes}, {each.kernel}: {state}" + (f": {each.message}" if each.message else "")
    line += f"\n  now {speedups(each.speedup)}; it was {speedups(each.recorded)}" if each.speedup else ""
    return line + (
        f"\n  on {each.device}, and not {each.recorded_on}" if each.device not in (None, each.recorded_on) else ""
    )
