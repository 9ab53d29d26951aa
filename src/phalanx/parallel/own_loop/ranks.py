"""Joining the other ranks, and arranging them as copies by shards."""

import atexit
import hashlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from phalanx.comm.device import claim_device
from phalanx.comm.values import gather_json
from phalanx.fleet.slurm import binds_gpus_to_tasks, read_step
from phalanx.parallel.own_loop.arguments import refusal
from phalanx.spec.launcher import is_numbered


def join_ranks(model: nn.Module, asked: str | torch.device | None) -> torch.device:
    if asked is None and (placed := next(model.parameters()).device).type not in ("cpu", "meta"):
        asked = placed
    if asked is None and not (dist.is_initialized() and dist.get_backend() == "gloo"):
        asked = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(asked or "cpu")
    except (RuntimeError, TypeError):
        raise refusal(f"device must be a device, such as 'cpu' or 'cuda', not {asked!r}") from None
    backend = "gloo"
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or accelerator.type != device.type:
            raise refusal(f"there is no {device.type} device here. Leave device out")
        if device.index is None:
            local_rank = os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index())
            if torch.accelerator.device_count() == 1 and binds_gpus_to_tasks():
                local_rank = 0
            device = claim_device(device.type, int(os.environ.get("RANK", 0)), int(local_rank))
        torch.accelerator.set_device_index(device)
        # Offloaded gradients are clipped on the host.
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    if not dist.is_initialized():
        if is_numbered():
            dist.init_process_group(backend)
        elif (step := read_step()) and step.tasks > 1:
            raise refusal(
                f"srun has started {step.tasks} tasks without RANK and WORLD_SIZE, so each would train alone. Start "
                "torchrun on each node, or call init_process_group first"
            )
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return device


def check_ranks_agree(model: nn.Module, units: list[nn.Module], settings: Any, device: torch.device) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    outline = [(name, tensor.shape, tensor.dtype, tensor.requires_grad) for name, tensor in tensors]
    names = [name for name, module in model.named_modules() if module in units]
    digest = hashlib.sha256(repr((outline, names, settings)).encode()).hexdigest()
    reports = gather_json([digest, next((name for name, tensor in tensors if tensor.is_meta), None)], device)
    if others := [rank for rank, (theirs, _) in enumerate(reports) if theirs != reports[0][0]]:
        raise refusal(f"rank {others[0]} has other tensors or arguments than rank 0. Build the same model on each")
    if empty := reports[0][1]:
        raise refusal(f"{empty} is on the meta device on rank 0, whose values every rank takes. Give it values there")


def build_mesh(zero: int, replicas: int, device: torch.device) -> DeviceMesh:
    ranks = dist.get_world_size()
    if ranks % replicas:
        raise refusal(f"replicas={replicas} does not divide the number of ranks ({ranks})")
    copies = replicas if zero else ranks
    if copies == 1:
        return init_device_mesh(device.type, (ranks,), mesh_dim_names=("shards",))
    return init_device_mesh(device.type, (copies, ranks // copies), mesh_dim_names=("copies", "shards"))
