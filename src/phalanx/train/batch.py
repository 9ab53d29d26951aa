"""Cuts a global batch into this rank's micro-batches.

Micro-batch j always holds the same samples, whatever the layout; data rank `j % dp` runs it. Whatever does not divide
is padded with tokens that count for nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from phalanx.comm.mesh import Mesh
from phalanx.data import Samples
from phalanx.model.attention import context_spans
from phalanx.model.sweep import MicroBatch
from phalanx.spec.job import Job
from phalanx.spec.layout_rules import micro_batch_rounds
from phalanx.spec.stages import padded_length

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
    for turn in range(micro_batch_rounds(layout, sequences, size)):
        first = (turn * layout.dp + mesh.place.dp) * size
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
