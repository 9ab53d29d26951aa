"""Norms and scaling of whole logical tensors, from the shards in which ranks hold them."""

from collections.abc import Sequence
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from phalanx.distributed.fixed_point import exact_squares
from phalanx.distributed.shards import ParameterShard
from phalanx.spec.model.parameters import parameter_table
from phalanx.spec.model.shape import ModelShape


class LogicalTensors:
    """Every rank has a figure for each of the model's tensors, in the order of their names.

    Neighbouring boxes of one size are treated as one stack, so a layer's experts cost no more kernels than its MLP.
    """

    def __init__(self, shape: ModelShape, shards: Sequence[ParameterShard], device: torch.device, exact: bool) -> None:
        number = {name: at for at, name in enumerate(sorted(each.name for each in parameter_table(shape)))}
        self.count, self._exact = len(number), exact
        self._stacks: list[tuple[int, slice, tuple[int, int, int]]] = []
        """A shard's index, some of its rows, and those as [boxes, rows, columns]."""
        self._counts: list[bool] = []
        held: list[int] = []
        counted: list[int] = []
        for index, shard in enumerate(shards):
            for box, alike in groupby(shard.parts(), key=lambda found: found[1].shape):
                rows, parts = zip(*alike, strict=True)
                size = (len(parts), box[0] if len(box) > 1 else 1, box[-1])
                if all(size):
                    self._stacks.append((index, slice(rows[0], rows[-1] + box[0]), size))
                    self._counts.append(shard.primary)
                    held += [number[part.parameter.name] for part in parts]
                    counted += held[-len(parts) :] if shard.primary else []
        place = {tensor: at for at, tensor in enumerate(counted, 1)}
        self._held, self._counted, self._place = (
            torch.tensor(each, dtype=torch.int64, device=device)
            for each in (held, counted, [place.get(tensor, 0) for tensor in range(self.count)])
        )

    def squares(self, grads: Sequence[Tensor]) -> Tensor:
        """Each tensor's sum of squares, in fp64. Every rank calls this together."""
        stacks = [stack for stack, counts in zip(self._views(grads), self._counts, strict=True) if counts]
        if self._exact:
            return exact_squares(stacks, self._over_ranks, lambda figures: _beside(stacks, figures[self._counted]))
        own = [torch.linalg.vector_norm(stack, dim=2).double().square().sum(1) for stack in stacks]
        return self._over_ranks(own, torch.float64, dist.ReduceOp.SUM)

    def scale(self, grads: Sequence[Tensor], factors: Tensor) -> None:
        stacks = self._views(grads)
        for stack, factor in zip(stacks, _beside(stacks, factors[self._held]), strict=True):
            stack.mul_(factor)

    def _views(self, grads: Sequence[Tensor]) -> list[Tensor]:
        return [grads[index][rows].view(size) for index, rows, size in self._stacks]

    def _over_ranks(self, by_stack: list[Tensor], dtype: torch.dtype, operation: dist.ReduceOp.RedOpType) -> Tensor:
        """From a figure for each box that counts here to one for each tensor. A gather, which a GPU repeats exactly."""
        device = by_stack[0].device if by_stack else self._place.device
        own = torch.cat([torch.zeros(1, dtype=dtype, device=device), *by_stack])
        figures = own.to(self._place.device, dtype)[self._place]
        dist.all_reduce(figures, operation)
        return figures


def _beside(stacks: list[Tensor], by_box: Tensor) -> Sequence[Tensor]:
    """A figure for each box, shaped to multiply the stacks."""
    return by_box.to(stacks[0])[:, None, None].split([len(stack) for stack in stacks]) if stacks else []
