"""The one decision on whether a step counts: applied, computed again, skipped, or given up with the steps before it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from phalanx.checkpoint.history import TrainingHistory
from phalanx.checkpoint.metadata import CheckpointMetadata
from phalanx.checkpoint.rollbacks import Rollback, RollbackRequired
from phalanx.errors import CorruptState
from phalanx.health.spikes import SpikeDetector, SpikeDetectorState
from phalanx.runtime.process.rank import RankContext
from phalanx.storage.files import checksum
from phalanx.train.engine import Engine
from phalanx.train.guards.corruption import CorruptionFinding, SdcChecker
from phalanx.train.guards.host_metrics import HostMetrics, Votes, read_metrics
from phalanx.train.guards.spikes import MOST_ROLLBACKS, SpikePolicy
from phalanx.train.prefetch import PreparedStep
from phalanx.train.progress import Progress

WATCHFUL_STEPS = 1000
"""After a corruption every exchange is checksummed for this long, which tells apart the ranks of one layer."""


@dataclass(frozen=True)
class StepOutcome:
    host_metrics: HostMetrics
    applied: bool
    audit_seconds: float


class NoBatch(Exception):
    """Some rank could not read its batch. Nothing has changed, and the step can be taken again."""


class Guard:
    """It decides from figures that are the same on every rank, so all ranks act together."""

    def __init__(self, engine: Engine, rank_context: RankContext) -> None:
        self._engine, self._rank_context, self._report = engine, rank_context, rank_context.report
        self._settings = engine.job.run.guard
        self._sdc_checker = SdcChecker(engine, rank_context)
        self._watchful_until = 0
        self._notices: set[str] = set()
        self.resume(0, None, [])
        if finding := self._sdc_checker.try_sums():
            self._answer(finding, 0)

    def resume(
        self,
        step: int,
        saved: CheckpointMetadata | None,
        rollbacks: Sequence[Rollback],
        history: TrainingHistory | None = None,
    ) -> None:
        self._spike_detector, self.rollbacks = SpikeDetector(saved.trend if saved else None), rollbacks
        self._spikes = SpikePolicy(
            self._engine, self._sdc_checker, self._rank_context, self._spike_detector, rollbacks, history
        )
        # A rescued state was never inspected, yet a rollback must not cross a change that was made there.
        sound_step = saved.sound_step if saved and saved.sound_step is not None else step
        self.sound_step: int = max(sound_step, self._spikes.changed_at)
        """The last after which every device and every copy of the weights passed inspection."""

    def spike_detector_state(self) -> SpikeDetectorState:
        return self._spike_detector.state()

    def take(self, step: PreparedStep, lr: float, votes: Votes) -> StepOutcome:
        sdc_checker, number, every = self._sdc_checker, step.after.step, self._settings.audit_every
        if sdc_checker.faults:
            sdc_checker.faults.begin_step(step.before)
        if step.follows_skip and self._settings.reset_moments:
            self._engine.state.reset_moments()
        blend = [(cursor.fingerprint, cursor.weight) for cursor in step.before.position.cursors]
        regime = f"{step.batch.sequences} {step.batch.nominal_tokens} {checksum(repr(blend).encode())}"
        self._spike_detector.enter(regime, lr, step.before.step)

        due = every > 0 and number % every == 0
        computed = sdc_checker.compute(step.batch, thorough=due or number <= self._watchful_until)
        host_metrics = read_metrics(computed, votes)
        if host_metrics.votes.no_batch:
            for shard in self._engine.shards:
                shard.drop_grad()
            raise NoBatch
        anomaly, audit_seconds = (
            self._spike_detector.judge(host_metrics.loss, host_metrics.grad_norm, step.batch.tokens),
            0.0,
        )
        suspicious = bool(anomaly) or host_metrics.enormous
        if sdc_checker.checksums and (due or suspicious):
            began = time.monotonic()
            computed, findings = sdc_checker.audit(step.batch, computed, step.batch_of if suspicious else None)
            for finding in findings:
                self._answer(finding, number)
            self.inspect(step.before, number)
            host_metrics = read_metrics(computed, votes)
            anomaly = self._spike_detector.judge(host_metrics.loss, host_metrics.grad_norm, step.batch.tokens)
            audit_seconds = time.monotonic() - began

        outlier = anomaly if anomaly and anomaly.outlier else None
        self._spike_detector.outliers = self._spike_detector.outliers + 1 if outlier else 0
        applied = not outlier or self._spikes.lets_through(outlier, step)
        if applied:
            self._engine.apply(computed.device_metrics, lr)
            self._spike_detector.learn(host_metrics.loss, host_metrics.grad_norm)
            self._spikes.note_applied(step.batch)
        for shard in () if applied else self._engine.shards:
            shard.drop_grad()
        if outlier and self._settings.reset_moments:
            self._engine.state.reset_moments()
        return StepOutcome(host_metrics, applied, audit_seconds)

    def inspect(self, progress: Progress, during: int | None = None) -> None:
        """Before each checkpoint too, so that the newest is always a sound one to go back to."""
        if self._settings.checksums and (finding := self._sdc_checker.inspect()):
            self._answer(finding, during or progress.step)
        self.sound_step = progress.step

    def _answer(self, finding: CorruptionFinding, step: int) -> None:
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
            self._sdc_checker.checksums = False
            self._report("incident", **incident, action="stopped auditing, since the kernels do not repeat their bits")
        elif finding.kind == "replicas" and self._spikes.attempts("replicas", step) >= MOST_ROLLBACKS:
            raise CorruptState(
                f"{incident['evidence']} That is so after {MOST_ROLLBACKS} rollbacks. Run `phalanx doctor`."
            )
        else:
            raise RollbackRequired(Rollback(cause=finding.kind, found_at=step, sound_step=self.sound_step), incident)
