"""CUDA and HIP are really compiled here, and then launched through a mock driver, which runs them on the processor."""

import collections
import copy
import ctypes
import functools
import re
import runpy
import subprocess
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch

from device_agents import native
from device_agents.embedding import with_loaders
from device_agents.judge.breakdown import Breakdown
from device_agents.languages import LANGUAGES
from device_agents.native import COMPILERS, core, rtc

EXAMPLES = Path(__file__).parents[2] / "examples"
STREAM = 0x7F00_0000_1230
KERNELS = r"""
#include <cstdint>
typedef float real;
extern "C" __global__ void mixed(double* out, const real* /* may be null, (really) */ x, bool flag, COUNT n,
                                 real scale, int64_t big, double fine, unsigned char small) {
    const double values[] = {x ? x[0] : -1.0, double(flag), double(n), scale, double(big), fine, double(small)};
    for (int i = 0; i < 7; i++) out[i] = values[i];
}
#if 0
extern "C" __global__ void absent(float* x) {}
#endif
extern "C" __global__ void place(int* out) {
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    out[(block * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x] = blockIdx.z * 100 + threadIdx.y;
}
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("launching")


@functools.cache
def mock_driver(folder, text, wide):
    text = re.sub(r"extern __shared__ .*?(\w+) (\w+)\[\];", r"\1* \2 = (\1*)dynamic_shared;", text)
    entries = "".join(f"MOCK_ENTRY({name})\n" for _, name, _ in rtc.declared(text) if name != "absent")
    path = folder / f"{core.cache_key(text, wide)}.so"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fno-gnu-unique", "-o", path, "-ldl"]
    command += ["-include", Path(__file__).with_name("mock_driver.h"), *(["-D__GFX9__"] if wide else []), "-xc++", "-"]
    subprocess.run(command, input=text + entries, text=True, check=True)
    return path


@pytest.fixture(params=["cuda", "hip"])
def card(request, monkeypatch, cache):
    """torch is told of an sm_90 or a gfx942, whose tensors are the processor's. `plug` builds its mock driver."""
    language, opened = request.param, ctypes.CDLL
    if not COMPILERS[language].version():
        pytest.skip(f"no compiler for {language}: {LANGUAGES[language].remedy}")
    card = types.SimpleNamespace(language=language, device=0, architecture="gfx942:sramecc+:xnack-")
    monkeypatch.setenv("KERNELFARM_CACHE", str(cache))
    monkeypatch.setattr(core, "kernels", {})
    monkeypatch.setattr(core, "launches", collections.Counter())
    monkeypatch.setattr(torch.version, "hip", "7.0" if language == "hip" else None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(gcnArchName=card.architecture)
    )
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: card.device, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: STREAM + device, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: getattr(tensor, "on", 0))

    def plug(source, defines):
        wide = language == "hip" and card.architecture.startswith("gfx9")
        driver = opened(mock_driver(cache, core.macros(defines) + source, wide))
        monkeypatch.setattr(
            ctypes, "CDLL", lambda name: driver if re.search("libcuda|libamdhip", name) else opened(name)
        )
        COMPILERS[language]._connect.cache_clear()
        card.number = lambda name, kind=ctypes.c_int: kind.in_dll(driver, name)
        card.number("modules_loaded").value = card.number("opted_in").value = 0

    def load(source=KERNELS, defines={"COUNT": "int"}):  # noqa: B006
        plug(source, defines)
        return getattr(native, f"load_{language}")(source, defines)

    def candidate(text, exported=False):
        source, parameters = re.search(r'(?s)SOURCE = r"""(.*?)"""', text)[1], re.search(r"PARAMS = (.*)", text)[1]
        plug(source, eval(parameters))
        return execute(with_loaders(text, None) if exported else text)["ModelNew"]

    card.load, card.candidate = load, candidate
    yield card
    COMPILERS[language]._connect.cache_clear()


def execute(source):
    namespace = {}
    exec(source, namespace)
    return namespace


def agree(model, reference, x):
    model.load_state_dict(reference.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model(x), reference(x))


def test_the_signature_decides_each_conversion(card):
    lib, out = card.load(), torch.zeros(7, dtype=torch.float64)
    lib.mixed[1, 1](out, torch.tensor([9.0, 2.5])[1:], True, -7, 3, -(2**40), 0.1, 200)
    assert out.tolist() == [2.5, 1, -7, 3, -(2**40), 0.1, 200]
    copy.deepcopy(lib).mixed[1, 1](out, None, False, numpy.int64(5), 0.1, 1, 2, 3)
    assert out.tolist() == [-1, 0, 5, float(numpy.float32(0.1)), 1, 2, 3]
    assert core.launches == {"mixed": 2} and card.number("modules_loaded").value == 1
    assert set(core.kernels) == {"mixed", "place"} and 0 < core.kernels["mixed"]["registers"] < 64


def test_grids_and_blocks_have_up_to_three_sizes(card):
    lib, out = card.load(), torch.full((3, 2, 4, 5), -1, dtype=torch.int32)
    lib.place[0, 32](out)
    assert out.eq(-1).all() and not core.launches
    lib.place[(2, 1, 3), [5, numpy.int64(4)]](out)
    assert out.eq(100 * torch.arange(3).view(3, 1, 1, 1) + torch.arange(4).view(4, 1)).all()


def test_a_breakdown_sees_each_launch_and_the_size_of_its_block(card):
    lib, out = card.load(), torch.zeros(64, dtype=torch.int32)
    seen = Breakdown("cpu", lambda: None)
    with seen.watching():
        lib.place[1, 64](out)
        lib.place[1, 64](out.view(8, 8) + 1)
    assert (seen.launches, list(seen.own), list(seen.library)) == (3, ["place"], ["aten::add"])
    assert core.kernels["place"]["threads"] == 64


def test_it_follows_the_current_device_and_stream_from_any_thread(card):
    lib, out = card.load(), torch.zeros(1, dtype=torch.int32)
    for card.device in (0, 1, 0):
        out.on = card.device
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lib.place[1, 1], out).result()
        assert card.number("last_stream", ctypes.c_uint64).value == STREAM + card.device
    assert card.number("modules_loaded").value == 2


def test_mistakes_are_named(card):
    lib, out, elsewhere = card.load(), torch.zeros(7, dtype=torch.float64), torch.zeros(1)
    elsewhere.on = -1
    for index, value, message in [
        (1, out, r"argument 2 of mixed\(double\* out, .* of torch.float32, not of torch.float64"),
        (1, elsewhere, "is on cpu, not the current cuda:0"),
        (1, 3, "must be a tensor or None, not int"),
        (3, 2**31, "argument 4 .* 32-bit integer, and was given 2147483648"),
        (3, 1.5, "32-bit integer, and was given 1.5"),
        (4, out, "32-bit float, and was given a Tensor"),
    ]:
        arguments = [out, None, True, 1, 1.0, 1, 1.0, 1]
        arguments[index] = value
        with pytest.raises(TypeError, match=message):
            lib.mixed[1, 1](*arguments)
    with pytest.raises(TypeError, match="takes 8 arguments, and was given 1"):
        lib.mixed[1, 1](out)
    with pytest.raises(TypeError, match=r"lib.place\[grid, block\]"):
        lib.place(out)
    with pytest.raises(AttributeError, match="void absent`; it has mixed, place"):
        lib.absent[1, 1]
    for shape in (4, (4,), (2.5, 32), (1, 0), (-1, 32), ((1, 1, 1, 1), 32), (1, 32, -4), (1, 32, 0, 0)):
        with pytest.raises(ValueError, match=r"expected \[grid, block\]"):
            lib.place[shape]
    assert not core.launches and not out.any()


def test_shared_memory_is_opted_into_up_to_the_cards_limit(card):
    lib, out = card.load(), torch.zeros(1, dtype=torch.int32)
    limit = {"cuda": 227 << 10, "hip": 64 << 10}[card.language]
    for size in (limit, 64, limit):
        lib.place[1, 1, size](out)
    assert core.kernels["place"]["shared_bytes"] == limit
    with pytest.raises(core.CompileError, match=f"over the limit of {limit}"):
        lib.place[1, 1, limit + 1](out)


def test_the_drivers_failure_is_raised(card):
    lib = card.load()
    card.number("next_status").value = 700
    with pytest.raises(RuntimeError, match=r"mock failure \(\w+LaunchKernel returned 700\)"):
        lib.place[1, 1](torch.zeros(1, dtype=torch.int32))
    assert not core.launches


def test_the_languages_example_is_right_when_exported(card):
    language = LANGUAGES[card.language]
    assert "device_agents.native import" not in with_loaders(language.example, None)
    model = card.candidate(language.example, exported=True)(1100)
    agree(model, execute(language.example_task)["Model"](1100), torch.randn(3, 1100))
    assert not core.launches


@pytest.mark.parametrize(
    ("parameters", "amd"), [('"THREADS": 256, "VECTOR": 4', "gfx942"), ('"THREADS": 64, "VECTOR": 2', "gfx1100")]
)
def test_the_softmax_is_right(card, parameters, amd):
    text = (EXAMPLES / f"kernels/scaled_softmax_{card.language}.py").read_text()
    card.architecture = amd
    model = card.candidate(text.replace('"THREADS": 256, "VECTOR": 4', parameters))
    reference = runpy.run_path(EXAMPLES / "scaled_softmax.py")["Model"]
    for features in (1, 37, 2048, 14_000, 20_000):
        agree(model(features, 0.7), reference(features, 0.7), 10 * torch.randn(3, features))
    agree(model(64, 0.7), reference(64, 0.7), torch.randn(129)[1:].view(2, 64))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
def test_with_no_card_the_loaders_say_so():
    for load in (native.load_cuda, native.load_hip):
        with pytest.raises(RuntimeError, match="needs a card"):
            load(KERNELS)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no NVIDIA or AMD card")
def test_on_a_real_card(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELFARM_CACHE", str(tmp_path))
    language = "hip" if torch.version.hip else "cuda"
    model = runpy.run_path(EXAMPLES / f"kernels/scaled_softmax_{language}.py")["ModelNew"]
    reference = runpy.run_path(EXAMPLES / "scaled_softmax.py")["Model"]
    for features in (37, 2048, 14_000, 20_000):  # 14,000 needs more shared memory than is given without asking
        with torch.cuda.stream(torch.cuda.Stream()):
            agree(model(features, 0.7).cuda(), reference(features, 0.7).cuda(), torch.randn(99, features).cuda())
    source = 'extern "C" __global__ void widen(const __half* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }'
    x, y = torch.randn(64).half().cuda(), torch.zeros(64).cuda()
    launch = getattr(native, f"load_{language}")(source).widen[1, 64]
    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(launch, x, y).result()
    assert y.equal(x.float())
