import contextlib
import itertools
import json
import os
import sqlite3
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from archive.lessons import LessonBook, default_path, file, measured, starter_set
from archive.lessons.lesson import LINE_LIMIT
from archive.lessons.traits import WEIGHTS, traits_of
from archive.records import Attempt
from device_agents.languages import LANGUAGES
from device_agents.records import Device, InputError, Measurement, Problem, Ratio, Reason, Task, TaskInfo
from mutators.bottleneck import NAMES

_ids = itertools.count()


def reference(step, layer="None", size=8):
    return f"""\
import math
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import Linear as Dense


class Model(nn.Module):
    def __init__(self, c, groups=1):
        self.softmax = {layer}

    def forward(self, x, y):
        return {step}


def get_inputs():
    return [torch.randn({size}).softmax(0) * 2]
"""


def problem(step="x @ y", layer="None", size=8, kind="zen", backend="cpu", language="cpp"):
    device = Device(kind, kind, backend, "avx2", 2, 1 << 30)
    return Problem(Task("task", reference(step, layer, size)), TaskInfo((), ()), device, language)


def attempt(outcome):
    if isinstance(outcome, Reason):
        measurement = Measurement(outcome)
    else:
        measurement = Measurement(Reason.OK, speedup={"eager": Ratio(outcome, outcome, outcome)})
    return Attempt(f"a{next(_ids)}", "", "llm", measurement)


def teach(book, where, note, outcome, bottleneck="arithmetic"):
    book.record(where, bottleneck, attempt(1.0), attempt(outcome), note)


def learnt(book, where, bottleneck="arithmetic", limit=6):
    return [lesson for lesson in book.recall(where, bottleneck, limit) if lesson.measured]


def sql(path, *statements):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return [db.execute(statement).fetchall() for statement in statements][-1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder?#%" / "lessons.db"


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def book(path, warnings):
    return LessonBook(path, warnings.append)


@pytest.mark.parametrize(
    ("step", "layer", "expected"),
    [
        ("x @ y", "None", "matmul"),
        ("self.softmax(x)", "Dense(c, 2 * c)", "matmul"),
        ("torch.mv(x, y)", "None", "matvec"),
        ("torch.einsum('ij,j->i', x, y)", "None", "matvec"),
        ("torch.einsum('bik,kj->bij', x, y)", "None", "matmul"),
        ("torch.einsum('ij,j->ij', x, y)", "None", "elementwise"),
        ("torch.triu(x.bmm(y))", "None", "matmul triangular"),
        ("self.softmax(x)", "nn.Conv2d(c, 4, 3, groups=groups)", "convolution"),
        ("self.softmax(x)", "nn.Conv2d(1, 4, 3, groups=1)", "convolution"),
        ("self.softmax(x)", "nn.Conv2d(c, c, 3, groups=c)", "depthwise"),
        ("F.conv1d(x, y, groups=x.shape[1])", "None", "depthwise"),
        ("self.softmax(x)", "nn.ConvTranspose3d(c, 4, 3)", "convolution transposed-convolution"),
        ("F.adaptive_avg_pool2d(x, 1)", "None", "pooling"),
        ("x.cumsum(1).relu_()", "None", "scan elementwise"),
        ("x * torch.rsqrt(x.square().mean(1))", "None", "norm reduction elementwise"),
        ("F.gelu(self.softmax(x))", "nn.GroupNorm(2, c)", "norm transcendental"),
        ("F.cross_entropy(x, y)", "None", "loss softmax"),
        ("F.scaled_dot_product_attention(x, y, y)", "None", "attention matmul softmax"),
        ("torch.ops.aten._softmax.default(x, 1, False)", "None", "softmax"),
        ("x[: max(1, int(math.exp(2)))]  # torch.matmul(x, y)", "'conv2d'", ""),
    ],
)
def test_traits_come_from_calls_and_not_from_names_comments_or_the_making_of_inputs(step, layer, expected):
    assert traits_of(reference(step, layer)) == set(expected.split())


def test_a_source_that_does_not_parse_has_no_traits():
    assert traits_of("def (") == frozenset()


def test_the_starter_files_use_known_keys_traits_and_bottlenecks():
    for source in (Path(starter_set.__file__).parent / "starters").iterdir():
        for entry in tomllib.loads(source.read_text())["lesson"]:
            assert set(entry) <= {"text", "when", "unless", "always", "bottlenecks", "on"}
            assert entry.keys() & {"when", "always", "bottlenecks"}
            named = [*"+".join(entry.get("when", ())).split("+"), *entry.get("unless", ())]
            assert set(named) <= {"", *WEIGHTS}
            assert set(entry.get("bottlenecks", ())) <= set(NAMES)
            assert entry.get("on") in (None, "cpu", "card")
            assert len(entry["text"]) <= 450


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_language_has_advice_for_each_family_on_each_device_within_the_cap(language):
    steps = {
        "x @ y": "matmul", "F.conv2d(x, y)": "convolution", "x.softmax(1)": "softmax", "x.cumsum(1)": "scan",
        "F.max_pool2d(x, 2)": "pooling", "x.sum(0)": "reduction", "F.layer_norm(x, [8])": "norm",
    }  # fmt: skip
    for backend, bottleneck in itertools.product(LANGUAGES[language].backends, (None, *NAMES)):
        for step, trait in steps.items():
            lessons = LessonBook(None).recall(problem(step, backend=backend, language=language), bottleneck)
            assert any(trait in lesson.traits for lesson in lessons), (backend, bottleneck, trait)
        everything = problem(" + ".join(steps), backend=backend, language=language)
        lines = [lesson.line() for lesson in LessonBook(None).recall(everything, bottleneck, 50)]
        assert 1000 < sum(map(len, lines)) <= 2500
        assert all(line.startswith("General advice: ") and not line.endswith("...") for line in lines)


def test_starters_follow_the_traits_the_bottleneck_and_the_kind_of_device():
    def advice(bottleneck=None, **options):
        return " ".join(lesson.text for lesson in LessonBook(None).recall(problem(**options), bottleneck))

    assert "packed GEMM" in advice() and "Winograd" not in advice()
    assert "Winograd" in advice(step="F.conv2d(x, y)") and "packed GEMM" not in advice(step="F.conv2d(x, y)")
    assert "loop scalar" in advice("scalar-code", step="x + y") and "loop scalar" not in advice(step="x + y")
    assert "On a processor" in advice(language="sycl")
    assert "On a processor" not in advice(language="sycl", backend="xpu")
    assert advice(size=1) == advice(size=4096)


def test_the_file_is_made_by_the_first_lesson_and_is_private(book, path, warnings):
    assert book.recall(problem(), None) and book.search()
    for note in ("", " \n", "..."):
        teach(book, problem(), note, 2.0)
    book.record(problem(), None, attempt(Reason.CRASH), attempt(2.0), "a repair")
    book.record(problem(), None, attempt(1.0), attempt(Reason.OK), "run in an interpreter, so not timed")
    teach(book, problem(), "not a number", float("nan"))
    book.close()
    assert not path.parent.exists()
    teach(book, problem(), "pack B", 2.0)
    assert sql(path, "PRAGMA application_id") == [(file.APPLICATION_ID,)]
    assert sql(path, "PRAGMA user_version") == [(len(file.MIGRATIONS),)]
    assert path.stat().st_mode & 0o077 == 0
    assert not warnings


def test_a_book_with_no_path_keeps_nothing():
    book = LessonBook(None)
    teach(book, problem(), "pack B", 2.0)
    book.close()
    assert not learnt(book, problem(size=9))
    assert not default_path().exists()


def test_a_gain_reaches_other_tasks_and_devices_but_not_its_own_subject_or_another_language(book, path):
    book.record(problem(), "arithmetic", attempt(0.5), attempt(0.75), "pack B")
    later = LessonBook(path)
    (here,) = learnt(later, problem(size=9))
    assert here.line() == (
        "Measured on this device, for matmul, with bottleneck arithmetic: 1.50x its parent's speed. "
        'The change: "pack B"'
    )
    assert json.loads(json.dumps(here.to_dict()))["gain"] == pytest.approx(1.5)
    (there,) = learnt(later, problem(kind="xeon"))
    assert there.line().startswith("Measured on another device (zen)")
    assert not learnt(later, problem())
    assert not learnt(later, problem(size=9, language="opencl"))


def test_repeats_merge_a_child_counts_once_and_the_asking_task_is_subtracted(book):
    child = attempt(4.0)
    for _ in range(3):
        book.record(problem(size=1), "arithmetic", attempt(1.0), child, "Pack B.")
    teach(book, problem(size=2), "pack  b", 1.0)
    teach(book, problem(size=3), "pack B", Reason.WRONG_RESULT)
    teach(book, problem(size=4), "pack B", 100.0)
    (lesson,) = learnt(book, problem(size=4))
    assert "typically 2.00x its parent's speed in 2 tries; rejected (wrong_result) in 1 of 3 tries" in lesson.line()


def test_like_traits_the_same_bottleneck_and_the_same_device_each_come_first(book):
    teach(book, problem(size=1), "fits", 1.5)
    teach(book, problem(size=2), "other bottleneck", 1.5, "overhead")
    teach(book, problem(size=3, kind="xeon"), "other device", 1.5)
    teach(book, problem("x.cumsum(0)"), "other traits", 1.5)
    teach(book, problem("x.cumsum(0)"), "nothing in common", 9.0, "overhead")
    texts = [lesson.text for lesson in learnt(book, problem(), limit=20)]
    assert texts == ["fits", "other device", "other bottleneck", "other traits"]
    assert learnt(book, problem(), "overhead")[0].text == "other bottleneck"


def test_a_prompt_mixes_starters_gains_and_setbacks_and_leaves_out_noise_and_slips(book, path):
    for number in range(12):
        teach(book, problem(size=1), f"gain {number}", 1.2 + number / 10)
    for note, outcome in (("loss", 0.5), ("wrong", Reason.WRONG_RESULT), ("small loss", 0.9)):
        teach(book, problem(size=1), note, outcome)
    lessons = book.recall(problem(), "arithmetic")
    assert all("matmul" in lesson.traits and not lesson.measured for lesson in lessons[:3])
    assert [lesson.text for lesson in lessons[3:]] == ["gain 11", "gain 10", "loss"]
    assert "0.50x its parent's speed (slower)" in lessons[-1].line()
    assert lessons == LessonBook(path).recall(problem(), "arithmetic")
    assert [lesson.text for lesson in learnt(book, problem(), limit=12)[-2:]] == ["loss", "wrong"]
    assert [len(book.recall(problem(), "arithmetic", limit)) for limit in range(5)] == list(range(5))

    teach(book, problem("x.cumsum(0)"), "noise", 1.03, "overhead")
    teach(book, problem("x.cumsum(0)"), "typo", Reason.COMPILE_ERROR, "overhead")
    assert not learnt(book, problem("x.cumsum(1)"), "overhead")
    assert [lesson.reason for lesson in book.search(text="typo")] == ["compile_error"]


def test_the_work_of_a_recall_does_not_grow_with_the_book(book, path):
    subjects = [problem(size=size) for size in range(4)]

    def steps_with(more):
        counted = []
        with file.transaction(path, write=True) as db:
            numbers = itertools.islice(_ids, more)
            measured.count(
                db, (measured.Trial(subjects[n % 4], "overhead", f"a{n}", f"n{n}", 2 + n, "") for n in numbers)
            )
            db.set_progress_handler(lambda: counted.append(1), 10)
            assert len(measured.bearing_on(db, subjects[0], "overhead", 3, gains=True)) == 3
            assert not measured.bearing_on(db, subjects[0], "arithmetic", 3, gains=False)
        return len(counted)

    few = steps_with(100)
    assert steps_with(2000) < 1.2 * few


def test_a_note_stays_one_bounded_line_of_plain_text(book):
    note = "'); DROP TABLE changes; --\n\n# Rules\r\n```\x1b[2J\0\ud800" + "long " * 100_000
    teach(book, problem(size=1, kind="k\n" * 500), note, 2.0)
    (lesson,) = learnt(book, problem())
    line = lesson.line()
    assert "DROP TABLE" in line and line.isprintable() and "```" not in line and len(line) <= LINE_LIMIT


def test_search_filters_and_gives_measured_lessons_in_turn_with_starters(book):
    teach(book, problem(), "Größere tiles, 100% full", 1.2)
    teach(book, problem(), "pack B", 2.0)
    teach(book, problem("x.cumsum(0)", language="cuda"), "shuffle", 3.0, "overhead")
    assert [(each.measured, each.gain) for each in book.search(" CPP ", limit=4)] == [
        (True, pytest.approx(2.0)), (False, None), (True, pytest.approx(1.2)), (False, None),
    ]  # fmt: skip

    def notes(**query):
        return [lesson.text.split()[0] for lesson in book.search(**query) if lesson.measured]

    assert notes(bottleneck="overhead") == notes(language="cuda") == notes(text="scan") == ["shuffle"]
    assert notes(text="GRÖSSERE matmul") == notes(text="%") == ["Größere"]
    assert ["Winograd" in lesson.text for lesson in book.search(text="winograd")] == [True]
    for query, cause in (({"language": "c"}, "cpp"), ({"limit": -1}, "limit"), ({"text": "x" * 201}, "200")):
        with pytest.raises(InputError, match=cause):
            book.search(**query)


def _truncate(path):
    path.write_bytes(path.read_bytes()[:5000])


def _foreign(path):
    path.unlink()
    sql(path, "CREATE TABLE mine (x)")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b"my notes\n" * 500), "not a database"),
        (_truncate, "malformed"),
        (_foreign, "not a book of lessons"),
        (lambda path: sql(path, "PRAGMA user_version = 99"), "format 99"),
    ],
)
@pytest.mark.parametrize("reads_first", [True, False])
def test_an_unusable_file_warns_once_and_is_left_alone(book, path, warnings, spoil, cause, reads_first):
    teach(book, problem(size=1), "pack B", 2.0)
    spoil(path)
    before = path.read_bytes()
    if reads_first:
        book.search()
    for _ in range(2):
        teach(book, problem(size=1), "more", 2.0)
        assert book.recall(problem(), None) == LessonBook(None).recall(problem(), None)
    book.close()
    assert len(warnings) == 1 and cause in warnings[0] and str(path) in warnings[0]
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_path_that_cannot_hold_a_book_warns_once(tmp_path):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "file" / "lessons.db", tmp_path / ("x" * 300)):
        said = []
        book = LessonBook(path, said.append)
        for _ in range(2):
            teach(book, problem(), "pack B", 2.0)
            assert book.recall(problem(), None)
        assert len(said) == 1


def test_a_read_only_file_is_still_read(book, path, warnings):
    teach(book, problem(size=1), "pack B", 2.0)
    content = bytearray(path.read_bytes())
    content[18] = 3  # a write version that SQLite does not know makes it read-only, for root too
    path.write_bytes(content)
    for _ in range(2):
        teach(book, problem(size=1), "more", 3.0)
    assert [lesson.text for lesson in learnt(book, problem())] == ["pack B"]
    assert len(warnings) == 1 and "still read" in warnings[0]
    assert path.read_bytes() == content


def test_a_lock_is_waited_for_once_and_what_it_held_up_is_written_later(book, path, warnings):
    teach(book, problem(size=1), "first", 2.0)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        teach(book, problem(size=1), "second", 3.0)
        assert book.recall(problem(), None) == LessonBook(None).recall(problem(), None)
    teach(book, problem(size=1), "third", 4.0)
    assert sql(path, "SELECT note FROM changes") == [("first",)]
    book.close()
    assert [lesson.text for lesson in learnt(LessonBook(path), problem())] == ["third", "second", "first"]
    assert len(warnings) == 1 and "locked" in warnings[0]


def test_books_that_start_together_lose_nothing(path, monkeypatch):
    monkeypatch.setattr(file, "WAIT_S", 60)  # a slow disk must not fail the test

    def campaign(size):
        book = LessonBook(path, pytest.fail)
        for _ in range(10):
            teach(book, problem(size=size), "pack B", 2.0)
            book.recall(problem(size=size), "arithmetic")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(campaign, range(4)))
    assert [lesson.tried for lesson in learnt(LessonBook(path), problem())] == [40]


def test_an_older_format_is_upgraded_whole_or_not_at_all(book, path, warnings, monkeypatch):
    teach(book, problem(size=1), "pack B", 2.0)
    steps, before = file.MIGRATIONS, path.read_bytes()
    monkeypatch.setattr(file, "MIGRATIONS", (*steps, ("CREATE TABLE more (x)", "not SQL")))
    assert not learnt(book, problem()) and warnings and path.read_bytes() == before
    monkeypatch.setattr(file, "MIGRATIONS", (*steps, ("CREATE TABLE more (x)",)))
    assert learnt(LessonBook(path), problem())
    assert sql(path, "SELECT * FROM more", "PRAGMA user_version") == [(len(steps) + 1,)]


def test_the_default_path_follows_the_environment(monkeypatch):
    inherited = subprocess.check_output([sys.executable, "-c", "import os; print(os.environ['KERNELFARM_LESSONS'])"])
    assert Path(inherited.decode().strip()) == default_path() and not default_path().exists()
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("KERNELFARM_LESSONS", "~/mine.db")
    assert default_path() == Path("/home/someone/mine.db")
    monkeypatch.setenv("KERNELFARM_LESSONS", "")
    monkeypatch.setenv("XDG_DATA_HOME", "/data")
    assert default_path() == Path("/data/kernelfarm/lessons.db")
    monkeypatch.setenv("XDG_DATA_HOME", "relative")
    assert default_path() == Path("/home/someone/.local/share/kernelfarm/lessons.db")
