"""Differentiable collectives. Each one's backward pass is its mirror image, and none scales a gradient."""

from typing import Any

import torch
from torch import Tensor

from phalanx.comm.mesh import Axis
from phalanx.comm.torch_private import group_named
from phalanx.comm.transport import all_gather_into, reduce_scatter_in_order, reduce_scatter_into
from phalanx.comm.witness import received, sent, summed, wants_ordered_sums


def gather_rows(own: Tensor, axis: Axis) -> Tensor:
    """Every rank's rows, in rank order."""
    return own if axis.size == 1 else _gather(own, axis.size, axis.group_name)


def sum_and_scatter_rows(partial: Tensor, axis: Axis) -> Tensor:
    """This rank's share of the rows of the sum over ranks."""
    return partial if axis.size == 1 else _scatter(partial, axis.size, axis.group_name)


# Registered as operators so that a compiled block can call them without breaking its graph.
@torch.library.custom_op("phalanx::gather_rows", mutates_args=())
def _gather(own: Tensor, size: int, group_name: str) -> Tensor:
    whole = _gathered_like(own, size, group_name)
    all_gather_into(whole, sent(own.contiguous()), group_named(group_name))
    return received(whole)


@torch.library.custom_op("phalanx::sum_and_scatter_rows", mutates_args=())
def _scatter(partial: Tensor, size: int, group_name: str) -> Tensor:
    own = _scattered_like(partial, size, group_name)
    reduce_scatter = reduce_scatter_in_order if wants_ordered_sums() else reduce_scatter_into
    reduce_scatter(own, sent(partial.contiguous()), group_named(group_name))
    return summed(own)


def _gathered_like(own: Tensor, size: int, group_name: str) -> Tensor:
    return own.new_empty(own.shape[0] * size, *own.shape[1:])


def _scattered_like(partial: Tensor, size: int, group_name: str) -> Tensor:
    return partial.new_empty(partial.shape[0] // size, *partial.shape[1:])


def _remember_axis(ctx: Any, inputs: tuple[Tensor, int, str], output: Tensor) -> None:
    ctx.axis = inputs[1:]


_gather.register_fake(_gathered_like)
_scatter.register_fake(_scattered_like)
_gather.register_autograd(lambda ctx, grad: (_scatter(grad, *ctx.axis), None, None), setup_context=_remember_axis)
_scatter.register_autograd(lambda ctx, grad: (_gather(grad, *ctx.axis), None, None), setup_context=_remember_axis)
