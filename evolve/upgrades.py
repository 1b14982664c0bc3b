"""Measure a front's baselines and elites again, once its driver, compiler or PyTorch has changed."""

from collections.abc import Mapping, Sequence

from archive.records import BEST, Attempt
from archive.store import Store
from device_agents.baselines import LABELS
from evolve.contest import Contest

Software = Mapping[str, str]


def newest(known: Software, in_use: Sequence[Software]) -> dict[str, str]:
    """A `known` version stands while some device has it, so a mixed farm does not flap, or none has the tool at all."""
    versions = dict(known)
    for name in dict.fromkeys(name for each in in_use for name in each):
        if known.get(name) not in (found := [each[name] for each in in_use if name in each]):
            versions[name] = found[0]
    return versions


class Upgrades:
    """What is outdated is marked in the archive, so the work carries on from wherever it was cut short."""

    def __init__(self, store: Store, contest: Contest) -> None:
        self._store, self._contest = store, contest
        self._known = store.software()
        self._tried: set[str] = set()  # a baseline that fails keeps its mark
        self._holders: Mapping[str, Attempt] = {}
        self._outdated: list[Attempt] = []

    def notice(self, in_use: Sequence[Software]) -> str:
        """Record the versions, and say in words which have changed."""
        known, self._known = self._known, newest(self._known, in_use)
        changes = [
            f"{name} from {old} to {self._known[name]}" for name, old in known.items() if old != self._known[name]
        ]
        if self._known != known:
            self._store.record_software(self._known, changed=bool(changes))
            self._tried.clear()
        return ", ".join(changes)

    def owed(self) -> list[Attempt]:
        """The outdated holders that an agent could measure now, the best first."""
        if (holders := self._store.holders) is not self._holders:
            titles = sorted(holders, key=lambda title: title != BEST)
            self._holders, self._outdated = holders, [holders[title] for title in titles if holders[title].outdated]
        return [each for each in self._outdated if each.id not in self._tried and self._contest.can_run(each.source)]

    async def measure_again(self, baseline_ms: dict[str, float]) -> None:
        """It takes nothing from the budget. A holder that fails gives way to the one before, which is then owed."""
        store, contest = self._store, self._contest
        baselines = [each for each in store.made_by("baseline") if each.outdated]
        while owed := [each for each in baselines if each.id not in self._tried] or self.owed():
            await contest.check_again(owed[0])
            self._tried.add(owed[0].id)
        fastest = max(store.holders.values(), key=lambda each: (not each.outdated, each.measurement.fitness or 0))
        if not fastest.outdated and fastest.id != store.holders[BEST].id:
            await contest.rank(contest.again(fastest))
        await contest.settle()
        best = store.holders[BEST]
        if best.mutator == "baseline" and best.note != LABELS[min(baseline_ms, key=baseline_ms.__getitem__)]:
            await contest.enter_baseline(baseline_ms)
