"""How far a run has come. With the tensors, this is all that a checkpoint holds."""

from dataclasses import dataclass
from typing import Any

from phalanx.data import Position, Stream
from phalanx.spec.job import Job
from phalanx.spec.model_source import shape_to_json


@dataclass(frozen=True)
class Progress:
    step: int
    tokens: int
    position: Position

    def next_batch_size(self, job: Job) -> int:
        return job.timeline.batch_at(self.tokens)

    def after_step(self, job: Job, stream: Stream) -> "Progress":
        sequences = self.next_batch_size(job)
        tokens = self.tokens + sequences * job.run.data.seq_len
        return Progress(self.step + 1, tokens, stream.advance(self.position, sequences))

    def finished(self, job: Job) -> bool:
        return job.timeline.finished(self.step, self.tokens)

    def to_meta(self, job: Job) -> dict[str, Any]:
        return {
            "config": job.model.config,
            "shape": shape_to_json(job.shape),
            "tokens": self.tokens,
            "data": self.position.to_json(),
        }
