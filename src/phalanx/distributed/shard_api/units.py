"""An FSDP unit of `phalanx.shard` shards rank 0's values, and tells FSDP2 before each pass which of them
train.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from phalanx.distributed import torch_private
from phalanx.distributed.fsdp import apply_fsdp
from phalanx.distributed.shard_api.arguments import HOOKED, check_trainable_dtypes, is_shard, needs_fp32, refusal
from phalanx.distributed.shard_api.gradients import Weight


class ShardedUnit:
    """A sharded module whose parameters may be frozen, unfrozen or left unused at any time."""

    def __init__(self, module: nn.Module, weights: list[Weight], bf16: bool) -> None:
        self.module, self.fsdp, self._bf16 = module, torch_private.FsdpState(module), bf16
        self.weights = sorted(weights, key=lambda weight: self.fsdp.buffer_index(weight.shard))
        self._trainable: list[Weight] = []
        self._reducing: list[Weight] = []
        """Holds the weights whose gradients go into the unit's reductions, until one of these is the last of its
        step."""

    def follow_freezing(self) -> None:
        """Brings the unit up to date with the parameters that have been frozen or unfrozen.

        FSDP2 settles its dtypes once, from the parameters that train in the first forward pass.
        """
        for weight in self.weights:
            if weight.shard.dtype != weight.dtype:
                raise refusal(f"{weight.name} was cast to {weight.shard.dtype} after sharding. Cast the model first")
            if weight.whole.requires_grad != weight.shard.requires_grad:
                weight.whole.requires_grad = weight.shard.requires_grad
        trainable = [weight for weight in self.weights if weight.shard.requires_grad]
        if trainable and trainable != self._trainable:
            for weight in trainable:
                if self._bf16 and weight.dtype != torch.float32:
                    self._give_fp32_master(weight)
                weight.watch_shard()
            check_trainable_dtypes(weight.shard for weight in trainable)
            self.fsdp.settle_dtypes()
        self._trainable = trainable

    def refuse_what_would_have_no_effect(self) -> None:
        for weight in self.weights:
            if weight.has_user_hook():
                raise refusal(HOOKED.format(weight.name))
            if torch_private.version_of(weight.whole) != weight.version:
                raise refusal(
                    f"{weight.name} was changed in place while it was gathered, and the change cannot reach its shard. "
                    "Change parameters outside the forward pass, after the optimizer's step"
                )

    def start_from_zeros(self) -> None:
        """Gives a gradient of zeros to each weight that is to be reduced.

        FSDP2 sends only the gradients that exist, and every rank must send the same ones.
        """
        before = set(self._reducing)
        reducing = [weight for weight in self.weights if weight.shard.requires_grad or weight in before]
        if before and (reducing != self._reducing or any(weight.dropped for weight in before)):
            self._revise_held_gradients(reducing)
        self._reducing = reducing
        for weight in reducing:
            weight.dropped = False
            if weight.whole.grad is None:
                weight.whole.grad = torch.zeros_like(weight.whole)

    def end_accumulation(self) -> None:
        self._reducing = []

    def _revise_held_gradients(self, reducing: list[Weight]) -> None:
        """Revises the gradients held since the last backward pass in `no_sync`, after the loop has cleared gradients or
        unfrozen parameters.
        """
        fsdp, kept = self.fsdp, {weight for weight in self._reducing if not weight.dropped}
        accumulated = (fsdp.accumulated(weight.shard) for weight in self._reducing)
        in_fp32 = next((grad for grad in accumulated if grad is not None), None)
        for weight in set(reducing) - kept:
            weight.whole.grad = None
            if in_fp32 is not None:
                fsdp.set_accumulated(weight.shard, in_fp32.new_zeros(weight.whole.shape))
        flat = fsdp.awaiting_replicas()
        if flat is not None:
            sizes = {weight: fsdp.padded_size(weight.shard) for weight in reducing}
            parts: dict[Weight, Tensor] = dict(
                zip(self._reducing, flat.split([sizes[weight] for weight in self._reducing]), strict=True)
            )
            fsdp.set_awaiting_replicas(
                torch.cat([parts[weight] if weight in kept else flat.new_zeros(sizes[weight]) for weight in reducing])
            )

    def _give_fp32_master(self, weight: Weight) -> None:
        """Casts in place, since an optimizer may hold the shard already."""
        self.fsdp.cast_shard(weight.shard, torch.float32)
        weight.dtype = torch.float32


def present_as_scalar(owner: nn.Module, name: str) -> None:
    """Shows a 0-dim parameter to its module as a scalar, although it is kept as one row for FSDP2 to cut."""

    def read(module: Any) -> Tensor:
        weight = torch_private.registered_parameter(module, name)
        return weight if is_shard(weight) else weight.view(())

    kind = type(owner)
    owner.__class__ = type(kind.__name__, (kind,), {name: property(read), "__module__": kind.__module__})


def broadcast_from_rank_0(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    if tensor.is_meta:
        empty = torch.empty_like(tensor, device=device)
        is_weight = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(empty, tensor.requires_grad) if is_weight else empty)
    tensor.data = tensor.data.to(device, dtype).contiguous()
    dist.broadcast(tensor.data.view(-1).view(torch.uint8), src=0)


def shard_unit(
    path: str, module: nn.Module, mesh: DeviceMesh, device: torch.device, keep_gathered: bool, bf16: bool, offload: bool
) -> ShardedUnit:
    own = {name: weight for name, weight in module.named_parameters() if not is_shard(weight)}
    in_bf16 = bf16 and not needs_fp32(module)
    for original in own.values():
        original.grad = None
        # A frozen weight gets its fp32 master if it is unfrozen, but the dtype of its whole weight is fixed now.
        in_fp32 = bf16 and original.is_floating_point() and (original.requires_grad or not in_bf16)
        broadcast_from_rank_0(original, device, torch.float32 if in_fp32 else original.dtype)
        original.data = torch.atleast_1d(original.data)
        vars(original)["_replaced_by_shard"] = True
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if in_bf16 else MixedPrecisionPolicy()
    sharded = apply_fsdp(module, mesh, policy, keep_gathered, offload)
    if not own:
        return ShardedUnit(module, [], bf16)
    shards = dict(module.named_parameters())
    # Made now, because a first forward pass under `inference_mode` would make whole weights that can never train.
    sharded.unshard()
    weights = [
        Weight(f"{path}.{name}".lstrip("."), shards[name], whole, shards[name].dtype, torch_private.version_of(whole))
        for name, whole in module.named_parameters()
        if name in own
    ]
    sharded.reshard()
    return ShardedUnit(module, weights, bf16)
