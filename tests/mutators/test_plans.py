import collections
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mutators.plans import MOST_PLANS, Planner
from mutators.prompts import repair_prompt
from tests.mutators.ideas import CPP, PROBLEM, attempt, empty_rows
from tests.scripted_llm import operation_of

PACK, FUSE, TILE = "pack the weights once", "fuse the bias into the product", "tile the rows for the L2 cache"
FILE = f"```python\n{CPP.example}```\n"
PARENT = attempt(2.0)


class Restarting:
    """Makes each call on a new Planner, as separate commands do."""

    def __init__(self):
        self.rows = empty_rows("plans")

    def __getattr__(self, name):
        return getattr(Planner(self.rows), name)

    def listed(self):
        return [(plan.text, pytest.approx(plan.expected)) for plan in self.open(100)]

    def column(self, name):
        return [row[name] for row in self.rows.select("1 ORDER BY number")]


@pytest.fixture
def planner():
    return Restarting()


@pytest.fixture
def rng():
    return random.Random(0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Idea (1.3x): {PACK}", 1.3),
        (f"**Idea (1.3x):** {PACK}", 1.3),
        (f"- **Idea 2 (~1.3\xd7)**: {PACK}", 1.3),
        (f"1. IDEA [about 1,3 x] - {PACK}", 1.3),
        (f"### Idea (+30%): {PACK}", 1.3),
        (f"> Idea 1.3x: {PACK}", 1.3),
        (f"Idea (1.2-1.3x): {PACK}", 1.3),
        (f"Idea (1.3): {PACK}", 1.3),
        (f"Idea: {PACK} (1.3x)", 1.3),
        (f"\ufeffidea: {PACK}\r\n", 1.15),
        (f"Idea (unsure): {PACK}", 1.15),
        (f"Idea (900x): {PACK}", 4),
        (f"Idea (0x): {PACK}", 1.15),
        (f"**Ideas for later:**\n\n- (1.3x) {PACK}\n\nThat is all.\n- not this one", 1.3),
        (f"<think>\nIdea: {FUSE}\n</think>\nIdea (1.3x): {PACK}", 1.3),
        (f"```\nIdea (1.3x): {PACK}\n```", 1.3),
        (json.dumps({"code": CPP.example, "ideas": [f"(1.3x) {PACK}"]}), 1.3),
        (f"Idea (1.3x): {PACK}\n<<<<<<< SEARCH\nIdea: {FUSE}\n", 1.3),
    ],
)
def test_an_idea_is_read_whatever_its_markup(planner, text, expected):
    assert planner.absorb(text, "a") == 1
    assert planner.listed() == [(PACK, expected)]


DOCUMENTED = f'"""\nIdea: {PACK}\n"""\n# Idea: {FUSE}\n{CPP.example}'


@pytest.mark.parametrize(
    "text",
    [
        DOCUMENTED,
        f"```python\n{DOCUMENTED}```",
        f"<<<<<<< SEARCH\na\n=======\nIdea: {PACK}\n>>>>>>> REPLACE",
        f"The idea: {PACK}\nIdeally: {FUSE}\nIdea: none\nIdea (2x):",
        f"Idea: {PACK}\n" + "x" * 3_000_000,
    ],
    ids=["bare file", "fenced file", "edit", "prose", "too long"],
)
def test_code_and_ordinary_prose_hold_no_ideas(planner, text):
    assert planner.absorb(text, "a") == 0


@pytest.mark.parametrize(("code", "filed"), [(FILE, 3), (CPP.example, 3), ("", 8)], ids=["fenced", "bare", "no code"])
def test_a_kernel_carries_three_ideas_and_a_plans_reply_more(planner, code, filed):
    assert planner.absorb(code + "".join(f"Idea: unroll by {n}\n" for n in range(20)), "a") == filed


def test_near_duplicates_merge_and_a_settled_idea_does_not_return(planner, rng):
    assert planner.absorb(f"Idea (1.2x): {PACK}\nIdea (2.7x): Packing weights once.", "a") == 1
    assert planner.listed() == [(PACK, 1.8)]
    planner.settle(planner.choose(rng).number, attempt(3.0), PARENT)
    assert planner.absorb(f"Idea: {PACK}\nIdea: pack the inputs in each call", "b") == 1


def test_a_full_backlog_keeps_the_best(planner):
    for n in range(40):
        planner.absorb(f"Idea (1.{50 + n}x): unroll by {n}", None)
    assert [text for text, _ in planner.listed()] == [f"unroll by {39 - n}" for n in range(MOST_PLANS)]
    assert planner.absorb(f"Idea (1.1x): {PACK}", None) == 0
    assert len(planner.column("text")) == 40


@pytest.mark.parametrize(
    ("review", "left"),
    [
        ("Plan 2 (2x)", [(FUSE, 2), (PACK, 1.5)]),
        ("- **Plan #2**: 2.0x, since the bias is a second pass", [(FUSE, 2), (PACK, 1.5)]),
        ("Plan 2 (2x): drop the temporary", [(FUSE, 2), (PACK, 1.5)]),
        ("Drop 1", [(FUSE, 1.2)]),
        ("Plan 1: drop, as it is cached already", [(FUSE, 1.2)]),
        ("Plan 2: keep the 4x unroll", [(PACK, 1.5), (FUSE, 1.2)]),
        ("Plan 1 (0.9x)", [(FUSE, 1.2)]),
        ("Drop plans 1, 1 and 2", []),
        ("Drop 3\nDrop 99999999999999999999999\nPlan 1 is good", [(PACK, 1.5), (FUSE, 1.2)]),
        (f"Drop 1\n{FILE}", [(PACK, 1.5), (FUSE, 1.2)]),
    ],
)
def test_a_review_rescores_and_drops_by_number(planner, review, left):
    planner.absorb(f"Idea (1.5x): {PACK}\nIdea (1.2x): {FUSE}", None)
    planner.absorb(review, None)
    assert planner.listed() == left


def test_better_plans_are_chosen_more_often(rng):
    planner, chosen = Restarting(), collections.Counter()
    planner.absorb(f"Idea (1.5x): {PACK}\nIdea (1.2x): {FUSE}", None)
    for _ in range(200):
        plan = planner.choose(rng)
        chosen[plan.text] += 1
        planner.rows.update(plan.number, tries=0, state="open")
    assert chosen[PACK] > 3 * chosen[FUSE] > 0


def test_a_plan_in_flight_waits_while_others_are_open(planner, rng):
    assert planner.choose(rng) is None
    planner.absorb(f"Idea (4x): {PACK}\nIdea (1.01x): {FUSE}\nIdea (1.01x): {TILE}", None)
    assert {planner.choose(rng).text for _ in range(3)} == {PACK, FUSE, TILE}
    planner.release(2)
    assert [planner.choose(rng).text for _ in range(2)] == [FUSE, PACK]


def test_a_plan_that_never_gets_a_verdict_is_given_up(planner, rng):
    planner.absorb(f"Idea: {PACK}", None)
    assert [bool(planner.choose(rng)) for _ in range(7)] == [True] * 6 + [False]
    planner.settle(1, attempt(3.0), PARENT)
    assert planner.column("state") == ["done"]


@pytest.mark.parametrize(
    ("speedups", "state", "gain"),
    [([3.0], "done", 1.5), ([2.02], "open", 1.01), ([2.0, 1.9], "dropped", 1), ([1.0], "dropped", 0.5)],
)
def test_a_right_try_is_scored_by_what_it_measured(planner, rng, speedups, state, gain):
    planner.absorb(f"Idea (1.5x): {PACK}", None)
    for speedup in speedups:
        planner.settle(planner.choose(rng).number, attempt(speedup), PARENT)
    assert (planner.column("state"), planner.column("gain")) == ([state], [pytest.approx(gain)])


def test_a_bug_costs_a_plan_little_and_no_gain_costs_it_much(planner):
    planner.absorb(f"Idea (1.5x): {PACK}\nIdea (1.5x): {FUSE}\nIdea (1.2x): {TILE}", None)
    planner.settle(1, attempt(2.0), PARENT)
    planner.settle(2, attempt(None), PARENT)
    assert [text for text, _ in planner.listed()] == [FUSE, TILE, PACK]


def test_a_buggy_plan_gets_a_few_tries_and_failed_repairs_use_none(planner, rng):
    planner.absorb(f"Idea: {PACK}", None)
    tries = 0
    while plan := planner.choose(rng):
        tries, failed = tries + 1, attempt(None)
        planner.settle(plan.number, failed, PARENT)
        planner.settle(plan.number, attempt(None, "repair"), failed)
    assert tries == 4


def test_a_rejected_attempt_leaves_a_plan_which_its_repair_closes(planner):
    failed, again = attempt(None, note=PACK), attempt(None, "repair", note="mend the tail")
    planner.absorb(f"Idea: {FUSE}\n{FILE}", failed.id)
    for child in (failed, attempt(None), attempt(1.0, note=TILE)):
        planner.settle(None, child, PARENT)
    planner.settle(None, again, failed)
    assert [plan.line() for plan in planner.open(9)] == [
        f"Plan 1 (1.15x expected): {FUSE}",
        f"Plan 2 (1.15x expected, 1 buggy try): {PACK}",
    ]
    planner.settle(None, attempt(3.0, "repair", reward=0.4), again)
    assert planner.column("state") == ["open", "done"]


def test_a_late_repair_closes_a_plan_that_has_failed_again_since(planner, rng):
    failed = attempt(None, note=PACK)
    planner.settle(None, failed, PARENT)
    planner.settle(planner.choose(rng).number, attempt(None), PARENT)
    planner.settle(None, attempt(1.0, "repair"), failed)
    assert planner.column("state") == ["dropped"]


def test_the_prompt_shows_the_best_the_outcomes_and_the_backlog(planner, rng):
    planner.absorb(f"Idea (1.5x): {PACK}", None)
    planner.settle(planner.choose(rng).number, attempt(3.0), PARENT)
    planner.absorb(f"Idea (1.2x): {FUSE}", None)
    system, request = messages = planner.prompt(PROBLEM, PARENT, ["unrolling: no gain"], "memory-traffic")
    assert operation_of(messages) == "plans"
    assert system == repair_prompt(PROBLEM, attempt(None))[0]
    for fact in (PARENT.source, "unrolling: no gain", "memory-traffic", f"1.50x measured): {PACK}", "Plan 2 (1.20x"):
        assert fact in request["content"]
    huge = "word\n" * 100_000
    assert len(planner.prompt(PROBLEM, PARENT, [huge] * 500, huge)[1]["content"]) < 10_000


PIECES = [
    "Idea",
    "Ideas:",
    "Plan 1",
    "Drop ",
    " (",
    "1.3x",
    "-5%",
    ")",
    ": ",
    PACK,
    "\n",
    "- ",
    "```",
    "# ",
    "\ud800",
    "\0",
]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*PIECES, "\nIdea: ", "Operation:", "\u2028"]) | st.text(max_size=4), max_size=30))
def test_any_reply_leaves_plain_plans_that_can_be_chosen(pieces):
    planner = Restarting()
    planner.absorb(f"Idea: {TILE}\n" + "".join(pieces), None)
    assert planner.choose(random.Random(0))
    for plan in planner.open(100):
        assert plan.text.isprintable() and "```" not in plan.text and "Operation:" not in plan.text
