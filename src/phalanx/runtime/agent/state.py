"""Implements the agent's side of the protocol: what a heartbeat says, when ranks may start, and when they must die.

It does no I/O. The real agent, `phalanx drill --simulate` and the tests' simulated fleet all run this one class, each
with workers and a clock of its own.
"""

from collections.abc import Callable
from typing import Any, Protocol

from phalanx.health.flight_recorder import FlightRecord
from phalanx.runtime.protocol import (
    LEASE_SECONDS,
    Address,
    CoordinatorHistory,
    Event,
    Failure,
    Heartbeat,
    HeartbeatReply,
    JobOutcome,
    RankOutcome,
    Start,
)

UNANSWERED_LEAVE_SECONDS = 3.0
"""A signalled node without ranks waits this long for a coordinator to let it go."""


class Workers(Protocol):
    """One generation's ranks on this node. `WorkerGroup` is the real one, and says what each member means."""

    @property
    def running(self) -> bool: ...
    @property
    def overdue(self) -> bool: ...
    @property
    def frozen(self) -> bool: ...
    @property
    def result(self) -> RankOutcome | None: ...
    @property
    def failures(self) -> list[Failure]: ...
    @property
    def flight_records(self) -> list[FlightRecord]: ...
    def poll(self, now: float) -> bool: ...
    def halt(self, now: float) -> None: ...
    def request_stop(self) -> None: ...


class AgentState:
    """Keeps a node's promises: it runs no generation that it has fenced, and none without a lease."""

    def __init__(
        self,
        name: str,
        incarnation: str,
        address: Address,
        workers: Workers,
        start_workers: Callable[[Start], Workers],
        now: float,
    ) -> None:
        """Sets up the state of an agent that has not joined yet. `workers` is an empty group, which stands in until
        `start_workers` is first called.
        """
        self.fenced_generation = 0
        self.generation = 0
        self.node_rank = 0
        self.scan_after = 0
        self.partner: Address | None = None
        self.standing_by = False
        self.history: CoordinatorHistory | None = None
        self._name = name
        self._incarnation = incarnation
        self._address = address
        self._workers = workers
        self._start_workers = start_workers
        self._nodes = 0
        self._closed_generation = 0
        self._coordinator: str | None = None
        self._known_nodes = 0
        self._excluded_hardware: set[str] = set()
        self._events: list[Event] = []
        self._stop_requested = False
        self._lease_began = float("-inf")
        self._answered_at = now

    def log(self, event: str, fields: dict[str, Any]) -> None:
        """Sends an event with the next heartbeat."""
        self._events.append((event, fields))

    def heartbeat(self, now: float, **node: Any) -> Heartbeat:
        """Builds the next heartbeat.

        `node` has the fields that only the caller knows, such as its snapshots, scan and telemetry.
        """
        workers, running = self._workers, self._workers.running
        evidence_wanted = not running and self._closed_generation < self.generation
        events, self._events = self._events, []
        return Heartbeat(
            name=self._name,
            incarnation=self._incarnation,
            sent=now,
            address=self._address,
            fenced_generation=self.fenced_generation,
            generation=self.generation,
            node_rank=self.node_rank,
            nodes=self._nodes,
            running=running,
            overdue=workers.overdue,
            frozen=workers.frozen,
            result=workers.result,
            failures=workers.failures if evidence_wanted or running else [],
            flight_records=workers.flight_records if evidence_wanted else [],
            events=events,
            coordinator=self._coordinator,
            known_nodes=self._known_nodes,
            history=None if running else self.history,
            excluded_hardware=[] if running else sorted(self._excluded_hardware),
            scan_after=self.scan_after,
            **node,
        )

    def receive(self, reply: HeartbeatReply, now: float) -> JobOutcome | None:
        """Does what the coordinator asks, unless a newer reply has overtaken this one. Returns the job's end if any."""
        if reply.heartbeat_sent < self._lease_began:
            return None
        self._lease_began, self._answered_at = reply.heartbeat_sent, now
        self.fenced_generation = max(self.fenced_generation, reply.fenced_generation)
        self._closed_generation = max(self._closed_generation, reply.closed_generation)
        self.scan_after = max(self.scan_after, reply.scan_after)
        self._coordinator, self._known_nodes = reply.coordinator, reply.known_nodes
        self._excluded_hardware.update(reply.excluded_hardware)
        self.partner, self.standing_by = reply.partner, reply.standing_by
        if reply.end:
            return reply.end

        self.supervise(now)
        if reply.start and self._may_start(reply.start, now):
            self._start(reply.start)
        if reply.stop and not self._stop_requested:
            self._stop_requested = True
            self._workers.request_stop()
        return None

    def supervise(self, now: float) -> None:
        """Kills the ranks if one has failed, if the lease has run out, or if their generation is fenced."""
        if self._workers.poll(now) or not self._has_lease(now):
            self.fence_own_generation()
        if self.generation <= self.fenced_generation:
            self._workers.halt(now)

    def fence_own_generation(self) -> None:
        self.fenced_generation = max(self.fenced_generation, self.generation)

    def replace_workers(self, workers: Workers) -> None:
        """Takes `workers` as all that is known of ranks that have vanished, and fences their generation."""
        self._workers = workers
        self.fence_own_generation()

    def may_leave_unanswered(self, now: float) -> bool:
        return not self._workers.running and now - self._answered_at > UNANSWERED_LEAVE_SECONDS

    def _has_lease(self, now: float) -> bool:
        return now - self._lease_began < LEASE_SECONDS

    def _may_start(self, start: Start, now: float) -> bool:
        is_new = start.generation > max(self.fenced_generation, self.generation)
        return is_new and not self._workers.running and self._has_lease(now)

    def _start(self, start: Start) -> None:
        self.generation, self.node_rank, self._nodes = start.generation, start.node_rank, start.nodes
        self.history = start.history
        self._events, self._stop_requested = [], False
        self._workers = self._start_workers(start)
