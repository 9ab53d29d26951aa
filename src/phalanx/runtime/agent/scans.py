"""Has this node's devices tested while it runs no ranks, each by a child of the fork server."""

import pkgutil
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

from phalanx.health.scans import Scan, of_node
from phalanx.runtime.coordinator.restart_policy import STRIKE_SECONDS
from phalanx.runtime.process.fork_server import ForkServer
from phalanx.runtime.process.rank import RankResult, discard_report
from phalanx.runtime.process.worker_group import WorkerGroup
from phalanx.runtime.protocol import Failure

SPARE_SECONDS = 600.0
"""Between the scans of a node that stands by."""


@dataclass(frozen=True)
class ScanSpec:
    entry: str
    """Is called with a device's type and index, and returns a `Scan`."""
    device_type: str
    devices: int
    limit_seconds: float


class Scanner:
    def __init__(self, routine: ScanSpec | None) -> None:
        self.result: Scan | None = None
        self.admitted = routine is None
        self.doubted = False
        """Its ranks keep crashing, or hung with no suspect, and the next ones should wait for a scan."""
        self._routine = routine
        self._worker_group: WorkerGroup | None = None
        self._began = self._due = self._crashed = float("-inf")
        self._hung_generation = 0

    @property
    def lines(self) -> list[Connection]:
        return list(self._worker_group.lines) if self._worker_group else []

    def note_failures(self, failures: Sequence[Failure], now: float) -> None:
        """One crash is ordinary, and no device sends SIGKILL."""
        if any(each.kind in ("error", "death") and "SIGKILL" not in each.message for each in failures):
            self.doubted = self._routine is not None and now - self._crashed < STRIKE_SECONDS
            self._crashed = now

    def note_hang(self, generation: int) -> None:
        """Takes the coordinator's order to scan after that generation, which is repeated until it has been heard."""
        if generation > self._hung_generation:
            self._hung_generation, self.doubted = generation, self._routine is not None

    def tend(self, server: ForkServer, standing_by: bool, now: float) -> None:
        """Call only while no rank runs. Never waits for a scan."""
        if not (routine := self._routine):
            return
        if worker_group := self._worker_group:
            worker_group.listen()
            if len(worker_group.results) == routine.devices:
                self._end(
                    of_node({f"device {index}": worker_group.results[index] for index in sorted(worker_group.results)}),
                    now,
                )
            elif failure := next(iter(worker_group.failures.values()), None):
                how = failure.message.partition(") ")[2] if failure.kind == "death" else f"raised {failure.message}"
                self._end(None if "SIGKILL" in how else Scan(trouble=f"on device {failure.rank} {how}"), now)
            elif now - self._began > routine.limit_seconds:
                self._end(Scan(trouble=f"hung for {routine.limit_seconds:g} s."), now)
        elif server.warm and (not self.admitted or self.doubted or (standing_by and now >= self._due)):
            self._worker_group, self._began = WorkerGroup(server, discard_report), now
            for index in range(routine.devices):
                self._worker_group.add(index, partial(_scan, routine, index), [])

    def make_way(self) -> None:
        """For ranks, which never wait for a spare's scan. The node is scanned as soon as it next stands by."""
        if self._worker_group:
            self._worker_group.signal(signal.SIGKILL)
            self._worker_group.close()
        self._worker_group, self._due = None, float("-inf")

    def _end(self, result: Scan | None, now: float) -> None:
        self.make_way()
        self.result, self._due = result or self.result, now + SPARE_SECONDS
        self.admitted, self.doubted = True, False


def _scan(routine: ScanSpec, index: int, agent_fd: int) -> None:
    agent = Connection(agent_fd)
    try:
        agent.send(RankResult(pkgutil.resolve_name(routine.entry)(routine.device_type, index)))
    except Exception as error:
        agent.send(Failure(index, f"{error!r:.300}.", "error"))
