"""What a step that is out of line leads to: a skipped update, a rollback past its data, or an end to the run."""

from collections.abc import Sequence
from typing import Any

from phalanx.checkpoint.history import TrainingHistory
from phalanx.checkpoint.rollbacks import SETTINGS, Rollback, RollbackRequired, offset_before
from phalanx.errors import RunError
from phalanx.health.spikes import LASTING_STEPS, Anomaly, SpikeDetector
from phalanx.runtime.process.rank import RankContext
from phalanx.spec.config.changes import LENGTH_KEYS
from phalanx.train.batch import Batch
from phalanx.train.engine import Engine
from phalanx.train.guards.corruption import SdcChecker
from phalanx.train.guards.host_metrics import Votes, read_metrics
from phalanx.train.prefetch import PreparedStep

MOST_ROLLBACKS = 3
"""Without getting past the place."""
MOST_SKIPS_IN_A_ROW = 10


class SpikePolicy:
    """It lasts from one restored state to the next."""

    def __init__(
        self,
        engine: Engine,
        sdc_checker: SdcChecker,
        rank_context: RankContext,
        spike_detector: SpikeDetector,
        rollbacks: Sequence[Rollback],
        history: TrainingHistory | None,
    ) -> None:
        self._engine, self._sdc_checker, self._report = engine, sdc_checker, rank_context.report
        self._settings = engine.job.run.guard
        self.spike_detector, self.rollbacks = spike_detector, rollbacks
        self.changed_at, self._changes = (history.last_change, history.changes) if history else (0, ())
        self.last_applied: Batch | None = None

    def lets_through(self, anomaly: Anomaly, step: PreparedStep) -> bool:
        """Whether an outlier is applied all the same."""
        mode, in_a_row, evidence, after = (
            self._settings.spikes,
            self.spike_detector.outliers,
            anomaly.evidence,
            step.after,
        )
        if not anomaly.finite and self._engine.fixed_point:
            evidence += ", or too large to sum exactly"
        incident = {"cause": "spike", "step": after.step, "evidence": evidence}
        lasting, attempts = in_a_row >= LASTING_STEPS, self.attempts("spike", after.step)
        may_be_the_settings = after.step - self.changed_at <= self._settings.rollback_steps << MOST_ROLLBACKS
        if mode == "auto" and lasting and anomaly.grave:
            spike = incident | {"evidence": f"{in_a_row} steps in a row were out of line; in the last, {evidence}"}
            if attempts < MOST_ROLLBACKS:
                rollback = self._past_the_spike(step, in_a_row, attempts)
                if rollback.sound_step == self.changed_at and self._new_settings_spoilt_the_weights():
                    raise self._blame_the_settings(spike, rollback.sound_step)
                raise RollbackRequired(rollback, spike)
            if may_be_the_settings and self._changes:
                raise self._blame_the_settings(spike, self._furthest_rollback(after.step))
        if anomaly.finite and mode == "report":
            if in_a_row == 1:
                self._report("incident", **incident, action="applied the update, as guard.spikes is report")
            return True
        if anomaly.finite and (in_a_row >= MOST_SKIPS_IN_A_ROW or (lasting and not anomaly.grave)):
            self._report("incident", **incident, action="applied the update, and took these figures as the new usual")
            self.spike_detector.forget()
            return True
        self._report("incident", **incident, action="skipped the update")
        if in_a_row >= MOST_SKIPS_IN_A_ROW:
            diverged = f"{in_a_row} steps up to step {after.step} were skipped, and in the last {evidence}"
            if may_be_the_settings and attempts:
                raise self._blame_the_settings(incident | {"evidence": diverged}, self._furthest_rollback(after.step))
            raise RunError(
                f"The run has diverged: {diverged}. {self._advice(may_be_the_settings)} To go on from before the "
                f"damage, first move away the checkpoints from step {after.step - in_a_row} on."
            )
        return False

    def _new_settings_spoilt_the_weights(self) -> bool:
        """If a batch that was ordinary a few steps ago is now out of line too, the fault is not in the spike's data.

        A run that was only made longer gets the benefit of the doubt, and its rollbacks.
        """
        if self.last_applied is None or all(change.key in LENGTH_KEYS for change in self._changes):
            return False
        loss = read_metrics(self._sdc_checker.compute(self.last_applied, thorough=False), Votes()).loss
        anomaly = self.spike_detector.judge(loss, 0.0, self.last_applied.tokens)
        return bool(anomaly and anomaly.outlier)

    def _blame_the_settings(self, incident: dict[str, Any], sound_step: int) -> RollbackRequired:
        step = incident["step"]
        message = (
            f"The run has diverged at step {step}: {incident['evidence']}. It has given up the steps after "
            f"{sound_step}, and skips no data for this. {self._advice(True)}"
        )
        return RollbackRequired(Rollback(cause=SETTINGS, found_at=step, sound_step=sound_step), incident, message)

    def _advice(self, may_be_the_settings: bool) -> str:
        if not (may_be_the_settings and self._changes):
            return "Lower optimizer.lr, or check the data."
        changes = "; ".join(map(str, self._changes))
        return (
            f"That follows the changes at step {self.changed_at}: {changes}. Undo or soften them and run the command "
            "again, or set guard.spikes=report to train through the spike."
        )

    def _past_the_spike(self, step: PreparedStep, in_a_row: int, attempts: int) -> Rollback:
        """PaLM's cure. Each further attempt goes twice as far back and skips twice as much."""
        settings, after, batch_tokens = self._settings, step.after, step.after.tokens - step.before.tokens
        sound_step = max(
            self.spike_detector.since, self.changed_at, after.step - in_a_row - (settings.rollback_steps << attempts)
        )
        back = (after.step - sound_step) * batch_tokens
        start = offset_before(after.offset, back, self.rollbacks)
        stop = after.offset + max(0, (settings.skip_batches << attempts) * batch_tokens - back)
        return Rollback(cause="spike", found_at=after.step, sound_step=sound_step, skip_from=start, skip_to=stop)

    def attempts(self, cause: str, step: int) -> int:
        """How many rollbacks for this cause have not got the run past this place."""
        return len(self._rollbacks_near(cause, step))

    def _furthest_rollback(self, step: int) -> int:
        return min(entry.sound_step for entry in self._rollbacks_near("spike", step))

    def _rollbacks_near(self, cause: str, step: int) -> list[Rollback]:
        """Those made for this place in the run, under the present settings."""
        near = step - self._settings.rollback_steps - 2 * MOST_SKIPS_IN_A_ROW
        return [
            entry
            for entry in self.rollbacks
            if entry.cause == cause and entry.found_at >= near and entry.sound_step >= self.changed_at
        ]
