"""Giving a rank its device. All of this must happen before the first process group exists.

Keeping a rank on the CPU socket next to its GPU.

Pinned memory is then taken from that socket too, so that snapshots and offloading do not cross between sockets.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from phalanx.runtime.process.gpu_sharing import nccl_environment, shares_gpus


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


PCI_DEVICES = Path("/sys/bus/pci/devices")


def bind_to_gpu(index: int) -> None:
    """Binds the calling thread, and so the threads that it starts from now on."""
    near = [_cores_near(torch.cuda.get_device_properties(each)) for each in range(torch.cuda.device_count())]
    os.sched_setaffinity(0, choose_cores(os.sched_getaffinity(0), near, index))


def choose_cores(allowed: set[int], near: Sequence[set[int]], index: int) -> set[int]:
    """`near` holds the cores next to each of the node's GPUs.

    A scheduler may have given the job cores that are mostly on the other socket. The rank then stays unbound, since
    crowding onto a few near cores would cost more than the distance does.
    """
    cores = allowed & near[index]
    neighbours = sum(each == near[index] for each in near)
    even_share = len(allowed) / len(near)
    return cores if len(cores) / neighbours >= max(1, even_share / 2) else allowed


def _cores_near(gpu: object) -> set[int]:
    """Empty where the system does not say, as in some virtual machines."""
    domain, bus, device = (getattr(gpu, f"pci_{part}_id") for part in ("domain", "bus", "device"))
    try:
        text = (PCI_DEVICES / f"{domain:04x}:{bus:02x}:{device:02x}.0" / "local_cpus").read_text()
    except OSError:
        return set()
    mask = int(text.replace(",", ""), 16)
    return {core for core in range(mask.bit_length()) if mask >> core & 1}
