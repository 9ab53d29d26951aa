"""Records how far a run has come. Every checkpoint and snapshot stores this beside its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from phalanx.checkpoint.metadata import CheckpointMetadata
from phalanx.checkpoint.rollbacks import Rollback, tokens_to_skip
from phalanx.data.position import Position
from phalanx.data.stream import SampleStream
from phalanx.spec.job import Job


@dataclass(frozen=True)
class Progress:
    """The steps and tokens that have been trained on, and the position in the data that follows them."""

    step: int
    tokens: int
    position: Position
    skipped: int = 0
    """Counts the tokens that rollbacks have passed over. The schedule does not count them."""

    @classmethod
    def from_metadata(cls, step: int, metadata: CheckpointMetadata, stream: SampleStream) -> "Progress":
        return cls(step, metadata.tokens, stream.start(metadata.data), metadata.skipped)

    @property
    def offset(self) -> int:
        """Returns how many tokens of the data stream lie behind, trained on or skipped."""
        return self.tokens + self.skipped

    def next_batch_size(self, job: Job) -> int:
        return job.timeline.batch_at(self.tokens)

    def past_skipped_data(self, rollbacks: Sequence[Rollback], stream: SampleStream) -> "Progress":
        samples = -(-tokens_to_skip(self.offset, rollbacks) // stream.seq_len)
        if not samples:
            return self
        position = stream.advance(self.position, samples)
        return replace(self, position=position, skipped=self.skipped + samples * stream.seq_len)

    def after_step(self, job: Job, stream: SampleStream) -> "Progress":
        sequences = self.next_batch_size(job)
        tokens = self.tokens + sequences * job.run.data.seq_len
        return Progress(self.step + 1, tokens, stream.advance(self.position, sequences), self.skipped)

    def finished(self, job: Job) -> bool:
        return job.timeline.finished(self.step, self.tokens)
