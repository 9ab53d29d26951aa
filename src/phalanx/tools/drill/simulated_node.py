"""Simulates a node without processes: the real agent's state machine, and a stand-in for its worker group.

Everything that simulates a fleet builds on these two classes: `phalanx drill --simulate`, the tests of the protocol,
and the coordinator's benchmark. They differ only in their clock, their network, and what their ranks do.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from phalanx.health.flight_recorder import FlightRecord
from phalanx.runtime.agent.state import AgentState
from phalanx.runtime.protocol import Address, Failure, FailureKind, Heartbeat, RankOutcome, SnapshotShardId, Start


@dataclass(eq=False, kw_only=True)
class SimulatedWorkers:
    """Ranks that run until they are failed, finished or halted, and that die at once when they are killed."""

    running: bool = True
    overdue: bool = False
    frozen: bool = False
    stop_requested: bool = False
    result: RankOutcome | None = None
    failures: list[Failure] = field(default_factory=list)
    flight_records: list[FlightRecord] = field(default_factory=list)

    def fail(self, rank: int, kind: FailureKind, message: str | None = None) -> None:
        if self.running:  # The list is made anew, since a heartbeat that has been sent still refers to the old one.
            self.failures = [*self.failures, Failure(rank, message or f"Rank {rank}: {kind}.", kind)]

    def finish(self, result: RankOutcome) -> None:
        self.running, self.result = False, result

    def poll(self, now: float) -> bool:
        return self.running and bool(self.failures)

    def halt(self, now: float) -> None:
        self.running = False

    def request_stop(self) -> None:
        self.stop_requested = True


class SimulatedNode:
    """One life of an agent. Pass the coordinator's replies to `state.receive`."""

    def __init__(
        self, name: str, address: Address, start_workers: Callable[[Start], SimulatedWorkers], now: float
    ) -> None:
        self.name = name
        self.address = address
        self.leaving: str | None = None
        """Holds the signal that has asked it to stop."""
        self.workers = SimulatedWorkers(running=False)
        self._start_workers = start_workers
        self.state = AgentState(name, str(address), address, self.workers, self._start, now)

    @property
    def running(self) -> bool:
        return self.workers.running

    def heartbeat(self, now: float, snapshot_shards: list[SnapshotShardId], **fields: Any) -> Heartbeat:
        """Builds a heartbeat. Like the real agent, it lists its snapshots only while no rank can change them."""
        shards = [] if self.running else snapshot_shards
        return self.state.heartbeat(now, leaving=self.leaving, snapshot_shards=shards, **fields)

    def _start(self, start: Start) -> SimulatedWorkers:
        self.workers = self._start_workers(start)
        return self.workers
