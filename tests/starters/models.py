"""Build a task from expressions, draw its starters, and hold them to PyTorch in float64."""

import copy
import textwrap

import torch

from device_agents.judge.variants import random_weights
from device_agents.starters import starters


def task(expressions, inputs, layers=None):
    """Each of `expressions` is an output. `inputs` and `layers` give an expression for each name."""
    layers = layers or {}
    made = "".join(f"\n        self.{name} = {text}" for name, text in layers.items())
    named = "".join(f"\n        {name} = self.{name}" for name in layers)
    return textwrap.dedent("""\
        import torch
        import torch.nn as nn
        import torch.nn.functional as F

        class Model(nn.Module):
            def __init__(self):
                super().__init__(){made}

            def forward(self, {names}):{named}
                return [{outputs}]

        def get_inputs():
            return [{inputs}]

        def get_init_inputs():
            return []
        """).format(
        made=made,
        named=named,
        names=", ".join(inputs),
        outputs=", ".join(expressions),
        inputs=", ".join(inputs.values()),
    )


def run(source):
    namespace = {"__name__": "candidate"}
    exec(source, namespace)
    return namespace


class Drawn:
    def __init__(self, expressions, inputs, layers=None):
        torch.manual_seed(0)
        self.expressions, self.source = expressions, task(expressions, inputs, layers)
        namespace = run(self.source)
        self.model, self.inputs = namespace["Model"]().eval(), namespace["get_inputs"]()
        self.model.load_state_dict(random_weights(self.model, keep_signs=False))
        self.found = starters(self.source, self.model, self.inputs, "cpu")
        self.notes, self.sources = zip(*self.found, strict=True) if self.found else ((), ())

    def build(self, source):
        built = run(source)["ModelNew"]().eval()
        built.load_state_dict(self.model.state_dict())
        return built

    @torch.no_grad()
    def check(self, built, inputs=None):
        """The judge's tolerance, with NaN and infinity where the reference has them."""
        inputs = inputs or self.inputs
        before = [x.clone() for x in inputs]
        exact = copy.deepcopy(self.model).double()(*[x.double() if x.is_floating_point() else x for x in inputs])
        results = zip(self.expressions, built(*inputs), self.model(*inputs), exact, strict=True)
        for expression, ours, eager, truth in results:
            assert (ours.shape, ours.dtype, ours.is_contiguous()) == (eager.shape, eager.dtype, True), expression
            scale = float(truth.double().nan_to_num(0, 0, 0).abs().max())
            tolerance = max(1e-5 * scale, 10 * float((eager.double() - truth.double()).nan_to_num(0, 0, 0).abs().max()))
            torch.testing.assert_close(
                ours.double(), truth.double(), rtol=0, atol=tolerance, equal_nan=True,
                msg=lambda text, expression=expression: f"{expression}: {text}",
            )  # fmt: skip
        torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
