"""Rewards for training a forecaster. Each takes a reply's text and the true bin. An unreadable reply earns 0."""

from collections.abc import Callable, Sequence

from surrogate.llm import read_forecast
from surrogate.metrics import accuracy, brier, crps


def correctness_reward(reply: str, bin: int) -> float:
    """1 if the likeliest bin is the true one. Bins that tie share it, so that hedging earns no more than chance."""
    forecast = read_forecast(reply)
    return accuracy(forecast.probabilities, bin) if forecast else 0.0


def brier_reward(reply: str, bin: int) -> float:
    """Correctness + 1 - Brier: from 0 to 2."""
    return _shaped(reply, bin, brier)


def crps_reward(reply: str, bin: int) -> float:
    """Correctness + 1 - CRPS: from 0 to 2."""
    return _shaped(reply, bin, crps)


def _shaped(reply: str, bin: int, loss: Callable[[Sequence[float], int], float]) -> float:
    forecast = read_forecast(reply)
    return accuracy(forecast.probabilities, bin) + 1 - loss(forecast.probabilities, bin) if forecast else 0.0


REWARDS = {"correctness": correctness_reward, "brier": brier_reward, "crps": crps_reward}
