import ast
import difflib
import json
import re
import textwrap
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from device_agents.languages import LANGUAGES
from mutators.replies import Reading, prose_of, read_reply
from mutators.reply_asides import ideas_in

PARENT = LANGUAGES["cpp"].example
OLD, NEW = "        y = torch.empty_like(x)", "        y = x.new_empty(x.shape)"
CHILD = PARENT.replace(OLD, NEW)
DRAFT = PARENT.replace('"ROWS": 4', '"ROWS": 16')
HEAD, CLASS = CHILD[: CHILD.index("class ModelNew")], CHILD[CHILD.index("class ModelNew") :]
CPP = PARENT.split('"""')[1].lstrip("\n")
QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def edit(search, replace, markers=("<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE")):
    return f"{markers[0]}\n{search}\n{markers[1]}\n{replace}\n{markers[2]}\n"


def diff(before, after, context=3):
    return "".join(difflib.unified_diff(before.splitlines(True), after.splitlines(True), "a/k.py", "b/k.py", n=context))


def block(code, tag="python"):
    return f"```{tag}\n{code}```\n"


SHAPES = {
    "edit": edit(OLD, NEW),
    "fenced edit": "kernel.py\n" + block(edit(OLD, NEW)),
    "edit fenced as a diff": block(edit(OLD, NEW), "diff"),
    "fences inside an edit": edit(f"```python\n{OLD}\n```", f"```python\n{NEW}\n```"),
    "short markers": edit(OLD, NEW, ("<<<< search", "====", ">>>> replace")),
    "dashed markers": edit(OLD, NEW, ("------- SEARCH", "=======", "+++++++ REPLACE")),
    "original and updated": edit(OLD, NEW, ("<<<<<<< ORIGINAL", "=======", ">>>>>>> UPDATED")),
    "tags": edit(OLD, NEW, ("<search>", "</search>\n<replace>", "</replace>")),
    "second divider": edit(OLD, NEW + "\n======="),
    "indented edit": textwrap.indent(block(edit(OLD, NEW)), "   "),
    "edit without indentation": edit(OLD.strip(), NEW.strip()),
    "search alone without indentation": edit(OLD.strip(), NEW),
    "edit with tabs": edit("\t\t" + OLD.strip(), "\t\t" + NEW.strip()),
    "edit with other spacing": edit("        y=torch.empty_like( x )  \n", NEW),
    "part of a line": edit("torch.empty_like(x)", "x.new_empty(x.shape)"),
    "edit given twice": edit(OLD, NEW) * 2,
    "edits in sequence": edit(OLD, "        y = None") + "Then:\n" + edit("        y = None", NEW),
    "edit, then the file": edit(OLD, NEW) + block(CHILD),
    "edit, then an excerpt": edit(OLD, NEW) + block("class ModelNew(nn.Module):\n    # ... rest unchanged\n"),
    "file, then an edit to it": block(CHILD.replace("return y", "return z")) + edit("return z", "return y"),
    "file as an edit": edit("", CHILD.rstrip("\n")),
    "diff": block(diff(PARENT, CHILD), "diff"),
    "bare diff": diff(PARENT, CHILD) + "\n- It is faster.\n",
    "diff with wrong numbers": block(f"@@ -900,7 +1,2 @@\n-{OLD}\n+{NEW}\n", ""),
    "diff without a header": block(f"-{OLD}\n+{NEW}\n", "diff"),
    "patch envelope": f"*** Begin Patch\n*** Update File: k.py\n@@ def forward\n-{OLD}\n+{NEW}\n*** End Patch\n",
    "file": f"Here it is:\n\n{block(CHILD)}\nIt is faster.",
    "no tag": block(CHILD, ""),
    "wrong tag": block(CHILD, "cpp"),
    "tag with a title": block(CHILD, 'py title="k.py"'),
    "tildes": f"~~~python\n{CHILD}~~~",
    "long fence": f"````python\n{CHILD}````",
    "fence after prose": f"Here it is: {block(CHILD)}",
    "fence after code": block(CHILD.rstrip("\n")),
    "indented file": "1. Use this:\n" + textwrap.indent(block(CHILD), "    "),
    "unclosed fence": f"```python\n{CHILD}",
    "draft first": f"{block(DRAFT)}No, better:\n{block(CHILD)}",
    "unclosed draft first": f"```python\n{DRAFT}{block(CHILD)}",
    "usage last": block(CHILD) + block("model = ModelNew(3)\n") + block("python k.py\n", "sh"),
    "file in two blocks": block(HEAD) + "And the class:\n" + block(CLASS),
    "class alone": block(CLASS),
    "bare": CHILD,
    "bare after a summary": f"Summary: faster\n{CHILD}",
    "bare between sentences": f"Sure, here it is.\n\n{CHILD}\nThis avoids a copy.",
    "answer tags": f"<answer>\n{CHILD}</answer>",
    "thought": f"<think>\n{block(DRAFT)}<<<<<<< SEARCH\n</think>\n{edit(OLD, NEW)}",
    "thought without an opening": f"{block(DRAFT)}</think>{block(CHILD)}",
    "answer inside the thought": f"<think>\n{block(CHILD)}</think>",
    "JSON file": json.dumps({"summary": "faster", "code": CHILD}),
    "fenced JSON": block(json.dumps({"files": [{"path": "k.py", "content": block(CHILD)}]}) + "\n", "json"),
    "JSON edits": json.dumps({"edits": [{"search": OLD, "replace": NEW}]}),
    "JSON diff": json.dumps({"diff": diff(PARENT, CHILD)}),
    "JSON string": json.dumps(CHILD),
    "CRLF and BOM": "\ufeff" + block(CHILD).replace("\n", "\r\n"),
    "CRLF edit": edit(OLD, NEW).replace("\n", "\r\n"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_file(shape):
    reading = read_reply(SHAPES[shape], PARENT)
    assert reading.complaint == ""
    assert ast.dump(ast.parse(reading.source)) == ast.dump(ast.parse(CHILD))


IDEAS = ["Idea (1.3x): pack weights", "Idea: prefetching", "- **Idea (2x):** fuse, n = 4", "Ideas:\n- pack\tweights"]


@pytest.mark.parametrize("idea", IDEAS)
def test_ideas_beside_any_shape_change_neither_the_file_nor_the_note(idea):
    for shape in (name for name in SHAPES if not re.search("JSON|thought|BOM", name)):
        alone = read_reply(SHAPES[shape], PARENT)
        for text in (f"{idea}\n{idea}\n\n{SHAPES[shape]}", f"{SHAPES[shape]}\n\n{idea}\n{idea}\n"):
            assert read_reply(text, PARENT) == alone, shape
            assert len(ideas_in(prose_of(text)[0], 3)) >= 2, shape


@pytest.mark.parametrize("idea", IDEAS)
@pytest.mark.parametrize("wrap", [str, block])
def test_a_summary_and_ideas_at_the_ends_of_the_code_are_no_part_of_it(idea, wrap):
    for text in (f"Summary: faster\n{idea}\n{CHILD}", f"{CHILD}{idea}\nSummary: faster\n"):
        assert read_reply(wrap(text), PARENT) == Reading(CHILD, "faster")


def test_ideas_in_comments_and_strings_stay():
    child = f'# Idea: pack weights\n"""\nIdea (2x): fuse them\n"""\n{CHILD}# Idea: tile the rows\n'
    assert read_reply(child, PARENT).source == read_reply(block(child), PARENT).source == child


UNUSABLE = {
    "empty": ("", "neither edits nor"),
    "prose": ("I would tile the loop.", "neither edits nor"),
    "end marker alone": (f"{NEW}\n>>>>>>> REPLACE\n", "no `<<<<<<< SEARCH`"),
    "no end marker": (f"<<<<<<< SEARCH\n{OLD}\n=======\n{NEW}\n", "no `>>>>>>> REPLACE`"),
    "no divider": (f"<<<<<<< SEARCH\n{OLD}\n>>>>>>> REPLACE\n", "exactly one `=======`"),
    "ambiguous": (edit("self.bias", "self.b"), "more than one place"),
    "inside a word": (edit("empty_lik", "zeros_lik"), "matches nothing"),
    "empty search": (edit("", "x = 1"), "no text to search for"),
    "one miss of two": (edit(OLD, NEW) + edit("nothing like it", "x"), "Edit 2 of 2"),
    "no change": (edit(OLD, OLD), "change nothing"),
    "edit that breaks the syntax": (edit(OLD, "        y = ("), "not valid Python"),
    "broken final after a draft": (block(DRAFT) + block(CHILD + "def (\n"), "not valid Python"),
    "return outside a function": (block(CHILD + "return 1\n"), "not valid Python"),
    "wrong class": (block(CHILD.replace("ModelNew", "Fast")), "`ModelNew`"),
    "class in a string": (block(f"text = '''\n{CLASS}'''\n"), "`ModelNew`"),
    "Model as a base": (block(CHILD.replace("ModelNew(nn.Module)", "ModelNew(Model)")), "not in scope"),
    "Python elision": (block(PARENT.replace(OLD, "        # ... rest unchanged")), "leaves code out"),
    "C++ elision": (block(PARENT.replace(CPP, "// rest of the kernel remains the same\n")), "leaves code out"),
    "elided string": (block(PARENT.replace(f"\n{CPP}", "...")), "leaves code out"),
    "elision in an edit": (edit(OLD, "        # ... existing code ..."), "leaves code out"),
    "C++ for another entry point": (block(CPP.replace("bias_relu", "other"), "cpp"), "`bias_relu`"),
    "class without its constructor": (block("class ModelNew(nn.Module):\n    forward = None\n"), "only a part"),
    "NUL": (block(CHILD + "# \0\n"), "null|NUL"),
    "lone surrogate": (block(CHILD + "# \ud800\n"), "Unicode"),
    "deep brackets": (block(CHILD + "x = " + "(" * 5000 + ")" * 5000 + "\n"), "nested"),
    "deep expression": (block(CHILD + "x = " + "-" * 50_000 + "1\n"), "nested"),
    "large file": (block(CHILD + "#" * 1_000_000 + "\n"), "1,000,000 bytes"),
    "large reply": ("x" * 3_000_000, "longer than the limit"),
}


@pytest.mark.parametrize("shape", UNUSABLE)
def test_an_unusable_reply_gets_a_complaint(shape):
    text, expected = UNUSABLE[shape]
    reading = read_reply(text, PARENT)
    assert reading.source is None
    assert any(words in reading.complaint for words in expected.split("|")), reading.complaint


def test_a_miss_shows_what_missed_and_the_nearest_text():
    complaint = read_reply(edit("y = torch.empty_like(input)", NEW), PARENT).complaint
    assert "empty_like(input)" in complaint and OLD in complaint


@pytest.mark.parametrize("wrap", [lambda cpp: block(cpp, "cpp"), str, lambda cpp: block(f'SOURCE = r"""\n{cpp}"""\n')])
def test_cpp_alone_takes_the_place_of_the_parents(wrap):
    changed = CPP.replace("static", "dynamic")
    assert read_reply(wrap(changed), PARENT).source == PARENT.replace(CPP, changed)
    assert read_reply(wrap(changed), None).source is None


def test_a_triton_kernel_alone_takes_the_place_of_the_parents():
    parent = LANGUAGES["triton"].example
    child = parent.replace("x + bias", "bias + x")
    kernel = child[child.index("@triton.jit") : child.index("class ModelNew")]
    assert read_reply(block(kernel), parent).source == child


def test_a_replacement_is_indented_like_the_file():
    reply = edit("def forward(self, x):\n  x = x.contiguous()", "def forward(self, x):\n  if x.dim():\n    x = x + 0")
    assert "    def forward(self, x):\n        if x.dim():\n          x = x + 0\n" in read_reply(reply, PARENT).source


def test_a_diffs_line_number_chooses_between_equal_lines():
    parent = PARENT + "a = 1\nb = 2\na = 1\n"
    child = PARENT + "a = 1\nb = 2\na = 3\n"
    assert read_reply(block(diff(parent, child, context=0), "diff"), parent).source == child


@pytest.mark.parametrize("line", ["// the rest of the row", "# weights are unchanged", "// i = 0 ... n", "# ======="])
def test_ordinary_comments_are_not_elisions_or_markers(line):
    child = PARENT.replace(CPP, f"{line}\n{CPP}")
    assert read_reply(block(child), PARENT).source == child


def test_a_file_may_hold_fences_in_its_strings():
    child = f'"""Use:\n```\nModelNew(3)\n```\n"""\n{CHILD}'
    assert read_reply(block(child), PARENT).source == child


@pytest.mark.parametrize("text", [edit(OLD, NEW), f"```python\n{CHILD}", CHILD, f"<think>{block(CHILD)}Or", ""])
def test_a_cut_off_reply_is_refused_even_when_it_parses(text):
    assert "cut off" in read_reply(text, PARENT, truncated=True).complaint


def test_a_finished_file_survives_a_cut_in_the_prose_after_it():
    assert read_reply(block(CHILD) + "This is fas", PARENT, truncated=True).source == CHILD


def test_edits_need_a_parent():
    assert "no file to edit" in read_reply(edit(OLD, NEW), None).complaint


@pytest.mark.parametrize(
    "text",
    [
        f"Let me see.\n**Summary:** Skip a copy\n{block(CHILD)}",
        f"Skip a copy\n{edit(OLD, NEW)}",
        f"Summary: Skip a copy\n{CHILD}",
        json.dumps({"summary": "Skip a copy", "code": CHILD}),
    ],
)
def test_the_summary_becomes_the_note(text):
    assert read_reply(text, PARENT).note == "Skip a copy"


@pytest.mark.parametrize(
    "unit", ["`", "[", '{"a":', " ", "<", "```\n", "<<<<<<< SEARCH\n", "@@\n-a\n", "</think>", "1+"]
)
def test_repetitive_replies_are_refused_quickly(unit):
    began = time.process_time()
    assert read_reply(unit * 40_000, PARENT).source is None
    assert time.process_time() - began < 3


PIECES = [*"".join(SHAPES[name] for name in ("fenced edit", "diff", "file", "thought", "JSON edits")).split("\n"), "\0"]


@QUICK
@given(
    st.lists(st.sampled_from([*PIECES, CHILD, CPP, CLASS, "\ud800"]) | st.text(max_size=8), max_size=14),
    st.sampled_from([PARENT, None, "", "def ("]),
    st.booleans(),
)
def test_any_reply_gives_a_valid_file_or_a_complaint(pieces, parent, truncated):
    reading = read_reply("\n".join(pieces), parent, truncated=truncated)
    assert (reading.source is None) == bool(reading.complaint)
    f"{reading.note}{reading.complaint}{reading.source}".encode()
    if reading.source is not None:
        compile(reading.source, "candidate.py", "exec")


@QUICK
@given(st.dictionaries(st.integers(0, 29), st.sampled_from(["", "v = 0\n", "w = 1\nv = 0\n"]), min_size=1))
def test_a_diff_reproduces_the_file_that_it_was_made_from(changes):
    lines = [f"v{number % 7} = 1\n" for number in range(30)]
    parent = PARENT + "".join(lines)
    child = PARENT + "".join(changes.get(number, line) for number, line in enumerate(lines))
    assert read_reply(block(diff(parent, child), "diff"), parent).source == child
