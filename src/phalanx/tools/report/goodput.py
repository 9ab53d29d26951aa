"""Keeps the goodput ledger: every second between a log's first and last record is useful, or lost to
one named cause.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

import numpy as np

from phalanx.events.log import FAILURES, Record
from phalanx.tools.report.clock import ClockCorrector
from phalanx.tools.report.delays import Straggler, delays
from phalanx.tools.report.fields import number, text, timestamp
from phalanx.tools.report.steps import AUDIT, DATA, RATE, SECONDS, SKIPPED, SNAPSHOT, STEP, TIME, TOKENS, rows_of

CAUSES = {
    "startup": "starting the run, up to its first step",
    "compiling": "what the first step of new ranks took beyond the usual",
    "detection": "from the last step before a failure until it was noticed",
    "regrouping": "ending the ranks, finding nodes and joining again",
    "loading": "building the model and restoring its state again",
    "redone": "steps that a failure undid",
    "rolled_back": "steps that a rollback undid",
    "skipped": "steps whose update was left out",
    "audits": "computing steps again to compare them",
    "checkpoints": "standing still to save",
    "snapshots": "copying the state to memory",
    "evaluation": "measuring the validation loss, and sampling text",
    "data": "waiting for a batch",
    "stragglers": "what steps took beyond the usual, with a slow or stalled rank",
    "ramps": "raising and lowering the power slowly",
    "profiling": "starting and writing traces",
    "shrunk": "the missing nodes' share of the time with fewer",
    "stopped": "between one job and the next",
    "other": "the rest",
}
_PARTS_OF_A_STEP = {AUDIT: "audits", DATA: "data", SNAPSHOT: "snapshots"}
_BETWEEN_STEPS = ("evaluation", "ramps", "profiling", "checkpoints")
"""Time is attributed to these in this order, since the last is the least exactly known."""
_USUAL_STEPS = 9


@dataclass
class Restart:
    """A restart or a rollback, with the seconds that each of its phases cost."""

    time: float
    cause: str
    """Names an incident's cause, or `rollback`, `new_job`, or `unrecorded` where the log names none."""
    step: int
    """Holds the step that the run went on from."""
    detection: float
    regrouping: float
    loading: float
    redone: float
    steps_redone: int


@dataclass
class GoodputLedger:
    """A run's elapsed seconds, divided into the useful ones and those lost to each of `CAUSES`."""

    elapsed: float = 0.0
    useful: float = 0.0
    lost: dict[str, float] = field(default_factory=dict)
    restarts: list[Restart] = field(default_factory=list)

    @property
    def goodput(self) -> float:
        return self.useful / self.elapsed if self.elapsed else 0.0


def ledger_of(records: Iterable[Record]) -> GoodputLedger:
    """Returns the ledger of records that are all in memory."""
    records = list(records)
    times = np.array([timestamp(record) for record in records], dtype=float)
    tracker, trial = GoodputTracker(), ClockCorrector()
    trial.read(times)
    for record, time in zip(records, ClockCorrector(trial.corrections()).read(times).tolist(), strict=True):
        tracker.add(record | {"time": time})
    return tracker.ledger()


class GoodputTracker:
    """Takes records in order, and gives the ledger so far at any time.

    Records reach the log a little late, and in bunches. So the ranks' time first counts as unattributed, and each
    step takes from that what it says that it took. What is left when the ranks end is attributed to what they did
    between steps, and then to `other`.
    """

    def __init__(self) -> None:
        self._lost: defaultdict[str, float] = defaultdict(float)
        self._restarts: list[Restart] = []
        self._steps, self._useful, self._batches = array("d"), array("d"), array("d")
        """These hold the number, the seconds and the tokens of each step that still counts."""
        self._stragglers: list[Straggler] = []
        self.first: float | None = None
        self.now = self._progress_at = 0.0
        self._unattributed = self._saved_at = self._save_seconds = self._busy_until = self._last_step = 0.0
        self._between_steps = dict.fromkeys(_BETWEEN_STEPS, 0.0)
        self._last_row = rows_of([{}])[0]
        """Holds the last step that was accounted for."""
        self._pending_rows: list[np.ndarray] = []
        self._pending_records: list[Record] = []
        """Holds the records of steps that are not accounted for yet. Steps are accounted for many at once, when another
        record needs them to be."""
        self._tokens, self._ranks, self._most_ranks = math.nan, 0, 0
        self._first_step: int | None = None
        """Says where in `_useful` the first step of these ranks is, until there is a usual step to hold it against."""
        self._checked_for_delays = 0
        """Says how many of `_useful` have had their delays taken out."""
        self._state = "startup"
        """The state is `training`, or the cause that the time is lost to."""
        self._failure: tuple[str, float] | None = None
        """Holds the cause of the failure that ended the ranks, and when it was noticed."""
        self._incident: tuple[str, float] | None = None
        """Holds the cause and the time of any other incident since the last step. It explains a restart that has no
        better reason."""
        self._ranks_ended = False
        """Says whether the ranks have ended. Steps that come then are the last ranks', which their successors found in
        a snapshot and not in the log."""

    def add(self, record: Record) -> None:
        event, before = record["event"], self.now
        if event == "step":
            step = number(record, "step", math.inf)
            if step < 1e15:
                self._stepped(step, timestamp(record), step, timestamp(record))
                self._pending_records.append(record)
            if len(self._pending_records) > 10_000:
                self._account_for_steps()
            return
        if event in ("start", "rollback", "launch", "ramp", "sample", "done", "stopped") or "since_noticed" in record:
            self._account_for_steps()
        self._keep_time(timestamp(record))
        match event:
            case "eval":
                self._worked_between_steps("evaluation", number(record, "seconds", self.now - before))
            case "profile":
                self._worked_between_steps("profiling", number(record, "seconds"))
            case "ramp":  # The last save runs during the ramp down.
                self._worked_between_steps("ramps", min(number(record, "seconds"), self._unexplained()))
            case "checkpoint" if "stall_seconds" in record:
                self._between_steps["checkpoints"] += number(record, "stall_seconds")
                self._saved_at, self._save_seconds = self.now, number(record, "seconds", math.inf)
            case "checkpoint":
                self._worked_between_steps("checkpoints", min(self.now - before, number(record, "seconds", math.inf)))
            case "incident" if not self._ranks_ended:
                self._ranks_ended = "since_noticed" in record
                # A spare can be lost while the ranks train on. The next step then clears this.
                if self._ranks_ended or (record.get("cause") in FAILURES and not self._failure):
                    self._failure = text(record, "cause"), self.now - number(record, "since_noticed")
                else:
                    self._incident = text(record, "cause"), self.now
                self._note_straggler(record)
            case "rollback":
                self._rollback(record)
            case "start":
                self._start(record)
            case "launch":
                self._launch()
            case "sample" | "done" | "stopped":
                if event == "sample":
                    self._between_steps["evaluation"] += self._unexplained()
                if self._failure:  # A hang that a stop has ended.
                    detection = self._detection(self.now - max(self._progress_at, self._busy_until))
                    self._lost["detection"] += detection
                    self._progress_at += detection
                # The last save is waited for, but no longer than it took.
                self._between_steps["checkpoints"] += min(
                    self._save_seconds, max(0.0, self._saved_at - self._progress_at)
                )
                self._advance_to_now()
                self._attribute_the_rest()
                self._enter("stopped")

    def add_steps(self, rows: np.ndarray) -> None:
        """Takes the rows that `records_and_steps` gives. A caller gives all its steps either here or to `add`."""
        if self.first is None:
            self._keep_time(float(np.fmin.reduce(rows[:, TIME])))
        self._stepped(rows.item(0, STEP), rows.item(0, TIME), rows.item(-1, STEP), rows.item(-1, TIME))
        self._pending_rows.append(rows)

    def ledger(self) -> GoodputLedger:
        self._account_for_steps()
        lost, useful = defaultdict(float, self._lost), float(np.sum(self._useful))
        at_work = self._state == "training" and not self._failure
        waited = 0.0 if at_work else self.now - max(self._progress_at, self._busy_until)
        self._attribute(lost, self._unattributed + self.now - self._progress_at - waited)
        detection, excess, delay = self._detection(waited), self._first_step_excess(), float(self._delays().sum())
        lost["detection"] += detection
        lost["regrouping" if self._failure else self._state] += waited - detection
        lost["compiling"] += excess
        lost["stragglers"] += delay
        named = {cause: lost[cause] for cause in CAUSES if lost[cause] > 1e-9}
        return GoodputLedger(self.now - (self.first or 0.0), useful - excess - delay, named, list(self._restarts))

    def _keep_time(self, time: float | None) -> None:
        """Moves `now` on, and never back: nodes' clocks differ, and the writer can change."""
        if time is not None and self.first is None and time >= 0:
            self.first = self._progress_at = self.now = time
        elif time is not None and time > self.now:
            self.now = time

    def _enter(self, state: str) -> None:
        self._state, self._failure, self._incident, self._ranks_ended = state, None, None, False

    def _stepped(self, first: float, first_time: float | None, last: float, last_time: float | None) -> None:
        if not self._ranks_ended:
            if (self._failure or self._incident) and first <= self._last_step:  # Nothing else says that it went back.
                self._account_for_steps()
                self._keep_time(first_time and first_time - median(self._useful[-_USUAL_STEPS:] or [0.0]))
                self._start({"step": first - 1})
            self._enter("training")
        self._keep_time(last_time)
        self._last_step = last

    def _worked_between_steps(self, cause: str, seconds: float) -> None:
        """Notes work that has just ended, and so shows that the ranks were well until now."""
        self._between_steps[cause] += seconds
        if not self._ranks_ended:
            self._busy_until = self.now

    def _note_straggler(self, incident: Record) -> None:
        counted_as_data = incident.get("kind") == "data" and not incident.get("rank")  # Steps state rank 0's wait.
        if incident.get("cause") == "straggler" and not counted_as_data:
            # A share says nothing without the step up to which it was measured.
            share = min(number(incident, "lost_share"), 1.0) if "step" in incident else 0.0
            self._stragglers.append(Straggler(number(incident, "step", self._last_step), share))

    def _delays(self) -> np.ndarray:
        """Returns the stragglers' delay in each step since the run last started or went back, but the first."""
        steps, seconds, batches = (
            np.array(each[self._checked_for_delays :]) for each in (self._steps, self._useful, self._batches)
        )
        return delays(steps, seconds, batches, self._stragglers)

    def _unexplained(self) -> float:
        return self.now - max(self._progress_at, self._saved_at, self._busy_until)

    def _account_for_steps(self) -> None:
        if not (self._pending_rows or self._pending_records):
            return
        rows = np.concatenate(self._pending_rows or [rows_of(self._pending_records)])
        self._pending_rows, self._pending_records = [], []
        seconds = self._step_seconds(rows)
        batches = _batch_sizes(rows, self._last_row)
        self._last_row = rows[-1].copy()
        for column, cause in _PARTS_OF_A_STEP.items():
            part = np.minimum(seconds, np.fmax(rows[:, column], 0))
            self._lost[cause] += float(part.sum())
            seconds -= part
        if self._ranks < self._most_ranks:
            self._lost["shrunk"] += float(seconds.sum()) * (1 - self._ranks / self._most_ranks)
            seconds *= self._ranks / self._most_ranks
        skipped = rows[:, SKIPPED] > 0
        self._lost["skipped"] += float(seconds[skipped].sum())
        steps, seconds, batches = rows[~skipped, STEP], seconds[~skipped], batches[~skipped]
        # Where the numbers go back, the record of the restart itself never reached the log.
        edges = [0, *(np.flatnonzero(steps[1:] <= steps[:-1]) + 1).tolist(), len(steps)]
        if not len(steps):
            return
        for first, end in pairwise(edges):
            if self._steps and self._steps[-1] >= steps[first]:
                redone, _ = self._undo(steps[first] - 1)
                self._lost["redone"] += redone
            self._steps.frombytes(steps[first:end].tobytes())
            self._useful.frombytes(seconds[first:end].tobytes())
            self._batches.frombytes(batches[first:end].tobytes())

    @np.errstate(all="ignore")
    def _step_seconds(self, rows: np.ndarray) -> np.ndarray:
        """Returns the seconds that each step gets. One that neither states nor implies any has all that there is."""
        passed = np.maximum.accumulate(np.fmax(rows[:, TIME] - self._progress_at, 0))
        gained, last = rows[:, TOKENS] - np.append(self._tokens, rows[:-1, TOKENS]), float(rows[-1, TOKENS])
        asked = rows[:, SECONDS]
        unstated = np.isnan(asked)
        if unstated.any():
            asked = np.where(unstated, _implied_seconds(gained / rows[:, RATE], passed), asked)
        asked = np.fmin(asked, self._unattributed + passed)
        if self._ranks_ended:
            passed = np.minimum(passed, asked.cumsum())
        balance = self._unattributed + passed - asked.cumsum()
        balance -= np.minimum(np.minimum.accumulate(balance), 0)  # No step gets time that has not passed.
        drawn = np.maximum.accumulate(np.maximum(self._unattributed + passed - balance, 0))
        self._unattributed = max(0.0, self._unattributed + float(passed[-1] - drawn[-1]))
        self._progress_at, self._tokens = min(self.now, self._progress_at + float(passed[-1])), last
        return drawn - np.append(0, drawn[:-1])

    def _start(self, record: Record) -> None:
        if self._state == "training":
            self._failure = self._failure or self._incident
        if self._failure:
            cause, _ = self._failure
        elif self._state == "training":
            cause = "unrecorded"
        else:
            cause = "new_job"
        step, waited = self._resumed_at(record), self._take_wait()
        redone, steps = self._undo(step)
        self._lost["rolled_back" if cause in ("spike", "corruption") and not self._ranks_ended else "redone"] += redone
        if self._state == "startup" and not self._failure:
            self._lost["startup"] += waited
        elif self._state == "stopped" or cause == "preempted":  # Not every log has `launch`.
            self._lost["stopped"] += waited
        else:
            loading = min(waited, number(record, "loading_seconds"))
            detection = min(waited - loading, self._detection(waited))
            parts = {"detection": detection, "regrouping": waited - loading - detection, "loading": loading}
            for name, seconds in parts.items():
                self._lost[name] += seconds
            self._restarts.append(Restart(self.now, cause, int(step), **parts, redone=redone, steps_redone=steps))
        workers = record.get("workers")
        self._ranks = len(workers) if isinstance(workers, list) and workers else self._ranks
        same_job = "loading_seconds" in record or cause not in ("unrecorded", "new_job", "preempted")
        self._most_ranks = max(self._most_ranks, self._ranks) if same_job else self._ranks
        self._enter("training")
        self._tokens, self._first_step = math.nan, len(self._useful)

    def _rollback(self, record: Record) -> None:
        loading, step = self._take_wait(), self._resumed_at(record)
        undone, steps = self._undo(step)
        self._lost["loading"] += loading
        self._lost["rolled_back"] += undone
        self._restarts.append(Restart(self.now, "rollback", int(step), 0.0, 0.0, loading, undone, steps))
        self._tokens, self._incident = math.nan, None

    def _launch(self) -> None:
        waited = self._take_wait()
        detection = self._detection(waited)
        self._lost["detection"] += detection
        self._lost["stopped"] += waited - detection
        self._enter("regrouping" if self._steps else "startup")
        self._most_ranks = 0

    def _resumed_at(self, record: Record) -> float:
        return number(record, "step", self._steps[-1] if self._steps else 0)

    def _detection(self, waited: float) -> float:
        if not self._failure:
            return 0.0
        _, noticed_at = self._failure
        return min(waited, max(0.0, noticed_at - (self.now - waited)))

    def _advance_to_now(self) -> None:
        self._unattributed += self.now - self._progress_at
        self._progress_at = self.now

    def _attribute(self, lost: defaultdict[str, float], seconds: float) -> None:
        for cause, stated in self._between_steps.items():
            part = min(seconds, stated)
            lost[cause] += part
            seconds -= part
        lost["other"] += seconds

    def _attribute_the_rest(self) -> None:
        self._attribute(self._lost, self._unattributed)
        self._unattributed, self._between_steps = 0.0, dict.fromkeys(_BETWEEN_STEPS, 0.0)

    def _take_wait(self) -> float:
        """Returns the time since the last step, or the last work after it, and attributes all before that."""
        waited = self.now - max(self._progress_at, self._busy_until)
        self._advance_to_now()
        self._unattributed = max(0.0, self._unattributed - waited)
        self._attribute_the_rest()
        return waited

    def _undo(self, step: float) -> tuple[float, int]:
        """Takes back all that came after `step`. Returns its seconds, and its steps."""
        excess, delayed = self._first_step_excess(), self._delays()
        if excess:
            self._useful[self._first_step or 0] -= excess
            self._lost["compiling"] += excess
        for at in np.flatnonzero(delayed).tolist():
            self._useful[self._checked_for_delays + 1 + at] -= delayed[at]
        self._lost["stragglers"] += float(delayed.sum())
        self._first_step, self._last_step, seconds, steps = None, step, 0.0, 0
        while self._steps and self._steps[-1] > step:
            self._steps.pop()
            self._batches.pop()
            seconds, steps = seconds + self._useful.pop(), steps + 1
        self._checked_for_delays, self._stragglers = len(self._steps), []
        return seconds, steps

    def _first_step_excess(self) -> float:
        if self._first_step is None or self._first_step >= len(self._useful):
            return 0.0
        first = self._first_step
        others = (
            self._useful[first + 1 : first + 1 + _USUAL_STEPS] or self._useful[max(0, first - _USUAL_STEPS) : first]
        )
        return max(0.0, self._useful[first] - median(others)) if others else 0.0


@np.errstate(all="ignore")
def _batch_sizes(rows: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Returns the tokens in each step, or zero where the log does not say."""
    tokens, steps = (np.diff(rows[:, column], prepend=before[column]) for column in (TOKENS, STEP))
    return np.nan_to_num(tokens / steps)


def _implied_seconds(by_rate: np.ndarray, passed: np.ndarray) -> np.ndarray:
    """Scales tokens over their rate so that the median step agrees with the clock: a rate may be a rank's own."""
    by_rate = np.where((by_rate > 0) & (by_rate < math.inf), by_rate, math.nan)
    if len(by_rate) > 3 and np.isnan(by_rate).all():
        by_rate[1:] = 1.0
    ratios = np.diff(passed, prepend=0) / by_rate
    ratios = ratios[ratios > 0]
    return by_rate * (np.quantile(ratios, 0.5, method="lower") if len(ratios) >= 3 else 1.0)
