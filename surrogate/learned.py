"""The learned forecaster. It needs no key, and learns from each result, on this device and on others."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from surrogate import bins, odds
from surrogate.cases import EXAMPLES, Case, Forecast, Kernel, Setting
from surrogate.features import features_of
from surrogate.likeness import FIRST_GUESS, Row, likenesses

OWN, FASTEST, OTHERS = 128, 32, 96  # results that one fit uses: of its setting, the fastest among those, and of others
_MOST_SETTINGS = 256
_FEWEST = 3
_MOST_CASES = 64  # in one fit
_NOISE = (0.03, 0.07)  # of a full timing, and of a screen
_FIRST_LOGS = 2 * np.log([*FIRST_GUESS.values(), *_NOISE])
_CUSHION = 0.3  # of the top speed, added to each, so that how slow the slowest are counts for little
_RELEARN = 1.25  # the weights are learnt again when a setting's results have grown by this factor
_FAILURES_AT_FIRST = 0.3, 4.0  # so many in so many


class Learner:
    """Its memory, and the cost of a forecast, are bounded. `revision` rises with each result."""

    def __init__(self) -> None:
        self._known: dict[Setting, dict[str, Kernel]] = {}
        self._observed: dict[Setting, int] = {}
        self._weights: dict[Setting, tuple[int, np.ndarray]] = {}
        self.revision = 0

    @property
    def ready(self) -> bool:
        return self.revision >= _FEWEST

    def observe(self, setting: Setting, kernel: Kernel) -> None:
        """A later result for the same source replaces the earlier."""
        if not kernel.speed and not kernel.failure:
            return
        known = self._known[setting] = self._known.pop(setting, {})
        known.pop(kernel.source, None)
        known[kernel.source] = kernel
        self._observed[setting], self.revision = self._observed.get(setting, 0) + 1, self.revision + 1
        if len(known) > OWN:
            speeds = {source: kernel.speed or 0.0 for source, kernel in known.items()}
            fastest = set(sorted(speeds, key=speeds.__getitem__, reverse=True)[:FASTEST])
            del known[next(source for source in known if source not in fastest)]
        if len(self._known) > _MOST_SETTINGS:
            oldest = next(iter(self._known))
            for table in (self._known, self._observed, self._weights):
                table.pop(oldest, None)

    def nearest(self, setting: Setting, kernel: Kernel, count: int) -> tuple[Kernel, ...]:
        """The setting's measured kernels that are most like this one in code, and then in parameters."""
        ours = features_of(kernel.source)

        def likeness(other: Kernel) -> tuple[float, int]:
            theirs = features_of(other.source)
            return round(float(ours.words @ theirs.words), 4), len(ours.params.items() & theirs.params.items())

        others = (each for each in self._known.get(setting, {}).values() if each.source != kernel.source)
        return tuple(heapq.nlargest(count, others, key=likeness))

    def with_examples(self, case: Case) -> Case:
        """The nearest, but only so many points of any one template, so that other code is seen too."""
        nearest = (k for k in self.nearest(case.setting, case.candidate, OWN) if k.source != case.anchor.source)
        templates: dict[int, list[Kernel]] = {}
        for kernel in nearest:
            templates.setdefault(features_of(kernel.source).structure, []).append(kernel)
        examples = (kernel for points in templates.values() for kernel in points[: EXAMPLES // 2])
        return dataclasses.replace(case, examples=tuple(itertools.islice(examples, EXAMPLES)))

    def forecast(self, cases: Sequence[Case]) -> list[Forecast | None]:
        """None while it knows too little."""
        found: dict[int, Forecast] = {}
        for setting in dict.fromkeys(case.setting for case in cases) if self.ready else ():
            places = [index for index, case in enumerate(cases) if case.setting == setting and case.anchor.speed]
            for start in range(0, len(places), _MOST_CASES):
                batch = places[start : start + _MOST_CASES]
                with _one_thread():
                    found.update(zip(batch, self._forecast(setting, [cases[i] for i in batch]), strict=True))
        return [found.get(index) for index in range(len(cases))]

    def _rows(self, setting: Setting, cases: list[Case]) -> list[Row]:
        """This setting's results, then those of the same task, the same device and the rest, the latest first."""
        own = {case.anchor.source: case.anchor for case in cases} | self._known.get(setting, {})
        others = [each for each in reversed(self._known) if each != setting]
        others.sort(key=lambda each: (each.task != setting.task, each.device != setting.device))
        kin = sum(each.task == setting.task for each in others)
        share = max(OTHERS // max(kin or len(others), 1), 8)
        borrowed = (Row(each, kernel) for each in others for kernel in _sample(self._known[each], share))
        return [*(Row(setting, kernel) for kernel in own.values()), *itertools.islice(borrowed, OTHERS)]

    def _forecast(self, setting: Setting, cases: list[Case]) -> list[Forecast]:
        from surrogate.process import predict

        known = self._rows(setting, cases)
        timed, failed = [row for row in known if row.kernel.speed], [row for row in known if not row.kernel.speed]
        rows = [*timed, *(Row(setting, case.candidate) for case in cases), *failed]
        here, ways = likenesses(rows)
        tops: dict[Setting, float] = {}
        for row in timed:
            tops[row.setting] = max(tops.get(row.setting, 0.0), row.kernel.speed or 0.0)
        targets = np.log([(row.kernel.speed or 0.0) / tops[row.setting] + _CUSHION for row in timed])
        count = len(timed) + len(cases)
        rough = np.array([row.kernel.rough for row in timed] + [any(row.kernel.rough for row in timed)] * len(cases))
        free = np.array([*ways[:, :count, :count], np.diag(~rough), np.diag(rough)])
        seen = self._observed.get(setting, 0)
        learnt_at, logs = self._weights.get(setting, (-1, _FIRST_LOGS))
        due = seen > min(_RELEARN * learnt_at, learnt_at + OWN // 4)
        means, deviations, logs = predict(here[:count, :count] * 1.0, free, targets, logs, _FIRST_LOGS if due else None)
        if due and seen:
            self._weights[setting] = seen, logs
        failures = _failures(ways, len(timed), len(cases))
        return [
            _as_forecast(mean, deviation, (case.anchor.speed or 1.0) / tops[setting], failure)
            for case, mean, deviation, failure in zip(cases, means, deviations, failures, strict=True)
        ]


def _sample(known: dict[str, Kernel], count: int) -> list[Kernel]:
    """The fastest quarter, and the rest evenly from fast to failed."""
    ranked = sorted(known.values(), key=lambda each: -(each.speed or 0.0))
    top, rest = ranked[: count // 4], ranked[count // 4 :]
    return top + rest[:: math.ceil(len(rest) / (count - count // 4)) or 1]


def _failures(ways: np.ndarray, passed: int, asked: int) -> np.ndarray:
    """The chance that each candidate fails: the base rate, moved by how those most like it did."""
    from sklearn.kernel_ridge import KernelRidge

    known = np.r_[:passed, passed + asked : ways.shape[1]]
    failed = (known >= passed).astype(float)
    rate = (failed.sum() + _FAILURES_AT_FIRST[0]) / (len(known) + _FAILURES_AT_FIRST[1])
    if not failed.any():
        return np.full(asked, rate)
    alike = ways.mean(axis=0)
    ridge = KernelRidge(alpha=0.2, kernel="precomputed").fit(alike[np.ix_(known, known)], failed - rate)
    return np.asarray(np.clip(rate + ridge.predict(alike[passed : passed + asked, known]), rate / 8, 0.95))


def _as_forecast(mean: float, deviation: float, anchor: float, failure: float) -> Forecast:
    """`anchor` is its share of the top speed."""
    scale = 0.85 * max(deviation, 0.01)  # the heavier tails make up the rest
    probabilities = odds.between(odds.below((np.log(np.array(bins.EDGES) * anchor + _CUSHION) - mean) / scale))
    middle = max(math.exp(mean) - _CUSHION, 0.02)
    spread = math.log(max(math.exp(mean + scale) - _CUSHION, 1.02 * middle) / middle)
    return Forecast(tuple(probabilities.tolist()), float(failure), math.log(middle / anchor), spread)


@functools.cache
def load_libraries() -> Any:
    """It takes a second, so it is put off until a forecast is wanted. Returns a hold on their threads."""
    from threadpoolctl import ThreadpoolController

    import surrogate.process  # noqa: F401 (it loads the libraries that are to be held)

    return ThreadpoolController()


def _one_thread() -> AbstractContextManager[None]:
    """Kernels may be being timed on this same processor."""
    return load_libraries().limit(limits=1)
