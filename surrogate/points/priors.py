"""What other devices' results say about a point."""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from surrogate.points.encoding import Encoding, Point

_FAVOURITES = 256
_SAMPLE = 1024  # results from which those that a prior lacks are estimated
_RIDGE = 1.0


class Prior:
    """One device's speeds, as shares of its best. A failure counts as zero."""

    def __init__(self, speeds: Mapping[Point, float | None], encoding: Encoding, rng: random.Random) -> None:
        """At least one speed must be positive."""
        self._speeds = speeds
        points, values = list(speeds), np.nan_to_num(np.array(list(speeds.values()), float))
        self._best = float(values.max())
        self.favourites = [points[index] for index in np.argsort(-values, kind="stable")[:_FAVOURITES]]
        drawn = rng.sample(range(len(points)), min(len(points), _SAMPLE))
        rows, shares = encoding.rows([points[index] for index in drawn]).astype(float), values[drawn] / self._best
        self._centre, self._level = rows.mean(axis=0), shares.mean()
        rows -= self._centre
        self._slopes = np.linalg.solve(rows.T @ rows + _RIDGE * np.eye(rows.shape[1]), rows.T @ (shares - self._level))

    def shares(self, points: Sequence[Point], rows: np.ndarray) -> np.ndarray:
        """`rows` are the points' encoding, from which a linear fit stands in for results that the prior lacks."""
        shares = np.array([self._speeds.get(point, np.nan) or 0.0 for point in points]) / self._best
        lacking = np.isnan(shares)
        shares[lacking] = np.clip(self._level + (rows[lacking] - self._centre) @ self._slopes, 0, 1)
        return shares
