"""The training loop: steps, and between them evaluation, snapshots and checkpoints."""

import gc
import time

import torch.distributed as dist

from phalanx.checkpoint.snapshot import Snapshots
from phalanx.data import Corpus
from phalanx.errors import RunError
from phalanx.fleet.environment import trim_heap
from phalanx.fleet.recorder import Recorder
from phalanx.fleet.seat import Seat
from phalanx.health.patience import Patience
from phalanx.optim.schedule import learning_rate
from phalanx.train.engine import Engine
from phalanx.train.evaluate import validation_loss
from phalanx.train.prefetch import prefetched_steps
from phalanx.train.readout import Readout, Votes
from phalanx.train.restore import Restored
from phalanx.train.saves import Saves
from phalanx.train.step_log import StepLog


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
        self.restored, self.progress, self.recorder, self.snapshots = restored, restored.progress, recorder, snapshots
        remembers = seat.rank == 0 and bool(seat.care and seat.care.fence)
        self.log = StepLog(engine, self.progress.tokens, seat.report, remembers)
        self.saves = Saves(engine, seat, store, recorder, restored.pace)
        fixed = self.job.run.guard.hang_seconds
        self.patience = Patience(None if fixed == "auto" else fixed, restored.pace.get("longest_round"))

    def run(self) -> bool:
        """Returns whether the run reached its end. Either way its last step is on disk."""
        if self.seat.care and self.seat.care.start.save_only:
            if self.progress.step > self.restored.saved_step:
                self.saves.save_last(self.progress)
            return False
        self._make_up_for_the_restart()
        # Collections would otherwise walk all that the imports made, and stall one rank at a time.
        gc.freeze()
        try:
            self._take_steps()
        except RunError:
            self.saves.finish()
            raise
        return self.progress.finished(self.job)

    def _take_steps(self) -> None:
        job, engine = self.job, self.engine
        # An accelerator is kept a step ahead of the log, so that it never waits for the host.
        lead = int(engine.mesh.device.type != "cpu")
        self.recorder.enter("reading data", self.patience.limit(rounds=1))
        began = time.monotonic()
        for batch, progress in prefetched_steps(self.corpus.train, self.progress, job, engine.mesh):
            self.progress, rounds = progress, len(batch.micro_batches)
            self.recorder.enter("training", self.patience.limit(rounds))
            lr = learning_rate(job.run.optimizer, job.timeline, progress.step, progress.tokens)
            measures = engine.gradients(batch)
            engine.apply(measures, lr)
            self.log.add(
                Readout(measures, progress, lr, self._votes()), self.snapshots.seconds_spent() if self.snapshots else 0
            )
            votes = self.log.read(leave=lead) or Votes()
            self.patience.learn(time.monotonic() - began, rounds)
            if progress.step == self.restored.progress.step + 1:
                trim_heap()

            finished = progress.finished(job)
            if self.corpus.validation and (finished or self._due(job.run.train.eval_every)):
                self._evaluate()
            if finished or self.log.stop_voted:
                self.log.read()
                self.saves.save_last(progress)
                return
            if self.snapshots and not votes.no_snapshot:
                self._snapshot()
            if votes.save or self._due(job.run.checkpoint.every):
                self._save()
            self.saves.poll()
            began = time.monotonic()

    def _make_up_for_the_restart(self) -> None:
        """The failure may have cost a snapshot its second copy, and a checkpoint its commit."""
        step, every = self.progress.step, self.job.run.checkpoint.every
        if self.snapshots and self.restored.snapshot:
            self.snapshots.protect(self.restored.snapshot)
        if step > self.restored.saved_step:
            self._snapshot()
            if every != "auto" and step - step % every > self.restored.saved_step:
                self._save()

    def _votes(self) -> Votes:
        return Votes(self.seat.stop_requested(), self.saves.overdue(), not (self.snapshots and self.snapshots.ready()))

    def _due(self, every: int | str) -> bool:
        return isinstance(every, int) and every > 0 and self.progress.step % every == 0

    # Each of these first reads the steps in flight, and so drops votes to save or to snapshot that it outdates.

    def _evaluate(self) -> None:
        assert self.corpus.validation is not None
        self.log.read()
        with self.recorder.during("evaluating", self.patience.limit(rounds=1) + self.recorder.allowance):
            self.log.write("eval", step=self.progress.step, loss=validation_loss(self.engine, self.corpus.validation))
        self.log.restart_clock()

    def _snapshot(self) -> None:
        if self.snapshots:
            self.log.read()
            pace = self.saves.pace() | {"longest_round": self.patience.longest_round, "recent": self.log.recent()}
            meta = {"tokens": self.progress.tokens, "data": self.progress.position.to_json(), "pace": pace}
            with self.recorder.during("taking a snapshot", self.recorder.allowance + self.snapshots.bytes / 1e8):
                self.snapshots.take(self.progress.step, meta)

    def _save(self) -> None:
        self.log.read()
        self.saves.save(self.progress)
        self.log.restart_clock()
