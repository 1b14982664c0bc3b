"""The two baselines, written as candidates, so that they are timed exactly as a candidate is and can be exported."""

import contextlib

from device_agents.records import Task

_WRAPPERS = {
    "eager": '''
class ModelNew(Model):
    """The reference itself, in eager PyTorch."""
''',
    "compile": '''
class ModelNew(Model):
    """The reference under torch.compile."""

    def __init__(self, *args, **kwargs):
        import torch

        super().__init__(*args, **kwargs)
        self._compiled_forward = torch.compile(Model.forward, dynamic=False)

    def forward(self, *args, **kwargs):
        return self._compiled_forward(self, *args, **kwargs)
''',
}

BASELINES = tuple(_WRAPPERS)
ORIGINAL = "original"  # a user's own file, which is the only baseline under their harness
LABELS = {"eager": "eager", "compile": "torch.compile", ORIGINAL: "the original"}


def baseline_source(task: Task, name: str) -> str:
    if task.harness:
        return task.harness.source
    return f"{task.shown.rstrip()}\n\n{_WRAPPERS[name]}"


def baseline_named(task: Task, source: str) -> str | None:
    """Which baseline `source` is, if it is one. The task's comments and instructions may have changed since."""
    for name, wrapper in _WRAPPERS.items():
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            if source.endswith(wrapper) and Task("", source.removesuffix(wrapper)).id == Task("", task.shown).id:
                return name
    return None
