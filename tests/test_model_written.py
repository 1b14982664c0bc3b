"""The data set of model-written kernels."""

import json
import re
from pathlib import Path

from mutators.parameters import read_template

ROOT = Path(__file__).parents[1]
ROWS = [json.loads(line) for line in (ROOT / "benchmarks/model_written/candidates.jsonl").read_text().splitlines()]
ANSWERS = {row["id"]: row for row in ROWS if row["source"]}


def test_each_row_is_an_answer_or_a_point_of_one_and_none_holds_a_task():
    for row in ROWS:
        assert row["accepted"] == (row["speedup"] is not None)
        if row["source"]:
            assert "class ModelNew" in row["source"] and not re.search(r"def get_inputs|class Model\b", row["source"])
        else:
            choices = read_template(ANSWERS[row["parents"][0]]["source"]).space.choices
            assert all(value in choices[name] for name, value in row["params"].items())


def test_the_product_never_names_it():
    packages = ("archive", "device_agents", "evolve", "mutators", "surrogate")
    files = [file for package in packages for file in (ROOT / package).rglob("*.py")]
    assert files and not [
        file for file in files if re.search(r"model_written|candidates\.jsonl|timings\.csv", file.read_text())
    ]
