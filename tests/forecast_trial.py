"""A real search, with a scripted LLM that proposes from a list and forecasts as told, on a replayed device."""

import itertools
import json
import random
import re
import threading

import evolve
from surrogate.bins import BINS, bin_of
from tests.command import fenced
from tests.replayed_device import TASK, ReplayedDevice, kernel
from tests.scripted_llm import ScriptedLLM


def sure_of(bin):
    return json.dumps({"failure": 0, "probabilities": [0.93 if at == bin else 0.01 for at in range(len(BINS))]})


FORECASTERS = {
    "right": lambda speedup, rng: sure_of(bin_of(speedup)),
    "random": lambda speedup, rng: sure_of(rng.randrange(len(BINS))),
    "wrong": lambda speedup, rng: sure_of(bin_of(1 / speedup)),
}


def true_speedup(messages):
    anchor, candidate = messages[-1]["content"].split("\n# The candidate\n")
    return float(re.search(r"It takes (\S+) ms", anchor)[1]) / float(re.search(r"^MS = (\S+)", candidate, re.M)[1])


class OneAtATime(ReplayedDevice):
    """As a real device does, it has a job wait for the one before."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._turn = threading.Lock()

    def evaluate(self, job):
        with self._turn:
            return super().evaluate(job)


def search(folder, times_ms, forecaster, budget, turn_s, settings="learned: false", seed=0, start=None, **more):
    """The summary, and the scripted LLM's requests. With no `forecaster` there is no gate. The same call resumes."""
    rng, numbers = random.Random(seed), itertools.count()

    def script(operation, messages):
        if operation == "forecast":
            return forecaster(true_speedup(messages), rng)
        number = min(next(numbers), len(times_ms) - 1)
        return fenced(kernel(times_ms[number], extra=f"NUMBER = {number}, {seed}"))

    (folder / "task.py").write_text(TASK)
    with OneAtATime(folder, start, turn_s) as device, ScriptedLLM(script) as llm:
        plain = "search: {lessons: false, guidance: false, plans: false}\nllm: {input_price: 1, output_price: 1}\n"
        device.configure(f"{plain}surrogate: {{{settings if forecaster else 'width: 1'}}}\n")
        summary = evolve.run(
            folder / "task.py", folder / "out", budget=budget, seed=seed, model="openai/scripted", api_base=llm.url,
            config=device.config, quiet=True, **more,
        )  # fmt: skip
    return summary, llm.requests
