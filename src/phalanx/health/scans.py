"""Compares the results of a quick self-test between devices or nodes, to find those that are wrong or slow."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median

MIN_PEERS = 3
SLOW = 0.6
SLOW_ON_CPU = 0.2
"""These are shares of the median's speed. A sound core runs at half its speed if its sibling thread is busy."""


@dataclass(frozen=True)
class Scan:
    """The result of a quick self-test of a device or a node, which computes known answers and times a matmul."""

    make: str = ""
    """This stands for the hardware and the software. Only scans of one make can be compared."""
    digest: str = ""
    """Holds a digest of the bits that a seeded computation gave."""
    flops: float = 0.0
    on_cpu: bool = True
    faults: list[str] = field(default_factory=list)
    """Holds a phrase for each wrong answer."""
    trouble: str | None = None
    """Says why the test gave no answers, if it did not run."""
    hung: bool = False
    """Says whether the trouble is that it ran out of time."""


def wrong(scans: Mapping[str, Scan]) -> dict[str, str]:
    """Says what is wrong with each that missed a known answer, or that a strict majority of its make outvotes."""
    found = {name: "; ".join(scan.faults) for name, scan in scans.items() if scan.faults}
    for peers in _by_make(scans):
        [(usual, votes)] = Counter(scan.digest for scan in peers.values()).most_common(1)
        for name, scan in peers.items():
            if scan.digest != usual and 2 * votes > len(peers):
                found.setdefault(name, f"a seeded computation gave other bits than on {votes} of {len(peers)} alike")
    return found


def slow(scans: Mapping[str, Scan]) -> dict[str, str]:
    """Says how slow each is that falls far below the median of its make."""
    found = {}
    for peers in _by_make(scans):
        usual = median(scan.flops for scan in peers.values())
        for name, scan in peers.items():
            if scan.flops < usual * (SLOW_ON_CPU if scan.on_cpu else SLOW):
                found[name] = f"it multiplies at {scan.flops / usual:.0%} of the median speed of {len(peers)} alike"
    return found


def of_node(devices: Mapping[str, Scan]) -> Scan:
    """Merges the scans of a node's devices into one, after comparing them with each other."""
    scans = devices.values()
    return Scan(
        make="+".join(sorted({scan.make for scan in scans})),
        digest="+".join(sorted({scan.digest for scan in scans})),
        flops=min(scan.flops for scan in scans),
        on_cpu=all(scan.on_cpu for scan in scans),
        faults=[f"on {name}, {fault}" for name, fault in wrong(devices).items()],
    )


def _by_make(scans: Mapping[str, Scan]) -> Iterator[dict[str, Scan]]:
    groups: dict[str, dict[str, Scan]] = defaultdict(dict)
    for name, scan in scans.items():
        if scan.digest:
            groups[scan.make][name] = scan
    return (peers for peers in groups.values() if len(peers) >= MIN_PEERS)
