"""Patches in what a sharded model needs of code other than its own: optimizers, autograd and `save_pretrained`."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from phalanx.distributed import torch_private
from phalanx.distributed.shard_api.arguments import refusal
from phalanx.distributed.shard_api.ddp_compatibility import DdpCompatibility
from phalanx.distributed.shard_api.gradients import Gathered
from phalanx.distributed.shard_api.in_place import is_on_our_mesh, patch_dtensor

_DDP_HOOKS: WeakSet[DdpCompatibility] = WeakSet()


def guard_optimizers(ddp_hooks: DdpCompatibility) -> None:
    _DDP_HOOKS.add(ddp_hooks)
    _prepare_pytorch()


def guard_save_pretrained(save: Callable[..., Any]) -> Callable[..., Any]:
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None:
            raise refusal(
                "save_pretrained cannot write shards. Call weights = phalanx.full_state_dict(model) on every rank. "
                "On rank 0, load them into an unsharded model, and save that"
            )
        return save(*args, **kwargs)

    return save_pretrained


@cache
def _prepare_pytorch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    patch_dtensor()
    torch.autograd.backward = _explaining_mixed_losses(_with_whole_inputs(torch.autograd.backward))
    for name in ("item", "tolist", "__float__", "__int__", "__bool__"):
        setattr(DTensor, name, _of_the_whole(getattr(DTensor, name)))
    if "__format__" not in vars(DTensor):
        DTensor.__format__ = _format  # type: ignore[method-assign, assignment]


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Refuses the mistakes after which a loop would quietly learn nothing, or fail obscurely."""
    held = [weight for group in optimizer.param_groups for weight in group["params"]]
    if any(hasattr(weight, "_replaced_by_shard") for weight in held):
        raise refusal("this optimizer holds the parameters from before sharding. Make it after phalanx.shard")
    if any(isinstance(weight, Gathered) for weight in held):
        raise refusal(
            "this optimizer was given gathered weights, which a forward pass had left in the model. Give it its "
            "parameters before the first forward pass, or straight after a step"
        )
    is_ours = any(id(weight) in ddp_hooks.shards for ddp_hooks in _DDP_HOOKS for weight in held)
    if isinstance(optimizer, torch.optim.LBFGS) and is_ours and dist.get_world_size() > 1:
        raise refusal(
            "LBFGS needs the whole gradient and the same loss on every rank, so it cannot update shards. Use an "
            "elementwise optimizer, such as AdamW"
        )
    for ddp_hooks in _DDP_HOOKS:
        ddp_hooks.before_step(set(map(id, held)))


def _with_whole_inputs(backward: Callable[..., None]) -> Callable[..., None]:
    """Wraps `backward` to add the whole weights to any shards among its `inputs`.

    Shards are not in autograd's graph, so `backward(inputs=parameters)` would compute nothing. It has no hook.
    """

    @wraps(backward)
    def with_whole_inputs(*args: Any, inputs: Any = None, **kwargs: Any) -> None:
        if inputs is None:
            return backward(*args, **kwargs)
        if isinstance(inputs, Tensor):
            inputs = [inputs]
        inputs = list(inputs.values() if isinstance(inputs, dict) else inputs)
        named = set(map(id, inputs))
        inputs += [
            weight.whole for ddp_hooks in _DDP_HOOKS for weight in ddp_hooks.weights if id(weight.shard) in named
        ]
        return backward(*args, inputs=inputs, **kwargs)

    return with_whole_inputs


def _explaining_mixed_losses(backward: Callable[..., None]) -> Callable[..., None]:
    """Wraps `backward` to explain a loss that mixes plain and sharded tensors. PyTorch lets a plain scalar be added to
    a `DTensor`, and fails only in the backward pass, far from the sum.
    """

    @wraps(backward)
    def explaining_mixed_losses(*args: Any, **kwargs: Any) -> None:
        try:
            backward(*args, **kwargs)
        except RuntimeError as error:
            if not _DDP_HOOKS or "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise refusal(
                "the loss mixes a plain tensor with one that was computed from sharded parameters. In a penalty on the "
                "weights, take p.full_tensor() of each DTensor, or give the penalty a backward pass of its own"
            ) from error

    return explaining_mixed_losses


def _of_the_whole(read: Callable[[Tensor], Any]) -> Callable[[DTensor], Any]:
    """Wraps `read` so that it reduces a partial `DTensor` first. A shard's norm or sum is still to be reduced over the
    ranks, and PyTorch would read only this rank's part.
    """

    @wraps(read)
    def read_whole(tensor: DTensor) -> Any:
        if not is_on_our_mesh(tensor):
            return read(tensor)
        # `torch.tensor([norm, ...])` reads each item with subclasses turned off, and a collective would then crash.
        with torch_private.dispatching_to_subclasses():
            return read(tensor.full_tensor() if _is_partial(tensor) else tensor)

    return read_whole


def _is_partial(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def _format(tensor: DTensor, spec: str) -> str:
    """Formats a scalar `DTensor` as a number. A norm is a `DTensor`, for which PyTorch's own `f"{norm:.3f}"` raises an
    error.
    """
    return format(tensor.item(), spec) if spec and tensor.ndim == 0 else object.__format__(tensor, spec)
