"""A convolution as an implicit product: filters by taps and channels, times taps and channels by output positions.

Along a transposed axis, only outputs that are a stride apart meet the same taps. So a program takes one such phase, and
loops over its taps alone.
"""

import math
from collections.abc import Sequence

from device_agents.starters.graph import Axis, Conv, call
from device_agents.starters.stages import Headed
from device_agents.starters.triton.kernel import Kernel, indented, plus, times
from device_agents.starters.triton.products import SHORTEST_SIDE
from device_agents.starters.triton.values import Tile, epilogue
from device_agents.starters.triton.windows import bounds, digits, flat, named_axes


def write(stage: Headed, precision: str) -> Kernel:
    head = stage.head
    assert isinstance(head, Conv)
    kernel, axes, (x, weight) = Kernel("convolution", stage), named_axes(head.axes), head.args
    samples, groups, (out, channels) = head.shape[0], head.groups, weight.shape[:2]
    filters, depth = out // groups, weight.size // out
    steps = {name: math.ceil(axis.out / _phases(axis)) for name, axis in axes.items()}
    phases = {name: axis.stride for name, axis in axes.items() if axis.transposed}
    positions, area = samples * math.prod(steps.values()), math.prod(axis.size for axis in axes.values())

    tall = kernel.block("BLOCK_F", 64, SHORTEST_SIDE, 128, filters)
    kernel.block("BLOCK_P", 64 if tall == 64 else 128, SHORTEST_SIDE, 256, positions)
    kernel.block("BLOCK_K", 16 if precision == "ieee" else 32, SHORTEST_SIDE, 64, depth)
    kernel.warps(["BLOCK_F", "BLOCK_P"], 16, 128)
    kernel.stages("(BLOCK_F + BLOCK_P) * BLOCK_K")
    sharing = groups * math.prod(phases.values())
    kernel.grid = f"{sharing} * triton.cdiv({filters}, BLOCK_F) * triton.cdiv({positions}, BLOCK_P)".removeprefix(
        "1 * "
    )

    # Offsets within a sample stay in 32 bits where they can, since the loop computes them at every step.
    reach = max(x.size // samples, head.size // samples, weight.size, positions)
    kernel.write(f"""
        CHANNELS: tl.constexpr = {channels}
        FILTERS: tl.constexpr = {filters}
        BLOCKS: tl.constexpr = (FILTERS + BLOCK_F - 1) // BLOCK_F
        program = {kernel.long("tl.program_id(0)", reach)}
        f = program % BLOCKS * BLOCK_F + tl.arange(0, BLOCK_F)[:, None]
        p = program // (BLOCKS * {sharing}) * BLOCK_P + tl.arange(0, BLOCK_P)[None, :]
        c_ok, p_ok = f < FILTERS, p < {positions}
    """)
    shared = {"group": groups, **{f"phase_{name}": count for name, count in phases.items()}}
    kernel.body += digits(f"program // BLOCKS % {sharing}", shared)
    kernel.body += [f"n = {kernel.long(f'(p // {positions // samples})')}", "c = group * FILTERS + f"]
    kernel.body += digits(f"p % {positions // samples}", {f"step_{name}": count for name, count in steps.items()})
    for name in phases:
        kernel.body += _phase(name, axes[name])
    places = {f"out_{name}" if name in phases else f"step_{name}": axis.out for name, axis in axes.items()}
    counts = {name: f"taps_{name}" if name in phases else axis.kernel for name, axis in axes.items()}
    taps = " * ".join([*map(str, counts.values()), "CHANNELS"])
    packed = call("{0}.movedim(1, -1)", (out, *weight.shape[2:], channels), weight)
    kernel.write(f"""
        j = {flat(places)}
        image = {kernel.pointer(x)} + (n * {groups} + group) * {channels * area}
        filters = {kernel.pointer(packed)} + c * {depth}
        acc = tl.zeros((BLOCK_F, BLOCK_P), tl.float32)
        for start in range(0, {taps}, BLOCK_K):
    """)
    kernel.body += indented(_step(axes, counts, kernel.long("tl.arange(0, BLOCK_K)", reach), taps))
    kernel.body.append(f'    acc = tl.dot(w, x, acc, input_precision="{precision}")')

    inner = stage.loops[-1]
    loops = [[("n", samples), ("c", out), inner], [(f"(n * {out} + c)", samples * out), inner]]
    tile = Tile(loops, {"n": "p_ok", "c": "c_ok", "j": "p_ok"})
    epilogue(kernel, stage, tile, f"(n * {out} + c) * {inner[1]} + j", "c_ok & p_ok")
    return kernel


def _phases(axis: Axis) -> int:
    return axis.stride if axis.transposed else 1


def _gap(axis: Axis) -> int:
    """Between the taps that a phase meets."""
    return axis.stride // math.gcd(axis.stride, axis.dilation)


def _phase(name: str, axis: Axis) -> list[str]:
    """Its taps are those for which `tap * dilation - padding` is the phase, modulo the stride."""
    gap = _gap(axis)
    common = axis.stride // gap
    reach = f"(phase_{name}{plus(axis.padding % axis.stride)})"
    first = times(reach + f" // {common}" * (common > 1), pow(axis.dilation // common, -1, gap))
    count = f"({axis.kernel + gap - 1} - first_{name}) // {gap}"
    return [
        f"out_{name} = step_{name} * {axis.stride} + phase_{name}",
        f"p_ok &= out_{name} < {axis.out}",
        f"first_{name} = {first} % {gap}",
        f"taps_{name} = " + (f"tl.where({reach} % {common} == 0, {count}, 0)" if common > 1 else count),
    ]


def _step(axes: dict[str, Axis], counts: dict[str, str | int], lanes: str, total: str) -> Sequence[str]:
    """Load a block of the filters, `w`, and the inputs that it meets, `x`."""
    lines = [
        f"k = start + {lanes}",
        f"k_ok = (k < {total}) | (CHANNELS % BLOCK_K == 0)",
        "# A block within one tap has the same window in all its rows, which saves most of the indexing.",
        "if CHANNELS % BLOCK_K == 0:",
        f"    tap, channel = start // CHANNELS + tl.zeros((1,), k.dtype), start % CHANNELS + {lanes}",
        "else:",
        "    tap, channel = k // CHANNELS, k % CHANNELS",
    ]
    # A phase may have no taps, and a pipelined loop divides before it knows.
    radices = {
        f"tap_{name}": each if isinstance(each, int) else f"tl.maximum({each}, 1)" for name, each in counts.items()
    }
    lines += digits("tap", radices)
    inside = ["k_ok[:, None]", "p_ok"]
    for name, axis in axes.items():
        reach = times(f"tap_{name}[:, None]", axis.dilation)
        if axis.transposed:
            lines.append(f"tap_{name} = first_{name} + {times(f'tap_{name}', _gap(axis))}")
            place = f"step_{name} + (phase_{name}{plus(axis.padding)} - {reach}) // {axis.stride}"
        else:
            place = f"{times(f'step_{name}', axis.stride)} + {reach}{plus(-axis.padding)}"
        lines.append(f"in_{name} = {place}")
        inside += bounds(name, axis)
    tap = flat({f"tap_{name}": axis.kernel for name, axis in axes.items()})
    area = math.prod(axis.size for axis in axes.values())
    place = flat({f"in_{name}": axis.size for name, axis in axes.items()})
    column = f"(({tap}) * CHANNELS + channel)" if any(axis.transposed for axis in axes.values()) else "k"
    return [
        *lines,
        f"w = tl.load(filters + {column}[None, :], mask=c_ok & k_ok[None, :], other=0.0)",
        f"inside = {' & '.join(inside)}",
        f"x = tl.load(image + (channel[:, None] * {area} + {place}), mask=inside, other=0.0)",
    ]
