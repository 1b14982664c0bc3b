"""The contract that every language keeps. Registering a language tests it."""

import subprocess
import sys

import pytest

from device_agents.judge.judge import Judge
from device_agents.languages import LANGUAGES, clip, default_language, detect_language, fence, offered_by, one_line
from device_agents.native import COMPILERS
from device_agents.records import Candidate, Depth, Job, Task
from mutators.parameters import read_template

TARGET_OF = {"cuda": "sm_90", "rocm": "gfx942", "xpu": "pvc"}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELFARM_CACHE", str(tmp_path_factory.mktemp("cache")))
        judge = Judge(tmp_path_factory.mktemp("scratch"), "cpu", threads=1)
    yield judge
    judge.close()


def installed(judge, name):
    if not any(tool.language == name and tool.version for tool in judge.specification.toolchains):
        pytest.skip(f"{name} is not installed: {LANGUAGES[name].remedy}")
    return LANGUAGES[name]


@pytest.mark.parametrize("name", [name for name in LANGUAGES if "cpu" in LANGUAGES[name].backends or name == "triton"])
def test_the_judge_accepts_the_example(judge, name):
    language = installed(judge, name)
    job = Job(Task("example", language.example_task), Candidate(language.example), Depth.SCREEN, baselines=("eager",))
    result = judge.evaluate(job)
    assert result.accepted and result.own_kernel, result.message
    assert (result.latency_ms is not None) == (name in offered_by(judge.specification))  # an interpreter is not timed


@pytest.mark.parametrize(
    ("name", "target"),
    [(name, TARGET_OF[kind]) for name, each in LANGUAGES.items() for kind in each.backends if kind in TARGET_OF],
)
def test_the_example_builds_for_a_card_that_is_not_there(judge, name, target):
    language = installed(judge, name)
    if (name, target) == ("triton", "pvc"):
        pytest.skip("only Intel's build of Triton has this target")
    if name == "opencl" and "no ocloc" in COMPILERS[name].identity():
        pytest.skip("ocloc is not installed")
    result = judge.build(Task("example", language.example_task), language.example, target, 300)
    assert result.accepted and result.evidence["kernels"], result.message


@pytest.mark.parametrize("name", LANGUAGES)
def test_the_facts_are_complete_and_the_example_is_tunable(name):
    language = LANGUAGES[name]
    assert language.remedy and language.porting and "PARAMS" in language.guidance
    assert read_template(language.example).space.size > 1


@pytest.mark.parametrize("name", LANGUAGES)
def test_the_example_is_detected_as_its_language(name):
    assert detect_language(LANGUAGES[name].example) == name


@pytest.mark.parametrize(
    ("source", "language"),
    [
        ("from triton import language as tl", "triton"),
        ("def f():\n    import triton.language", "triton"),
        ("# import triton\ntext = 'import triton'", "cpp"),
        ("import tritonclient", "cpp"),
        ("import triton\ndef (", "cpp"),
        ("\0\ud800", "cpp"),
    ],
)
def test_only_real_imports_decide_the_language(source, language):
    assert detect_language(source) == language


def test_each_backend_has_a_default():
    assert (default_language("cpu"), default_language("cuda")) == ("cpp", "triton")


def test_cpp_guidance_carries_the_vector_headers_summary_and_not_its_code():
    assert "kf::lanes" in LANGUAGES["cpp"].guidance
    assert "#ifndef" not in LANGUAGES["cpp"].guidance


def test_the_registry_loads_with_the_standard_library_alone(pytestconfig):
    subprocess.run(
        [sys.executable, "-S", "-c", "import device_agents.languages"], cwd=pytestconfig.rootpath, check=True
    )


def test_quoted_text_stays_text():
    assert fence("a\n````\nb", 100) == "`````python\na\n````\nb\n`````"
    assert one_line("one\n```two\x1b") == "one `two"
    clipped = clip("start" + "x" * 1000 + "end\ud800", 90)
    assert clipped.startswith("start") and clipped.endswith("end?") and len(clipped) < 140
