"""Keeping activations and gradients in host memory. FSDP2 does the same for parameters, and AdamW for its moments."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from phalanx.comm import torch_private
from phalanx.parallel.shard import Shard


def activations_on_host() -> AbstractContextManager[object]:
    """Within this context, what the forward pass saves waits in host memory until the backward pass."""

    def stow(saved: Tensor) -> tuple[Tensor, torch.device]:
        if saved.is_cpu or isinstance(saved, nn.Parameter) or isinstance(torch_private.base_of(saved), nn.Parameter):
            return saved.detach(), saved.device
        # A compiled backward pass expects the strides that it saved, so the whole stretch of memory is copied.
        span = 1 + sum((size - 1) * step for size, step in zip(saved.shape, saved.stride(), strict=True))
        stretch = saved.as_strided((span if saved.numel() else 0,), (1,))
        host = torch.empty(stretch.shape, dtype=saved.dtype, pin_memory=True).copy_(stretch, non_blocking=True)
        return host.as_strided(saved.shape, saved.stride()), saved.device

    def fetch(stowed: tuple[Tensor, torch.device]) -> Tensor:
        saved, device = stowed
        if saved.device == device:
            return saved
        stretch = saved.as_strided((saved.untyped_storage().nbytes() // saved.element_size(),), (1,))
        return stretch.to(device, non_blocking=True).as_strided(saved.shape, saved.stride())

    return torch.autograd.graph.saved_tensors_hooks(stow, fetch)


def keep_grad_on_host(shard: Shard) -> None:
    """Moves each reduced gradient to the host as FSDP2 hands it over."""

    def move(_: Tensor) -> None:
        so_far, shard.offloaded_grad = shard.offloaded_grad, None
        arrived = shard.grad.cpu()
        shard.drop_grad()
        shard.offloaded_grad = arrived if so_far is None else so_far.add_(arrived)

    shard.parameter.register_post_accumulate_grad_hook(move)
