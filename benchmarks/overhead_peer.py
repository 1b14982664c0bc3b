"""OpenEvolve's side of overhead.py: the same scripted replies from inside its workers, and a free evaluator."""

import functools
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.command import fenced
from tests.long_haul import variant

_EVALUATOR = """
import zlib

def evaluate(path):
    return {"combined_score": zlib.crc32(open(path, "rb").read()) / 2**32}
"""
_WORKERS = 2


class _Model:
    def __init__(self, file: Path, settings: Any) -> None:
        self.model, self._sources = "scripted", file.read_text().split("\0")

    async def generate_with_context(self, *arguments: Any, **options: Any) -> str:
        serial = time.monotonic_ns() // 1000 % 10**9
        return fenced(variant(self._sources[serial % len(self._sources)], serial))


def _run(sources: list[str], iterations: int) -> tuple[float, float]:
    from openevolve import run_evolution
    from openevolve.config import Config, LLMModelConfig

    with tempfile.TemporaryDirectory() as name:
        folder, config = Path(name), Config(log_level="ERROR", diff_based_evolution=False, max_code_length=20_000)
        for file, text in (("first.py", sources[0]), ("evaluator.py", _EVALUATOR), ("sources", "\0".join(sources))):
            (folder / file).write_text(text)
        model = LLMModelConfig(name="scripted", init_client=functools.partial(_Model, folder / "sources"))
        config.llm.models, config.llm.evaluator_models = [model], [model]
        config.evaluator.parallel_evaluations = _WORKERS
        before = os.times()
        result = run_evolution(folder / "first.py", folder / "evaluator.py", config, iterations, str(folder / "out"))
        after = os.times()
    assert iterations < 100 or "serial_" in result.best_code
    return sum(after[:4]) - sum(before[:4]), after.elapsed - before.elapsed


def measure(sources: list[str], iterations: int) -> tuple[float, float]:
    """Processor and wall milliseconds for each candidate, its workers' included, and its start left out."""
    _run(sources, _WORKERS)
    start, whole = _run(sources, _WORKERS), _run(sources, iterations + _WORKERS)
    return 1e3 * (whole[0] - start[0]) / iterations, 1e3 * (whole[1] - start[1]) / iterations
