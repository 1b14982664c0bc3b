"""Put real models through `evolve.optimize` with no key, then time each beside eager and torch.compile.

Needs `pip install transformers`, and downloads the weights. The timing is a plain loop, on inputs that the search
did not see.
"""

import argparse
import copy
import math
import statistics
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import evolve

TOKENS, IMAGES = 64, 4


def smollm():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    return model, lambda: {"input_ids": torch.randint(model.config.vocab_size, (1, TOKENS)), "use_cache": False}


class BasicBlock(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.conv1, self.bn1 = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        narrowing = [nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*narrowing) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """With timm's names for its weights. timm itself needs a torchvision that was built for this very PyTorch."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.maxpool, self.fc = nn.MaxPool2d(3, 2, 1), nn.Linear(512, 1000)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(max(width // 2, 64), width), BasicBlock(width, width))
            for width in (64, 128, 256, 512)
        )

    def forward(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def resnet():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    (model := ResNet18()).load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model, lambda: {"x": torch.randn(IMAGES, 3, 224, 224)}


MODELS = {"SmolLM2-135M-Instruct": smollm, "resnet18.a1_in1k": resnet}


def logits(result):
    return getattr(result, "logits", result)


@torch.no_grad()
def milliseconds(contenders, draw, rounds):
    times = {name: [] for name in contenders}
    for _ in range(3 + rounds):
        inputs = draw()
        for name, model in contenders.items():
            began = time.perf_counter()
            model(**inputs)
            times[name].append(1e3 * (time.perf_counter() - began))
    return {name: statistics.median(each[3:]) for name, each in times.items()}


@torch.no_grad()
def worst_errors(contenders, draw, rounds):
    """Against float64, as a share of the output's scale. On some inputs eager's own is thirty times its usual."""
    exact, errors = copy.deepcopy(contenders["eager"]).double(), dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        inputs = draw()
        truth = logits(
            exact(**tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs))
        )
        for name, model in contenders.items():
            error = (logits(model(**inputs)) - truth).abs().max() / truth.abs().max()
            errors[name] = max(errors[name], float(error.nan_to_num(math.inf)))
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; by default, both")
    parser.add_argument("--time", default="5m", help="for each model's searches")
    parser.add_argument("--parts", type=int, default=4)
    parser.add_argument("--out", type=Path, help="keep the campaigns here")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    print("| Model | Eager ms | `torch.compile` ms | Ours ms | Over eager | Over `torch.compile` |")
    for name in options.models or MODELS:
        model, draw = MODELS[name]()
        out = options.out and options.out / name
        fast = evolve.optimize(model.eval(), draw(), time=options.time, parts=options.parts, out=out)
        contenders = {"eager": model, "compile": torch.compile(model), "ours": fast}
        ms, errors = milliseconds(contenders, draw, options.rounds), worst_errors(contenders, draw, options.rounds)
        ratios = " | ".join(f"{ms[other] / ms['ours']:.2f}x" for other in ("eager", "compile"))
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in ms.values())} | {ratios} |")
        print("Worst errors:", ", ".join(f"{who} {error:.1e}" for who, error in errors.items()))
        print(*fast.kernelfarm.parts, sep="\n", flush=True)
        assert errors["ours"] <= 10 * errors["eager"], "the outputs do not match"


if __name__ == "__main__":
    main()
