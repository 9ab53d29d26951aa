"""Tests a device for silent data corruption, with work whose answer is known exactly or can be compared with peers'.

`scan` is the quick form that admits a node to a job: one device, alone, for a fraction of a second on a CPU. Each
`check_` function yields what went wrong.
"""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import xxhash

from phalanx.distributed import collectives
from phalanx.health.scans import Scan
from phalanx.train.autotune.device import has_fast_bf16
from phalanx.train.guards.known_answer import wrong_rows

KERNEL_SETTINGS = (
    "MKL_CBWR",
    "MKL_ENABLE",
    "ATEN_",
    "ONEDNN_",
    "DNNL_",
    "OPENBLAS_CORE",
    "CUBLAS",
    "NVIDIA_TF32",
    "TORCH_",
)
"""These are the prefixes of the environment variables that choose kernels, and so bits."""
CPU_IDENTITY = ("model", "cpu family", "stepping", "cache size", "flags", "Features", "CPU part")
CPU_MEMORY_WORDS, GPU_MEMORY_WORDS = 2**18, 2**27
CPU_DIGEST_SIDE, GPU_DIGEST_SIDE = 128, 2048
CPU_TIMED_SIDE, GPU_TIMED_SIDE = 160, 8192
_PRIME = 8191


def scan(device_type: str, index: int) -> Scan:
    on_cpu = device_type == "cpu"
    device = torch.device("cpu") if on_cpu else torch.device(device_type, index)
    if not on_cpu:
        torch.get_device_module(device).set_device(device)
    dtypes = [torch.float32, torch.bfloat16] if has_fast_bf16(device) else [torch.float32]
    faults = [fault for dtype in dtypes for fault in check_matmul(dtype, device)]
    faults += check_memory(CPU_MEMORY_WORDS if on_cpu else GPU_MEMORY_WORDS, device)
    return Scan(
        _hardware_and_software(device), _digest(dtypes, device), _best_flops(dtypes[-1], device), on_cpu, faults
    )


def check_matmul(dtype: torch.dtype, device: torch.device) -> Iterator[str]:
    if wrong := wrong_rows(dtype, device):
        yield f"a {str(dtype).removeprefix('torch.')} matrix product is wrong in {wrong} of its rows"


def check_memory(count: int, device: torch.device) -> Iterator[str]:
    """Tests memory. Every word holds its own address and then the complement, so each bit is seen set and clear."""
    written = torch.arange(count, dtype=torch.int32, device=device)
    copy = written.clone()
    if not bool((copy.bitwise_not_().add_(written) == -1).all()):
        yield "memory did not give back what was written to it"


def check_collectives(count: int, device: torch.device, group: dist.ProcessGroup) -> Iterator[str]:
    ranks, rank = group.size(), group.rank()
    pattern = (torch.arange(count, device=device) % _PRIME).float()
    by_rank = pattern + torch.arange(ranks, device=device)[:, None]
    rank_sum = ranks * (ranks - 1) // 2

    gathered = torch.zeros_like(by_rank)
    collectives.all_gather_into(gathered.view(-1), by_rank[rank].clone(), group)
    scattered = torch.zeros_like(pattern)
    collectives.reduce_scatter_into(scattered, (by_rank + rank).view(-1), group)
    summed = by_rank[rank].clone()
    dist.all_reduce(summed, group=group)
    swapped = torch.zeros_like(by_rank)
    dist.all_to_all_single(swapped, by_rank + ranks * rank, group=group)

    for name, found, expected in (
        ("all-gather", gathered, by_rank),
        ("reduce-scatter", scattered, ranks * by_rank[rank] + rank_sum),
        ("all-reduce", summed, ranks * pattern + rank_sum),
        ("all-to-all", swapped, by_rank[rank] + ranks * torch.arange(ranks, device=device)[:, None]),
    ):
        if wrong := int((found != expected).sum()):
            yield f"{name} gave {wrong:,} wrong values of {found.numel():,}"


def _digest(dtypes: list[torch.dtype], device: torch.device) -> str:
    """Hashes work with rounding, exponentials and square roots, which the known answers in whole numbers never use."""
    side, digest = CPU_DIGEST_SIDE if device.type == "cpu" else GPU_DIGEST_SIDE, xxhash.xxh3_64()
    seeded = torch.from_numpy(np.random.default_rng(0).integers(-(2**20), 2**20, (4, side, side)) / 2**20)
    for dtype in dtypes:
        hidden, query, up, down = seeded.to(device, dtype)
        attended = torch.softmax(hidden @ query @ hidden.T / side, -1) @ hidden
        inner = F.silu(F.layer_norm(hidden + attended, (side,)) @ up)
        for result in (attended, inner, inner @ down):
            digest.update(result.cpu().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _best_flops(dtype: torch.dtype, device: torch.device) -> float:
    """Returns the matmul rate from the best of many short timings, since other work can only make one longer."""
    side, timings = (CPU_TIMED_SIDE, 50) if device.type == "cpu" else (GPU_TIMED_SIDE, 30)
    square, product = torch.ones(2, side, side, dtype=dtype, device=device)
    wait, seconds = torch.get_device_module(device).synchronize, []
    for _ in range(timings):
        wait()
        started = time.perf_counter()
        torch.mm(square, square, out=product)
        wait()
        seconds.append(time.perf_counter() - started)
    return float(f"{2 * side**3 / min(seconds):.3g}")


def _hardware_and_software(device: torch.device) -> str:
    """Hashes the hardware and software that decide the bits.

    It errs towards telling nodes apart: that loses a comparison, while the opposite accuses a sound node.
    """
    facts: list[object] = [
        torch.__version__,
        torch.__config__.show(),
        np.__version__,
        platform.machine(),
        platform.libc_ver(),
        torch.get_num_threads(),
        sorted((name, value) for name, value in os.environ.items() if name.startswith(KERNEL_SETTINGS)),
    ]
    with suppress(OSError):
        if device.type == "cpu":
            with Path("/proc/cpuinfo").open() as cores:
                facts += [line for line in takewhile(str.strip, cores) if line.startswith(CPU_IDENTITY)]
        else:
            found = torch.get_device_module(device).get_device_properties(device)
            facts += [getattr(found, each, None) for each in ("name", "multi_processor_count", "driver_version")]
            facts.append(Path("/proc/driver/nvidia/version").read_text())
    return xxhash.xxh3_64_hexdigest(repr(facts).encode(errors="replace"))[:10]
