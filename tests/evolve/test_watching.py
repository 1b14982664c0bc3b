"""Following a live run on a replayed device, from a terminal and from Prometheus."""

import contextlib
import os
import pty
import signal
import socket
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import evolve
from tests.command import COMMAND, count, json_lines, start, wait_until
from tests.replayed_device import free_port


def scrape(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=10) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (sample.name, *sorted(sample.labels.values())): sample.value for each in families for sample in each.samples
    }


def test_a_live_run_is_scraped_and_watched_to_its_end(task, out, replayed):
    address, replayed.delay_s = f"127.0.0.1:{free_port()}", 0.02
    live = start("run", task, "--out", out, "--time", "3m", "--config", replayed.config, "--metrics", address)
    try:
        wait_until(lambda: count(out, "attempts") > 20)
        watcher = start("status", out, "--watch", "--json")
        first = json_lines(watcher.stdout.readline())[0]
        wait_until(lambda: count(out, "attempts") > first["evaluations"])
        evolve.steer(out, pause=True)
        wait_until(lambda: scrape(address)["kernelfarm_evaluations_total",] == count(out, "attempts"))
        figures = scrape(address)
    finally:
        live.send_signal(signal.SIGINT)
        live.communicate(timeout=60)
    last = json_lines(watcher.communicate(timeout=60)[0])[-1]
    assert watcher.returncode == 0 and first["stopped"] is None and last["stopped"].startswith("interrupted")
    assert last["evaluations"] == count(out, "attempts") > first["evaluations"]
    assert figures["kernelfarm_outcomes", "ok"] == figures["kernelfarm_evaluations_total",]
    assert 1.1 < figures["kernelfarm_best_speedup", "compile", "double_relu", last["device"]] <= 2
    assert ("kernelfarm_llm_cost_dollars_total",) not in figures


def test_watching_a_finished_run_in_a_terminal_shows_it_once_and_ends(task, out, replayed):
    evolve.run(task, out, budget=3, config=replayed.config, quiet=True)
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen:
        process = subprocess.Popen(
            [*COMMAND, "status", out, "--watch"], stdout=theirs, env=os.environ | {"TERM": "xterm"}
        )
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # a terminal's end of file
            while chunk := screen.read(4096):
                shown += chunk
    assert process.wait(60) == 0 and b"the budget of 3 candidates is spent" in shown


def test_an_address_that_cannot_be_served_is_refused_before_anything_runs(task, out, replayed):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        for address, cause in ((busy, "already in use"), ("9464", "is HOST:PORT"), ("127.0.0.1:99999", "is HOST:PORT")):
            with pytest.raises(evolve.InputError, match=cause):
                evolve.run(task, out, config=replayed.config, quiet=True, metrics=address)
    assert not out.exists() and not replayed.jobs
    evolve.run(task, out, budget=2, config=replayed.config, quiet=True, metrics=busy)
    socket.create_server(("127.0.0.1", int(busy.partition(":")[2]))).close()  # the run has let it go
