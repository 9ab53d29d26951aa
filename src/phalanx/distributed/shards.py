"""The currency between a layout and everything that must not depend on one.

One rank's lasting share of a tensor, and the way from it to logical pieces.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from phalanx.spec.layout.layout import ShardCoordinates
from phalanx.spec.layout.sharding import FusedParameter, ParameterSlice


@dataclass(frozen=True)
class TensorShard:
    """The box of one logical tensor that this rank holds. Writing to `data` writes to the live state."""

    name: str
    shape: tuple[int, ...]
    """The shape of the whole logical tensor."""
    offset: tuple[int, ...]
    data: Tensor
    primary: bool = True
    """Over all ranks, the primary pieces cover each logical tensor exactly once. The others are copies."""
    optional: bool = False
    """A checkpoint or snapshot may lack the whole tensor, which then loads as zeros."""

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.data.shape, strict=True))


@dataclass
class ParameterShard:
    fused_parameter: FusedParameter
    coordinates: ShardCoordinates
    parameter: nn.Parameter
    offloaded_grad: Tensor | None = None
    experts: Sequence[int] = ()
    """The expert that is now in the place of each that the holding names. Empty while none has moved."""

    @property
    def primary(self) -> bool:
        return self.fused_parameter.is_primary(self.coordinates)

    @property
    def weight(self) -> Tensor:
        return _local(self.parameter)

    @property
    def grad(self) -> Tensor:
        return self.offloaded_grad if self.offloaded_grad is not None else _local(self.parameter.grad)

    def drop_grad(self) -> None:
        self.parameter.grad = self.offloaded_grad = None

    def parts(self) -> Iterator[tuple[int, ParameterSlice]]:
        """The boxes that it holds now, each with its first row."""
        for row, part in self.fused_parameter.shard_parts(self.coordinates):
            named, was = part.parameter, part.parameter.expert
            if self.experts and was is not None:
                name = named.name.replace(f".experts.{was}.", f".experts.{self.experts[was]}.")
                part = replace(part, parameter=replace(named, name=name, expert=self.experts[was]))
            yield row, part

    def tensor_shards(self, values: Tensor, prefix: str = "") -> list[TensorShard]:
        """Views of `values`, which is laid out like the weight: the weight itself, its gradient or a moment."""
        return [
            TensorShard(
                prefix + part.parameter.name,
                part.parameter.shape,
                part.offset,
                values[row : row + part.shape[0]],
                self.primary,
            )
            for row, part in self.parts()
        ]


@torch.no_grad()
def _local(tensor: Tensor | None) -> Tensor:
    return cast(DTensor, tensor).to_local().detach()
