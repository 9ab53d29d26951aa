"""A layer's dropless experts: all on this rank, or spread over several."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phalanx.model.linear import grouped_linear
from phalanx.model.module import UnitModule, swiglu
from phalanx.model.moe.dispatch.dispatcher import AsyncHandle, DispatchState, TokenDispatcher
from phalanx.model.moe.dispatch.route import ExpertSlots, count
from phalanx.spec.layout.layout import even_split
from phalanx.spec.layout.sharding import FsdpUnit

Multiply = Callable[[Tensor], Tensor]


class PendingOutput(NamedTuple):
    """The experts' output or, while that is on a trip, the ticket for it."""

    ticket: Tensor
    handle: AsyncHandle | None = None

    def settle(self) -> Tensor:
        return self.handle.wait(self.ticket)[0] if self.handle else self.ticket


class GroupedExperts(UnitModule):
    """`mix` is `send`, `answer` and `settle` with nothing in between."""

    gate_up: Tensor
    down: Tensor

    def __init__(self, unit: FsdpUnit, dtype: torch.dtype, count: int) -> None:
        super().__init__(unit, dtype)
        self.count = count

    def mix(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return self(hidden, chosen, weights)

    def send(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Any, ...]:
        return hidden, chosen, weights

    def answer(self, sent: tuple[Any, ...]) -> PendingOutput:
        return PendingOutput(self(*sent))

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        order = chosen.flatten().argsort(stable=True)
        back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        rows = _TakeRows.apply(hidden, order, back, chosen.shape[1])
        rows = self._compute(rows, _TakeRows.apply(weights.view(-1, 1), order, back, 1), count(chosen, self.count))
        return _TakeRows.apply(rows, back, order, 1).view(*chosen.shape, -1).sum(1)

    def _compute(self, rows: Tensor, gates: Tensor, counts: Tensor) -> Tensor:
        """The gates scale the narrow rows within an expert, so that its wide results need not be kept."""
        ends = counts.cumsum(0).int()
        widen, down = self._multiplier("gate_up", ends), self._multiplier("down", ends)

        def narrow(gate_up: Tensor, gates: Tensor) -> Tensor:
            return down(swiglu(gate_up) * gates)

        return self.cheap_to_redo(narrow, widen(rows), gates)

    def _multiplier(self, name: str, ends: Tensor) -> Multiply:
        """The weight is looked up at each use: ZeRO may have let it go and gathered it again by a recomputation."""
        return lambda rows: grouped_linear(rows, getattr(self, name), ends, self.later)


class ExpertParallelExperts(GroupedExperts):
    def __init__(self, unit: FsdpUnit, dtype: torch.dtype, count: int, token_dispatcher: TokenDispatcher) -> None:
        super().__init__(unit, dtype, count)
        self.token_dispatcher, ranks = token_dispatcher, token_dispatcher.ep_group.ep.size
        self.slots = ExpertSlots.of(
            [len(even_split(count, ranks, rank)) for rank in range(ranks)], token_dispatcher.ep_group.device
        )
        self.slot_of: Tensor | None = None
        """For each expert, unless it is in the slot of its own number."""

    def slots_for(self, chosen: Tensor) -> Tensor:
        return chosen if self.slot_of is None else self.slot_of[chosen]

    # Row counts change with every call here, and kernels recompiled for them would not keep the same bits.
    @torch.compiler.disable
    def mix(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return self.answer(self.send(hidden, chosen, weights)).settle()

    def send(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Any, ...]:
        dispatch_state = DispatchState(self.token_dispatcher, self.slots, self.slots_for(chosen))
        handle = dispatch_state.dispatch()
        return dispatch_state, handle, handle.start(hidden, weights)

    def answer(self, sent: tuple[Any, ...]) -> PendingOutput:
        dispatch_state, handle, ticket = sent
        rows, gates = handle.wait(ticket)
        handle = dispatch_state.combine()
        return PendingOutput(handle.start(self(rows, gates, dispatch_state.route.counts)), handle)

    def forward(self, rows: Tensor, gates: Tensor, counts: Tensor) -> Tensor:
        return self._compute(rows, gates, counts)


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
