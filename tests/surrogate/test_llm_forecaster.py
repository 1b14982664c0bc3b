import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surrogate.bins import BINS, bin_of
from surrogate.cases import Kernel
from surrogate.llm import forecast_prompt, read_forecast
from tests.mutators.test_prompts import OTHER, PARENT, case_of, text_of

CHANCES = [0, 0, 0.1, 0.2, 0.4, 0.2, 0.1, 0]
ANSWER = json.dumps({"failure": 0.25, "probabilities": CHANCES})


def test_the_prompt_and_the_labels_share_one_table():
    text = text_of(forecast_prompt(case_of()))
    assert f"{bin_of(1.2) + 1}. 1x to 1.41x" in text
    for index, bin in enumerate(BINS):
        assert bin_of(bin.low) == bin_of(bin.typical) == index
        assert f"{index + 1}. {bin.label}\n" in text
    assert len(BINS) == 8 and PARENT.source in text and OTHER.source in text and "0.25 ms" in text


def test_examples_are_shown_as_changes_to_the_candidate_with_their_results():
    faster = Kernel(OTHER.source.replace("# other", "# faster"), speed=3.2)
    failed = Kernel("something else", failure="wrong_result")
    candidate = Kernel(OTHER.source, resources=(("registers", 96.0),))
    text = text_of(forecast_prompt(replace(case_of(), candidate=candidate, examples=(faster, failed))))
    assert "2.00x the anchor's speed" in text and "-# other\n+# faster" in text and faster.source not in text
    assert "failed (wrong_result)" in text and "something else" in text and "registers 96" in text


def test_an_example_that_is_like_an_earlier_one_is_not_printed_again():
    body = "".join(f"line {number}\n" for number in range(200))
    examples = tuple(Kernel(f"PARAMS = {{'TILE': {tile}}}\n{body}", speed=1.6) for tile in (8, 16, 32))
    text = text_of(forecast_prompt(replace(case_of(), examples=examples)))
    assert text.count("line 100") == 1 and text.count("It is example 1, with") == 2 and "+PARAMS = {'TILE': 32}" in text


@pytest.mark.parametrize(("estimate", "expected"), [(1.1, 1.1), ("1.3x", 1.3), (9, 1.21), (0, 1.21), (-1, 1.21)])
def test_an_estimate_ranks_within_a_bin_unless_the_bins_contradict_it(estimate, expected):
    labelled = "".join(f"{b.label}: {p}\n" for b, p in zip(BINS, CHANCES, strict=True)) + f"Estimate: {estimate}"
    for text in (json.dumps({"estimate": estimate, "probabilities": CHANCES}), labelled):
        forecast = read_forecast(text)
        assert forecast.probabilities == pytest.approx(CHANCES)
        assert forecast.expected == pytest.approx(expected, abs=0.01)


def test_an_echo_of_the_prompt_is_no_forecast():
    assert read_forecast(text_of(forecast_prompt(case_of()))) is None


@pytest.mark.parametrize(
    "text",
    [
        ANSWER,
        f"It reads x[0] twice, in tiles of [4, 8].\n```json\n{ANSWER}\n```\nDone.",
        f'<think>{{"failure": 0.9, "probabilities": [1, 0, 0, 0, 0, 0, 0, 0]}}</think>{ANSWER}',
        f'At first {{"failure": 0.9, "probabilities": [1, 0, 0, 0, 0, 0, 0, 0]}}, but no: {ANSWER}',
        "{'probabilities': [0, 0, .1, .2, .4, .2, 1e-1, 0,], 'failure_probability': 0.25}",
        "Chance of failure is 25%.\r\n[0%, 0%, 10%, 20%, 40%, 20%, 10%, 0%]",
        '{"failure": 25, "probabilities": [0, 0, 10, 20, 40, 20, 10, 0]}',
        json.dumps({"failure": 0.25, "probabilities": [chance * 0.75 for chance in CHANCES]}),
        json.dumps({"probabilities": {b.label: p for b, p in zip(BINS, CHANCES, strict=True)}, "failure": 0.25}),
        "".join(f"- {b.label}: **{p}**\n" for b, p in zip(BINS, CHANCES, strict=True)) + "**Failure**: 0.25",
        "".join(f"| {b.label} | {p} |\n" for b, p in zip(BINS, CHANCES, strict=True)) + "| failure | 0.25 |",
    ],
)
def test_forecasts_are_read_in_many_shapes(text):
    forecast = read_forecast(text)
    assert forecast.probabilities == pytest.approx(CHANCES) and forecast.failure == pytest.approx(0.25)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "About twice as fast.",
        "[0.5, 0.5]",
        "[0, 0, 0, 0, 0, 0, 0, 0]",
        "[NaN, 0, 0, 0, 0, 0, 0, 1]",
        "[-1, 0, 0, 0, 0, 0, 1, 1]",
        "[1, 2, 3, 4, 5, 6, 7, 8]",
        f'{{"failure": -3, "probabilities": {CHANCES}}}',
        "[" * 100_000,
    ],
    ids=lambda text: text[:30],
)
def test_anything_else_is_no_forecast(text):
    assert read_forecast(text) is None


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 0.3) | st.floats(), min_size=8, max_size=8), st.floats(), st.text(max_size=20))
def test_a_forecast_is_always_a_distribution(chances, failure, noise):
    if forecast := read_forecast(json.dumps({"failure": failure, "probabilities": chances}) + noise):
        assert sum(forecast.probabilities) == pytest.approx(1) and 0 <= forecast.failure <= 1
