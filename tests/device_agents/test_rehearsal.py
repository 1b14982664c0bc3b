"""Building with no device: the real compilers in the real sandbox, for sm_90 and gfx942. Nothing is run."""

import importlib.util
import textwrap
from pathlib import Path

import pytest

from device_agents.judge import instruments, rehearsal
from device_agents.judge.builder import Builder, first_errors
from device_agents.languages import LANGUAGES
from device_agents.native import COMPILERS
from device_agents.records import InfrastructureError, Reason, Task
from device_agents.sandbox.children import Allowance, Nursery
from device_agents.sandbox.role import Finding

EXAMPLES = Path(__file__).parents[2] / "examples"
SOFTMAX = (EXAMPLES / "scaled_softmax.py").read_text()
HUGE = SOFTMAX.replace("rows = 512", "rows = 8_000_000")  # 61 GiB for the input alone
NATIVE = [("cuda", "sm_90"), ("hip", "gfx942")]
ALL = [*NATIVE, ("triton", "sm_90"), ("triton", "gfx942")]

FILL = 'extern "C" __global__ void BOUNDS fill(float* x) { x[threadIdx.x] = 1; }'
TILE = """extern "C" __global__ void fill(float* x) {
    __shared__ float tile[SIZE];
    tile[threadIdx.x] = x[0];
    __syncthreads();
    x[1] = tile[int(x[2])];
}"""
HUNGRY = """extern "C" __global__ void BOUNDS fill(volatile float* x) {
    float held[160];
    #pragma unroll
    for (int i = 0; i < 160; i++) held[i] = x[i + threadIdx.x];
    #pragma unroll
    for (int i = 0; i < 160; i++) x[i + threadIdx.x] = held[159 - i];
}"""
TRITON = """
import triton
import triton.language as tl

@triton.jit
def fill(x, N: tl.constexpr):
    v = tl.load(x + tl.arange(0, N))
    tl.store(x + tl.arange(0, N), v - tl.max(v))

@triton.jit
def product(a, b, c, k, K: tl.constexpr):
    i, j = tl.arange(0, 64), tl.arange(0, K)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, K):
        left = tl.load(a + i[:, None] * k + start + j[None, :])
        total += tl.dot(left, tl.load(b + (start + j[:, None]) * 64 + i[None, :]))
    tl.store(c + i[:, None] * 64 + i[None, :], total)
"""


@pytest.fixture(scope="module")
def rehearse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    nursery = Nursery(folder, ("torch", "torch._dynamo", "device_agents.judge.rehearser"), {})
    builder = Builder(nursery, tmp_path_factory.mktemp("builds"))

    def rehearse(language, target, source, task=HUGE):
        if not (importlib.util.find_spec("triton") if language == "triton" else COMPILERS[language].version()):
            pytest.skip(f"no compiler for {language}: {LANGUAGES[language].remedy}")
        return rehearsal.rehearse(nursery, builder, Task("task", task), source, target, Allowance(300))

    yield rehearse
    nursery.close()


def candidate(head, body):
    model = "class ModelNew(torch.nn.Module):\n    def __init__(self, *sizes):\n        super().__init__()\n"
    return f"import torch\n{head}\n{model}    def forward(self, x):\n{textwrap.indent(body, ' ' * 8)}\n"


def native(language, kernel, body, **defines):
    head = f"from device_agents.native import load_{language}\n"
    return candidate(f"{head}lib = load_{language}({kernel!r}, { ({'BOUNDS': ''} | defines)!r})", body)


def failure(rehearse, *arguments):
    with pytest.raises(Finding) as caught:
        rehearse(*arguments)
    return caught.value


def refusal(rehearse, *arguments):
    finding = failure(rehearse, *arguments)
    assert finding.reason is Reason.COMPILE_ERROR, finding.message
    return first_errors(finding.message)


@pytest.mark.parametrize(("language", "target"), ALL)
def test_the_examples_build_at_sizes_that_no_laptop_holds(rehearse, language, target):
    source = (EXAMPLES / f"kernels/scaled_softmax_{language}.py").read_text()
    [kernel] = rehearse(language, target, source)
    assert kernel["name"] == "softmax" and 8 <= kernel["registers"] <= 128 and kernel["spills"] == 0
    assert kernel["shared_bytes"] > (0 if language == "triton" else 4 * 2048)
    occupancy = instruments.resource_use([kernel], target)[0]["occupancy"]
    assert occupancy is None if target.startswith("gfx1") else 0 < occupancy <= 1


@pytest.mark.parametrize(("language", "target"), NATIVE)
def test_diagnostics_give_the_sources_own_lines(rehearse, language, target):
    source = native(language, f"#include <math.h>\n{FILL}\n{TILE.replace('x[0]', 'y[0]')}".replace("fill", "a", 1), "")
    lines = refusal(rehearse, language, target, source.replace("SIZE", "8") + "        pass").splitlines()
    assert lines[0].startswith(("kernel.cu:5: error: ", "kernel.hip:5:25: error: ")) and "y" in lines[0]
    assert lines[1].endswith("tile[threadIdx.x] = y[0];") and len(lines) == 3


@pytest.mark.parametrize(("language", "target"), NATIVE)
def test_half_and_bfloat16_need_no_include(rehearse, language, target):
    narrow = {"cuda": "__nv_bfloat16", "hip": "hip_bfloat16"}[language]
    kernel = 'extern "C" __global__ void cast(const __half* x, T* y) { y[0] = T(float(x[0])); }'
    body = "lib.cast[1, 1](x.half(), x.bfloat16())\nlib.cast[1, 1](x.half(), x.half())"
    finding = failure(rehearse, language, target, native(language, kernel, body, T=narrow))
    assert "argument 2 of cast(const __half* x, T* y) must be a tensor of torch.bfloat16" in finding.message


@pytest.mark.parametrize(
    ("language", "target", "kernel", "defines", "fits", "too_much", "words"),
    [
        ("cuda", "sm_90", FILL, {}, "1, (32, 32)", "1, (32, 33)", "1056 threads is over the limit of 1024"),
        ("cuda", "sm_90", FILL, {}, "1, (1, 1, 64)", "1, (1, 1, 65)", "limit of 64 in z"),
        ("cuda", "sm_90", FILL, {}, "(2**31 - 1, 65535), 1", "(1, 65536), 1", "grid (1, 65536, 1) is over"),
        ("cuda", "sm_90", FILL, {"BOUNDS": "__launch_bounds__(128)"}, "1, 128", "1, 129", "__launch_bounds__ of 128"),
        ("cuda", "sm_90", TILE, {"SIZE": 1024}, "1, 1, 228352", "1, 1, 228353", "4096 static and 228353 dynamic"),
        ("cuda", "sm_86", TILE, {"SIZE": 1024}, "1, 1, 97280", "1, 1, 97281", "over the limit of 101376"),
        ("cuda", "sm_90", HUNGRY, {}, "1, 256", "1, 512", "registers each, a block holds"),
        ("hip", "gfx942", FILL, {}, "1, (32, 32)", "1, (32, 33)", "1056 threads is over the limit of 1024"),
        ("hip", "gfx942", FILL, {}, "2**24 - 1, 256", "2**24, 256", "4294967295 threads an axis"),
        ("hip", "gfx942", FILL, {"BOUNDS": "__launch_bounds__(128)"}, "1, 128", "1, 129", "__launch_bounds__ of 128"),
        ("hip", "gfx942", TILE, {"SIZE": 1024}, "1, 1, 61440", "1, 1, 61441", "4096 static and 61441 dynamic"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 18 else "",
)
def test_each_limit_is_exact(rehearse, language, target, kernel, defines, fits, too_much, words):
    body = f"try:\n    lib.fill[{fits}](x)\nexcept Exception:\n    raise SystemExit\nlib.fill[{too_much}](x)"
    message = refusal(rehearse, language, target, native(language, kernel, body, **defines))
    assert message.startswith(f"error: fill cannot be launched on {target}: ") and words in message


@pytest.mark.parametrize(("language", "target"), NATIVE)
def test_the_compiler_refuses_too_much_static_shared_memory(rehearse, language, target):
    message = refusal(rehearse, language, target, native(language, TILE, "pass", SIZE=100_000))
    assert "error: " in message and ("too much shared data" in message or "(400000) exceeds limit" in message)


@pytest.mark.parametrize(("language", "target"), ALL)
def test_spills_are_reported(rehearse, language, target):
    if language == "triton":
        source = candidate(TRITON, "fill[(1,)](x, 2**17, num_warps=16)")
    else:
        source = native(language, HUNGRY, "lib.fill[1, 1024](x)", BOUNDS="__launch_bounds__(1024)")
    [kernel] = rehearse(language, target, source)
    assert kernel["spills"] > 16 and 32 <= kernel["registers"] <= 128


@pytest.mark.parametrize(
    ("target", "body", "words"),
    [
        ("sm_90", "fill[(1,)](x, 48)", "power of 2"),
        ("sm_90", "fill[(1, 70_000)](x, 64)", "grid (1, 70000, 1) is over"),
        ("gfx942", "fill[(1,)](x, 64, num_warps=32)", "1024"),
        ("gfx942", "h = x.half()\nproduct[(1,)](h, h, x, 4096, 128, num_stages=4)", "Hardware limit: 65536"),
    ],
)
def test_triton_is_held_to_the_targets_limits(rehearse, target, body, words):
    assert words in refusal(rehearse, "triton", target, candidate(TRITON, body))


def test_triton_gets_the_alignment_of_a_real_launch(rehearse):
    body = "h = x.half().flatten()\nfor a in h, h[1:]:\n    product[(1,)](a, a, x, 4096, 64, num_stages=4)"
    aligned, odd = rehearse("triton", "sm_90", candidate(TRITON, body))
    assert aligned["shared_bytes"] >= 4 * 2 * 2 * 64 * 64 > odd["shared_bytes"]  # only aligned loads are pipelined


def test_a_candidate_may_use_pytorch_and_ask_about_its_card(rehearse):
    head = """
@torch.library.custom_op("own::fill", mutates_args=["x"], device_types="cuda")
def fill(x: torch.Tensor) -> None:
    lib.fill[1, torch.cuda.get_device_properties(x.device).warp_size * 16](x)
"""
    body = """\
assert x.is_cuda and torch.version.hip and "gfx942" in torch.cuda.get_device_properties(0).gcnArchName
wide = torch.nn.Linear(2048, 30_000).cuda()(x).relu_().t().contiguous()
image = torch.nn.functional.conv2d(wide.view(-1, 3, 100, 100), torch.ones(8, 3, 3, 3, device="cuda"))
assert image.shape == (8_000_000, 8, 98, 98) and torch.arange(4, device=x.device).sum() == 6
torch.add(x, 1, out=torch.empty(0, device=x.device))
fill(torch.compile(torch.sin)(image))
lib.fill[1, 1, 256](x.max(dim=1).values)"""
    source = native("hip", FILL, body).replace("class ModelNew", head + "class ModelNew")
    assert rehearse("hip", "gfx942", source)[0]["shared_bytes"] == 256


@pytest.mark.parametrize(
    ("language", "target", "source", "words"),
    [
        ("cuda", "sm_90", native("cuda", FILL, "lib.fill[1, 32 if x.abs().max() > 0 else 4096](x)"), "tensor's values"),
        ("cuda", "sm_90", native("cuda", FILL, "lib.fill[1, 4096 - len(x[0].nonzero()) * 3 // 2](x)"), "values"),
        (
            "triton",
            "sm_90",
            candidate(TRITON, "fill[(1,)](x, torch.cuda.get_device_properties(0).multi_processor_count)"),
            "multi_processor_count",
        ),
        ("triton", "pvc", candidate(TRITON, "assert x.is_xpu\nfill[(1,)](x.xpu(), 64)"), "needs an Intel card"),
        ("cuda", "sm_90", native("cuda", "#include <cuda_next.h>\n" + FILL, "pass"), "<cuda_next.h> is not among"),
        (
            "cuda",
            "sm_90",
            candidate("from torch.utils.cpp_extension import load_inline\nload_inline('k', '', '__global__')", "pass"),
            "torch extension",
        ),
    ],
    ids=["a value", "a shape from values", "one card's size", "no back end", "a missing header", "load_inline"],
)
def test_what_might_work_on_the_card_is_not_refused(rehearse, language, target, source, words):
    finding = failure(rehearse, language, target, source)
    assert finding.reason is Reason.RUNTIME_ERROR and "could not be checked" in finding.message
    assert words in finding.message


def test_a_compiler_that_is_too_old_is_not_the_candidates_fault(rehearse):
    if COMPILERS["hip"].version() != "hipRTC 6.3":
        pytest.skip("this needs hipRTC 6.3, which is older than gfx950")
    with pytest.raises(InfrastructureError, match="cannot build for gfx950; install"):
        rehearse("hip", "gfx950", native("hip", FILL, "pass"))
    finding = failure(rehearse, "hip", "gfx942", native("hip", FILL.replace("x[", "__syncwarp(); x["), "pass"))
    assert finding.reason is Reason.RUNTIME_ERROR and "ROCm 7" in finding.message


def test_another_vendors_language_is_refused(rehearse):
    assert "NVIDIA's cards" in refusal(rehearse, "cuda", "gfx942", native("cuda", FILL, "pass"))


def test_a_card_that_is_not_listed_refuses_nothing(rehearse):
    assert failure(rehearse, "cuda", "sm_999", native("cuda", FILL, "pass")).reason is Reason.RUNTIME_ERROR
