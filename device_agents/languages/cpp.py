"""C++ with vector instructions and OpenMP, for processors."""

import re
import textwrap
from pathlib import Path

from device_agents.languages.language import Language

_GUIDANCE = """\
Write the kernel in C++20, in a raw string named SOURCE. Import `from device_agents.native import load_cpp`, exactly \
so and nothing else from that package, and call `lib = load_cpp(SOURCE, defines=PARAMS)` at module level. Each entry \
of PARAMS becomes a macro.
- It is built by the system's compiler, usually GCC, with `-O3 -march=native -fopenmp -fno-math-errno` and without \
fast-math, so a float reduction needs vector code or `#pragma omp simd reduction`, and `std::exp` stays scalar. \
<algorithm>, <cmath>, <cstdint>, <cstdlib>, <cstring>, <limits>, <vector>, <omp.h> and (on x86) <immintrin.h> are \
already included. Torch's headers are not: `torch_headers=True` adds `at::vec` and builds slowly, so keep it only for \
code that already needs it.
- Define each entry point as `extern "C" void name(...) {`, spelt out and not through a macro, and call it as \
`lib.name(...)` with positional arguments. Pass a tensor (or None) for a pointer, and a Python number for a `float`, \
`double`, `int`, `int64_t` or `bool`. `float*`, `double*` and `int64_t*` demand a tensor of that dtype.
- A pointer is the tensor's `data_ptr()`, with no strides: call `.contiguous()` first. Assume no alignment, and never \
read or write past a tensor's end, not even in a vector's tail. Allocate outputs in `forward` with `torch.empty`.
- Thread with `#pragma omp parallel for`. The threads are PyTorch's own; do not change their number."""

_PORTING = """\
A processor has a few threads with wide vector units, and caches where a card has shared memory. A block or work-group \
becomes one iteration of an OpenMP loop, its threads become vector lanes or an inner loop, a barrier becomes the end \
of that loop, and a shared tile becomes an array on the stack. Keep the algorithm, and choose tile sizes afresh."""

_EXAMPLE_TASK = """\
import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(features))

    def forward(self, x):
        return torch.relu(x + self.bias)


batch_size = 64
features = 300


def get_inputs():
    return [torch.randn(batch_size, features)]


def get_init_inputs():
    return [features]
"""

_EXAMPLE = '''\
import torch
import torch.nn as nn
from device_agents.native import load_cpp

PARAMS = {"ROWS": 4}
CHOICES = {"ROWS": [1, 4, 16]}

SOURCE = r"""
extern "C" void bias_relu(const float* x, const float* bias, float* y, int64_t rows, int64_t n) {
    #pragma omp parallel for schedule(static, ROWS)
    for (int64_t r = 0; r < rows; ++r) {
        #pragma omp simd
        for (int64_t i = 0; i < n; ++i) y[r * n + i] = std::max(x[r * n + i] + bias[i], 0.0f);
    }
}
"""
lib = load_cpp(SOURCE, defines=PARAMS)


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(features))

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        lib.bias_relu(x, self.bias, y, x.shape[0], x.shape[1])
        return y
'''


def _header_summary(name: str) -> str:
    """A header documents itself in its leading comment, so that prompts cannot drift from it."""
    header = Path(__file__).parents[1] / "include" / "kernelfarm" / name
    comment = re.match(r"(?://.*\n)*", header.read_text(encoding="utf-8"))
    return textwrap.dedent(re.sub(r"(?m)^//", "", comment[0] if comment else "")).strip()


CPP = Language(
    name="cpp",
    label="C++",
    backends=("cpu",),
    imports=("device_agents.native.load_cpp",),
    remedy="sudo apt-get install g++ (Debian, Ubuntu) or sudo dnf install gcc-c++ (Fedora, RHEL)",
    guidance="\n".join(
        [_GUIDANCE, "\nSOURCE may include these headers:", *map(_header_summary, ("simd.h", "loops.h"))]
    ),
    porting=_PORTING,
    example=_EXAMPLE,
    example_task=_EXAMPLE_TASK,
)
