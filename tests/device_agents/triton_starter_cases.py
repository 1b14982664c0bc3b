"""Small tasks of odd sizes for each family of Triton starters, and a few whose tensors pass 2**31 elements."""

import re
from typing import NamedTuple

import torch

from device_agents.starters import starters

_TASK = """\
import torch
import torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = {layer}
    def forward(self, {names}):
        return {result}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return []
"""


class Case(NamedTuple):
    family: str  # that one of its starters must use
    source: str


def case(family, result, *inputs, layer="None"):
    """An input is a shape, or an expression. They are named x, y and z."""
    made = ", ".join(each if isinstance(each, str) else f"torch.randn{each}" for each in inputs)
    return Case(family, _TASK.format(layer=layer, names=", ".join("xyz"[: len(inputs)]), result=result, inputs=made))


def layered(family, layer, shape, result="self.layer(x).relu()"):
    return case(family, result, shape, layer=f"nn.{layer}")


def sources(source, device="cpu"):
    """Its starters by their notes, as a card would get them. On "meta", the tensors take no memory."""
    task = {"__name__": "task"}
    exec(source, task)
    with torch.device(device):
        model, inputs = task["Model"]().eval(), task["get_inputs"]()
    found = starters(source, model, inputs, "cuda")
    return {note: re.sub(rf"'{device}'\),$", "'cuda'),", text, flags=re.M) for note, text in found}


ATTEND = "F.scaled_dot_product_attention"
FUSED = "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"  # on "meta", the other is taken apart

ONE_OF_EACH = {
    "linear": layered("matmul", "Linear(37, 70)", (67, 37), "F.gelu(self.layer(x))"),
    "convolution": layered("convolution", "Conv2d(6, 10, (3, 2), (2, 1), (1, 0), (1, 2), 2)", (3, 6, 9, 8)),
    "transposed": layered("convolution", "ConvTranspose2d(3, 5, 3, (2, 1), 1, (1, 0))", (2, 3, 5, 4)),
    "depthwise": layered("depthwise", "Conv2d(3, 6, 3, 2, 1, groups=3)", (2, 3, 9, 11)),
    "max pool": case("pool", "F.max_pool2d(x, 3, 2, 1, ceil_mode=True) * 2", (2, 3, 10, 7)),
    "attention": case("attention", f"{ATTEND}(x, y, z, is_causal=True) + 1", *[(1, 2, 70, 24)] * 3),
    "transpose": case("transpose", "x.transpose(1, 2).contiguous()", (2, 67, 35)),
    "functions": case("elementwise", "x.tanh(), F.elu(x), x.abs().log1p(), x * y", (5, 77), "torch.rand(77) > 0.5"),
    "softmax": case("reduction", "x.softmax(1), x.amin(1)", (7, 45)),
    "long columns": case("reduction", "x.log_softmax(1)", (2, 301, 5)),
    "long norm": layered("reduction", "GroupNorm(1, 3)", (2, 3, 5501), "self.layer(x)"),
    "long scan": case("scan", "x.flip(1).cumsum(1).flip(1)", (2, 16411)),
}

OTHERS = {
    "batched": case("matmul", "(x @ y.mT).tanh() * z", (3, 33, 19), (3, 70, 19), (3, 1, 70)),
    "both transposed": case("matmul", "x.T @ y.T + 1", (19, 33), (21, 19)),
    "transpose kept": case("transpose", "(t := x.T) @ y, t * 2", (19, 33), (19, 5)),
    "many tiles": case("matmul", "x @ y", (600, 3), (3, 130)),
    "upper": case("matmul", "(x @ y).triu(1) + 1", (131, 20), (20, 140)),
    "band": case("matmul", "(x @ y).triu(-64).tril(-1)", (200, 20), (20, 140)),
    "deep": case("split matmul", "(x @ y + 1).softmax(2)", (2, 5, 4201), (2, 4201, 7)),
    "product kept": case("matmul", "(p := x @ y), (q := p + 1), q.amax(1)", (9, 5), (5, 7)),
    "sum of a product": layered("reduction", "Linear(37, 70)", (9, 37), "self.layer(x).sum(1)"),
    "1-D": layered("convolution", "Conv1d(32, 70, 5, 3, 4, 2)", (2, 32, 41)),
    "3-D": layered("convolution", "Conv3d(2, 3, (2, 3, 1), padding=(1, 0, 1))", (2, 2, 4, 5, 3)),
    "pointwise": layered("convolution", "Conv2d(16, 4, 1)", (3, 16, 1, 1)),
    "residual": layered("convolution", "Conv2d(4, 4, 3, padding=1)", (3, 4, 5, 5), "self.layer(x) + x"),
    "regrouped": case("convolution", "self.layer(x).view(3, 4, 5) * y", (4, 2, 5), (4, 1), layer="nn.Conv1d(2, 3, 1)"),
    "cropped": layered("convolution", "ConvTranspose1d(3, 4, 2, padding=3)", (2, 3, 19)),
    "dilated phases": layered("convolution", "ConvTranspose2d(4, 6, (3, 4), (4, 3), 2, 1, 2, True, 2)", (2, 4, 5, 4)),
    "empty phases": layered("convolution", "ConvTranspose3d(16, 2, 2, (3, 2, 1))", (1, 16, 2, 3, 3)),
    "pooled": layered("convolution", "ConvTranspose2d(3, 4, 3, 2, 1)", (2, 3, 9, 9), "F.avg_pool2d(self.layer(x), 4)"),
    "depthwise transposed": layered("depthwise", "ConvTranspose2d(3, 3, 3, 2, 2, groups=3)", (2, 3, 5, 6)),
    "depthwise wide": layered("depthwise", "Conv3d(2, 2, (2, 5, 7), padding=2, groups=2)", (1, 2, 3, 6, 9)),
    "average pool": case("pool", "F.avg_pool3d(x, 3, 2, 1, count_include_pad=False)", (2, 2, 5, 6, 7)),
    "dilated pool": case("pool", "F.max_pool1d(x, 4, 1, 2, 3)", (2, 3, 301)),
    "cross attention": case("attention", f"{ATTEND}(x, y, z)", (2, 1, 9, 130), *[(2, 1, 41, 130)] * 2),
    "wide head": case("library attention", f"{ATTEND}(x, y, z).relu()", *[(1, 2, 9, 300)] * 3),
    "layer norm": layered("reduction", "LayerNorm(2051)", (3, 2051), "self.layer(x)"),
    "long softmax": case("reduction", "x.softmax(1)", (2, 16411)),
    "short columns": case("reduction", "x / x.norm(dim=1, keepdim=True) + y", (3, 5, 7, 3), (5, 7, 1)),
    "argmax": case("reduction", "x.argmax(1), x.argmin(2)", (3, 300, 7)),
    "loss": case("reduction", "F.mse_loss(x, y)", (96, 257), (96, 257)),
    "cross entropy": case("reduction", "F.cross_entropy(x, y)", (9, 13), "torch.randint(13, (9,))"),
    "masked scan": case("scan", "(x * y).cumsum(1)", (5, 77), "torch.rand(5, 77) > 0.5"),
    "column product": case("scan", "(1 + x.tanh() / 64).cumprod(0)", (301, 5)),
    "scan of one": case("elementwise", "(x + 1).cumsum(1)", (3, 1, 5)),
    "constants": case("elementwise", "x.masked_fill(y, -torch.inf), x.clamp(1e-40)", (5, 7), "torch.rand(7) > 0.5"),
}

SMALL = ONE_OF_EACH | OTHERS

HUGE = {
    "linear": layered("matmul", "Linear(64, 65536)", (40000, 64)),
    "convolution": layered("convolution", "Conv2d(64, 160, 3, padding=1)", (16, 64, 1024, 1024)),
    "transposed": layered("convolution", "ConvTranspose3d(32, 32, 3, 2, 1)", (1, 32, 256, 256, 256)),
    "depthwise": layered("depthwise", "Conv2d(128, 128, 3, groups=128)", (80, 128, 512, 512)),
    "attention": case("attention", f"{FUSED}(x, y, z, is_causal=True)[0]", *[(64, 64, 4608, 128)] * 3),
    "transpose": case("transpose", "x.T.contiguous()", (65536, 40001)),
    "elementwise": case("elementwise", "x.tanh()", (8192, 393216)),
    "rows": case("reduction", "x.softmax(1)", (8192, 393216)),
    "columns": case("reduction", "x.amax(1)", (160, 4096, 4095)),
    "scan": case("scan", "x.cumsum(1)", (80000, 32768)),
}
