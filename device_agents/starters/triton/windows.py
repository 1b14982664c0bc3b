"""Pools and depthwise convolutions, in which each output plane comes from one input plane; and indexing by axes."""

import math
from collections.abc import Mapping, Sequence

from device_agents.starters.graph import Axis, Conv, Node, Pool
from device_agents.starters.stages import Headed
from device_agents.starters.triton.kernel import Kernel, indented, plus, times
from device_agents.starters.triton.values import Tile, epilogue

_MOST_UNROLLED = 32  # taps


def is_depthwise(head: Node) -> bool:
    return isinstance(head, Conv) and head.groups > 1 and head.args[1].shape[1] == 1


def named_axes(axes: Sequence[Axis]) -> dict[str, Axis]:
    """Without the leading ones that only make up the three."""
    first = next((at for at, axis in enumerate(axes) if axis != Axis()), 2)
    return dict(zip("dhw"[first:], axes[first:], strict=True))


def digits(index: str, radices: Mapping[str, int | str]) -> list[str]:
    """Statements that take an index apart, outermost first. It must be less than the product of the radices."""
    lines, extents = [], list(radices.values())
    for at, (name, radix) in enumerate(radices.items()):
        fixed = math.prod(each for each in extents[at + 1 :] if isinstance(each, int))
        divisors = [*[str(fixed)] * (fixed > 1), *(each for each in extents[at + 1 :] if isinstance(each, str))]
        lines.append(f"{name} = {' // '.join([index, *divisors])}{f' % {radix}' * (at > 0)}")
    return lines


def flat(extents: Mapping[str, int]) -> str:
    """The offset of these indices, outermost first, in a contiguous tensor."""
    sizes = list(extents.values())
    return " + ".join(times(name, math.prod(sizes[at + 1 :])) for at, name in enumerate(extents))


def bounds(name: str, axis: Axis) -> list[str]:
    """Tests that keep an input's index within the axis, on those sides where it can leave."""
    last = (axis.out - 1) * axis.stride + (axis.kernel - 1) * axis.dilation - axis.padding
    below, above = axis.transposed or axis.padding > 0, axis.transposed or last >= axis.size
    return [*[f"(in_{name} >= 0)"] * below, *[f"(in_{name} < {axis.size})"] * above]


def write(stage: Headed) -> Kernel:
    head = stage.head
    assert isinstance(head, Conv | Pool)
    kernel, axes = Kernel("pool" if isinstance(head, Pool) else "depthwise", stage), named_axes(head.axes)
    (_, planes), (_, positions) = stage.loops
    area = math.prod(axis.size for axis in axes.values())
    wide = kernel.block("BLOCK_J", 256, 1, 2048, positions)
    kernel.block("BLOCK_I", 512 // wide, 1, 512, planes)
    kernel.warps(["BLOCK_I", "BLOCK_J"], 4, 32)
    kernel.grid = f"triton.cdiv({planes}, BLOCK_I) * triton.cdiv({positions}, BLOCK_J)"
    program = kernel.long("tl.program_id(0)", max(area, positions, planes))
    kernel.write(f"""
        BLOCKS: tl.constexpr = ({positions} + BLOCK_J - 1) // BLOCK_J
        program = {program}
        i = {kernel.long("(program // BLOCKS)")} * BLOCK_I + tl.arange(0, BLOCK_I)[:, None]
        j = program % BLOCKS * BLOCK_J + tl.arange(0, BLOCK_J)[None, :]
        i_ok, j_ok = i < {planes}, j < {positions}
    """)
    kernel.body += digits("j", {f"out_{name}": axis.out for name, axis in axes.items()})
    source, neutral, update = "i", "0.0", "acc += x"
    image = kernel.pointer(head.args[0])
    if isinstance(head, Conv):
        out, taps = head.shape[1], {f"tap_{name}": axis.kernel for name, axis in axes.items()}
        source += f" // {out // head.groups}" * (out > head.groups)
        kernel.write(f"filters = {kernel.pointer(head.args[1])} + i % {out} * {math.prod(taps.values())}")
        update = f"acc += x * tl.load(filters + {flat(taps)})"
    elif head.op == "max":
        neutral, update = 'float("-inf")', "acc = nan_maximum(acc, x)"
    kernel.write(f"""
        plane = {image} + {source} * {area}
        acc = tl.full((BLOCK_I, BLOCK_J), {neutral}, tl.float32)
    """)
    place = flat({f"in_{name}": axis.size for name, axis in axes.items()})
    kernel.body += _over_taps(axes, [f"x = tl.load(plane + ({place}), mask=i_ok & w_ok, other={neutral})", update])
    epilogue(kernel, stage, Tile([stage.loops], {"i": "i_ok", "j": "j_ok"}), f"i * {positions} + j", "i_ok & j_ok")
    return kernel


def _over_taps(axes: Mapping[str, Axis], body: list[str]) -> list[str]:
    """A nest of loops, of which the inner ones are unrolled. `w_ok` tells which positions have an input at the tap."""
    taps, outer = 1, dict(zip(axes, ["j", *axes], strict=False))
    for name, axis in reversed(list(axes.items())):
        taps *= axis.kernel
        reach, tests = times(f"tap_{name}", axis.dilation), [f"{outer[name]}_ok", *bounds(name, axis)]
        if axis.transposed:
            lines = [f"spread_{name} = out_{name}{plus(axis.padding)} - {reach}"]
            lines.append(f"in_{name} = spread_{name} // {axis.stride}")
            tests.append(f"(spread_{name} % {axis.stride} == 0)")
        else:
            lines = [f"in_{name} = {times(f'out_{name}', axis.stride)} + {reach}{plus(-axis.padding)}"]
        loop = f"for tap_{name} in {'tl.static_range' if taps <= _MOST_UNROLLED else 'range'}({axis.kernel}):"
        body = [loop, *indented([*lines, f"{name}_ok = {' & '.join(tests)}", *body])]
    return body
