"""The descriptor rules that CUDA, HIP, SYCL and OpenCL share, so that a port lands in the cell of its original."""

import ast

from archive.descriptors import kernel_facts as marks
from archive.descriptors.c_facts import Variable
from archive.descriptors.c_preprocessor import parse_tokens, plain_tokens
from archive.descriptors.dialect import Dialect, restate
from archive.descriptors.kernel_facts import Kernel, KernelLoop
from archive.descriptors.kernel_flow import launched_kernels
from archive.descriptors.live_code import LiveCode, highest
from archive.records import Levels

_REGISTER_BLOCK = 4  # sums of products


def cells(code: LiveCode, dialect: Dialect) -> list[Levels]:
    """One for each kernel that is launched."""
    unit = parse_tokens(restate(plain_tokens(f"{dialect.prelude}\n{code.c_source}", code.params)))
    kernels = launched_kernels(unit, dialect, _entry_names(code))
    if not kernels and any(isinstance(node, ast.Name) and node.id == "getattr" for node in code.nodes):
        kernels = launched_kernels(unit, dialect, None)  # the name is worked out at run time
    return [_cell(kernel) for kernel in kernels]


def _entry_names(code: LiveCode) -> set[str]:
    exported: set[object] = set()  # `load_inline` lists functions whether or not they are called
    for node in code.nodes:
        match node:
            case ast.keyword("functions", ast.List(names) | ast.Tuple(names)):
                exported |= {name.value for name in names if isinstance(name, ast.Constant)}
    return code.attributes | {text for text in code.texts if text not in exported}


def _cell(kernel: Kernel) -> Levels:
    live = kernel.live()
    loops = kernel.loops
    blocked = any(_is_register_blocked(loop, live) for loop in loops)
    double_buffered = any(loop.cooperates and loop.staged & live for loop in loops)
    return Levels(
        memory=highest(marks.WIDE in live, marks.TILE in live, blocked or double_buffered or marks.PIPELINE in live),
        algorithm=highest(
            len(live.intersection(kernel.operations.values())) > 1,
            any(len({how for (total, _), how in loop.statistics.items() if total in live}) > 1 for loop in loops),
            blocked or live & {marks.MATRIX, marks.SCAN} or any(_is_tiled_or_scan(loop, live) for loop in loops),
        ),
        parallelism=highest(
            marks.BARRIER in live, live & {marks.COLLECTIVE, marks.MATRIX}, marks.ACROSS_GROUPS in live
        ),
    )


def _is_register_blocked(loop: KernelLoop, live: set[Variable]) -> bool:
    sums = [total for total, value in loop.accumulators.items() if value.product and total in live]
    return loop.shares_factors and sum(total.elements for total in sums) >= _REGISTER_BLOCK


def _is_tiled_or_scan(loop: KernelLoop, live: set[Variable]) -> bool:
    """It sums products out of local memory, or writes a running value out at every step."""
    return any(
        value.product == "tile" or (total.elements == 1 and total in loop.written_out)
        for total, value in loop.accumulators.items()
        if total in live
    )
