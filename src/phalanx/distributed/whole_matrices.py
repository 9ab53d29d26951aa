"""Gathers whole logical matrices from the shards in which ZeRO, tensor and expert parallelism leave them."""

import torch.distributed as dist
from torch import Tensor

from phalanx.distributed.collectives import all_gather_into
from phalanx.distributed.mesh import Axis, Mesh
from phalanx.distributed.shards import ParameterShard


def gather_matrices(shard: ParameterShard, values: Tensor, mesh: Mesh, experts_are_sharded: bool) -> dict[str, Tensor]:
    """Returns, by name and on the device, a copy of each whole logical tensor of which `values` holds a part.

    `values` has the shape of the shard's weight. All the ranks of a stage call this together. With
    `experts_are_sharded`, an ep rank holds some rows of every expert, and not some whole experts.
    """
    fused, slices = shard.fused_parameter, shard.fused_slices()
    parameters = [each.parameter for each in slices]
    unsharded = gather_zero_shards(shard, values, mesh)
    flat = unsharded.new_zeros(sum(parameter.size for parameter in parameters))
    matrices = {
        parameter.name: elements.view(parameter.shape)
        for parameter, elements in zip(parameters, flat.split([each.size for each in parameters]), strict=True)
    }
    if shard.holds_experts:
        axis = mesh.ep if experts_are_sharded else Axis()
    else:
        axis = mesh.tp if any(parameter.split for parameter in parameters) else Axis()
    # Slices are uneven, and may be columns. Each element is written by one rank, so the sum rounds nothing.
    if axis.size == 1 or fused.tp_replication is None or fused.tp_replication.first:
        for each, rows in zip(slices, unsharded.split([each.shape[0] for each in slices]), strict=True):
            box = tuple(slice(start, start + size) for start, size in zip(each.offset, each.shape, strict=True))
            matrices[each.parameter.name][box] = rows
    if axis.size > 1:
        dist.all_reduce(flat, group=axis.group)
    return {own.parameter.name: matrices[own.parameter.name] for _, own in shard.parts()}


def gather_zero_shards(shard: ParameterShard, values: Tensor, mesh: Mesh) -> Tensor:
    """Returns, on the device, the whole fused tensor of which `values` is this rank's ZeRO shard."""
    index, shards = shard.coordinates.shard, shard.coordinates.shards
    if shards == 1:
        return values.to(mesh.device)
    rows = shard.fused_parameter.shape[0]
    padded = values.new_zeros(shards, -(-rows // shards), *values.shape[1:], device=mesh.device)
    padded[index, : len(values)] = values
    group = (mesh.experts if shard.holds_experts else mesh.dense).get_group("shards")
    all_gather_into(padded.flatten(0, 1), padded[index], group)
    return padded.flatten(0, 1)[:rows]
