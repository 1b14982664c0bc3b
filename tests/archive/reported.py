"""Campaigns to report on, made from the fixture of a scripted LLM and replayed devices, and the data in a report."""

import base64
import collections
import contextlib
import json
import re
import sqlite3
import zlib
from pathlib import Path

FIXTURE = Path(__file__).with_name("fixtures") / "format_1.sql"
PRICED = "UPDATE llm_calls SET cost_usd = 0.25"
ROOFED = """
    UPDATE runs SET info = json_set(info, '$.roofline_ms', 1.0, '$.flops', 8000000, '$.bytes_moved', 4000000);
    UPDATE devices SET specification = json_set(specification, '$.bandwidth_gb_s', 4.0, '$.peak_gflop_s', 100.0)
    """


def changed_fixture(folder, *changes):
    """The fixture in a new folder, after some SQL has changed it."""
    folder.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(folder / "archive.db")) as db:
        db.executescript(";".join(["PRAGMA synchronous = OFF", FIXTURE.read_text(), *changes]))
    return folder


def descendants(count, source, holds_cell):
    """SQL for a line of kernels `n1`, `n2`... from the first seed, each faster, of which the last is the best.

    `source` and `holds_cell` are expressions in the kernel's number `i`. The grid gets 4,096 cells.
    """
    axes = json.dumps([{"name": name, "of": "lines", "edges": [*range(1, 16)]} for name in "abc"])
    return f"""
        UPDATE grids SET axes = '{axes}'; DELETE FROM promotions WHERE title != 'best';
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
        INSERT INTO proposals (id, task, device, state, mutator, operator, language, parents, note, judged_at, accepted,
                               reason, depth, latency_ms, speedup, speedup_low, cell, measurement, source)
        SELECT 'n' || i, task, device, state, 'rule', 'rule', language, json_array(iif(i = 1, id, 'n' || (i - 1))), '',
               judged_at + i, 1, 'ok', 'full', 10.0 / (i + 9), i + 9, i + 8,
               printf('%d,%d,%d', i % 16, i / 16 % 16, i / 256 % 16), measurement, {source}
        FROM n, (SELECT * FROM proposals WHERE mutator = 'inductor' LIMIT 1);
        INSERT INTO promotions (task, device, grid, title, attempt, created_at)
        SELECT task, device, (SELECT max(number) FROM grids), 'cpp ' || cell, id, judged_at
        FROM (SELECT *, 0 + substr(id, 2) AS i FROM proposals WHERE id LIKE 'n%') WHERE {holds_cell}
        UNION ALL SELECT task, device, 1, 'best', id, judged_at FROM proposals WHERE id = 'n{count}'
        """


def data_in(file):
    packed = re.search(r'<script id="data"[^>]*>([^<]*)<', file.read_text())[1]
    found = collections.defaultdict(dict)
    for line in zlib.decompress(base64.b64decode(packed)).splitlines():
        kind, key, value = json.loads(line)
        found[kind][key] = value
    return found
