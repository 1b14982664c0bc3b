"""A layer to train through. Search both of its passes into one folder, and export them as one operator:

kernelfarm run training.py --out runs/training --time 2m
kernelfarm run training.py --out runs/training --time 2m --backward
kernelfarm export runs/training -o gated_norm.py
"""

import torch
from torch import nn

rows = 128
width = 256


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.gain
        return y * torch.sigmoid(y)


def get_inputs():
    return [torch.randn(rows, width)]


def get_init_inputs():
    return [width]
