"""The training loop: steps, and between them evaluation, snapshots and checkpoints."""

import gc
import time
from contextlib import closing
from typing import Any

import torch.distributed as dist

from phalanx.checkpoint.snapshot import Snapshots
from phalanx.comm.values import gather_json
from phalanx.data import Corpus
from phalanx.errors import BadDevice, RunError, UnsoundState
from phalanx.fleet.environment import trim_heap
from phalanx.fleet.recorder import Recorder
from phalanx.fleet.seat import Seat
from phalanx.health.patience import STORAGE_SECONDS, Patience
from phalanx.optim.schedule import Schedule
from phalanx.store.history import KEY as HISTORY
from phalanx.store.retention import SPARED
from phalanx.store.rollbacks import SETTINGS
from phalanx.train.ballast import Ballast
from phalanx.train.engine import Engine
from phalanx.train.evaluate import Evaluator
from phalanx.train.guard import Guard, Setback
from phalanx.train.instruments import Instruments
from phalanx.train.prefetch import Step, prefetched_steps
from phalanx.train.readout import Votes
from phalanx.train.restore import Restored, enter_rollback, restore
from phalanx.train.resume import continue_history
from phalanx.train.saves import Saves

SLOWEST_COPY_RATE = 1e9
"""Bytes a second. An update that waits for a copy of the state at this rate does not count as a hang."""


class Loop:
    def __init__(
        self,
        engine: Engine,
        corpus: Corpus,
        restored: Restored,
        seat: Seat,
        store: dist.Store,
        recorder: Recorder,
        snapshots: Snapshots | None,
    ) -> None:
        self.engine, self.job, self.corpus, self.seat = engine, engine.job, corpus, seat
        self.recorder, self.snapshots = recorder, snapshots
        self.saves = Saves(engine, seat, store, recorder, restored.pace, snapshots is not None)
        fixed = self.job.run.guard.hang_seconds
        self.patience = Patience(None if fixed == "auto" else fixed, restored.pace.get("longest_round"))
        self.guard = Guard(engine, seat)
        self.instruments = Instruments(engine, seat, recorder)
        self.ballast = Ballast(self.job.run, seat, engine.mesh.device, recorder)
        self.evaluator = Evaluator(engine, corpus.validation) if corpus.validation else None
        self._audited = False
        """Since the last snapshot."""
        self._copy_seconds = sum(piece.data.nbytes for piece in engine.state.pieces()) / SLOWEST_COPY_RATE
        self._steps_that_may_wait = 0
        self._go_on_from(restored)

    def run(self) -> bool:
        """Returns whether the run reached its end. Either way its last step is on disk."""
        if self.changes and self.restored.source == "disk":
            listed = "; ".join(map(str, self.changes))
            self.seat.report("notice", text=f"Changed since step {self.progress.step} was saved: {listed}.")
        # Collections would otherwise walk all that the imports made, and stall one rank at a time.
        gc.freeze()
        try:
            self.ballast.ramp_up()
            self.instruments.log.restart_clock()
            while True:
                try:
                    self._take_steps()
                    break
                except Setback as setback:
                    with self.ballast.holding():
                        self._go_back(setback)
        except RunError:
            self.saves.finish()
            raise
        finally:
            self.ballast.rest()
            self.instruments.tracer.close()
        self.instruments.finish(self.progress.step)
        return self.progress.finished(self.job)

    def _take_steps(self) -> None:
        job, mesh = self.job, self.engine.mesh
        self.recorder.enter("reading data", self.patience.limit(rounds=1))
        self._make_up_for_the_restart()
        if job.run.moe.distill and self.progress.step == 0:
            self._evaluate()
        with closing(prefetched_steps(self.corpus.train, self.progress, self.guard.rollbacks, job, mesh)) as steps:
            began = time.monotonic()
            for step in steps:
                votes = self._take(step, began)
                finished = self.progress.finished(job)
                if finished or self._due(job.run.train.eval_every):
                    self._evaluate()
                spared = self.schedule.anneal_mark(step.before.step, step.before.tokens, step.after.tokens)
                if finished or votes.stop:
                    self._save_last(spared, votes.stop)
                    return
                if not votes.no_snapshot:
                    self._snapshot()
                if votes.save or spared or self._save_is_due():
                    self._save(spared)
                self.saves.poll()
                self.instruments.between_steps(self.progress.step, votes.profile)
                began = time.monotonic()

    def _take(self, step: Step, began: float) -> Votes:
        """`began` is when the wait for its batch did."""
        after, rounds = step.after, len(step.batch.micro_batches)
        data_seconds, traced = time.monotonic() - began, self.instruments.tracer.active
        self.recorder.enter("training", self.patience.limit(rounds) * (3 if traced else 1) + self._copy_allowance())
        lr = self.schedule.rate(after.step, after.tokens)
        self.instruments.begin_step(step, data_seconds)

        outcome = self.guard.take(step, lr, self._votes())
        self.ballast.rest()
        self.progress = after
        self._audited |= bool(outcome.audit_seconds)

        self.saves.end_step()
        self.instruments.end_step(step, lr, outcome, self.snapshots.end_step() if self.snapshots else 0)
        if self.engine.placement.news:
            self._follow_experts()
        if not traced:
            self.patience.learn(time.monotonic() - began - outcome.audit_seconds, rounds)
        if after.step == self.restored.progress.step + 1:
            trim_heap()
        return outcome.readout.votes

    def _copy_allowance(self) -> float:
        if not self._steps_that_may_wait:
            return 0.0
        self._steps_that_may_wait -= 1
        return self._copy_seconds

    def _expect_wait_for_copy(self) -> None:
        """This rank may wait in the next step's update, and the other ranks for it in the step after that."""
        self._steps_that_may_wait = 2

    def _go_on_from(self, restored: Restored) -> None:
        self.restored, self.progress = restored, restored.progress
        self.history, self.changes = continue_history(self.engine, self.corpus.train, restored, self.seat)
        self.schedule = Schedule(self.job, self.history.curve)
        self.guard.resume(self.progress.step, restored.meta, restored.rollbacks, self.history)
        self._follow_experts()
        self.instruments.go_on_from(self.progress)

    def _follow_experts(self) -> None:
        if self.snapshots and self.engine.placement.names_pieces:
            self.snapshots.rename(self.engine.state.pieces())

    def _go_back(self, setback: Setback) -> None:
        self.saves.finish()
        self.recorder.enter("loading", STORAGE_SECONDS)
        incident = setback.incident
        try:
            entry = enter_rollback(setback.rollback, self.guard.rollbacks, self.engine, self.seat)
        except RunError as error:
            if setback.rollback.cause in ("spike", SETTINGS):
                raise  # The state is saved with the guard's memory, and the next start finds the spike again.
            raise UnsoundState(f"{incident['evidence']} {error}") from None
        if entry.cause == "persistent":
            raise BadDevice(incident["evidence"], incident["rank"])
        self.instruments.discard_step()
        self._go_on_from(restore(self.engine, self.corpus.train, self.seat, from_disk=True))
        action, skipped = f"rolled back to step {self.progress.step}", entry.skip_to - entry.skip_from
        self.seat.report("incident", **incident, action=action + f" and skipped {skipped:,} tokens" * bool(skipped))
        self.seat.report("rollback", step=self.progress.step, **entry.model_dump())
        if setback.ends_with:
            raise RunError(setback.ends_with)

    def _make_up_for_the_restart(self) -> None:
        """The failure may have cost a snapshot its second copy, and a checkpoint its commit."""
        step, every = self.progress.step, self.job.run.checkpoint.every
        if self.snapshots and self.restored.snapshot:
            self.snapshots.protect(self.restored.snapshot)
        if step > self.restored.saved_step:
            self._snapshot()
            spared = self._spared()
            if spared or (every != "auto" and step - step % every > self.restored.saved_step):
                self._save(spared)

    def _spared(self) -> bool:
        """Whether retention keeps this step's checkpoint, as one of the anneal's."""
        before = self.progress.step - 1
        return self.schedule.anneal_mark(before, self.job.timeline.tokens_after(before), self.progress.tokens)

    def _votes(self) -> Votes:
        no_snapshot = not (self.snapshots and self.snapshots.ready())
        return Votes(self.seat.stop_requested(), self.saves.overdue(), no_snapshot, self.instruments.tracer.asked())

    def _due(self, every: int | str) -> bool:
        return isinstance(every, int) and every > 0 and self.progress.step % every == 0

    def _save_is_due(self) -> bool:
        """Distillation may collapse late, so any step that it evaluates can be exported."""
        run = self.job.run
        return self._due(run.checkpoint.every) or (run.moe.distill and self._due(run.train.eval_every))

    def _meta(self) -> dict[str, Any]:
        return self.progress.to_meta() | self.guard.to_meta() | {HISTORY: self.history.model_dump(mode="json")}

    def _evaluate(self) -> None:
        if self.evaluator is None:
            return
        began = time.monotonic()
        with self.recorder.during("evaluating", self.patience.limit(rounds=1) + self.recorder.allowance):
            losses = self.evaluator.losses()
        self.instruments.log.write("eval", step=self.progress.step, **losses, seconds=time.monotonic() - began)
        self.instruments.log.restart_clock()

    def _snapshot(self) -> None:
        if self.snapshots:
            recent = self.instruments.log.recent()
            pace = self.saves.pace() | {"longest_round": self.patience.longest_round, "recent": recent}
            with self.recorder.during("taking a snapshot", self.recorder.allowance + self.snapshots.bytes / 1e8):
                meta = self._meta() | {"pace": pace, SPARED: self._spared()}
                self.snapshots.take(self.progress.step, meta, self._audited, self.engine.state.before_next_change)
            self._expect_wait_for_copy()
            self._audited = False

    def _save(self, spared: bool) -> None:
        self.guard.inspect(self.progress)
        with self.ballast.holding():
            self.saves.save(self.progress.step, self._meta(), spared)
        self._expect_wait_for_copy()
        self.instruments.log.restart_clock()

    def _save_last(self, spared: bool, asked_to_stop: bool) -> None:
        self.guard.inspect(self.progress)
        may_regroup = self.seat.fence and not self.progress.finished(self.job)
        if may_regroup and self.snapshots and all(gather_json(self.snapshots.free(), self.engine.mesh.device)):
            self._snapshot()  # The next ranks then need not read the disk.
        with self.ballast.ramping_down(asked_to_stop):
            self.saves.save_last(self.progress.step, self._meta(), spared)
