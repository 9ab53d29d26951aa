"""Reports each step once its figures reach the host, and gathers the ranks' votes from them."""

import json
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from phalanx.errors import RunError
from phalanx.events import plain
from phalanx.fleet.protocol import LOST_SECONDS
from phalanx.train.engine import Engine
from phalanx.train.readout import Readout, Votes

MOST_SKIPS_IN_A_ROW = 10


class StepLog:
    def __init__(self, engine: Engine, tokens: int, report: Callable[..., None], remembers: bool) -> None:
        """`remembers`: the log's writer is on a node that may be lost with the last records still unwritten."""
        self._engine, self._report, self._remembers = engine, report, remembers
        self._unread: deque[tuple[Readout, float]] = deque()
        self._recent: deque[tuple[float, str]] = deque(maxlen=1000)
        self._skips = 0
        self.stop_voted = False
        self._tokens, self._since = tokens, time.monotonic()

    def add(self, readout: Readout, snapshot_seconds: float) -> None:
        self._unread.append((readout, snapshot_seconds))

    def read(self, leave: int = 0) -> Votes | None:
        """Waits for all but the newest `leave` steps. Returns the latest votes, if any were read."""
        votes = None
        while len(self._unread) > leave:
            step, snapshot_seconds = self._unread.popleft()
            votes = step.wait()
            self.stop_voted |= votes.stop
            now, tokens = time.monotonic(), step.progress.tokens
            self.write(
                "step",
                step=step.progress.step,
                loss=step.loss,
                lr=step.lr,
                tokens=tokens,
                tokens_per_s=(tokens - self._tokens) / (now - self._since),
                grad_norm=step.grad_norm,
                **({"balance_loss": step.balance_loss} if self._engine.job.shape.experts else {}),
                **({"snapshot_seconds": snapshot_seconds} if snapshot_seconds else {}),
            )
            self._tokens, self._since = tokens, now
            self._note_skip(step)
        return votes

    def write(self, event: str, **fields: Any) -> None:
        self._report(event, **fields)
        if self._remembers:
            self._recent.append((time.monotonic(), json.dumps({"event": event, **plain(fields)})))

    def recent(self) -> str:
        """As JSON lines, for a snapshot to carry."""
        while len(self._recent) > 2 and self._recent[-1][0] - self._recent[0][0] > 2 * LOST_SECONDS:
            self._recent.popleft()
        return "\n".join(line for _, line in self._recent)

    def restart_clock(self) -> None:
        """Evaluating and saving are no part of a step's speed."""
        self._since = time.monotonic()

    def _note_skip(self, step: Readout) -> None:
        self._skips = 0 if math.isfinite(step.grad_norm) else self._skips + 1
        if not self._skips:
            return
        evidence = "the gradient was not finite" + (", or too large to sum exactly" if self._engine.grid else "")
        self._report("incident", cause="spike", step=step.progress.step, evidence=evidence, action="skipped the update")
        if self._skips == MOST_SKIPS_IN_A_ROW:
            raise RunError(
                f"The run has diverged: in each of the {self._skips} steps up to step {step.progress.step}, "
                f"{evidence}. Lower optimizer.lr, or check the data."
            )
