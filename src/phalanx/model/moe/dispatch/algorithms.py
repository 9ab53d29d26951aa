"""Implements the dispatch algorithms of `moe.dispatch`, each of which plans a `Route`.

`plain` is the usual all-to-all. The others go in hops, each of which carries a token to a rank once, however many of
its experts lie that way.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.model.moe.dispatch.ep_group import EpGroup
from phalanx.model.moe.dispatch.route import DispatchAlgorithm, ExpertSlots, Hop, Permutation, Route, count
from phalanx.spec.config.moe import RailPath, RailSettings


def plain(ep_group: EpGroup, slots: ExpertSlots, chosen: Tensor, row_bytes: int) -> Route:
    """Sends one row for each of a token's experts, straight to the rank that holds it."""
    tokens, top_k = chosen.shape
    ep, own = ep_group.ep, slots.on(ep_group.ep.index)
    everyone = ep_group.all_gather(count(chosen, slots.starts[-1]))
    # The one wait for the device in a layer: a dropless all-to-all needs its sizes on the host.
    on_host = everyone.cpu()
    sends = [int(on_host[ep.index, slots.starts[rank] : slots.starts[rank + 1]].sum()) for rank in range(ep.size)]
    receives = on_host[:, own.start : own.stop].sum(1).tolist()
    pairs = chosen.flatten().argsort(stable=True)
    permutations = Permutation.of(pairs // top_k, tokens), Permutation.of(pairs, len(pairs))

    arriving = everyone[:, own.start : own.stop]
    local = torch.arange(len(own), device=chosen.device).repeat(ep.size)
    by_slot = local.repeat_interleave(arriving.flatten(), output_size=sum(receives)).argsort(stable=True)
    sort = Permutation.of(by_slot, len(by_slot))
    ep_group.traffic.rows += len(by_slot)
    return Route(
        ep_group, [Hop(permutations, sends, receives, unpacks_gates=True), Hop((sort, sort))], arriving.sum(0), top_k
    )


ELSEWHERE = -1
"""Stands for a slot that another copy of the token is going to."""


class MultiHopRouteBuilder:
    """Builds a route hop by hop, by sending the chosen slots ahead of the tokens."""

    def __init__(self, ep_group: EpGroup, slots: ExpertSlots, chosen: Tensor) -> None:
        self.ep_group, self._slots = ep_group, slots
        self._chosen = chosen
        self._hops: list[Hop] = []

    @property
    def ranks(self) -> Tensor:
        """Returns the rank where each choice of each row here ends. That is meaningless for a choice that has gone
        elsewhere.
        """
        return self._slots.rank_of[self._chosen]

    def hop(self, via: Tensor, waves: bool = False) -> None:
        """Adds a hop. `via` holds, for each row and choice, the rank to go to next."""
        chosen, size, own = self._chosen, self.ep_group.ep.size, self.ep_group.ep.index
        via = via.where(chosen != ELSEWHERE, size)
        wanted = torch.zeros(size + 1, len(chosen), dtype=torch.bool, device=via.device).scatter_(0, via.T, True)[:size]
        sizes = self.ep_group.all_gather(wanted.sum(1)).cpu()
        ranks, rows = wanted.nonzero().unbind(1)
        permutation = Permutation.of(rows.contiguous(), len(chosen))
        sends, receives = sizes[own].tolist(), sizes[:, own].tolist()
        leaving = chosen[rows].where(via[rows] == ranks[:, None], ELSEWHERE).int()
        self._chosen = self.ep_group.all_to_all([leaving], sends, receives, 1 if waves else 0)[0].long()
        self._hops.append(Hop((permutation, permutation), sends, receives, waves))

    def cross_nodes(self, waves: bool = False) -> None:
        """Adds a hop to the rank on this one's rail in each node."""
        width = self.ep_group.node_ranks
        if self.ep_group.nodes > 1:
            self.hop(self.ranks // width * width + self.ep_group.ep.index % width, waves)

    def finish(self, last_hop: bool = True) -> Route:
        if last_hop:
            self.hop(self.ranks)
        rows, top_k = self._chosen.shape
        own = self._slots.on(self.ep_group.ep.index)
        local = (self._chosen.flatten() - own.start).where(self._chosen.flatten() != ELSEWHERE, len(own))
        counts = count(local, len(own) + 1)[:-1]
        pairs = local.argsort(stable=True)[: int(counts.sum())]
        self.ep_group.traffic.rows += rows
        expand = Hop((Permutation.of(pairs // top_k, rows), Permutation.of(pairs, rows * top_k)), unpacks_gates=True)
        return Route(self.ep_group, [*self._hops, expand], counts, top_k)


def dedup(ep_group: EpGroup, slots: ExpertSlots, chosen: Tensor, row_bytes: int) -> Route:
    """Routes as Occult does, sending one copy of a token for each device."""
    return MultiHopRouteBuilder(ep_group, slots, chosen).finish()


def two_hop(ep_group: EpGroup, slots: ExpertSlots, chosen: Tensor, row_bytes: int) -> Route:
    """Routes as TerraceMoE does, sending one copy for each node over the slow links, and from there one for each
    device.
    """
    builder = MultiHopRouteBuilder(ep_group, slots, chosen)
    builder.cross_nodes()
    return builder.finish(last_hop=ep_group.node_ranks > 1)


def rail(ep_group: EpGroup, slots: ExpertSlots, chosen: Tensor, row_bytes: int) -> Route:
    """Routes as RailWave does: in two hops, with each node's outgoing tokens levelled over its rails and sent to one
    node at a time.
    """
    builder, width, nodes = MultiHopRouteBuilder(ep_group, slots, chosen), ep_group.node_ranks, ep_group.nodes
    node_of = builder.ranks // width
    records = torch.zeros(len(chosen), nodes, dtype=torch.long, device=chosen.device).scatter_(1, node_of, 1)
    records[:, ep_group.node] = 0
    demand = ep_group.all_gather(records.sum(0)).view(nodes, width, nodes)
    path = choose_path(ep_group.rail, demand.cpu(), row_bytes)
    if path in ("rail", "joint") and width > 1 and nodes > 1:
        rails = proxies(records, demand[ep_group.node], ep_group.ep.index % width)
        builder.hop(ep_group.node * width + rails.gather(1, node_of))
    builder.cross_nodes(waves=path in ("waves", "joint"))
    return builder.finish(last_hop=width > 1)


def quotas(counts: Tensor) -> Tensor:
    """Returns even shares of `counts`, which is [rails, nodes]. Each node's remainder starts at another rail."""
    rails, nodes = (torch.arange(size, device=counts.device) for size in counts.shape)
    totals = counts.sum(0)
    takes_one_more = (rails[:, None] - nodes) % len(rails) < totals % len(rails)
    return totals // len(rails) + takes_one_more.long()


def proxies(records: Tensor, counts: Tensor, own: int) -> Tensor:
    """Returns the rail for each of this rank's [tokens, nodes] records. A node's j-th surplus fills its j-th gap."""
    quota = quotas(counts)
    number = records.cumsum(0) - 1 - quota[own]
    surplus_before = (counts - quota).clamp(min=0)[:own].sum(0)
    free_up_to = (quota - counts).clamp(min=0).cumsum(0)
    taker = torch.searchsorted(free_up_to.T.contiguous(), (number + surplus_before).T.contiguous(), right=True).T
    return taker.where((number >= 0) & (records > 0), own)


def choose_path(settings: RailSettings, demand: Tensor, row_bytes: int) -> RailPath:
    """Returns the path of the nearest eligible anchor, or `joint`. `demand` is [source node, rail, target node]."""
    if settings.path != "auto":
        return settings.path
    if not (settings.anchors and demand.any()):
        return "joint"
    payload = int(demand.sum()) * row_bytes / len(demand)
    skew = max(_concentration(rails) for rails in demand.sum(2).tolist())
    incast = _concentration(demand.sum((0, 1)).tolist())
    distances = {}
    for anchor in settings.anchors:
        size = math.log2(payload / anchor.payload_bytes)
        shape = skew - anchor.rail_skew, incast - anchor.incast
        if abs(size) <= math.log2(settings.payload_ratio) and max(map(abs, shape)) <= settings.tolerance:
            distances[anchor] = math.hypot(size, *shape)
    return min(distances, key=distances.__getitem__).path if distances else "joint"


def _concentration(amounts: Sequence[int]) -> float:
    """Returns 0 if they are level, and 1 if one has it all."""
    if len(amounts) == 1 or not any(amounts):
        return 0.0
    return (len(amounts) * max(amounts) / sum(amounts) - 1) / (len(amounts) - 1)


DISPATCHERS: dict[str, DispatchAlgorithm] = {"plain": plain, "dedup": dedup, "two-hop": two_hop, "rail": rail}
