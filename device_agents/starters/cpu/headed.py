"""A stage that calls a template, and hands it the elementwise work that follows."""

import math

from device_agents.starters import formulas
from device_agents.starters.cpu.unit import Names, Unit, indented, number
from device_agents.starters.graph import Attention, Axis, Conv, Matmul, Node, Pool, Transpose, call
from device_agents.starters.stages import Headed

_PACK_PANELS = """\
def pack_panels(matrix):
    k, n = matrix.shape[-2:]
    padded = torch.nn.functional.pad(matrix.reshape(k, n), (0, -n % lib.panel_width()))
    return padded.unflatten(1, (-1, lib.panel_width())).transpose(0, 1)"""

_ALLOW_TILES = """\
if not lib.allow_tiles():
    raise RuntimeError("Linux does not let this process use AMX")"""

_PACK_SLABS = """\
def pack_slabs(matrix):
    k, n = matrix.shape[-2:]
    rest, parts = torch.nn.functional.pad(matrix.reshape(k, n), (0, -n % 32, 0, -k % 32)), []
    for _ in range(3):
        parts.append(rest.bfloat16())
        rest = rest - parts[-1].float()
    slabs = torch.stack(parts).unflatten(2, (-1, 2, 16)).unflatten(1, (-1, 2, 16))
    return slabs.permute(4, 1, 0, 5, 3, 6, 2).contiguous().view(torch.float32)"""

_PACK_FILTERS = """\
def pack_filters(weight, groups):
    rows, weight = PARAMS["CONV_ROWS"], weight.flatten(2).unflatten(0, (groups, -1))
    padded = torch.nn.functional.pad(weight, (0, 0, 0, 0, 0, -weight.shape[1] % rows))
    return padded.unflatten(1, (-1, rows)).permute(0, 1, 4, 3, 2)"""

_TO_POINTS = '''\
def filters_at_points(weight, *strides):
    """Each part of each filter as a polynomial, at Winograd's points."""
    points = torch.tensor([0, 0.625, -0.625, 1.5, -1.5], dtype=torch.float64)
    scales = (points[:, None] - points).fill_diagonal_(1).prod(1, keepdim=True)
    values, tables = torch.cat([points[:, None] ** torch.arange(3) / scales, torch.eye(3)[-1:]]), []
    for size, stride in zip(weight.shape[3:], strides):
        firsts = torch.tensor([tap for tap in range(size) if tap // stride % 3 == 0])
        picks = (firsts[:, None, None] + stride * torch.arange(3)[:, None] == torch.arange(size)).double()
        tables.append(values @ picks if size > 1 else picks[:, :1])  # by part, point and tap
    across = torch.einsum("ocdhw,qjw->ocdhqj", weight.double(), tables[1])
    return torch.einsum("ocdhqj,pih->ocijdpq", across, tables[0]).float()'''

_MOST_DEPTHWISE_TAPS = 16  # along one axis, since its loops are unrolled
_TRANSFORM = 3  # multiply-adds that each value costs on its way to Winograd's points or back
_WORTH = 0.8  # of a direct convolution's cost
_FEWEST_FOR_TILES = 64  # rows, columns and depth: with less, splitting the floats costs more than the tiles save


def write(stage: Headed, unit: Unit, winograd: bool, tiles: bool) -> tuple[str, list[str], list[Node]]:
    """The family, the body of its function, and the tensors to pass for its inputs."""
    head, names = stage.head, Names(stage)
    passed, pointers = stage.inputs, [names.inputs[arg.root] for arg in head.args]
    if isinstance(head, Transpose):
        unit.use("transpose")
        rows, columns = head.args[0].shape[-2:]
        return "transpose", [f"transposed<{head.size // (rows * columns)}, {rows}, {columns}>(in0, out0);"], passed
    packed: Node | None = None
    if isinstance(head, Matmul):
        alone = sum(arg.root is head.args[1].root for arg, _ in stage.reads()) == 1
        fixed = head.args[1].constant and head.shape[0] == 1 and alone
        family, template, packed = (_tile_matmul if tiles and _suits_tiles(head) else _matmul)(head, unit, fixed)
    elif isinstance(head, Attention):
        _panels(unit, "attention")
        (heads, queries, depth), (_, keys, width) = head.args[0].shape, head.args[2].shape
        sizes = f"{heads}, {queries}, {keys}, {depth}, {width}, {str(head.causal).lower()}"
        family, template, pointers = "attention", f"attention<{sizes}>", [*pointers, number(head.scale)]
    elif isinstance(head, Pool):
        unit.use("folds", "axis", "pool")
        unit.parameter("POOL_FLOATS", 2048, [512, 1024, 4096, 8192])
        family, template = "pool", f"pool<{head.op.title()}, {head.shape[1]}, {_axes(head.axes)}>"
    else:
        assert isinstance(head, Conv)
        family, template, packed = _convolution(head, unit, winograd)
    if packed:
        passed = [packed if node is head.args[1].root else node for node in passed]
    pointers += ["first", "last"] * isinstance(head, Conv | Pool)
    finish = names.compute(formulas.needed(stage.outputs, stage.nodes), stage.loops, {head: "v0"})
    finish += [f"part.store({names.destination(n, stage.loops)}, {names.values[n]});" for n in stage.outputs]
    opening = f"{template}({', '.join(pointers)}, [=](int64_t i, int64_t j, auto part, vec v0) KF_LAMBDA {{"
    return family, [opening, *indented(finish), "});"], passed


def _panels(unit: Unit, template: str) -> None:
    unit.use("block", "panels", template)
    unit.parameter("GEMM_ROWS", 6, [4, 8, 12] if unit.wide else [3, 4, 5])
    unit.parameter("GEMM_VECTORS", 4 if unit.wide else 2, [2, 3] if unit.wide else [3])
    unit.constraints[f"{16 if unit.wide else 9} <= GEMM_ROWS * GEMM_VECTORS <= {24 if unit.wide else 12}"] = None


def _matmul(head: Matmul, unit: Unit, fixed: bool) -> tuple[str, str, Node | None]:
    (batch, m, n), k, b = head.shape, head.args[0].shape[-1], head.args[1]
    _panels(unit, "matmul")
    unit.parameter("GEMM_DEPTH", 512, [depth for depth in (128, 256, 1024, 2048) if depth < 2 * k])
    unit.parameter("GEMM_STRIP_KB", 128, [32, 64, 256, 512])
    unit.parameter("GEMM_BAND", 256, [band for band in (64, 128, 512, 1024) if band < 2 * m])
    packed = call("pack_panels({0})", b.shape, b) if fixed else None
    unit.helpers |= {_PACK_PANELS: None} if packed else {}
    sizes = f"{batch}, {m}, {n}, {k}, {str(bool(packed)).lower()}"
    if (head.lowest, head.highest) != (None, None):
        sizes += f", {-m if head.lowest is None else head.lowest}, {n if head.highest is None else head.highest}"
    return "matmul", f"matmul<{sizes}>", packed


def _suits_tiles(head: Matmul) -> bool:
    whole = (head.lowest, head.highest) == (None, None)
    return whole and min(*head.shape[1:], head.args[0].shape[-1]) >= _FEWEST_FOR_TILES


def _tile_matmul(head: Matmul, unit: Unit, fixed: bool) -> tuple[str, str, Node | None]:
    (batch, m, n), k, b = head.shape, head.args[0].shape[-1], head.args[1]
    unit.use("tiles")
    unit.parameter("TILE_DEPTH", 128, [depth for depth in (96, 192, 256, 512) if depth < 2 * k])
    unit.parameter("TILE_STRIP", 256, [strip for strip in (128, 512, 1024) if strip < 2 * n])
    unit.parameter("TILE_BAND", 256, [band for band in (64, 128, 512) if band < 2 * m])
    unit.parameter("TILE_FETCH", 4 * fixed, [0, 2, 4, 8] * fixed)
    unit.helpers |= dict.fromkeys([_ALLOW_TILES, *[_PACK_SLABS] * fixed])
    packed = call("pack_slabs({0})", b.shape, b) if fixed else None
    return "matmul on AMX", f"tile_matmul<{batch}, {m}, {n}, {k}, {str(fixed).lower()}>", packed


def _axes(axes: tuple[Axis, ...]) -> str:
    return ", ".join(f"Axis{{{', '.join(map(str, axis[:6]))}{', true' * axis.transposed}}}" for axis in axes)


def _convolution(head: Conv, unit: Unit, winograd: bool) -> tuple[str, str, Node | None]:
    weight, groups, (depth, *plane) = head.args[1], head.groups, head.axes
    out, channels = weight.shape[0] // groups, weight.shape[1]
    small = all(axis.kernel <= _MOST_DEPTHWISE_TAPS and not axis.transposed for axis in plane)
    if channels == 1 and groups > 1 and depth == Axis() and small:
        unit.use("axis", "depthwise")
        unit.parameter("DEPTHWISE_ROWS", 8 if unit.wide else 4, [2, 4, 6, 8])
        unit.parameter("DEPTHWISE_PREFETCH", 0, [1])
        return "depthwise", f"depthwise<{groups}, {groups * out}, {_axes(head.axes[1:])}>", None
    unit.parameter("CONV_ROWS", 8 if unit.wide else 4, [4, 6, 12] if unit.wide else [2, 3, 6])
    unit.parameter("CONV_VECTORS", 3, [2, 4, 6] if unit.wide else [2, 4])
    unit.constraints[f"{16 if unit.wide else 8} <= CONV_ROWS * CONV_VECTORS <= {24 if unit.wide else 12}"] = None
    unit.helpers[_PACK_FILTERS] = None
    if winograd and _suits_winograd(head, unit.lanes):
        unit.use("block", "axis", "winograd")
        unit.parameter(
            "WINOGRAD_PATCHES", 6 * unit.lanes if unit.lanes < 16 else 48, [16, 24, 32, 48, 64, 96, 128, 192]
        )
        unit.helpers[_TO_POINTS] = None
        packed = call(
            f"pack_filters(filters_at_points({{0}}, {plane[0].stride}, {plane[1].stride}), 1)", weight.shape, weight
        )
        return "Winograd convolution", f"winograd<{channels}, {out}, {_axes(head.axes)}>", packed
    unit.use("block", "axis", "convolution")
    unit.parameter("CONV_UNFOLD", 16, [2, 6, 48, 1000])
    unit.parameter("CONV_POSITIONS", 576, [144, 288, 1152, 2304])
    packed = call(f"pack_filters({{0}}, {groups})", weight.shape, weight)
    return "convolution", f"convolution<{groups}, {channels}, {out}, {_axes(head.axes)}>", packed


def _suits_winograd(head: Conv, lanes: int) -> bool:
    depth, *plane = head.axes
    if (
        head.groups > 1
        or plane[1].kernel == 1
        or any(a.transposed for a in head.axes)
        or any(a.dilation > 1 for a in plane)
    ):
        return False
    out, channels = head.shape[1], head.args[1].shape[1] * depth.kernel
    deep = channels * math.prod(sum(tap // axis.stride % 3 == 0 for tap in range(axis.kernel)) for axis in plane)
    patches = math.prod(-(-axis.out // 4) if axis.kernel > 1 else axis.out for axis in plane)
    values = -(-patches // lanes) * lanes * math.prod(6 for axis in plane if axis.kernel > 1)
    direct = math.prod(axis.out * axis.kernel for axis in plane) * channels * out
    return values * (deep * out + _TRANSFORM * (2 * deep + out)) < _WORTH * direct
