"""Sums the gradients of tensors that have copies outside ZeRO's reach. Both sums run once a step, on the shards."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from phalanx.distributed.collectives import exchange
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shards import ParameterShard


def sum_over_tensor_ranks(shards: Sequence[ParameterShard], mesh: Mesh) -> None:
    """Norms, routers, some biases and copied KV heads: each tensor rank has seen only some of their uses."""
    shared = [
        (shard.grad, shard.fused_parameter.tp_replication) for shard in shards if shard.fused_parameter.tp_replication
    ]
    sizes = [grad.numel() * sharing.versions for grad, sharing in shared]
    if not sum(sizes):
        return
    # In fp64, where `numerics: exact` leaves nothing to round and so the order of the sum cannot matter.
    sums = torch.zeros(sum(sizes), dtype=torch.float64, device=shared[0][0].device)
    slots = [
        part.view(sharing.versions, *grad.shape)[sharing.version]
        for part, (grad, sharing) in zip(sums.split(sizes), shared, strict=True)
    ]
    for slot, (grad, _) in zip(slots, shared, strict=True):
        slot.copy_(grad)
    on_device = sums.to(mesh.device)  # Offloaded gradients travel together, with one wait each way.
    dist.all_reduce(on_device, group=mesh.tp.group)
    sums.copy_(on_device)
    for slot, (grad, _) in zip(slots, shared, strict=True):
        grad.copy_(slot)


def sum_tied_embeddings(shards: Sequence[ParameterShard], mesh: Mesh) -> None:
    """Both copies get the same two-term sum, so they stay equal in every bit."""
    copies = [
        shard.grad for shard in shards if shard.fused_parameter.name == "embedding" or shard.fused_parameter.tied_copy
    ]
    if len(copies) == 2:
        copies[1].copy_(copies[0].add_(copies[1]))
    elif copies and copies[0].numel():
        own = copies[0].to(mesh.device)
        other, peer = torch.empty_like(own), mesh.pp.size - 1 - mesh.pp.index
        exchange([(peer, own)], [(peer, other)], mesh.pp.group)
        copies[0].copy_(other.add_(own))
