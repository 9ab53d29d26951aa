"""One rank's lasting share of a tensor, and the way from it to logical pieces."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from phalanx.model.piece import Piece
from phalanx.spec.holdings import Holding
from phalanx.spec.layout import Share


@dataclass
class Shard:
    holding: Holding
    share: Share
    parameter: nn.Parameter
    offloaded_grad: Tensor | None = None

    @property
    def primary(self) -> bool:
        return self.holding.is_primary(self.share)

    @property
    def weight(self) -> Tensor:
        return _local(self.parameter)

    @property
    def grad(self) -> Tensor:
        return self.offloaded_grad if self.offloaded_grad is not None else _local(self.parameter.grad)

    def drop_grad(self) -> None:
        self.parameter.grad = self.offloaded_grad = None

    def pieces(self, values: Tensor, prefix: str = "") -> list[Piece]:
        """Views of `values`, which is laid out like the weight: the weight itself, its gradient or a moment."""
        return [
            Piece(
                prefix + part.parameter.name,
                part.parameter.shape,
                part.offset,
                values[row : row + part.shape[0]],
                self.primary,
            )
            for row, part in self.holding.shard_parts(self.share)
        ]


@torch.no_grad()
def _local(tensor: Tensor | None) -> Tensor:
    return cast(DTensor, tensor).to_local().detach()
