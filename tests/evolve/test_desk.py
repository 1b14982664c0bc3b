"""`ask`, `tell` and `serve`, on a replayed device behind real gRPC."""

import codecs
import concurrent.futures
import contextlib
import dataclasses
import signal
import socket
import stat

import pytest

import evolve
from archive.lessons import LessonBook, default_path
from device_agents.records import Depth, Measurement, Reason
from evolve import InfrastructureError, InputError
from tests.command import count, fenced, json_lines, kernelfarm, query, start, wait_until
from tests.replayed_device import ReplayedDevice, kernel
from tests.scripted_llm import ScriptedLLM, operation_of


@pytest.fixture
def stopped(task, out, replayed):
    """Its budget is spent, and its best takes 9 ms. The configuration is in the current folder."""
    replayed.seed = kernel(9)
    (out.parent / "farm.yaml").symlink_to(replayed.config)
    evolve.run(task, out, budget=2, quiet=True)
    return out


def tell(out, reply, **options):
    return evolve.tell(out, evolve.ask(out, **options).id, reply, quiet=True)


def template(ms, costs):
    return kernel(ms, extra=f'PARAMS = {{"COST": {costs[0]}}}\nCHOICES = {{"COST": {sorted(costs)}}}')


def test_the_commands_take_a_stopped_campaign_to_a_new_best(stopped, tmp_path):
    (prompt,) = json_lines(kernelfarm("ask", stopped, "--json").stdout)
    assert [message["role"] for message in prompt["messages"]] == ["system", "user"]
    assert "PyTorch compile takes 10 ms" in prompt["messages"][0]["content"]
    file = tmp_path / "my answer.py"
    file.write_bytes(codecs.BOM_UTF8 + kernel(2).replace("\n", "\r\n").encode())
    done = kernelfarm("tell", stopped, prompt["id"], file, "--json", "--model", "me")
    (verdict,) = json_lines(done.stdout)
    assert (done.returncode, verdict["candidate"], verdict["reason"], verdict["new_best"]) == (0, str(file), "ok", True)
    assert (verdict["latency_ms"], verdict["speedup"], verdict["depth"]) == (2, {"eager": 6, "compile": 5}, "confirm")
    assert query(stopped, "SELECT source FROM attempts WHERE model = 'me'") == [(kernel(2),)]
    assert verdict["id"] in (stopped / "best.py").read_text()
    summary = evolve.status(stopped)
    assert (summary.evaluations, summary.stopped) == (3, "the budget of 2 candidates is spent")
    again = kernelfarm("tell", stopped, prompt["id"], "-", input=f"# once more\n{kernel(2)}")
    assert (again.returncode, "duplicate" in again.stdout, "5.00x" in again.stdout) == (1, True, True)


def test_ask_gives_the_very_prompt_that_a_model_gets(task, out, replayed, tmp_path):
    replayed.seed = kernel(9)
    replayed.configure("llm: {concurrency: 1, forecast: false}")
    evolve.run(task, out, budget=2, config=replayed.config, quiet=True)
    asked = evolve.ask(out)
    with ScriptedLLM(lambda operation, messages: fenced(kernel(3))) as llm:
        evolve.run(task, out, budget=3, config=replayed.config, model="openai/m", api_base=llm.url, quiet=True)
    assert llm.requests[0]["messages"] == asked.messages


def test_ask_needs_no_agent_and_tell_says_which_it_needs(task, out, tmp_path):
    with ReplayedDevice(tmp_path, seed=kernel(9)) as device:
        evolve.run(task, out, budget=2, config=device.config, quiet=True)
    prompt = evolve.ask(out)
    with ReplayedDevice(tmp_path, kind="another") as other, pytest.raises(InfrastructureError, match="is on replayed"):
        evolve.tell(out, prompt.id, kernel(1), config=other.config, quiet=True)


def test_edits_apply_to_the_parent_that_was_shown_whatever_came_since(stopped):
    early = evolve.ask(stopped, kind="mutate")
    tell(stopped, kernel(4, extra="OTHER = 1"))
    verdict = evolve.tell(stopped, early.id, "<<<<<<< SEARCH\nMS = 9\n=======\nMS = 3\n>>>>>>> REPLACE", quiet=True)
    assert query(stopped, f"SELECT source FROM attempts WHERE id = '{verdict.id}'") == [(kernel(3),)]


def test_a_slow_answer_gets_the_full_check_too(stopped):
    verdict = tell(stopped, kernel(50))
    assert (verdict.accepted, verdict.depth, verdict.elite, verdict.best["latency_ms"]) == (True, "full", False, 9)


def test_a_failure_is_asked_about_again_unless_it_was_answered_again(stopped):
    prompt = evolve.ask(stopped)
    assert (
        evolve.tell(stopped, prompt.id, kernel(1, extra="FAILS = 'wrong_result'"), quiet=True).reason == "wrong_result"
    )
    repair = evolve.ask(stopped)
    assert (repair.kind, "replayed failure" in repair.messages[-1]["content"]) == ("repair", True)
    evolve.tell(stopped, repair.id, kernel(2, extra="FAILS = 'crash'"), quiet=True)
    evolve.tell(stopped, repair.id, kernel(2), quiet=True)
    assert evolve.ask(stopped).kind != "repair"


def test_later_prompts_say_how_earlier_answers_did(stopped):
    tell(stopped, f"Summary: unrolled by four\n```python\n{kernel(20)}```")
    assert (
        "unrolled by four => 0.45x the speed of the best before it (0.45 to 0.45: slower)"
        in (evolve.ask(stopped).messages[-1]["content"])
    )


def test_an_unusable_answer_is_stored_outside_the_budget(stopped, replayed):
    jobs = len(replayed.jobs)
    verdict = tell(stopped, "I would vectorise it.")
    assert (verdict.accepted, verdict.reason, "ModelNew" in verdict.message) == (False, "unparsable", True)
    assert (evolve.status(stopped).unjudged, count(stopped, "attempts"), len(replayed.jobs)) == (
        {"unparsable": 1},
        2,
        jobs,
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda out: evolve.tell(out, "q'; --", kernel(1)), "no prompt with the id"),
        (lambda out: evolve.tell(out, "q", "x" * (2 << 20)), "over the limit"),
        (lambda out: evolve.ask(out / "missing"), "no campaign"),
        (lambda out: evolve.ask(out, kind="poem"), "choose from kernel, mutate"),
        (lambda out: evolve.ask(out, kind="crossover"), "two elites"),
        (lambda out: evolve.ask(out, kind="repair"), "no rejected candidate"),
        (lambda out: evolve.ask(out, task="other"), "the tasks are double_relu"),
        (lambda out: evolve.ask(out, language="cuda"), "do not run on"),
    ],
)
def test_bad_input_is_refused_with_its_cause(stopped, call, cause):
    with pytest.raises(InputError, match=cause):
        call(stopped)
    assert not (stopped / "missing").exists()


@pytest.mark.parametrize(("tuning", "best_ms"), [(6, 6), (0, 9)])
def test_a_template_that_would_lose_untuned_wins_once_tuned(stopped, replayed, tuning, best_ms):
    replayed.configure(f"search: {{tuning: {tuning}}}")
    verdict = tell(stopped, template(6, [4, 0, 8]))
    assert (verdict.latency_ms, verdict.best["latency_ms"], verdict.new_best) == (10, best_ms, bool(tuning))
    assert (verdict.tuned or {}).get("latency_ms") == (best_ms if tuning else None)
    bests = {each.operator: each.bests for each in evolve.status(stopped).yields if each.bests}
    assert bests == {"inductor": 1} | ({"rewrite": 1} if tuning else {})


def test_the_verdict_and_the_next_prompt_say_how_each_point_did(stopped):
    verdict = tell(stopped, template(6, [4, 0, 12]))
    assert sorted(verdict.points) == [
        "COST 4 -> 0: 1.50x (it led, and this is from a closer look)",
        "COST 4 -> 12: 0.50x",
    ]
    assert verdict.over_the_best["value"] == 1.5
    text = evolve.ask(stopped, kind="mutate").messages[-1]["content"]
    assert "- COST 4 -> 12: 0.50x" in text and "faster), once tuned (COST 4 -> 0); it is the best now" in text


def test_a_point_that_was_lucky_in_its_screen_does_not_cost_the_answer_its_title(stopped, replayed):
    honest = replayed._ms
    replayed._ms = lambda task, code, depth: 1 if depth == "screen" and ": 8}" in code else honest(task, code, depth)
    verdict = tell(stopped, template(5, [0, 8]))
    assert (verdict.tuned, verdict.new_best, verdict.best["latency_ms"]) == (None, True, 5)


def test_a_seed_that_was_left_behind_is_no_parent(stopped):
    tell(stopped, kernel(2, pragma="#pragma omp parallel for simd"))
    assert evolve.status(stopped).cells == 2
    assert not any("MS = 9" in evolve.ask(stopped).messages[-1]["content"] for _ in range(25))


def test_an_answer_that_gains_too_little_to_prove_is_still_a_parent(stopped):
    assert not tell(stopped, kernel(8.9)).elite
    prompts = [evolve.ask(stopped, kind="mutate").messages[-1]["content"] for _ in range(12)]
    assert any("MS = 8.9" in each for each in prompts)


def test_the_first_kernel_s_gain_does_not_make_rewrites_the_favourite(stopped, replayed):
    replayed.configure("search: {seed: 1}")
    tell(stopped, kernel(1))
    tell(stopped, kernel(20), kind="rewrite")
    assert sum(evolve.ask(stopped).kind == "rewrite" for _ in range(40)) < 20


def test_the_same_guidance_twice_is_a_duplicate(stopped):
    reasons = [tell(stopped, "Pitfalls: mask the last tile of each row.", kind="guidance").reason for _ in range(2)]
    assert reasons == ["ok", "duplicate"]


def test_a_hopeless_template_is_not_tuned(stopped):
    assert tell(stopped, template(40, [4, 0, 8])).tuned is None
    assert count(stopped, "attempts") == 3


def test_a_model_s_template_is_tuned_within_the_budget(task, stopped, replayed):
    replayed.configure("llm: {concurrency: 1, forecast: false}")
    with ScriptedLLM(lambda operation, messages: fenced(template(2, [8, *range(8)]))) as llm:
        summary = evolve.run(task, stopped, budget=6, model="openai/m", api_base=llm.url, quiet=True)
    assert (summary.evaluations, count(stopped, "attempts WHERE operator = 'tuning'")) == (6, 3)
    assert (summary.best.latency_ms < 9, summary.best.confirmed) == (True, True)


def test_the_parent_s_bottleneck_is_named_unless_that_is_turned_off(task, out, replayed):
    working = replayed.evaluate
    replayed.evaluate = lambda job: dataclasses.replace(working(job), roofline_share=0.95)
    evolve.run(task, out, budget=1, config=replayed.config, quiet=True)
    assert "Its bottleneck: at-roofline." in evolve.ask(out).messages[-1]["content"]
    replayed.configure("search: {bottlenecks: false}")
    assert "Its bottleneck" not in evolve.ask(out, config=replayed.config).messages[-1]["content"]


@contextlib.contextmanager
def cut_short(replayed, when):
    """The agent fails at each job for which `when` holds."""
    working = replayed.evaluate

    def evaluate(job):
        if when(job):
            raise InputError("cut short")
        return working(job)

    replayed.evaluate = evaluate
    with pytest.raises(InputError, match="cut short"):
        yield
    replayed.evaluate = working


def test_a_tell_cut_short_in_its_confirmation_carries_on_and_a_fall_is_unlearnt(stopped, replayed):
    prompt = evolve.ask(stopped)
    reply = "Summary: skip the tail\n```python\n" + kernel(2, extra="FAILS_CONFIRM = 'wrong_result'") + "```"
    with cut_short(replayed, lambda job: job.depth == "confirm"):
        evolve.tell(stopped, prompt.id, reply, quiet=True)
    assert [lesson.gain for lesson in LessonBook(default_path()).search(text="skip the tail") if lesson.tried] == [4.5]
    verdict = evolve.tell(stopped, prompt.id, reply, quiet=True)
    assert (verdict.reason, verdict.best["latency_ms"], count(stopped, "llm_calls")) == ("wrong_result", 9, 1)
    [lesson] = [each for each in LessonBook(default_path()).search(text="skip the tail") if each.tried]
    assert (lesson.tried, lesson.rejected, lesson.gain) == (1, 1, None)
    [credit] = [each for each in evolve.status(stopped).yields if each.model == "told"]
    assert (credit.bests, credit.elites, credit.reward, evolve.ask(stopped).kind) == (0, 0, 0, "repair")


def test_a_tell_cut_short_in_its_tuning_carries_on(stopped, replayed):
    prompt, jobs = evolve.ask(stopped), len(replayed.jobs)
    with cut_short(replayed, lambda job: len(replayed.jobs) == jobs + 2):
        evolve.tell(stopped, prompt.id, template(6, [4, 0, 8, 9]), quiet=True)
    assert evolve.tell(stopped, prompt.id, template(6, [4, 0, 8, 9]), quiet=True).best["latency_ms"] == 6
    assert (count(stopped, "attempts WHERE operator = 'tuning'"), evolve.status(stopped).unjudged) == (3, {})


def test_if_only_the_tuned_form_falls_the_answer_itself_is_ranked(stopped, replayed):
    working = replayed.evaluate
    wrong = Measurement(Reason.WRONG_RESULT, "only at this point", Depth.CONFIRM)
    replayed.evaluate = lambda job: (
        wrong if job.depth == "confirm" and '"COST": 0}' in job.candidate.source else working(job)
    )
    verdict = tell(stopped, template(2, [4, 0]))
    assert (verdict.accepted, verdict.tuned, verdict.new_best, verdict.best["latency_ms"]) == (True, None, True, 6)


def test_a_template_that_is_being_tuned_when_time_is_up_is_still_ranked(task, stopped, replayed):
    replayed.configure("llm: {concurrency: 1, forecast: false}\nsearch: {tuning: 50}")
    replayed.delay_s = 0.3
    with ScriptedLLM(lambda *_: fenced(template(2, list(range(60))))) as llm:
        summary = evolve.run(task, stopped, time="6s", model="openai/m", api_base=llm.url, quiet=True)
    assert (summary.best.latency_ms, summary.best.confirmed) == (2, True)


def test_a_spent_run_keeps_the_baselines_times_and_seeded_asks_differ(task, stopped, replayed):
    tell(stopped, kernel(2))
    replayed.describe = lambda task: dataclasses.replace(ReplayedDevice.describe(replayed, task), baseline_ms={})
    evolve.run(task, stopped, budget=2, seed=1, quiet=True)
    prompts = [evolve.ask(stopped) for _ in range(8)]
    assert "PyTorch compile takes 10 ms" in prompts[0].messages[0]["content"]
    assert len({prompt.messages[-1]["content"] for prompt in prompts}) > 1


def test_a_reply_may_come_through_a_socket_and_speak_of_an_encoding(stopped):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(f"## Positional encoding: fused\n{fenced(kernel(2))}".encode())
        ours.shutdown(socket.SHUT_WR)
        assert kernelfarm("tell", stopped, evolve.ask(stopped).id, "-", stdin=theirs).returncode == 0


def test_answers_at_once_are_all_judged(stopped):
    ids = [evolve.ask(stopped).id for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        verdicts = list(threads.map(lambda n: evolve.tell(stopped, ids[n], kernel(n + 2), quiet=True), range(4)))
    assert [verdict.latency_ms for verdict in verdicts] == [2, 3, 4, 5]
    assert (evolve.status(stopped).best.latency_ms, count(stopped, "attempts")) == (2, 6)


def test_beside_a_live_run_in_a_deep_folder_and_through_its_death(task, tmp_path, replayed):
    out, replayed.delay_s = tmp_path / ("deep " * 30), 0.2
    process = start("run", task, "--out", out, "--config", replayed.config, "--time", "5m")
    try:
        wait_until(lambda: count(out, "attempts") >= 2)
        assert stat.S_IMODE((out / ".desk").stat().st_mode) == 0o600
        prompt = evolve.ask(out)
        assert operation_of(prompt.messages) == prompt.kind
        assert evolve.tell(out, prompt.id, kernel(2), quiet=True).new_best  # no configuration: the run's agent judges
        assert (process.poll(), "MS = 2\n" in (out / "best.py").read_text()) == (None, True)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            telling = threads.submit(evolve.tell, out, prompt.id, kernel(1), config=replayed.config, quiet=True)
            wait_until(lambda: count(out, "llm_calls") == 2)
            process.kill()
            assert telling.result().new_best
    finally:
        process.kill()
        process.communicate()
    assert (count(out, "llm_calls"), count(out, "attempts WHERE model = 'told'")) == (2, 2)


def test_serve_judges_answers_proposes_nothing_and_keeps_a_run_out(task, stopped, tmp_path):
    process = start("serve", stopped)
    try:
        wait_until((stopped / ".desk").exists)
        (tmp_path / "farm.yaml").unlink()
        verdict = tell(stopped, kernel(2))
        assert (verdict.new_best, verdict.depth) == (True, "confirm")
        with pytest.raises(InputError, match="`kernelfarm serve` is already running"):
            evolve.run(task, stopped, quiet=True)
    finally:
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert (process.returncode, count(stopped, "attempts"), (stopped / ".desk").exists()) == (0, 3, False)
