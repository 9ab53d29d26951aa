"""What the tests marked `gpu` share. The process that runs the tests never touches a GPU itself."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest
import torch
from support.ranks import show_gpus

from phalanx.model.matmul import grouped_linear


def need_gpus(count):
    if (found := _gpus()) < count:
        pytest.skip(f"it needs {count} CUDA device{'s' * (count > 1)}, and this machine has {found}")


@cache
def _gpus():
    if not torch.backends.cuda.is_built():
        return 0
    # Asked through NVML, whether there is a GPU leaves the server able to fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), initializer=show_gpus) as pool:
        return pool.submit(torch.cuda.device_count).result()


def grouped_products(rank, counts, dtype, device):
    """A grouped product, and its gradients for the rows and the weights."""
    generator = torch.Generator().manual_seed(0)
    rows, weight, grad = (
        torch.randn(size, generator=generator).bfloat16().to(device, dtype).requires_grad_()
        for size in ((sum(counts), 64), (len(counts) * 48, 64), (sum(counts), 48))
    )
    product = grouped_linear(rows, weight, torch.tensor(counts, device=device).cumsum(0).int(), None)
    # Freed at once, for the allocator to hand out again: whatever the kernel leaves unwritten will show.
    litter = [torch.full_like(weight, torch.nan) for _ in range(64)]
    litter.clear()
    results = (product, *torch.autograd.grad(product, (rows, weight), grad))
    return [each.detach().cpu().double().numpy() for each in results]
