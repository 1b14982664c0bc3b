"""The ways in which two measured kernels can be alike. Each is a covariance, and the learner finds its weight."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from surrogate.cases import Kernel, Setting
from surrogate.features import features_of

_MOST_PARAMETERS = 48


class Row(NamedTuple):
    setting: Setting
    kernel: Kernel


# The standard deviation of the log speed that each way is taken to explain, until results say otherwise.
FIRST_GUESS = {
    "family": 0.2,  # much of the same code
    "edit": 0.08,  # nearly the same code
    "structure": 0.04,  # the same code but for its PARAMS
    "values": 0.08,  # parameters of the same name, whatever the code
    "point": 0.06,  # the same structure, at nearby values
    "resources": 0.08,
    "task": 0.12,  # like code and values on another device
    "habits": 0.08,  # words and values on any task
}


def _equal(keys: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    return np.asarray(codes[:, None] == codes)


def _agreement(values: Sequence[object]) -> np.ndarray:
    """From 0 to 1. Numbers are as near as their ranks, and other values are equal or not."""
    equal = _equal(values)
    numbers = [value for value in values if isinstance(value, int | float)]
    if len(numbers) < len(values):
        return equal.astype(float)
    ranks = np.unique(np.array(numbers, dtype=float), return_inverse=True)[1]
    return np.asarray(0.3 * equal + 0.7 * (1 - abs(ranks[:, None] - ranks) / max(ranks.max(), 1)))


def _named(tables: Sequence[dict[str, object]]) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the mean agreement of the values that both name, and the sum of their disagreement."""
    holders: dict[str, list[int]] = {}
    for index, table in enumerate(tables):
        for name in table:
            holders.setdefault(name, []).append(index)
    agree, differ = np.zeros((2, len(tables), len(tables)))
    for name, rows in sorted(holders.items(), key=lambda item: -len(item[1]))[:_MOST_PARAMETERS]:
        values = [tables[index][name] for index in rows]
        if len(set(values)) > 1:
            agreement = _agreement(values)
            agree[np.ix_(rows, rows)] += agreement
            differ[np.ix_(rows, rows)] += 1 - agreement
    scale = np.sqrt(np.maximum(agree.diagonal(), 1))
    return agree / scale / scale[:, None], differ


def likenesses(rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
    """Which pairs share a setting, and a matrix for each of `FIRST_GUESS`."""
    features = [features_of(row.kernel.source) for row in rows]
    structures = {each.structure: each.words for each in features}
    words, places = np.array([*structures.values()]), {key: index for index, key in enumerate(structures)}
    at = [places[each.structure] for each in features]
    cosine = (words @ words.T).astype(float)[np.ix_(at, at)]
    apart = np.maximum(1 - cosine, 0)
    here, task = _equal([row.setting for row in rows]), _equal([row.setting.task for row in rows])
    device, structure = _equal([row.setting.device for row in rows]), _equal(at)
    values, differ = _named([each.params for each in features])
    resources = _named([dict(row.kernel.resources) for row in rows])[0]
    family, point = np.exp(-apart / 0.3), structure * np.exp(-differ)
    ways = {
        "family": here * family,
        "edit": here * np.exp(-apart / 0.04),
        "structure": here * structure,
        "values": here * values,
        "point": here * point,
        "resources": device * resources,
        "task": task * (family + values + point) / 2,
        "habits": cosine + values / 2,
    }
    return here, np.array([ways[name] for name in FIRST_GUESS], dtype=float)
