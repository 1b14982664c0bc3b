"""`kernelfarm score`, on files, on a replayed campaign and against a scripted model."""

import gzip
import itertools
import json
import re
import shutil
import signal
import tempfile
import threading
from dataclasses import replace

import pytest

from device_agents.records import InfrastructureError, InputError
from evolve import api, batches, labelled_file
from evolve.labelled_file import read_file
from surrogate.bins import bin_of
from surrogate.cases import Case, Forecast, Kernel, Labelled, Setting
from surrogate.learned import Learner
from tests.command import start, wait_until
from tests.labelled import invoke, lines, row, scores, write
from tests.scripted_llm import ScriptedLLM, error

SPEEDUPS = [0.2, 1.1, None, 3.0, 0.6, 1.2, 0.9, 1.5]
ROWS = [row(number, speedup) for number, speedup in enumerate(SPEEDUPS)]
TEXT = lines(ROWS)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return write(tmp_path / "pairs.jsonl", ROWS)


def numbers_in(messages):
    """The candidate's, and then the examples'."""
    return list(dict.fromkeys(map(int, re.findall(r"kernel_(\d+)", messages[-1]["content"]))))


def oracle(operation, messages):
    speedup = SPEEDUPS[numbers_in(messages)[0]]
    chances = [float(bin == bin_of(speedup or 1)) for bin in range(8)]
    return json.dumps({"failure": float(speedup is None), "probabilities": chances})


def asking(server):
    return "--model", "openai/m", "--api-base", server.url


def test_the_table_has_a_row_for_each_free_forecaster(data):
    shown = invoke("score", data).stdout
    assert "Cases: 8, of which 7 accepted" in shown
    assert re.search(r"chance +1.000 +0.125 +0.357 +0.438 ", shown)
    assert [len(re.findall(f"^{name} ", shown, re.M)) for name in ("chance", "base-rate", "learned")] == [3, 3, 3]


def test_a_model_that_knows_is_perfect_and_is_asked_concurrently(data, tmp_path):
    together = threading.Barrier(2, timeout=20)
    (tmp_path / "farm.yaml").write_text(
        "llm: {model: openai/big, forecast_model: openai/m, concurrency: 2, max_tokens: 77}"
    )

    def script(operation, messages):
        together.wait()
        return oracle(operation, messages)

    with ScriptedLLM(script) as server:
        found = scores(data, "--forecaster", "llm", "--api-base", server.url)
    assert found["llm"]["accuracy"] == 1
    assert {found["llm"][name] for name in ("brier", "crps", "failure_brier", "risk_area")} == {0}
    assert found["llm"]["recovered"] == {"0.1": 1, "0.25": 1, "0.5": 1}
    assert [(each["model"], each["max_tokens"]) for each in server.requests] == [("m", 77)] * 8
    assert all("NVIDIA L40S" in each["messages"][0]["content"] for each in server.requests)
    assert not list(tmp_path.glob("kernelfarm-replies-*"))


def test_examples_come_from_earlier_batches_alone(data):
    with ScriptedLLM(oracle) as server:
        scores(data, *asking(server), "--forecaster", "llm", "--batch", 4)
    for candidate, *examples in (numbers_in(each["messages"]) for each in server.requests):
        assert sorted(examples) == ([0, 1, 2, 3] if candidate >= 4 else [])


def test_nothing_is_learnt_from_the_pool_that_is_ranked(tmp_path):
    data = write(tmp_path / "alike.jsonl", [row(number, 1.2) for number in range(8)])
    whole, halves = scores(data), scores(data, "--batch", 4)
    assert whole["learned"]["answered"] == 0
    assert "learned defers on 8 of 8" in invoke("score", data).stderr
    assert whole["base-rate"]["accuracy"] == 1 / 8
    assert halves["learned"]["answered"] == 4
    assert halves["base-rate"]["accuracy"] == (1 / 8 + 1) / 2


AGAIN = {
    "the same": lambda each: each,
    "with a comment": lambda each: each | {"candidate_code": "# faster\n" + each["candidate_code"]},
    "reversed": lambda each: each | {"anchor_code": each["candidate_code"], "candidate_code": each["anchor_code"]},
}


@pytest.mark.parametrize("again", [*AGAIN, "new"])
def test_a_pair_that_comes_again_is_not_known_beforehand(tmp_path, again):
    later = map(AGAIN[again], ROWS) if again in AGAIN else (row(number, 1) for number in range(8, 16))
    data = write(tmp_path / "twice.jsonl", ROWS + [each | {"pool": "later"} for each in later])
    learned = scores(data, "--forecaster", "learned")["learned"]
    assert (learned["cases"], learned["answered"]) == (16, 8 if again == "new" else 0)


def test_an_anchor_does_not_give_away_a_result_of_its_own_batch(tmp_path, monkeypatch):
    chain = [Kernel(f"kernel {speed}", speed, id=f"k{speed}") for speed in (1, 2, 6, 3, 12)]
    history = [
        Labelled(Case(Setting("t", "d"), parent, child.unmeasured), child.speed / parent.speed, "pool")
        for parent, child in itertools.pairwise(chain)
    ]
    recorded = {"llm": Forecast((0.125,) * 8)}
    monkeypatch.setattr(batches, "read_labelled", lambda path: [replace(each, recorded=recorded) for each in history])
    first, second = batches.read_batches(tmp_path, 3)
    assert [(each.case.anchor.id, each.speedup) for each in first + second] == [
        ("k1", 2),
        ("k1", 6),
        ("k1", 3),
        ("k3", 4),
    ]
    assert scores(tmp_path, "--batch", 3, "--forecaster", "chance,recorded")["chance"]["cases"] == 2


def test_a_campaign_is_scored_in_batches_whose_timings_are_unseen(task, out, replayed, tmp_path, monkeypatch):
    api.run(task, out, budget=30, seed=1, config=replayed.config, quiet=True)
    found = scores(out)
    assert 20 < found["chance"]["cases"] <= 30
    assert found["learned"]["answered"] == found["chance"]["cases"] - 20
    assert scores(out / "archive.db", "--forecaster", "chance")["chance"] == found["chance"]
    assert scores(out, "--limit", 5)["learned"]["cases"] == 5

    seen, asked = set(), []

    class Watched(Learner):
        def observe(self, setting, kernel):
            seen.add(kernel.source)
            super().observe(setting, kernel)

        def forecast(self, cases):
            known = seen | {case.anchor.source for case in cases}
            asked.extend(case.candidate.source in known or case.candidate.speed for case in cases)
            return super().forecast(cases)

    monkeypatch.setattr(batches, "Learner", Watched)
    scores(out, shutil.copytree(out, tmp_path / "copy"), "--batch", 7)
    assert seen and len(asked) == 2 * found["chance"]["cases"] and not any(asked)


def test_unreadable_replies_and_refused_prompts_are_deferrals(data):
    odd = {0: "No idea.", 1: error(400, "maximum context length exceeded", "context_length_exceeded")}
    with ScriptedLLM(lambda operation, m: odd.get(numbers_in(m)[0]) or oracle(operation, m)) as server:
        llm = scores(data, *asking(server))["llm"]
    assert (llm["cases"], llm["answered"], llm["accuracy"]) == (8, 6, 5 / 7)


def test_a_short_outage_is_waited_out(data):
    failures = [503]
    with ScriptedLLM(lambda operation, m: failures.pop() if failures else oracle(operation, m)) as server:
        assert scores(data, *asking(server), "--limit", 1)["llm"]["accuracy"] == 1


def test_a_long_outage_scores_nothing_and_keeps_the_replies(data, tmp_path):
    with (
        ScriptedLLM(lambda operation, m: oracle(operation, m) if numbers_in(m)[0] < 3 else 503) as server,
        pytest.raises(InfrastructureError, match=r"nothing is scored.*503"),
    ):
        scores(data, *asking(server), "--patience", "0.5s")
    (kept,) = tmp_path.glob("kernelfarm-replies-*")
    with ScriptedLLM(oracle) as server:
        assert scores(data, *asking(server), "--replies", kept)["llm"]["accuracy"] == 1
    assert len(server.requests) == 5


def test_replies_outlive_an_interrupt_and_a_torn_line(data, tmp_path):
    saved, released = tmp_path / "replies.jsonl", threading.Event()

    def script(operation, messages):
        if numbers_in(messages)[0] >= 2:
            released.wait(60)
        return oracle(operation, messages)

    with ScriptedLLM(script) as server:
        command = start("score", data, *asking(server), "--replies", saved)
        wait_until(lambda: command.poll() is not None or (saved.exists() and saved.read_text().count("\n") == 2))
        command.send_signal(signal.SIGINT)
        shown, said = command.communicate(timeout=30)
        released.set()
    assert (shown, command.returncode) == ("", 130)
    assert f"--replies {saved}" in said and "Traceback" not in said
    saved.write_text(saved.read_text() + '{"key": "12')
    with ScriptedLLM(oracle) as server:
        assert scores(data, *asking(server), "--replies", saved) == scores(data, *asking(server), "--replies", saved)
    assert len(server.requests) == 6


def test_after_a_cap_all_are_scored_on_the_cases_that_were_asked(data, tmp_path):
    (tmp_path / "farm.yaml").write_text("llm: {max_total_tokens: 400}")
    with ScriptedLLM(oracle) as server:
        found = scores(data, *asking(server))
    assert len(server.requests) == 3
    assert {each["cases"] for each in found.values()} == {3}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--forecaster", "magic"], 'unknown forecaster "magic"'),
        (["--forecaster", "llm"], "needs a model"),
        (["--forecaster", "recorded"], "no recorded forecasts"),
        (["--limit", "0"], "--limit must be"),
        (["--max-cost", "nan"], "--max-cost must be"),
        (["--patience", "soon"], "expected a duration"),
        (["--local", "nowhere"], "no model in nowhere"),
        (["absent.jsonl"], "absent.jsonl does not exist"),
        (["--model", "openai/m", "--replies", "pairs.jsonl"], "line 1 is not a saved reply"),
    ],
)
def test_bad_usage_is_named(data, arguments, message):
    with pytest.raises(InputError, match=message):
        scores(data, *arguments)
    assert data.read_text() == TEXT


VARIANTS = {
    "gzip": gzip.compress(TEXT.encode()),
    "notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "crlf in the code": TEXT.replace("\\n", "\\r\\n").encode(),
    "powershell": TEXT.encode("utf-16"),
    "joined": lines(ROWS[:3]).encode("utf-8-sig") + lines(ROWS[3:]).encode("utf-8-sig"),
    "blank lines": ("\n" + TEXT.replace("\n", "\n\n").strip()).encode(),
    "array": json.dumps(ROWS, indent=2).encode(),
    "jq": "\n".join(json.dumps(each, indent=2) for each in ROWS).encode(),
    "nan": TEXT.replace("null", "NaN").encode(),
    "zero": TEXT.replace("null", "0").encode(),
    "quoted": TEXT.replace("1.1", '"1.1"').encode(),
    "more columns": lines(each | {"true_bin": 1, "pool": None, "reference": None} for each in ROWS).encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_are_read_as_people_save_them(data, variant):
    plain = read_file(data)
    data.write_bytes(VARIANTS[variant])
    assert read_file(data) == plain
    assert [each.speedup for each in plain] == SPEEDUPS


def test_a_pool_is_an_anchor_on_a_device_unless_it_is_named(data):
    others = [row(1, 1, hardware={"name": "A100", "sms": 108}, reference="relu"), row(2, 1, anchor_code="g", pool=7)]
    first, second, elsewhere, named = read_file(write(data, ROWS[:2] + others))
    assert first.pool == second.pool != elsewhere.pool and named.pool == "7"
    assert (elsewhere.case.setting.hardware, elsewhere.case.setting.reference) == (("name: A100", "sms: 108"), "relu")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (TEXT[:-20].encode(), "line 8: .*not valid"),
        (f'{TEXT}\n{{"anchor_code": "a"}}'.encode(), "line 10: missing candidate_code, hardware, aggregated_speedup"),
        (lines([row(0, "1,5")]).encode(), 'line 1: expected a number .* got "1,5"'),
        (lines([row(0, -1)]).encode(), "null for a failure; got -1"),
        (lines([row(0, True)]).encode(), "got true"),
        (json.dumps([ROWS[0], row(0, 1, candidate_code=None)]).encode(), "item 2: expected text in candidate_code"),
        (TEXT.encode() + b'{"a": "\xe9"}', "line 9: the text is not valid UTF-8"),
        (VARIANTS["gzip"][:-20], "cannot be read"),
        (b"anchor_code,hardware\na,b\n", "line 1: expected JSON Lines.* starts 'anchor_code,hardware'"),
        (b"PAR1\x15\x04", "is Parquet"),
        (b"[" * 100_000, "line 1: .*not valid"),
        (gzip.compress(b" " * (2 << 20)), "over the limit of 1 MB"),
        (TEXT.encode() * 2, "over the limit of 10 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(data, monkeypatch, content, message):
    monkeypatch.setattr(labelled_file, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(labelled_file, "MOST_ROWS", 10)
    data.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_file(data)
