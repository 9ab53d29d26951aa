"""Steps as rows of numbers. Nearly all of a log is steps, and Python takes too long over a million of them."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from phalanx.events.log import Record, parse_line
from phalanx.tools.report.clock import Clock
from phalanx.tools.report.fields import LATEST_TIME, moment

_PARTS = ("audit_seconds", "data_seconds", "snapshot_seconds")
_KEYS = ("step", "time", "loss", "grad_norm", "tokens", "tokens_per_s", "seconds", *_PARTS, "skipped")
STEP, TIME, LOSS, NORM, TOKENS, RATE, SECONDS, AUDIT, DATA, SNAPSHOT, SKIPPED = range(len(_KEYS))
NO_STEPS = np.empty((0, len(_KEYS)))
LEAST_FOR_ARROW = 2**16
"""Bytes. Fewer are read line by line."""
THREADS = 4
SAMPLED = ("pace", "routing", "telemetry")
"""Frequent, and no part of the ledger. So they may be put off by some steps, which makes for longer runs."""

_Parsed = tuple[np.ndarray, dict[int, Record]]
"""A row for each line, which is blank unless it is a step; and the other records by their line."""


def rows_of(steps: list[Record]) -> np.ndarray:
    def cell(value: object) -> float:
        return value if isinstance(value, float | int) and abs(value) < 1e300 else math.nan

    cells = [[cell(step.get(key)) for key in _KEYS] for step in steps]
    return _cleaned(np.array(cells, dtype=float).reshape(-1, len(_KEYS)))


def records_and_steps(blocks: Iterable[bytes], path: Path, clock: Clock) -> Iterator[Record | np.ndarray]:
    """In order, with each run of steps as one array. Its times never go back, and are NaN until there is one."""
    ahead: deque[Future[list[_Parsed]]] = deque()

    def oldest() -> Iterator[Record | np.ndarray]:
        for rows, others in ahead.popleft().result():
            _correct_times(rows, others, clock)
            yield from _split(rows, others)

    with ThreadPoolExecutor(THREADS) as pool:  # Arrow lets go of the GIL.
        for lines in blocks:
            ahead.append(pool.submit(list, _parse(lines, path)))
            if len(ahead) > THREADS:
                yield from oldest()
        while ahead:
            yield from oldest()


def _parse(lines: bytes, path: Path) -> Iterator[_Parsed]:
    parsed = _by_arrow(lines, path) if len(lines) >= LEAST_FOR_ARROW else _by_line(lines, path)
    if parsed is None:  # Some line is garbled, and most of the others can still be read quickly.
        middle = lines.rfind(b"\n", 0, len(lines) // 2) + 1 or lines.find(b"\n") + 1
        if 0 < middle < len(lines):
            yield from _parse(lines[:middle], path)
            yield from _parse(lines[middle:], path)
            return
    yield parsed or _by_line(lines, path)


def _correct_times(rows: np.ndarray, others: dict[int, Record], clock: Clock) -> None:
    rows[list(others), TIME] = np.array([moment(record) for record in others.values()], dtype=float)
    rows[:, TIME] = clock.read(rows[:, TIME])
    if clock.applied:
        for line, record in others.items():
            record["time"] = rows.item(line, TIME)


def _split(rows: np.ndarray, others: dict[int, Record]) -> Iterator[Record | np.ndarray]:
    is_step, first = rows[:, STEP] >= 0, 0
    steps = rows[is_step]
    steps[:, TIME] = np.fmax.accumulate(steps[:, TIME])
    places, sampled = is_step.cumsum()[list(others)].tolist(), [each["event"] in SAMPLED for each in others.values()]
    for index in reversed(range(len(places) - 1)):
        if sampled[index] and sampled[index + 1]:
            places[index] = places[index + 1]
    for before, record in zip(places, others.values(), strict=True):
        if before > first:
            yield steps[first:before]
        first = before
        yield record
    if len(steps) > first:
        yield steps[first:]


def _by_line(lines: bytes, path: Path) -> _Parsed:
    records = [record for line in lines.split(b"\n") if (record := parse_line(line, path))]
    rows = rows_of([record if record["event"] == "step" else {} for record in records])
    return rows, {index: record for index, record in enumerate(records) if record["event"] != "step"}


def _by_arrow(lines: bytes, path: Path) -> _Parsed | None:
    """None unless each line is one object with the usual types, or is empty."""
    import pyarrow as pa
    from pyarrow import json

    text = np.frombuffer(lines, np.uint8)
    edges = np.concatenate([[0], np.flatnonzero(text[:-1] == ord("\n")) + 1, [len(lines)]])
    filled = np.diff(edges) > len(b"\r\n")
    starts, ends = edges[:-1][filled], edges[1:][filled]
    if not len(starts) or (text[starts] != ord("{")).any():
        return None
    types = dict.fromkeys(_KEYS, pa.float64()) | {"skipped": pa.bool_(), "event": pa.string()}
    options = json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore")
    try:
        table = json.read_json(pa.BufferReader(lines), json.ReadOptions(False, len(lines)), options)
    except pa.ArrowException:
        return None
    if len(table) != len(starts):
        return None
    rows = np.full((len(table), len(_KEYS)), math.nan, order="F")
    for place, key in enumerate(_KEYS):
        if table[key].null_count < len(table):
            rows[:, place] = table[key].to_numpy()
    other = np.flatnonzero(table["event"].to_numpy() != "step")
    rows[other] = math.nan
    spans = zip(other.tolist(), starts[other].tolist(), ends[other].tolist(), strict=True)
    return _cleaned(rows), {index: record for index, a, b in spans if (record := parse_line(lines[a:b], path))}


def _cleaned(rows: np.ndarray) -> np.ndarray:
    """What cannot be so becomes NaN."""
    most = np.full(len(_KEYS), 1e30)
    most[[STEP, TIME, LOSS, NORM]] = 1e15, LATEST_TIME, 1e300, 1e300
    least = np.where(np.arange(len(_KEYS)) == LOSS, -1e300, 0)
    rows[(rows < least) | (rows >= most)] = math.nan
    return rows
