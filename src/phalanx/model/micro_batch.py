"""Defines the tensors of one micro-batch, as the model's stages read them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class MicroBatch:
    """One context rank's part of a micro-batch. Its tensors are [rows, positions], padding included."""

    tokens: Tensor
    targets: Tensor
    padding_mask: Tensor
    """This is true at real tokens and false at padding, which the router's statistics leave out."""
    loss_weights: Tensor
    """Holds the weight of each target in the loss, as booleans or numbers. A prompt has none, yet is not padding."""
    document_start: Tensor | None
    """Holds the position at which each token's document begins. With None, attention crosses documents."""
    spans: tuple[range, ...]
    """Holds the runs of positions in the whole sequence that these columns stand for."""

    def positions(self) -> Tensor:
        """Returns each column's position in the whole sequence."""
        return torch.cat([torch.arange(span.start, span.stop, device=self.tokens.device) for span in self.spans])
