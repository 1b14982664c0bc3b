"""`pytest -m gpu`: each family's Triton starters, drawn on the card and given the full check."""

import pytest

from device_agents.records import Depth, Task
from tests.device_agents.triton_starter_cases import ONE_OF_EACH, OTHERS

pytestmark = pytest.mark.gpu

CASES = ONE_OF_EACH | {name: OTHERS[name] for name in ("batched", "upper", "deep", "dilated phases", "column product")}


@pytest.mark.parametrize("name", CASES)
def test_every_starter_passes_the_full_check(card, verdict, name):
    task = Task(name, CASES[name].source)
    found = card.starters(task)
    assert any(CASES[name].family in note for note, _ in found["seeds"]), found
    for note, source in found["seeds"]:
        result = verdict(source, Depth.FULL, task, rehearsed=False)
        assert result.accepted, f"{note}: {result.message}"
        assert result.own_kernel
