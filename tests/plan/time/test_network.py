from dataclasses import replace

import pytest

from phalanx.plan.cluster.hardware import Link, load_hardware
from phalanx.plan.time.constants import Constants
from phalanx.plan.time.network import collective_group, send

IDEAL = Constants(node_link=1, rail_link=1, node_latency=1, rail_latency=1)
CLUSTER = replace(load_hardware("h100-sxm"), node_link=Link(400e9, 0), rail_link=Link(25e9, 0))
PODS = replace(CLUSTER, pod_devices=64, oversubscription=4)


def test_collectives_in_a_node_cost_what_nccl_tests_count():
    ring = collective_group(4, 1, 8, replace(CLUSTER, node_link=Link(100e9, 1e-5)), IDEAL)
    assert ring.all_gather(1e9) == pytest.approx(3e-5 + 0.75e9 / 100e9)
    assert ring.all_reduce(1e9) == pytest.approx(6e-5 + 1.5e9 / 100e9)
    assert ring.all_to_all(1e9) == pytest.approx(3e-5 + 0.75e9 / 100e9)
    assert collective_group(1, 1, 8, CLUSTER, IDEAL).all_reduce(1e9) == 0


@pytest.mark.parametrize(
    ("size", "stride", "hardware", "bandwidth", "tier"),
    [
        (8, 1, CLUSTER, 400e9, "node"),
        (16, 1, CLUSTER, 8 * 25e9, "rail"),  # a node's eight ranks pool their rails
        (16, 4, CLUSTER, 2 * 25e9, "rail"),
        (16, 8, CLUSTER, 25e9, "rail"),
        (3, 1, CLUSTER, 25e9, "rail"),  # ranks 6, 7 and 8 straddle two nodes
        (16, 8, PODS, 25e9, "rail"),  # one node in eight is at the pod's edge, which 1:4 carries
        (4, 64, PODS, 25e9 / 4, "pod"),
        (2, 1, load_hardware("mi300x"), 64e9, "node"),
        (8, 1, load_hardware("mi300x"), 448e9, "node"),
    ],
)
def test_a_ring_goes_at_its_slowest_link(size, stride, hardware, bandwidth, tier):
    ring = collective_group(size, stride, 768, hardware, IDEAL)
    assert (ring.ring_bandwidth, ring.ring_tier) == (pytest.approx(bandwidth), tier)


def test_all_to_all_sends_each_ranks_remote_share_down_its_own_rail():
    assert collective_group(32, 1, 32, CLUSTER, IDEAL).all_to_all(32e6) == pytest.approx(24e6 / 25e9)


def test_a_send_crosses_the_tier_between_its_stages():
    assert send(1e9, 4, 8, CLUSTER, IDEAL) == (pytest.approx(1 / 400), "node")
    assert send(1e9, 8, 256, PODS, IDEAL) == (pytest.approx(1 / 25), "rail")
    assert send(1e9, 64, 256, PODS, IDEAL) == (pytest.approx(4 / 25), "pod")
