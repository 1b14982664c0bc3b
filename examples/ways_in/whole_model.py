"""A whole model, whose repeated layer is searched once: python whole_model.py"""

import torch
from torch import nn

import evolve


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.rand(width) + 0.5), nn.Parameter(torch.randn(width))

    def forward(self, x):
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.gain + self.shift
        return x + y * torch.sigmoid(y) / (1 + y * y)


model = nn.Sequential(*(Block(512) for _ in range(8)), nn.Linear(512, 4)).eval()
x = torch.randn(512, 512)
fast = evolve.optimize(model, x, parts=1, budget=3)

with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
print(fast.kernelfarm)
