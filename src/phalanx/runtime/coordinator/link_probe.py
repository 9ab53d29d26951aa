"""Finds a dead link between two members. The coordinator cannot see one, since both still answer it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from phalanx.runtime.faults import Fault
from phalanx.runtime.protocol import Address, Heartbeat
from phalanx.runtime.rendezvous.wire import Channel

NEIGHBOURS = 32
"""A node calls this many on each side. So up to 65 nodes try every pair, and more try new pairs in each generation."""
RETRY_SECONDS = 0.5


def node_ranks_to_probe(node_rank: int, nodes: int, generation: int) -> list[int]:
    """Returns the members that one node should call in this generation."""
    farthest = nodes // 2
    distances = [1 + (generation * NEIGHBOURS + each) % farthest for each in range(min(NEIGHBOURS, farthest))]
    return sorted({(node_rank + side * distance) % nodes for distance in distances for side in (1, -1)})


def find_dead_link(members: Sequence[Heartbeat]) -> Fault | None:
    """Blames the node with the most dead links. Of two ends that are alike, leaving out either will do."""
    names = {member.address: member.name for member in members}
    pairs = {frozenset((each.name, names[far])) for each in members for far in each.unreachable if far in names}
    if not pairs:
        return None
    ends = Counter(name for pair in pairs for name in pair)
    worst = max(ends, key=lambda name: (ends[name], name))
    other = min(name for pair in pairs if worst in pair for name in pair - {worst})
    more = f" and {ends[worst] - 1} more" if ends[worst] > 1 else ""
    return Fault("hang", "link", f"The link from node {worst} to node {other}{more} is dead.", node=worst)


class LinkProbe:
    """Calls each address in the background until it answers, for as long as that is `wanted`."""

    def __init__(self, addresses: Sequence[Address], secret: bytes, wanted: Callable[[], bool]) -> None:
        self._failing = dict.fromkeys(addresses, False)
        for address in addresses:
            threading.Thread(target=self._call, args=(address, secret, wanted), name="link_probe", daemon=True).start()

    @property
    def unreachable(self) -> list[Address]:
        return [address for address, failing in self._failing.items() if failing]

    def _call(self, address: Address, secret: bytes, wanted: Callable[[], bool]) -> None:
        while True:
            try:
                Channel.to(address, secret).close()
                self._failing[address] = False
            except OSError:
                self._failing[address] = True
                time.sleep(RETRY_SECONDS)
            if not (self._failing[address] and wanted()):
                return
