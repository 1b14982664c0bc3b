"""Tiled matrix products, attention and transposes."""

import math
from collections.abc import Collection

from device_agents.starters.graph import Attention, Matmul, Node
from device_agents.starters.stages import Headed
from device_agents.starters.triton.kernel import PROGRAMS, Kernel, power_of_two
from device_agents.starters.triton.values import Tile, epilogue, number

WIDEST_HEAD = 256  # the smallest tiles of a wider one do not fit in 64 KiB
SHORTEST_SIDE = 16  # of a `tl.dot`

_SHORTEST_PIECE = 2048  # of a product's depth
_ROWS_AND_COLUMNS = {"i": "i_ok", "j": "j_ok"}


def pieces_of(head: Matmul) -> int:
    """Into how many parts the depth is cut, when the result has too few tiles to occupy a card."""
    batch, m, n = head.shape
    if (head.lowest, head.highest) != (None, None):
        return 1
    tiles = batch * math.ceil(m / 64) * math.ceil(n / 64)
    return max(1, min(2 * PROGRAMS // tiles, head.args[0].shape[-1] // _SHORTEST_PIECE))


def matmul(stage: Headed, precision: str, folded: Collection[Node], pieces: int = 1) -> Kernel:
    """`folded` transposes are read where they lie. With several `pieces`, the output holds one result for each."""
    head = stage.head
    assert isinstance(head, Matmul)
    kernel = Kernel("matmul" if pieces == 1 else "split matmul", stage)
    (batch, m, n), k = head.shape, head.args[0].shape[-1]
    roomy = head.size >= PROGRAMS * 128 * 64
    rows = kernel.block("BLOCK_M", 128 if roomy else 64, SHORTEST_SIDE, 256, m)
    kernel.block("BLOCK_N", 64, SHORTEST_SIDE, 256, n)
    kernel.block("BLOCK_K", 16 if precision == "ieee" else 32, SHORTEST_SIDE, 128, k)
    kernel.block("GROUP", 8, 1, 16, math.ceil(m / rows))
    kernel.warps(["BLOCK_M", "BLOCK_N"], 32, 128)
    kernel.stages("(BLOCK_M + BLOCK_N) * BLOCK_K")
    kernel.grid = f"{batch * pieces} * triton.cdiv({m}, BLOCK_M) * triton.cdiv({n}, BLOCK_N)".removeprefix("1 * ")

    left, right = (arg.root in folded for arg in head.args)
    a, b = (kernel.pointer(arg.root.args[0] if arg.root in folded else arg) for arg in head.args)
    kernel.write(f"""
        M: tl.constexpr = {m}
        N: tl.constexpr = {n}
        K: tl.constexpr = {k}
        DOWN: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
        ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
        program = {kernel.long("tl.program_id(0)")}
        matrix, tile = program // (DOWN * ACROSS), program % (DOWN * ACROSS)
        # Neighbouring programs go down GROUP rows of tiles before they go across, so their operands stay in L2.
        first = tile // (GROUP * ACROSS) * GROUP
        height = tl.minimum(DOWN - first, GROUP)
        top = (first + tile % (GROUP * ACROSS) % height) * BLOCK_M
        left = tile % (GROUP * ACROSS) // height * BLOCK_N
        row = top + tl.arange(0, BLOCK_M)[:, None]
        j = left + tl.arange(0, BLOCK_N)[None, :]
        i_ok, j_ok = row < M, j < N
        i = matrix * M + row
    """)
    bounds, operands = "0, K", "matrix"
    if pieces > 1:
        length = math.ceil(k / pieces / 128) * 128  # whole blocks, whatever their size
        kernel.write(f"begin = matrix // {batch} * {length}")
        bounds, operands = f"begin, tl.minimum(begin + {length}, K)", f"matrix % {batch}"
    if band := _band(head):
        kernel.write(f"# A tile that lies outside the diagonals is zero.\ndepth = tl.where({band[0]}, K, 0)")
        bounds = "0, depth"
    kernel.write(f"""
        a_rows = {a} + {operands} * M * K + {"row" if left else "row * K"}
        b_columns = {b} + {operands} * K * N + {"j * K" if right else "j"}
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range({bounds}, BLOCK_K):
            k = start + {kernel.long("tl.arange(0, BLOCK_K)")}
            k_ok = (k < K) | (K % BLOCK_K == 0)
            a = tl.load(a_rows + k[None, :]{" * M" * left}, mask=i_ok & k_ok[None, :], other=0.0)
            b = tl.load(b_columns + k[:, None]{" * N" * (not right)}, mask=k_ok[:, None] & j_ok, other=0.0)
            acc = tl.dot(a, b, acc, input_precision="{precision}")
    """)
    if band:
        kernel.write(f"acc = tl.where({band[1]}, acc, 0.0)")
    epilogue(kernel, stage, Tile([stage.loops], _ROWS_AND_COLUMNS), "i * N + j", "i_ok & j_ok")
    return kernel


def _band(head: Matmul) -> tuple[str, str] | None:
    """Whether a tile meets the diagonals that are kept, and whether an element lies on them."""
    tests = []
    if head.lowest is not None:
        tests.append((f"(left + BLOCK_N - top > {head.lowest})", f"(j - row >= {head.lowest})"))
    if head.highest is not None:
        tests.append((f"(left - top - BLOCK_M < {head.highest})", f"(j - row <= {head.highest})"))
    return (" & ".join(tile for tile, _ in tests), " & ".join(each for _, each in tests)) if tests else None


def attention(stage: Headed, precision: str) -> Kernel:
    head = stage.head
    assert isinstance(head, Attention)
    kernel = Kernel("attention", stage)
    (heads, queries, depth), (_, keys, width) = head.args[0].shape, head.args[2].shape
    deep, wide = (max(SHORTEST_SIDE, power_of_two(size)) for size in (depth, width))
    widest = max(deep, wide)
    kernel.block("BLOCK_M", min(64, 2048 // widest), SHORTEST_SIDE, 128, queries)
    kernel.block("BLOCK_N", min(32, 1024 // widest), SHORTEST_SIDE, 128, keys)
    kernel.warps(["BLOCK_M", max(widest, 32)], 8, 128)
    kernel.stages(f"BLOCK_M * {deep} + BLOCK_N * {deep + wide}")
    if widest == WIDEST_HEAD:
        kernel.params["STAGES"] = 1
    kernel.grid = f"{heads} * triton.cdiv({queries}, BLOCK_M)"
    q, k, v = map(kernel.pointer, head.args)
    kernel.write(f"""
        QUERIES: tl.constexpr = {queries}
        KEYS: tl.constexpr = {keys}
        DEPTH: tl.constexpr = {depth}
        WIDTH: tl.constexpr = {width}
        BLOCKS: tl.constexpr = (QUERIES + BLOCK_M - 1) // BLOCK_M
        program = {kernel.long("tl.program_id(0)")}
        head, top = program // BLOCKS, program % BLOCKS * BLOCK_M
        row = top + tl.arange(0, BLOCK_M)[:, None]
        i = head * QUERIES + row
        d = tl.arange(0, {deep})
        j = tl.arange(0, {wide})[None, :]
        i_ok, d_ok, j_ok = row < QUERIES, d < DEPTH, j < WIDTH
        q = tl.load({q} + i * DEPTH + d[None, :], mask=i_ok & d_ok[None, :], other=0.0)
        # The softmax is online: `total` and `acc` are relative to the greatest score so far.
        peak = tl.full((BLOCK_M, 1), float("-inf"), tl.float32)
        total = tl.zeros((BLOCK_M, 1), tl.float32)
        acc = tl.zeros((BLOCK_M, {wide}), tl.float32)
        for start in range(0, {"tl.minimum(top + BLOCK_M, KEYS)" if head.causal else "KEYS"}, BLOCK_N):
            key = start + tl.arange(0, BLOCK_N)
            key_ok, place = key < KEYS, head * KEYS + key
            k = tl.load({k} + place[None, :] * DEPTH + d[:, None], mask=key_ok[None, :] & d_ok[:, None], other=0.0)
            scores = tl.dot(q, k, input_precision="{precision}") * {number(head.scale)}
            scores = tl.where(key_ok[None, :]{" & (key[None, :] <= row)" * head.causal}, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            weights, shrink = tl.exp(scores - higher), tl.exp(peak - higher)
            total = total * shrink + tl.sum(weights, 1, keep_dims=True)
            v = tl.load({v} + place[:, None] * WIDTH + j, mask=key_ok[:, None] & j_ok, other=0.0)
            acc = tl.dot(weights, v, acc * shrink, input_precision="{precision}")
            peak = higher
        acc = acc / total
    """)
    epilogue(kernel, stage, Tile([stage.loops], _ROWS_AND_COLUMNS), "i * WIDTH + j", "i_ok & j_ok")
    return kernel


def transpose(stage: Headed) -> Kernel:
    """The compiler passes the tile through shared memory, so that both the load and the store are contiguous."""
    kernel, source = Kernel("transpose", stage), stage.head.args[0]
    rows, columns = source.shape[-2:]
    tall = kernel.block("BLOCK_M", 2048 // min(64, power_of_two(columns)), 2, 1024, rows)
    kernel.block("BLOCK_N", 2048 // tall, 2, 1024, columns)
    kernel.warps(["BLOCK_M", "BLOCK_N"], 16, 64)
    kernel.grid = f"{source.size // (rows * columns)} * triton.cdiv({rows}, BLOCK_M) * triton.cdiv({columns}, BLOCK_N)"
    kernel.write(f"""
        M: tl.constexpr = {rows}
        N: tl.constexpr = {columns}
        DOWN: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
        ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
        program = {kernel.long("tl.program_id(0)")}
        matrix = program // (DOWN * ACROSS) * M * N
        i = program // ACROSS % DOWN * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        j = program % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        inside = (i < M) & (j < N)
        tile = tl.load({kernel.pointer(source)} + matrix + i * N + j, mask=inside)
        tl.store(out0 + matrix + j * M + i, tile, mask=inside)
    """)
    return kernel
