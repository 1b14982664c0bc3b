"""The gate in the real loop, on a replayed device, with a scripted LLM."""

import contextlib
import itertools
import json
from random import Random

import pytest

import archive
import evolve
from archive.records import Proposal
from archive.writer import Writer
from device_agents.records import Measurement, Problem, Reason
from evolve.gates import MODEL, Gates
from evolve.history import read_labelled
from surrogate.audit import Policy
from surrogate.learned import Learner
from surrogate.llm import read_forecast
from tests.command import count, fenced, json_lines, kernelfarm, query
from tests.evolve.conftest import TUNABLE
from tests.forecast_trial import FORECASTERS, search, sure_of
from tests.replayed_device import ReplayedDevice, kernel, stated
from tests.scripted_llm import ScriptedLLM

TIMES_MS = [round(4 * 1.6 ** Random(number).uniform(0, 3), 3) for number in range(150)]
# With a price for the device, the test machine's pace cannot make the gate stand down.
WORTH_IT = "learned: false, device_price: 1000000"


def forecasts_in(requests):
    return [request for request in requests if request["operation"] == "forecast"]


def test_a_good_forecaster_saves_the_device_and_no_forecast_becomes_a_result(tmp_path):
    summary, requests = search(tmp_path, TIMES_MS, FORECASTERS["right"], 16, 0.4, WORTH_IT)
    out, report = tmp_path / "out", summary.surrogate
    skipped = query(out, "SELECT id, latency_ms, speedup, cell FROM proposals WHERE state = 'skipped'")
    assert summary.evaluations == count(out, "attempts") == 16
    assert len(skipped) == report.skipped == summary.unjudged["skipped"] >= 5
    assert {row[1:] for row in skipped} == {(None, None, None)}
    proposed = [float(stated(source, "MS")) for (source,) in query(out, "SELECT source FROM proposals WHERE llm_call")]
    assert summary.best.latency_ms < 1.42 * min(proposed)
    with archive.open(out) as opened:
        assert all(float(stated(row.source, "MS")) == row.latency_ms for row in opened.elites().itertuples())
    assert report.device_seconds_saved > 0.1 * report.skipped and report.calibration_error < 0.5
    assert any("llm" in each.recorded for each in read_labelled(out))

    shown = kernelfarm("status", out).stdout
    assert f"skipped {report.skipped} of" in shown and "of device time" in shown and "calibration error" in shown
    assert json_lines(kernelfarm("status", out, "--json").stdout)[0]["surrogate"]["skipped"] == report.skipped

    # With no model the device would idle, so it gets the skipped, and no forecast is asked for again.
    with ReplayedDevice(tmp_path) as device:
        later = evolve.run(tmp_path / "task.py", out, budget=1000, config=device.config, quiet=True)
    assert later.unjudged.get("skipped", 0) == later.surrogate.skipped == 0
    assert later.best.latency_ms == pytest.approx(min(proposed), rel=0.04)
    assert count(out, "llm_calls WHERE kind = 'forecast'") <= len(forecasts_in(requests))


def test_a_confidently_wrong_forecaster_is_noticed_and_what_it_skipped_is_measured(tmp_path):
    summary, _ = search(tmp_path, TIMES_MS, FORECASTERS["wrong"], 36, 0.25, WORTH_IT)
    assert summary.surrogate.standing_down == 1
    assert "the LLM forecaster has done no better than chance" in summary.surrogate.objections
    assert "standing down: the LLM forecaster" in kernelfarm("status", tmp_path / "out").stdout
    assert count(tmp_path / "out", "forecasts WHERE decision = 'revived'") > 0


@pytest.mark.parametrize("answer", [500, "no idea"])
def test_a_forecast_that_fails_skips_nothing(tmp_path, answer):
    summary, requests = search(tmp_path, TIMES_MS, lambda speedup, rng: answer, 12, 0.3, WORTH_IT)
    assert summary.evaluations == 12 and forecasts_in(requests) and "skipped" not in summary.unjudged


def test_a_forecaster_that_never_forecasts_is_asked_no_more(tmp_path):
    summary, requests = search(tmp_path, TIMES_MS, lambda speedup, rng: "no idea", 40, 0.15, WORTH_IT)
    assert summary.surrogate.objections == ("the LLM forecaster has given no forecast for its last 8 prompts",)
    assert len(forecasts_in(requests)) < 28


def test_a_resumed_search_asks_the_model_before_it_turns_to_the_skipped_and_tune_leaves_them_alone(tmp_path):
    options = {"turn_s": 0.3, "settings": WORTH_IT, "start": kernel(9)}
    assert search(tmp_path, TIMES_MS, FORECASTERS["right"], 12, **options)[0].surrogate.skipped > 2
    _, requests = search(tmp_path, TIMES_MS, FORECASTERS["right"], 26, seed=1, **options)
    assert len(requests) > len(forecasts_in(requests)) > 0
    (tmp_path / "mine.py").write_text(kernel(5, extra=TUNABLE))
    with ReplayedDevice(tmp_path) as device:
        evolve.tune(tmp_path / "task.py", tmp_path / "mine.py", budget=3, out=tmp_path / "out", config=device.config)
    assert count(tmp_path / "out", "attempts") == 26 + 3


@pytest.mark.parametrize("budget", [None, 1000])
def test_when_a_cap_will_end_the_run_it_is_spent_on_proposals(tmp_path, budget):
    summary, requests = search(tmp_path, TIMES_MS, FORECASTERS["right"], budget, 0.05, WORTH_IT, max_total_tokens=14000)
    assert "token" in summary.stopped and len(forecasts_in(requests)) < 0.15 * len(requests)


def test_a_forecast_that_comes_after_its_proposal_was_revived_and_judged_changes_nothing(task, out, replayed):
    left_waiting(task, out, replayed)
    with contextlib.closing(Writer(out / "archive.db", None)) as writer:
        store, policy = writer.visit(scope := next(iter(writer.tally.names))), Policy(audit=0.0)
        subject = writer.subject(scope)
        gates = Gates(
            store, Problem(subject[0], subject[2], subject[1], "cpp"), policy, Learner(), False, Random(0), print
        )
        gate, skipped = gates.lanes[MODEL], []
        gate.has_llm, gates.on_skip, (waiting, *_) = True, skipped.append, store.waiting()
        gates.enter(waiting)
        old = gate.waiting[waiting.id]
        gates.hear(old, read_forecast(sure_of(0)), 0.0, None)
        gates.trim(MODEL, 0)
        assert skipped == [waiting.id] and gates.take(MODEL) == waiting
        gates.settle(store.record_verdict(waiting.id, waiting.proposal.source, Measurement(Reason.CRASH), {}), False, 1)
        gates.hear(old, read_forecast(sure_of(0)), 0.0, None)
        assert store.forecasts.of(waiting.id)["decision"] == "revived" and not gates.holds_work(MODEL)


def test_a_width_of_one_turns_it_off(tmp_path):
    summary, requests = search(tmp_path, TIMES_MS, None, 8, 0.1)
    assert not forecasts_in(requests) and summary.surrogate.forecasts == count(tmp_path / "out", "forecasts") == 0


@pytest.mark.parametrize(("forecaster", "accepts"), [("gpt-4o", True), ("gpt-4o", False), ("unlisted", False)])
def test_structured_output_is_used_where_the_model_has_it(task, out, replayed, forecaster, accepts):
    numbers, replayed.delay_s, replayed.seed = itertools.count(), 0.5, None
    llm = f"forecast_model: openai/{forecaster}, concurrency: 1, input_price: 1, output_price: 1"
    replayed.configure(f"llm: {{{llm}}}\nsurrogate: {{{WORTH_IT}}}")

    def script(operation, messages):
        if operation != "forecast":
            return fenced(kernel(20, extra=f"NUMBER = {next(numbers)}"))
        return 400 if "response_format" in llm.requests[-1] and not accepts else sure_of(3)

    with ScriptedLLM(script) as llm:
        evolve.run(task, out, budget=9, model="openai/m", api_base=llm.url, config=replayed.config, quiet=True)
    asked = forecasts_in(llm.requests)
    structured = [request for request in asked if "response_format" in request]
    assert {request["model"] for request in asked} == {forecaster} and len(asked) > 2
    assert len(structured) == (len(asked) if accepts else int(forecaster == "gpt-4o"))
    assert not any("response_format" in request for request in llm.requests if request not in asked)
    assert count(out, "forecasts WHERE decision = 'deferred'") == 0


def left_waiting(task, out, replayed):
    """A campaign that stopped with a model's proposals unjudged."""
    replayed.seed = None
    replayed.configure("surrogate: {learned: false}")
    baseline = evolve.run(task, out, budget=1, config=replayed.config, quiet=True).best.id
    with contextlib.closing(Writer(out / "archive.db", None)) as writer:
        store = writer.visit(next(iter(writer.tally.names)))
        return {store.propose(Proposal(kernel(ms), "mutation", (baseline,))).id for ms in range(14, 20)}


def test_forecasts_go_through_ask_and_tell_and_decide_what_is_measured_first(task, out, replayed):
    waiting, told = left_waiting(task, out, replayed), []
    for turn in range(len(waiting)):
        prompt = evolve.ask(out, kind="Forecast")
        assert prompt.kind == "forecast" and evolve.tell(out, prompt.id, "faster, I think").reason == "unparsable"
        verdict = evolve.tell(out, prompt.id, sure_of(7 if turn == 1 else 0))
        assert verdict.accepted
        told += [id for id in waiting if id in verdict.message]
    assert sorted(told) == sorted(waiting)
    with pytest.raises(evolve.InputError, match="no proposal is waiting for a forecast"):
        evolve.ask(out, kind="forecast")
    judged = count(out, "attempts")
    evolve.run(task, out, budget=judged + 1, config=replayed.config, quiet=True)
    assert query(out, "SELECT id FROM proposals ORDER BY judged_at DESC LIMIT 1") == [(told[1],)]
    evolve.run(task, out, budget=100, config=replayed.config, quiet=True)
    assert evolve.tell(out, prompt.id, sure_of(3)).reason == "too_late"


def test_with_no_key_the_learned_forecaster_gates_and_starts_from_another_campaign(task, tmp_path):
    def run(kind, budget, more=""):
        with ReplayedDevice(tmp_path, kernel(5, extra=TUNABLE), delay_s=0.4, kind=kind) as device:
            device.configure(more)
            return evolve.run(task, tmp_path / kind, budget=budget, seed=0, config=device.config, quiet=True)

    first = run("first", 20)
    assert first.surrogate.skipped > 0 and first.best.latency_ms < 9 and first.llm_calls == 0
    run("second", 4, "surrogate: {priors: [first]}")
    passages = [json.loads(text) for (text,) in query(tmp_path / "second", "SELECT passage FROM forecasts")]
    assert passages and all("learned" in each["forecasts"] for each in passages if each["decision"] != "waiting")
    with pytest.raises(evolve.InputError, match=r"there is no campaign at .*nowhere"):
        run("third", 4, "surrogate: {priors: [nowhere]}")
    assert not (tmp_path / "third").exists()
