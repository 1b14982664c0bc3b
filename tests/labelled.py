"""Measured pairs of kernels, as a JSON Lines file has them."""

import json

from typer.testing import CliRunner

from evolve.cli import app
from tests.command import json_lines


def row(number, speedup, **more):
    code = {
        "anchor_code": "def f(x):\n    return x * 2\n",
        "candidate_code": f"def f(x):\n    return kernel_{number}(x)\n",
    }
    return code | {"hardware": "NVIDIA L40S", "aggregated_speedup": speedup} | more


def lines(rows):
    return "".join(json.dumps(each) + "\n" for each in rows)


def write(path, rows):
    path.write_text(lines(rows))
    return path


def invoke(*arguments):
    """The command, in this process so that its libraries load once. Its errors are raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def scores(*arguments):
    return {each["forecaster"]: each for each in json_lines(invoke("score", *arguments, "--json").stdout)}
