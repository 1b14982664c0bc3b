"""What the tests of plans and guidance share."""

import functools
import itertools
import sqlite3

from sqlite_utils import Database

from archive import migrations
from archive.records import Attempt
from archive.rows import Rows
from device_agents.languages import LANGUAGES
from device_agents.records import Device, Measurement, Problem, Ratio, Reason, Task, TaskInfo, TensorSpec

CPP = LANGUAGES["cpp"]
_X = (TensorSpec("x", (64, 300), "float32"),)
PROBLEM = Problem(
    Task("bias_relu", CPP.example_task), TaskInfo(_X, _X), Device("zen4", "A processor", "cpu", "avx2", 8, 2**34), "cpp"
)
_IDS = itertools.count()


@functools.cache
def _empty_archive():
    db = Database(sqlite3.connect(":memory:"), execute_plugins=False)
    migrations.migrate(db, "memory")
    return db.conn


def empty_rows(table):
    copy = sqlite3.connect(":memory:")
    _empty_archive().backup(copy)
    return Rows(Database(copy, execute_plugins=False), table, task="t", device="d", language="cpp")


def attempt(speedup, mutator="mutation", message="", **fields):
    """A judged attempt, which was rejected if `speedup` is None."""
    measurement = Measurement(Reason.WRONG_RESULT, message)
    if speedup is not None:
        measurement = Measurement(Reason.OK, latency_ms=1 / speedup, speedup={"eager": Ratio(*[speedup] * 3)})
    return Attempt(f"a{next(_IDS)}", CPP.example, mutator, measurement, **fields)
