"""Write one call of a live module as a task. Its values are not copied, only their spread."""

import copy
import dataclasses
import hashlib
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from device_agents.exported.kernels import plain_tensors
from device_agents.records import Task

_LITERALS = (type(None), bool, int, float, str)
_HEAVY = re.compile(r"linear|mm|matmul|conv|attention|einsum")
_VIEWS = re.compile(r"view|reshape|flatten|transpose|permute|squeeze|detach|alias|dropout|expand|slice|select|^t$|^to$")
_FEW_VALUES = 3
_READS_VALUES = {
    "tolist",
    "numpy",
    "item",
    "equal",
    "allclose",
    "__array__",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}


class NotCapturable(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Captured:
    """`weights` has the dotted name of each that is the module's own, and any other tensor itself."""

    forward: str
    forms: str  # of the inputs and weights. With `forward`, all that decides whether two calls are one task
    heavy: int  # matrix products, convolutions and the like
    operations: int
    spec: pytree.TreeSpec
    leaves: list[Any]  # of the arguments, with `...` for each tensor
    result_spec: pytree.TreeSpec
    result_leaves: list[Any]
    weights: list[str | torch.Tensor]
    constructor: str
    inputs: str
    with_gaps: Sequence[bool] = ()  # the inputs that are slices or broadcasts, which a kernel gets as copies

    @property
    def key(self) -> str:
        return hashlib.sha256((self.forward + self.forms).encode()).hexdigest()[:8]

    def task(self, name: str) -> Task:
        source = (
            f'"""One call of {re.sub(r"[^A-Za-z0-9_]", "", name)}, with random values in the place of its own."""\n\n'
            "import torch\n\naten = torch.ops.aten\n\n\nclass Model(torch.nn.Module):\n"
            f"    def __init__(self):\n        super().__init__()\n{self.constructor}\n{self.forward}\n\n"
            f"def get_inputs():\n    return [\n{self.inputs}    ]\n\n\ndef get_init_inputs():\n    return []\n"
        )
        return Task(f"{name}_{self.key}", source)


def sharing_weights(module: torch.nn.Module) -> Any:
    """A copy whose parameters, buffers and other tensors are the very same."""
    tensors = (*module.parameters(), *module.buffers(), *plain_tensors(module).values())
    return copy.deepcopy(module, {id(each): each for each in tensors})


def copied(nest: Any) -> Any:
    """With new memory for each tensor, and the same strides. One that is given twice is still one."""
    copies: dict[int, torch.Tensor] = {}

    def one(x: Any) -> torch.Tensor:
        if id(x) not in copies:
            fresh = x.detach().new_empty(0)
            copies[id(x)] = fresh.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        return copies[id(x)]

    return pytree.tree_map_only(torch.Tensor, one, nest)


class _WithoutValues(TorchFunctionMode):
    """A value that Python has read would be a constant of the graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS_VALUES:
            raise NotCapturable(f"it reads a tensor's values, with {func.__name__}")
        return func(*args, **(kwargs or {}))


def _attributes(module: torch.nn.Module) -> list[Any]:
    """Equal as long as none has been set to something else, or has grown."""
    values = [each for part in module.modules() for each in (*vars(part).values(), *part._buffers.values())]
    return [x if isinstance(x, _LITERALS) else (id(x), len(x) if isinstance(x, list | dict) else 0) for x in values]


def attribute(module: torch.nn.Module, dotted: str) -> Any:
    return operator.attrgetter(dotted)(module)


def _blanked(leaves: list[Any], what: str) -> list[Any]:
    for leaf in leaves:
        if not isinstance(leaf, (torch.Tensor, *_LITERALS)):
            raise NotCapturable(f"{what} a {type(leaf).__name__}")
    return [... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def filled(blanked: list[Any], tensors: Any) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if leaf is ... else leaf for leaf in blanked]


def capture(module: torch.nn.Module, args: Any, kwargs: Any, training: bool = False) -> Captured:
    """The module is left as it was. Raises NotCapturable."""
    leaves, spec = pytree.tree_flatten((tuple(args), dict(kwargs)))
    blanked = _blanked(leaves, "it is given")
    inputs = [leaf.detach().clone() for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not inputs:
        raise NotCapturable("it is given no tensor")
    others = (*module.buffers(), *plain_tensors(module).values())
    memo: dict[int, Any] = {id(each): each.detach().clone().requires_grad_(each.requires_grad) for each in others}
    twin = copy.deepcopy(module, memo | {id(each): each for each in module.parameters()}).train(training)
    named = [*plain_tensors(twin).items(), *twin.named_buffers(), *twin.named_parameters()]
    names, attributes = {id(each): name for name, each in named}, _attributes(twin)
    watched = [*inputs, *(each for _, each in named)]
    versions, results = [each._version for each in watched], []

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = pytree.tree_unflatten(filled(blanked, tensors), spec)
        with _WithoutValues():
            results.append(pytree.tree_flatten(twin.forward(*args, **kwargs)))
        return [leaf for leaf in results[0][0] if isinstance(leaf, torch.Tensor)]

    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            graph = make_fx(run, pre_dispatch=True)(*inputs)
    except Exception as error:
        raise NotCapturable(
            f"it cannot be traced as one graph: {str(error).strip().partition(chr(10))[0][:200]}"
        ) from None
    if versions != [each._version for each in watched] or attributes != _attributes(twin):
        raise NotCapturable("it changes its inputs or its state")
    given = zip((leaf for leaf in leaves if isinstance(leaf, torch.Tensor)), inputs, strict=True)
    sparse = [theirs.stride() != ours.stride() for theirs, ours in given]
    return dataclasses.replace(_written(graph, inputs, names, spec, blanked, results[0]), with_gaps=sparse)


def _written(
    graph: torch.fx.GraphModule, inputs: list[torch.Tensor], names: dict[int, str], spec: pytree.TreeSpec,
    leaves: list[Any], result: Any,
) -> Captured:  # fmt: skip
    result_leaves = _blanked(result[0], "it returns")
    words: dict[torch.fx.Node, str] = {}
    held: dict[int, tuple[str, torch.Tensor]] = {}
    lines, used = [], []
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            words[node] = f"x{len(words)}"
        elif node.op == "get_attr":
            if not isinstance(tensor := attribute(graph, node.target), torch.Tensor):
                raise NotCapturable("it has control flow")
            words[node] = "self." + held.setdefault(id(tensor), (_weight_name(len(held), tensor, names), tensor))[0]
        elif node.op == "output":
            outputs = [words[each] for each in node.args[0]]
            if not outputs or any(each.op != "call_function" for each in node.args[0]):
                raise NotCapturable("it returns nothing that it has computed")
            lines.append(f"return {', '.join(outputs)}")
        else:
            words[node] = f"t{len(lines)}"
            lines.append(f"{words[node]} = {_call(node, words)}")
            used += [node.target.overloadpacket.__name__] if node.target is not operator.getitem else []
    if all(_VIEWS.search(name) for name in used):
        raise NotCapturable("it computes nothing")
    if len({each.device for each in inputs}) > 1:
        raise NotCapturable("its inputs are on several devices")
    # An operator takes its parameters first, and then its buffers.
    weights = sorted(held.values(), key=lambda pair: not _is_learnt(pair[1]))
    tensors = [*inputs, *(tensor for _, tensor in weights)]
    body = "".join(f"        {line}\n" for line in lines)
    return Captured(
        forward=f"    def forward(self, {', '.join(f'x{at}' for at in range(len(inputs)))}):\n{body}",
        forms=repr([(each.dtype, each.shape, each.stride(), each.device) for each in tensors]),
        heavy=sum(bool(_HEAVY.search(name)) for name in used),
        operations=len(used),
        spec=spec,
        leaves=leaves,
        result_spec=result[1],
        result_leaves=result_leaves,
        weights=[names.get(id(tensor), tensor) for _, tensor in weights],
        constructor="".join(f"        {_declaration(name, tensor)}\n" for name, tensor in weights),
        inputs="".join(f"        {_drawn(each)},\n" for each in inputs),
    )


def _is_learnt(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad


def _weight_name(number: int, tensor: torch.Tensor, names: dict[int, str]) -> str:
    """The judge varies a buffer only if its name says that it is a running statistic."""
    return f"w{number}" + "".join(
        f"_{end}" for end in ("running_mean", "running_var") if names.get(id(tensor), "").endswith(end)
    )


def _declaration(name: str, tensor: torch.Tensor) -> str:
    if _is_learnt(tensor):
        frozen = "" if tensor.is_floating_point() else ", requires_grad=False"
        return f"self.{name} = torch.nn.Parameter({_drawn(tensor)}{frozen})"
    return f"self.register_buffer({name!r}, {_drawn(tensor)})"


def _call(node: torch.fx.Node, words: dict[torch.fx.Node, str]) -> str:
    target: Any = node.target
    if target is operator.getitem:
        return f"{_argument(node.args[0], words)}[{node.args[1]!r}]"
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        raise NotCapturable(f"it calls {getattr(target, '__name__', target)}, which is no operator of PyTorch's own")
    if torch.Tag.nondeterministic_seeded in target.tags and not re.search("dropout|attention|rrelu", str(target)):
        raise NotCapturable("it draws random numbers")
    if torch.Tag.dynamic_output_shape in target.tags and target is not torch.ops.aten.index.Tensor:
        raise NotCapturable(f"the shape of {target}'s result depends on values")
    if target._schema.is_mutable and getattr(node.args[0], "op", "") == "get_attr":
        raise NotCapturable("it changes its inputs or its state")
    given = [_argument(each, words) for each in node.args]
    given += [f"{name}={_argument(each, words)}" for name, each in node.kwargs.items()]
    return f"{target}({', '.join(given)})"


def _argument(value: Any, words: dict[torch.fx.Node, str]) -> str:
    if isinstance(value, torch.fx.Node):
        return words[value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_argument(each, words) for each in value)}]"
    if isinstance(value, torch.device):
        return "x0.device"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, (*_LITERALS, complex, torch.dtype, torch.layout, torch.memory_format)):
        return repr(value)
    raise NotCapturable(f"it passes a {type(value).__name__} to an operator")


def _drawn(tensor: torch.Tensor) -> str:
    """An expression for a random tensor of the same form and spread. Masks keep their few values."""
    shape, flat = list(tensor.shape), tensor.detach().flatten()
    if tensor.is_complex() or tensor.layout is not torch.strided or tensor.is_quantized or not flat.numel():
        raise NotCapturable("it uses a complex, sparse, quantised or empty tensor")
    sample = flat[:: max(1, len(flat) // 65_537)].double().cpu()
    values = sample.unique().tolist()
    if not tensor.is_floating_point():
        low, high = (0, 1) if tensor.dtype is torch.bool else (int(flat.min()), int(flat.max()))
        text = f"torch.randint({low}, {high + 1}, {shape})"
    elif 1 < len(values) <= _FEW_VALUES and len(sample) > 4 * _FEW_VALUES:
        choices = ", ".join(_argument(each, {}) for each in values)
        text = f"torch.tensor([{choices}], dtype=torch.float64)[torch.randint({len(values)}, {shape})]"
    else:
        finite = sample.nan_to_num(0.0, 0.0, 0.0)
        mean, spread = float(finite.mean()), float(finite.std()) if len(values) > 1 else 0.0
        spread = spread or 0.1 * abs(mean) or 0.1
        text = f"(torch.randn({shape}) * {spread:.1g} + {mean if abs(mean) > spread / 4 else 0:.1g})"
        if (least := float(finite.min())) >= 0 and finite.max() > 0:
            text += ".abs()" + f".add({least:.1g})" * (least > 1e-6)
    if (stride := torch.empty_like(tensor, device="meta").stride()) != torch.empty(shape, device="meta").stride():
        return f"torch.empty_strided({shape}, {list(stride)}, dtype={tensor.dtype}).copy_({text})"
    return f"{text}.to({tensor.dtype})"
