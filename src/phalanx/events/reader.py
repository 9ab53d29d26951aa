"""Reads a long or a growing event log, each whole line once.

The steps that led to a run's present state, without those that a restart or a rollback undid.

What a new writer needs to know of the log so far.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from phalanx.events.log import FAILURES, FILE_NAME, Record, parse_line

BLOCK_BYTES = 2**22
# A search is quickest from a rare letter.
_LANDMARK = re.compile(rb'vent" *: *"(?:launch|start|eval|checkpoint|incident|rollback|stopped|done)".*\n?')


class Follower:
    """Opens the file anew at each call, since a new writer puts a copy in its place."""

    def __init__(self, run_dir: Path) -> None:
        self.path, self.offset = run_dir / FILE_NAME, 0

    def news(self) -> Iterator[Record]:
        with self.path.open("rb") as lines:
            lines.seek(self.offset)
            for line in lines:
                if not line.endswith(b"\n"):
                    return
                self.offset += len(line)
                if record := parse_line(line, self.path):
                    yield record

    def blocks(self) -> Iterator[bytes]:
        """Many lines at once. One that is still being written is left."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while lines := file.read(BLOCK_BYTES) + file.readline():
                whole = lines.rfind(b"\n") + 1
                torn = whole < len(lines) and not parse_line(lines[whole:], self.path)
                lines = lines[:whole] if torn else lines
                self.offset += len(lines)
                yield lines
                if torn:
                    return


def landmarks(run_dir: Path) -> Iterator[Record]:
    """Starts, ends, evaluations, saves, incidents and rollbacks, and the last of the steps between any two of them.

    Most other lines are never parsed, which keeps a start quick however long the run has been.
    """
    log = Follower(run_dir)
    with suppress(FileNotFoundError):
        for lines in log.blocks():
            read = 0
            for found in _LANDMARK.finditer(lines):
                begin = lines.rfind(b"\n", 0, found.start()) + 1
                yield from _last_step(lines, read, begin, log.path)
                read = found.end()
                if record := parse_line(lines[begin:read], log.path):
                    yield record
            yield from _last_step(lines, read, len(lines), log.path)


def _last_step(lines: bytes, first: int, end: int, path: Path) -> Iterator[Record]:
    while end > first:
        begin = lines.rfind(b"\n", 0, end - 1) + 1
        if (record := parse_line(lines[begin:end], path)) and record["event"] == "step":
            yield record
            return
        end = begin


def standing(taken: np.ndarray, resumptions: Iterable[tuple[int, int]]) -> np.ndarray:
    """For each step taken, whether it stands. It does unless the run later went back before it.

    A resumption is how many steps had been taken, and the step that the run went on from. Taking step n again goes
    back to n - 1.
    """
    went_back_to = np.append(taken - 1, math.inf)
    for count, step in resumptions:
        went_back_to[count] = min(went_back_to[count], step)
    return taken <= np.minimum.accumulate(went_back_to[::-1])[::-1][1:]


def surviving_steps(
    records: Iterable[Record], first: int = 0, last: float = math.inf, event: str = "step"
) -> dict[int, tuple[Record, Record]]:
    """For the steps from `first` to `last`: the record of `event`, and the `start` of the ranks that wrote it."""
    taken: list[tuple[Record, Record]] = []
    start, resumptions = Record(), []
    for record in records:
        if record["event"] in ("start", "rollback"):
            start = record if record["event"] == "start" else start
            resumptions.append((len(taken), record["step"]))
        elif record["event"] == event and first <= record["step"] <= last:
            taken.append((record, start))
    stands = standing(np.array([record["step"] for record, _ in taken]), resumptions)
    return {both[0]["step"]: both for both in compress(taken, stands)}


@dataclass
class Past:
    latest: dict[str, Record] = field(default_factory=dict)
    """The last record of each kind."""
    failures: int = 0
    watched_seconds: float = 0.0
    """Leaves out the time before each start, which may be days in a queue."""
    saved_step: int = 0
    """Of the newest checkpoint. The writer looks that up on the disk, since the log may lack it."""
    _time: float | None = None

    def add(self, record: Record) -> None:
        self.latest[record["event"]] = record
        if record["event"] == "incident" and record.get("kind") != "scan":
            self.failures += record.get("cause") in FAILURES or record.get("kind") == "persistent"
        if isinstance(time := record.get("time"), float):
            if self._time and record["event"] == "step":
                self.watched_seconds += max(0.0, time - self._time)
            self._time = time

    def step_of(self, event: str) -> int:
        step = self.latest.get(event, {}).get("step")
        return step if isinstance(step, int) else 0
