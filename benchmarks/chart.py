"""Draw the README's picture from a `kernelfarm bench` table: each task's speed over its baseline, as SVG on stdout."""

import argparse
import html
import json
import math
from pathlib import Path

WIDTH, LABELS, ROW, TOP = 760, 370, 15, 26
TICKS = (0.5, 1, 2, 4, 8)


def x_of(ratio: float) -> float:
    """On a log scale, cut off at the last tick."""
    share = math.log(min(max(ratio, TICKS[0]), TICKS[-1]) / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LABELS + share * (WIDTH - LABELS - 56), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a table.json")
    rows = [row for row in json.loads(parser.parse_args().table.read_text())["rows"] if not row["algebra"]]
    speeds = sorted(((row["speedup"].get("baseline", 1.0), row["task"]) for row in rows), reverse=True)
    bottom = TOP + ROW * len(speeds)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 22}" font-family="sans-serif"')
    print(' font-size="11" fill="#24292f"><rect width="100%" height="100%" fill="#fff"/>')
    print(f'<text x="{x_of(1)}" y="16" font-weight="bold">Speed over the faster of eager and torch.compile</text>')
    for tick in TICKS:
        print(f'<path d="M{x_of(tick)} {TOP}V{bottom}" stroke="{"#57606a" if tick == 1 else "#e1e4e8"}"/>')
        print(f'<text x="{x_of(tick)}" y="{bottom + 14}" text-anchor="middle">{tick}x</text>')
    for at, (speed, task) in enumerate(speeds):
        y, (left, right) = TOP + ROW * at, sorted((x_of(1), x_of(speed)))
        print(f'<text x="{LABELS - 6}" y="{y + 11}" text-anchor="end">{html.escape(task[:52])}</text>')
        print(f'<rect x="{left}" y="{y + 2}" width="{right - left:.1f}" height="{ROW - 4}" fill="#2f81f7"/>')
        print(f'<text x="{right + 4}" y="{y + 11}">{speed:.2f}x</text>')
    print("</svg>")


if __name__ == "__main__":
    main()
