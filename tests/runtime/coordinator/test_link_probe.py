import socket
import time

import pytest

from phalanx.runtime.coordinator import link_probe
from phalanx.runtime.protocol import Heartbeat
from phalanx.runtime.rendezvous.wire import Port


@pytest.mark.parametrize(("nodes", "generations"), [(1, 1), (2, 1), (3, 1), (64, 1), (65, 1), (200, 4)])
def test_every_pair_is_probed_and_no_node_probes_many(nodes, generations):
    probed = [link_probe.node_ranks_to_probe(nodes // 3, nodes, 7 + number) for number in range(generations)]
    assert set().union(*probed) == set(range(nodes)) - {nodes // 3}
    assert max(map(len, probed)) <= 2 * link_probe.NEIGHBOURS


def test_the_node_that_most_cannot_reach_is_blamed():
    def blamed(**misses):
        members = [
            Heartbeat(name=name, incarnation="", sent=0, address=(name, 1), unreachable=[(far, 1) for far in missed])
            for name, missed in misses.items()
        ]
        fault = link_probe.find_dead_link(members)
        return fault and fault.node

    assert blamed(a="", b="a", c="a", d="") == "a"
    assert blamed(a="", b="z") is None


def test_a_probe_tells_of_an_address_until_it_answers(monkeypatch):
    def wait_until_unreachable(addresses):
        deadline = time.monotonic() + 60
        while probe.unreachable != addresses:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    monkeypatch.setattr(link_probe, "RETRY_SECONDS", 0.01)
    port = Port(("127.0.0.1", 0), b"secret")
    port.verify_request = lambda *request: False
    probe = link_probe.LinkProbe([port.address], b"secret", lambda: True)
    wait_until_unreachable([port.address])
    del port.verify_request
    wait_until_unreachable([])
    port.socket.shutdown(socket.SHUT_RDWR)
    port.shutdown()
    port.server_close()
