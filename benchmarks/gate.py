"""Replay pools of really measured candidates through the gate, beside the same order with no gate.

A pool is proposed in the order of its recording, or shuffled by the seed. With no gate each is measured in turn. The
gate, with its default settings and the learned forecaster alone, starts from nothing and sees only the timings that it
has paid for. The figures are the mean measurements to reach 97% of the pool's best with no gate, and then the share of
those that the gate needs, and that a blind choice among as many proposals does.
"""

import argparse
import random
import statistics
from collections.abc import Iterator

import pools

from archive.grid import DEFAULT_GRID
from archive.records import BEST, title_of
from device_agents.records import MIN_GAIN, Measurement, Reason
from surrogate.audit import Audit, Policy
from surrogate.cases import Case, Kernel, Setting
from surrogate.gate import Gate
from surrogate.learned import Learner
from surrogate.tickets import Decision, Outcome, Passage, Ticket

TARGET = 0.97


def gated(order: list[Kernel], parents: dict[str, str], rng: random.Random, policy: Policy) -> Iterator[Kernel]:
    """The pool in the order in which it is measured. This follows the keyless side of `evolve.search`."""
    setting, learner, proposals = Setting("task", "device"), Learner(), iter(order)
    gate, by_id = Gate(policy, Audit(policy, paid=False), learner, rng), {kernel.id: kernel for kernel in order}
    holders: dict[str, Kernel] = {BEST: Kernel("", speed=1.0)}  # the baseline
    measured: dict[str, Kernel] = {}
    tickets: list[Ticket] = []
    while len(measured) < len(order):
        bars = {title: holder.speed or 0.0 for title, holder in holders.items()}
        for kernel in (next(proposals, None) for _ in range(min(gate.room(gate.keep), gate.keep))):
            if kernel:
                cell = DEFAULT_GRID.cell(kernel.source, Measurement(Reason.OK)) or ()
                case = Case(setting, measured.get(parents[kernel.id], holders[BEST]), kernel.unmeasured)
                tickets.append(Ticket(Passage(kernel.id), case, (BEST, title_of(cell, "cpp"))))
                gate.add(tickets[-1])
        gate.trim(gate.keep, bars)
        skipped = (each for each in tickets if each.passage.decision is Decision.SKIPPED)
        ticket = gate.take(bars) or gate.let_through(max(skipped, key=lambda each: each.passage.chance))
        kernel = measured[ticket.passage.id] = by_id[ticket.passage.id]
        won = [title for title in ticket.titles if (kernel.speed or 0) > MIN_GAIN * bars.get(title, 0.0)]
        holders |= dict.fromkeys(won, kernel)
        speedup = kernel.speed / ticket.case.anchor.speed if kernel.speed and ticket.case.anchor.speed else None
        gate.settle(ticket.passage, Outcome(speedup, bool(won)))
        learner.observe(setting, kernel)
        yield kernel


def blind(order: list[Kernel], rng: random.Random, width: int) -> Iterator[Kernel]:
    """A control, which looks as far ahead as the gate, and chooses at random."""
    seen: list[Kernel] = []
    for taken in range(len(order)):
        seen += order[(taken + 1) * width if taken else 0 : (taken + 2) * width]
        yield seen.pop(rng.randrange(len(seen)))


def needed(measured: Iterator[Kernel], best: float) -> int:
    return next(count for count, kernel in enumerate(measured, 1) if (kernel.speed or 0) >= TARGET * best)


def cells(*counts: float) -> str:
    return " | ".join(f"{a:.1f} | {b / a:.2f} | {c / a:.2f}" for a, b, c in (counts[:3], counts[3:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help="the tasks whose name starts with one of these; by default, all")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--width", type=int, default=Policy.width)
    options = parser.parse_args()
    print("| Task | Pool | Near its best | As recorded: ungated | gate | blind | Shuffled: ungated | gate | blind |")
    print("| --- |" + " ---: |" * 8)
    speeds, rows = pools.speeds(), []
    for task, pool in pools.written().items():
        if options.only and not task.startswith(tuple(options.only)):
            continue
        kernels = [
            Kernel(each.source, speeds.get(each.id), "" if each.id in speeds else "failed", id=each.id) for each in pool
        ]
        best, parents, counts = max(k.speed or 0 for k in kernels), {each.id: each.parent for each in pool}, []
        for seed in range(options.seeds):
            rng = random.Random(f"{task} {seed}")
            orders = kernels, rng.sample(kernels, len(kernels))
            policy = Policy(options.width)
            ways = ((iter(o), gated(o, parents, rng, policy), blind(o, rng, policy.width)) for o in orders)
            counts.append([needed(measured, best) for way in ways for measured in way])
        rows.append([statistics.fmean(column) for column in zip(*counts, strict=True)])
        near = sum((kernel.speed or 0) >= TARGET * best for kernel in kernels)
        print(f"| {task} | {len(pool)} | {near} | {cells(*rows[-1])} |", flush=True)
    print(f"| Mean | | | {cells(*(statistics.fmean(column) for column in zip(*rows, strict=True)))} |")


if __name__ == "__main__":
    main()
