"""Turning a unit's parameters into shards of rank 0's values."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from phalanx.comm import torch_private
from phalanx.parallel.own_loop.arguments import is_shard
from phalanx.parallel.own_loop.gradients import Weight
from phalanx.parallel.own_loop.unit import Unit
from phalanx.parallel.own_loop.units import needs_fp32
from phalanx.parallel.zero import use_direct_transport


def present_as_scalar(owner: nn.Module, name: str) -> None:
    """FSDP2 cuts rows, so a 0-dim parameter is kept as one row. The module's own code still sees a scalar."""

    def read(module: Any) -> Tensor:
        weight = torch_private.registered_parameter(module, name)
        return weight if is_shard(weight) else weight.view(())

    kind = type(owner)
    owner.__class__ = type(kind.__name__, (kind,), {name: property(read), "__module__": kind.__module__})


def take_rank_zeros(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    if tensor.is_meta:
        empty = torch.empty_like(tensor, device=device)
        is_weight = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(empty, tensor.requires_grad) if is_weight else empty)
    tensor.data = tensor.data.to(device, dtype).contiguous()
    dist.broadcast(tensor.data.view(-1).view(torch.uint8), src=0)


def shard_unit(
    path: str, module: nn.Module, mesh: DeviceMesh, device: torch.device, keep_gathered: bool, bf16: bool, offload: bool
) -> Unit:
    own = {name: weight for name, weight in module.named_parameters() if not is_shard(weight)}
    halved = bf16 and not needs_fp32(module)
    for original in own.values():
        original.grad = None
        # A frozen weight gets its fp32 master if it is unfrozen, but the dtype of its whole weight is fixed now.
        in_fp32 = bf16 and original.is_floating_point() and (original.requires_grad or not halved)
        take_rank_zeros(original, device, torch.float32 if in_fp32 else original.dtype)
        original.data = torch.atleast_1d(original.data)
        vars(original)["_replaced_by_shard"] = True
    fully_shard(
        module,
        mesh=mesh,
        reshard_after_forward=not keep_gathered,
        mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32) if halved else MixedPrecisionPolicy(),
        offload_policy=CPUOffloadPolicy(pin_memory=device.type != "cpu") if offload else OffloadPolicy(),
    )
    if not own:
        return Unit(module, [], bf16)
    sharded = cast(FSDPModule, module)
    sharded.set_force_sum_reduction_for_comms(True)
    use_direct_transport(sharded, mesh)
    shards = dict(module.named_parameters())
    # Made now, because a first forward pass under `inference_mode` would make whole weights that can never train.
    sharded.unshard()
    weights = [
        Weight(f"{path}.{name}".lstrip("."), shards[name], whole, shards[name].dtype, torch_private.version_of(whole))
        for name, whole in module.named_parameters()
        if name in own
    ]
    sharded.reshard()
    return Unit(module, weights, bf16)
