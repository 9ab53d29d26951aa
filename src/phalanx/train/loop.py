"""The training loop: steps, and between them evaluation, checkpoints and the log."""

import gc
import math
import time
from collections import deque

import torch.distributed as dist

from phalanx.checkpoint import Failed, Saved, Saver
from phalanx.data import Corpus
from phalanx.errors import RunError
from phalanx.fleet.seat import Seat
from phalanx.optim.schedule import learning_rate
from phalanx.train.engine import Engine
from phalanx.train.evaluate import validation_loss
from phalanx.train.prefetch import prefetched_steps
from phalanx.train.progress import Progress
from phalanx.train.readout import Readout

AUTO_SAVE_SECONDS = 600
MOST_SKIPS_IN_A_ROW = 10


class Loop:
    def __init__(self, engine: Engine, corpus: Corpus, progress: Progress, seat: Seat, store: dist.Store) -> None:
        self.engine, self.job, self.corpus, self.seat, self.progress = engine, engine.job, corpus, seat, progress
        self.saver = Saver(self.job.run.run_dir, seat.rank, seat.world_size, store, self.job.run.checkpoint.keep)
        self.unread: deque[Readout] = deque()
        self.stop_voted = self.save_voted = False
        self.skips = 0
        self.logged_tokens, self.logged_at = progress.tokens, time.monotonic()
        self.saved_at = time.monotonic()

    def run(self) -> bool:
        """Returns whether the run reached its end. Either way its last step is on disk."""
        job, engine = self.job, self.engine
        # An accelerator is kept a step ahead of the log, so that it never waits for the host.
        lead = int(engine.mesh.device.type != "cpu")
        # Collections would otherwise walk all that the imports made, and stall one rank at a time.
        gc.freeze()
        for batch, progress in prefetched_steps(self.corpus.train, self.progress, job, engine.mesh):
            self.progress = progress
            lr = learning_rate(job.run.optimizer, job.timeline, self.progress.step, self.progress.tokens)
            measures = engine.gradients(batch)
            engine.apply(measures, lr)
            self.unread.append(Readout(measures, self.progress, lr, self.seat.stop_requested(), self._save_overdue()))
            self._log_steps(leave=lead)

            finished = self.progress.finished(job)
            if self.corpus.validation and (finished or self._due(job.run.train.eval_every)):
                self._evaluate()
            if finished or self.stop_voted or self.save_voted or self._due(job.run.checkpoint.every):
                self._save()
            if finished or self.stop_voted:
                self._finish_saving()
                break
            self._log_saves(self.saver.poll())
        return self.progress.finished(job)

    def _due(self, every: int | str) -> bool:
        return isinstance(every, int) and every > 0 and self.progress.step % every == 0

    def _save_overdue(self) -> bool:
        return self.job.run.checkpoint.every == "auto" and time.monotonic() - self.saved_at > AUTO_SAVE_SECONDS

    def _evaluate(self) -> None:
        assert self.corpus.validation is not None
        self._log_steps()
        self.seat.report("eval", step=self.progress.step, loss=validation_loss(self.engine, self.corpus.validation))
        self.logged_at = time.monotonic()

    def _save(self) -> None:
        self._log_steps()
        self.saver.save(self.progress.step, self.engine.state.pieces(), self.progress.to_meta(self.job))
        self.save_voted = False
        self.saved_at = self.logged_at = time.monotonic()

    def _finish_saving(self) -> None:
        outcomes = self.saver.wait()
        self._log_saves(outcomes)
        if outcomes and isinstance(outcomes[-1], Failed):
            raise RunError(f"Step {outcomes[-1].step} could not be saved: {outcomes[-1].message}")

    def _log_saves(self, outcomes: list[Saved | Failed]) -> None:
        for outcome in outcomes:
            if isinstance(outcome, Saved):
                size = {"bytes": outcome.bytes, "seconds": outcome.seconds}
                self.seat.report("checkpoint", step=outcome.step, path=str(outcome.path), **size)
            else:
                action = "kept the checkpoint before"
                self.seat.report(
                    "incident", cause="storage", step=outcome.step, evidence=outcome.message, action=action
                )

    def _log_steps(self, leave: int = 0) -> None:
        while len(self.unread) > leave:
            step = self.unread.popleft()
            step.wait()
            self.stop_voted |= step.stop
            self.save_voted |= step.save
            now, tokens = time.monotonic(), step.progress.tokens
            self.seat.report(
                "step",
                step=step.progress.step,
                loss=step.loss,
                lr=step.lr,
                tokens=tokens,
                tokens_per_s=(tokens - self.logged_tokens) / (now - self.logged_at),
                grad_norm=step.grad_norm,
                **({"balance_loss": step.balance_loss} if self.job.shape.experts else {}),
            )
            self.logged_tokens, self.logged_at = tokens, now
            self._note_skip(step)

    def _note_skip(self, step: Readout) -> None:
        self.skips = 0 if math.isfinite(step.grad_norm) else self.skips + 1
        if not self.skips:
            return
        evidence = "the gradient was not finite" + (", or too large to sum exactly" if self.engine.grid else "")
        self.seat.report(
            "incident", cause="spike", step=step.progress.step, evidence=evidence, action="skipped the update"
        )
        if self.skips == MOST_SKIPS_IN_A_ROW:
            self._log_saves(self.saver.wait())
            raise RunError(
                f"The run has diverged: in each of the {self.skips} steps up to step {step.progress.step}, {evidence}. "
                "Lower optimizer.lr, or check the data."
            )
