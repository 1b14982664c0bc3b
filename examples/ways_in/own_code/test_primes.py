import subprocess

import pytest


@pytest.mark.parametrize(("below", "count"), [(0, 0), (2, 0), (3, 1), (50, 15), (300_000, 25_997)])
def test_it_counts(below, count):
    assert int(subprocess.check_output(["./primes", str(below)])) == count
