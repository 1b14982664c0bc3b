import torch


def forward_fn(x, slope):
    return torch.where(x > 0, x, x * slope)


class Model(torch.nn.Module):
    def __init__(self, features: int = 64, start: float = 0.25):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.full((features,), start))

    def forward(self, x, fn=forward_fn):
        return fn(x, self.slope)


def get_inputs(batch_size: int = 8, features: int = 64):
    return [torch.randn(batch_size, features)]


input_names = ["x"]
