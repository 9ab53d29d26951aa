"""One generation's ranks on this node: started, timed through their flight recorders, and halted."""

import pickle
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil

from phalanx.health.flight_recorder import FlightRecord
from phalanx.health.timeouts import joining_seconds
from phalanx.runtime.process.flight_recorder import FlightRecorder
from phalanx.runtime.process.fork_server import ForkServer
from phalanx.runtime.process.host_memory import anonymous_memory
from phalanx.runtime.process.rank import RankContext, run_rank
from phalanx.runtime.process.worker_group import WorkerGroup
from phalanx.runtime.protocol import Failure
from phalanx.runtime.snapshots import SnapshotStore

PULSELESS_SECONDS = 2.0
BLAME_SECONDS = 1.0
"""How long a complaint of a lost peer waits for that peer's own story."""
LINK_ERROR = "NCCL reported an asynchronous error. Its watchdog has written the details to standard error."


@dataclass
class _Counter:
    value: int
    changed: float

    def age(self, value: int, now: float) -> float:
        if value != self.value:
            self.value, self.changed = value, now
        return now - self.changed


class GenerationWorkers:
    def __init__(self, server: ForkServer, report: Callable[..., None], frozen_seconds: float) -> None:
        self.worker_group = WorkerGroup(server, report)
        self.flights: list[FlightRecord] = []
        self.halted_at: float | None = None
        self.overdue = self.frozen = False
        self._frozen_seconds = frozen_seconds
        self._watched: dict[int, tuple[FlightRecorder, _Counter, _Counter]] = {}

    def start(
        self,
        entry: str,
        argument: Any,
        first: RankContext,
        snapshot_store: SnapshotStore,
        store: socket.socket,
        now: float,
    ) -> None:
        pickled = pickle.dumps(argument)
        for local_rank, pair in enumerate(snapshot_store.own):
            rank_context = replace(first, rank=first.rank + local_rank, local_rank=local_rank)
            with open(anonymous_memory("recorder"), "rb") as memory:  # noqa: PTH123
                recorder = FlightRecorder(memory.fileno())
                recorder.enter("starting", joining_seconds(rank_context.world_size))
                fds = [memory.fileno(), *(slot.fd for slot in pair), *[store.fileno()] * (rank_context.rank == 0)]
                self.worker_group.add(rank_context.rank, partial(run_rank, entry, pickled, rank_context), fds)
            self._watched[rank_context.rank] = recorder, _Counter(0, now), _Counter(0, now)

    @property
    def failures(self) -> list[Failure]:
        """Nothing until the ranks are halted, when the causes and not only the complaints are in."""
        return list(self.worker_group.failures.values()) if self.halted_at is not None else []

    @property
    def result(self) -> str | None:
        if not self.worker_group.pids or len(self.worker_group.results) < len(self.worker_group.pids):
            return None
        return "finished" if all(self.worker_group.results.values()) else "stopped"

    def watch(self, now: float) -> bool:
        """Returns whether a rank has failed."""
        self.worker_group.listen()
        self.overdue, self.frozen = True, False
        for rank, pid in self.worker_group.running().items():
            recorder, moves, pulses = self._watched[rank]
            if recorder.link_error:
                self.worker_group.failures.setdefault(rank, Failure(rank, f"Rank {rank}: {LINK_ERROR}", "lost peer"))
            self.overdue &= moves.age(recorder.progress_count, now) > recorder.timeout
            self.frozen |= pulses.age(recorder.alive_count, now) > self._frozen_seconds and _is_suspended(pid)
        return self.worker_group.failure_to_blame(now, BLAME_SECONDS) is not None

    def halt(self, now: float) -> None:
        """Reads the recorders while the ranks still stand where they were, then kills them."""
        if self.halted_at is not None:
            return
        self.halted_at = now
        self.worker_group.disown()
        for rank, (recorder, _, pulses) in self._watched.items():
            if rank not in self.worker_group.results:
                pid = self.worker_group.running().get(rank)
                silent = recorder.alive_count > 0 and pulses.age(recorder.alive_count, now) > PULSELESS_SECONDS
                suspended = pid is not None and _is_suspended(pid)
                flight = recorder.read(rank, frozen=suspended or (pid is not None and silent))
                self.flights.append(replace(flight, suspended=suspended))
        self.worker_group.signal(
            signal.SIGSTOP, signal.SIGKILL
        )  # Stopped first, so that none sees another die and complains.
        self.worker_group.server.wake()

    def ask_to_stop(self) -> None:
        self.worker_group.signal(signal.SIGTERM, signal.SIGCONT)


def _is_suspended(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
