"""The hops that each dispatcher makes, and the bytes that they carry, if tokens choose their experts evenly."""

import math
from typing import NamedTuple

from phalanx.plan.workload import Workload
from phalanx.spec.model.shape import MoeShape

COUNT_BYTES, SLOT_BYTES = 8, 4


class HopTraffic(NamedTuple):
    """An all-to-all among `ranks` that lie `stride` apart."""

    ranks: int
    stride: int
    rows: float
    """For each token, counting those that stay on the rank."""


class Tiers(NamedTuple):
    in_node: float
    between_nodes: float


class Passes(NamedTuple):
    """How often in a step a layer's tokens go out, its experts run, their results come back, and backward runs."""

    out: int
    computed: int
    back: int
    backward: int


def node_ranks(workload: Workload, ep: int) -> int:
    return math.gcd(ep, workload.node_ranks)


def held_experts(workload: Workload, experts: MoeShape, ep: int) -> int:
    """Those with which a rank computes."""
    if workload.placement == "balanced" and ep > 1:
        return workload.slots or -(-2 * experts.count // ep)
    return -(-experts.count // ep)


def gathered_elements(workload: Workload, experts: MoeShape, ep: int) -> int:
    """The whole experts that `balanced` brings to a rank for each forward pass of a layer."""
    balanced = workload.placement == "balanced" and ep > 1
    return balanced * held_experts(workload, experts, ep) * 3 * workload.shape.hidden * experts.width


def legs(workload: Workload, experts: MoeShape, ep: int) -> list[HopTraffic]:
    width = node_ranks(workload, ep)
    # A token takes a replica in its own node if there is one, as if the group were only as large as holds them all.
    nodes = min(ep // width, -(-experts.count // (held_experts(workload, experts, ep) * width)))
    nodes = nodes if workload.placement == "balanced" else ep // width
    if workload.dispatch == "plain":
        return [HopTraffic(nodes * width, 1, experts.top_k)]
    devices = places_needed(experts, nodes * width, workload.clustering)
    if workload.dispatch == "dedup" or width in (1, ep):
        return [HopTraffic(nodes * width, 1, devices)]
    levelling = [HopTraffic(1, 1, 1.0)] * (workload.dispatch == "rail")  # Even routing leaves it nothing to move.
    return [
        *levelling,
        HopTraffic(nodes, width, places_needed(experts, nodes, workload.clustering)),
        HopTraffic(width, 1, devices),
    ]


def places_needed(experts: MoeShape, places: int, clustering: float = 0.0) -> float:
    """Of `places` that hold equal runs of the experts, how many have one of a token's."""
    limit = None if experts.limit is None or experts.limit.order else experts.limit
    groups, chosen = (limit.groups, limit.per_token) if limit else (experts.groups, experts.top_groups)
    size = experts.count / groups

    def missed(held: float) -> float:
        return math.prod(max(1 - held / (chosen * size - turn), 0) for turn in range(experts.top_k))

    # A place has a part of one group, or some whole groups, of which `shared` are open to the token.
    spanned, held = max(groups // places, 1), experts.count / places
    unused = sum(
        math.comb(spanned, shared) * math.comb(groups - spanned, chosen - shared) * missed(held * shared / spanned)
        for shared in range(min(spanned, chosen) + 1)
    )
    at_random = places * (1 - unused / math.comb(groups, chosen))
    return clustering * math.ceil(experts.top_k / held) + (1 - clustering) * at_random


def layer_bytes(workload: Workload, experts: MoeShape, ep: int, tokens: int, element: int, passes: Passes) -> Tiers:
    """What the rank with most experts sends for one layer in a step."""
    width, route, own = node_ranks(workload, ep), legs(workload, experts, ep), -(-experts.count // ep)
    # It keeps more of its own rows than the mean rank does, and answers more of the others'.
    sends, answers = (experts.count - own) / (experts.count * (1 - 1 / ep)), own * ep / experts.count
    if workload.placement == "balanced":
        sends = answers = 1
    row, gates, slots, counts = workload.shape.hidden * element, element, 0, experts.count
    if workload.dispatch != "plain":
        gates, slots, counts = experts.top_k * element, experts.top_k * SLOT_BYTES, ep * len(route)
    if workload.dispatch == "plain" and workload.placement == "balanced":
        counts = ep * held_experts(workload, experts, ep)
    counts += ep // width * (workload.dispatch == "rail")
    each_row = sends * (passes.out * (row + gates + slots) + passes.backward * row)
    each_row += answers * (passes.back * row + passes.backward * (row + gates))
    weights = gathered_elements(workload, experts, ep) * element * (passes.computed + passes.backward)
    to_each = [(leg, tokens * leg.rows * each_row / leg.ranks) for leg in route]
    to_each.append((HopTraffic(ep, 1, 0), passes.out * counts * COUNT_BYTES + weights / ep))
    near = [min(leg.ranks, max(width // leg.stride, 1)) for leg, _ in to_each]
    return Tiers(
        sum((local - 1) * size for (_, size), local in zip(to_each, near, strict=True)),
        sum((leg.ranks - local) * size for (leg, size), local in zip(to_each, near, strict=True)),
    )
