"""Moving whole experts between the ranks of an ep group, under any ZeRO sharding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.distributed.collectives import all_gather_into
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shards import ParameterShard
from phalanx.model.moe.dispatch.dispatcher import TokenDispatcher
from phalanx.spec.layout.layout import even_split


class _Run(NamedTuple):
    """Some of one expert's rows."""

    source: int
    target: int
    source_row: int
    """In the source's whole stack of experts."""
    target_row: int
    """In the target's shard."""
    rows: int


def migrate(
    shard: ParameterShard,
    tensors: Sequence[Tensor],
    came_from: Sequence[int],
    mesh: Mesh,
    token_dispatcher: TokenDispatcher,
) -> None:
    """Gives each slot what was in the slot `came_from`, in every one of `tensors`, which are laid out like `shard`."""
    ranks, here = mesh.ep.size, mesh.ep.index
    runs = _runs(shard, came_from, mesh)
    leaving, coming = [run for run in runs if run.source == here], sorted(run for run in runs if run.target == here)
    leaving.sort(key=lambda run: (run.target, run.source_row))
    sends = [sum(run.rows for run in leaving if run.target == rank) for rank in range(ranks)]
    receives = [sum(run.rows for run in coming if run.source == rank) for rank in range(ranks)]
    for values in tensors:
        whole = _unsharded(values, shard, mesh)
        payload = torch.cat([whole[:0], *(whole.narrow(0, run.source_row, run.rows) for run in leaving)])
        arrived = token_dispatcher.comm_stream.start(
            lambda payload: token_dispatcher.ep_group.all_to_all(payload, sends, receives), [payload]
        )()[0]
        for run, rows in zip(coming, arrived.split([run.rows for run in coming]), strict=True):
            values.narrow(0, run.target_row, run.rows).copy_(rows)


def _runs(shard: ParameterShard, came_from: Sequence[int], mesh: Mesh) -> list[_Run]:
    """All that moves within this ep group, whose ranks have the same ZeRO shard of their own stacks."""
    slots = [even_split(len(came_from), mesh.ep.size, rank) for rank in range(mesh.ep.size)]
    height = shard.fused_parameter.shape[0] // len(slots[mesh.ep.index])
    homes = [(rank, at * height) for rank, own in enumerate(slots) for at in range(len(own))]
    runs = []
    for slot, (target, top) in enumerate(homes):
        rows = -(-len(slots[target]) * height // shard.coordinates.shards)
        top -= rows * shard.coordinates.shard
        start, stop, (source, first) = max(top, 0), min(top + height, rows), homes[came_from[slot]]
        if start < stop and came_from[slot] != slot:
            runs.append(_Run(source, target, first + start - top, start, stop - start))
    return runs


def _unsharded(values: Tensor, shard: ParameterShard, mesh: Mesh) -> Tensor:
    share = shard.coordinates
    if share.shards == 1:
        return values.to(mesh.device)
    rows = -(-shard.fused_parameter.shape[0] // share.shards)
    whole = values.new_zeros(share.shards, rows, values.shape[1], device=mesh.device)
    whole[share.shard, : len(values)] = values
    all_gather_into(whole.flatten(0, 1), whole[share.shard], mesh.experts.get_group("shards"))
    return whole.flatten(0, 1)
