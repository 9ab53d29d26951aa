"""Tracks what the job can be restored from: the in-memory snapshots that the nodes hold, and the last checkpoint on
disk.

A rescue is a generation that only writes a snapshot to disk, before the nodes that hold it leave.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from phalanx.runtime.faults import Fault
from phalanx.runtime.protocol import Address, CompleteSnapshot, Heartbeat, JobOutcome

SNAPSHOTS_OFFERED = 2
MAX_RESCUES = 2


class SnapshotTracker:
    """Chooses the snapshots for the next generation, and says whether one must first be rescued."""

    def __init__(self, saved_step: int, now: float) -> None:
        self._saved_step = saved_step
        self._folder_lost = False
        self._rollback_generation = 0
        self._holders_due = now
        self._rescues = 0
        self._failed_rescue: Fault | None = None
        """Says why the last rescue failed, until the job trains again."""

    def note_step(self) -> None:
        self._rescues, self._failed_rescue = 0, None

    def note_saved(self, step: int) -> None:
        self._saved_step = step

    def note_rollback(self, step: int, generation: int) -> None:
        self._saved_step, self._rollback_generation = step, generation

    def lose_folder(self) -> None:
        self._folder_lost = True

    def expect_holders_until(self, deadline: float) -> None:
        """Sets how long lost nodes, which may yet come back with their snapshots, are waited for."""
        self._holders_due = deadline

    def restorable(self, nodes: Sequence[Heartbeat], now: float) -> list[CompleteSnapshot] | None:
        """Returns the snapshots to offer, or None while it is worth waiting for nodes that hold a later one.

        A brief outage of the network takes many nodes at once, and the next generation would overwrite the rest.
        """
        if self._rollback_generation:
            nodes = [self._without_stale_shards(node) for node in nodes]
        snapshots = complete_snapshots(nodes)
        if now < self._holders_due and shards_are_missing(nodes, snapshots, self._saved_step):
            return None
        return snapshots

    def needs_rescue(self, snapshots: Sequence[CompleteSnapshot]) -> bool:
        on_disk = 0 if self._folder_lost else self._saved_step
        return bool(snapshots) and snapshots[0].step > on_disk and self._rescues < MAX_RESCUES

    def allow_more_rescues(self) -> None:
        self._rescues = 0

    def note_rescue_began(self) -> None:
        self._rescues += 1

    def note_rescue_ended(self, saved: bool, faults: Sequence[Fault]) -> None:
        """Notes the end of an attempt to save a snapshot to disk.

        A rescue that lost a node or a rank is tried again. One that the disk refused has used its own tries.
        """
        if saved or any(fault.kind == "run" for fault in faults):
            self._rescues = MAX_RESCUES
        self._failed_rescue = faults[0] if faults else None

    def with_unsaved_steps(self, outcome: JobOutcome) -> JobOutcome:
        """Adds to the job's outcome that its last steps could not be saved, if so.

        A stop that the disk would not take has failed. One whose nodes were taken away meanwhile is still a stop.
        """
        fault = self._failed_rescue
        if fault is None:
            return outcome
        if fault.kind != "run":
            words = f"The steps after {self._saved_step} could not be saved. {fault.evidence}"
            return replace(outcome, message=f"{outcome.message} {words}".lstrip())
        status = "failed" if outcome.status == "stopped" else outcome.status
        return replace(outcome, status=status, message=f"{outcome.message} {fault.evidence}".lstrip())

    def _without_stale_shards(self, node: Heartbeat) -> Heartbeat:
        """Returns the heartbeat without the shards from before the last rollback. A node that has been idle since
        before a rollback holds snapshots that look further on.
        """
        shards = [shard for shard in node.snapshot_shards if shard.generation >= self._rollback_generation]
        return replace(node, snapshot_shards=shards)


def complete_snapshots(nodes: Iterable[Heartbeat]) -> list[CompleteSnapshot]:
    """Returns the furthest snapshots of which these nodes hold every shard, the furthest first."""
    holders: dict[tuple[int, int, int], dict[int, list[Address]]] = defaultdict(dict)
    for node in nodes:
        for shard in node.snapshot_shards:
            holders[shard.generation, shard.step, shard.ranks].setdefault(shard.rank, []).append(node.address)
    complete = [
        CompleteSnapshot(generation, step, ranks, by_rank)
        for (generation, step, ranks), by_rank in holders.items()
        if len(by_rank) == ranks
    ]
    complete.sort(key=lambda snapshot: (snapshot.step, snapshot.generation, snapshot.ranks), reverse=True)
    return complete[:SNAPSHOTS_OFFERED]


def shards_are_missing(nodes: Iterable[Heartbeat], complete: Sequence[CompleteSnapshot], saved_step: int) -> bool:
    """Returns whether a snapshot that was once complete is ahead of all that can be restored now."""
    best = max(saved_step, complete[0].step) if complete else saved_step
    ahead = {shard.step for node in nodes for shard in node.snapshot_shards if shard.step > best}
    # One snapshot past a complete one proves nothing, since it may have been under way.
    under_way = 1 if complete else 0
    return len(ahead) > under_way


def needed_by(snapshot: CompleteSnapshot, ranks: range, world_size: int) -> CompleteSnapshot:
    """Cuts the list of holders down for one node, since a large job's full list is too long to send to every node.

    While the job keeps its size a rank needs only its own shard. Otherwise rank 0 gets the list, and tells the others.
    """
    if snapshot.ranks != world_size:
        return snapshot if 0 in ranks else replace(snapshot, holders={})
    return replace(snapshot, holders={rank: snapshot.holders[rank] for rank in ranks})
