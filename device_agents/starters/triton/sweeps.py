"""Elementwise work with reductions or a scan. A program takes a block of lines, which are rows or columns.

Lines that fit in registers are read once. Longer ones are read in blocks, again for each round of reductions.
"""

from collections.abc import Sequence

from device_agents.starters.graph import Node, Reduce, Scan
from device_agents.starters.stages import Sweep
from device_agents.starters.triton.kernel import PROGRAMS, Kernel, indented, power_of_two
from device_agents.starters.triton.values import Tile, Values

_LONGEST_ROW = 16384  # that is held whole
_LONGEST_COLUMN = 256  # a tile must also be wide enough for its loads to fill cache lines
_TILE = 2048
_NEUTRAL = {"max": 'float("-inf")', "min": 'float("inf")', "product": "1.0"}
_MOMENTS = ("mean", "variance")


def write(stage: Sweep) -> Kernel:
    return _elementwise(stage) if stage.span.along == 1 else _Passes(stage).write()


def _elementwise(stage: Sweep) -> Kernel:
    kernel = Kernel("elementwise", stage)
    kernel.block("BLOCK", 1024, 128, 8192, stage.size)
    kernel.warps(["BLOCK"], 8, 32)
    kernel.grid = f"triton.cdiv({stage.size}, BLOCK)"
    kernel.write(f"i = {kernel.long('tl.program_id(0)')} * BLOCK + tl.arange(0, BLOCK)\ni_ok = i < {stage.size}")
    values = Values(kernel, stage)
    kernel.body += values.compute(stage.outputs, Tile([[("i", stage.size)]], {"i": "i_ok"}))
    kernel.body += values.store(stage.outputs, "i", "i_ok")
    return kernel


class _Passes:
    """`line` counts rows or columns, and `r` runs along them. The contiguous one is the tile's last axis."""

    def __init__(self, stage: Sweep) -> None:
        self.stage, (outer, self.along, inner) = stage, stage.span
        self.scan = next((node for node in stage.nodes if isinstance(node, Scan)), None)
        self.kernel = Kernel("scan" if self.scan else "reduction", stage)
        self.values = Values(self.kernel, stage)
        self.lines, self.axis = outer * inner, int(inner == 1)
        self.whole = self.along <= (_LONGEST_ROW if inner == 1 else _LONGEST_COLUMN)
        loops = [("line", outer), ("r", self.along)]
        self.offset = f"line * {self.along} + r"
        if inner > 1:
            loops = [("o", outer), ("r", self.along), ("column", inner)]
            self.offset = f"o * {self.along * inner} + r * {inner} + column"
        masks = {"line": "line_ok", "o": "line_ok", "column": "line_ok", "r": "r_ok"}
        self.full, self.reduced = Tile([loops], masks), Tile([[("line", self.lines)]], masks)

    def write(self) -> Kernel:
        kernel, stage, values = self.kernel, self.stage, self.values
        self._open()
        for folds in self._rounds():
            kernel.body += self._fold_whole(folds) if self.whole else self._fold_in_blocks(folds)
            values.known |= set(folds)
            kernel.body += values.compute([node for node in stage.nodes if self._is_ready(node)], self.reduced)
        kernel.body += values.store([node for node in stage.outputs if not stage.is_full(node)], "line", "line_ok")
        if stored := [node for node in stage.outputs if stage.is_full(node)]:
            body = values.compute(stored, self.full)
            if self.scan:
                body += self._scan(self.scan)
            body += values.store(stored, self.offset, "line_ok & r_ok")
            kernel.body += body if self.whole else self._loop(body)
        return kernel

    def _open(self) -> None:
        kernel, inner, length = self.kernel, self.stage.span.inner, power_of_two(self.along)
        if self.whole:
            narrowest = 1 if self.axis else 16
            wanted = min(_TILE // length, max(power_of_two(self.lines) // PROGRAMS, 256 // length))
            kernel.block("BLOCK_LINES", max(wanted, narrowest), 1, _LONGEST_ROW // length, self.lines)
            kernel.warps(["BLOCK_LINES", length], 16, 64)
            kernel.write(f"BLOCK_R: tl.constexpr = {length}")
        else:
            wanted = 1 if self.axis else min(64, max(16, power_of_two(self.lines) // (2 * PROGRAMS)))
            count = kernel.block("BLOCK_LINES", wanted, 1, 8 if self.axis else 256, self.lines)
            kernel.block("BLOCK_R", _TILE // count, 256 if self.axis else 4, 8192, self.along)
            kernel.warps(["BLOCK_LINES", "BLOCK_R"], 8, 32)
        kernel.grid = f"triton.cdiv({self.lines}, BLOCK_LINES)"
        across, down = ("[None, :]", "[:, None]")[:: 1 if self.axis else -1]
        kernel.write(f"""
            line = {kernel.long("tl.program_id(0)")} * BLOCK_LINES + tl.arange(0, BLOCK_LINES){down}
            line_ok = line < {self.lines}
            lane = {kernel.long("tl.arange(0, BLOCK_R)")}{across}
        """)
        if inner > 1:
            kernel.write(f"o, column = line // {inner}, line % {inner}")
        if self.whole:
            kernel.body += self._places("lane")
        kernel.body += self.values.compute([node for node in self.stage.nodes if self._is_ready(node)], self.reduced)

    def _places(self, count: str) -> list[str]:
        place = f"{self.along - 1} - ({count})" if self.scan and self.scan.reverse else count
        return [f"r, r_ok = {place}, {count} < {self.along}"]

    def _loop(self, body: list[str]) -> list[str]:
        self.values.forget([node for node in self.stage.nodes if self.stage.is_full(node)])
        return [f"for start in range(0, {self.along}, BLOCK_R):", *indented([*self._places("start + lane"), *body])]

    def _waits_for(self, node: Node) -> set[Reduce]:
        """The stage's reductions that it needs and that are not yet known."""
        needs = {node}
        for each in reversed(self.stage.nodes):
            if each in needs:
                needs |= {arg.root for arg in each.args}
        return {each for each in self.stage.nodes if isinstance(each, Reduce) and each in needs} - self.values.known

    def _is_ready(self, node: Node) -> bool:
        return not self.stage.is_full(node) and not self._waits_for(node)

    def _rounds(self) -> Sequence[list[Reduce]]:
        """Reductions that do not need each other share a pass."""
        rounds: list[list[Reduce]] = []
        done: set[Node] = set()
        waiting = [node for node in self.stage.nodes if isinstance(node, Reduce)]
        while waiting := [node for node in waiting if node not in done]:
            rounds.append([node for node in waiting if self._waits_for(node) - done == {node}])
            done |= set(rounds[-1])
        return rounds

    def _operand(self, node: Node, lines: list[str]) -> str:
        lines += self.values.compute(node.args, self.full)
        return self.values.operand(node.args[0], node, self.full, lines)

    def _fold(self, op: str, tile: str) -> str:
        return f"nan_{op}({tile}, {self.axis})" if op in _NEUTRAL else f"tl.sum({tile}, {self.axis}, keep_dims=True)"

    def _fold_whole(self, folds: Sequence[Reduce]) -> list[str]:
        lines: list[str] = []
        for node in folds:
            name, value = self.values.names[node], self._operand(node, lines)
            total = self._fold(node.op, _masked(value, node.op))
            if node.op == "variance":
                lines.append(f"{name}_gap = {_masked(f'{value} - {total} / {self.along}', 'sum')}")
                total = self._fold("sum", f"{name}_gap * {name}_gap")
            lines.append(f"{name} = {total}{f' / {self.along}' * (node.op in _MOMENTS)}")
        return lines

    def _fold_in_blocks(self, folds: Sequence[Reduce]) -> list[str]:
        """Each lane keeps its own result, and the lanes are combined once, after the loop."""
        shape = "(BLOCK_LINES, BLOCK_R)" if self.axis else "(BLOCK_R, BLOCK_LINES)"
        before: list[str] = []
        body: list[str] = []
        after: list[str] = []
        for node in folds:
            name, value = self.values.names[node], self._operand(node, body)
            if node.op not in _MOMENTS:
                lanes, masked = f"{name}_lanes", _masked(value, node.op)
                before.append(f"{lanes} = tl.full({shape}, {_NEUTRAL.get(node.op, '0.0')}, tl.float32)")
                body.append(
                    f"{lanes} += {masked}" if node.op == "sum" else f"{lanes} = nan_{node.op}imum({lanes}, {masked})"
                )
                after.append(f"{name} = {self._fold(node.op, lanes)}")
                continue
            means, squares, mean = f"{value}_means", f"{value}_squares", f"{value}_mean"
            if (opening := f"{means} = tl.zeros({shape}, tl.float32)") not in before:
                before += [opening, f"{squares} = tl.zeros({shape}, tl.float32)"]
                body += [
                    "# Welford's update, which does not cancel when the mean is far from zero.",
                    f"gap, share = {_masked(f'{value} - {means}', 'sum')}, 1.0 / (start // BLOCK_R + 1)",
                    f"{means} += gap * share",
                    f"{squares} += gap * gap * (1.0 - share)",
                ]
                after += [
                    f"counts = (({self.along - 1} + BLOCK_R - lane) // BLOCK_R).to(tl.float32)",
                    f"{mean} = {self._fold('sum', f'{means} * counts')} / {self.along}",
                ]
            spread = self._fold("sum", f"{squares} + counts * ({means} - {mean}) * ({means} - {mean})")
            after.append(f"{name} = {mean}" if node.op == "mean" else f"{name} = {spread} / {self.along}")
        return [*before, *self._loop(body), *after]

    def _scan(self, node: Scan) -> list[str]:
        lines: list[str] = []
        name, value = self.values.names[node], _masked(self._operand(node, lines), node.op)
        function, sign = ("cumsum", "+") if node.op == "sum" else ("cumprod", "*")
        if self.whole:
            return [*lines, f"{name} = tl.{function}({value}, {self.axis})"]
        shape = "(BLOCK_LINES, 1)" if self.axis else "(1, BLOCK_LINES)"
        self.kernel.write(f"carry = tl.full({shape}, {_NEUTRAL.get(node.op, '0.0')}, tl.float32)")
        last = self._fold("sum", f"tl.where(lane == BLOCK_R - 1, {name}, 0.0)")
        return [*lines, f"{name} = carry {sign} tl.{function}({value}, {self.axis})", f"carry = {last}"]


def _masked(value: str, op: str) -> str:
    return f"tl.where(r_ok, {value}, {_NEUTRAL.get(op, '0.0')})"
