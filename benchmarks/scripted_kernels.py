"""What a scripted LLM answers in a long search: endless real kernels for four bundled tasks, a fifth of them faulty."""

import json
import random
import re

from surrogate.bins import BINS

FILE = '''Summary: {summary}

```python
import os
import subprocess
import tempfile

import torch
from torch import nn

from device_agents.native import load_cpp

SOURCE = r"""
#include <kernelfarm/simd.h>

template <typename Body>
static inline void each_vector(int64_t n, Body body) {{
    int64_t i = 0;
    for (; i + {unroll} * kf::lanes <= n; i += {unroll} * kf::lanes)
        for (int u = 0; u < {unroll}; u++) body(i + u * kf::lanes, kf::lanes);
    for (; i < n; i += kf::lanes) body(i, std::min<int64_t>(kf::lanes, n - i));
}}

extern "C" void kernel(const float* x, const float* w, float* y, int64_t rows, int64_t m, int64_t n, float c) {{
    {opening}
    #pragma omp parallel for schedule({schedule}, {chunk})
    for (int64_t r = 0; r < rows; r++) {{
{row}
    }}
    {closing}
}}
"""

lib = load_cpp(SOURCE)
{at_import}

class ModelNew(nn.Module):
{model}
```
'''

# By task: the work on one row, and the module's body.
TASKS = {
    "scaled_softmax": (
        """\
        const float* in = x + r * n;
        float* out = y + r * n;
        kf::vec top = kf::splat(-INFINITY), sum{};
        each_vector(n, [&](int64_t i, int64_t k) {
            PREFETCH
            kf::vec v = kf::load(in + i, k) * c + kf::load(w + i, k, -INFINITY);
            kf::store(out + i, v, k);
            top = kf::max(top, v);
        });
        const float shift = kf::reduce_max(top);
        each_vector(n, [&](int64_t i, int64_t k) {
            kf::vec e = kf::exp(kf::load(out + i, k, -INFINITY) - shift);
            kf::store(out + i, e, k);
            sum += e;
        });
        const float total = kf::reduce_sum(sum);
        each_vector(n, [&](int64_t i, int64_t k) { kf::store(out + i, kf::load(out + i, k) OVER(total), k); });""",
        """\
    def __init__(self, features, temperature):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(features))
        self.temperature = temperature

    def forward(self, x):
        x, n = x.contiguous(), x.shape[-1]
        y = torch.empty_like(x)
        lib.kernel(x, self.bias, y, x.numel() // n, 1, n, 1 / self.temperature)
        return y""",
    ),
    "bias_gelu": (
        """\
        const float* in = x + r * n;
        each_vector(n, [&](int64_t i, int64_t k) {
            PREFETCH
            kf::vec v = kf::load(in + i, k) + kf::load(w + i, k), inner = v + 0.044715f * v * v * v;
            kf::store(y + r * n + i, v * SIGMOID(1.5957691216f * inner), k);
        });""",
        """\
    def __init__(self, features):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(features))

    def forward(self, x):
        x, n = x.contiguous(), x.shape[-1]
        y = torch.empty_like(x)
        lib.kernel(x, self.bias, y, x.numel() // n, 1, n, 0.0)
        return y""",
    ),
    "swiglu": (
        """\
        const float* in = x + 2 * r * n;
        each_vector(n, [&](int64_t i, int64_t k) {
            PREFETCH
            kf::vec gate = kf::load(in + i, k);
            kf::store(y + r * n + i, gate * SIGMOID(gate) * kf::load(in + n + i, k), k);
        });""",
        """\
    def forward(self, x):
        x, n = x.contiguous(), x.shape[-1] // 2
        y = x.new_empty(*x.shape[:-1], n)
        lib.kernel(x, None, y, y.numel() // n, 1, n, 0.0)
        return y""",
    ),
    "rms_norm": (
        """\
        const float* in = x + r * m * n;
        each_vector(n, [&](int64_t i, int64_t k) {
            PREFETCH
            kf::vec sum{};
            for (int64_t j = 0; j < m; j++) sum += kf::load(in + j * n + i, k) * kf::load(in + j * n + i, k);
            const kf::vec root = kf::sqrt(sum / float(m) + c);
            for (int64_t j = 0; j < m; j++)
                kf::store(y + (r * m + j) * n + i, kf::load(in + j * n + i, k) * w[j] OVER(root), k);
        });""",
        """\
    def __init__(self, channels, eps):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels, 1, 1))
        self.eps = eps

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        lib.kernel(x, self.gain, y, x.shape[0], x.shape[1], x.shape[2] * x.shape[3], self.eps)
        return y""",
    ),
}

# By summary: its share of the replies, and what it puts in the file.
FAULTS = {
    "Keep the row in a tile": (0.06, {"opening": "tile[0] = x[0];"}),
    "Clear a flag first": (0.04, {"opening": "*(volatile float*)nullptr = 0;"}),
    "Wait for the other threads": (0.005, {"opening": "for (volatile bool ready = false; !ready;) {}"}),
    "Skip the last row": (0.03, {"opening": "rows -= 1;"}),
    "Round the first value": (0.02, {"closing": "y[0] += 1.0f;"}),
    "Give up on odd shapes": (0.01, {"opening": "std::abort();"}),
    "Keep a table in a file": (0.02, {"at_import": "os.write(tempfile.mkstemp()[0], bytes(1 << 20))\n"}),
    "Start a helper process": (0.02, {"at_import": 'helper = subprocess.Popen(["sleep", "9999"])\n'}),
}


def kernel(task: str, rng: random.Random) -> str:
    row, model = TASKS[task]
    unroll, ahead = rng.choice([1, 2, 3, 4, 6, 8]), rng.choice([0, 16 * rng.randint(1, 256)])
    schedule, chunk = rng.choice(["static", "dynamic", "guided"]), rng.randint(1, 256)
    sigmoid = rng.choice([r"kf::sigmoid(\1)", r"(0.5f + 0.5f * kf::tanh(0.5f * (\1)))"])
    row = re.sub(r"SIGMOID\((.*?)\)", sigmoid, row)
    row = re.sub(r"OVER\((.*?)\)", rng.choice([r"/ \1", r"* (1.0f / \1)"]), row)
    row = re.sub(r"( *)PREFETCH\n", rf"\1__builtin_prefetch(in + i + {ahead});\n" if ahead else "", row)
    summary = f"Unroll by {unroll}, in {schedule} chunks of {chunk}" + f", prefetching {ahead} ahead" * bool(ahead)
    parts = {"summary": summary, "opening": "", "closing": "", "at_import": ""}
    shares = [share for share, _ in FAULTS.values()]
    if fault := rng.choices([*FAULTS, None], [*shares, 1 - sum(shares)])[0]:
        parts |= FAULTS[fault][1] | {"summary": fault}
    return FILE.format(row=row, model=model, unroll=unroll, schedule=schedule, chunk=chunk, **parts)


def reply(operation: str, messages: list[dict[str, str]], rng: random.Random) -> str:
    if operation == "forecast":
        chances = [1 / len(BINS)] * len(BINS)
        return json.dumps({"failure": 0.2, "probabilities": chances, "estimate": round(rng.uniform(0.8, 1.2), 2)})
    if operation == "plans":
        return f"Idea (1.1x): prefetch {16 * rng.randint(1, 256)} values ahead of each load"
    if operation == "guidance":
        return f"Summary: unrolling\nStrategies: Unroll the inner loop by {rng.randint(2, 8)}."
    return kernel(next(name for name in TASKS if name in str(messages[0]["content"])), rng)
