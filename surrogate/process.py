"""A Gaussian process over given covariances, whose weights are learnt."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Kernel

_DOUBT = 1.5  # the standard deviation of each log variance about its first guess
_STEPS = 12


class _Weighted(Kernel):
    """Its inputs are row numbers. `parts` is a function, since scikit-learn copies any other argument."""

    def __init__(self, parts: Callable[[], tuple[np.ndarray, np.ndarray]], logs: np.ndarray) -> None:
        self.parts, self.logs = parts, logs

    @property
    def theta(self) -> np.ndarray:
        return self.logs

    @theta.setter
    def theta(self, logs: np.ndarray) -> None:
        self.logs = logs

    @property
    def bounds(self) -> np.ndarray:
        return np.tile([-12.0, 3.0], (len(self.logs), 1))

    def _check_bounds_params(self) -> None:
        """The prior keeps the weights in bounds."""

    def __call__(self, X: np.ndarray, Y: np.ndarray | None = None, eval_gradient: bool = False) -> Any:
        rows, columns = (slice(int(each[0, 0]), int(each[-1, 0]) + 1) for each in (X, X if Y is None else Y))
        fixed, free = self.parts()
        terms = free[:, rows, columns] * np.exp(self.logs)[:, None, None]
        total = fixed[rows, columns] + terms.sum(axis=0)
        return (total, np.moveaxis(terms, 0, -1)) if eval_gradient else total

    def diag(self, X: np.ndarray) -> np.ndarray:
        return np.diagonal(self(X)).copy()

    def is_stationary(self) -> bool:
        return False


def predict(
    fixed: np.ndarray, free: np.ndarray, targets: np.ndarray, logs: np.ndarray, first_guess: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and deviation for each row past the `targets`, and the log weights of the `free` covariances.

    With a `first_guess`, those are learnt anew, from `logs` on.
    """

    def optimise(objective: Callable[..., Any], start: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, float]:
        def with_prior(theta: np.ndarray) -> tuple[float, np.ndarray]:
            (value, gradient), off = objective(theta), (theta - first_guess) / _DOUBT
            return value + off @ off / 2, gradient + off / _DOUBT

        found = minimize(with_prior, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"maxiter": _STEPS})
        return found.x, found.fun

    numbers = np.arange(len(fixed), dtype=float)[:, None]
    process = GaussianProcessRegressor(
        _Weighted(lambda: (fixed, free), logs), alpha=1e-4, optimizer=None if first_guess is None else optimise
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        process.fit(numbers[: len(targets)], targets)
    return (*process.predict(numbers[len(targets) :], return_std=True), process.kernel_.theta)
