"""Estimates what collectives cost on three tiers of network: a node's links, the rails between nodes, the links between
pods.

A group is `size` ranks that lie `stride` apart. All such groups talk at once, so each rank has one rail's bandwidth.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from phalanx.plan.cluster.hardware import Hardware, Link
from phalanx.plan.time.constants import Constants

Tier = Literal["node", "rail", "pod"]


class CollectiveGroup(NamedTuple):
    """The latencies and bandwidths of a process group. Its methods return seconds."""

    size: int
    ring_latency: float
    """Holds the latency of going once round the ring."""
    ring_bandwidth: float
    hop_latency: float
    all_to_all_bandwidth: float
    """Holds the bandwidth of an all-to-all. It cannot pool its node's rails as a ring does, so it has a bandwidth of
    its own."""
    ring_tier: Tier
    """Holds the tier that limits a ring."""
    all_to_all_tier: Tier

    def all_gather(self, whole_bytes: float) -> float:
        """Returns the seconds of an all-gather. A reduce-scatter takes as long."""
        return self.ring_latency + whole_bytes * (1 - 1 / self.size) / self.ring_bandwidth

    def all_reduce(self, whole_bytes: float) -> float:
        return 2 * (self._ring_or_tree_latency() + whole_bytes * (1 - 1 / self.size) / self.ring_bandwidth)

    def all_to_all(self, own_bytes: float) -> float:
        return self._ring_or_tree_latency() + own_bytes * (1 - 1 / self.size) / self.all_to_all_bandwidth

    def _ring_or_tree_latency(self) -> float:
        return min(self.ring_latency, self.size.bit_length() * self.hop_latency)


class Send(NamedTuple):
    """The time of a point-to-point message, and the tier that limits it."""

    seconds: float
    tier: Tier


def collective_group(size: int, stride: int, ranks: int, hardware: Hardware, constants: Constants) -> CollectiveGroup:
    """Returns the slowest group of an axis, in a job of `ranks`."""
    span, per_node = size * stride, hardware.devices_per_node
    has_several_nodes = hardware.rail_link is not None and ranks > per_node
    if size > 1 and has_several_nodes and span <= per_node and per_node % span:
        # The span does not divide a node, so some groups straddle two, and are as slow as one with a rank on each.
        stride = per_node
    return _collective_group(size, stride, hardware, constants)


def send(size_bytes: float, stride: int, ranks: int, hardware: Hardware, constants: Constants) -> Send:
    """Returns the slowest of the sends from each rank to the one `stride` further on."""
    if hardware.rail_link is None or ranks <= hardware.devices_per_node:
        link = _node_link(2, hardware, constants)
        return Send(link.latency + size_bytes / link.bandwidth, "node")
    link, pod = _rail_link(hardware, constants), hardware.pod_devices
    slowdown = min(stride, pod) / pod * hardware.oversubscription if 0 < pod < ranks else 1.0
    return Send(link.latency + size_bytes * max(1.0, slowdown) / link.bandwidth, "pod" if slowdown > 1 else "rail")


@lru_cache(maxsize=4096)
def _collective_group(size: int, stride: int, hardware: Hardware, constants: Constants) -> CollectiveGroup:
    span, per_node = size * stride, hardware.devices_per_node
    node = _node_link(min(size, per_node), hardware, constants)
    if size == 1 or hardware.rail_link is None or span <= per_node:
        return CollectiveGroup(
            size, (size - 1) * node.latency, node.bandwidth, node.latency, node.bandwidth, "node", "node"
        )

    rail = _rail_link(hardware, constants)
    local_ranks = max(1, per_node // stride)
    rail_hops = min(size - 1, -(-size // local_ranks))
    ring_latency = rail_hops * rail.latency + (size - 1 - rail_hops) * node.latency
    ring = local_ranks * rail.bandwidth
    all_to_all = rail.bandwidth * (size - 1) / max(size - local_ranks, 1)
    ring_tier: Tier = "rail"
    all_to_all_tier: Tier = "rail"
    pod = hardware.pod_devices
    if 0 < pod < span:
        # A ring leaves a pod once, so only the ranks at its edge share the uplinks. All-to-all has no such edge.
        ring_slowdown = min(stride * local_ranks, pod) / pod * hardware.oversubscription
        if ring_slowdown > 1:
            ring, ring_tier = ring / ring_slowdown, "pod"
        all_to_all_slowdown = (1 - pod / span) * hardware.oversubscription
        if all_to_all_slowdown > 1:
            all_to_all, all_to_all_tier = all_to_all / all_to_all_slowdown, "pod"
    if local_ranks > 1:
        if node.bandwidth < ring:
            ring, ring_tier = node.bandwidth, "node"
        within_node = node.bandwidth * (size - 1) / (local_ranks - 1)
        if within_node < all_to_all:
            all_to_all, all_to_all_tier = within_node, "node"
    return CollectiveGroup(size, ring_latency, ring, rail.latency, all_to_all, ring_tier, all_to_all_tier)


def _node_link(members: int, hardware: Hardware, constants: Constants) -> Link:
    """Returns what collectives among so many of a node's devices reach, as opposed to what the hardware states."""
    link = hardware.node_link
    if hardware.measured:
        return link
    bandwidth = link.bandwidth
    if hardware.peer_bandwidth:
        bandwidth = min(bandwidth, hardware.peer_bandwidth * max(1, members - 1))
    return Link(bandwidth * constants.node_link, link.latency * constants.node_latency)


def _rail_link(hardware: Hardware, constants: Constants) -> Link:
    assert hardware.rail_link is not None
    return Link(hardware.rail_link.bandwidth * constants.rail_link, hardware.rail_link.latency * constants.rail_latency)
