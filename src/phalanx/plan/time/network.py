"""What collectives cost on three tiers of network: a node's links, the rails between nodes, the links between pods.

A group is `size` ranks that lie `stride` apart. All such groups talk at once, so each rank has one rail's bandwidth.
"""

from functools import lru_cache
from typing import NamedTuple

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.time.constants import Constants


class CollectiveGroup(NamedTuple):
    size: int
    latency: float
    """Once round the ring."""
    bandwidth: float
    hop_latency: float
    exchange_bandwidth: float
    """For all-to-all, which cannot pool its node's rails as a ring does."""
    tier: str

    def gather(self, whole_bytes: float) -> float:
        """An all-gather or a reduce-scatter."""
        return self.latency + whole_bytes * (1 - 1 / self.size) / self.bandwidth

    def all_reduce(self, whole_bytes: float) -> float:
        """By a ring, or by a tree where that has the lower latency."""
        latency = min(self.latency, self.size.bit_length() * self.hop_latency)
        return 2 * (latency + whole_bytes * (1 - 1 / self.size) / self.bandwidth)

    def all_to_all(self, own_bytes: float) -> float:
        latency = min(self.latency, self.size.bit_length() * self.hop_latency)
        return latency + own_bytes * (1 - 1 / self.size) / self.exchange_bandwidth


@lru_cache(maxsize=4096)
def _group(size: int, stride: int, hardware: Hardware, constants: Constants) -> CollectiveGroup:
    span, per_node = size * stride, hardware.devices_per_node
    inner, inner_latency = _node_link(min(size, per_node), hardware, constants)
    if size == 1 or hardware.rail_link is None or span <= per_node:
        return CollectiveGroup(size, (size - 1) * inner_latency, inner, inner_latency, inner, "node")
    local = max(1, per_node // stride)
    rail, rail_latency = _rail_link(hardware, constants)
    hops = min(size - 1, -(-size // local))
    latency = hops * rail_latency + (size - 1 - hops) * inner_latency
    ring, exchange, tier = local * rail, rail * (size - 1) / max(size - local, 1), "rail"
    if 0 < (pod := hardware.pod_devices) < span:
        # A ring leaves a pod once, so only the ranks at its edge share the uplinks. All-to-all has no such edge.
        crowding = min(stride * local, pod) / pod * hardware.oversubscription
        exchange /= max(1.0, (1 - pod / span) * hardware.oversubscription)
        if crowding > 1:
            ring, tier = ring / crowding, "pod"
    if local > 1:
        exchange = min(exchange, inner * (size - 1) / (local - 1))
        if inner < ring:
            ring, tier = inner, "node"
    return CollectiveGroup(size, latency, ring, rail_latency, exchange, tier)


def group(size: int, stride: int, ranks: int, hardware: Hardware, constants: Constants) -> CollectiveGroup:
    """The slowest group of an axis: where its span does not divide a node, some groups straddle two."""
    span, per_node = size * stride, hardware.devices_per_node
    if size == 1 or hardware.rail_link is None or ranks <= per_node or span > per_node or per_node % span == 0:
        return _group(size, stride, hardware, constants)
    return _group(size, per_node, hardware, constants)


def send(size_bytes: float, stride: int, ranks: int, hardware: Hardware, constants: Constants) -> tuple[float, str]:
    """The slowest of the sends from each rank to the one `stride` further on, and its tier."""
    if hardware.rail_link is None or ranks <= hardware.devices_per_node:
        bandwidth, latency = _node_link(2, hardware, constants)
        return latency + size_bytes / bandwidth, "node"
    bandwidth, latency = _rail_link(hardware, constants)
    pod = hardware.pod_devices
    crowding = min(stride, pod) / pod * hardware.oversubscription if 0 < pod < ranks else 1.0
    return latency + size_bytes * max(1.0, crowding) / bandwidth, "pod" if crowding > 1 else "rail"


def _node_link(members: int, hardware: Hardware, constants: Constants) -> tuple[float, float]:
    link = hardware.node_link
    if hardware.measured:
        return link.bandwidth, link.latency
    meshed = hardware.peer_bandwidth * max(1, members - 1) if hardware.peer_bandwidth else link.bandwidth
    return min(link.bandwidth, meshed) * constants.node_link, link.latency * constants.node_latency


def _rail_link(hardware: Hardware, constants: Constants) -> tuple[float, float]:
    assert hardware.rail_link is not None
    return hardware.rail_link.bandwidth * constants.rail_link, hardware.rail_link.latency * constants.rail_latency
