"""The nodes that a coordinator knows, and what they tell a new one about the coordinator before.

Who runs the next generation, in which places, and from which state.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from phalanx.health.scans import Scan
from phalanx.runtime.faults import Fault
from phalanx.runtime.protocol import Address, CompleteSnapshot, CoordinatorHistory, Heartbeat


@dataclass(eq=False)
class Node:
    """One stay of a node. If it is lost and comes back, it is a new one."""

    status: Heartbeat
    heard: float
    greeting: Heartbeat
    """Its first status, which tells of the coordinator before."""
    lost: str | None = None
    dismissed: bool = False
    scan: Scan | None = None

    @property
    def name(self) -> str:
        return self.status.name

    @property
    def ready(self) -> bool:
        return self.status.warm and not self.status.running

    def is_past(self, generation: int) -> bool:
        """Whether it has no ranks, and has promised to start none of that generation or an earlier one."""
        return not self.status.running and self.status.floor >= generation


def have_begun(nodes: Collection[Node]) -> bool:
    return any(node.status.generation or node.status.held for node in nodes)


def all_back(nodes: Collection[Node], last_generation: int) -> bool:
    """Whether only one of the last coordinator's nodes is missing, and its generation is known to be broken."""
    memberships = [node.greeting.membership for node in nodes if node.greeting.membership]
    broken = any(node.greeting.generation == last_generation > 0 for node in nodes)
    # A spare has snapshots only of a job on one node, which then is the missing one.
    broken |= any(held.generation == last_generation for node in nodes for held in node.status.held)
    return broken and len(memberships) >= max(memberships) - 1


def inherited_history(nodes: Collection[Node]) -> CoordinatorHistory:
    return max((node.status for node in nodes), key=lambda status: status.generation).history or CoordinatorHistory()


def lost_coordinator(nodes: Collection[Node], successor: str, ranks_per_node: int) -> list[Fault]:
    """Empty if nobody knew it, as when a job that was killed is started again."""
    greetings = [node.greeting for node in nodes if node.greeting.coordinator]
    if not greetings:
        return []
    checksum_recorder = max(greetings, key=lambda greeting: (greeting.generation, greeting.floor))
    present = {greeting.place for greeting in greetings if greeting.generation == checksum_recorder.generation}
    missing = set(range(checksum_recorder.nodes)) - present
    rank = missing.pop() * ranks_per_node if len(missing) == 1 else None
    evidence = (
        f"Node {checksum_recorder.coordinator}, the coordinator, stopped answering. Node {successor} took its place."
    )
    return [Fault("node_lost", "lost", evidence, rank, checksum_recorder.coordinator)]


SNAPSHOTS_OFFERED = 2


def largest_size(sizes: Collection[int], nodes: int) -> int:
    return max((size for size in sizes if size <= nodes), default=0)


def line_up(
    sizes: Collection[int], nodes: Sequence[Heartbeat], suspects: Collection[str], deprioritised: Collection[str] = ()
) -> list[Heartbeat]:
    """Empty if there are too few. Suspects run only where the job could not run without them.

    The benched come after all others, but the job does not shrink to avoid them.
    """
    newest = max((node.generation for node in nodes), default=0)

    def seniority(node: Heartbeat) -> tuple[bool, bool, bool, int, str]:
        veteran = node.generation == newest > 0
        return node.name in suspects, node.name in deprioritised, not veteran, node.place * veteran, node.name

    size = largest_size(sizes, sum(node.name not in suspects for node in nodes)) or min(sizes)
    chosen = sorted(nodes, key=seniority)[:size]
    if len(chosen) < size:
        return []
    # Survivors keep their places, and so find their own snapshots at hand.
    kept = {node.place: node for node in chosen if node.generation == newest > 0 and node.place < size}
    newcomers = (node for node in chosen if kept.get(node.place) is not node)
    return [kept.get(place) or next(newcomers) for place in range(size)]


def whole_snapshots(nodes: Iterable[Heartbeat]) -> list[CompleteSnapshot]:
    """The furthest first."""
    parts: dict[tuple[int, int, int], dict[int, list[Address]]] = defaultdict(dict)
    for node in nodes:
        for held in node.held:
            parts[held.step, held.generation, held.ranks].setdefault(held.rank, []).append(node.address)
    whole = sorted((key for key, holders in parts.items() if len(holders) == key[2]), reverse=True)
    return [
        CompleteSnapshot(generation, step, ranks, parts[step, generation, ranks])
        for step, generation, ranks in whole[:SNAPSHOTS_OFFERED]
    ]


def parts_are_missing(nodes: Iterable[Heartbeat], whole: Sequence[CompleteSnapshot], saved_step: int) -> bool:
    """Whether a snapshot that was once whole is ahead of all that can be restored now.

    One snapshot past a whole one proves nothing, since it may have been under way.
    """
    best = max(saved_step, whole[0].step if whole else 0)
    ahead = {held.step for node in nodes for held in node.held if held.step > best}
    return len(ahead) > bool(whole)


def needed_by(snapshot: CompleteSnapshot, ranks: range, world_size: int) -> CompleteSnapshot:
    """A large job's full list of holders is too long to send to every node.

    While the job keeps its size a rank needs only its own part. Otherwise rank 0 gets the list, and tells the others.
    """
    if snapshot.ranks != world_size:
        return snapshot if 0 in ranks else replace(snapshot, holders={})
    return replace(snapshot, holders={rank: snapshot.holders[rank] for rank in ranks})


def partner_place(place: int, nodes: int) -> int:
    """Half the job away, since neighbours share racks and switches."""
    return (place + nodes // 2) % nodes
