"""Implements rank assignment: which nodes run the next generation, with which node ranks, and who copies snapshots to
whom.
"""

from collections.abc import Collection, Sequence

from phalanx.runtime.protocol import Heartbeat


def largest_size(sizes: Collection[int], nodes: int) -> int:
    """Returns the largest of the job's sizes that this many nodes can fill, or 0."""
    return max((size for size in sizes if size <= nodes), default=0)


def assign_node_ranks(
    sizes: Collection[int], nodes: Sequence[Heartbeat], suspects: Collection[str], deprioritised: Collection[str] = ()
) -> list[Heartbeat]:
    """Returns the next generation's members by node rank, or none if there are too few nodes.

    Suspects run only where the job could not run without them. Deprioritised nodes come after all others, but the job
    does not shrink to avoid them.
    """
    newest = max((node.generation for node in nodes), default=0)

    def is_survivor(node: Heartbeat) -> bool:
        return newest > 0 and node.generation == newest

    def preference(node: Heartbeat) -> tuple[bool, bool, bool, int, str]:
        last_node_rank = node.node_rank if is_survivor(node) else 0
        return node.name in suspects, node.name in deprioritised, not is_survivor(node), last_node_rank, node.name

    size = largest_size(sizes, sum(node.name not in suspects for node in nodes)) or min(sizes)
    chosen = sorted(nodes, key=preference)[:size]
    if len(chosen) < size:
        return []
    # Survivors keep their node ranks, and so find their own snapshots at hand.
    kept = {node.node_rank: node for node in chosen if is_survivor(node) and node.node_rank < size}
    newcomers = (node for node in chosen if kept.get(node.node_rank) is not node)
    return [kept.get(node_rank) or next(newcomers) for node_rank in range(size)]


def partner_node_rank(node_rank: int, nodes: int) -> int:
    """Returns the node that keeps copies of this one's snapshots: half the job away, as neighbours share racks."""
    return (node_rank + nodes // 2) % nodes
