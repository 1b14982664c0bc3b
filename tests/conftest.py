import os
import tempfile

import pytest


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports no other tests, so it runs where only an agent's packages are installed."""
    if config.option.markexpr.strip() != "gpu" or not (collection_path.is_dir() or collection_path.suffix == ".py"):
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return None if any("mark.gpu" in path.read_text() for path in files) else True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Each test has a book of lessons to itself. A fixture would come too late for those of a wider scope."""
    with tempfile.TemporaryDirectory(prefix="lessons-", ignore_cleanup_errors=True) as folder:
        os.environ["KERNELFARM_LESSONS"] = os.path.join(folder, "lessons.db")
        return (yield)
