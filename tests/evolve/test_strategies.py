"""Each way of choosing parents and operators, as it shows in a search."""

import collections
import itertools
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

import evolve
from archive.records import Attempt
from archive.selection import STRATEGIES, Selector
from archive.yields import reward
from device_agents.records import Measurement, Ratio, Reason
from mutators.bandit import Bandit
from mutators.keyless import Climber
from tests.command import fenced, query
from tests.replayed_device import kernel
from tests.scripted_llm import ScriptedLLM

ABLATION = Path(__file__).parents[2] / "benchmarks" / "ablation.py"
# The seed's COST is added to its time, so each of its values is a cell of another speed.
AXES = "axes: [{name: cost, of: params.COST, edges: [1, 2, 3, 4]}]"


def search(task, out, replayed, settings, budget, **options):
    replayed.configure(f"search: {{{settings}}}\n")
    evolve.run(task, out, config=replayed.config, quiet=True, budget=budget, seed=1, **options)


def children(out):
    """The operator, island and first parent's time of each parameter change."""
    joined = "proposals c JOIN proposals p ON p.id = c.parents ->> 0 WHERE c.mutator = 'parameters' ORDER BY c.number"
    return query(out, f"SELECT c.operator, c.island, p.latency_ms FROM {joined}")


def test_uniform_selection_varies_slow_parents_and_greedy_does_not(task, tmp_path, replayed):
    def setbacks(strategy):
        search(task, tmp_path / strategy, replayed, f"parameter_selection: {strategy}, {AXES}", 40)
        times = [ms for _, _, ms in children(tmp_path / strategy)]
        return sum(ms > least for ms, least in zip(times, itertools.accumulate(times, min), strict=True))

    assert setbacks("uniform") > 10 > 4 > setbacks("greedy")


def test_children_are_stored_with_their_islands_and_a_resumed_search_goes_on(task, out, replayed):
    for budget, islands in ((25, 3), (45, 2)):
        search(task, out, replayed, f"parameter_selection: islands, islands: {islands}", budget)
    found = children(out)
    assert {island for _, island, _ in found} - {None} == {0, 1, 2}
    assert {island for _, island, _ in found[-12:]} - {None} == {0, 1}
    assert {operator for operator, _, _ in found} >= {"step", "jump", "several", "random"}


def prompts_after(history, strategy, task, out, replayed):
    """`history` gives each answer's time and its level on an axis. The seed takes 8 ms, at the middle level."""
    answers = enumerate(itertools.chain(history, itertools.repeat((30, 1))))
    axes = "axes: [{name: marks, of: params.MARKS, edges: [1, 2], labels: [no marks, one mark, many marks]}]"
    replayed.seed = kernel(8, extra="PARAMS = {'MARKS': 1}")

    def script(*_):
        number, (ms, marks) = next(answers)
        return fenced(kernel(ms, extra=f"NUMBER = {number}\nPARAMS = {{'MARKS': {marks}}}"))

    with ScriptedLLM(script) as llm:
        settings = f"selection: {strategy}, tuning: 0, plans: false, guidance: false, {axes}"
        replayed.configure(f"search: {{{settings}}}\nllm: {{concurrency: 1}}\nsurrogate: {{width: 1}}")
        model = {"model": "openai/scripted", "api_base": llm.url}
        evolve.run(task, out, config=replayed.config, quiet=True, budget=30, seed=1, **model)
    return [request["messages"][-1]["content"] for request in llm.requests]


@pytest.mark.parametrize(
    ("strategy", "history", "hints"),
    [
        ("gradient", [(4, 1), (3.8, 2), (20, 0)], {"many marks"}),
        ("gradient", [(4, 1), (3.8, 0), (20, 2)], {"no marks"}),
        ("gradient", [], set()),
        ("fitness", [(4, 1), (3.8, 2), (20, 0)], set()),
    ],
)
def test_gradient_selection_hints_at_what_has_paid(task, out, replayed, strategy, history, hints):
    text = "\n".join(prompts_after(history, strategy, task, out, replayed))
    assert set(re.findall(r"move toward this: (\w+ marks)", text)) == hints


def test_a_model_gets_slow_parents_under_uniform_selection_and_islands_under_islands(task, tmp_path, replayed):
    def parents(strategy):
        prompts_after([(2, 2), (20, 0)], strategy, task, tmp_path / strategy, replayed)
        joined = "proposals c JOIN proposals p ON p.id = c.parents ->> 0 WHERE c.llm_call > 4"
        return query(tmp_path / strategy, f"SELECT p.latency_ms, c.island FROM {joined}")

    assert sum(ms > 5 for ms, _ in parents("uniform")) > 6 > 4 > sum(ms > 5 for ms, _ in parents("greedy"))
    assert len({island for _, island in parents("islands")} - {None}) > 2


def test_any_new_best_earns_more_than_any_cell():
    def won(**gains):
        return {title: Ratio(gain, gain, gain) for title, gain in gains.items()}

    assert reward(won(best=1.03, cell=1.03), 2.06, 2) > reward(won(cell=5), 1.99, 2) > reward(won(cell=5), 1, 2) > 0


def attempt(id, fitness, source="CHOICES", **more):
    measurement = Measurement(Reason.OK, speedup={"eager": Ratio(fitness, fitness, fitness)})
    return Attempt(id, source, more.pop("mutator", "parameters"), measurement, (), **more)


def first_moves(strategy="greedy", bandit=True, paying="jump"):
    rng, best = random.Random(0), attempt("best", 2)
    climber = Climber(Selector(strategy, (), rng), Bandit(rng) if bandit else None, rng)
    for operator in ("rule", "step", "jump", "several", "cross", "random") * 20:
        climber.learn(attempt("child", 1, operator=operator, reward=0.1 * (operator == paying)), best)
    pool = [best, attempt("sibling", 1.9), attempt("seed", 1, "no parameters")]
    moves = (next(climber.moves(best, pool)) for _ in range(400))
    return collections.Counter((move.operator, *(parent.id for parent in move.parents)) for move in moves)


def test_the_bandit_moves_effort_to_the_operator_that_pays():
    assert first_moves()["jump", "best"] > 180 > 50 > first_moves(bandit=False)["jump", "best"]
    assert first_moves(paying="cross")["cross", "best", "sibling"] > 180


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_bests_rewrites_come_soon_even_if_rules_have_not_paid(strategy):
    assert first_moves(strategy)["rule", "best"] > 0.35 * 400


def test_before_giving_up_every_parent_is_rewritten_once_and_every_template_searched_anywhere():
    rng, pool = random.Random(0), [attempt(str(n), 1 + n, f"{n}" + "CHOICES" * (n % 2)) for n in range(30)]
    moves = list(Climber(Selector("greedy", (), rng), Bandit(rng), rng).moves(pool[-1], pool))
    assert sorted(int(move.parents[0].id) for move in moves if move.operator == "rule") == list(range(30))
    assert {int(move.parents[0].id) for move in moves if move.operator == "random"} == set(range(1, 30, 2))


def test_the_ablation_scores_every_method_on_a_folder_of_recordings(tmp_path):
    def ablation():
        return subprocess.run([sys.executable, ABLATION, tmp_path, "--seeds", "2"], capture_output=True, text=True)

    rows = [f"{a},{b},{'ok' if a != b else 'failed'},{1 + a + b}" for a in range(3) for b in range(3) if a + b < 4]
    (tmp_path / "small.csv").write_text("\ufeffa, b,status,time_ms\r\n" + "\r\n".join(rows))
    table = ablation().stdout
    for name in ("random", *STRATEGIES, *(f"{each} + bandit" for each in STRATEGIES), "tuner"):
        assert f"| {name} | 1.000 ± 0.000 |" in table
    (tmp_path / "small.csv").write_text("a,b\n1,2")
    refused = ablation()
    assert refused.returncode == 2 and "small.csv needs a header" in refused.stderr
