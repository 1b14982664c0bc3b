"""A page's figures in plain numbers: the campaign's, and the best and elites of each task on each device."""

import dataclasses
from typing import Any

from sqlite_utils import Database

from archive import queries
from archive.records import BEST
from archive.report.pack import clip
from archive.summary import Result, Summary
from archive.views.heat_map import level_names
from archive.views.subjects import Subject, holders

MOST_CALLS = 100
_MOST_YIELDS = 200
_MOST_TEXTS = 10
_ELITE = ("id", "language", "depth", "latency_ms", "speedup", "speedup_low")


def totals(summary: Summary) -> dict[str, Any]:
    yields = sorted(summary.yields, key=lambda each: (-each.reward, -each.judged))[:_MOST_YIELDS]
    surrogate = dataclasses.replace(summary.surrogate, objections=summary.surrogate.objections[:_MOST_TEXTS])
    brief = dataclasses.replace(summary, results=[], yields=yields, surrogate=surrogate)
    return brief.to_dict() | {"yields_in_all": len(summary.yields)}


def axes(db: Database) -> list[dict[str, Any]]:
    stored = queries.grid(db)
    return [{"name": axis.name, "levels": level_names(axis)} for axis in (stored[1].axes if stored else ())]


def standing(subject: Subject, result: Result) -> dict[str, Any]:
    info = subject.info
    inputs = [f"{each.dtype}[{', '.join(map(str, each.shape))}]" for each in info.inputs]
    return {
        "task": subject.task,
        "title": clip(subject.title, 300),
        "device": clip(subject.device.kind, 300),
        "inputs": clip(", ".join(inputs), 300),
        "baseline_ms": info.baseline_ms,
        "warnings": [clip(text, 500) for text in info.warnings[:_MOST_TEXTS]],
        "judged": result.evaluations,
        "cells": sum(result.elites.values()),
        "best": result.best and dataclasses.asdict(result.best),
    }


def titles(db: Database, subject: Subject, most: int) -> dict[str, Any]:
    """The holder of the title of best, and the fastest elites. The best is among them if it holds a cell."""
    rows = holders(db, subject)
    best = next((row for row in rows if row["title"] == BEST), None)
    cells = [row for row in rows if row["title"] != BEST]
    kept = [row for at, row in enumerate(cells) if at < most or (best and row["id"] == best["id"])]
    return {"holder": best and _elite(best), "elites": list(map(_elite, kept))}


def _elite(row: dict[str, Any]) -> dict[str, Any]:
    cell = None if row["cell"] is None else [int(level) for level in row["cell"].split(",") if level]
    return {name: row[name] for name in (*_ELITE, "mutator", "operator")} | {"cell": cell}


def latest_calls(db: Database) -> list[dict[str, Any]]:
    sql = """
        SELECT c.created_at, substr(c.model, 1, 200) AS model, c.kind, substr(t.name, 1, 300) AS task, c.tokens_in,
               c.tokens_out, c.cost_usd, c.seconds, c.truncated, p.id, p.state, p.reason, p.depth, p.speedup,
               p.speedup_low
        FROM llm_calls c LEFT JOIN tasks t ON t.id = c.task LEFT JOIN proposals p ON p.id = c.proposal
        ORDER BY c.number DESC LIMIT ?
        """
    return list(db.query(sql, [MOST_CALLS]))
