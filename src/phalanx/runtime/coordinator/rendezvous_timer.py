"""How many nodes a job needs, and how long the coordinator waits for them."""

from collections.abc import Collection
from dataclasses import dataclass

from phalanx.runtime.coordinator.event_buffer import EventBuffer
from phalanx.runtime.coordinator.membership import Node, have_begun
from phalanx.runtime.protocol import JobOutcome

FIRST_ROLL_CALL_SECONDS = 30.0
"""A job that may run smaller waits this long for all its nodes before its first start."""
SETTLE_SECONDS = 2.0
"""Nodes and signals come in bunches. This is how long the last of a bunch is waited for."""


@dataclass(frozen=True)
class ElasticConfig:
    sizes: tuple[int, ...]
    """The node counts that the job can run on."""
    spares: int
    ranks_per_node: int
    wait_seconds: float
    failures: int = 0
    watched_seconds: float = 0.0
    saved_step: int = 0
    """The run's record before this coordinator."""


class RendezvousTimer:
    """The timers of one spell, which lasts while a generation is gathered or while it runs."""

    def __init__(self, rules: ElasticConfig, event_buffer: EventBuffer, now: float) -> None:
        self._rules, self._event_buffer, self._began = rules, event_buffer, now
        self._settled_at: float | None = None
        self._said_waiting = False

    def settled(self, holds: bool, now: float) -> bool:
        """Whether something has held for a moment."""
        self._settled_at = (self._settled_at or now + SETTLE_SECONDS) if holds else None
        return self._settled_at is not None and now >= self._settled_at

    def awaits_more(self, nodes: Collection[Node], now: float) -> bool:
        """Before the first start, waits a while for the rest of the job. Afterwards, runs on whatever is at hand."""
        ready, full = sum(node.ready for node in nodes), max(self._rules.sizes)
        if have_begun(nodes) or ready >= full + self._rules.spares:
            return False
        if ready < len(nodes):
            return True
        return now - self._began < FIRST_ROLL_CALL_SECONDS if ready < full else not self.settled(True, now)

    def has_waited(self, now: float) -> bool:
        return now - self._began > SETTLE_SECONDS

    def wait_with_too_few(self, nodes: int, now: float) -> JobOutcome | None:
        """Gives the job's end once the wait is over."""
        self._event_buffer.answer_faults("waiting for nodes")
        here = f"{nodes} of the {min(self._rules.sizes)} nodes that the job needs"
        if now - self._began > self._rules.wait_seconds:
            return JobOutcome(
                "failed",
                f"Only {here} came within cluster.wait_seconds ({self._rules.wait_seconds:g}). Every node must run the "
                "same command, see the same run_dir and reach the others. That command resumes the run.",
                too_few_nodes=True,
            )
        if not self._said_waiting and self.has_waited(now):
            self._said_waiting = True
            self._event_buffer.notice(f"Waiting, with {here}.")
        return None
