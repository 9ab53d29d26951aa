"""A node's term as the coordinator of several: it keeps the baton fresh and answers the others.

Runs the coordinator on the node that holds the baton, and carries out its commands.
"""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from phalanx.runtime.coordinator.coordinator import Coordinator, Fence, Resign
from phalanx.runtime.coordinator.event_buffer import LogEvent
from phalanx.runtime.protocol import Heartbeat, HeartbeatReply
from phalanx.runtime.rendezvous.lease import ABANDONED, FREE, LeaderLease
from phalanx.runtime.rendezvous.wire import Channel, Port


class EventWriter(Protocol):
    """The run's one writer."""

    summary: dict[str, Any]
    folder_lost: bool

    def report(self, event: str, **fields: Any) -> None: ...


class CoordinatorRunner:
    """The log is written by a thread of its own, so that a slow disk never makes a node look lost."""

    def __init__(
        self,
        coordinator: Coordinator,
        event_writer: EventWriter,
        clock: Callable[[], float],
        lease: LeaderLease | None = None,
    ) -> None:
        self.coordinator = coordinator
        self.over = False
        """It has resigned, or another node has taken the baton."""
        self._event_writer, self._clock, self._lease = event_writer, clock, lease
        self._lock = threading.Lock()
        self._next_tick = 0.0
        self._records: queue.Queue[LogEvent | None] = queue.Queue()
        self._writer_thread = threading.Thread(target=self._write_records, name="event_writer", daemon=True)
        self._writer_thread.start()

    def exchange(self, status: Heartbeat) -> HeartbeatReply | None:
        """None if a live node has that name. Raises ConnectionError once this is no longer the coordinator."""
        with self._lock:
            known = self.coordinator.hear(status, self._clock())
            self._tick()
            if self.over or status.name not in self.coordinator.nodes:
                raise ConnectionError("the coordinator has gone")
            order = self.coordinator.order(status.name) if known else None
        if order and order.end:
            if self._records.unfinished_tasks:  # Nobody leaves before the log is complete.
                return replace(order, end=None)
            return replace(order, end=replace(order.end, summary=self._event_writer.summary))
        return order

    def tick(self) -> None:
        with self._lock:
            self._tick()

    def lose(self, status: Heartbeat, why: str) -> None:
        """Unless the node has been heard from since `status`."""
        with self._lock:
            if (node := self.coordinator.nodes.get(status.name)) and node.status is status:
                self.coordinator.lose(status.name, why)

    def heard_within(self, seconds: float) -> int:
        with self._lock:
            return sum(self._clock() - node.heard < seconds for node in self.coordinator.nodes.values())

    def close(self) -> None:
        self.over = True
        self._records.put(None)
        self._writer_thread.join()

    def _tick(self) -> None:
        """A tick looks at every node, so a large job has fewer of them."""
        now = self._clock()
        if self.over or now < self._next_tick:
            return
        self._next_tick = now + (len(self.coordinator.nodes) - 1) / 20_000
        if self._event_writer.folder_lost:
            self.coordinator.lose_folder()
        for command in self.coordinator.tick(now):
            match command:
                case LogEvent(event, fields):
                    self._records.put(LogEvent(event, {"time": time.time()} | fields))
                case Fence(generation) if self._lease and not self._lease.advance(generation):
                    self.over = True
                case Resign():
                    self.over = True

    def _write_records(self) -> None:
        while record := self._records.get():
            try:
                if self._lease is None or self._lease.renew():
                    self._event_writer.report(record.event, **record.fields)
            finally:
                self._records.task_done()


RENEW_SECONDS = 0.2
STRANDED_SECONDS = 4.0
"""A node that has had no answer for this long says so through the run's folder."""
FAREWELL_SECONDS = 3.0

Opening = AbstractContextManager[tuple[Coordinator, EventWriter] | None]


@dataclass(frozen=True)
class JobFingerprint:
    """What every node of a job must agree on, and what the first coordinator decides for all."""

    settings: dict[str, Any]
    decided: dict[str, Any]
    job_id: str


@dataclass(frozen=True)
class ServerResponse:
    order: HeartbeatReply | None
    """None if a live node has the caller's name."""


class CoordinatorServer:
    def __init__(self, lease: LeaderLease, port: Port, fingerprint: JobFingerprint, clock: Callable[[], float]) -> None:
        """Call with the baton just taken."""
        self.host: CoordinatorRunner | None = None
        self.over = False
        self._lease, self._port, self._fingerprint, self._clock = lease, port, fingerprint, clock
        self._held = ExitStack()
        self._parting_word = FREE
        self._callers: set[Channel] = set()
        self._stranded: dict[str, float] = {}
        lease.collect_stranded()
        threading.Thread(target=self._keep, name="lease_renewal", daemon=True).start()

    def open(self, opening: Opening) -> bool:
        """Returns False if the run has nothing left to do. Opening may take hours, as it tokenises the text."""
        if (opened := self._held.enter_context(opening)) is None:
            self._parting_word = "finished"
            return False
        self.host = CoordinatorRunner(*opened, self._clock, self._lease)
        self._held.callback(self.host.close)
        self._port.services["coordinator"] = self._answer
        return True

    def close(self) -> None:
        """Leaves word on the baton, for the nodes that are out of touch."""
        if outcome := self.host and self.host.coordinator.outcome:
            self._parting_word, deadline = outcome.status, time.monotonic() + FAREWELL_SECONDS
            while len(self._callers) > 1 and time.monotonic() < deadline:
                time.sleep(0.01)
        self._port.services.pop("coordinator", None)
        self._held.close()
        self.over = True
        self._lease.release(self._parting_word)
        for caller in list(self._callers):
            caller.hang_up()

    def _keep(self) -> None:
        while not self.over:
            host = self.host
            if host and self._outnumbered(host):
                self._parting_word, host.over = ABANDONED, True
            if not self._lease.renew() or (host and host.over):
                self.over = True
            if host:
                host.over |= self.over
                host.tick()
            time.sleep(RENEW_SECONDS)

    def _outnumbered(self, host: CoordinatorRunner) -> bool:
        """Whether more nodes cannot reach this one than can, in which case this is the side that is cut off."""
        now = self._clock()
        self._stranded |= dict.fromkeys(self._lease.collect_stranded(), now)
        stranded = sum(now - when < STRANDED_SECONDS for when in self._stranded.values())
        return stranded > max(1, host.heard_within(STRANDED_SECONDS))

    def _answer(self, channel: Channel) -> None:
        assert self.host is not None
        self._callers.add(channel)
        last = None
        try:
            with suppress(OSError):
                channel.send(self._fingerprint)
                while True:
                    status = channel.receive(Heartbeat)
                    order = self.host.exchange(status)
                    last = status if order else None
                    channel.send(ServerResponse(order))
        finally:
            self._callers.discard(channel)
            if last:
                self.host.lose(last, "closed its connection")
