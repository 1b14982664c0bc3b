"""The baselines, written as candidates, so that they are timed exactly as a candidate is and can be exported."""

import contextlib

from device_agents.records import Task

AUTOTUNE = "max_autotune"  # only `bench` races it, and nothing has to beat it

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
    AUTOTUNE: '''
class ModelNew(Model):
    """The reference under torch.compile's max-autotune mode."""

    def __init__(self, *args, **kwargs):
        import torch

        super().__init__(*args, **kwargs)
        self._compiled_forward = torch.compile(Model.forward, dynamic=False, mode="max-autotune")

    def forward(self, *args, **kwargs):
        import torch

        result = self._compiled_forward(self, *args, **kwargs)
        if not torch.cuda.is_initialized():
            return result
        # The mode replays a CUDA graph, whose next call overwrites these outputs.
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, result)
''',
}

BASELINES = ("eager", "compile")
ORIGINAL = "original"  # a user's own file, which is the only baseline under their harness
LABELS = {"eager": "eager", "compile": "torch.compile", AUTOTUNE: "max-autotune", ORIGINAL: "the original"}


def baseline_source(task: Task, name: str) -> str:
    if task.harness:
        return task.harness.source
    return f"{task.shown.rstrip()}\n\n{_WRAPPERS[name]}"


def baseline_named(task: Task, source: str) -> str | None:
    """Which baseline `source` is, if it is one. The task's comments and instructions may have changed since."""
    for name in BASELINES:
        wrapper = _WRAPPERS[name]
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            if source.endswith(wrapper) and Task("", source.removesuffix(wrapper)).id == Task("", task.shown).id:
                return name
    return None
