"""Defines every product with a weight: dense, grouped by expert, the router's and the head's.

A product has three matmuls: the output, the input's gradient (dgrad) and the weight's gradient (wgrad). All are made
or handed to autograd here, so that a change of precision or a check on them has one place to go. Zero-bubble pipeline
schedules defer the wgrad, and run it while a stage would be idle.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Deliver = Callable[[Tensor], None]
"""Takes a deferred gradient to its weight."""


class _WgradTask(NamedTuple):
    deliver: Deliver
    grad: Tensor
    inputs: Tensor
    ends: Tensor | None


class DeferredWgrad:
    """Weight gradients that a backward pass has left for later, for a pipeline to fill its idle time with."""

    def __init__(self) -> None:
        self.waiting: list[_WgradTask] = []

    def take(self) -> Callable[[], None]:
        """Empties the queue, and returns the call that computes and delivers all that was in it."""
        taken, self.waiting = self.waiting, []

        def work() -> None:
            while taken:
                task = taken.pop()
                with torch.no_grad():
                    weight_grad = _weight_grad(task.grad, task.inputs, task.ends)
                task.deliver(weight_grad)

        return work


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, deferred: DeferredWgrad | None = None) -> Tensor:
    """Returns `inputs @ weight.T + bias`. With `deferred`, the backward pass queues the weight's gradient there."""
    if deferred is None:
        return F.linear(inputs, weight, bias)
    outputs = _product_with_deferred_wgrad(inputs, weight, None, deferred, None)
    return outputs if bias is None else outputs + bias


def grouped_linear(
    inputs: Tensor, weight: Tensor, ends: Tensor, deferred: DeferredWgrad | None, deliver: Deliver | None = None
) -> Tensor:
    """Runs a grouped GEMM: the rows up to `ends[0]` meet the first expert's matrix, and so on.

    `weight` is the matrices stacked by rows. `deliver` takes a deferred gradient, where `weight` is only a copy.
    """
    if deferred is None:
        return _GroupedLinear.apply(inputs, weight, ends)
    return _product_with_deferred_wgrad(inputs, weight, ends, deferred, deliver)


def write_input_grad(out: Tensor, grad: Tensor, weight: Tensor) -> None:
    """Writes the gradient of a dense product's inputs to `out`, for a caller that does its own backward pass."""
    torch.mm(grad, weight, out=out)


def accumulate_weight_grad(total: Tensor, grad: Tensor, inputs: Tensor) -> None:
    """Adds the gradient of a dense product's weight to `total`, which may be fp32 where the factors are bf16."""
    if grad.dtype == total.dtype:
        total.addmm_(grad.T, inputs)
    elif total.is_cuda:
        # Only CUDA can add in a wider dtype inside the product.
        torch.addmm(total, grad.T, inputs, out_dtype=total.dtype, out=total)
    else:
        total += grad.T @ inputs


def _product(inputs: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
    return F.linear(inputs, weight) if ends is None else _grouped_matmul(inputs, weight, ends, True)


def _input_grad(grad: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
    return grad @ weight if ends is None else _grouped_matmul(grad, weight, ends, False)


def _weight_grad(grad: Tensor, inputs: Tensor, ends: Tensor | None) -> Tensor:
    return grad.T @ inputs if ends is None else _grouped_outer(grad, inputs, ends)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, ends)
        return _product(inputs, weight, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weight, ends = ctx.saved_tensors
        return _input_grad(grad, weight, ends), _weight_grad(grad, inputs, ends), None


class _ProductWithDeferredWgrad(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, ends: Tensor | None, deferred: DeferredWgrad, deliver: Deliver | None
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        # Recomputation would hand back a detached copy of a saved weight, and the gradient must reach the leaf.
        ctx.deliver, ctx.ends, ctx.deferred = deliver or weight.backward, ends, deferred
        return _product(inputs, weight, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        inputs, weight = ctx.saved_tensors
        # A compiled backward pass may reuse the memory of the gradient that it is given, so the queue keeps a copy.
        ctx.deferred.waiting.append(_WgradTask(ctx.deliver, grad.clone(), inputs.detach(), ctx.ends))
        return _input_grad(grad, weight, ctx.ends), None, None, None, None


_product_with_deferred_wgrad = torch.compiler.disable(_ProductWithDeferredWgrad.apply)


@torch.library.custom_op("phalanx::grouped_matmul", mutates_args=())
def _grouped_matmul(rows: Tensor, weight: Tensor, ends: Tensor, transpose: bool) -> Tensor:
    matrices = weight.unflatten(0, (len(ends), -1))
    matrices = matrices.mT if transpose else matrices
    if _has_grouped_kernel(rows, *matrices.shape[1:]):
        return F.grouped_mm(rows.contiguous(), matrices, offs=ends)
    products = _grouped_matmul_like(rows, weight, ends, transpose)
    for group, matrix in zip(_groups(ends), matrices, strict=True):
        torch.mm(rows[group], matrix, out=products[group])
    return products


@torch.library.custom_op("phalanx::grouped_outer", mutates_args=())
def _grouped_outer(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    if _has_grouped_kernel(rows, grad.shape[1], rows.shape[1]):
        products = F.grouped_mm(grad.contiguous().T, rows.contiguous(), offs=ends)
        # On some GPUs the kernel never writes an idle expert's matrix (pytorch/pytorch 172439 and 174314).
        idle = ends == F.pad(ends[:-1], (1, 0))
        return products.masked_fill_(idle[:, None, None], 0).flatten(0, 1)
    products = _grouped_outer_like(grad, rows, ends)
    for group, product in zip(_groups(ends), products.chunk(len(ends)), strict=True):
        torch.mm(grad[group].T, rows[group], out=product)
    return products


@_grouped_matmul.register_fake
def _grouped_matmul_like(rows: Tensor, weight: Tensor, ends: Tensor, transpose: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0] // ends.shape[0] if transpose else weight.shape[1])


@_grouped_outer.register_fake
def _grouped_outer_like(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(ends.shape[0] * grad.shape[1], rows.shape[1])


def _has_grouped_kernel(rows: Tensor, *widths: int) -> bool:
    """Tells whether PyTorch's grouped kernel applies: it takes bf16 on a GPU, in rows of whole 16-byte words."""
    return rows.is_cuda and rows.dtype == torch.bfloat16 and len(rows) > 0 and all(width % 8 == 0 for width in widths)


def _groups(ends: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *ends.tolist()])]
