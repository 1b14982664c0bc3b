"""Seeded random geometry, graphs and parameters, with AddressSanitizer's help where the judge confirms."""

import random

import pytest
import torch

from device_agents.judge.judge import Judge
from device_agents.records import Candidate, Depth, Job, Task
from mutators.parameters import mutate_parameters
from tests.starters.models import Drawn, run, task
from tests.starters.test_families import FAMILIES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def window(rng, rank, channels):
    def each(*values):
        return tuple(rng.choice(values) for _ in range(rank))

    kernel, stride, dilation = each(1, 2, 3, 3, 5), each(1, 1, 2, 3, 4), each(1, 1, 2)
    kind = rng.choice(["Conv", "Conv", "ConvTranspose", "Winograd", "MaxPool", "AvgPool"])
    if kind == "Winograd":
        kernel, stride = each(1, 2, 3, 3, 5, 6, 9), each(1, 1, 1, 2, 3)
        return f"nn.Conv{rank}d({channels}, {rng.randint(20, 40)}, {kernel}, {stride}, {each(0, 1, 3)})"
    if "Pool" in kind:
        padding, ceil = tuple(rng.randint(0, k // 2) for k in kernel), rng.random() < 0.5
        more = f"{dilation}, ceil_mode={ceil}" if kind == "MaxPool" else f"{ceil}, {rng.random() < 0.5}"
        return f"nn.{kind}{rank}d({kernel}, {stride}, {padding}, {more})"
    groups = rng.choice([1, 1, 2, channels])
    more = f", output_padding={tuple(rng.randrange(s) for s in stride)}" * (kind != "Conv")
    sizes = f"{channels}, {groups * rng.randint(1, 9 if groups < 3 else 2)}, {kernel}, {stride}, {each(0, 1, 2, 4)}"
    return f"nn.{kind}{rank}d({sizes}, dilation={dilation}, groups={groups}{more})"


def windows(rng):
    rank, channels = rng.randint(1, 3), rng.choice([2, 6, 24])
    sizes = [rng.choice([1, 5, 9, 16, 23, 40] + [131, 3001] * (rank == 1)) for _ in range(rank)]
    layers = {f"w{at}": window(rng, rank, channels) for at in range(6)}
    return [f"{name}(x)" for name in layers], {"x": f"torch.randn({rng.randint(1, 3)}, {channels}, *{sizes})"}, layers


def sweeps(rng):
    shape = [rng.choice([1, 2, 3, 6, 17, 32, 70]) for _ in range(4)]
    operands = {name: f"torch.randn({[rng.choice([1, size]) for size in shape]})" for name in "ab"}
    steps = [
        "({} * a)", "(b - {})", "{}.tanh()", "{}.softmax(D)", "{}.sum(D, True)", "{}.amax((D, E), True)", "({} + x)",
        "{}.mean((D, E), True)", "{}.cumsum(D)", "{}.logsumexp(D, True)", "{}.var(D, False, True)",
        "{}.transpose(D, E).exp().transpose(D, E).log1p()", "{}.flatten(1).log_softmax(1).amax(0).sum().add(x)",
    ]  # fmt: skip
    expressions = []
    for _ in range(4):
        text, (first, second) = "x", rng.sample(range(4), 2)
        for step in rng.choices(steps, k=4):
            text = (
                step.format(text)
                .replace("D", str(rng.choice([first] * 3 + [(second + 1) % 4 if "E" not in step else first])))
                .replace("E", str(second))
            )
        expressions.append(text)
    return expressions, {"x": f"torch.randn({shape})", **operands}, {}


def products(rng):
    m, n, k = (rng.choice([1, 2, 7, 16, 65, 130, 600]) for _ in range(3))
    expressions = [
        "a(x).sigmoid()",
        f"(x @ y).triu({rng.randint(-70, 70)})",
        "y.mT @ x.mT",
        "a(x).sum(1)",
        "(x @ y).sum(2)",
    ]
    expressions.append(
        f"F.scaled_dot_product_attention(x[None], *[y.mT[None].contiguous() / 9] * 2, is_causal={rng.random() < 0.5})"
    )
    return (
        expressions,
        {"x": f"torch.randn(2, {m}, {k})", "y": f"torch.randn(2, {k}, {n})"},
        {"a": f"nn.Linear({k}, {n})"},
    )


def runs(expression, inputs, layers):
    namespace = run(task([expression], inputs, layers))
    try:
        return bool(namespace["Model"]()(*namespace["get_inputs"]())[0].numel())
    except RuntimeError:
        return False


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("make", [windows, sweeps, products])
def test_a_random_task_is_right_at_a_random_point(make, seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 2:
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    expressions, inputs, layers = make(rng)
    with torch.no_grad():
        drawn = Drawn([each for each in expressions if runs(each, inputs, layers)], inputs, layers)
    source = rng.choice(drawn.sources[:1] * 2 + drawn.sources)
    moved = mutate_parameters(source, rng, "random")
    drawn.check(drawn.build(moved[1] if moved else source))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "elementwise"])
def test_the_judge_confirms_a_family(family, cache_folder):
    source = task(*FAMILIES[family])
    judge, subject = Judge(cache_folder), Task(family, source)
    try:
        starter = judge.starters(subject)["seeds"][0][1]
        verdict = judge.evaluate(Job(subject, Candidate(starter), Depth.CONFIRM, baselines=("eager",)))
    finally:
        judge.close()
    assert verdict.accepted, verdict.message
