"""Each way in, from its example to its result, with the real judge."""

import dataclasses
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import evolve
from device_agents.baselines import baseline_named
from device_agents.judge.judge import Judge
from tests.command import fenced, json_lines, kernelfarm, query
from tests.replayed_device import BASELINE_MS, TASK, ReplayedDevice
from tests.scripted_llm import ScriptedLLM

WAYS_IN = Path(__file__).parents[2] / "examples" / "ways_in"

SIEVE = """```cpp
int count_primes(int below) {
    std::vector<char> crossed(below + 1);
    int count = 0;
    for (long n = FIRST; n < below; n++) {
        if (crossed[n]) continue;
        count++;
        for (long multiple = n * n; multiple < below; multiple += n) crossed[multiple] = 1;
    }
    return count;
}
```"""


@pytest.fixture(autouse=True)
def a_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")


@pytest.mark.alone
def test_a_function_gets_a_faster_drop_in():
    space = runpy.run_path(str(WAYS_IN / "function.py"))
    report = space["fast"].kernelfarm
    assert report.speedup.low > 1 and [part.used for part in report.parts] == [True]
    x = space["x"].clone().requires_grad_()
    assert torch.equal(*(torch.autograd.grad(each(x, 3.0).sum(), x)[0] for each in (space["fast"], space["soft_clip"])))


@pytest.mark.alone
def test_a_whole_model_has_its_repeated_layer_searched_once_and_swapped_in(vouching):
    vouching.config.rename("farm.yaml")
    space = runpy.run_path(str(WAYS_IN / "whole_model.py"))
    fast, model, x = space["fast"], space["model"], space["x"]
    (part,) = fast.kernelfarm.parts
    assert (part.modules, part.used) == (tuple("01234567"), True) and part.share > 0.8
    assert fast.kernelfarm.speedup.low > 1
    assert fast.state_dict().keys() == model.state_dict().keys() and "forward" not in vars(model[0])
    with torch.no_grad():
        model[3].gain.mul_(-2)
        for given in (x, x.T, x[:5]):
            torch.testing.assert_close(fast(given), model(given), rtol=1e-4, atol=1e-4)
        with torch.profiler.profile() as seen:
            fast(x)
        assert not any("sigmoid" in event.name for event in seen.events())


def test_a_users_own_code_is_searched_under_their_harness(out):
    replies = iter(
        [
            "<<<<<<< SEARCH\n./primes 300000\n=======\ntrue\n>>>>>>> REPLACE",
            SIEVE.replace("FIRST", "3"),
            SIEVE.replace("FIRST", "2"),
        ]
    )
    Path("farm.yaml").write_text(
        "llm: {concurrency: 1}\nsearch: {guidance: false, plans: false}\nsurrogate: {width: 1}"
    )
    source = WAYS_IN / "own_code/primes.cpp"
    with ScriptedLLM(lambda *_: next(replies, "Nothing more.")) as llm:
        done = kernelfarm("run", source, "--out", out, "--budget", 3, "--model", "openai/m", "--api-base", llm.url)
    assert done.returncode == 0, done.stderr
    assert "your harness" in done.stdout and "best.cpp" in done.stdout
    assert "test_it_counts" in llm.requests[0]["messages"][0]["content"]
    assert "outside them" in query(out, "SELECT message FROM proposals WHERE state = 'unparsable'")[0][0]
    verdicts = query(out, "SELECT reason FROM proposals WHERE state = 'judged' ORDER BY llm_call")
    assert verdicts == [("ok",), ("wrong_result",), ("ok",)]
    best = evolve.status(out).best
    assert (best.judged_by, best.confirmed) == ("your harness", True) and best.speedup["original"] > 1.5
    assert "crossed" in (out / "best.cpp").read_text() == evolve.export(out, "fast.cpp").read_text()
    assert "primes" in evolve.report(out, "report.html").read_text()


def test_instructions_reach_the_prompts_and_held_back_sizes_do_not(out, replayed, tmp_path):
    path = Path(shutil.copy(WAYS_IN / "many_shapes.py", tmp_path))
    evolve.run(path, out, budget=1, config=replayed.config, quiet=True)
    path.write_text(path.read_text().replace("The width never changes.", "Use no intrinsics."))
    evolve.run(path, out, budget=1, config=replayed.config, quiet=True)
    for kind in ("rewrite", "mutate", "plans"):
        prompt = "".join(each["content"] for each in evolve.ask(out, kind=kind, config=replayed.config).messages)
        assert "where the rules above allow: The number of rows" in prompt and "Use no intrinsics." in prompt
        assert "- rows=16, with weight 3" in prompt and '"rows": 77' not in prompt and "rows=77" not in prompt


def test_new_writes_a_template_with_no_model():
    words = 'fused RMSNorm and SiLU, bf16, 4096 wide """\\'
    (written,) = json_lines(kernelfarm("new", words, "--json").stdout)
    space = runpy.run_path(written["file"])
    (x,) = space["get_inputs"]()
    assert (x.dtype, x.shape[1], space["INSTRUCTIONS"], written["drafted"]) == (torch.bfloat16, 4096, words, False)
    again = kernelfarm("new", words)
    assert again.returncode == 2 and "exists" in again.stderr


def test_new_has_the_model_mend_a_draft_that_does_not_run():
    drafts = iter([TASK.replace("torch.relu", "torch.rulu"), TASK])
    with ScriptedLLM(lambda *_: fenced(next(drafts))) as llm:
        done = kernelfarm("new", "twice a ReLU", "-o", "t.py", "--model", "openai/m", "--api-base", llm.url)
    assert done.returncode == 0 and "output 0: float32 [4099]" in done.stderr
    assert Path("t.py").read_text() == TASK
    assert (
        "twice a ReLU" in llm.requests[0]["messages"][0]["content"]
        and "rulu" in llm.requests[1]["messages"][-1]["content"]
    )


class Vouching(ReplayedDevice):
    """The real judge's device, descriptions and seeds. Its verdicts are replayed: a rewrite beats a seed."""

    def __init__(self, folder):
        super().__init__(folder)
        self.judge = Judge(folder, "cpu")

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self.judge.close()

    def device(self):
        return self.judge.specification

    def describe(self, task):
        return dataclasses.replace(self.judge.describe(task), baseline_ms=BASELINE_MS)

    def starters(self, task):
        return {"seeds": [], "why_not": ""}

    def seeds(self, task):
        return self.judge.seeds(task)

    def _ms(self, task, source, depth):
        return BASELINE_MS.get(baseline_named(task, source), 2.0 if "kf::" in source else 4.0)


@pytest.fixture
def vouching(tmp_path):
    with Vouching(tmp_path) as device:
        yield device


def test_an_operator_is_searched_in_both_directions_exported_and_verified(out, vouching):
    task = WAYS_IN / "training.py"
    evolve.run(task, out, budget=3, config=vouching.config, quiet=True)
    evolve.run(task, out, budget=6, backward=True, config=vouching.config, quiet=True)
    file = evolve.export(out, "gated norm é.py")
    script = [sys.executable, Path(__file__).with_name("without_kernelfarm.py"), task, file]
    done = subprocess.run(script, capture_output=True, text=True, check=False, env=os.environ)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("passed") == 2

    file.write_text(file.read_text().replace("+ 1e-6) *", "+ 1e-2) *", 1))  # as if the forward reference had changed
    done = kernelfarm("verify", file, "--json", "--min-speedup", 1000)
    found = [(each["task"], each["reason"]) for each in map(json.loads, done.stdout.splitlines())]
    assert (done.returncode, found) == (1, [("training", "wrong_result"), ("training_backward", "slower")]), done.stderr
