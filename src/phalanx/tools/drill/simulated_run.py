"""Simulates one generation's ranks on a virtual clock. Their steps follow from a formula, so that quiet days cost
nothing.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from phalanx.runtime.protocol import Event
from phalanx.spec.job import Job
from phalanx.tools.drill.costs import Costs

SINGLE_STEPS = 10
"""This many steps at either end of a stretch have a record each. The goodput ledger learns the usual step from them."""


@dataclass(frozen=True)
class Intervals:
    """How many steps apart the periodic work is. 0 is never."""

    audit: int
    snapshot: int
    save: int
    log_save: int
    """Holds the interval between logged saves, a multiple of `save`. The saves between are logged as one."""


@dataclass(frozen=True)
class _Seconds:
    work: float
    audits: float
    snapshots: float

    @property
    def total(self) -> float:
        return sum((self.work, self.audits, self.snapshots))


class SimulatedRun:
    """Says which step the ranks have reached at any time, and writes the events that they would have sent."""

    def __init__(self, job: Job, costs: Costs, intervals: Intervals, share: float, step: int, now: float) -> None:
        """Starts the ranks from `step`, on `share` of the job's nodes."""
        self.first = self.step = step
        self.began, self._origin = now, now + costs.trace_seconds
        self._job, self._costs, self._intervals = job, costs, intervals
        self.step_seconds = costs.step_seconds / share
        self._logged_save = step

    def pause(self, seconds: float) -> None:
        self._origin += seconds

    def end_of(self, step: int) -> float:
        """Returns when this step ends, before the save that may follow it."""
        saves = _multiples(self._intervals.save, self.first, step - 1)
        return self._origin + self._time_between(self.first, step).total + saves * self._costs.stall_seconds

    def step_at(self, now: float) -> int:
        most = self.first + max(0, int((now - self._origin) / self.step_seconds)) + 1
        return self.first + bisect_right(range(self.first + 1, most + 1), now, key=self.end_of)

    def next_save(self) -> int:
        return (self.step // self._intervals.save + 1) * self._intervals.save

    def saved_at(self, now: float) -> int | None:
        """Returns the step of the newest checkpoint that these ranks have completed."""
        step = self.step_at(now - self._costs.stall_seconds - self._costs.write_seconds)
        step = min(step, self.step)
        return step - step % self._intervals.save if _multiples(self._intervals.save, self.first, step) else None

    def snapshot_at(self, now: float) -> int | None:
        """Returns the step of the newest snapshot that the partners have too. The first is of the restored state."""
        copied, every = now - self._costs.copy_seconds, self._intervals.snapshot
        if not every or copied < self.began:
            return None
        step = min(self.step_at(copied), self.step)
        return max(self.first, step - step % every)

    def advance(self, now: float) -> Iterator[Event]:
        """Yields the events of the steps up to `now`.

        One `step` record may stand for many steps, but none spans a state that the run could go back to.
        """
        intervals, before, last = self._intervals, self.step, max(self.step, self.step_at(now))
        self.step = last
        saved = self.saved_at(now) or self.first
        cuts = {*range(self.first, self.first + SINGLE_STEPS + 1), *range(last - SINGLE_STEPS, last + 1)}
        cuts |= {*range(before - before % intervals.log_save, last, intervals.log_save)}
        cuts |= {*range(saved - saved % intervals.save, last, intervals.save)}
        if intervals.snapshot:
            copied = self.snapshot_at(now) or self.first
            cuts |= {*range(copied - copied % intervals.snapshot, last, intervals.snapshot)}
        for step in sorted(cut for cut in cuts if before < cut <= last):
            yield "step", self._record(before, step)
            if step % intervals.save == 0 and (step >= saved or step % intervals.log_save == 0):
                saves, self._logged_save = _multiples(intervals.save, self._logged_save, step), step
                if step <= saved:
                    yield "checkpoint", self.checkpoint(step, self.end_of(step), saves)
            before = step

    def checkpoint(self, step: int, time: float, saves: int = 1) -> dict[str, Any]:
        fields = {
            "time": time,
            "step": step,
            "path": "simulated",
            "seconds": self._costs.write_seconds,
            "stall_seconds": saves * self._costs.stall_seconds,
        }
        if saves > 1:
            fields["saves"] = saves
        return fields

    def _time_between(self, after: int, step: int) -> _Seconds:
        return _Seconds(
            work=(step - after) * self.step_seconds,
            audits=_multiples(self._intervals.audit, after, step) * self.step_seconds,
            snapshots=_multiples(self._intervals.snapshot, after, step) * self._costs.snapshot_seconds,
        )

    def _record(self, after: int, step: int) -> dict[str, Any]:
        spent, timeline = self._time_between(after, step), self._job.timeline
        seconds = spent.work + spent.audits + spent.snapshots
        if after == self.first:
            seconds += self._costs.trace_seconds
        tokens = timeline.tokens_after(step)
        fields = {
            "time": self.end_of(step),
            "step": step,
            "loss": None,
            "lr": None,
            "tokens": tokens,
            "tokens_per_s": (tokens - timeline.tokens_after(after)) / seconds,
            "seconds": seconds,
        }
        if step - after > 1:
            fields["steps"] = step - after
        if spent.audits:
            fields["audit_seconds"] = spent.audits
        if spent.snapshots:
            fields["snapshot_seconds"] = spent.snapshots
        return fields


def _multiples(every: int, after: int, step: int) -> int:
    """Counts the multiples of `every` above `after`, up to `step`."""
    return max(0, step // every - after // every) if every else 0
