"""Trace a model and have TorchInductor write its code, without building or running that code."""

import contextlib
import copy
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree


class NoSeedError(Exception):
    """TorchInductor has no code for this task that can stand alone. The message says why."""


@dataclass(frozen=True)
class Trace:
    """A model as a pure graph over `arguments`: its tensor inputs, then its `weights`, which are dotted attributes.

    `result` is what `forward` returned, with each tensor replaced by the `Output` that gives its place.
    """

    graph: torch.fx.GraphModule
    arguments: list[torch.Tensor]
    weights: list[str]
    result: Any
    smallest: dict[tuple[int, int], int] = field(
        default_factory=dict
    )  # by input and dimension, where sizes are symbols

    @property
    def inputs(self) -> int:
        return len(self.arguments) - len(self.weights)


@dataclass(frozen=True)
class Output:
    index: int


class _Written(BaseException):
    """Leaves Inductor between writing the code and building it. No handler of ordinary errors may catch it."""


def varying_sizes(inputs: Sequence[Any], others: Sequence[Sequence[Any]]) -> dict[tuple[int, int], int]:
    """The least size of each dimension that differs among these sets of inputs, by tensor and dimension."""
    ours, *theirs = (
        [leaf.shape for leaf in pytree.tree_leaves(each) if isinstance(leaf, torch.Tensor)]
        for each in (inputs, *others)
    )
    alike = [ours, *(each for each in theirs if [*map(len, each)] == [*map(len, ours)])]
    sizes = {(at, dim): {each[at][dim] for each in alike} for at, shape in enumerate(ours) for dim in range(len(shape))}
    return {(at, dim): min(found) for (at, dim), found in sizes.items() if len(found) > 1 and ours[at][dim] > 1}


def _with_symbols(arguments: list[torch.Tensor], varying: Mapping[tuple[int, int], int]) -> list[torch.Tensor]:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    kinds = (
        [DimDynamic.DYNAMIC if (at, dim) in varying else DimDynamic.STATIC for dim in range(tensor.dim())]
        for at, tensor in enumerate(arguments)
    )
    return [
        mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(dynamic_sizes=sizes))
        for tensor, sizes in zip(arguments, kinds, strict=True)
    ]


def size_conditions(traced: Trace) -> list[str]:
    """What the code that has been written assumes of the sizes that vary, as tests of a list named `tensors`."""
    from torch.fx.experimental.symbolic_shapes import SymExprPrinter

    sizes: dict[str, Any] = {
        f"tensors[{at}].shape[{dim}]": traced.arguments[at].shape[dim] for at, dim in traced.smallest
    }
    nodes = {text: size.node for text, size in sizes.items() if isinstance(size, torch.SymInt)}
    names = {str(node._expr): text for text, node in nodes.items()}
    guards = [guard.expr for node in [*nodes.values()][:1] for guard in node.shape_env.guards]
    tests = [f"{text} == {size}" for text, size in sizes.items() if text not in nodes]
    tests += [f"{text} == {SymExprPrinter().doprint(node.expr)}" for text, node in nodes.items()]
    tests += [f"({SymExprPrinter().doprint(guard)})" for guard in guards]
    if unknown := {word for test in tests for word in re.findall(r"\b[suz]f?\d+\b", test)} - names.keys():
        raise NoSeedError(f"TorchInductor's code depends on {', '.join(unknown)}, which no input gives")
    tests = [re.sub(r"\bs\d+\b", lambda found: names[found[0]], test) for test in tests]
    # Inductor takes a symbol to be 2 or more. Where a workload has 1, the judge checks the code on it.
    least = [f"{text} >= {min(max(size, 1), 2)}" for text, size in zip(sizes, traced.smallest.values(), strict=True)]
    return [*dict.fromkeys([*least, *(test for test in tests if len(set(test.split(" == "))) > 1 or "==" not in test)])]


def trace(model: torch.nn.Module, inputs: Sequence[Any], varying: Mapping[tuple[int, int], int] = {}) -> Trace:
    """Raises `NoSeedError` if `forward` is not one graph."""
    weights = _weights(model)
    leaves, structure = pytree.tree_flatten(tuple(inputs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    arguments = [
        tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in (*tensors, *weights.values())
    ]
    results = []

    def pure(*values: torch.Tensor) -> list[torch.Tensor]:
        # Inductor removes these clones unless the model writes to an input or returns one.
        fresh = (value.clone() for value in values)
        given = [next(fresh) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        state = dict(zip(weights, values[len(tensors) :], strict=True))
        result = torch.func.functional_call(model, state, pytree.tree_unflatten(given, structure))
        outputs: list[torch.Tensor] = []

        def place(tensor: torch.Tensor) -> Output:
            outputs.append(tensor.clone())
            return Output(len(outputs) - 1)

        results.append(pytree.tree_map_only(torch.Tensor, place, result))
        return outputs

    with _explained("PyTorch cannot trace forward() as one graph"):
        arguments = _with_symbols(arguments, varying) if varying else arguments
        graph = make_fx(pure, tracing_mode="symbolic" if varying else "fake", _allow_non_fake_inputs=True)(*arguments)
    return Trace(graph, arguments, list(weights), results[0], dict(varying))


def without_mutation(traced: Trace) -> torch.fx.GraphModule:
    """The graph with no operator that works in place, and an example of each value under `meta["val"]`."""
    with _explained("PyTorch cannot trace forward() as one graph"):
        pure = torch.func.functionalize(traced.graph)
        return make_fx(pure, tracing_mode="fake", _allow_non_fake_inputs=True)(*traced.arguments)


def generate(traced: Trace, options: Mapping[str, Any]) -> tuple[str, dict[str, torch.Tensor]]:
    """Inductor's wrapper module as text, and the constant tensors that it names."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    def leave(code: str) -> None:
        raise _Written(code, dict(V.graph.constants))

    settings = {
        "fx_graph_cache": False,
        "graph_partition": False,
        "size_asserts": False,
        "alignment_asserts": False,
        "cpp.dynamic_threads": True,
        "cpp.threads": max(2, torch.get_num_threads()),  # with one, no loop would be parallel
        "cpp.vec_isa_ok": True,  # otherwise it builds and runs a probe for each instruction set
        "triton.unique_kernel_names": True,
        "triton.mix_order_reduction": False,
        **options,
    }
    graph = copy.deepcopy(traced.graph)
    for name, constant in dict(graph.named_buffers()).items():  # as buffers, constants would become arguments
        delattr(graph, name)
        setattr(graph, name, constant)
    known = config.get_config_copy()
    previous, GraphLowering.save_output_code = GraphLowering.save_output_code, leave
    try:
        with (
            _explained("TorchInductor cannot compile this task"),
            config.patch({name: value for name, value in settings.items() if name in known}),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            compile_fx(graph, traced.arguments)
    except _Written as written:
        return written.args[0], written.args[1]
    finally:
        GraphLowering.save_output_code = previous
    raise NoSeedError("TorchInductor wrote no code: forward() computes nothing")


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for prefix, module in model.named_modules():
        plain = {name: value for name, value in vars(module).items() if isinstance(value, torch.Tensor)}
        found |= {f"{prefix}.{name}".lstrip("."): value for name, value in plain.items()}
    return found


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # torch logs a traceback for what it then raises
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        raise NoSeedError(f"{what}: {type(error).__name__}: {cause}") from error
    finally:
        logging.disable(level)
