"""Describe points as rows of numbers, from the parameters' values alone: their names play no part."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Point = tuple[Any, ...]

_MOST_NAMES = 32  # values of one parameter that get a column each; any more share them
_STEPS = 8  # thresholds along one number
_MOST_FACTORS = 6  # numbers whose products are described: in pairs, and of all
_PRODUCT_STEPS = 4

# How much each kind of column is expected to matter, beside the others of its parameter.
_SHARES = {"name": 0.15, "rank": 0.5, "log": 0.5, "steps": 0.5, "power": 0.4, "twos": 0.3}
_PRODUCTS_SHARE = 0.75  # for all products together, if every parameter is a size


class Group(NamedTuple):
    """Columns that share a weight. Over the choices, their variances add up to one."""

    kind: str
    parameters: tuple[int, ...]
    width: int
    share: float  # of the variation in speed, before anything is measured


class Encoding:
    """A value that is not among the choices is described as well as its number allows."""

    def __init__(self, choices: Sequence[Sequence[Any]]) -> None:
        self._axes = [_Axis(values) for values in choices]
        self.groups: list[Group] = []
        varied = sum(bool(axis.kinds) for axis in self._axes)
        for index, axis in enumerate(self._axes):
            total = sum(_SHARES[kind] for kind, _ in axis.kinds) * varied
            self.groups += [Group(kind, (index,), width, _SHARES[kind] / total) for kind, width in axis.kinds]
        sizes = [(index, part) for index, axis in enumerate(self._axes) for part in axis.sizes]
        sizes.sort(key=lambda each: -np.ptp(self._axes[each[0]].logs(each[1])))
        factors = tuple(sizes[:_MOST_FACTORS])
        weights: dict[tuple[tuple[int, int], ...], int] = dict.fromkeys(itertools.combinations(factors, 2), 1)
        if len(factors) > 2:
            weights[factors] = 2
        self._products = [_Product(self._axes, each) for each in weights]
        for product, weight in zip(self._products, weights.values(), strict=True):
            share = _PRODUCTS_SHARE * len(factors) / varied * weight / sum(weights.values())
            self.groups.append(Group("product", product.parameters, _PRODUCT_STEPS, share))
        self._kinds = np.array([group.kind for group in self.groups for _ in range(group.width)], str)

    def rows(self, points: Sequence[Point]) -> np.ndarray:
        """A row for each of one or more points, with the columns of `groups` in order."""
        # zip(*points) would make an iterator for each point, and so many objects set off full garbage collections.
        columns = ((axis, map(operator.itemgetter(index), points)) for index, axis in enumerate(self._axes))
        codes = [np.fromiter(map(axis.__getitem__, values), np.intp, len(points)) for axis, values in columns]
        own = [axis.table.take(each, axis=0) for axis, each in zip(self._axes, codes, strict=True)]
        return np.hstack(own + [product.columns(codes) for product in self._products])

    def roundness(self, rows: np.ndarray) -> np.ndarray:
        """Higher where more values are powers of two. Over the choices, its variance is one or it is all zero."""
        return _pooled(rows[:, self._kinds == "power"])

    def extremeness(self, rows: np.ndarray) -> np.ndarray:
        """Zero in the middle of every range of numbers, and higher towards their ends."""
        return _pooled(np.square(rows[:, self._kinds == "rank"]))


class _Axis(dict[Any, int]):
    """One parameter: the row of `table` for each of its values."""

    def __init__(self, choices: Sequence[Any]) -> None:
        super().__init__((value, code) for code, value in enumerate(dict.fromkeys(choices)))
        self._count = len(self)
        parts = [_numbers_in(value) for value in self]
        alike = len({len(each) for each in parts}) == 1
        self._numbers = np.array(parts if alike else [()] * len(parts), float)
        self._levels = [np.unique(column) for column in self._numbers.T]
        self.sizes = [part for part, levels in enumerate(self._levels) if 0 < 1.01 * levels[0] < levels[-1]]
        blocks = list(self._describe(np.arange(len(self)), self._numbers))
        self._scales = [(block.mean(axis=0), math.sqrt(block.var(axis=0).sum())) for _, block in blocks]
        self.kinds = [(kind, b.shape[1]) for (kind, b), (_, spread) in zip(blocks, self._scales, strict=True) if spread]
        self.table = self._scaled(blocks)

    def __missing__(self, value: Any) -> int:
        numbers = _numbers_in(value)
        row = np.array([numbers if len(numbers) == len(self._levels) else self._numbers[0]], float)
        self._numbers = np.vstack([self._numbers, row])
        self.table = np.vstack([self.table, self._scaled(list(self._describe(np.array([-1]), row)))])
        self[value] = len(self)
        return self[value]

    def logs(self, part: int) -> np.ndarray:
        return np.log2(np.maximum(self._numbers[:, part], self._levels[part][0] / 2)).astype(np.float32)

    def _scaled(self, blocks: Sequence[tuple[str, np.ndarray]]) -> np.ndarray:
        kept = [(b - mean) / spread for (_, b), (mean, spread) in zip(blocks, self._scales, strict=True) if spread]
        return np.hstack([np.empty((len(blocks[0][1]), 0)), *kept]).astype(np.float32)

    def _describe(self, codes: np.ndarray, numbers: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        named = np.where(codes < 0, -1, codes % _MOST_NAMES)
        yield "name", (named[:, None] == np.arange(min(self._count, _MOST_NAMES))).astype(float)
        for column, levels in zip(numbers.T, self._levels, strict=True):
            if len(levels) < 2 or self._count < 3:
                continue
            values = column[:, None]
            ranks = np.interp(values, levels, np.arange(len(levels)))
            edges = np.linspace(0, len(levels) - 1, min(len(levels), _STEPS + 1))
            yield "rank", ranks
            yield "steps", np.clip((ranks - edges[:-1]) / edges[1], 0, 1)
            if levels[0] > 0:
                yield "log", np.log2(np.maximum(values, levels[0] / 2))
            if levels[0] >= 0 and (levels % 1 == 0).all():
                whole = np.clip(values, 1, 2**53).astype(np.int64)
                twos = whole & -whole
                yield "power", (twos == whole).astype(float)
                yield "twos", np.log2(twos)


class _Product:
    """Steps along the product of some sizes, as tiles and blocks multiply into threads, registers and bytes."""

    def __init__(self, axes: Sequence[_Axis], factors: Sequence[tuple[int, int]]) -> None:
        self.parameters = tuple(dict.fromkeys(index for index, _ in factors))
        self._factors = [(axes[index], index, part) for index, part in factors]
        spaced = [np.quantile(axis.logs(part), np.linspace(0, 1, 256)) for axis, _, part in self._factors]
        logs = np.random.default_rng(0).permuted(spaced, axis=1).sum(axis=0)
        self._edges = np.linspace(logs.min(), logs.max(), _PRODUCT_STEPS + 1, dtype=np.float32)
        steps = self._steps(logs.astype(np.float32))
        self._mean, self._spread = steps.mean(axis=0), math.sqrt(steps.var(axis=0).sum())

    def columns(self, codes: Sequence[np.ndarray]) -> np.ndarray:
        logs = np.sum([axis.logs(part)[codes[index]] for axis, index, part in self._factors], axis=0)
        return (self._steps(logs) - self._mean) / self._spread

    def _steps(self, logs: np.ndarray) -> np.ndarray:
        return np.clip((logs - self._edges[:-1, None]) / (self._edges[1] - self._edges[0]), 0, 1).T


def _pooled(columns: np.ndarray) -> np.ndarray:
    return columns.sum(axis=1, dtype=float) / math.sqrt(columns.shape[1] or 1)


def _numbers_in(value: Any) -> tuple[float, ...]:
    """Those of a number or a tuple of numbers. Anything else has none, and is only equal to another value or not."""
    parts = value if isinstance(value, tuple) else (value,)
    return parts if all(isinstance(part, int | float) and abs(part) < 1e100 for part in parts) else ()
