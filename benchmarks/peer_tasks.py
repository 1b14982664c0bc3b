"""Load every task in checkouts of SOL-ExecBench and robust-kbench, then search some of each with no key."""

import argparse
import collections
import tempfile
import time
from pathlib import Path

import evolve
from device_agents.records import InputError
from evolve.tasks import load_task

# The checkout, the folder in it, whether it is the backward pass, and sizes that suit a processor.
SEARCHED = [
    ("sol", "examples/cudnn/softmax", False, {}),
    ("sol", "examples/triton/nemotron_rms_norm", False, {"hidden_size": 256}),
    ("sol", "examples/pytorch/linear_backward", False, {}),
    ("robust", "tasks/mnist_cross_entropy", False, {}),
    ("robust", "tasks/mnist_linear_relu", False, {}),
    ("robust", "tasks/mnist_cross_entropy", True, {}),
]


def load_all(checkout, marker, backward):
    counts = collections.Counter()
    for folder in sorted(path.parent for path in checkout.rglob(marker)):
        try:
            load_task(folder, backward=backward)
            counts["load"] += 1
        except InputError as error:
            counts["are refused"] += 1
            print(f"{folder.relative_to(checkout)}: {error}")
    print(f"Of the folders with {marker},", " and ".join(f"{count} {what}" for what, count in counts.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sol", type=Path)
    parser.add_argument("robust", type=Path)
    parser.add_argument("--budget", type=int, default=6)
    options = parser.parse_args()
    load_all(options.sol, "definition.json", False)
    load_all(options.robust, "func_forward.py", False)
    load_all(options.robust, "func_backward.py", True)
    print("\n| Task | Accepted | Over eager | Over `torch.compile` | SOL score | Seconds |\n| --- |" + " ---: |" * 5)
    for checkout, folder, backward, sizes in SEARCHED:
        began, task = time.monotonic(), getattr(options, checkout) / folder
        with tempfile.TemporaryDirectory() as out:
            found = evolve.run(task, out, budget=options.budget, backward=backward, set=sizes)
        assert found.best, found.stopped
        ratios = " | ".join(f"{found.best.speedup[name]:.2f}x" for name in ("eager", "compile"))
        print(
            f"| {found.task} | {found.accepted} of {found.evaluations} | {ratios} | {found.best.sol_score:.2f} "
            f"| {time.monotonic() - began:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
