"""`phalanx.shard`: ZeRO for any module, under a training loop that the user keeps."""

from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from phalanx.comm.torch_private import check_pytorch
from phalanx.errors import InputError
from phalanx.parallel.own_loop.arguments import check_arguments
from phalanx.parallel.own_loop.guards import guard_optimizers, guard_save_pretrained
from phalanx.parallel.own_loop.ranks import build_mesh, check_ranks_agree, join_ranks
from phalanx.parallel.own_loop.steward import Steward
from phalanx.parallel.own_loop.units import Units, choose_units
from phalanx.parallel.own_loop.weights import present_as_scalar, shard_unit, take_rank_zeros

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    zero: int = 3,
    *,
    units: Units | None = None,
    replicas: int = 1,
    bf16: bool = False,
    offload: bool = False,
    device: str | torch.device | None = None,
) -> Model:
    """Shards `model` in place, starting from rank 0's values, and returns it. Every rank calls this together.

    Gradients are averaged over the ranks, as with DDP, and the model gains DDP's `no_sync`. Make the optimizer
    afterwards.

    Args:
        zero: the ZeRO stage, 0 to 3.
        units: the modules, or classes of modules, that are gathered one at a time. The default is the repeated blocks.
        replicas: how many full copies the ranks hold between them.
        bf16: compute in bf16, and keep trainable weights and their gradients in fp32.
        offload: keep the shards, and so the gradients and the optimizer, in host memory.
        device: where this rank computes. The default is its accelerator if there is one.
    """
    check_pytorch()
    check_arguments(model, zero, replicas, bf16, offload)
    modules = choose_units(model, units, bf16)
    device = join_ranks(model, device)
    check_ranks_agree(model, modules, (zero, replicas, bf16, offload), device)
    mesh = build_mesh(zero, replicas, device)
    scalars = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.ndim == 0}
    for name in scalars:
        path, _, attribute = name.rpartition(".")
        present_as_scalar(model.get_submodule(path), attribute)
    for buffer in model.buffers():
        take_rank_zeros(buffer, device, buffer.dtype)
    paths = {module: path for path, module in model.named_modules()}
    sharded = [
        shard_unit(paths[module], module, mesh, device, zero < 3 or module is model, bf16, offload)
        for module in modules
    ]
    steward = Steward(model, sharded, zero, device, bf16)
    vars(model).update(no_sync=steward.no_sync, _scalar_names=scalars)
    if callable(save := getattr(model, "save_pretrained", None)):
        vars(model)["save_pretrained"] = guard_save_pretrained(save)
    guard_optimizers(steward)
    return model


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Whole tensors in host memory, as the unsharded model loads them. Every rank calls this; only rank 0 gets them."""
    if not hasattr(model, "_scalar_names"):
        raise InputError("phalanx.full_state_dict takes the model that phalanx.shard returned.")
    state = model.state_dict(keep_vars=True)
    gathered: dict[int, Any] = {}
    for name, value in state.items():
        if id(value) in gathered or not isinstance(value, Tensor):
            continue
        whole = value.detach()
        if isinstance(whole, DTensor):
            whole = cast(DTensor, whole.to(whole.device_mesh.device_type)).full_tensor()
        if dist.get_rank() == 0:
            whole = (whole.view(()) if name in vars(model)["_scalar_names"] else whole).to("cpu", copy=True)
        gathered[id(value)] = whole if dist.get_rank() == 0 else None
    return {name: gathered.get(id(value), value) for name, value in state.items() if dist.get_rank() == 0}
