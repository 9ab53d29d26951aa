"""The decoder's matrix products: plain and grouped by expert, with weight gradients that can be put off."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Deliver = Callable[[Tensor], None]
"""Takes a late gradient to its weight."""


class DeferredWgrad:
    """Weight gradients that a backward pass has left for later, for a pipeline to fill its idle time with."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Deliver, Tensor, Tensor, Tensor | None]] = []

    def take(self) -> Callable[[], None]:
        """Hands over all that is waiting, as one job."""
        taken, self.waiting = self.waiting, []

        def work() -> None:
            while taken:
                deliver, grad, inputs, ends = taken.pop()
                with torch.no_grad():
                    weight_grad = _weight_grad(grad, inputs, ends)
                deliver(weight_grad)

        return work


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, later: DeferredWgrad | None) -> Tensor:
    if later is None:
        return F.linear(inputs, weight, bias)
    outputs = _product_with_late_weight_grad(inputs, weight, None, later, None)
    return outputs if bias is None else outputs + bias


def grouped_linear(
    inputs: Tensor, weight: Tensor, ends: Tensor, later: DeferredWgrad | None, deliver: Deliver | None = None
) -> Tensor:
    """Rows up to `ends[0]` meet the first expert's matrix, and so on. `weight` is the matrices stacked by rows."""
    if later is None:
        return _GroupedLinear.apply(inputs, weight, ends)
    return _product_with_late_weight_grad(inputs, weight, ends, later, deliver)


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


class _LateWeightGrad(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, ends: Tensor | None, later: DeferredWgrad, deliver: Deliver | None
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        # Recomputation would hand back a detached copy of a saved weight, and the gradient must reach the leaf.
        ctx.deliver, ctx.ends, ctx.later = deliver or weight.backward, ends, later
        return _product(inputs, weight, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        inputs, weight = ctx.saved_tensors
        # A compiled backward pass may reuse the memory of the gradient that it is given, so the queue keeps a copy.
        ctx.later.waiting.append((ctx.deliver, grad.clone(), inputs.detach(), ctx.ends))
        return _input_grad(grad, weight, ctx.ends), None, None, None, None


_product_with_late_weight_grad = torch.compiler.disable(_LateWeightGrad.apply)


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
    """PyTorch's grouped kernel takes bf16 on a GPU, in rows of whole 16-byte words."""
    return rows.is_cuda and rows.dtype == torch.bfloat16 and len(rows) > 0 and all(width % 8 == 0 for width in widths)


def _groups(ends: Tensor) -> list[slice]:
    stops = ends.tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]
