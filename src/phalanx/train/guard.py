"""The one decision on whether a step counts: applied, computed again, skipped, or given up with the steps before it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phalanx.errors import UnsoundState
from phalanx.fleet.seat import Seat
from phalanx.health.spikes import Trend
from phalanx.store.format import checksum
from phalanx.store.history import History
from phalanx.store.rollbacks import Rollback, Setback
from phalanx.train.audit import Auditor, Finding
from phalanx.train.engine import Engine
from phalanx.train.prefetch import Step
from phalanx.train.progress import Progress
from phalanx.train.readout import Readout, Votes, read_out
from phalanx.train.spike_policy import MOST_ROLLBACKS, SpikePolicy

WATCHFUL_STEPS = 1000
"""After a corruption every exchange is checksummed for this long, which tells apart the ranks of one layer."""


@dataclass(frozen=True)
class Outcome:
    readout: Readout
    applied: bool
    audit_seconds: float


class NoBatch(Exception):
    """Some rank could not read its batch. Nothing has changed, and the step can be taken again."""


class Guard:
    """It decides from figures that are the same on every rank, so all ranks act together."""

    def __init__(self, engine: Engine, seat: Seat) -> None:
        self._engine, self._seat, self._report = engine, seat, seat.report
        self._settings = engine.job.run.guard
        self._auditor = Auditor(engine, seat)
        self._watchful_until = 0
        self._notices: set[str] = set()
        self.resume(0, {}, [])
        if finding := self._auditor.try_sums():
            self._answer(finding, 0)

    def resume(
        self, step: int, meta: dict[str, Any], rollbacks: Sequence[Rollback], history: History | None = None
    ) -> None:
        self._trend, self.rollbacks = Trend(meta.get("trend")), rollbacks
        self._spikes = SpikePolicy(self._engine, self._auditor, self._seat, self._trend, rollbacks, history)
        # A rescued state was never inspected, yet a rollback must not cross a change that was made there.
        self._sound_step: int = max(meta.get("sound_step", step), self._spikes.changed_at)
        """The last after which every device and every copy of the weights passed inspection."""

    def to_meta(self) -> dict[str, Any]:
        return {"trend": self._trend.to_json(), "rollbacks": len(self.rollbacks), "sound_step": self._sound_step}

    def take(self, step: Step, lr: float, votes: Votes) -> Outcome:
        auditor, number, every = self._auditor, step.after.step, self._settings.audit_every
        if auditor.faults:
            auditor.faults.begin_step(step.before)
        if step.follows_skip and self._settings.reset_moments:
            self._engine.state.reset_moments()
        blend = [(cursor.fingerprint, cursor.weight) for cursor in step.before.position.cursors]
        regime = f"{step.batch.sequences} {step.batch.tokens} {checksum(repr(blend).encode())}"
        self._trend.enter(regime, lr, step.before.step)

        due = every > 0 and number % every == 0
        computed = auditor.compute(step.batch, thorough=due or number <= self._watchful_until)
        readout = read_out(computed, votes)
        if readout.votes.no_batch:
            for shard in self._engine.shards:
                shard.drop_grad()
            raise NoBatch
        concern, audit_seconds = self._trend.judge(readout.loss, readout.grad_norm, step.batch.tokens), 0.0
        suspicious = bool(concern) or readout.enormous
        if auditor.checksums and (due or suspicious):
            began = time.monotonic()
            computed, findings = auditor.repeat(step.batch, computed, step.batch_of if suspicious else None)
            for finding in findings:
                self._answer(finding, number)
            self.inspect(step.before, number)
            readout = read_out(computed, votes)
            concern = self._trend.judge(readout.loss, readout.grad_norm, step.batch.tokens)
            audit_seconds = time.monotonic() - began

        outlier = concern if concern and concern.outlier else None
        self._trend.outliers = self._trend.outliers + 1 if outlier else 0
        applied = not outlier or self._spikes.lets_through(outlier, step)
        if applied:
            self._engine.apply(computed.measures, lr)
            self._trend.learn(readout.loss, readout.grad_norm)
            self._spikes.last_applied = step.batch
        for shard in () if applied else self._engine.shards:
            shard.drop_grad()
        if outlier and self._settings.reset_moments:
            self._engine.state.reset_moments()
        return Outcome(readout, applied, audit_seconds)

    def inspect(self, progress: Progress, during: int | None = None) -> None:
        """Before each checkpoint too, so that the newest is always a sound one to go back to."""
        if self._settings.checksums and (finding := self._auditor.inspect()):
            self._answer(finding, during or progress.step)
        self._sound_step = progress.step

    def _answer(self, finding: Finding, step: int) -> None:
        if finding.kind == "sums":
            if finding.evidence not in self._notices:
                self._notices.add(finding.evidence)
                self._report("notice", text=finding.evidence)
            return
        ranks = finding.ranks
        who = f"Rank {ranks[0]}" if len(ranks) == 1 else f"Ranks {', '.join(map(str, ranks[:8]))}"
        incident = {"cause": "corruption", "kind": finding.kind, "step": step}
        incident["evidence"] = f"{who}: {finding.evidence}." if ranks else f"{finding.evidence.capitalize()}."
        incident |= {"rank": ranks[0]} if len(ranks) == 1 or finding.kind == "persistent" else {}
        incident |= {} if finding.layer is None else {"layer": finding.layer}
        if finding.kind == "transient":
            self._watchful_until = step + WATCHFUL_STEPS
            self._report("incident", **incident, action="redid the step")
        elif finding.kind == "unrepeatable":
            self._auditor.checksums = False
            self._report("incident", **incident, action="stopped auditing, since the kernels do not repeat their bits")
        elif finding.kind == "replicas" and self._spikes.attempts("replicas", step) >= MOST_ROLLBACKS:
            raise UnsoundState(
                f"{incident['evidence']} That is so after {MOST_ROLLBACKS} rollbacks. Run `phalanx doctor`."
            )
        else:
            raise Setback(Rollback(cause=finding.kind, found_at=step, sound_step=self._sound_step), incident)
