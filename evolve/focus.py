"""Among the tasks on one kind of device, those that have long gained nothing wait for those that still do."""

from collections.abc import Sequence

from evolve.front import Front

_PATIENCE = 30  # candidates in each language since its last new best, which a task always gets
_LEEWAY = 2.0  # times as many as the task that gained last has had, so that none waits for ever


def _barren(front: Front) -> float:
    return front.goals.since_the_best() / max(sum(search.proposes for search in front.searches.values()), 1)


def resting(fronts: Sequence[Front]) -> set[Front]:
    """`fronts` are those that could use a device now. On each kind of device, at least one goes on."""
    barren = {front: _barren(front) for front in fronts if front.ready and not front.seeding}
    least: dict[str, float] = {}
    for front, count in barren.items():
        least[front.device.kind] = min(count, least.get(front.device.kind, count))
    return {front for front, count in barren.items() if count > max(_PATIENCE, _LEEWAY * least[front.device.kind])}
