"""Elementwise work and reductions: a few passes over each row, or each tile of columns, while it is in cache."""

import math

from device_agents.starters import formulas
from device_agents.starters.cpu.unit import Names, Unit, indented
from device_agents.starters.graph import Map, Node, Reduce, Scan
from device_agents.starters.stages import Sweep, pattern_of

_PARALLEL = 8192  # elements, under which waking the other threads costs more than it saves
_STREAMED = 1 << 19  # floats in an output that is worth writing past the cache
_BEST_STREAMED = range(3 << 19, 1 << 23)  # a smaller one stays in the cache, and a larger one is on fresh pages
_TILE_FLOATS = 1 << 16  # in a tile of columns that is read again


def write(stage: Sweep, unit: Unit, samples: int, streams: bool) -> tuple[str, list[str]]:
    """The family, and the body of a function for the samples from `first` to `last`."""
    kinds = {type(node) for node in stage.nodes}
    family = "scan" if Scan in kinds else "elementwise" if Reduce not in kinds else "reduction"
    return family, _Passes(stage, unit, samples, streams).body()


class _Passes:
    def __init__(self, stage: Sweep, unit: Unit, samples: int, streams: bool) -> None:
        self.stage, self.unit, self.samples, self.names = stage, unit, samples, Names(stage)
        self.rows, self.along = stage.along_rows, stage.span.along
        self.full, self.reduced = stage.loops(True, samples), stage.loops(False, samples)
        self.length = self.full[-1][1]
        self.stored = [node for node in stage.outputs if stage.is_full(node) and not isinstance(node, Scan)]
        self.streams = streams and stage.size >= _STREAMED and any(map(stage.is_full, stage.outputs))
        self.known: dict[Node, str] = {}  # reduced values, and full ones that an earlier pass has kept
        # A mean and a variance share a pass.
        folds = {self._key(node): node for node in reversed(stage.nodes) if isinstance(node, Reduce | Scan)}
        self.passes: dict[Node | None, list[Node]] = {n: [n.args[0]] for n in stage.nodes if n in folds.values()}
        self.passes |= {None: self.stored} if self.stored else {}
        self.kept, self.busiest = self._plan()

    @staticmethod
    def _key(node: Reduce | Scan) -> Node:
        return node.args[0].root if node.op in ("mean", "variance") else node

    def _plan(self) -> tuple[list[Node], Node | None]:
        """The values that cost more to compute again than to keep, and the pass with most arithmetic."""
        maps = {node for node in self.stage.nodes if isinstance(node, Map) and self.stage.is_full(node)}
        costly: set[Node] = set()
        kept: dict[Node, None] = {}
        work = {}
        # What a maximum was taken of must be subtracted from it as it was, not with a multiply fused in.
        compared = {
            node.args[0].root for node in self.stage.nodes if isinstance(node, Reduce) and node.op in ("max", "min")
        }
        for name, wanted in self.passes.items():
            computed = formulas.needed(wanted, maps - costly)
            kept |= {arg.root: None for arg in (*wanted, *(a for n in computed for a in n.args)) if arg.root in costly}
            work[name] = sum(node.op in formulas.COSTLY for node in computed)
            for node in computed:
                if node.op in formulas.COSTLY or node in compared or any(arg.root in costly for arg in node.args):
                    costly.add(node)
        return list(kept), max(reversed(work), key=work.__getitem__)

    def body(self) -> list[str]:
        unit, outer = self.unit, self.full[0][1]
        if self.streams:
            unit.parameter("SWEEP_STREAM", int(len(self.passes) > 1 and self.stage.size in _BEST_STREAMED), [0, 1])
        across = math.prod(extent for name, extent in self.reduced if name == "i")
        units, inside = f"(last - first) * {outer // self.samples * across}", []
        if self.rows:
            inside.append(f"const int64_t o = first * {outer // self.samples} + unit;")
        else:
            again = len(self.passes) > 1
            tile = 2 ** round(math.log2(min(max(_TILE_FLOATS // self.along, 64), 1024))) if again else 2048
            unit.parameter("SWEEP_TILE", tile, [64, 128, 256, 512, 1024, 2048, 4096])
            units += f" * ceil_div({self.length}, SWEEP_TILE)"
            inside += [
                f"constexpr int64_t tiles = ceil_div({self.length}, SWEEP_TILE);",
                f"const int64_t o = first * {outer // self.samples} + unit / tiles / {across};",
                f"const int64_t i = unit / tiles % {across}, left = unit % tiles * SWEEP_TILE;",
                f"const int64_t width = std::min<int64_t>(SWEEP_TILE, {self.length} - left);",
            ]
        nest = ["for (int64_t unit = begin; unit < end; unit++) {", *indented([*inside, *self._passes()]), "}"]
        if self.stage.size < _PARALLEL:
            return [f"const int64_t begin = 0, end = {units};", *self._scratch(), *nest]
        fence = ["if (SWEEP_STREAM) fence();"] * self.streams
        opening = f"share_ranges({units}, [=](int64_t begin, int64_t end) KF_LAMBDA {{"
        return [opening, *indented([*self._scratch(), *nest, *fence]), "});"]

    @property
    def _kept_shape(self) -> tuple[int, str]:
        """Runs, and the pitch between them."""
        whole = f"round_up({self.length}, lanes)"
        return (self.full[1][1], whole) if self.rows else (self.along, f"std::min<int64_t>(SWEEP_TILE, {whole})")

    def _scratch(self) -> list[str]:
        runs, pitch = self._kept_shape
        return [
            f"constexpr int64_t pitch = {pitch};",
            f"float* kept = scratch<0>({len(self.kept) * runs} * pitch);",
        ] * bool(self.kept)

    def _kept_at(self, node: Node) -> str:
        return f"kept + ({self.kept.index(node) * self._kept_shape[0]} + r) * pitch + {'j' if self.rows else 't'}"

    def _passes(self) -> list[str]:
        lines: list[str] = []
        waiting: list[Node] = []  # reduced values that are yet to be computed or stored
        for node in (node for node in self.stage.nodes if node in self.passes or not self.stage.is_full(node)):
            if node in self.passes:
                lines += self._settle(waiting) + (self._scan(node) if isinstance(node, Scan) else self._fold(node))
                waiting = []
            waiting += [] if isinstance(node, Scan) else [node]
        lines += self._settle(waiting)
        if self.stored:
            body = self._values(None) + [self._store(node, self._value(node, node)) for node in self.stored]
            loop = [f"for (int64_t r = 0; r < {extent}; r++)" for name, extent in self.full if name == "r"]
            each = self._each(body)
            lines += [*loop, *indented(each)] if loop else each
        return lines

    def _lambda(self, leading: str, body: list[str], trailing: str = "") -> tuple[str, list[str]]:
        head = f"[&]({leading}int64_t {'j' if self.rows else 't'}, auto part{trailing}) KF_LAMBDA {{"
        return head, indented(body if self.rows else ["const int64_t j = left + t;", *body])

    def _each(self, body: list[str]) -> list[str]:
        head, inside = self._lambda("", body)
        return [f"each_vector({self.length if self.rows else 'width'}, {head}", *inside, "});"]

    def _value(self, arg: Node, reader: Node) -> str:
        own = self.names.values.get(arg.root)
        return self.known.get(arg.root) or own or self.names.read(arg, reader, self.full)

    def _values(self, name: Node | None) -> list[str]:
        """The statements of a pass, up to its results."""
        nodes = formulas.needed(self.passes[name], set(self.stage.nodes) - self.known.keys())
        lines = self.names.compute(nodes, self.full, self.known)
        for node in (node for node in nodes if node in self.kept):
            lines.append(f"store({self._kept_at(node)}, {self.names.values[node]});")
            self.known[node] = f"load({self._kept_at(node)})"
        return lines + (self._prefetches() if name is self.busiest and self.stage.size >= _STREAMED else [])

    def _prefetches(self) -> list[str]:
        """Of the next row or tile, while this one is worked on. A single pass fetches a little way ahead."""
        whole = ((self.stage.size, 1),)
        places = {self.names.address(a, n, self.full): None for a, n in self.stage.reads() if pattern_of(a, n) == whole}
        if not places:
            return []
        again = len(self.passes) > 1
        self.unit.parameter("SWEEP_PREFETCH", 3 if again else 0 if None in self.passes else 2, [0, 2, 3])
        ahead = (self.along if self.rows else "SWEEP_TILE") if again else 1024
        return [f"if (SWEEP_PREFETCH) __builtin_prefetch({place} + {ahead}, 0, SWEEP_PREFETCH);" for place in places]

    def _store(self, node: Node, value: str) -> str:
        arguments = f"({self.names.destination(node, self.full)}, {value})"
        return (
            f"SWEEP_STREAM ? part.stream{arguments} : part.store{arguments};"
            if self.streams
            else f"part.store{arguments};"
        )

    def _fold(self, node: Node) -> list[str]:
        assert isinstance(node, Reduce)
        name = self.names.values[node]
        head, inside = self._lambda("int64_t r, ", [*self._values(node), f"return {self._value(node.args[0], node)};"])
        self.unit.use("folds", "rows" if self.rows else "columns")
        if not self.rows:
            self.unit.parameter("SWEEP_ROWS", 4, [1, 2, 8])
            self.known[node] = f"load({name}s + t)"
            opening = f"fold_columns<{node.op.title()}, {self.along}>(width, {name}s, {head}"
            return [f"alignas(64) float {name}s[SWEEP_TILE];", opening, *inside, "});"]
        sizes = f"{self.full[1][1]}, {self.length}"
        if node.op not in ("mean", "variance"):
            self.known[node] = name
            return [f"const vec {name} = fold_row<{node.op.title()}, {sizes}>({head}", *inside, "});"]
        self.unit.use("moments")
        for other in self.stage.nodes:
            if isinstance(other, Reduce) and self._key(other) is self._key(node):
                self.known[other] = f"{name}.{other.op}"
        return [f"const Moments {name} = row_moments<{sizes}>({head}", *inside, "});"]

    def _scan(self, node: Scan) -> list[str]:
        self.unit.use("scan")
        kind = f"{str(node.op == 'product').lower()}, {str(node.reverse).lower()}"
        head, inside = self._lambda("int64_t r, ", [*self._values(node), f"return {self._value(node.args[0], node)};"])
        finish, stores = self._lambda("int64_t r, ", [self._store(node, "v")], ", vec v")
        rest = [*inside, f"}}, {finish}", *stores, "});"]
        if self.rows:
            return [f"scan_row<{kind}, {self.full[1][1]}, {self.length}>({head}", *rest]
        return [
            "alignas(64) double carry[SWEEP_TILE];",
            f"scan_columns<{kind}, {self.along}>(width, carry, {head}",
            *rest,
        ]

    def _settle(self, nodes: list[Node]) -> list[str]:
        """Compute the reduced values among `nodes`, and store those that are outputs."""
        names, maps = self.names, [node for node in nodes if isinstance(node, Map)]
        lines, arrays = names.compute(maps, self.reduced, self.known), []
        for node in (node for node in nodes if node in names.outputs):
            value, place = self.known.get(node, names.values[node]), names.destination(node, self.reduced)
            lines.append(f"*({place}) = {value}[0];" if self.rows else f"part.store({place}, {value});")
        for node in maps:
            name = self.known[node] = names.values[node]
            if not self.rows and any(arg.root is node for n in self.stage.nodes if n not in maps for arg in n.args):
                arrays.append(f"alignas(64) float {name}s[SWEEP_TILE];")
                lines.append(f"store({name}s + t, {name});")
                self.known[node] = f"load({name}s + t)"
        return lines if self.rows or not lines else [*arrays, *self._each(lines)]
