"""Giving a rank its device. All of this must happen before the first process group exists."""

import os

import torch

from phalanx.fleet.gpu_sharing import nccl_environment, shares_gpus


def claim_device(device_type: str, rank: int, local_rank: int) -> torch.device:
    """Makes this rank's device the current one, and returns it."""
    if device_type == "cpu":
        return torch.device("cpu")
    module, index = torch.get_device_module(device_type), local_rank
    if shares_gpus():
        index %= module.device_count()
        os.environ.update(nccl_environment(rank))
    module.set_device(index)
    return torch.device(device_type, index)
