"""What the decoder's stages are fed, and what they add up as they go."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class MicroBatch:
    """One context rank's part of a micro-batch. Its tensors are [rows, positions], padding included."""

    tokens: Tensor
    targets: Tensor
    padding_mask: Tensor
    loss_weights: Tensor
    document_start: Tensor | None
    """The position at which each token's document begins."""
    spans: tuple[range, ...]
    """The positions in the whole sequence that these columns stand for."""


class TeacherOutputs(NamedTuple):
    """A teacher's logits for one micro-batch, as the two factors, which are far smaller."""

    hidden: Tensor
    """After the last norm, for this tensor rank's tokens."""
    output: Tensor
    """This tensor rank's rows of the output matrix."""


class ForwardContext:
    """One trip of some micro-batches through the model. Every stage meets them in the same order."""

    def __init__(
        self,
        batches: Sequence[MicroBatch],
        goal: Literal["loss", "routing", "logits"],
        load: Tensor,
        token_weight: float = 1.0,
    ) -> None:
        self.batches, self.goal, self.token_weight = batches, goal, token_weight
        self.results: list[Tensor] = []
        """What the head gave for each micro-batch: the loss, or the logits at the counted position."""
        self.z_weight = 0.0
        self.z_losses: list[Tensor] = []
        """Each micro-batch's z-loss, which is in the gradients but not in the results."""
        self.teaches = False
        self.teacher_outputs: deque[TeacherOutputs] = deque()
        """A teacher's head leaves one for each micro-batch. A student's takes them, and learns from no label."""
        self.divergences: list[Tensor] = []
        """A student's KL for each micro-batch. Its results stay cross-entropies."""
        self.load = load
        """Tokens sent to each expert, [layers, experts]. A dense layer's row stays zero."""
        self.probability = torch.zeros_like(self.load[0])
        """Summed over all layers."""
        self.pressure: Tensor | None = None
        """The balance loss's gradient for each expert's probability. It need not be set until a backward pass."""
        self._met: Counter[int] = Counter()

    def next_batch(self, stage: int) -> MicroBatch:
        self._met[stage] += 1
        return self.batches[self._met[stage] - 1]
