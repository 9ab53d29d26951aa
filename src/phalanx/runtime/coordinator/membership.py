"""Tracks the nodes that a coordinator knows, and what they tell a newly elected one about its predecessor."""

from collections.abc import Collection

from phalanx.health.scans import Scan
from phalanx.runtime.faults import Fault
from phalanx.runtime.protocol import CoordinatorHistory, Heartbeat


class Node:
    """The coordinator's record of one node. A node that is lost and comes back gets a new record."""

    def __init__(self, heartbeat: Heartbeat, now: float) -> None:
        self.name = heartbeat.name
        self.heartbeat = heartbeat
        self.heard_at = now
        self.first_heartbeat = heartbeat
        """Holds the node's first heartbeat, which still tells of the coordinator before."""
        self.scan: Scan | None = None
        """Holds the latest result. Heartbeats leave it out while ranks run."""
        self.has_new_scan = False
        """Says whether the last heartbeat brought a new scan."""
        self.lost: str | None = None
        """Says why the coordinator has given it up."""
        self.dismissed = False
        """Says whether the node was signalled, and may leave while the job goes on."""

    @property
    def ready(self) -> bool:
        return self.heartbeat.warm and not self.heartbeat.running

    def has_fenced(self, generation: int) -> bool:
        """Returns whether it has no ranks, and has promised to start none of that generation or an earlier one."""
        return not self.heartbeat.running and self.heartbeat.fenced_generation >= generation

    def update(self, heartbeat: Heartbeat, now: float) -> None:
        self.heartbeat, self.heard_at = heartbeat, now
        self.has_new_scan = heartbeat.scan not in (None, self.scan)
        self.scan = heartbeat.scan or self.scan

    def mark_lost(self, why: str) -> None:
        self.lost = why

    def set_dismissed(self, dismissed: bool) -> None:
        self.dismissed = dismissed


def have_begun(nodes: Collection[Node]) -> bool:
    """Returns whether any of these nodes has had ranks of this job, or holds a snapshot of them."""
    return any(node.heartbeat.generation or node.heartbeat.snapshot_shards for node in nodes)


def all_back(nodes: Collection[Node], last_generation: int) -> bool:
    """Returns whether only one of the last coordinator's nodes is missing, and its generation is known to be broken."""
    counts = [node.first_heartbeat.known_nodes for node in nodes if node.first_heartbeat.known_nodes]
    has_a_member = last_generation > 0 and any(node.first_heartbeat.generation == last_generation for node in nodes)
    # A spare has snapshots only of a job on one node, which then is the missing one.
    has_a_shard = any(shard.generation == last_generation for node in nodes for shard in node.heartbeat.snapshot_shards)
    return (has_a_member or has_a_shard) and len(counts) >= max(counts) - 1


def inherited_history(nodes: Collection[Node]) -> CoordinatorHistory:
    """Returns the history that was handed to the newest generation."""
    newest = max((node.heartbeat for node in nodes), key=lambda heartbeat: heartbeat.generation)
    return newest.history or CoordinatorHistory()


def lost_coordinator(nodes: Collection[Node], successor: str, ranks_per_node: int) -> Fault | None:
    """Describes the loss of the last coordinator. Returns None if nobody knew it, as when a killed job starts again."""
    heartbeats = [node.first_heartbeat for node in nodes if node.first_heartbeat.coordinator]
    if not heartbeats:
        return None
    newest = max(heartbeats, key=lambda each: (each.generation, each.fenced_generation))
    present = {each.node_rank for each in heartbeats if each.generation == newest.generation}
    missing = set(range(newest.nodes)) - present
    rank = missing.pop() * ranks_per_node if len(missing) == 1 else None
    evidence = f"Node {newest.coordinator}, the coordinator, stopped answering. Node {successor} took its place."
    return Fault("node_lost", "lost", evidence, rank, newest.coordinator)
