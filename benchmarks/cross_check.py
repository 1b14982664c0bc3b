"""Time the exports of a `kernelfarm bench` again, in a separate program that cannot import kernelfarm."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from archive import queries


def plain_timing(campaign: Path, **exports: Path) -> dict[str, dict[str, float]]:
    """On the campaign's task."""
    with tempfile.TemporaryDirectory() as folder, queries.reading(campaign) as db:
        task = Path(folder, "task.py")
        task.write_text(next(db.query("SELECT source FROM tasks"))["source"])
        command = [sys.executable, Path(__file__).with_name("plain_timing.py"), task]
        command += [f"{name}={file}" for name, file in exports.items()]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder that bench wrote")
    out = parser.parse_args().out
    print("| Task | In the table | In a plain loop |\n| --- | ---: | ---: |")
    headline = []
    for row in json.loads((out / "table.json").read_text())["rows"]:
        figures = (1.0, 1.0)
        if row["outcome"] not in ("failed", "pending"):
            timed = plain_timing(out / row["campaign"], best=out / row["campaign"] / "best.py")
            figures = (row["speedup"]["baseline"], timed["speedup"]["best"])
        headline += [figures] * (not row["algebra"] and row["outcome"] != "pending")
        print("| {} | {:.2f}x | {:.2f}x |".format(row["task"], *figures), flush=True)
    means = (statistics.geometric_mean(column) for column in zip(*headline, strict=True))
    print("| Geometric mean, without algebra | {:.2f}x | {:.2f}x |".format(*means))


if __name__ == "__main__":
    main()
