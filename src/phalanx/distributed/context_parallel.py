"""Implements context parallelism: each rank takes part of every sequence, and all-gathers keys and values, as in Llama
3.

Only attention looks across positions, so nothing else in the model changes. A rank keeps its own queries and attends
to the keys and values of the whole sequence, which are small under GQA. The all-gather's backward pass is a
reduce-scatter of their gradients. Context ranks hold the same weights, so ZeRO shards and sums over them as it does
over data ranks.

Under a causal mask, late positions cost more than early ones. So a sequence is cut into two chunks for each rank, in
zigzag order. With three ranks:

    chunk  0 1 2 3 4 5
    rank   0 1 2 2 1 0
"""

import torch
from torch import Tensor

from phalanx.distributed.collectives import all_gather
from phalanx.distributed.mesh import Axis


def zigzag_spans(length: int, cp: Axis) -> tuple[range, ...]:
    """Returns this rank's positions in a sequence: an early chunk and the matching late one, or else all of them."""
    if cp.size == 1:
        return (range(length),)
    chunk = length // (2 * cp.size)
    early = cp.index * chunk
    return range(early, early + chunk), range(length - early - chunk, length - early)


def gather_keys_and_values(key: Tensor, value: Tensor, cp: Axis) -> tuple[Tensor, Tensor]:
    """Returns both for the whole sequence in order, as [rows, positions, heads, size], from one all-gather."""
    sizes = [key.shape[-1], value.shape[-1]]
    key, value = _gather_positions(torch.cat([key, value], dim=-1), cp).split(sizes, dim=-1)
    return key, value


def _gather_positions(own: Tensor, cp: Axis) -> Tensor:
    early, late = all_gather(own[None], cp).chunk(2, dim=2)
    return torch.cat([*early.unbind(), *reversed(late.unbind())], dim=1)
