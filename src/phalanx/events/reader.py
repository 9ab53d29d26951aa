"""Reads a long or a growing event log, each whole line once.

The steps that led to a run's present state, without those that a restart or a rollback undid.

What a new writer needs to know of the log so far.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from phalanx.events.log import FAILURES, FILE_NAME, Record, parse_line

BLOCK_BYTES = 2**22


class LogReader:
    """Opens the file anew at each call, since a new writer puts a copy in its place."""

    def __init__(self, run_dir: Path) -> None:
        self.path, self.offset = run_dir / FILE_NAME, 0

    def new_records(self) -> Iterator[Record]:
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


def read_events(run_dir: Path) -> Iterator[Record]:
    """The records in order. A line that a crash tore, or that is still being written, is passed over."""
    path = run_dir / FILE_NAME
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            if record := parse_line(line, path):
                yield record


@dataclass
class LogState:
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
