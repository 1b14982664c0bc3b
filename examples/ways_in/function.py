"""A faster drop-in for a function: python function.py"""

import torch

import evolve


def soft_clip(x, limit):
    y = x / limit
    return limit * y / (1 + y * y + 0.25 * y**4).sqrt().sqrt() + 0.01 * x


x = torch.randn(256, 1024)
fast = evolve.optimize(soft_clip, (x, 3.0), budget=3)

torch.testing.assert_close(fast(x, 3.0), soft_clip(x, 3.0))
torch.testing.assert_close(fast(x[:7], 2.0), soft_clip(x[:7], 2.0))  # any other call runs the original
print(fast.kernelfarm)
