"""Turn an attempt into one file that runs where kernelfarm is not installed."""

import re
from pathlib import Path

from archive.records import Attempt
from device_agents.baselines import LABELS
from device_agents.embedding import with_loaders
from device_agents.records import Depth, Device, TaskInfo
from evolve.progress import speedups

MARK = "exported by kernelfarm"
_RENAMING = '''

class ModelNew(ModelNew):
    """Loads the reference's state_dict, whose names differ from its own."""

    def _load_from_state_dict(self, state_dict, prefix, *args, **kwargs):
        names = {names!r}
        if all(prefix + theirs in state_dict for theirs in names.values()):
            state_dict.update({{prefix + own: state_dict.pop(prefix + theirs) for own, theirs in names.items()}})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
'''


def is_export(path: Path) -> bool:
    with path.open("rb") as file:
        return MARK.encode() in file.readline(4096)


def standalone(attempt: Attempt, task_name: str, info: TaskInfo, device: Device) -> str:
    body = with_loaders(attempt.source, device.isa if device.backend == "cpu" else None)
    if names := attempt.measurement.evidence.get("renamed_weights"):
        body += _RENAMING.format(names=names)
    return _header(attempt, task_name, info, device) + body


def _header(attempt: Attempt, task_name: str, info: TaskInfo, device: Device) -> str:
    m = attempt.measurement
    inputs = ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in info.inputs)
    lines = [f"{task_name}: attempt {attempt.id}, {MARK}.", ""]
    if attempt.mutator == "baseline":
        lines.append(f"Nothing beat the baseline, so this file wraps it: {attempt.note}.")
    elif not m.own_kernel:
        lines.append("It has no kernel of its own: it calls PyTorch's libraries.")
    lines += [f"Device:    {device.kind}", f"Verified:  on inputs {inputs}, under eval() and no_grad()"]
    lines += [f"Workload:  {row['sizes']}, {speedups(row['speedup'])}" for row in m.evidence.get("workloads", ())]
    if m.latency_ms is not None:
        lines.append(f"Latency:   {m.latency_ms:.4g} ms")
    lines += [
        f"Speed-up:  {r.value:.2f}x over {LABELS[name]} (99% interval {r.low:.2f} to {r.high:.2f})"
        for name, r in m.speedup.items()
    ]
    if attempt.outdated:
        lines.append("The driver, a compiler or PyTorch has changed since. Run the campaign again to check it anew.")
    elif m.depth is not Depth.CONFIRM and attempt.mutator != "baseline":
        lines.append("It passed the full check, but not the confirmation that a run gives its best as it ends.")
    lines += ["", "ModelNew takes Model's arguments and loads its state_dict."]
    return "".join(f"# {re.sub(r'[^ -~]', '?', line)}".rstrip() + "\n" for line in lines) + "\n"
