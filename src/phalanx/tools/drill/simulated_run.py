"""One generation's ranks on a virtual clock. Their steps follow from a formula, so that quiet days cost nothing."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from phalanx.spec.job import Job
from phalanx.tools.drill.costs import Costs

Event = tuple[str, dict[str, Any]]
SINGLE_STEPS = 10
"""So many have a record each, at either end of a stretch. The ledger learns the usual step from them."""


@dataclass(frozen=True)
class Intervals:
    """Every so many steps. 0 is never."""

    audit: int
    snapshot: int
    save: int
    log_save: int
    """A multiple of `save`. The saves between are logged as one."""


class SimulatedRun:
    def __init__(self, job: Job, costs: Costs, intervals: Intervals, share: float, step: int, now: float) -> None:
        """They go on from `step`, on `share` of the job's nodes."""
        self.first = self.step = step
        self.began, self._origin = now, now + costs.trace_seconds
        self._job, self._costs, self._intervals = job, costs, intervals
        self.step_seconds = costs.step_seconds / share
        self._logged_save = step

    def pause(self, seconds: float) -> None:
        self._origin += seconds

    def end_of(self, step: int) -> float:
        """Before the save that may follow it."""
        saves = _multiples(self._intervals.save, self.first, step - 1)
        return self._origin + sum(self._parts(self.first, step)) + saves * self._costs.stall_seconds

    def step_at(self, now: float) -> int:
        most = self.first + max(0, int((now - self._origin) / self.step_seconds)) + 1
        return self.first + bisect_right(range(self.first + 1, most + 1), now, key=self.end_of)

    def next_save(self) -> int:
        return (self.step // self._intervals.save + 1) * self._intervals.save

    def saved_at(self, now: float) -> int | None:
        """The newest of their checkpoints that is whole."""
        step = self.step_at(now - self._costs.stall_seconds - self._costs.write_seconds)
        step = min(step, self.step)
        return step - step % self._intervals.save if _multiples(self._intervals.save, self.first, step) else None

    def snapshot_at(self, now: float) -> int | None:
        """The newest that is whole on the partner nodes too. The first is of the state that they restored."""
        copied, every = now - self._costs.copy_seconds, self._intervals.snapshot
        if not every or copied < self.began:
            return None
        step = min(self.step_at(copied), self.step)
        return max(self.first, step - step % every)

    def advance(self, now: float) -> Iterator[Event]:
        """One `step` record may stand for many steps, but none spans a state that the run could go back to."""
        intervals, before, last = self._intervals, self.step, max(self.step, self.step_at(now))
        self.step = last
        saved = self.saved_at(now) or self.first
        cuts = {*range(self.first, self.first + SINGLE_STEPS + 1), *range(last - SINGLE_STEPS, last + 1)}
        cuts |= {*range(before - before % intervals.log_save, last, intervals.log_save)}
        cuts |= {*range(saved - saved % intervals.save, last, intervals.save)}
        if intervals.snapshot:
            held = self.snapshot_at(now) or self.first
            cuts |= {*range(held - held % intervals.snapshot, last, intervals.snapshot)}
        for step in sorted(cut for cut in cuts if before < cut <= last):
            yield "step", self._record(before, step)
            if step % intervals.save == 0 and (step >= saved or step % intervals.log_save == 0):
                saves, self._logged_save = _multiples(intervals.save, self._logged_save, step), step
                if step <= saved:
                    yield "checkpoint", self.checkpoint(step, self.end_of(step), saves)
            before = step

    def checkpoint(self, step: int, time: float, saves: int = 1) -> dict[str, Any]:
        costs = self._costs
        fields = {"time": time, "step": step, "path": "simulated", "seconds": costs.write_seconds}
        return fields | {"stall_seconds": saves * costs.stall_seconds} | ({"saves": saves} if saves > 1 else {})

    def _parts(self, after: int, step: int) -> tuple[float, float, float]:
        audits, snapshots = (
            _multiples(every, after, step) for every in (self._intervals.audit, self._intervals.snapshot)
        )
        return (step - after) * self.step_seconds, audits * self.step_seconds, snapshots * self._costs.snapshot_seconds

    def _record(self, after: int, step: int) -> dict[str, Any]:
        work, audits, snapshots = self._parts(after, step)
        seconds = work + audits + snapshots + self._costs.trace_seconds * (after == self.first)
        tokens, timeline = self._job.timeline.tokens_after(step), self._job.timeline
        rate = (tokens - timeline.tokens_after(after)) / seconds
        fields = {"time": self.end_of(step), "step": step, "loss": None, "lr": None, "tokens": tokens}
        parts = {"steps": (step - after) * (step - after > 1), "audit_seconds": audits, "snapshot_seconds": snapshots}
        return fields | {"tokens_per_s": rate, "seconds": seconds} | {key: part for key, part in parts.items() if part}


def _multiples(every: int, after: int, step: int) -> int:
    return max(0, step // every - after // every) if every else 0
