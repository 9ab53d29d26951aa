"""Dropless mixture of experts: routing, dispatch to the ranks that hold the experts, and the way back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from phalanx.comm.collectives import all_to_all, gather_rows
from phalanx.comm.mesh import Axis
from phalanx.model.matmul import grouped_linear
from phalanx.model.unit import UnitModule, swiglu
from phalanx.spec.holdings import Unit
from phalanx.spec.layout import even_split
from phalanx.spec.shape import Experts


class Routing(NamedTuple):
    """Sums over counted tokens, one for each expert, from which the balance loss is made."""

    load: Tensor
    probability: Tensor


def route(logits: Tensor, counted: Tensor, experts: Experts) -> tuple[Tensor, Tensor, Routing]:
    """Each token's experts and their weights. Padding is routed like any token, but is left out of the sums."""
    probabilities = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    weights, chosen = probabilities.topk(experts.top_k)
    if experts.normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    load = _count(chosen, counted[:, None].expand_as(chosen).long(), experts.count)
    return chosen, weights.to(logits.dtype), Routing(load, (probabilities * counted[:, None]).sum(0))


class ExpertBank(UnitModule):
    """The experts of one layer that live on this rank."""

    gate_up: Tensor
    down: Tensor

    def __init__(self, unit: Unit, dtype: torch.dtype, count: int, ep: Axis) -> None:
        super().__init__(unit, dtype)
        self.count, self.ep = count, ep

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        order = chosen.flatten().argsort(stable=True)
        back = _inverse(order)
        counts = _count(chosen, torch.ones_like(chosen), self.count)
        rows = _TakeRows.apply(hidden, order, back, chosen.shape[1])
        rows = self._compute(rows, counts) if self.ep.size == 1 else self._compute_elsewhere(rows, counts)
        rows = _TakeRows.apply(rows, back, order, 1)
        return (rows.view(*chosen.shape, -1) * weights[..., None]).sum(1)

    def _compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0).int()
        gate_up = grouped_linear(rows, self.gate_up, ends, self.later)
        return self.cheap_to_redo(lambda both: grouped_linear(swiglu(both), self.down, ends, self.later), gate_up)

    # Row counts change with every call here, and kernels recompiled for them would not keep the same bits.
    @torch.compiler.disable
    def _compute_elsewhere(self, rows: Tensor, counts: Tensor) -> Tensor:
        owned = [even_split(self.count, self.ep.size, rank) for rank in range(self.ep.size)]
        mine = slice(owned[self.ep.index].start, owned[self.ep.index].stop)
        everyone = gather_rows(counts[None], self.ep)
        # The one wait for the device in a layer: a dropless all-to-all needs its sizes on the host.
        on_host = everyone.cpu()
        sends = [int(part.sum()) for part in on_host[self.ep.index].split([len(experts) for experts in owned])]
        receives = on_host[:, mine].sum(1).tolist()

        arrived = all_to_all(rows, sends, receives, self.ep)
        arriving = everyone[:, mine]
        experts = torch.arange(arriving.shape[1], device=rows.device).repeat(self.ep.size)
        order = experts.repeat_interleave(arriving.flatten(), output_size=len(arrived)).argsort(stable=True)
        back = _inverse(order)
        results = self._compute(_TakeRows.apply(arrived, order, back, 1), arriving.sum(0))
        return all_to_all(_TakeRows.apply(results, back, order, 1), receives, sends, self.ep)


class _TakeRows(torch.autograd.Function):
    """Repeats each row `copies` times and permutes the lot.

    With the inverse permutation at hand the backward pass is a gather too, which needs no atomic additions and so
    keeps its bits on a GPU.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, back: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(back)
        ctx.copies = copies
        return rows.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _count(chosen: Tensor, amounts: Tensor, experts: int) -> Tensor:
    """Like `bincount`, which would wait for the device to learn its length."""
    return chosen.new_zeros(experts).scatter_add_(0, chosen.flatten(), amounts.flatten())
