"""Compare the selection strategies, the bandit and the tuner with greedy and random search, on recorded timings."""

import argparse
import functools
import itertools
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from archive import yields
from archive.records import BEST, Attempt, Cell, title_of
from archive.selection import STRATEGIES, Selector
from archive.selection.weights import speed
from device_agents.records import InputError, Measurement, Ratio, Reason
from evolve.recordings import Recording, read_recording
from evolve.tuner import PointTuner
from mutators.bandit import Bandit
from mutators.keyless import Climber
from mutators.space import Point

BUDGETS = (25, 50, 100)
TUNER_BUDGET = 8
NOISE = 0.05

Method = Callable[[Recording, random.Random], Iterable[Point]]


def at_random(recording: Recording, rng: random.Random) -> list[Point]:
    return rng.sample(list(recording.times_ms), min(max(BUDGETS), len(recording.times_ms)))


def binning(recording: Recording, levels: int) -> tuple[tuple[int, ...], Callable[[Point], Cell]]:
    """A grid's shape and each point's cell. The three parameters with the most values are cut evenly by rank."""
    widest = sorted(enumerate(recording.space.choices.values()), key=lambda each: -len(each[1]))[:3]
    axes = [(index, values, min(levels, len(values))) for index, values in widest]
    shape = tuple(n for _, _, n in axes)
    return shape, lambda point: tuple(values.index(point[index]) * n // len(values) for index, values, n in axes)


def climb(strategy: str, bandit: bool, levels: int, recording: Recording, rng: random.Random) -> Iterator[Point]:
    """The points that a keyless search measures, from a random start. Here "greedy" takes only the best."""
    shape, cell_of = binning(recording, levels)
    selector = Selector(strategy, shape, rng)
    climber = Climber(selector, Bandit(rng) if bandit else None, rng, family=lambda attempt: 0, rules=False)
    points: dict[str, Point] = {}
    holders: dict[str, Attempt] = {}
    fastest: list[Attempt] = []

    def judge(point: Point, operator: str = "", island: int | None = None, parent: Attempt | None = None) -> Point:
        id, ms = repr(point), recording.times_ms[point]
        points[id], cell, won, reward, m = point, None, {}, 0.0, Measurement(Reason.WRONG_RESULT)
        if ms:
            fitness = recording.optimum_ms / ms  # every decision goes by ratios, so the optimum is only a unit
            cell, m = cell_of(point), Measurement(Reason.OK, speedup={"eager": Ratio(fitness, fitness, fitness)})
            leads = {t: fitness / speed(holders[t]) if t in holders else None for t in (BEST, title_of(cell, ""))}
            won = {t: lead and Ratio(lead, lead, lead) for t, lead in leads.items() if lead is None or lead > 1}
            reward = yields.reward(won, fitness, speed(holders[BEST])) if holders else 0.0
        attempt = Attempt(id, "", "parameters", m, cell, operator=operator, island=island, reward=reward)
        holders.update(dict.fromkeys(won, attempt))
        fastest[:] = sorted([*fastest, attempt], key=speed, reverse=True)[:4] if ms else fastest
        climber.learn(attempt, parent)
        return point

    def propose() -> Point | None:
        pool = list({each.id: each for each in (*holders.values(), *fastest)}.values())
        for operator, parents, island in climber.moves(holders[BEST], pool):
            first, *mate = (points[each.id] for each in parents)
            point = recording.space.move(operator, first, rng, *mate)
            if point and repr(point) not in points:
                return judge(point, operator, island, parents[0])
        return None

    for start in at_random(recording, rng):
        yield judge(start)
        if holders:
            yield from iter(propose, None)
            return


def fractions(method: Method, recording: Recording, rng: random.Random) -> list[float]:
    """The optimum's time over the best that was found, at each budget."""
    times = [recording.times_ms[point] for point in itertools.islice(method(recording, rng), max(BUDGETS))]
    return [max(recording.optimum_ms / ms if ms else 0.0 for ms in times[:budget]) for budget in BUDGETS]


def tuned(guided: bool, recording: Recording, rng: random.Random) -> list[float]:
    """From any declared point, and from one in the fastest quarter: the true worth of the point that seemed best."""
    worth = {point: recording.optimum_ms / ms for point, ms in recording.times_ms.items() if ms}
    ranked, results = sorted(worth, key=worth.__getitem__, reverse=True), []
    for declared in (rng.choice(ranked), rng.choice(ranked[: len(ranked) // 4 + 1])):
        tuner, seen = PointTuner(recording.space, rng), {}
        others = iter(tuner.next, None) if guided else (p for p in at_random(recording, rng) if p != declared)
        for point in itertools.chain([declared], itertools.islice(others, TUNER_BUDGET)):
            seen[point] = worth.get(point, 0.0) * rng.lognormvariate(0, NOISE)
            tuner.observe(point, seen[point] or None)
        results.append(worth[max(seen, key=seen.__getitem__)])
    return results


def row(name: str, score: Callable[..., list[float]], recordings: Sequence[Recording], seeds: range) -> str:
    """Means over spaces and seeds. The standard error is over seeds, since the spaces are fixed."""
    runs = [[score(each, random.Random(f"{seed} {n}")) for n, each in enumerate(recordings)] for seed in seeds]
    columns = zip(*([statistics.fmean(column) for column in zip(*run, strict=True)] for run in runs), strict=True)
    cells = (f"{statistics.fmean(c):.3f} ± {statistics.stdev(c) / len(c) ** 0.5:.3f}" for c in columns)
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replay", type=Path, help="a folder of .csv or .csv.gz files, one for each kernel and device")
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--levels", type=int, default=4, help="on each axis of the grid; 1 gives a single cell")
    options = parser.parse_args()
    if options.seeds < 2 or options.levels < 1:
        parser.error("--seeds must be at least 2, and --levels at least 1")
    try:
        recordings = [read_recording(path) for path in sorted(options.replay.glob("*.csv*"))]
    except InputError as error:
        parser.error(str(error))
    if not recordings:
        parser.error(f"{options.replay} holds no .csv or .csv.gz file")
    seeds, methods = range(options.seeds), {"random": at_random}
    for strategy, bandit in itertools.product(STRATEGIES, (False, True)):
        methods[strategy + " + bandit" * bandit] = functools.partial(climb, strategy, bandit, options.levels)
    print(f"| Search | {' | '.join(map(str, BUDGETS))} |\n| --- |" + " ---: |" * len(BUDGETS))
    for name, method in methods.items():
        print(row(name, functools.partial(fractions, method), recordings, seeds), flush=True)
    print(f"\n| {TUNER_BUDGET} noisy measurements | From any point | From the fastest quarter |\n| --- | ---: | ---: |")
    for name, guided in (("random", False), ("tuner", True)):
        print(row(name, functools.partial(tuned, guided), recordings, seeds), flush=True)
    print(f"\nFraction of the optimum ± standard error, on {len(recordings)} recorded spaces and {len(seeds)} seeds.")


if __name__ == "__main__":
    main()
