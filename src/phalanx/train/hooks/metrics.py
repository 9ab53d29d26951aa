"""Measures each step and reports it to the event log. None of this changes what the step computes."""

import json
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from phalanx.events.log import json_safe
from phalanx.runtime.process.flight_recorder import FlightRecorder
from phalanx.runtime.process.rank import RankContext
from phalanx.runtime.protocol import LOST_SECONDS
from phalanx.spec.job import Job
from phalanx.train.engine import Engine
from phalanx.train.guards.guard import StepOutcome
from phalanx.train.hooks.profiler import Profiler
from phalanx.train.hooks.routing_metrics import RoutingLog
from phalanx.train.hooks.stragglers import StragglerWatch
from phalanx.train.prefetch import PreparedStep
from phalanx.train.progress import Progress


class StepLog:
    def __init__(self, job: Job, tokens: int, report: Callable[..., None], remembers: bool) -> None:
        """`remembers`: the log's writer is on a node that may be lost with the last records still unwritten."""
        self._job, self._report, self._remembers = job, report, remembers
        self._recent: deque[tuple[float, str]] = deque(maxlen=1000)
        self._tokens, self._since = tokens, time.monotonic()

    def step(
        self, after: Progress, lr: float, outcome: StepOutcome, data_seconds: float, snapshot_seconds: float
    ) -> None:
        now, figures = time.monotonic(), outcome.host_metrics
        seconds = now - self._since
        where_there_is_one = {
            "balance_loss": figures.balance_loss,
            **figures.extra,
            "z_loss": figures.z_loss,
            "checksum": figures.checksum,
            "skipped": not outcome.applied,
            "data_seconds": round(data_seconds, 3),
            "audit_seconds": outcome.audit_seconds,
            "snapshot_seconds": snapshot_seconds,
        }
        self.write(
            "step",
            step=after.step,
            loss=figures.loss,
            lr=lr,
            tokens=after.tokens,
            tokens_per_s=(after.tokens - self._tokens) / seconds,
            seconds=round(seconds, 6),
            grad_norm=figures.grad_norm,
            **{name: value for name, value in where_there_is_one.items() if value},
        )
        self._tokens, self._since = after.tokens, now

    def write(self, event: str, **fields: Any) -> None:
        self._report(event, **fields)
        if self._remembers:
            self._recent.append((time.monotonic(), json.dumps({"event": event, **json_safe(fields)})))

    def recent(self) -> str:
        """As JSON lines, for a snapshot to carry."""
        while len(self._recent) > 2 and self._recent[-1][0] - self._recent[0][0] > 2 * LOST_SECONDS:
            self._recent.popleft()
        return "\n".join(line for _, line in self._recent)

    def restart_clock(self) -> None:
        """Evaluating and saving are no part of a step's speed."""
        self._since = time.monotonic()


class MetricsLogger:
    """Every rank makes the same calls."""

    def __init__(self, engine: Engine, rank_context: RankContext, recorder: FlightRecorder) -> None:
        self._engine, self._job, self._rank_context = engine, engine.job, rank_context
        self._stragglers = StragglerWatch(engine, rank_context) if engine.job.run.guard.stragglers else None
        self._routing = RoutingLog(engine, rank_context.report)
        self.tracer = Profiler(engine.job.run.run_dir, rank_context, engine.mesh.device, recorder)

    def go_on_from(self, progress: Progress) -> None:
        """Before the first step, and after a rollback."""
        self.log = StepLog(
            self._job,
            progress.tokens,
            self._rank_context.report,
            self._rank_context.rank == 0 and bool(self._rank_context.fence),
        )

    def begin_step(self, step: PreparedStep, data_seconds: float) -> None:
        self._data_seconds = data_seconds
        if self._stragglers:
            self._stragglers.begin_step(data_seconds)
        if self._logs_routing(step.after):
            self._routing.begin_step()

    def end_step(self, step: PreparedStep, lr: float, outcome: StepOutcome, snapshot_seconds: float) -> None:
        after, audited, placed = step.after, bool(outcome.audit_seconds), self._engine.placement.event_fields
        if audited or placed or self.tracer.active:
            self.discard_step()
        elif self._stragglers:
            self._stragglers.end_step(after.step, len(step.batch.micro_batches))
        self.log.step(after, lr, outcome, self._data_seconds, snapshot_seconds)
        if self._logs_routing(after):
            self._routing.end_step(after.step, audited)
        if placed:
            self._rank_context.report("placement", step=after.step, **placed)

    def discard_step(self) -> None:
        """Its time says nothing of the ranks' pace."""
        if self._stragglers:
            self._stragglers.discard_step()

    def between_steps(self, step: int, asked_to_trace: bool) -> None:
        if self.tracer.after_step(step, asked_to_trace):
            self.log.restart_clock()

    def finish(self, step: int) -> None:
        """After the last step, which has no `between_steps`."""
        self.tracer.finish(steps_more=1)
        if self._stragglers:
            self._stragglers.finish(step)

    def _logs_routing(self, after: Progress) -> bool:
        job = self._job
        return job.shape.experts is not None and (after.step % job.run.moe.log_every == 0 or after.finished(job))
