import random

import pytest

from mutators.constraints import Constraint
from mutators.parameters import explain_template, mutate_parameters, read_template

SOURCE = """\
LIMIT = 512
PARAMS = {"é": "fixed", "TILE": 64,  # rows
          "UNROLL": 2}
CHOICES = {"TILE": [256, 8, 16, 32, 64, 128], "UNROLL": (1, 2, 4)}
CONSTRAINTS = ["TILE * UNROLL <= LIMIT"]
OTHER = {"TILE": 64}
"""


def params(source):
    namespace = {}
    exec(source, namespace)
    return namespace["PARAMS"]


ALLOWED = {(tile, unroll) for tile in (8, 16, 32, 64, 128, 256) for unroll in (1, 2, 4)} - {(256, 4), (64, 2)}
MATE = SOURCE.replace("64,  #", "8,  #").replace('"UNROLL": 2}', '"UNROLL": 4}')


@pytest.mark.parametrize(
    ("operator", "reached"),
    [
        ("step", {(32, 2), (128, 2), (64, 1), (64, 4)}),
        ("jump", {(tile, unroll) for tile, unroll in ALLOWED if tile == 64 or unroll == 2}),
        ("several", {(tile, unroll) for tile, unroll in ALLOWED if tile != 64 and unroll != 2}),
        ("cross", {(8, 2), (64, 4)}),
        ("random", ALLOWED),
    ],
)
def test_each_operator_reaches_its_points_and_changes_nothing_else(operator, reached):
    rng, seen = random.Random(0), set()
    for _ in range(300):
        note, source = mutate_parameters(SOURCE, rng, operator, MATE if operator == "cross" else "")
        tile, unroll = params(source)["TILE"], params(source)["UNROLL"]
        assert source == SOURCE.replace("64,  #", f"{tile},  #").replace('"UNROLL": 2}', f'"UNROLL": {unroll}}}')
        assert (f"TILE 64 -> {tile}" in note, f"UNROLL 2 -> {unroll}" in note) == (tile != 64, unroll != 2)
        seen.add((tile, unroll))
    assert seen == reached


def test_parents_with_other_spaces_do_not_cross():
    assert mutate_parameters(SOURCE, random.Random(0), "cross", MATE.replace("(1, 2, 4)", "(2, 4)")) is None


def test_line_ends_are_kept():
    _, source = mutate_parameters(SOURCE.replace("\n", "\r\n"), random.Random(0), "several")
    assert source == mutate_parameters(SOURCE, random.Random(0), "several")[1].replace("\n", "\r\n")


def test_the_generator_decides():
    assert len({mutate_parameters(SOURCE, random.Random(3), "several") for _ in range(5)}) == 1


def test_tied_parameters_move_together():
    source = f"PARAMS = {dict.fromkeys('ABCD', 1)}\nCHOICES = { ({name: [1, 2, 3, 9] for name in 'ABCD'}) }\n"
    source += "CONSTRAINTS = ['A == B == C == D', 'A in (1, 9)']"
    assert params(mutate_parameters(source, random.Random(0), "random")[1]) == dict.fromkeys("ABCD", 9)


def test_an_impossible_large_space_is_given_up():
    names = [f"P{index}" for index in range(40)]
    source = (
        f"PARAMS = {dict.fromkeys(names, 1)}\nCHOICES = {dict.fromkeys(names, (1, 2, 3))}\nCONSTRAINTS = ['P0 < 0']"
    )
    assert mutate_parameters(source, random.Random(0), "random") is None


def test_space_size():
    assert read_template(SOURCE).space.size == 18
    single = "PARAMS = {'A': 1}\nCHOICES = {'A': [1, 1]}"
    assert (read_template(single).space.size, mutate_parameters(single, random.Random(0), "random")) == (1, None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("CHOICES", "OPTIONS"),
        ("PARAMS", "SETTINGS"),
        ("LIMIT = 512", "LIMIT = ("),
        ("LIMIT = 512", "LIMIT = compute()"),
        ("(1, 2, 4)", "range(4)"),
        ("(1, 2, 4)", "[]"),
        ("(1, 2, 4)", "[1e999]"),
        ('"UNROLL": (', '"ABSENT": ('),
        ("<= LIMIT", "<= ABSENT"),
        ("TILE * UNROLL", "print(TILE)"),
        ("TILE * UNROLL", "TILE.real"),
        ('["TILE * UNROLL <= LIMIT"]', "[1]"),
    ],
)
def test_malformed_declarations_give_nothing(old, new):
    source = SOURCE.replace(old, new)
    assert (mutate_parameters(source, random.Random(0), "random"), read_template(source)) == (None, None)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("1 < A <= 8 and A % 4 == 0", True),
        ("1 < A < 8", False),
        ("B == 0 or A % B == 0", True),
        ("A % B == 0", False),
        ("max(A, 9) - abs(-1) == 2**3 == 1 << 3", True),
        ("(A if not B else 0) in [8, 16]", True),
        ("9**9**9**9 > 0", False),
        ("1 << 10**12", False),
        ("'a' * 10**12", False),
    ],
)
def test_constraints(text, holds):
    assert Constraint(text).holds({"A": 8, "B": 0}) is holds


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("CHOICES", "OPTIONS", "declares no CHOICES"),
        ("LIMIT = 512", "LIMIT = (", "not valid Python: line"),
        ("(1, 2, 4)", "range(4)", "CHOICES, line 4, must be written out as a literal"),
        ("(1, 2, 4)", "[]", "CHOICES['UNROLL'] must be a list of one or more"),
        ('"UNROLL": (', '"ABSENT": (', "'ABSENT', which is not in PARAMS"),
        ("<= LIMIT", "<= ABSENT", "names ABSENT"),
    ],
)
def test_a_malformed_template_is_explained(old, new, cause):
    assert explain_template(SOURCE) is None
    assert cause in explain_template(SOURCE.replace(old, new))
