"""Runs the coordinator on the node that holds the baton, and carries out its commands."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from phalanx.fleet.baton import Baton
from phalanx.fleet.coordinator import Coordinator, Fence, Resign
from phalanx.fleet.minutes import Log
from phalanx.fleet.protocol import Order, Status


class Journal(Protocol):
    """The run's one writer."""

    summary: dict[str, Any]
    folder_lost: bool

    def report(self, event: str, **fields: Any) -> None: ...


class Host:
    """The log is written by a thread of its own, so that a slow disk never makes a node look lost."""

    def __init__(
        self, coordinator: Coordinator, journal: Journal, clock: Callable[[], float], baton: Baton | None = None
    ) -> None:
        self.coordinator = coordinator
        self.over = False
        """It has resigned, or another node has taken the baton."""
        self._journal, self._clock, self._baton = journal, clock, baton
        self._lock = threading.Lock()
        self._next_tick = 0.0
        self._records: queue.Queue[Log | None] = queue.Queue()
        self._scribe = threading.Thread(target=self._write_records, name="scribe", daemon=True)
        self._scribe.start()

    def exchange(self, status: Status) -> Order | None:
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
            return replace(order, end=replace(order.end, summary=self._journal.summary))
        return order

    def tick(self) -> None:
        with self._lock:
            self._tick()

    def lose(self, status: Status, why: str) -> None:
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
        self._scribe.join()

    def _tick(self) -> None:
        """A tick looks at every node, so a large job has fewer of them."""
        now = self._clock()
        if self.over or now < self._next_tick:
            return
        self._next_tick = now + (len(self.coordinator.nodes) - 1) / 20_000
        if self._journal.folder_lost:
            self.coordinator.lose_folder()
        for command in self.coordinator.tick(now):
            match command:
                case Log(event, fields):
                    self._records.put(Log(event, {"time": time.time()} | fields))
                case Fence(generation) if self._baton and not self._baton.advance(generation):
                    self.over = True
                case Resign():
                    self.over = True

    def _write_records(self) -> None:
        while record := self._records.get():
            try:
                if self._baton is None or self._baton.renew():
                    self._journal.report(record.event, **record.fields)
            finally:
                self._records.task_done()
