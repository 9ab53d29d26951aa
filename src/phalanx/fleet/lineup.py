"""Who runs the next generation, in which places, and from which state."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from phalanx.fleet.protocol import Address, Snapshot, Status

SNAPSHOTS_OFFERED = 2


def largest_size(sizes: Collection[int], nodes: int) -> int:
    return max((size for size in sizes if size <= nodes), default=0)


def line_up(sizes: Collection[int], trusted: Sequence[Status], distrusted: Sequence[Status]) -> list[Status]:
    """Empty if there are too few. Distrusted nodes run only where the job could not run without them."""
    newest = max((node.generation for node in (*trusted, *distrusted)), default=0)

    def seniority(node: Status) -> tuple[bool, int, str]:
        veteran = node.generation == newest > 0
        return not veteran, node.place * veteran, node.name

    size = largest_size(sizes, len(trusted)) or min(sizes)
    chosen = [*sorted(trusted, key=seniority), *sorted(distrusted, key=seniority)][:size]
    if len(chosen) < size:
        return []
    # Survivors keep their places, and so find their own snapshots at hand.
    kept = {node.place: node for node in chosen if node.generation == newest > 0 and node.place < size}
    newcomers = (node for node in chosen if kept.get(node.place) is not node)
    return [kept.get(place) or next(newcomers) for place in range(size)]


def whole_snapshots(nodes: Iterable[Status]) -> list[Snapshot]:
    """The furthest first."""
    parts: dict[tuple[int, int, int], dict[int, list[Address]]] = defaultdict(dict)
    for node in nodes:
        for held in node.held:
            parts[held.step, held.generation, held.ranks].setdefault(held.rank, []).append(node.address)
    whole = sorted((key for key, holders in parts.items() if len(holders) == key[2]), reverse=True)
    return [
        Snapshot(generation, step, ranks, parts[step, generation, ranks])
        for step, generation, ranks in whole[:SNAPSHOTS_OFFERED]
    ]


def needed_by(snapshot: Snapshot, ranks: range, world_size: int) -> Snapshot:
    """While the job keeps its size a rank needs only its own part, and a large job's full list would be long."""
    if snapshot.ranks != world_size:
        return snapshot
    return replace(snapshot, holders={rank: snapshot.holders[rank] for rank in ranks})


def partner_place(place: int, nodes: int) -> int:
    """Half the job away, since neighbours share racks and switches."""
    return (place + nodes // 2) % nodes
