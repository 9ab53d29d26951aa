"""Lists the attention to time: each kernel that passes training's own trial, in each mode of `train.numerics`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product

import torch

from phalanx.distributed.fsdp import DTYPES
from phalanx.model.attention_trial import (
    AttentionSizes,
    Passes,
    passes_of,
    plain_visibility,
    random_inputs,
    try_kernels,
    why_unusable,
)
from phalanx.plan.cluster.hardware import PrecisionName
from phalanx.spec.model.attention import KERNELS, AttentionKernel
from phalanx.tools.doctor.readings import AttentionCase, TimedTask

CPU_SIZES, GPU_SIZES = ((64, 256, 1024), (32, 64), 4), ((2048, 8192), (64, 128), 16)
"""These are sequence lengths, sizes of a head, and the number of heads."""


def attention_tasks(precision: PrecisionName, device: torch.device) -> tuple[list[TimedTask], list[str]]:
    """Returns what to time, and a note for each kernel that failed its trial."""
    lengths, head_dims, heads = CPU_SIZES if device.type == "cpu" else GPU_SIZES
    tasks: list[TimedTask] = []
    notes: dict[AttentionKernel, str] = {}
    for length, head_dim in product(lengths, head_dims):
        sizes = AttentionSizes(lengths[-1] // length, length, heads, heads, head_dim, head_dim, DTYPES[precision])
        inputs, flops = random_inputs(sizes, device), 6 * sizes.rows * heads * length**2 * head_dim
        if device.type == "cpu":  # One kernel serves both modes, and the planner accounts for its tiles.
            tasks.append(
                TimedTask(AttentionCase(precision, length, head_dim), flops, passes_of(None, inputs, compiled=False))
            )
            continue
        for deterministic in (True, False):
            with _mode(deterministic):
                # FlexAttention's kernels are the same in both modes, and each mode would compile them again.
                kernels = [kernel for kernel in KERNELS if deterministic or kernel != "flex"]
                usable = [kernel for kernel in kernels if not why_unusable(kernel, sizes, device)]
                outcomes = try_kernels(usable, sizes, device, compiled=False)
            for kernel, outcome in outcomes.items():
                if outcome.problem:
                    notes.setdefault(kernel, f"Attention on {kernel} is left out where {outcome.problem}.")
                    continue
                passes = passes_of(plain_visibility(kernel, inputs[0]), inputs, compiled=False)
                case = AttentionCase(precision, length, head_dim, kernel, deterministic)
                tasks.append(TimedTask(case, flops, partial(_in_mode, passes, deterministic)))
    return tasks, list(notes.values())


def _in_mode(passes: Passes, deterministic: bool) -> object:
    with _mode(deterministic):
        return passes()


@contextmanager
def _mode(deterministic: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(deterministic)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
