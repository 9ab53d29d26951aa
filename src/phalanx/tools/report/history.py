"""What status and the page need of a log, gathered in one pass and little memory."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from phalanx.errors import InputError
from phalanx.events.log import ENDED_THE_JOB, FILE_NAME, Record
from phalanx.events.reader import LogReader
from phalanx.events.surviving import survival_mask
from phalanx.tools.report.clock import Clock
from phalanx.tools.report.fields import moment, positive, text, whole
from phalanx.tools.report.goodput import GoodputTracker
from phalanx.tools.report.steps import NO_STEPS, SAMPLED, SECONDS, STEP, records_and_steps

MOST_SAMPLES = 256


class CheckpointRecord(NamedTuple):
    time: float
    step: int | None
    bytes: float | None
    seconds: float | None
    stall_seconds: float | None
    interval_seconds: float | None
    """Since the job's checkpoint before."""

    @property
    def bytes_per_s(self) -> float | None:
        return self.bytes / self.seconds if self.bytes and self.seconds else None


class Incident(NamedTuple):
    time: float
    step: int
    """Its own, or else the last that the run had taken."""
    cause: str
    kind: str
    rank: int | None
    node: str | None
    evidence: str
    action: str


class Sample:
    """Every `stride`th record, with a stride that doubles as they come."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.stride, self._seen = 1, 0

    def add(self, record: Record) -> None:
        if self._seen % self.stride == 0:
            self.records.append(record)
            if len(self.records) > MOST_SAMPLES:
                self.records, self.stride = self.records[::2], 2 * self.stride
        self._seen += 1


class Listener(Protocol):
    def add(self, record: Record) -> None: ...

    def reset(self) -> None:
        """The log is about to be read from its start."""


class RunHistory:
    def __init__(self, run_dir: Path, listener: Listener | None = None) -> None:
        """`run_dir` may be the log itself. `listener` gets the records too, with one for each run of steps."""
        self.run_dir = run_dir.parent if run_dir.name == FILE_NAME else run_dir
        self._path, self._listener = self.run_dir / FILE_NAME, listener
        self._forget(Clock())
        self.catch_up()
        if not (self.latest or self._count):
            raise InputError(
                f"{self._path} holds no events. Wait until the run has started, or give another run's folder."
            )

    def catch_up(self) -> None:
        try:
            if self._path.stat().st_size < self._log.offset:  # Another run has taken the folder.
                self._forget(Clock())
            self._read()
            if (corrections := self._clock.corrections()) != self._clock.applied:
                self._forget(Clock(corrections))
                self._read()
        except OSError as error:
            raise InputError(
                f"{self._path}: {error.strerror}. Give the folder that the run file names as run_dir."
            ) from None

    def steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Every step that was taken, and for each whether it led to the present state. What is missing is NaN."""
        rows = self._rows()
        return rows, survival_mask(rows[:, STEP], self._resumptions)

    def recent_steps(self, count: int) -> np.ndarray:
        """Without the first step of the newest ranks, which compiles, once they have taken another."""
        first = self._resumptions[-1][0] + 1 if self._resumptions else 0
        return self._rows()[max(self._count - count, first if first < self._count else 0) :]

    @property
    def start(self) -> Record:
        return self.latest.get("start", {})

    @property
    def now(self) -> float:
        return self.keeper.now

    def _read(self) -> None:
        for item in records_and_steps(self._log.blocks(), self._path, self._clock):
            record = self._add(item) if isinstance(item, dict) else self._add_steps(item)
            if self._listener:
                self._listener.add(record)

    def _forget(self, clock: Clock) -> None:
        self._log, self._count, self._clock = LogReader(self.run_dir), 0, clock
        if self._listener:
            self._listener.reset()
        self.keeper = GoodputTracker()
        self.latest: dict[str, Record] = {}
        self.samples: defaultdict[str, Sample] = defaultdict(Sample)
        self.incidents: list[Incident] = []
        self.checkpoints: list[CheckpointRecord] = []
        self.notices: dict[str, None] = {}
        self.step = 0
        self.ending: str | None = None
        """`finished`, `stopped` or `failed`, if the last job said so."""
        self._runs = [NO_STEPS]
        self._resumptions: list[tuple[int, int]] = []
        """How many steps had been taken, and the step that the run went on from."""
        self._saved_at: float | None = None

    def _rows(self) -> np.ndarray:
        if len(self._runs) > 1:
            self._runs = [np.concatenate(self._runs)]
        return self._runs[0]

    def _add_steps(self, rows: np.ndarray) -> Record:
        self.keeper.add_steps(rows)
        self._runs.append(rows)
        self.step, self.ending, self._count = int(rows.item(-1, STEP)), None, self._count + len(rows)
        return {"event": "step", "seconds": rows.item(-1, SECONDS)}

    def _add(self, record: Record) -> Record:
        self.keeper.add(record)
        event = record["event"]
        self.latest[event] = record
        if event in SAMPLED or event == "eval":
            self.samples[event].add(record)
            return record
        time, step = moment(record) or self.now, whole(record, "step")
        match event:
            case "launch":
                self.ending = self._saved_at = None
            case "start" | "rollback" | "done" | "stopped":
                self.step = self.step if step is None else step
                self.ending = {"done": "finished", "stopped": "stopped"}.get(event)
                if not self.ending:
                    self._resumptions.append((self._count, self.step))
            case "checkpoint":
                interval = None if self._saved_at is None else max(0.0, time - self._saved_at)
                figures = (positive(record, key) for key in ("bytes", "seconds", "stall_seconds"))
                self.checkpoints.append(CheckpointRecord._make([time, step, *figures, interval]))
                self._saved_at = time
            case "incident":
                cause, kind, node, evidence, action = (
                    text(record, key) for key in ("cause", "kind", "node", "evidence", "action")
                )
                step, rank = self.step if step is None else step, whole(record, "rank")
                self.incidents.append(Incident(time, step, cause, kind, rank, node or None, evidence, action))
                stopped = cause == "preempted" or action == "stopped"
                self.ending = "failed" if action == ENDED_THE_JOB else "stopped" if stopped else self.ending
            case "notice":
                self.notices[text(record, "text")] = None
        return record
