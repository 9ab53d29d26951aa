"""Draws the page's pictures of ranks: where they are, where their time goes, stragglers, and the experts' load."""

from collections import defaultdict
from contextlib import suppress
from statistics import fmean
from typing import Any, get_args

import numpy as np

from phalanx.events.log import Record
from phalanx.plan.time.schedules import execution_order
from phalanx.spec.layout.layout import Layout, PipelineSchedule
from phalanx.spec.layout.rules import gradient_accumulation_steps
from phalanx.tools.report.charts import ChartAxis, boxes
from phalanx.tools.report.fields import integer, mapping, mappings, number, numbers, text, timestamp
from phalanx.tools.report.history import RunHistory
from phalanx.tools.report.status import run_settings
from phalanx.tools.report.wording import clipped

AXES = ("pp", "dp", "cp", "tp", "ep")
PARTS = {
    "compute": "computing",
    "data": "waiting for data",
    **{axis: f"waiting on {axis}" for axis in ("dp", "tp", "cp", "ep")},
    "all": "job-wide sums",
    "pp": "pipeline bubble",
}
MAX_RANKS_NAMED = 128
MAX_TILES = 2048
MAX_LANES = 8
MAX_BARS = 256
_MAX_ACTIONS = 4096
_ACTIONS = {"forward": 1, "input-gradient": 1, "weight-gradient": 1, "backward": 2}
"""These are the planner's kinds of action, in its order, with the length that each is drawn at."""


def layout_of(start: Record) -> Layout:
    given = mapping(start, "layout")
    degrees: dict[str, Any] = {key: integer(given, key) or 1 for key in (*AXES, "replicas")}
    schedule: Any = given["schedule"] if given.get("schedule") in get_args(PipelineSchedule) else "1f1b"
    chunks = integer(given, "chunks") or 1
    return Layout(**degrees, zero=integer(given, "zero") or 0, schedule=schedule, chunks=chunks if chunks > 1 else None)


def node_map(history: RunHistory) -> Record:
    """Returns the map of the job's nodes.

    A few ranks are each drawn with their coordinates. Of many, a tile is a node, or some neighbouring nodes.
    """
    layout, nodes = layout_of(history.start), defaultdict(list)
    workers = mappings(history.start, "workers")
    for index, worker in enumerate(workers):
        rank = integer(worker, "rank")
        nodes[text(worker, "node")].append(index if rank is None else rank)
    blamed_nodes = {each.node for each in history.incidents}
    blamed_ranks = {each.rank for each in history.incidents}
    axes = [axis for axis in AXES if getattr(layout, axis) > 1]

    def cell(rank: int) -> Record:
        stage = rank * layout.pp // layout.ranks
        data, tp = divmod(rank % layout.stage_ranks, layout.tp)
        coords = {"pp": stage, "dp": data // layout.cp, "cp": data % layout.cp, "tp": tp, "ep": rank % layout.ep}
        where = " ".join(f"{axis}{coords[axis]}" for axis in axes)
        return {"rank": rank, "where": where, "hue": 215 - stage * 180 // layout.pp, "blamed": rank in blamed_ranks}

    named, names, tiles = len(workers) <= MAX_RANKS_NAMED, list(nodes), []
    together = -(-len(names) // MAX_TILES) or 1
    for first in range(0, len(names), together):
        group = names[first : first + together]
        ranks = [rank for name in group for rank in nodes[name]]
        others = f" and {len(group) - 1} more" if len(group) > 1 else ""
        tiles.append(
            {
                "name": clipped(group[0], 100) + others,
                "blamed": not (blamed_nodes.isdisjoint(group) and (named or blamed_ranks.isdisjoint(ranks))),
                "cells": [cell(rank) for rank in (ranks if named else (ranks[0], ranks[-1]))],
            }
        )
    return {"named": named, "tiles": tiles, "nodes": len(names), "together": together}


def timeline(history: RunHistory, clock: ChartAxis) -> Record | None:
    """Draws each lane's time, part upon part, over the run. Only reports with the newest one's lanes are drawn."""
    sample = history.samples["pace"]
    _, shape = _lanes(history.latest.get("pace", {}))
    count, width = shape
    if not count:
        return None
    drawn: dict[str, list[Any]] = defaultdict(list)
    totals = np.zeros((len(PARTS), count))
    for record in sample.records:
        shares, own_shape = _lanes(record)
        end = timestamp(record)
        if own_shape != shape or end is None:
            continue
        seconds = number(record, "seconds")
        totals += shares * (seconds or 1)
        left, right = clock.at(np.array([end - seconds, end + seconds * (sample.stride - 1)])).tolist()
        tops = (np.arange(count) + 0.95 - 0.9 * shares.cumsum(0)) / count
        for part, heights, part_tops in zip(PARTS, (0.9 * shares / count).tolist(), tops.tolist(), strict=True):
            drawn[part] += [(left, top, right - left, height) for top, height in zip(part_tops, heights, strict=True)]
    totals /= np.maximum(totals.sum(0), 1e-30)
    ranks = max(len(mappings(history.start, "workers")), (count - 1) * width + 1)
    ends = [(lane * width, min((lane + 1) * width, ranks) - 1) for lane in range(count)]
    means = dict(zip(PARTS, totals.mean(1).tolist(), strict=True))
    return {
        "lanes": [f"{first}-{last}" if last > first else str(first) for first, last in ends],
        "paths": {part: boxes(drawn[part]) for part in PARTS if means[part]},
        "shares": [(part, PARTS[part], share) for part, share in means.items() if share],
        "bubble": means["pp"],
    }


def schedule(history: RunHistory) -> Record | None:
    """Draws one step of the pipeline as the planner simulates it, with equal stages and free sends."""
    layout, batch = layout_of(history.start), run_settings(history, "train").get("global_batch")
    ramp = mappings({"ramp": batch}, "ramp")
    sequences, micro_batch = (
        integer(ramp[-1] if ramp else {"batch": batch}, "batch"),
        integer(history.start, "micro_batch"),
    )
    if not (sequences and micro_batch and 1 < layout.pp <= 32 and layout.stages <= 256):
        return None
    micro_batches = gradient_accumulation_steps(layout, min(sequences, 2**40), micro_batch)
    shown = micro_batches if micro_batches * layout.stages <= _MAX_ACTIONS // 3 else 2 * layout.pp
    with suppress(AssertionError, LookupError):  # An edited log can hold a layout that cannot run.
        ends, free, drawn = [0], [0] * layout.pp, defaultdict(list)
        for rank, _, action, awaited in execution_order(layout.schedule, layout.pp, layout.stages_per_rank, shown):
            kind, length = list(_ACTIONS.items())[action]
            start = max(free[rank], ends[awaited])
            drawn[kind].append((start, rank, length))
            ends.append(start + length)
            free[rank] = start + length
        total, lane = max(free), 1 / layout.pp
        paths = {
            kind: boxes(
                (start / total, (rank + 0.08) * lane, (n - 0.08) / total, 0.84 * lane) for start, rank, n in own
            )
            for kind, own in drawn.items()
        }
        bubble = 1 - 3 * shown * layout.stages_per_rank / total
        return {
            "lanes": range(layout.pp),
            "paths": paths,
            "micro_batches": micro_batches,
            "shown": shown,
            "bubble": bubble,
        }
    return None


def suspects(history: RunHistory) -> list[Record]:
    reports, seen = history.samples["pace"].records, defaultdict(list)
    for report in reports:
        for each in mappings(report, "suspects")[:3]:
            seen[integer(each, "rank"), clipped(text(each, "kind"), 20)].append(each)
    accused = {each.rank for each in history.incidents if each.cause == "straggler"}
    rows: list[Record] = [
        {
            "rank": rank,
            "kind": kind,
            "share": len(own) / len(reports),
            "mean": fmean(number(each, "slowdown", 1) for each in own),
            "worst": max(number(each, "slowdown", 1) for each in own),
            "lateness": max(number(each, "lateness") for each in own),
            "accused": rank in accused,
        }
        for (rank, kind), own in seen.items()
    ]
    return sorted(rows, key=lambda row: (not row["accused"], -row["share"] * (row["mean"] - 1)))[:6]


def load_bars(record: Record, key: str) -> Record | None:
    """Draws loads as bars. Where there are too many, a bar is the busiest of some neighbours."""
    loads = np.array(numbers(record, key))
    if not loads.sum():
        return None
    drawn = np.maximum.reduceat(loads, np.arange(0, len(loads), -(-len(loads) // MAX_BARS))) / loads.max()
    width = 1 / len(drawn)
    return {
        "path": boxes(
            ((index + 0.1) * width, 1 - load, 0.8 * width, load) for index, load in enumerate(drawn.tolist())
        ),
        "count": len(loads),
        "even": 100 * loads.mean() / loads.max(),
        "busiest": imbalance(record, key),
        "idle": int((loads == 0).sum()),
    }


def imbalance(record: Record, key: str) -> float:
    loads = numbers(record, key)
    return max(loads) * len(loads) / sum(loads) if sum(loads) else np.nan


def _lanes(pace: Record) -> tuple[np.ndarray, tuple[int, int]]:
    """Returns the shares by part and lane, and then the number of lanes with the ranks in each."""
    rows = [numbers(mapping(pace, "split"), part)[:MAX_LANES] for part in PARTS]
    count = max(map(len, rows))
    shares = np.array([row + [0] * (count - len(row)) for row in rows], dtype=float)
    return shares / np.maximum(shares.sum(0), 1e-30), (count, integer(pace, "ranks_per_lane") or 1)
