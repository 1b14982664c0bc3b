"""A Gaussian process over encoded points, which learns how much each group of columns matters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surrogate.points.encoding import Group

# Variances that are expected before anything is learnt.
_JOINT, _LINEAR, _NOISE, _LEVEL = 0.6, 0.4, 0.01, 1.0
_NEAR = 0.5  # half the expected squared distance between two random points, in length scales
# Standard deviations of the terms in a weight's logarithm.
_BY_PARAMETER, _BY_KIND, _BY_GROUP, _BY_PART, _BY_NOISE = 1.0, 0.8, 0.8, 0.3, 1.0
_RATE = 0.15


class Forecast(NamedTuple):
    mean: np.ndarray
    doubt: np.ndarray  # a standard deviation


class Process:
    """For values of about unit variance around zero.

    The covariance has a linear part, in which each column acts alone, and a Matérn part, in which they interact.
    Both weigh each group of columns. A weight's logarithm is a sum of normal terms: one for its parameter, one for
    its kind, one for its part and one of its own. So a few measurements teach what many groups share.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        count = len(groups)
        self._group_of = np.repeat(np.arange(count), [group.width for group in groups])
        shares = np.array([group.share for group in groups])
        self._expected = np.concatenate([_NEAR * shares, _LINEAR * shares, [_JOINT, _NOISE]])
        parameters = sorted({index for group in groups for index in group.parameters})
        kinds = sorted({group.kind for group in groups})
        shared = np.zeros((count, len(parameters) + len(kinds)))
        for row, group in zip(shared, groups, strict=True):
            for index in group.parameters:
                row[parameters.index(index)] = _BY_PARAMETER / len(group.parameters)
            row[len(parameters) + kinds.index(group.kind)] = _BY_KIND
        parts = _BY_PART * np.repeat(np.eye(2), count, axis=0)
        terms = np.hstack([np.tile(np.hstack([shared, _BY_GROUP * np.eye(count)]), (2, 1)), parts])
        self._terms = np.zeros((2 * count + 2, terms.shape[1] + 2))
        self._terms[:-2, :-2], self._terms[-2, -2], self._terms[-1, -1] = terms, _BY_PART, _BY_NOISE
        self._learnt = np.zeros(self._terms.shape[1])
        self._pace = np.ones_like(self._learnt)

    def learn(self, rows: np.ndarray, values: np.ndarray, steps: int) -> None:
        """Move the weights towards the most probable ones. Each call goes on from the last."""
        rows = rows.astype(float)
        for _ in range(steps):
            slope = self._terms.T @ self._slope(rows, values) - self._learnt
            self._pace = 0.8 * self._pace + 0.2 * slope**2
            self._learnt += _RATE * slope / np.sqrt(self._pace + 0.1)

    def forecast(self, rows: np.ndarray, values: np.ndarray, asked: np.ndarray) -> Forecast:
        """`rows` may go on past `values`: those are being measured, so they lessen the doubt and leave the mean."""
        near, linear, joint, noise = self._weights()
        known = rows.astype(float)
        among = joint * _matern(known, known, near)[0] + (known * linear) @ known.T + _LEVEL
        root = np.linalg.inv(np.linalg.cholesky(among + noise * np.eye(len(rows)))).astype(np.float32)
        near, linear = near.astype(np.float32), linear.astype(np.float32)
        across = joint * _matern(rows, asked, near)[0] + (rows * linear) @ asked.T + _LEVEL
        whitened, count = root @ across, len(values)
        mean = (root[:count, :count] @ values.astype(np.float32)) @ whitened[:count]
        variance = joint + _LEVEL + np.square(asked) @ linear - np.einsum("ij,ij->j", whitened, whitened)
        return Forecast(mean.astype(float), np.sqrt(np.maximum(variance, 1e-6), dtype=float))

    def _weights(self) -> tuple[np.ndarray, np.ndarray, float, float]:
        weights = self._expected * np.exp(self._terms @ self._learnt)
        near, linear = weights[:-2].reshape(2, -1)[:, self._group_of]
        return near, linear, float(weights[-2]), float(weights[-1]) + 1e-3

    def _slope(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Of the log likelihood, in the logarithm of each weight."""
        near, linear, joint, noise = self._weights()
        correlation, fall = _matern(rows, rows, near)
        inverse = np.linalg.inv(joint * correlation + (rows * linear) @ rows.T + _LEVEL + noise * np.eye(len(rows)))
        solved = inverse @ values
        pull = (np.outer(solved, solved) - inverse) / 2
        apart = -1.5 * joint * pull * fall
        by_near = 2 * near * (apart.sum(axis=0) @ np.square(rows) - (apart @ rows * rows).sum(axis=0))
        by_linear = linear * (pull @ rows * rows).sum(axis=0)
        by_group = [np.bincount(self._group_of, each) for each in (by_near, by_linear)]
        return np.concatenate([*by_group, [joint * (pull * correlation).sum(), noise * pull.trace()]])


def _matern(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The correlation of order 3/2, and its exponential factor."""
    squares = (first * (-6 * weights)) @ second.T
    squares += (np.square(first) @ (3 * weights))[:, None]
    squares += np.square(second) @ (3 * weights)
    distance = np.sqrt(np.maximum(squares, 0, out=squares), out=squares)
    fall = np.exp(-distance)
    return (1 + distance) * fall, fall
