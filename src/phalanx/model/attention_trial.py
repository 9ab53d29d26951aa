"""Tries the kernels for plain causal attention on this device: whether each is right, repeats its bits, and is fast."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.model.attention import FLEX_SMALLEST_HEAD, Visibility, attend, suits_flex, visibility
from phalanx.spec.model.attention import AttentionKernel

TOLERANCE = {torch.bfloat16: 2e-2, torch.float32: 1e-3, torch.float64: 1e-3}
"""The output or a gradient may miss the fp32 reference by at most this share of its norm."""
REPEATS = 5
REFERENCE_SCORES = 2**25
"""The reference holds this many scores at a time."""

Passes = Callable[[], tuple[Tensor, ...]]
"""Runs a forward and a backward pass, and returns the output and the gradients of the queries, keys and values."""


@dataclass(frozen=True)
class AttentionSizes:
    """The sizes of one attention call on one rank."""

    rows: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype

    def like(self, device: torch.device) -> Tensor:
        return torch.empty(0, min(self.head_dim, self.value_dim), dtype=self.dtype, device=device)


class KernelTrial(NamedTuple):
    """The best time of a kernel's forward and backward pass, or else what is wrong with the kernel."""

    seconds: float | None
    problem: str | None
    """Says why the kernel must not be used. It then has no time."""


def why_unusable(kernel: AttentionKernel, sizes: AttentionSizes, device: torch.device) -> str | None:
    """Returns a reason against the kernel, if one can be told without running it."""
    if kernel == "sdpa":
        return None
    if device.type == "cpu":
        return "it does not run on a CPU"
    if kernel == "flex":
        needs = f"it needs bf16 or fp32, and heads of at least {FLEX_SMALLEST_HEAD}"
        return None if suits_flex(sizes.like(device)) else needs
    if sizes.dtype != torch.bfloat16:
        return "it needs train.precision: bf16"
    if kernel == "cudnn":
        if torch.are_deterministic_algorithms_enabled():
            return "it needs train.numerics: fast"
        return None if device.type == "cuda" else "it needs an NVIDIA GPU"
    # On a GPU that it was not built for, FlashAttention-3 ends the process where others raise.
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        return "it needs a Hopper GPU"
    try:
        import_module("flash_attn_interface")
    except Exception as error:
        return f"FlashAttention-3 cannot be imported ({_first_line(error)})"
    return None


def try_kernels(
    kernels: Iterable[AttentionKernel], sizes: AttentionSizes, device: torch.device, compiled: bool
) -> dict[AttentionKernel, KernelTrial]:
    """Checks and times each kernel. In PyTorch's deterministic mode, a kernel must also repeat its bits."""
    inputs = random_inputs(sizes, device)
    expected = _by_definition(*(_last_group(each, sizes) for each in inputs))
    outcomes = {}
    for kernel in kernels:
        try:
            passes = passes_of(plain_visibility(kernel, inputs[0]), inputs, compiled)
            outcomes[kernel] = _try(passes, expected, sizes, device)
        except Exception as error:  # Compilers and extensions raise errors of every class.
            outcomes[kernel] = KernelTrial(None, f"it raised {_first_line(error)}")
    return outcomes


def random_inputs(sizes: AttentionSizes, device: torch.device) -> list[Tensor]:
    """Returns random queries, keys and values, and the output's gradient."""
    heads = (sizes.heads, sizes.kv_heads, sizes.kv_heads, sizes.heads)
    widths = (sizes.head_dim, sizes.head_dim, sizes.value_dim, sizes.value_dim)
    return [
        torch.randn(sizes.rows, sizes.length, count, width, dtype=sizes.dtype, device=device)
        for count, width in zip(heads, widths, strict=True)
    ]


def plain_visibility(kernel: AttentionKernel, query: Tensor) -> Visibility:
    length = query.shape[1]
    return visibility((range(length),), torch.arange(length, device=query.device), None, None, query, kernel)


def passes_of(visible: Visibility, inputs: list[Tensor], compiled: bool) -> Passes:
    query, key, value = (each.detach().requires_grad_() for each in inputs[:3])
    # A kernel that cannot be traced would split the compiled block in two, and cost more than its time here shows.
    forward = torch.compile(attend, fullgraph=True, dynamic=False) if compiled else attend

    def passes() -> tuple[Tensor, ...]:
        output = forward(query, key, value, visible)
        return output.detach(), *torch.autograd.grad(output, (query, key, value), inputs[3])

    return passes


def _try(passes: Passes, expected: list[Tensor], sizes: AttentionSizes, device: torch.device) -> KernelTrial:
    first = passes()
    for name, found, wanted in zip(
        ("output", "query gradient", "key gradient", "value gradient"), first, expected, strict=True
    ):
        # With one position the queries and keys have no gradient, so the norm has a lower bound.
        error = float((_last_group(found, sizes) - wanted).norm() / wanted.norm().clamp(min=1))
        if not error <= TOLERANCE[sizes.dtype]:
            return KernelTrial(None, f"its {name} is off by {error:.1e} of its norm")
    wait, times = torch.get_device_module(device).synchronize, []
    for _ in range(REPEATS):
        wait()
        started = time.perf_counter()
        again = passes()
        wait()
        times.append(time.perf_counter() - started)
        if torch.are_deterministic_algorithms_enabled() and not all(map(torch.equal, first, again)):
            return KernelTrial(None, "it does not repeat its bits")
    return KernelTrial(min(times), None)


def _last_group(tensor: Tensor, sizes: AttentionSizes) -> Tensor:
    """Returns the last row's last KV head, or the query heads that share it, as [heads, positions, size] in fp32."""
    group = tensor.shape[2] // sizes.kv_heads
    return tensor[-1, :, -group:].transpose(0, 1).float()


def _by_definition(query: Tensor, key: Tensor, value: Tensor, grad: Tensor) -> list[Tensor]:
    """Returns the output and the three gradients, from a few queries at a time so that long sequences fit."""
    query, key, value = (each.detach().requires_grad_() for each in (query, key, value))
    heads, length, size = query.shape
    positions, outputs = torch.arange(length, device=query.device), []
    step = max(1, REFERENCE_SCORES // (heads * length))
    for start in range(0, length, step):
        own, seen = slice(start, start + step), slice(start + step)
        scores = query[:, own] @ key[:, seen].mT * size**-0.5
        output = scores.masked_fill(positions[seen] > positions[own, None], -torch.inf).softmax(-1) @ value[:, seen]
        output.backward(grad[:, own])
        outputs.append(output.detach())
    return [torch.cat(outputs, dim=1), *(each.grad for each in (query, key, value) if each.grad is not None)]


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:200].rstrip('.')}"
