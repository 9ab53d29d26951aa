"""All-gather and reduce-scatter by rows, each by the quickest route that the backend has.

Gloo's own versions go through extra copies, and its reduce-scatter is a whole all-reduce, so there the ranks swap
their slices directly.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

# PyTorch 2.13 renamed these two and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_gather_into(whole: Tensor, own: Tensor, group: dist.ProcessGroup) -> None:
    if not is_gloo(group):
        _all_gather(whole, own, group=group)
        return
    slices = whole.view(group.size(), *own.shape)
    if slices[group.rank()].data_ptr() != own.data_ptr():
        slices[group.rank()] = own
    peers = _peers(group)
    exchange([(peer, own) for peer in peers], [(peer, slices[peer]) for peer in peers], group)


def reduce_scatter_into(own: Tensor, whole: Tensor, group: dist.ProcessGroup) -> None:
    if is_gloo(group):
        reduce_scatter_in_order(own, whole, group)
    else:
        _reduce_scatter(own, whole, group=group)


def reduce_scatter_in_order(own: Tensor, whole: Tensor, group: dist.ProcessGroup) -> None:
    """The library only moves the terms, and this rank adds them in a fixed order, so the bits always repeat."""
    slices = whole.view(group.size(), *own.shape)
    peers = _peers(group)
    arrivals = [own, *(torch.empty_like(own) for _ in peers[1:])]
    exchange([(peer, slices[peer]) for peer in peers], list(zip(peers, arrivals, strict=True)), group)
    for addend in (slices[group.rank()], *arrivals[1:]):
        own += addend


def exchange(
    sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]], group: dist.ProcessGroup
) -> None:
    """Sends and receives as one batch, which cannot deadlock. Peers are ranks within the group."""
    moves = [dist.P2POp(dist.irecv, tensor, group=group, group_peer=peer) for peer, tensor in receives]
    moves += [dist.P2POp(dist.isend, tensor, group=group, group_peer=peer) for peer, tensor in sends]
    for work in dist.batch_isend_irecv(moves) if moves else ():
        work.wait()


def is_gloo(group: dist.ProcessGroup) -> bool:
    return dist.get_backend(group) == "gloo"


def _peers(group: dist.ProcessGroup) -> list[int]:
    return [(group.rank() + step) % group.size() for step in range(1, group.size())]
