"""Read a traced model into the graph. An operator with no template, or with unusual arguments, stays a call."""

import dataclasses
import inspect
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from device_agents.inductor.capture import NoSeedError
from device_agents.inductor.wrapper import tensor_literal
from device_agents.starters import pointwise, reductions, structured
from device_agents.starters.graph import Argument, Call, Node, Scan, apply, call, view

_OPERATORS = pointwise.OPERATORS | reductions.OPERATORS | structured.OPERATORS
_RESHAPES = {
    "view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze", "clone", "detach", "alias",
    "lift_fresh_copy", "contiguous", "expand", "slice", "select", "repeat", "_to_copy",
}  # fmt: skip
# A quotient that is one rounding short of a whole number changes what these give.
_STEPS = {
    "floor",
    "ceil",
    "round",
    "trunc",
    "frac",
    "remainder",
    "fmod",
    "eq",
    "ne",
    "ge",
    "gt",
    "le",
    "lt",
    "bucketize",
}
_MOST_OPERATORS = 5000


def lower(module: fx.GraphModule, names: Sequence[str], inputs: int) -> list[Node]:
    """The outputs. `names` are for the arguments, of which the first `inputs` are not weights. Raises NoSeedError."""
    if (count := len(module.graph.nodes)) > _MOST_OPERATORS:
        raise NoSeedError(f"its graph has {count:,} nodes, and the limit for a starter is {_MOST_OPERATORS:,}")
    values: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        example = node.meta.get("val")
        if node.op == "placeholder":
            values[node] = Argument(
                (), tuple(example.shape), names[len(values)], len(values) >= inputs, dtype=example.dtype
            )
        elif node.op == "get_attr":
            values[node] = _literal(operator.attrgetter(str(node.target))(module))
        elif node.op == "output":
            return [values[each] for each in node.args[0]]
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif isinstance(node.target, torch._ops.OpOverload):
            values[node] = _operator(node, values)
        else:
            raise NoSeedError(f"no starter knows {node.target}")
    raise NoSeedError("forward() returns nothing")


def _literal(tensor: torch.Tensor) -> Node:
    return call(tensor_literal(tensor.contiguous(), "device"), tensor.shape, dtype=tensor.dtype)


def _operator(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    target: Any = node.target
    name, example = target.overloadpacket.__name__, node.meta.get("val")
    if "as_strided" in name or target._schema.is_mutable:
        raise NoSeedError(f"no starter allows {name}, which changes a tensor or depends on where it lies in memory")
    if not all(
        isinstance(each, torch.Tensor) and all(type(n) is int for n in each.shape)
        for each in tree_leaves(example)
        if each is not None
    ):
        raise NoSeedError(f"no starter allows {name}, which gives a number or a shape that depends on the data")
    args: Any = fx.node.map_arg(node.args, values.__getitem__)
    named: Any = fx.node.map_arg(node.kwargs, values.__getitem__)
    several = isinstance(example, tuple | list)
    examples = list(example) if several else [example]  # type: ignore[arg-type]
    found = _with_templates(node, name, args, named, examples[0], values) if target.namespace == "aten" else None
    found = list(found) if isinstance(found, tuple) else [found]
    whole = _library_call(target, args, named, None if several else example)
    results = [
        view(ours, *each.shape) if ours is not None and each is not None and ours.dtype == each.dtype
        else _item(whole, at, each) if several else whole
        for at, (each, ours) in enumerate(zip(examples, [*found, *[None] * len(examples)], strict=False))
    ]  # fmt: skip
    return results if several else results[0]


def _with_templates(node: fx.Node, name: str, args: Any, named: Any, example: Any, values: dict[fx.Node, Any]) -> Any:
    operands = [each for each in tree_leaves((list(args), dict(named))) if isinstance(each, Node)]
    if not operands or not isinstance(example, torch.Tensor) or not example.numel():
        return None
    if name == "clone" and named.get("memory_format") == torch.contiguous_format and isinstance(operands[0].root, Call):
        return Call(tuple(operands), operands[0].shape, "{0}.contiguous()", aliases=True, dtype=example.dtype)
    if name in _RESHAPES:
        return operands[0] if (operands[0].size, operands[0].dtype) == (example.numel(), example.dtype) else None
    takes = {torch.float32, torch.bool} if name in ("mul", "where", "masked_fill") else {torch.float32}
    quantities = operands[:1] if name == "nll_loss_forward" else operands
    if all(each.constant for each in operands) or any(each.dtype not in takes or not each.size for each in quantities):
        return None
    if any(isinstance(each, complex) for each in args) or (example.dtype != torch.float32 and "arg" not in name):
        return None
    if name == "div" and not named and _meets_a_step(node):
        return apply("div", *args)
    if name == "flip":
        return _reversed_scan(node, values)
    if name in structured.WINDOWS:
        return structured.WINDOWS[name](*args, **named, shape=tuple(example.shape))
    rule = _OPERATORS.get(getattr(node.target, "__name__", "")) or _OPERATORS.get(name)
    if name == "mul" and any(each.dtype == torch.bool for each in operands) and len(operands) < 2:
        return None
    try:
        inspect.signature(rule).bind(*args, **named)  # type: ignore[arg-type]
    except TypeError:  # there is no rule, or none for this overload
        return None
    return rule and rule(*args, **named)


def _meets_a_step(quotient: fx.Node) -> bool:
    """Whether it reaches a rounding, a comparison or a cast to integers, by way of elementwise operators."""
    seen, waiting = set(), [*quotient.users]
    while waiting:
        user = waiting.pop()
        name = getattr(getattr(user.target, "overloadpacket", None), "__name__", "")
        if name in _STEPS or (name == "_to_copy" and not user.meta["val"].is_floating_point()):
            return True
        if user not in seen and (name in pointwise.OPERATORS or name in _RESHAPES):
            seen.add(user)
            waiting += user.users
    return False


def _reversed_scan(flip: Any, values: dict[fx.Node, Any]) -> Node | None:
    """A scan between two flips of its own dimension."""
    inner, dims = flip.args
    scan = values[inner]
    if not isinstance(scan, Scan) or "cum" not in str(inner.target) or inner.args[0].target is not flip.target:
        return None
    source, first_dims = inner.args[0].args
    if len({dim % len(scan.shape) for dim in (*dims, *first_dims, inner.args[1])}) > 1 or not (dims and first_dims):
        return None
    return dataclasses.replace(scan, args=(values[source],), reverse=True)


def _item(whole: Call, at: int, example: Any) -> Node | None:
    if not isinstance(example, torch.Tensor):
        return None
    return Call((whole,), tuple(example.shape), f"{{0}}[{at}]", whole.aliases, dtype=example.dtype)


def _library_call(target: Any, args: Any, named: Any, example: Any) -> Call:
    operands: list[Node] = []

    def text(value: Any) -> str:
        if isinstance(value, Node):
            operands.append(value)
            return f"{{{len(operands) - 1}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, torch.device):
            return "device"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        return repr(value).replace("{", "{{").replace("}", "}}")

    listed = ", ".join([*map(text, args), *(f"{key}={text(value)}" for key, value in named.items())])
    function = f"torch.ops.{target}"
    if target.overloadpacket.__name__ in ("view", "_unsafe_view") and target._overloadname == "default":
        function = "torch.reshape"  # strides here are not those of the trace
    aliases = any(each.alias_info for each in target._schema.returns) or function == "torch.reshape"
    shape, dtype = (tuple(example.shape), example.dtype) if isinstance(example, torch.Tensor) else ((), torch.float32)
    return Call(tuple(operands), shape, f"{function}({listed})", aliases, dtype=dtype)
