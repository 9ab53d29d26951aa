"""Holds a log's steps as rows of numbers, since nearly all of a log is steps and a run may take millions."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from pydantic_core import SchemaValidator, core_schema

from phalanx.events.log import Record
from phalanx.tools.report.clock import ClockCorrector
from phalanx.tools.report.fields import LATEST_TIME, timestamp

_PARTS = ("audit_seconds", "data_seconds", "snapshot_seconds")
_KEYS = ("step", "time", "loss", "grad_norm", "tokens", "tokens_per_s", "seconds", *_PARTS, "skipped")
STEP, TIME, LOSS, NORM, TOKENS, RATE, SECONDS, AUDIT, DATA, SNAPSHOT, SKIPPED = range(len(_KEYS))
NO_STEPS = np.empty((0, len(_KEYS)))
RECORDS_AT_ONCE = 2048
SAMPLED = ("pace", "routing", "telemetry")
"""These events are frequent, and no part of the ledger. So they may be put off by some steps, for longer arrays."""

_FLOAT_OR_NAN = core_schema.with_default_schema(core_schema.float_schema(), default=math.nan, on_error="default")
_FLOATS = SchemaValidator(core_schema.list_schema(_FLOAT_OR_NAN))


def records_and_steps(records: Iterator[Record], clock: ClockCorrector) -> Iterator[Record | np.ndarray]:
    """Yields the records in order, with corrected times, and each stretch of steps as one array of rows.

    The times in an array never go back, and are NaN until there is one.
    """
    while batch := list(islice(records, RECORDS_AT_ONCE)):
        others = {index: record for index, record in enumerate(batch) if record["event"] != "step"}
        rows = rows_of(batch)
        rows[list(others)] = math.nan
        _correct_times(rows, others, clock)
        yield from _split(rows, others)


def rows_of(steps: list[Record]) -> np.ndarray:
    """Returns a row for each step. A figure that is missing, is no number, or cannot be right becomes NaN."""
    missing = math.nan
    cells = _FLOATS.validate_python([step.get(key, missing) for step in steps for key in _KEYS])
    rows = np.fromiter(cells, float, len(cells)).reshape(-1, len(_KEYS))
    least, most = np.zeros(len(_KEYS)), np.full(len(_KEYS), 1e30)
    least[LOSS] = -1e300
    most[[STEP, TIME, LOSS, NORM]] = 1e15, LATEST_TIME, 1e300, 1e300
    rows[(rows < least) | (rows >= most)] = math.nan
    return rows


def _correct_times(rows: np.ndarray, others: dict[int, Record], clock: ClockCorrector) -> None:
    rows[list(others), TIME] = np.array([timestamp(record) for record in others.values()], dtype=float)
    rows[:, TIME] = clock.read(rows[:, TIME])
    if clock.applied:
        for index, record in others.items():
            record["time"] = rows.item(index, TIME)


def _split(rows: np.ndarray, others: dict[int, Record]) -> Iterator[Record | np.ndarray]:
    """`rows` has a row for each record, and `others` the records that are no steps, by their row."""
    is_step = rows[:, STEP] >= 0
    steps = rows[is_step]
    steps[:, TIME] = np.fmax.accumulate(steps[:, TIME])
    steps_before = is_step.cumsum()[list(others)].tolist()
    sampled = [record["event"] in SAMPLED for record in others.values()]
    for index in reversed(range(len(others) - 1)):
        if sampled[index] and sampled[index + 1]:
            steps_before[index] = steps_before[index + 1]
    first = 0
    for end, record in zip(steps_before, others.values(), strict=True):
        if end > first:
            yield steps[first:end]
        first = end
        yield record
    if len(steps) > first:
        yield steps[first:]
