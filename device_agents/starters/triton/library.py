"""Products, convolutions and attention as calls to PyTorch, which hands them to the vendor's libraries."""

from collections.abc import Collection

from device_agents.starters.graph import Attention, Axis, Conv, Matmul, Node, call, view
from device_agents.starters.program import Writer
from device_agents.starters.triton.windows import named_axes


def expression(head: Node, writer: Writer, folded: Collection[Node]) -> str:
    """A contiguous tensor with the head's shape. `folded` transposes are passed as views."""
    if isinstance(head, Matmul):
        a, b = (
            f"{writer.value(view(arg.root.args[0], -1, arg.shape[2], arg.shape[1]))}.mT"
            if arg.root in folded
            else writer.value(arg)
            for arg in head.args
        )
        return f"torch.bmm({a}, {b})"
    if isinstance(head, Attention):
        operands = ", ".join(writer.value(view(arg, 1, *arg.shape)) for arg in head.args)  # fused kernels want four
        text = f"scaled_dot_product_attention({operands}, is_causal={head.causal}, scale={head.scale!r})"
    else:
        assert isinstance(head, Conv)
        text = _convolution(head, writer)
    return f"torch.nn.functional.{text}.reshape({head.shape}).contiguous()"


def _convolution(head: Conv, writer: Writer) -> str:
    axes, (x, weight), groups = list(named_axes(head.axes).values()), head.args, head.groups
    image = writer.value(view(x, head.shape[0], -1, *(axis.size for axis in axes)))
    weight = view(weight, *weight.shape[:2], *(axis.kernel for axis in axes))
    settings = f"stride={[a.stride for a in axes]}, dilation={[a.dilation for a in axes]}, groups={groups}"
    if transposed := any(axis.transposed for axis in axes):
        # The graph has the other axes as ordinary convolutions, with their taps reversed.
        plain = [at + 2 for at, axis in enumerate(axes) if not axis.transposed]
        text = f"{{0}}.flip({plain}).unflatten(0, ({groups}, -1)).transpose(1, 2).flatten(0, 1)"
        weight = call(text, (weight.shape[1] * groups, weight.shape[0] // groups, *weight.shape[2:]), weight)
        padding = [a.padding if a.transposed else _span(a) - 1 - a.padding for a in axes]
        extra = [a.out - (a.size - 1) * a.stride - _span(a) + 2 * cut for a, cut in zip(axes, padding, strict=True)]
        settings += f", padding={padding}, output_padding={extra}"
    elif all(a.padding >= 0 and (a.size + 2 * a.padding - _span(a)) // a.stride + 1 == a.out for a in axes):
        settings += f", padding={[axis.padding for axis in axes]}"
    else:
        sides = [(a.padding, (a.out - 1) * a.stride + _span(a) - a.size - a.padding) for a in reversed(axes)]
        image = f"torch.nn.functional.pad({image}, {[each for pair in sides for each in pair]})"
    writer.pointer(weight)  # so that it is made contiguous once, and not in each call
    return f"conv{'_transpose' * transposed}{len(axes)}d({image}, {writer.value(weight)}, {settings})"


def _span(axis: Axis) -> int:
    return (axis.kernel - 1) * axis.dilation + 1
