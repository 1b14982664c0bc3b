"""`kernelfarm train`. The slow tests need the train extra, and download a small model."""

import importlib.util
import json
import subprocess
import sys

import pytest

from device_agents.records import InputError
from evolve.labelled_file import read_file
from surrogate.llm import forecast_prompt
from tests.command import json_lines
from tests.labelled import invoke, row, scores, write

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GUESSES = [json.dumps([int(k == bin) for k in range(8)]) for bin in range(8)]  # each is sure of one bin
needs_trl = pytest.mark.skipif(importlib.util.find_spec("trl") is None, reason="needs kernelfarm[train]")


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "pairs.jsonl", [row(0, 1.2), row(1, None), row(2, 0.1), row(3, 4.0)])


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)


def test_the_export_is_the_searchs_own_prompts_with_their_answers(data, out, no_extra):
    report = json.loads(invoke("train", data, "--out", out, "--batch", 2, "--json").stdout)
    rows = json_lines((out / "train.jsonl").read_text())
    assert (report["cases"], report["failures"]) == (4, 1)
    assert [(each["bin"], each["speedup"]) for each in rows] == [(4, 1.2), (None, None), (0, 0.1), (7, 4.0)]
    assert [each["prompt"] for each in rows[:2]] == [forecast_prompt(each.case) for each in read_file(data)[:2]]
    last = rows[3]["prompt"][-1]["content"]
    assert "1.20x" in last and "kernel_2" not in last


def test_nothing_is_overwritten(data, out):
    invoke("train", data, "--out", out)
    exported = (out / "train.jsonl").read_text()
    invoke("train", data, "--out", out)
    with pytest.raises(InputError, match="holds other data"):
        invoke("train", data, "--out", out, "--limit", 1)
    for taken in (data, data.parent):
        with pytest.raises(InputError, match="not an empty folder"):
            invoke("train", data, "--out", taken)
    assert [path.read_text() for path in out.iterdir()] == [exported]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--base", SMALL_MODEL], r"pip install 'kernelfarm\[train\]'"),
        (["--reward", "speed"], "choose from correctness, brier, crps"),
        (["--steps", 0], "--steps must be"),
        (["--generations", 1], "at least 2"),
        (["--learning-rate", 0], "above zero"),
        (["absent.jsonl"], "does not exist"),
    ],
)
def test_bad_usage_is_named_before_anything_is_written(data, out, no_extra, arguments, message):
    with pytest.raises(InputError, match=message):
        invoke("train", data, "--out", out, *arguments)
    assert not out.exists()


def test_an_adapter_whose_base_has_moved_says_so(data, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "gone")}))
    with pytest.raises(InputError, match=r"needs its base model in .*gone"):
        scores(data, "--local", tmp_path)


def test_only_a_model_loads_the_training_libraries():
    code = "import sys, evolve.cli, evolve.scoring, evolve.training.run; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "evolve.scoring" in loaded and not {"torch", "trl", "transformers", "litellm"} & set(loaded)


def primed(folder):
    """The small model, with three sample answers added to its chat template.

    Without them it writes no forecast, so every reply earns 0 and GRPO has no difference to learn from.
    """
    import transformers

    samples = ([0, 0, 10, 40, 30, 20, 0, 0], [0, 0, 20, 30, 40, 10, 0, 0], [0, 0, 10, 20, 50, 20, 0, 0])
    ask = {"role": "user", "content": "Forecast the candidate's speed-up over the anchor."}
    turns = [turn for sample in samples for turn in ({"role": "assistant", "content": str(sample)}, ask)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    tokenizer.chat_template = f"{{% set messages = messages + {json.dumps(turns)} %}}{tokenizer.chat_template}"
    tokenizer.save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL).save_pretrained(folder)
    return folder


def trained(data, out, base, *settings):
    done = invoke("train", data, "--out", out, "--base", base, "--prompts", 1, *settings, "--json")
    return json.loads(done.stdout), done.stderr


@pytest.mark.slow
@needs_trl
def test_one_grpo_step_on_a_small_model_gives_a_forecaster(data, out, tmp_path):
    from safetensors.numpy import load_file

    short = ("--reply-tokens", 34)
    report, _ = trained(data, out, primed(tmp_path / "base"), "--steps", 1, "--generations", 3, *short)
    assert (report["trained_on"], report["steps_done"], report["replies"]) == (3, 1, 3)
    assert report["readable"] and report["mean_rewards"][0] > 0 and report["weights_moved"]
    saved = load_file(out / "adapter_model.safetensors")
    assert any(weights.any() for name, weights in saved.items() if "lora_B" in name)  # they start at zero
    assert scores(data, "--local", out, "--limit", 1, *short)[f"local {out}"]["answered"] == 1


def guesser(folder, words=GUESSES):
    """A tiny random model, which says one of these words."""
    import tokenizers
    import transformers

    words = ["?", "</s>", *words]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="?", eos_token="</s>")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(folder)
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words), bos_token_id=None, eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.mark.slow
@needs_trl
@pytest.mark.parametrize(("reward", "speedup", "best"), [("correctness", 0.8, 1), ("crps", 3, 2)])
def test_the_rewards_steer_the_adapter_and_the_forecaster_uses_it(tmp_path, out, reward, speedup, best):
    data, base = write(tmp_path / "alike.jsonl", [row(0, speedup), row(1, speedup)]), guesser(tmp_path / "base")
    settings = ("--reward", reward, "--steps", 20, "--generations", 16, "--reply-tokens", 1, "--learning-rate", 0.01)
    report, _ = trained(data, out, base, *settings)
    assert report["weights_moved"] and report["mean_rewards"][0] < report["mean_rewards"][-1] <= best
    found = scores(data, "--local", base, "--local", out, "--reply-tokens", 1)
    assert (found[f"local {base}"]["accuracy"], found[f"local {out}"]["accuracy"]) == (0, 1)


@pytest.mark.slow
@needs_trl
def test_a_model_that_writes_no_forecast_learns_nothing_and_the_user_is_told(data, out, tmp_path):
    report, said = trained(data, out, guesser(tmp_path / "base", ["fast", "slow"]), "--steps", 1, "--reply-tokens", 1)
    assert (report["readable"], report["weights_moved"]) == (0, False)
    assert "nothing was learnt, as no reply held a forecast" in said
