"""Each way in becomes the right task. Nothing here needs a judge."""

import json
import shutil
import struct
import time
from pathlib import Path

import pytest
import torch

from device_agents.records import InputError
from evolve.adapters.backward import backward_of, forward_of
from evolve.config import load_config
from evolve.tasks import load_task
from mutators.own_code import read_marked_reply

WAYS_IN = Path(__file__).parents[2] / "examples" / "ways_in"

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


def executed(task):
    exec(task.source, namespace := {"__name__": "task"})
    return namespace


def outputs_of(task):
    space = executed(task)
    inputs = space["get_inputs"]()
    return inputs, space["Model"](*space["get_init_inputs"]())(*inputs)


def copied(name, tmp_path):
    return Path(shutil.copytree(WAYS_IN / name, tmp_path / "mes données" / name))


def rewrite(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_sol_problem_has_its_axes_scalars_and_distributions():
    task = load_task(WAYS_IN / "sol_problem", {"heads": 2})
    assert [each.sizes for each in task.workloads] == [{"tokens": 8, "alpha": 0.5}, {"tokens": 96, "alpha": 0.5}]
    (x, rstd, alpha), y = outputs_of(task.at(task.workloads[1]))
    assert (x.shape, alpha, bool(rstd.min() >= 0.1)) == ((96, 128), 0.5, True)
    assert torch.equal(y, x + 0.5 * torch.tanh(x * rstd.sqrt()[:, None]))
    assert load_task(WAYS_IN / "sol_problem/definition.json").id == load_task(WAYS_IN / "sol_problem").id


@pytest.mark.parametrize("form", ["{}.0", '"{}"'])
def test_sol_sizes_may_have_a_point_or_quotes(form, tmp_path):
    folder = copied("sol_problem", tmp_path)
    rewrite(folder / "definition.json", '"value": 4', f'"value": {form.format(4)}')
    rewrite(folder / "workload.jsonl", ": 96", f": {form.format(96)}")
    assert load_task(folder) == load_task(WAYS_IN / "sol_problem")


def test_of_many_sol_workloads_four_are_searched_from_end_to_end(tmp_path):
    listed = copied("sol_problem", tmp_path) / "workload.jsonl"
    line = listed.read_text().split("\n")[0]
    listed.write_text("\n\n".join(line.replace('"tokens": 8', f'"tokens": {n}') for n in (*range(10, 0, -1), 4)))
    workloads = load_task(listed.parent).workloads
    assert {each.sizes["tokens"]: each.weight for each in workloads if not each.held_back} == {1: 1, 4: 2, 7: 1, 10: 1}
    assert [each.sizes for each in load_task(listed.parent, {"tokens": 5}).workloads] == [{"alpha": 0.5}]


def test_a_stored_sol_input_goes_into_the_task(tmp_path):
    folder = copied("sol_problem", tmp_path)
    listed = folder / "workload.jsonl"
    stored = '"rstd": {"type": "safetensors", "path": "blob/a.safetensors", "tensor_key": "r"}'
    listed.write_text(listed.read_text().split("\n")[0].replace('"rstd": {"type": "random"}', stored))
    with pytest.raises(InputError, match=r"blob/a\.safetensors, which is in neither"):
        load_task(folder)
    header = json.dumps({"r": {"dtype": "F32", "shape": [8], "data_offsets": [0, 32]}}).encode()
    (tmp_path / "blob").mkdir()
    (tmp_path / "blob/a.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header + struct.pack("<8f", *range(8))
    )
    assert outputs_of(load_task(folder))[0][1].tolist() == [*range(8)]


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "cause"),
    [
        ("sol_problem", "definition.json", '"float32"', '"float8_e5m2"', "x in .* is float8_e5m2"),
        ("sol_problem", "definition.json", "heads * 64", "open('x')", "not arithmetic on its axes"),
        ("sol_problem", "definition.json", "def run", "def go", "does not define run"),
        ("sol_problem", "definition.json", '"const"', '"Const"', "axis heads is 'Const'; expected const, var or expr"),
        ("sol_problem", "workload.jsonl", ": 96", ": 9.5", "the axis tokens is 9.5; expected a whole number"),
        ("sol_problem", "workload.jsonl", "0.5", "NaN", "the scalar alpha is nan; expected a number"),
        ("sol_problem", "workload.jsonl", "0.5", "null", "the scalar alpha is None; expected a number"),
        ("sol_problem", "workload.jsonl", '{"tokens": 96}', "{}", "does not give 'tokens'"),
        ("sol_problem", "workload.jsonl", '"tokens-96"', "x", "workload.jsonl, line 2: not valid JSON"),
        ("robust_task", "config_forward.json", '"start"', '"begin"', "sets begin, which neither"),
        ("robust_task", "config_forward.json", "multi_init_configs", "other", "lacks 'multi_init_configs'"),
        ("own_code", "primes.cpp", "// EVOLVE-BLOCK-END", "", "has no end marker"),
        ("own_code", "primes.cpp", "kernelfarm timing", "timing", "kernelfarm timing: ./bench"),
        ("own_code", "primes.cpp", "kernelfarm build", "kernelfarm biuld", "is not known"),
        ("own_code", "primes.cpp", "#include <cstdio>", "// kernelfarm files: ../*", "matches nothing in or below"),
    ],
)
def test_a_faulty_one_is_refused_with_its_cause(name, file, old, new, cause, tmp_path):
    folder = copied(name, tmp_path)
    rewrite(folder / file, old, new)
    with pytest.raises(InputError, match=cause):
        load_task(folder / file if name == "own_code" else folder)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("path", ["sol_problem", "robust_task", "own_code/primes.cpp"])
def test_files_as_people_save_them_are_the_same_task(path, save, tmp_path):
    folder = copied(path.partition("/")[0], tmp_path)
    for file in (each for each in folder.iterdir() if each.is_file()):
        file.write_bytes(save(file.read_text()))
    assert load_task(folder.parent / path) == load_task(WAYS_IN / path)


@pytest.mark.parametrize(
    "path", ["sol_problem/workload.jsonl", "robust_task/config_forward.json", "own_code/primes.cpp"]
)
def test_a_huge_file_is_refused_at_once(path, tmp_path):
    folder = copied(path.partition("/")[0], tmp_path)
    with (folder.parent / path).open("ab") as file:
        file.truncate(8 << 30)
    began = time.process_time()
    with pytest.raises(InputError, match="over the limit of 1 MB"):
        load_task(folder / "primes.cpp" if "primes" in path else folder)
    assert time.process_time() - began < 2


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_configuration_as_people_save_it(save, tmp_path):
    (path := tmp_path / "ma ferme é.yaml").write_bytes(save("search:\n  budget: 7\n"))
    assert load_config(path).search.budget == 7


def test_a_robust_kbench_task_searches_its_single_setting_and_holds_back_the_rest():
    task = load_task(WAYS_IN / "robust_task")
    assert [(each.sizes["batch_size"], each.held_back) for each in task.workloads] == [(32, False), (8, True)]
    (x,), y = outputs_of(task)
    assert x.shape == (32, 128) and torch.equal(y, torch.where(x > 0, x, x * 0.1))
    with pytest.raises(InputError, match=r"has no func_backward\.py"):
        load_task(WAYS_IN / "robust_task", backward=True)


def test_a_backward_task_gives_autograds_gradients(tmp_path):
    folder = copied("robust_task", tmp_path)
    for file in ("func_forward.py", "config_forward.json"):
        shutil.copy(folder / file, folder / file.replace("forward", "backward"))
    task = load_task(folder, backward=True)
    ((x,), (pull,)), (of_x, of_slope) = outputs_of(task)
    torch.testing.assert_close(of_x, torch.where(x > 0, pull, 0.1 * pull))
    torch.testing.assert_close(of_slope, (pull * x.clamp(max=0)).sum(0))
    forward = load_task(folder)
    assert (task.name, forward_of(task).id, forward_of(forward)) == ("robust_task_backward", forward.id, None)
    with pytest.raises(InputError, match="needs the name"):
        backward_of(task)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"weight": 3', '"wieght": 3', 'did you mean "weight"'),
        ('"weight": 3', '"weight": 0', "above zero"),
        ('{"rows": 256}', '{"row": 256}', 'sets "row", which the task does not assign'),
        ('"weight": 3', '"weight": rows', "must be written out as a literal"),
        ("class Model", "WORKLOADS.append({})\nclass Model", "in one statement"),
        ("x * torch.tanh", "rows * torch.tanh", 'Model reads the constant "rows"'),
        ('INSTRUCTIONS = "', 'INSTRUCTIONS = 3, "', "must be a string"),
    ],
)
def test_faulty_declarations(old, new, cause, tmp_path):
    path = Path(shutil.copy(WAYS_IN / "many_shapes.py", tmp_path))
    rewrite(path, old, new)
    with pytest.raises(InputError, match=cause):
        load_task(path)


def test_one_workload_in_four_is_held_back_unless_the_task_says(tmp_path):
    path = Path(shutil.copy(WAYS_IN / "many_shapes.py", tmp_path))
    path.write_text(path.read_text() + f"WORKLOADS = {[{'sizes': {'rows': n}} for n in range(1, 9)]}\n")
    assert [each.sizes["rows"] for each in load_task(path).workloads if each.held_back] == [3, 7]


def test_a_reply_may_change_only_what_is_between_the_markers():
    harness = load_task(WAYS_IN / "own_code/primes.cpp").harness
    assert [*harness.files] == ["test_primes.py"]

    def read(reply):
        return read_marked_reply(reply, harness.source, harness, False)

    def edit(old, new):
        return read(f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE")

    assert edit("int count = 0;", "long count = 0;").source == harness.source.replace("int count =", "long count =")
    assert "outside them" in edit("./primes 300000", "true").complaint
    assert "markers are broken" in edit("// EVOLVE-BLOCK-END", "").complaint
    inside = read("```cpp\nint count_primes(int) { return 1; }\n```").source
    assert "START\nint count_primes(int) { return 1; }\n// EVOLVE-BLOCK-END\n\nint main" in inside
    marked = "```\n// EVOLVE-BLOCK-START\nint count_primes(int) { return 1; }\n// EVOLVE-BLOCK-END\n```"
    assert read(marked).source == read(f"```cpp\n{inside}```").source == read(inside).source == inside
    assert "outside them" in read(f"```cpp\n{inside.replace('%d', '%i')}```").complaint


def test_the_other_style_of_marker(tmp_path):
    path = tmp_path / "sum.py"
    path.write_text("# Kernelfarm Test: true\n#kernelfarm timing : true\n# [EVOLVE_START]\nx = 1\n\t# [EVOLVE_END] \n")
    harness = load_task(path).harness
    assert (harness.test, harness.timing, harness.trespass(harness.source.replace("x = 1", "x = 2"))) == (
        "true",
        "true",
        None,
    )


def test_a_runs_own_output_does_not_change_a_marked_files_task(tmp_path):
    folder = copied("own_code", tmp_path)
    rewrite(folder / "primes.cpp", "#include <cstdio>", "// kernelfarm files: **/*")
    before = load_task(folder / "primes.cpp")
    (folder / "runs/a").mkdir(parents=True)
    for name in ("runs/a/archive.db", "runs/a/run.log", "runs/a/notes.txt"):
        (folder / name).write_text("x")
    shutil.copy(folder / "primes.cpp", folder / "fast.cpp")
    (folder / "primes").write_bytes(b"\x7fELF\0\0")
    assert load_task(folder / "primes.cpp") == before


def test_a_sol_problem_may_call_its_maker_of_inputs_what_we_call_ours(tmp_path):
    folder = copied("sol_problem", tmp_path)
    maker = "def get_inputs(axes, device):\\n    return {'x': torch.ones(axes['tokens'], axes['hidden'])}\\n\\ndef run"
    rewrite(folder / "definition.json", "def run", maker)
    rewrite(folder / "definition.json", '"axes":', '"custom_inputs_entrypoint": "get_inputs", "axes":')
    rewrite(folder / "workload.jsonl", '"x": {"type": "random"}', '"x": {"type": "custom"}')
    assert torch.equal(outputs_of(load_task(folder))[0][0], torch.ones(8, 256))
