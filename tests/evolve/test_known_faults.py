"""Ways in which searches like this one are known to go wrong, where no other test follows them to the end."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import evolve
from device_agents.devices import cpu
from device_agents.judge import bench
from device_agents.judge.judge import Judge
from device_agents.records import Candidate, Depth, Job, Reason
from device_agents.sandbox import procfs
from tests.command import count, fenced, query
from tests.judge import samples
from tests.replayed_device import kernel
from tests.scripted_llm import ScriptedLLM, completion

ONE_AT_A_TIME = "llm: {concurrency: 1, forecast: false}\nsearch: {plans: false, guidance: false}"


def search(task, out, replayed, *replies, **options):
    """A scripted LLM gives `replies`, and then slow kernels. The seed has no parameters to spend the budget on."""
    replayed.seed = kernel(9)
    replayed.configure(ONE_AT_A_TIME)
    answers = itertools.chain(replies, (fenced(kernel(20 + n)) for n in itertools.count()))
    with ScriptedLLM(lambda operation, messages: next(answers)) as llm:
        return evolve.run(task, out, config=replayed.config, model="scripted", api_base=llm.url, quiet=True, **options)


def test_a_broken_reply_never_reaches_the_device(task, out, replayed):
    broken = (
        "MS = 1\n>>>>>>> REPLACE\n",
        "<<<<<<< SEARCH\nMS = 9\n=======\nMS = 1\n",
        completion(f"```python\n{kernel(1)}", "length"),
        fenced(kernel(1, extra="def unfinished(")),
    )
    summary = search(task, out, replayed, *broken, budget=6)
    assert (summary.unjudged["unparsable"], summary.outcomes) == (4, {"ok": 6})
    assert not [job for job in replayed.jobs if "MS = 1\n" in job.candidate.source]


def test_an_answer_in_the_reasoning_field_is_judged_and_the_whole_response_is_kept(task, out, replayed):
    answer = fenced(kernel(1))
    summary = search(task, out, replayed, completion(None, reasoning_content=answer), budget=6)
    reply, raw = query(out, "SELECT reply, raw FROM llm_calls ORDER BY number")[0]
    message = json.loads(raw)["choices"][0]["message"]
    assert (summary.best.latency_ms, reply, message["content"], message["reasoning_content"]) == (
        1,
        answer,
        None,
        answer,
    )


def test_after_an_outage_the_whole_budget_is_still_there(task, out, replayed, monkeypatch):
    monkeypatch.setattr("evolve.llm.FIRST_WAIT_S", 0.01)
    summary = search(task, out, replayed, *[503] * 6, budget=6)
    assert (summary.outcomes, summary.stopped) == ({"ok": 6}, "the budget of 6 candidates is spent")
    assert summary.llm_calls >= count(out, "attempts WHERE model = 'scripted'") >= 3


@pytest.mark.parametrize("first", range(4), ids=["own entry", "flag", "file", "variable"])
def test_the_address_that_ranks_first_is_shown_and_alone_is_called(task, out, replayed, monkeypatch, capsys, first):
    numbers = itertools.count(20)
    with ScriptedLLM(lambda *asked: fenced(kernel(next(numbers)))) as right, ScriptedLLM(lambda *asked: 401) as wrong:
        entry, flag, file, variable = [*[None] * first, right.url, *[wrong.url] * (3 - first)]
        models = [{"model": "openai/scripted", "api_base": entry}]
        replayed.configure(f"llm: {json.dumps({'models': models, 'api_base': file, 'forecast': False})}")
        monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
        monkeypatch.setenv("OPENAI_API_BASE", variable)
        evolve.run(task, out, config=replayed.config, api_base=flag, budget=6)
    shown = capsys.readouterr().err
    assert (bool(right.requests), wrong.requests) == (True, [])
    assert (right.url in shown, wrong.url in shown) == (True, False)


def test_a_search_goes_on_past_failures_and_keeps_their_reasons_apart(task, out, replayed):
    reasons = ["crash", "timeout", "out_of_memory"]
    failing = [fenced(kernel(1, extra=f"FAILS = {reason!r}")) for reason in reasons]
    summary = search(task, out, replayed, *failing, fenced(kernel(2)), budget=9)
    assert sorted(query(out, "SELECT reason FROM attempts WHERE NOT accepted")) == sorted(zip(reasons))
    assert (summary.evaluations, summary.best.latency_ms) == (9, 2)


COMPARISON = """
import re, torch
from device_agents.judge import compare

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

torch.set_num_threads(1)
compare._CHUNK = 1 << 14
few = torch.rand(99)  # so that loading the code is not counted
compare.describe(small := compare.Expected(few, (99,), 1e-5), few + 1, small.wrong(few + 1), None, [few])
right = torch.rand(1 << 11, 1 << 11)
expected, got = compare.Expected(right.flatten(), tuple(right.shape), 1e-5), right.flatten().clone()
before = peak()
assert expected.wrong(got) is None
print((peak() - before) / got.nbytes)
got += 1
print(compare.describe(expected, got, expected.wrong(got), None, [right]).partition(" values")[0])
print((peak() - before) / got.nbytes)
"""


@pytest.fixture(scope="module")
def comparison():
    """What comparing an output of 256 chunks adds to the peak of memory, in outputs, if it is right and if not."""
    done = subprocess.run([sys.executable, "-c", COMPARISON], capture_output=True, text=True, check=True)
    return dict(zip(("right", "verdict", "wrong"), done.stdout.splitlines(), strict=True))


def test_a_right_output_is_compared_in_little_memory(comparison):
    assert float(comparison["right"]) < 0.5


def test_a_wrong_output_is_described_in_little_memory(comparison):
    assert comparison["verdict"] == "4,194,304 of 4,194,304"
    assert float(comparison["wrong"]) < 2


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELFARM_CACHE", str(tmp_path_factory.mktemp("cache")))
        judge = Judge(tmp_path_factory.mktemp("scratch"), "cpu", threads=1, memory_limit=3 << 30)
    yield judge
    judge.close()


def judged(judge, task, source, depth=Depth.SCREEN, timeout_s=120, **options):
    return judge.evaluate(
        Job(task, Candidate(source, True), depth, baselines=("eager",), timeout_s=timeout_s, **options)
    )


def naming(name):
    return f"ctypes.CDLL(None).prctl(15, {name.encode()!r}, 0, 0, 0)\n"


def living(name, pids=None):
    """Those of `pids`, or of our descendants, whose name starts so."""
    found = set()
    for pid in pids or procfs.family(os.getpid()):
        with contextlib.suppress(OSError):
            stat = Path(f"/proc/{pid}/stat").read_text()
            if f"({name}" in stat and ") Z" not in stat:
                found.add(pid)
    return found


def test_a_deadline_ends_all_that_a_candidate_started_and_spares_its_successor(judge):
    orphan = "if not os.fork():\n    os.setsid()\n    if os.fork():\n        os._exit(0)\n"
    hangs = samples.candidate(f"{naming('hung')}{orphan}while True:\n    time.sleep(0.01)")
    judge.prepare(samples.LOG_SUM, ("eager",))
    with ThreadPoolExecutor(1) as background:
        verdict = background.submit(judged, judge, samples.LOG_SUM, hangs, timeout_s=2)
        assert samples.eventually(lambda: len(living("hung")) >= 2)
        tree = living("hung")
        assert verdict.result(60).reason is Reason.TIMEOUT
    assert samples.eventually(lambda: not living("hung", tree), 5)
    assert judged(judge, samples.LOG_SUM, samples.candidate("x.logsumexp(1)")).accepted


def test_each_candidate_has_a_new_worker_and_few_are_kept_and_none_for_ever(judge, monkeypatch):
    monkeypatch.setattr(cpu, "IDLE_WORKERS", 1)
    workers = []
    for number in (1, 2, 2):
        if len(workers) == 2:
            monkeypatch.setattr(bench, "_MAX_VISITS", 1)
        source = samples.candidate("x.logsumexp(1)", top=naming(f"worker {number}"))
        assert judged(judge, samples.LOG_SUM, source).accepted
        assert samples.eventually(lambda: len(living("worker ")) <= (len(workers) < 2), 5)
        workers.append(living("worker "))
    first, second, worn_out = workers
    assert (len(first), len(second), first & second, worn_out) == (1, 1, set(), set())


def lasting(ms):
    return f"end = time.perf_counter() + {ms} / 1e3\nwhile time.perf_counter() < end:\n    pass\nreturn x * 2"


@pytest.mark.alone
@pytest.mark.parametrize(("ms", "depth"), [(1, Depth.FULL), (8, Depth.SCREEN)])
def test_kernels_of_known_speed_get_their_times_and_ratios_the_right_way_round(judge, ms, depth):
    rivals = {"rival": Candidate(samples.candidate(lasting(2)), True)}
    result = judged(judge, samples.task(lasting(4)), samples.candidate(lasting(ms)), depth, rivals=rivals)
    figures = (result.evidence["raw_latency_ms"], result.speedup["eager"].value, result.versus["rival"].value)
    assert figures == pytest.approx((ms, 4 / ms, 2 / ms), rel=0.4)


@pytest.mark.alone
def test_only_a_time_under_the_measured_roofline_gets_a_second_look(judge):
    task = samples.task("(x @ y).sum(1)", "torch.rand(256, 256), torch.rand(256, 256)", "x, y")
    plain, algebra = (
        judged(judge, task, samples.candidate(forward, "x, y"), Depth.FULL)
        for forward in ("[(x @ y).sum(1) for _ in range(8)][0]", "x @ y.sum(1)")
    )
    assert 0.01 < plain.roofline_share < 1.1 < algebra.roofline_share
    assert ["faster than the roofline" in " ".join(each.notes) for each in (plain, algebra)] == [False, True]
    assert algebra.evidence["checked_calls"] > plain.evidence["checked_calls"]
