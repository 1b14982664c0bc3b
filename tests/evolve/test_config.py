import json
import re
from pathlib import Path

import pydantic
import pytest

from device_agents.records import InputError
from evolve.config import Config, load_config, parse_duration

SHIPPED = Path(__file__).parents[2] / "farm.yaml"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text):
        Path("farm.yaml").write_bytes(text.encode())
        return load_config(None)

    return load


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10m", 600), ("1h30m", 5400), ("3d", 259200), ("1.5h", 5400), ("45", 45), (0.5, 0.5), ("2 M", 120)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "0s", "-5s", -1, "nan", "inf", "soon", "5x", "1h30", "m", True])
def test_bad_durations(text):
    with pytest.raises(InputError, match="expected a duration"):
        parse_duration(text)


def test_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(None)
    assert (config.llm.timeout, config.llm.concurrency, config.judge.timeout, config.agents) == (600, 4, 300, ())
    with pytest.raises(pydantic.ValidationError):
        config.llm.model = "x"
    with pytest.raises(InputError, match="does not exist"):
        load_config("farm.yaml")


@pytest.mark.parametrize("text", ["", "# nothing\n", "llm:\nsearch:\nagents:\n", "judge:\n  timeout:\n"])
def test_empty_means_default(load, text):
    assert load(text).model_dump() == Config().model_dump()


def test_the_shipped_file_is_the_defaults_and_its_comments_are_valid(load):
    assert load_config(SHIPPED).model_dump() == Config().model_dump()
    config = load(re.sub(r"(?m)^( *)# (?=[ -]*[a-z_]+:)", r"\1", SHIPPED.read_text()))
    sections = (config.llm, config.search, config.judge, config)
    assert all(section.model_fields_set == set(type(section).model_fields) for section in sections)
    assert config.search.parameter_selection == Config().search.parameter_selection


def test_values_as_a_windows_editor_saves_them(load):
    config = load("\ufeffllm:\r\n  temperature: 1e-1\r\nsearch:\r\n  time: 2m\r\n  seed: 0\r\ndevice: cpu\r\n")
    assert (config.llm.temperature, config.search.time, config.search.seed, config.device) == (0.1, 120, 0, "cpu")


def test_a_token_file_is_beside_the_yaml(tmp_path):
    (tmp_path / "lab.yaml").write_text("agents:\n  - {address: '127.0.0.1:7411', token_file: lab.token}\n")
    assert load_config(tmp_path / "lab.yaml").agents[0].token_file == tmp_path / "lab.token"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "agents:\n  - token_file: t\n    adress: a:1\n",
            'line 3: unknown key "adress" in agents[0]; did you mean "address"?',
        ),
        ("\nserach:\n", 'line 2: unknown key "serach"; did you mean "search"?'),
        ("budget: 5\n", 'line 1: unknown key "budget"; it belongs under search'),
        ("llm:\n  device: cpu\n", 'line 2: unknown key "device" in llm; it belongs at the top level'),
        ("llm:\n  model: a\n  model: b\n", 'line 3: duplicate key "model" in llm; see line 2'),
        ("search:\n  budget: many\n", "line 2: search.budget: expected a valid integer; got 'many'"),
        ("search:\n  budget: yes\n", "line 2: search.budget: expected a number; got True"),
        ("llm:\n  concurrency: 0\n", "line 2: llm.concurrency: expected greater than 0; got 0"),
        ("llm:\n  temperature: -1\n", "line 2: llm.temperature: expected greater than or equal to 0"),
        ("judge:\n  timeout: [1]\n", "line 2: judge.timeout: expected a duration"),
        ("search:\n  language: cobol\n", 'line 2: search.language: unknown language "cobol"; choose from cpp, '),
        ("agents:\n  - address: a:1\n", 'line 2: agents[0] needs the key "token_file"'),
        ("agents:\n  - address: lab\n    token_file: t\n", "line 2: agents[0].address: expected HOST:PORT"),
        ("agents:\n  address: a:1\n", "line 1: agents must be a list"),
        ("llm: gpt\n", "line 1: llm must hold `key: value` lines"),
        ("- 1\n", "line 1: the file must hold"),
        ("1: 2\n", 'line 1: unknown key "1"'),
        ("llm:\n\tmodel: a\n", "line 2: YAML does not allow a tab"),
        ("llm: [\n", "line 2: not valid YAML"),
        ("llm: &a [*a]\n", "line 1: llm must hold"),
        ("search:\n  selection: best\n", "line 2: search.selection: expected one of uniform, fitness, "),
        ("search:\n  tuning: -1\n", "line 2: search.tuning: expected greater than or equal to 0"),
        ("search:\n  lessons: 3\n", "line 2: search.lessons: expected true, false or a path; got 3"),
        ("search:\n  axes:\n    - memory\n    - lanches\n", "line 4: search.axes[1]: "),
        ("search:\n  axes: memory, memory\n", 'line 2: search.axes: the axis "memory" is listed twice'),
        ("search:\n  axes: 3\n", "line 2: search.axes must be a list"),
        ("max_tokens: 5\n", 'line 1: unknown key "max_tokens"; it belongs under llm'),
        ("llm:\n  max_cost: 5\n", 'line 2: unknown key "max_cost" in llm; did you mean "max_cost_usd"?'),
        ("llm:\n  max_cost_usd: 0\n", "line 2: llm.max_cost_usd: expected greater than 0"),
        ("llm:\n  input_price: 1\n", "line 1: llm: give both input_price and output_price, or neither"),
        ("llm:\n  models: [a, b, a]\n", 'line 2: llm.models: the model "a" is listed twice'),
        ("llm:\n  models:\n    - a\n    - 3\n", "line 4: llm.models[1] must hold `key: value` lines"),
        ("llm:\n  models:\n    - a\n    - max_tokens: 3\n", 'line 4: llm.models[1] needs the key "model"'),
        (
            "llm:\n  models:\n    - model: a\n      temprature: 1\n",
            'line 4: unknown key "temprature" in llm.models[0]; did you mean "temperature"?',
        ),
        ("llm:\n  models:\n    - model: a\n      api_key: b\n", "line 4: API keys do not belong"),
    ],
)
def test_a_mistake_gets_one_line(load, text, message):
    with pytest.raises(InputError) as refusal:
        load(text)
    assert str(refusal.value).startswith(f"farm.yaml, {message}")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("text", ["llm:\n  api_key: sk-secret", "OPENAI_API_KEY: sk-secret", "{api-key:sk-secret}"])
def test_a_key_is_refused_and_not_echoed(load, text):
    with pytest.raises(InputError, match="environment") as refusal:
        load(text)
    assert "sk-secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("axes", "names"),
    [
        ("", None),
        ("[]", ()),
        ("memory , launches", ("memory", "launches")),
        ("[memory, {name: size, of: lines, edges: [10, 40]}]", ("memory", "size")),
    ],
)
def test_axes(load, axes, names):
    grid = load(f"search:\n  axes: {axes}\n").search.grid
    assert (None if grid is None else grid.names) == names


def test_lessons_are_a_switch_or_a_path_beside_the_yaml(load, tmp_path):
    given = ("true", "no", "'False'", "books/l.db")
    read = [load(f"search:\n  lessons: {each}\n").search.lessons for each in given]
    assert read == [True, False, False, tmp_path / "books/l.db"]


SEVERAL = """
llm:
  api_base: http://me:secret@127.0.0.1:1/v1
  temperature: 0.5
  models:
    - small
    - {model: large, api_base: "http://127.0.0.1:2/v1?key=secret", temperature: 0, input_price: 1, output_price: 2}
agents: [{address: "127.0.0.1:3", token_file: secret}]
ray: 127.0.0.1:4
"""


def test_the_first_model_leads_and_each_takes_the_settings_that_it_lacks(load):
    llm = load(SEVERAL).llm
    small, large = map(llm.settings_of, llm.proposers)
    assert (llm.model, small.model, small.temperature, small.api_base) == ("small", "small", 0.5, llm.api_base)
    assert (large.temperature, large.output_price) == (0, 2)
    assert load("llm: {model: b, models: 'a, b, c'}").llm.proposers == ("b", "a", "c")


def test_what_is_stored_holds_no_address(load):
    stored = json.dumps(load(SEVERAL).stored())
    assert "large" in stored and "secret" not in stored and "127.0.0.1" not in stored


def test_a_stopped_campaign_keeps_its_settings_unless_the_file_sets_them(load):
    first = load(
        "search: {language: opencl, plans: false, bandit: false, lessons: l.db, axes: [memory]}\n"
        "judge: {timeout: 7s, allow_library_only: true}\ndevice: cpu\nllm: {model: m}\n"
    )
    stored = json.loads(json.dumps(first.stored()))
    again = load_config(SHIPPED).resumed(stored)
    assert (again.judge, again.device, again.llm.model) == (first.judge, "cpu", None)
    assert again.search.model_dump() == first.search.model_dump() | {"axes": None}
    changed = load("search: {plans: true}\ndevice: cuda\n").resumed(stored)
    assert (changed.search.plans, changed.search.bandit, changed.device) == (True, False, "cuda")


@pytest.mark.parametrize("stored", [{}, {"search": None, "judge": 3}, {"search": {"gone": 1, "selection": "gone"}}])
def test_stored_settings_of_another_version_are_passed_over(stored):
    assert Config().resumed(stored).model_dump() == Config().model_dump()
