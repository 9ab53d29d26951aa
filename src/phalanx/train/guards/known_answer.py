"""Computes a matrix product whose answer is known exactly on any device, so that any difference is a fault."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

CPU_SIDE, GPU_SIDE = 192, 4096
_INNER = 256
"""Sums of this many terms from -1, 0 and 1 are exact in bf16, in any order."""


def wrong_rows(dtype: torch.dtype, device: torch.device, tamper: Callable[[Tensor], Tensor] | None = None) -> int:
    """Counts wrong rows by Freivalds' check: a wrong entry of AB changes (AB)x, and A(Bx) takes only integers."""
    left, right, probe, answer = _problem(CPU_SIDE if device.type == "cpu" else GPU_SIDE)
    product = torch.from_numpy(left).to(device, dtype) @ torch.from_numpy(right).to(device, dtype)
    product = tamper(product) if tamper else product
    possible = product.round().clamp(-_INNER, _INNER)
    found = (possible.long() * torch.from_numpy(probe).to(device)).sum(1)
    return int(((product != possible).any(1) | (found != torch.from_numpy(answer).to(device))).sum())


@cache
def _problem(side: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    left, right = random.integers(-1, 2, (side, _INNER), np.int8), random.integers(-1, 2, (_INNER, side), np.int8)
    probe = random.integers(1, 2**20, side)
    return left, right, probe, left @ (right @ probe)
