"""Kill a long campaign at random moments, and check its books. Then time the reading of the archive that it leaves.

The LLM is scripted and the device is replayed. Everything else is the real command, with its default settings.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import archive

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.command import COMMAND
from tests.soak import soak

_ELITES = "import archive, sys; assert len(archive.open(sys.argv[1]).elites()) and 'torch' not in sys.modules"


def seconds(*command: object) -> str:
    """In a new process, imports included."""
    times = []
    for _ in range(5):
        began = time.monotonic()
        subprocess.run([*map(str, command)], check=True, stdout=subprocess.DEVNULL)
        times.append(time.monotonic() - began)
    return f"{statistics.median(times):.2f} s (from {min(times):.2f} to {max(times):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, with room for 25 KB a candidate")
    parser.add_argument("--budget", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only-read", action="store_true", help="time the reading of an earlier soak's archive")
    options = parser.parse_args()
    folder = options.folder.absolute()
    if not options.only_read:
        folder.mkdir(parents=True)
        summary, tally = soak(folder, options.budget, options.kills, options.seed, lambda s: print(s, flush=True))
        print(f"All counts add up: {summary.outcomes}, {summary.unjudged}, {summary.llm_calls:,} replies. {tally}")
    out, page = folder / "out", folder / "report.html"
    print(f"archive.db: {(out / 'archive.db').stat().st_size / 1e6:,.0f} MB")
    print("importing pandas alone:", seconds(sys.executable, "-c", "import pandas"))
    print("open, and list the elites:", seconds(sys.executable, "-c", _ELITES, out))
    began = time.monotonic()
    archive.open(out).elites()
    print(f"the same, once it is imported: {time.monotonic() - began:.3f} s")
    print("status:", seconds(*COMMAND, "status", out))
    print("report:", seconds(*COMMAND, "report", out, "-o", page), f"{page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
