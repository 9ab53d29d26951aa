"""Cuts a global batch into this rank's micro-batches.

Micro-batch j always holds the same samples, whatever the layout; data rank `j % dp` runs it. Whatever does not divide
is padded with tokens that count for nothing.

How far a run has come. With the tensors and the guard's memory, this is all that a checkpoint holds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.checkpoint.rollbacks import Rollback, tokens_to_skip
from phalanx.data.position import Position
from phalanx.data.stream import Samples, SampleStream
from phalanx.distributed.mesh import Mesh
from phalanx.model.attention import context_spans
from phalanx.model.forward_context import MicroBatch
from phalanx.spec.job import Job
from phalanx.spec.layout.rules import gradient_accumulation_steps, padded_length

Reader = Callable[[Sequence[int]], Samples]


@dataclass(frozen=True)
class Batch:
    micro_batches: list[MicroBatch]
    sequences: int
    tokens: int
    """Sequences and counted tokens are those of the whole global batch."""


Together = Callable[[Callable[[], Batch]], Batch]
"""Calls a function that reads a batch, in a way that lets all ranks wait for the data, or stop, together."""


def read_batch(read: Reader, sequences: int, job: Job, mesh: Mesh) -> Batch:
    size, layout = job.micro_batch, mesh.layout
    micro_batches = []
    for turn in range(gradient_accumulation_steps(layout, sequences, size)):
        first = (turn * layout.dp + mesh.coordinates.dp) * size
        samples = read(range(first, min(first + size, sequences)))
        counted = np.ones((len(samples.tokens), job.run.data.seq_len), dtype=bool)
        micro_batches.append(cut_micro_batch(samples, counted, size, mesh))
    return Batch(micro_batches, sequences, sequences * job.run.data.seq_len)


def cut_micro_batch(samples: Samples, counted: np.ndarray, rows: int, mesh: Mesh) -> MicroBatch:
    """Pads to `rows` rows and to a length that the context and tensor ranks divide, then takes this rank's part."""
    length = counted.shape[1]
    padded = padded_length(length, mesh.tp.size, mesh.cp.size)
    spans = context_spans(padded, mesh.cp)

    def own(values: np.ndarray) -> Tensor:
        values = np.pad(values, ((0, rows - len(values)), (0, padded - length)))
        part = torch.from_numpy(np.concatenate([values[:, span.start : span.stop] for span in spans], axis=1))
        return to_device(part, mesh.device)

    document_start = None
    if samples.document_starts is not None:
        document_start = own(np.maximum.accumulate(samples.document_starts[:, :-1] * np.arange(length), axis=1))
    return MicroBatch(own(samples.tokens[:, :-1]), own(samples.tokens[:, 1:]), own(counted), document_start, spans)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the copy is queued without waiting for the device."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


@dataclass(frozen=True)
class Progress:
    step: int
    tokens: int
    position: Position
    skipped: int = 0
    """Tokens that rollbacks have passed over. The schedule does not count them."""

    @classmethod
    def from_meta(cls, step: int, meta: dict[str, Any], stream: SampleStream) -> "Progress":
        return cls(step, meta["tokens"], stream.start(meta["data"]), meta.get("skipped", 0))

    @property
    def offset(self) -> int:
        """The place in the data stream, in tokens."""
        return self.tokens + self.skipped

    def next_batch_size(self, job: Job) -> int:
        return job.timeline.batch_at(self.tokens)

    def past_skipped_data(self, rollbacks: Sequence[Rollback], stream: SampleStream) -> "Progress":
        if not (samples := -(-tokens_to_skip(self.offset, rollbacks) // stream.seq_len)):
            return self
        position = stream.advance(self.position, samples)
        return replace(self, position=position, skipped=self.skipped + samples * stream.seq_len)

    def after_step(self, job: Job, stream: SampleStream) -> "Progress":
        sequences = self.next_batch_size(job)
        tokens = self.tokens + sequences * job.run.data.seq_len
        return Progress(self.step + 1, tokens, stream.advance(self.position, sequences), self.skipped)

    def finished(self, job: Job) -> bool:
        return job.timeline.finished(self.step, self.tokens)

    def to_meta(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "data": self.position.to_json(), "skipped": self.skipped}
