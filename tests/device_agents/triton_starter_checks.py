"""Run starters in Triton's interpreter, against PyTorch in float64. That patches the process, so this is a script.

Its arguments are a folder for the candidates, a mode, and the names of cases. Mode "start" leaves the starters as they
are, "long" gives them 64-bit offsets, and "moved" takes them to a random point of their spaces.
"""

import copy
import importlib.util
import random
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from device_agents import triton_offline
from device_agents.starters.triton import kernel
from mutators.parameters import mutate_parameters
from tests.device_agents.triton_starter_cases import SMALL, sources


def load(path, source):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def trials(inputs):
    for scale in (1, 100, 0.001):
        yield [x * scale if x.is_floating_point() else x for x in inputs]
    spoilt = inputs[0].clone()
    spoilt.view(-1)[spoilt.numel() // 3] = torch.nan
    yield [spoilt, *inputs[1:]]


def compare(new, model, inputs):
    """To the judge's tolerance: ten times PyTorch's own error, or 1e-5 of the output's scale."""
    known = len(triton_offline.launches())
    ours = new(*inputs)
    assert len(triton_offline.launches()) > known, "no kernel ran"
    exact = copy.deepcopy(model).double()(*[x.double() if x.is_floating_point() else x for x in inputs])
    for got, usual, wanted in zip(*map(tree_leaves, (ours, model(*inputs), exact)), strict=True):
        assert got.dtype == usual.dtype
        error, scale = (float(each.nan_to_num(0, 0, 0).abs().max()) for each in (usual - wanted, wanted))
        allowed = max(10 * error, 1e-5 * scale)
        torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=allowed, equal_nan=True)


def main(folder, mode, *names):
    if mode == "long":
        kernel._LARGEST_INT32_INDEX = 0
    found = {name: sources(SMALL[name].source) for name in names}
    triton_offline.interpret()
    for at, (name, starters) in enumerate(found.items()):
        assert any(SMALL[name].family in note.split(", ") for note in starters), name
        torch.manual_seed(0)
        task = load(Path(folder, f"task_{at}.py"), SMALL[name].source)
        model, inputs = task.Model().eval(), task.get_inputs()
        for way, (note, source) in enumerate(starters.items()):
            print(name, note, sep=": ", flush=True)
            if mode == "moved":
                source = (mutate_parameters(source, random.Random(at), "random") or (note, source))[1]
            new = load(Path(folder, f"starter_{at}_{way}.py"), source).ModelNew().eval()
            new.load_state_dict(model.state_dict())
            # PyTorch's attention does not treat NaN alike in float32 and float64.
            for each in list(trials(inputs))[: 1 if mode != "start" else -1 if "library attention" in note else None]:
                compare(new, model, each)


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
