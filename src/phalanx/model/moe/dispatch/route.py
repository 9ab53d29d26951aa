"""Defines a route: the permutations and all-to-alls that take a rank's tokens to their experts.

It is a linear map, so its transpose is both the combine and the dispatch's backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from phalanx.model.moe.dispatch.ep_group import EpGroup


class Permutation(NamedTuple):
    """Copies rows by an index, in which a row may come several times. Its transpose sums the copies."""

    source: Tensor
    """Holds the row of which each copy is made."""
    by_row: Tensor
    """Holds the copies, in the order of their rows."""
    starts: Tensor
    """Says where each row's copies begin in `by_row`."""

    @classmethod
    def of(cls, index: Tensor, rows: int) -> "Permutation":
        rising, by_row = index.sort(stable=True)
        return cls(index, by_row, torch.searchsorted(rising, torch.arange(rows, device=index.device)))

    def spread(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.source)

    def collect(self, copies: Tensor) -> Tensor:
        """Sums each row's copies in a fixed order. Atomic additions would not keep their bits on a GPU."""
        if not len(copies):
            return copies.new_zeros(len(self.starts), copies.shape[1])
        return F.embedding_bag(self.by_row, copies, self.starts, mode="sum")


def count(ids: Tensor, kinds: int, amounts: Tensor | None = None) -> Tensor:
    """Counts as `bincount` does, which would wait for the device to learn its length."""
    amounts = torch.ones_like(ids) if amounts is None else amounts
    return ids.new_zeros(kinds).scatter_add_(0, ids.flatten(), amounts.flatten())


Payload = Sequence[Tensor]
"""A payload is hidden states, alone or with their gate weights, which travel too so that a device can sum its experts'
results."""


class ExpertSlots(NamedTuple):
    """Where a layer's experts are. Slots are numbered through the ranks in order."""

    starts: tuple[int, ...]
    """Holds the first slot of each rank, and then the number of slots."""
    rank_of: Tensor

    @classmethod
    def of(cls, sizes: Sequence[int], device: torch.device) -> "ExpertSlots":
        starts = tuple(sum(sizes[:rank]) for rank in range(len(sizes) + 1))
        return cls(starts, torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(device))

    def on(self, rank: int) -> range:
        return range(self.starts[rank], self.starts[rank + 1])


class ChosenSlots(NamedTuple):
    """Where a layer's experts are, and the [tokens, k] slots that this rank's tokens chose."""

    slots: ExpertSlots
    chosen: Tensor


@dataclass(frozen=True)
class Hop:
    """Rows are copied by `permutations`, one for each tensor of the payload, and then sent by an all-to-all."""

    permutations: tuple[Permutation, Permutation]
    sends: Sequence[int] = ()
    """Holds the number of rows that go to each rank. It is empty for a hop that stays on the rank."""
    receives: Sequence[int] = ()
    waves: bool = False
    unpacks_gates: bool = False
    """Says whether each row has all its token's gates before this hop, and only one after it."""


@dataclass(frozen=True)
class Route:
    """The hops of one dispatch. `out` is the dispatch, and `back` the combine."""

    ep_group: EpGroup
    hops: Sequence[Hop]
    counts: Tensor
    """At the end the rows are in the order of this rank's slots, and each slot has this many."""
    top_k: int

    def out(self, payload: Payload) -> Payload:
        for hop in self.hops:
            if hop.unpacks_gates:
                payload = [payload[0], *(gates.reshape(-1, 1) for gates in payload[1:])]
            payload = [permutation.spread(rows) for permutation, rows in zip(hop.permutations, payload, strict=False)]
            if hop.sends:
                payload = self.ep_group.all_to_all(payload, hop.sends, hop.receives, 1 if hop.waves else 0)
        return payload

    def back(self, payload: Payload) -> Payload:
        for hop in reversed(self.hops):
            if hop.sends:
                payload = self.ep_group.all_to_all(payload, hop.receives, hop.sends, -1 if hop.waves else 0)
            payload = [
                permutation.collect(rows.contiguous())
                for permutation, rows in zip(hop.permutations, payload, strict=False)
            ]
            if hop.unpacks_gates:
                payload = [payload[0], *(gates.view(-1, self.top_k) for gates in payload[1:])]
        return payload


DispatchAlgorithm = Callable[[EpGroup, ExpertSlots, Tensor, int], Route]
"""Plans the way for [tokens, k] chosen slots, given the bytes in a row. Every rank of the group calls it together."""
