import ast
import subprocess
import sys
from pathlib import Path

from device_agents import parsing

ROOT = Path(__file__).parents[2]

# Garbage whose finaliser sleeps makes the collector switch threads in the middle of a parse.
SCRIPT = """
import gc, time
from concurrent.futures import ThreadPoolExecutor
from device_agents import parsing

class Litter:
    def __del__(self):
        time.sleep(0.0005)

def parse(depth):
    if depth:
        return parse(depth - 1)
    for _ in range(20):
        litter = Litter()
        litter.cycle, litter = litter, None
        assert len(parsing.module("x = [(1, 2)]\\n" * 100).body) == 100

gc.set_threshold(50, 1, 1000)
with ThreadPoolExecutor(4) as threads:
    list(threads.map(parse, range(8)))
"""


def test_threads_can_parse_at_once():
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, check=True)


def test_only_code_with_a_process_to_itself_calls_the_parser_directly():
    packages = ("archive", "device_agents", "evolve", "mutators", "surrogate")
    callers = {
        str(path.relative_to(ROOT))
        for package in packages
        for path in (ROOT / package).rglob("*.py")
        if any(
            isinstance(n, ast.Attribute) and ast.unparse(n) == "ast.parse"
            for n in ast.walk(ast.parse(path.read_text()))
        )
    }
    assert {name for name in callers if not name.startswith("device_agents/inductor/")} == {"device_agents/parsing.py"}


def test_only_the_latest_short_texts_are_remembered():
    read = parsing.remembered(count=2, longest=3)(list)
    first = read("abc")
    assert read("abcd") is not read("abcd")
    assert read("abc") is first
    assert [read("d"), read("e")] == [["d"], ["e"]]
    assert read("abc") is not first


def test_a_tree_is_shared_only_with_those_who_ask_for_that():
    assert parsing.shared_module("x = 1") is parsing.shared_module("x = 1") is not parsing.module("x = 1")
