"""A replayed device: a real gRPC agent whose judge reads each verdict from the candidate's text and runs nothing."""

import re
import secrets
import socket
import threading
import time

from device_agents.baselines import baseline_source
from device_agents.languages import languages_in
from device_agents.records import Depth, Device, Measurement, Ratio, Reason, TaskInfo, TensorSpec, Toolchain
from device_agents.service import start_server

BASELINE_MS = {"eager": 12.0, "compile": 10.0}

TASK = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 2


size = 4099


def get_inputs():
    return [torch.randn(size)]


def get_init_inputs():
    return []
"""


def kernel(ms, *, pragma="", step="y[i] = x[i] > 0 ? 2 * x[i] : 0;", extra=""):
    """A right kernel for TASK, which the replayed device says takes `ms`."""
    return f'''\
import torch
from device_agents.native import load_cpp

MS = {ms}
{extra}
lib = load_cpp(r"""
extern "C" void f(const float* x, float* y, int64_t n) {{
    {pragma}
    for (int64_t i = 0; i < n; i++) {{ {step} }}
}}
""")


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        lib.f(x, y, x.numel())
        return y
'''


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def stated(source, name, default=None):
    found = re.search(rf"^{name} = (\S+)$", source, re.MULTILINE)
    return found[1].strip("'\"") if found else default


def in_language(language, ms, extra=""):
    """Enough of a candidate for the replayed device, and for the coordinator to tell its language."""
    loader = "import triton" if language == "triton" else f"from device_agents.native import load_{language}"
    model = "class ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x\n"
    return f"import torch\n{loader}\n\nMS = {ms}\n{extra}\n\n\n{model}"


def listing(*devices):
    return "agents:\n" + "".join(f"  - {{address: '{d.address}', token_file: '{d.token_file}'}}\n" for d in devices)


class ReplayedDevice:
    """A candidate states `MS`, and perhaps `MS_SCREEN`, `MS_CONFIRM`, `MS_ON_<kind>`, `FAILS` or `FAILS_CONFIRM`.

    A `PARAMS` entry named COST is added to its time. One that states `KILLS` makes the agent die and start again.
    """

    def __init__(self, folder, seed=None, delay_s=0.0, kind="replayed", backend="cpu", languages=("cpp",), name="lab"):
        self.seed, self.delay_s, self.kind, self.backend, self.languages = seed, delay_s, kind, backend, languages
        self.software = {"g++": "12"}
        self.jobs, self.busy, self.away, self.deaths = [], False, "", 0
        self.races = []
        self.answering = threading.Event()  # while it is clear, no renewal is answered and no work is begun
        self.answering.set()
        self.address, self.token = f"127.0.0.1:{free_port()}", secrets.token_hex(8)
        self.token_file, self.config = folder / f"{name}.token", folder / "replayed.yaml"
        self.token_file.write_text(self.token + "\n")
        self.configure()

    def configure(self, more=""):
        self.config.write_text(listing(self) + more)

    def __enter__(self):
        self.server = start_server([self], self.address, self.token, self._away)
        return self

    def _away(self, index):
        self.answering.wait(30)
        return self.away

    def __exit__(self, *exception):
        self.server.stop(None).wait()

    def device(self):
        tools = tuple(Toolchain(language, "replayed") for language in self.languages)
        return Device(self.kind, self.kind, self.backend, "avx2", 2, 1 << 30, toolchains=tools, software=self.software)

    def describe(self, task):
        spec = (TensorSpec("x", (4099,), "float32"),)
        return TaskInfo(spec, spec, baseline_ms=BASELINE_MS)

    def prepare(self, task, baselines):
        return self.describe(task)

    def starters(self, task):
        return {"seeds": [], "why_not": ""}

    def seeds(self, task):
        return {"seeds": [("replayed seed", self.seed)] if self.seed else [], "why_not": "it has none"}

    def _ms(self, task, source, depth):
        for name, ms in BASELINE_MS.items():
            if source == baseline_source(task, name):
                return ms
        cost = re.search(r"PARAMS = .*COST['\"]: (\d+)", source)
        return float(
            stated(source, f"MS_{depth.upper()}", stated(source, f"MS_ON_{self.kind}", stated(source, "MS")))
        ) + (int(cost[1]) if cost else 0)

    def line_up(self, job):
        """Its times are `MS_RACE`, where that is stated, and max-autotune takes 8 ms."""
        self.races.append(job)
        if reason := stated(job.candidate.source, "FAILS_RACE"):
            return Measurement(Reason(reason), "replayed failure", job.depth)
        ms = self._ms(job.task, job.candidate.source, "race")

        def over(other_ms):
            return Ratio(other_ms / ms, 0.99 * other_ms / ms, 1.01 * other_ms / ms)

        return Measurement(
            Reason.OK,
            latency_ms=ms,
            speedup={name: over(BASELINE_MS.get(name, 8.0)) for name in job.baselines},
            versus={key: over(self._ms(job.task, rival.source, "race")) for key, rival in job.rivals.items()},
            roofline_share=2.0 / ms,
        )

    def evaluate(self, job):
        self.jobs.append(job)
        time.sleep(self.delay_s)
        source = job.candidate.source
        if stated(source, "KILLS"):
            self.deaths += 1
            self.__exit__()
            self.__enter__()
        if reason := stated(source, "FAILS") or (job.depth is Depth.CONFIRM and stated(source, "FAILS_CONFIRM")):
            return Measurement(Reason(reason), "replayed failure", job.depth)
        ms = self._ms(job.task, source, job.depth)

        def over(other_ms):
            return Ratio(other_ms / ms, (0.1 if self.busy else 0.99) * other_ms / ms, 1.01 * other_ms / ms)

        return Measurement(
            Reason.OK,
            depth=job.depth,
            latency_ms=ms,
            speedup={name: over(other) for name, other in BASELINE_MS.items()},
            versus={key: over(self._ms(job.task, rival.source, Depth.FULL)) for key, rival in job.rivals.items()},
            own_kernel=bool(languages_in(source)),
            evidence={"busy_machine": self.busy},
        )
