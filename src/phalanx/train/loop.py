"""The training loop: steps, and between them evaluation, snapshots and checkpoints."""

import gc
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import torch.distributed as dist

from phalanx.checkpoint.metadata import CheckpointMetadata, SnapshotMetadata
from phalanx.checkpoint.rollbacks import SETTINGS, RollbackRequired
from phalanx.checkpoint.snapshots import SnapshotManager
from phalanx.data.corpus import Corpus
from phalanx.errors import BadDevice, CorruptState, InputError, RunError
from phalanx.health.timeouts import STORAGE_SECONDS, HangTimeout
from phalanx.runtime.process.failures import failure_of
from phalanx.runtime.process.flight_recorder import FlightRecorder
from phalanx.runtime.process.host_memory import trim_heap
from phalanx.runtime.process.rank import RankContext
from phalanx.runtime.protocol import OUT_OF_MEMORY
from phalanx.spec.model.shape import shape_to_json
from phalanx.train.checkpoint_manager import CheckpointManager
from phalanx.train.engine import Engine
from phalanx.train.evaluate import Evaluator
from phalanx.train.guards.guard import Guard, NoBatch
from phalanx.train.guards.host_metrics import Votes
from phalanx.train.hooks.metrics import MetricsLogger
from phalanx.train.hooks.power_smoothing import PowerSmoother
from phalanx.train.interruptions import Interruptions, Stopped, all_ranks_failed
from phalanx.train.optim.schedule import Schedule
from phalanx.train.prefetch import PreparedStep, prefetched_steps
from phalanx.train.progress import Progress
from phalanx.train.restore import RestoredState, continue_history, enter_rollback, restore

SNAPSHOT_WAIT_SECONDS = 10.0
SLOWEST_COPY_RATE = 1e9
"""Bytes a second. An update that waits for a copy of the state at this rate does not count as a hang."""


class Loop:
    progress: Progress
    schedule: Schedule
    _eval_pending: bool
    _spared: bool
    """Whether retention keeps this step's checkpoint, as one of the anneal's."""

    def __init__(
        self,
        engine: Engine,
        corpus: Corpus,
        restored: RestoredState,
        rank_context: RankContext,
        store: dist.Store,
        recorder: FlightRecorder,
        snapshots: SnapshotManager | None,
    ) -> None:
        self.engine, self.job, self.corpus, self.rank_context = engine, engine.job, corpus, rank_context
        self.store, self.recorder, self.snapshots = store, recorder, snapshots
        self.checkpoint_manager = CheckpointManager(
            engine, rank_context, store, recorder, restored.extras, snapshots is not None
        )
        fixed = self.job.run.guard.hang_seconds
        self.hang_timeout = HangTimeout(None if fixed == "auto" else fixed, restored.extras.longest_micro_batch_seconds)
        self.guard = Guard(engine, rank_context)
        self.metrics_logger = MetricsLogger(engine, rank_context, recorder)
        self.power_smoother = PowerSmoother(self.job.run, rank_context, engine.mesh.device, recorder)
        self.interruptions = Interruptions(self.job.run, rank_context, engine.mesh.device, recorder)
        self.evaluator = Evaluator(engine, corpus.validation, self.interruptions.read) if corpus.validation else None
        self._audited = False
        """Since the last snapshot."""
        self._copy_seconds = (
            sum(tensor_shard.data.nbytes for tensor_shard in engine.state.tensor_shards()) / SLOWEST_COPY_RATE
        )
        self._steps_that_may_wait = 0
        self._go_on_from(restored)

    def run(self) -> bool:
        """Returns whether the run reached its end. Either way its last step is on disk."""
        if self.changes and self.restored.source == "disk":
            listed = "; ".join(map(str, self.changes))
            self.rank_context.report("notice", text=f"Changed since step {self.progress.step} was saved: {listed}.")
        # Collections would otherwise walk all that the imports made, and stall one rank at a time.
        gc.freeze()
        try:
            self.power_smoother.ramp_up()
            self.metrics_logger.log.restart_clock()
            finished = self._train()
        except Exception as error:
            self._save_before_failing(error)
            raise
        finally:
            self.power_smoother.stop_filler()
            self.metrics_logger.tracer.close()
        self.metrics_logger.finish(self.progress.step)
        return finished

    def _train(self) -> bool:
        while True:
            try:
                try:
                    self._finish(asked_to_stop=self._take_steps())
                except Stopped:
                    self._stop()
                    return False
                return True
            except RollbackRequired as rollback_required:
                with self.power_smoother.hold_level():
                    self._go_back(rollback_required)

    def _take_steps(self) -> bool:
        """Up to the run's last step. Returns whether a stop was asked for during that one."""
        job, mesh, rollbacks = self.job, self.engine.mesh, self.guard.rollbacks
        self.recorder.enter("reading data", self.hang_timeout.limit(micro_batches=1))
        self._make_up_for_the_restart()
        if self.progress.finished(job):
            return False
        self.interruptions.check_stop()
        if self._eval_pending or (job.run.moe.distill and self.progress.step == 0):
            self._evaluate()
        steps = prefetched_steps(
            self.corpus.train, self.progress, rollbacks, job, mesh, self.rank_context.stop_requested
        )
        with closing(steps):
            while True:
                began = time.monotonic()
                # A file server that is down may block a read, which is no hang.
                with self.recorder.during("reading data", self.recorder.timeout + job.run.guard.data_wait_seconds):
                    step = next(steps)
                votes = self._take_once_read(step, began)
                if self.progress.finished(job):
                    return votes.stop
                self._eval_pending = self.evaluator is not None and self._due(job.run.train.eval_every)
                if votes.stop:
                    raise Stopped
                if self._eval_pending:
                    self._evaluate()
                if self._keeps_failing_here():
                    self._keep_this_step()
                elif not votes.no_snapshot:
                    self._snapshot()
                if votes.save or self._spared or self._save_is_due():
                    self._save()
                self.checkpoint_manager.poll()
                self.metrics_logger.between_steps(self.progress.step, votes.profile)

    def _take_once_read(self, step: PreparedStep, began: float) -> Votes:
        read = step.batch_of
        step = replace(step, batch_of=lambda shift: self.interruptions.read(partial(read, shift)))
        try:
            return self._take(step, began)
        except NoBatch:
            self.metrics_logger.discard_step()
        self.interruptions.check_stop()
        with self.power_smoother.hold_level():
            batch = self.interruptions.read(partial(read, 0), during_outage=self._save_and_wait)
        return self._take(replace(step, batch=batch, is_read=True), time.monotonic())

    def _take(self, step: PreparedStep, began: float) -> Votes:
        """`began` is when the wait for its batch did."""
        after, rounds = step.after, len(step.batch.micro_batches)
        data_seconds, traced = time.monotonic() - began, self.metrics_logger.tracer.active
        self.recorder.enter("training", self.hang_timeout.limit(rounds) * (3 if traced else 1) + self._copy_allowance())
        lr = self.schedule.rate(after.step, after.tokens)
        self.metrics_logger.begin_step(step, data_seconds)

        self.engine.state.before_next_change(self._note_change)
        outcome = self.guard.take(step, lr, self._votes()._replace(no_batch=not step.is_read))
        self.power_smoother.stop_filler()
        self.progress, self._can_save = after, True
        self._spared = self.schedule.anneal_mark(step.before.step, step.before.tokens, after.tokens)
        self._audited |= bool(outcome.audit_seconds)

        self.checkpoint_manager.end_step()
        self.metrics_logger.end_step(step, lr, outcome, self.snapshots.end_step() if self.snapshots else 0)
        if self.engine.placement.event_fields:
            self._follow_experts()
        if not traced:
            self.hang_timeout.learn(time.monotonic() - began - outcome.audit_seconds, rounds)
        if after.step == self.restored.progress.step + 1:
            trim_heap()
        return outcome.host_metrics.votes

    def _note_change(self) -> None:
        self._can_save = False

    def _copy_allowance(self) -> float:
        if not self._steps_that_may_wait:
            return 0.0
        self._steps_that_may_wait -= 1
        return self._copy_seconds

    def _expect_wait_for_copy(self) -> None:
        """This rank may wait in the next step's update, and the other ranks for it in the step after that."""
        self._steps_that_may_wait = 2

    def _go_on_from(self, restored: RestoredState) -> None:
        self.restored, self.progress = restored, restored.progress
        self.history, self.changes = continue_history(self.engine, self.corpus.train, restored, self.rank_context)
        self.schedule = Schedule(self.job, self.history.curve)
        self.checkpoint_manager.expect_checkpoints(restored.newest_saved is not None)
        self.guard.resume(self.progress.step, restored.metadata, restored.rollbacks, self.history)
        self._follow_experts()
        self.metrics_logger.go_on_from(self.progress)
        self._saved_step = restored.saved_step
        self._eval_pending = restored.metadata is not None and restored.metadata.eval_pending
        self._spared = restored.metadata is not None and restored.metadata.spared
        self._can_save = True
        """After an error. It is false while the tensors may not be those of `progress`."""

    def _follow_experts(self) -> None:
        if self.snapshots and self.engine.placement.migrates_experts:
            self.snapshots.rename(self.engine.state.tensor_shards())

    def _go_back(self, rollback_required: RollbackRequired) -> None:
        self.checkpoint_manager.finish()
        self.recorder.enter("loading", STORAGE_SECONDS)
        incident = rollback_required.incident
        try:
            entry = enter_rollback(rollback_required.rollback, self.guard.rollbacks, self.engine, self.rank_context)
        except (RunError, InputError) as error:
            if rollback_required.rollback.cause in ("spike", SETTINGS):
                raise  # The state is saved with the guard's memory, and the next start finds the spike again.
            raise CorruptState(f"{incident['evidence']} {error}") from None
        self._can_save = False
        if entry.cause == "persistent":
            raise BadDevice(incident["evidence"], incident["rank"])
        self.metrics_logger.discard_step()
        self._go_on_from(restore(self.engine, self.corpus.train, self.rank_context, from_disk=True))
        action, skipped = f"rolled back to step {self.progress.step}", entry.skip_to - entry.skip_from
        self.rank_context.report(
            "incident", **incident, action=action + f" and skipped {skipped:,} tokens" * bool(skipped)
        )
        self.rank_context.report("rollback", step=self.progress.step, **entry.model_dump())
        if rollback_required.ends_with:
            raise RunError(rollback_required.ends_with)

    def _make_up_for_the_restart(self) -> None:
        """The failure may have cost a snapshot its second copy, and a checkpoint its commit."""
        step, every = self.progress.step, self.job.run.checkpoint.every
        if self.snapshots and self.restored.snapshot:
            self.snapshots.protect(self.restored.snapshot)
        if step > self.restored.saved_step:
            self._snapshot()
            if self._spared or (every != "auto" and step - step % every > self.restored.saved_step):
                self._save()

    def _keeps_failing_here(self) -> bool:
        """The next step has failed twice. If it ends the job, the ranks get no chance to save this one."""
        history = self.rank_context.agent_resources and self.rank_context.agent_resources.start.history
        return bool(history and len(history.without_progress) >= 2 and history.furthest_step == self.progress.step)

    def _keep_this_step(self) -> None:
        if not self._snapshot_now():
            self._save_and_wait()

    def _votes(self) -> Votes:
        no_snapshot = not (self.snapshots and self.snapshots.ready())
        return Votes(
            self.rank_context.stop_requested(),
            self.checkpoint_manager.overdue(),
            no_snapshot,
            self.metrics_logger.tracer.asked(),
        )

    def _due(self, every: int | str) -> bool:
        return isinstance(every, int) and every > 0 and self.progress.step % every == 0

    def _save_is_due(self) -> bool:
        """Distillation may collapse late, so any step that it evaluates can be exported."""
        run = self.job.run
        return self._due(run.checkpoint.every) or (run.moe.distill and self._due(run.train.eval_every))

    def _metadata(self) -> CheckpointMetadata:
        return CheckpointMetadata(
            tokens=self.progress.tokens,
            data=self.progress.position.to_json(),
            skipped=self.progress.skipped,
            trend=self.guard.spike_detector_state(),
            rollbacks=len(self.guard.rollbacks),
            sound_step=self.guard.sound_step,
            history=self.history,
            eval_pending=self._eval_pending,
            config=self.job.model.config,
            shape=shape_to_json(self.job.shape),
            spared=self._spared,
        )

    def _evaluate(self) -> None:
        if self.evaluator is None:
            return
        began = time.monotonic()
        with self.recorder.during("evaluating", self.hang_timeout.limit(micro_batches=1) + self.recorder.timeout):
            losses = self.evaluator.losses()
        self._eval_pending = False
        self.metrics_logger.log.write("eval", step=self.progress.step, **losses, seconds=time.monotonic() - began)
        self.metrics_logger.log.restart_clock()

    def _snapshot(self) -> None:
        if self.snapshots:
            extras = replace(
                self.checkpoint_manager.snapshot_extras(),
                longest_micro_batch_seconds=self.hang_timeout.micro_batch_seconds,
                recent_events=self.metrics_logger.log.recent(),
            )
            with self.recorder.during("taking a snapshot", self.recorder.timeout + self.snapshots.bytes / 1e8):
                metadata = SnapshotMetadata(checkpoint=self._metadata(), extras=extras)
                self.snapshots.take(self.progress.step, metadata, self._audited, self.engine.state.before_next_change)
            self._expect_wait_for_copy()
            self._audited = False

    def _snapshot_now(self) -> bool:
        """Whatever it costs. Returns whether every rank's part is complete, and so outlives the ranks."""
        if self.snapshots is None:
            return False
        seconds = SNAPSHOT_WAIT_SECONDS + self.snapshots.bytes / 1e8
        if not self.interruptions.wait_until(self.snapshots.free, seconds):
            return False
        self._snapshot()
        return self.interruptions.wait_until(self.snapshots.free, seconds)

    def _save(self) -> None:
        self.guard.inspect(self.progress)
        with self.power_smoother.hold_level():
            self.checkpoint_manager.save(self.progress.step, self._metadata())
        self._expect_wait_for_copy()
        self.metrics_logger.log.restart_clock()

    def _save_and_wait(self) -> None:
        if self.progress.step > self._saved_step:
            self._save()
            self.checkpoint_manager.finish()

    def _finish(self, asked_to_stop: bool) -> None:
        """A start that finds the last step saved, and no `done` in the log, evaluates it."""
        self.guard.inspect(self.progress)
        if self.evaluator:
            with self.power_smoother.hold_level():
                self._save_last()
            self._evaluate()
        with self.power_smoother.ramping_down(asked_to_stop):
            self._save_last()

    def _stop(self) -> None:
        if self.progress.step > self._saved_step:
            self.guard.inspect(self.progress)
            if self.rank_context.fence and self.snapshots and self.interruptions.wait_until(self.snapshots.free, 0):
                self._snapshot()  # The next ranks then need not read the disk.
        with self.power_smoother.ramping_down(asked_to_stop=True):
            self._save_last()

    def _save_last(self) -> None:
        if self.progress.step > self._saved_step or self.checkpoint_manager.has_gone(self.progress.step):
            try:
                self.checkpoint_manager.save_last(self.progress.step, self._metadata())
            except RunError:
                self._can_save = False  # These ranks have used their tries, and leave the state to a rescue.
                self._snapshot_now()
                raise
            self._saved_step = self.progress.step

    def _save_before_failing(self, error: Exception) -> None:
        """Where every rank fails between the same two updates, the steps since the last snapshot can be kept too."""
        kind, step = failure_of(self.rank_context.rank, error).kind, self.progress.step
        is_own = kind in ("input", "run")
        ends_the_job = is_own or kind in OUT_OF_MEMORY or (kind == "error" and not self.rank_context.agent_resources)
        # After any other error a device's stream may be held up for good, by a collective that some rank never began.
        can_copy = is_own or self.engine.mesh.device.type == "cpu" or self.rank_context.world_size == 1
        with suppress(Exception):  # The first error is the one to tell of, and a failed save is in the log.
            if isinstance(error, RunError | InputError):
                self.checkpoint_manager.finish()
            if not (ends_the_job and can_copy and self._can_save and step > self._saved_step):
                return
            if not all_ranks_failed(self.store, step, self.rank_context.world_size):
                return
            if not is_own:  # No collective can be trusted, and this makes none.
                self.checkpoint_manager.save(step, self._metadata())
                self.checkpoint_manager.finish()
            elif not self._snapshot_now():  # Otherwise the agents rescue it.
                self._save_last()
