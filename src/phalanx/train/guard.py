"""The one decision on whether a step counts: applied, computed again, skipped, or given up with the steps before it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phalanx.errors import RunError, UnsoundState
from phalanx.fleet.seat import Seat
from phalanx.health.spikes import LASTING_STEPS, Concern, Trend
from phalanx.spec.changes import LENGTH_KEYS
from phalanx.store.format import checksum
from phalanx.store.history import History
from phalanx.store.rollbacks import SETTINGS, Rollback, offset_before
from phalanx.train.audit import Auditor, Finding
from phalanx.train.batch import Batch
from phalanx.train.engine import Engine
from phalanx.train.prefetch import Step
from phalanx.train.progress import Progress
from phalanx.train.readout import Readout, Votes, read_out

MOST_ROLLBACKS = 3
"""Without getting past the place."""
MOST_SKIPS_IN_A_ROW = 10
WATCHFUL_STEPS = 1000
"""After a corruption every exchange is checksummed for this long, which tells apart the ranks of one layer."""


@dataclass(frozen=True)
class Outcome:
    readout: Readout
    applied: bool
    audit_seconds: float


class Setback(Exception):
    """The state cannot be trusted. The loop enters `rollback` in the ledger and goes back."""

    def __init__(self, rollback: Rollback, incident: dict[str, Any], ends_with: str | None = None) -> None:
        """With `ends_with`, the run goes back and then ends with that message."""
        self.rollback, self.incident, self.ends_with = rollback, incident, ends_with


class NoBatch(Exception):
    """Some rank could not read its batch. Nothing has changed, and the step can be taken again."""


class Guard:
    """It decides from figures that are the same on every rank, so all ranks act together."""

    def __init__(self, engine: Engine, seat: Seat) -> None:
        self._engine, self._job, self._report = engine, engine.job, seat.report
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
        self._changed_at, self._changes = (history.last_change, history.changes) if history else (0, ())
        self._last_applied: Batch | None = None
        self._trend, self.rollbacks = Trend(meta.get("trend")), rollbacks
        self._sound_step: int = meta.get("sound_step", step)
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
        applied = not outlier or self._lets_through(outlier, step)
        if applied:
            self._engine.apply(computed.measures, lr)
            self._trend.learn(readout.loss, readout.grad_norm)
            self._last_applied = step.batch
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
        elif finding.kind == "replicas" and self._attempts("replicas", step) >= MOST_ROLLBACKS:
            raise UnsoundState(
                f"{incident['evidence']} That is so after {MOST_ROLLBACKS} rollbacks. Run `phalanx doctor`."
            )
        else:
            raise Setback(Rollback(cause=finding.kind, found_at=step, sound_step=self._sound_step), incident)

    def _lets_through(self, concern: Concern, step: Step) -> bool:
        """Whether an outlier is applied all the same."""
        mode, in_a_row, evidence, after = self._settings.spikes, self._trend.outliers, concern.evidence, step.after
        if not concern.finite and self._engine.grid:
            evidence += ", or too large to sum exactly"
        incident = {"cause": "spike", "step": after.step, "evidence": evidence}
        lasting, attempts = in_a_row >= LASTING_STEPS, self._attempts("spike", after.step)
        may_be_the_settings = after.step - self._changed_at <= self._settings.rollback_steps << MOST_ROLLBACKS
        if mode == "auto" and lasting and concern.grave:
            spike = incident | {"evidence": f"{in_a_row} steps in a row were out of line; in the last, {evidence}"}
            if attempts < MOST_ROLLBACKS:
                rollback = self._past_the_spike(step, in_a_row, attempts)
                if rollback.sound_step == self._changed_at and self._new_settings_spoilt_the_weights():
                    raise self._blame_the_settings(spike, rollback.sound_step)
                raise Setback(rollback, spike)
            if may_be_the_settings and self._changes:
                raise self._blame_the_settings(spike, self._furthest_rollback(after.step))
        if concern.finite and mode == "report":
            if in_a_row == 1:
                self._report("incident", **incident, action="applied the update, as guard.spikes is report")
            return True
        if concern.finite and (in_a_row >= MOST_SKIPS_IN_A_ROW or (lasting and not concern.grave)):
            self._report("incident", **incident, action="applied the update, and took these figures as the new usual")
            self._trend.forget()
            return True
        self._report("incident", **incident, action="skipped the update")
        if in_a_row >= MOST_SKIPS_IN_A_ROW:
            diverged = f"{in_a_row} steps up to step {after.step} were skipped, and in the last {evidence}"
            if may_be_the_settings and attempts:
                raise self._blame_the_settings(incident | {"evidence": diverged}, self._furthest_rollback(after.step))
            raise RunError(f"The run has diverged: {diverged}. {self._advice(may_be_the_settings)}")
        return False

    def _new_settings_spoilt_the_weights(self) -> bool:
        """If a batch that was ordinary a few steps ago is now out of line too, the fault is not in the spike's data.

        A run that was only made longer gets the benefit of the doubt, and its rollbacks.
        """
        if self._last_applied is None or all(change.key in LENGTH_KEYS for change in self._changes):
            return False
        loss = read_out(self._auditor.compute(self._last_applied, thorough=False), Votes()).loss
        concern = self._trend.judge(loss, 0.0, self._last_applied.tokens)
        return bool(concern and concern.outlier)

    def _blame_the_settings(self, incident: dict[str, Any], sound_step: int) -> Setback:
        step = incident["step"]
        message = (
            f"The run has diverged at step {step}: {incident['evidence']}. It has given up the steps after "
            f"{sound_step}, and skips no data for this. {self._advice(True)}"
        )
        return Setback(Rollback(cause=SETTINGS, found_at=step, sound_step=sound_step), incident, message)

    def _advice(self, may_be_the_settings: bool) -> str:
        if not (may_be_the_settings and self._changes):
            return "Lower optimizer.lr, or check the data."
        changes = "; ".join(map(str, self._changes))
        return (
            f"That follows the changes at step {self._changed_at}: {changes}. Undo or soften them and run the command "
            "again, or set guard.spikes=report to train through the spike."
        )

    def _past_the_spike(self, step: Step, in_a_row: int, attempts: int) -> Rollback:
        """PaLM's cure. Each further attempt goes twice as far back and skips twice as much."""
        settings, after, batch_tokens = self._settings, step.after, step.after.tokens - step.before.tokens
        sound_step = max(
            self._trend.since, self._changed_at, after.step - in_a_row - (settings.rollback_steps << attempts)
        )
        back = (after.step - sound_step) * batch_tokens
        start = offset_before(after.offset, back, self.rollbacks)
        stop = after.offset + max(0, (settings.skip_batches << attempts) * batch_tokens - back)
        return Rollback(cause="spike", found_at=after.step, sound_step=sound_step, skip_from=start, skip_to=stop)

    def _attempts(self, cause: str, step: int) -> int:
        return len(self._rollbacks_near(cause, step))

    def _furthest_rollback(self, step: int) -> int:
        return min(entry.sound_step for entry in self._rollbacks_near("spike", step))

    def _rollbacks_near(self, cause: str, step: int) -> list[Rollback]:
        """Those made for this place in the run, under the present settings."""
        near = step - self._settings.rollback_steps - 2 * MOST_SKIPS_IN_A_ROW
        return [
            entry
            for entry in self.rollbacks
            if entry.cause == cause and entry.found_at >= near and entry.sound_step >= self._changed_at
        ]
