"""`evolve.start`, on a replayed device."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import archive
import evolve
from evolve import folder
from tests.command import count, fenced, query, wait_until
from tests.replayed_device import kernel
from tests.scripted_llm import ScriptedLLM


@pytest.fixture
def begin(task, out, replayed):
    """Starts a slow search, and leaves none running."""
    replayed.delay_s, begun = 0.05, []

    def begin(out=out, **options):
        begun.append(evolve.start(task, out, config=replayed.config, **{"time": "5m"} | options))
        return begun[-1]

    yield begin
    for search in begun:
        with contextlib.suppress(evolve.InfrastructureError):
            search.stop()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_it_is_read_while_it_runs_stopped_and_resumed(begin, tmp_path, monkeypatch, capfd):
    descriptors = len(os.listdir("/proc/self/fd"))
    search = begin("<i>campaign")
    with archive.open("<i>campaign") as campaign:
        assert (search.running, campaign.summary().task) == (True, "double_relu")
    assert "No model is configured" in capfd.readouterr().out
    with pytest.raises(evolve.InputError, match="already running"):
        begin("<i>campaign", quiet=True)

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    wait_until(lambda: search.wait(0.05).evaluations >= 4)
    assert (search.wait(0).stopped, repr(search)) == (None, "<BackgroundRun in <i>campaign: running>")
    assert all(text in search._repr_html_() for text in ("&lt;i&gt;campaign", "double_relu", "is running"))
    with pytest.raises(evolve.InputError, match="timeout: expected a duration"):
        search.wait("soon")

    stopped = search.stop()
    assert stopped == search.stop() == search.wait() == evolve.status(tmp_path / "<i>campaign")
    assert (search.running, stopped.stopped) == (False, "interrupted; the same command resumes")
    assert stopped.stopped in search._repr_html_()
    assert "searching" in (search.out / "run.log").read_text()

    resumed = begin(search.out, budget=stopped.evaluations + 2, quiet=True).wait()
    assert (resumed.evaluations, resumed.best.confirmed) == (stopped.evaluations + 2, True)
    assert (capfd.readouterr(), os.listdir()) == (("", ""), [])
    wait_until(lambda: len(os.listdir("/proc/self/fd")) <= descriptors + 3, 10)  # the device's server keeps a few


def test_it_takes_what_run_takes_and_refuses_what_run_refuses(task, out):
    assert inspect.signature(evolve.start).parameters == inspect.signature(evolve.run).parameters
    for bad in ({"budget": 0}, {"time": "soon"}, {"set": {"sise": 3}}, {"config": "absent.yaml"}):
        with pytest.raises(evolve.InputError) as by_run:
            evolve.run(task, out, **bad)
        with pytest.raises(evolve.InputError) as by_start:
            evolve.start(task, out, **bad)
        assert str(by_start.value) == str(by_run.value)
    with pytest.raises(TypeError, match="buget"):
        evolve.start(task, out, buget=3)
    assert not out.exists()


def test_a_key_reaches_it_and_wait_raises_what_the_run_raised(begin, replayed, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-set-in-a-cell")
    replies = (fenced(kernel(20, extra=f"NUMBER = {number}")) for number in range(10**6))
    with ScriptedLLM(lambda *asked: next(replies), api_key="sk-set-in-a-cell") as llm:
        replayed.configure("lease: 1s\nllm: {concurrency: 1}")
        search = begin(model="openai/scripted", api_base=llm.url)
        wait_until(lambda: search.wait(0.05).llm_calls)
        replayed.__exit__()
        replayed.token = "another"
        replayed.__enter__()
        with pytest.raises(evolve.InfrastructureError, match="the token is wrong"):
            search.wait(60)
    assert "the token is wrong" in search._repr_html_()


def test_a_killed_search_says_so(begin):
    search = begin()
    search._process.kill()
    with pytest.raises(evolve.InfrastructureError, match="killed by signal 9"):
        search.wait()
    assert (search.running, search.summary().task) == (False, "double_relu")


def test_an_interrupt_before_it_has_begun_leaves_nothing(task, out, replayed):
    replayed.answering.clear()
    script = f"import evolve; evolve.start({str(task)!r}, {str(out)!r}, config={str(replayed.config)!r})"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as host:
        assert b"No model is configured" in host.stdout.readline()
        (child,) = Path(f"/proc/{host.pid}/task/{host.pid}/children").read_text().split()
        host.send_signal(signal.SIGINT)
        assert host.communicate()[1].endswith(b"KeyboardInterrupt\n")
    replayed.answering.set()
    assert (is_alive(child), out.exists()) == (False, False)


def test_in_jupyter_it_outlasts_busy_and_interrupted_cells_but_not_the_kernel(task, out, replayed):
    replayed.delay_s = 0.1
    manager, client = start_new_kernel()

    def cell(code, interrupt=False):
        printed = []

        def note(message):
            if message["msg_type"] == "stream":
                printed.append(message["content"]["text"])
                if interrupt and len(printed) == 1:
                    manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=note, timeout=60, stop_on_error=False)
        return reply["content"].get("ename", ""), "".join(printed).strip()

    def goes_on():
        judged = count(out, "attempts")
        wait_until(lambda: count(out, "attempts") > judged + 3)

    begin = f"import evolve; search = evolve.start({str(task)!r}, {str(out)!r}, config={str(replayed.config)!r})"
    fork = None
    try:
        assert "No model is configured" in cell(begin)[1]
        os.mkfifo("gate")  # opening it blocks, and a call through PyDLL keeps the interpreter's lock
        client.execute("import ctypes, os; os.mkdir('busy'); ctypes.PyDLL(None).open(b'gate', os.O_RDONLY)")
        wait_until(Path("busy").exists)
        goes_on()
        Path("gate").write_text("")
        assert cell("print('waiting', flush=True); search.wait()", interrupt=True) == ("KeyboardInterrupt", "waiting")
        goes_on()

        first = int(cell("print(search._process.pid)")[1])
        manager.restart_kernel()
        wait_until(lambda: not is_alive(first), 20)
        client.wait_for_ready(60)
        assert "resuming after" in cell(begin)[1]

        second = int(cell("print(search._process.pid)")[1])
        forking = "import multiprocessing, time; fork = multiprocessing.get_context('fork')"
        cell(f"{forking}.Process(target=time.sleep, args=(60,)); fork.start()")
        fork = int(cell("print(fork.pid)")[1])
        os.kill(manager.provisioner.pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(second), 20)
        assert is_alive(fork)
    finally:
        if fork:
            os.kill(fork, signal.SIGKILL)
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert query(out, "SELECT stopped FROM runs GROUP BY run") == [("interrupted; the same command resumes",)] * 2
    with folder.locked(out):
        assert set(query(out, "SELECT reason FROM attempts")) == {("ok",)}
