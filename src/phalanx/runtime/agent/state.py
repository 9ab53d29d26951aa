"""The agent's side of the protocol, as a pure state machine: when ranks may start, and when they must die."""

from dataclasses import dataclass, field
from typing import Any

from phalanx.runtime.protocol import LEASE_SECONDS, CoordinatorHistory, HeartbeatReply, Start


@dataclass
class AgentState:
    floor: int = 0
    """A promise never to run a generation up to this one."""
    generation: int = 0
    place: int = 0
    nodes: int = 0
    judged: int = 0
    scan_after: int = 0
    coordinator: str | None = None
    membership: int = 0
    history: CoordinatorHistory | None = None
    barred: set[str] = field(default_factory=set)
    _answered: float = float("-inf")

    def hear(self, order: HeartbeatReply) -> bool:
        """Returns False for an order that a newer one has overtaken."""
        if order.answers < self._answered:
            return False
        self._answered = order.answers
        self.floor, self.judged = max(self.floor, order.floor), max(self.judged, order.judged)
        self.coordinator, self.membership = order.coordinator, order.membership
        self.scan_after = max(self.scan_after, order.scan_after)
        self.barred.update(order.barred)
        return True

    def begin(self, start: Start, now: float) -> bool:
        """Whether to start these ranks. Ask only while none are running."""
        if start.generation <= max(self.floor, self.generation) or not self._leased(now):
            return False
        self.generation, self.place, self.nodes = start.generation, start.place, start.nodes
        self.history = start.history
        return True

    def may_run(self, now: float) -> bool:
        if not self._leased(now):
            self.give_up()
        return self.generation > self.floor

    def give_up(self) -> None:
        self.floor = max(self.floor, self.generation)

    def fields(self, running: bool) -> dict[str, Any]:
        """Its part of a `Heartbeat`."""
        names = ("floor", "generation", "place", "nodes", "coordinator", "membership", "scan_after")
        return {name: getattr(self, name) for name in names} | {
            "running": running,
            "history": None if running else self.history,
            "barred": [] if running else sorted(self.barred),
        }

    def _leased(self, now: float) -> bool:
        return now - self._answered < LEASE_SECONDS
