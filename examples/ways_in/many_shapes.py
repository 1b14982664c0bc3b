"""A gated activation that serves short batches most of the time, and long ones now and then."""

import torch

INSTRUCTIONS = "The number of rows is the number of tokens in flight, so it can be anything. The width never changes."

rows = 16
width = 384

WORKLOADS = [
    {"sizes": {"rows": 16}, "weight": 3},
    {"sizes": {"rows": 256}, "weight": 1},
    {"sizes": {"rows": 77}, "held_back": True},
]


class Model(torch.nn.Module):
    def forward(self, x, gate):
        return x * torch.tanh(gate) * torch.sigmoid(x + gate)


def get_inputs():
    return [torch.randn(rows, width), torch.randn(rows, width)]


def get_init_inputs():
    return []
