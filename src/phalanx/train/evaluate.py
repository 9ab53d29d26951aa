"""The validation loss."""

import operator
from collections.abc import Sequence
from functools import partial

from phalanx.data import Samples, Validation
from phalanx.train.batch import Together, read_batch
from phalanx.train.distill import Distiller
from phalanx.train.engine import Engine


class Evaluator:
    def __init__(self, engine: Engine, validation: Validation, together: Together) -> None:
        self._engine, self._validation, self._together = engine, validation, together
        self._teacher: dict[str, float] = {}

    def losses(self) -> dict[str, float]:
        """Fields for the `eval` event. A teacher never changes, so its loss is computed once."""
        loss = validation_loss(self._engine, self._validation, self._together)
        if isinstance(self._engine, Distiller) and not self._teacher:
            self._teacher = {"teacher_loss": validation_loss(self._engine.teacher, self._validation, self._together)}
        return {"loss": loss, **self._teacher}


def validation_loss(engine: Engine, validation: Validation, together: Together = operator.call) -> float:
    """The mean over the same samples every time, spread evenly through the validation data."""
    job = engine.job
    count = min(len(validation), job.run.train.eval_samples)
    # Whole micro-batches at a time, so that each holds the same samples on any number of ranks.
    stride = -(-job.timeline.batch_at(0) // job.micro_batch) * job.micro_batch
    total = 0.0

    def read(first: int, rows: Sequence[int]) -> Samples:
        return validation.read([(first + row) * len(validation) // count for row in rows])

    try:
        for first in range(0, count, stride):
            batch = together(partial(read_batch, partial(read, first), min(stride, count - first), job, engine.mesh))
            total += float(engine.infer(batch.micro_batches, "loss", 1 / (count * job.run.data.seq_len)))
    finally:
        engine.release()
    return total
