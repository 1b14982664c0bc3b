"""Measure a front's baselines and elites again, once its driver, compiler or PyTorch has changed."""

from collections.abc import Mapping, Sequence

from archive.records import BEST
from archive.store import Store
from device_agents.baselines import LABELS
from evolve.contest import Contest

Software = Mapping[str, str]


def changes(known: Software, in_use: Sequence[Software]) -> str:
    """In words. There are none while some device still has the `known` versions, so a mixed farm does not flap."""
    found = [
        ", ".join(f"{name} from {known[name]} to {now}" for name, now in each.items() if known.get(name, now) != now)
        for each in in_use
    ]
    return found[0] if found and all(found) else ""


async def measure_again(store: Store, contest: Contest, baseline_ms: dict[str, float]) -> None:
    """It takes nothing from the budget. A holder that fails gives way to the one before it, which is measured too."""
    fresh: set[str] = set()
    while stale := [
        each
        for each in (store.holders[BEST], *store.made_by("baseline"), *store.holders.values())
        if each.id not in fresh and contest.can_run(each.source)
    ]:
        fresh.add(stale[0].id)
        await contest.check_again(stale[0])
    fastest = max(store.holders.values(), key=lambda each: (each.id in fresh, each.measurement.fitness or 0))
    if fastest.id in fresh and fastest.id != store.holders[BEST].id:
        await contest.rank(contest.again(fastest))
    await contest.settle()
    best = store.holders[BEST]
    if best.mutator == "baseline" and best.note != LABELS[min(baseline_ms, key=baseline_ms.__getitem__)]:
        await contest.enter_baseline(baseline_ms)
