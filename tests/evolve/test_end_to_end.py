"""Whole commands with the real agent, compiler and judge. Only the LLM is scripted."""

import itertools
import os
import pty
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
import pytest

import archive
import evolve
from tests.command import count, fenced, json_lines, kernelfarm, query, start, wait_until
from tests.replayed_device import TASK, free_port, kernel
from tests.scripted_llm import ScriptedLLM

SMALL = ("--set", "rows=67", "--set", "features=515")

WITHOUT_KERNELFARM = """
import sys, runpy, torch
sys.modules.update(dict.fromkeys(["device_agents", "evolve", "archive", "mutators", "surrogate"]))
task, best = runpy.run_path(sys.argv[1]), runpy.run_path(sys.argv[2])
reference, model = (kind(*task["get_init_inputs"]()).eval() for kind in (task["Model"], best["ModelNew"]))
with torch.no_grad():
    for weight in reference.parameters():
        weight.normal_()
    model.load_state_dict(reference.state_dict())
    inputs = [torch.randn_like(x) * 5 for x in task["get_inputs"]()]
    torch.testing.assert_close(model(*inputs), reference(*inputs))
"""


def check_without_kernelfarm(task_source, exported, folder):
    (folder / "reference.py").write_text(task_source)
    command = [sys.executable, "-c", WITHOUT_KERNELFARM, folder / "reference.py", exported]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"KERNELFARM_CACHE": str(folder)})
    assert done.returncode == 0, done.stderr


def processes_using(folder):
    """Those whose command line or environment names the folder."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if (
                str(folder).encode() + b"/kernelfarm-"
                in (entry / "cmdline").read_bytes() + (entry / "environ").read_bytes()
            ):
                found.append(int(entry.name))
        except OSError:
            continue
    return found


@pytest.fixture
def private_tmp():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.alone
def test_with_no_key_in_a_terminal_a_kernel_comes_out_that_runs_without_kernelfarm(out, tmp_path, private_tmp):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "160", "TMPDIR": str(private_tmp)}
    process = start(
        "run", "example:scaled_softmax", *SMALL, "--out", out, "--budget", 4, "--json", stderr=theirs, env=environment
    )
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError, match="Input/output"):  # how a terminal says that the other side has closed
        while True:
            screen += os.read(ours, 1 << 16)
    os.close(ours)
    (summary,) = json_lines(process.communicate()[0])
    assert process.returncode == 0
    for shown in ("No model is configured", "--model", "of 4 candidates", "cells", "spend", "torch.compile"):
        assert shown in screen.decode()
    assert (summary["evaluations"], summary["accepted"]) == (4, 4)
    mutators = [row[0] for row in query(out, "SELECT mutator FROM attempts ORDER BY judged_at")]
    assert mutators == ["baseline", "starter", "inductor", "rule"]
    assert json_lines(kernelfarm("status", out, "--json").stdout) == [summary]
    assert kernelfarm("export", out, "-o", tmp_path / "k.py").returncode == 0
    for file in (out / "best.py", tmp_path / "k.py"):
        check_without_kernelfarm(query(out, "SELECT source FROM tasks")[0][0], file, tmp_path)
    assert (list(private_tmp.iterdir()), processes_using(private_tmp)) == ([], [])


@pytest.mark.alone
def test_mutation_crossover_and_repair_each_lead_to_an_elite_through_faults(task, out, tmp_path):
    """Each operator's kernel belongs to a cell of its own, so no timing decides the outcome."""
    Path("farm.yaml").write_text("llm: {concurrency: 1}\njudge: {timeout: 20s}\nsearch: {selection: uniform}")
    prefetching = "__builtin_prefetch(x + i + 64); y[i] = x[i] > 0 ? 2 * x[i] : 0;"
    faults = iter([429, 503, "", "I am not sure.", fenced(kernel(0))[:200], 503])
    mutations = iter([kernel(0), kernel(1, step="y[i] = undeclared;")])
    duplicates = itertools.repeat(kernel(0))

    def script(operation, messages):
        if operation == "forecast":
            return "It depends."
        if operation == "crossover":  # never a fault, or its retry would get the mutation's kernel
            return fenced(kernel(2, pragma="#pragma omp parallel for", step=prefetching))
        if (fault := next(faults, None)) is not None:
            return fault
        if operation == "repair":
            assert "undeclared" in messages[-1]["content"]
            return "<<<<<<< SEARCH\nfor (int64_t i = 0; i < n; i++) { y[i] = undeclared; }\n=======\n" + (
                f"for (int64_t i = 0; i < n; i++) {{ {prefetching} }}\n>>>>>>> REPLACE"
            )
        return fenced(next(mutations, None) or next(duplicates))

    with ScriptedLLM(script) as llm:
        summary = evolve.run(task, out, budget=9, seed=0, model="openai/scripted", api_base=llm.url, quiet=True)
    with archive.open(out) as opened:
        attempts, elites = opened.attempts(), opened.elites()
    assert {"mutation", "crossover", "repair"} <= set(elites.mutator)
    by_model = attempts[attempts.mutator.isin(["mutation", "crossover", "repair"])]
    assert by_model.prompt.notna().all()
    assert by_model.reply.notna().all()
    assert set(by_model.reason) == {"ok", "compile_error"}
    assert len(attempts[attempts.mutator == "crossover"].parents.iloc[0]) == 2
    assert summary.unjudged["unparsable"] == 3
    assert count(out, "llm_calls WHERE proposal IS NULL") == 0
    assert count(out, "llm_calls WHERE kind != 'forecast'") == count(out, "proposals WHERE llm_call IS NOT NULL")


def test_eval_gives_each_fault_its_own_reason_and_goes_on(task, tmp_path):
    candidates = {
        "crash": kernel(0, step="*(volatile float*)nullptr = 1;"),
        "timeout": kernel(0, step="for (volatile int spin = 1; spin;);"),
        "compile_error": kernel(0, step="y[i] = undeclared;"),
        "wrong_result": kernel(0, step="y[i] = 2 * x[i];"),
        "invalid": "def broken(:",
        "ok": "\ufeff" + kernel(0).replace("\n", "\r\n"),
    }
    for name, source in candidates.items():
        Path(f"{name}.py").write_text(source, newline="")
    done = kernelfarm(
        "eval", task, *(f"{name}.py" for name in candidates), "--timeout=6s", "--baseline=eager", "--json"
    )
    lines = json_lines(done.stdout)
    assert done.returncode == 1
    assert [(line["candidate"], line["reason"]) for line in lines] == [(f"{name}.py", name) for name in candidates]
    assert [line["accepted"] for line in lines] == [False] * 5 + [True]
    assert re.search(r"kernel.cpp:\d+:\d+: error: .undeclared. was not declared", lines[2]["message"])
    assert (list(lines[-1]["speedup"]), lines[-1]["latency_ms"] > 0) == (["eager"], True)


@pytest.mark.alone
def test_eval_times_close_candidates_in_one_race(task):
    for name in "ab":
        Path(f"{name}.py").write_text(kernel(0, extra=f"NAME = {name!r}"))
    Path("slow.py").write_text(
        kernel(0, step="for (volatile int k = 0; k < 300; k = k + 1); y[i] = x[i] > 0 ? 2 * x[i] : 0;")
    )
    a, slow, b = evolve.evaluate(task, ["a.py", "slow.py", "b.py"], baseline="eager", quiet=True)
    assert a.evidence["baseline_ms"] == b.evidence["baseline_ms"] != slow.evidence["baseline_ms"]
    assert min(m.evidence["timed_calls_checked"] for m in (a, b)) > 0
    assert a.evidence["checked_calls"] > 0


def test_a_killed_agent_is_replaced_and_a_killed_coordinator_leaves_nothing(task, private_tmp):
    Path("k.py").write_text(kernel(0))
    Path("spin.py").write_text(kernel(0, step="for (volatile int spin = 1; spin;);"))
    arguments = ("k.py", "k.py", "spin.py", "--baseline=eager", "--json")
    process = start("eval", task, *arguments, env=os.environ | {"TMPDIR": str(private_tmp)})
    assert any("1 of 3, k.py: ok" in line for line in process.stderr)
    children = "".join(path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/children"))
    os.kill(int(children), signal.SIGKILL)
    assert any("2 of 3, k.py: ok" in line for line in process.stderr)
    assert processes_using(private_tmp)
    process.kill()
    process.communicate()
    wait_until(lambda: not processes_using(private_tmp) and not list(private_tmp.iterdir()), 20)


def test_it_works_in_jupyter_without_importing_torch(task, out, replayed):
    cells = [
        f"import evolve, archive\nsummary = evolve.run('{task}', '{out}', budget=5, config='{replayed.config}')",
        f"import sys\nprint(summary.evaluations, len(archive.open({str(out)!r}).attempts()), 'torch' in sys.modules)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=120).execute()
    assert "No model is configured" in notebook.cells[0].outputs[0].text
    assert notebook.cells[1].outputs[0].text == "5 5 False\n"


@pytest.mark.slow
def test_devices_lists_a_listed_agents_processor_and_compiler():
    address = f"127.0.0.1:{free_port()}"
    Path("lab.token").write_text("secret\r\n", encoding="utf-8-sig")
    Path("lab.yaml").write_text("device: cpu\njudge: {threads: 1}")
    Path("farm.yaml").write_text(f"agents: [{{address: '{address}', token_file: lab.token}}]")
    with start("agent", "--listen", address, "--token-file", "lab.token", "--config", "lab.yaml") as agent:
        try:
            assert agent.stdout.readline() == f"listening on {address}\n"
            (device,) = json_lines(kernelfarm("devices", "--json").stdout)
        finally:
            agent.terminate()
    assert agent.returncode == 0
    assert (device["backend"], device["cores"]) == ("cpu", 1)
    assert device["bandwidth_gb_s"] > 0
    tools = {tool["language"]: tool for tool in device["toolchains"]}
    assert list(tools) == ["cpp", "triton", "cuda", "hip", "sycl", "opencl"]
    assert all(tools[name]["version"] for name in ("cpp", "triton"))
    assert all(tool["remedy"] for tool in tools.values())


def test_an_export_keeps_future_imports_first_and_maps_renamed_weights(tmp_path):
    from archive.records import Attempt
    from device_agents.native import cpp
    from device_agents.records import Device, Measurement, Reason, TaskInfo
    from evolve.standalone import standalone

    init = (
        "    def __init__(self):\n        super().__init__()\n        self.{} = torch.nn.Parameter(torch.ones(1))\n\n"
    )
    task = TASK.replace("    def forward", init.format("gain") + "    def forward").replace("* 2", "* 2 * self.gain")
    source = '"""Doc."""\nfrom __future__ import annotations\n' + kernel(0).replace("load_cpp", "build")
    source = source.replace("import build", "import load_cpp as build").replace("return y", "return y * self.mine")
    source = source.replace("    def forward", init.format("mine") + "    def forward")
    source = source.replace('extern "C"', '#include <kernelfarm/simd.h>\nextern "C"')
    measurement = Measurement(Reason.OK, evidence={"renamed_weights": {"mine": "gain"}})
    device = Device("d", "d", "cpu", cpp.instruction_set(), 1, 1)
    text = standalone(
        Attempt("id", source, "start", measurement), "name\nraise SystemExit(9)", TaskInfo((), ()), device
    )
    (tmp_path / "best.py").write_text(text)
    check_without_kernelfarm(task, tmp_path / "best.py", tmp_path)
