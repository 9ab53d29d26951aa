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

from phalanx.fleet.protocol import Failure
from phalanx.fleet.rank import run_rank
from phalanx.fleet.recorder import Recorder
from phalanx.fleet.seat import Seat
from phalanx.fleet.server import ForkServer
from phalanx.fleet.slot import anonymous_memory
from phalanx.fleet.team import Team
from phalanx.fleet.vault import Vault
from phalanx.health.flight import Flight
from phalanx.health.patience import joining_seconds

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


class Crew:
    def __init__(self, server: ForkServer, report: Callable[..., None], frozen_seconds: float) -> None:
        self.team = Team(server, report)
        self.flights: list[Flight] = []
        self.halted_at: float | None = None
        self.overdue = self.frozen = False
        self._frozen_seconds = frozen_seconds
        self._watched: dict[int, tuple[Recorder, _Counter, _Counter]] = {}

    def start(self, entry: str, argument: Any, first: Seat, vault: Vault, store: socket.socket, now: float) -> None:
        pickled = pickle.dumps(argument)
        for local_rank, pair in enumerate(vault.own):
            seat = replace(first, rank=first.rank + local_rank, local_rank=local_rank)
            with open(anonymous_memory("recorder"), "rb") as memory:  # noqa: PTH123
                recorder = Recorder(memory.fileno())
                recorder.enter("starting", joining_seconds(seat.world_size))
                fds = [memory.fileno(), *(slot.fd for slot in pair), *[store.fileno()] * (seat.rank == 0)]
                self.team.add(seat.rank, partial(run_rank, entry, pickled, seat), fds)
            self._watched[seat.rank] = recorder, _Counter(0, now), _Counter(0, now)

    @property
    def failures(self) -> list[Failure]:
        """Nothing until the ranks are halted, when the causes and not only the complaints are in."""
        return list(self.team.failures.values()) if self.halted_at is not None else []

    @property
    def result(self) -> str | None:
        if not self.team.pids or len(self.team.results) < len(self.team.pids):
            return None
        return "finished" if all(self.team.results.values()) else "stopped"

    def watch(self, now: float) -> bool:
        """Returns whether a rank has failed."""
        self.team.listen()
        self.overdue, self.frozen = True, False
        for rank, pid in self.team.running().items():
            recorder, moves, pulses = self._watched[rank]
            if recorder.link_error:
                self.team.failures.setdefault(rank, Failure(rank, f"Rank {rank}: {LINK_ERROR}", "lost peer"))
            self.overdue &= moves.age(recorder.moves, now) > recorder.allowance
            self.frozen |= pulses.age(recorder.pulses, now) > self._frozen_seconds and _is_suspended(pid)
        return self.team.failure_to_blame(now, BLAME_SECONDS) is not None

    def halt(self, now: float) -> None:
        """Reads the recorders while the ranks still stand where they were, then kills them."""
        if self.halted_at is not None:
            return
        self.halted_at = now
        self.team.disown()
        for rank, (recorder, _, pulses) in self._watched.items():
            if rank not in self.team.results:
                pid = self.team.running().get(rank)
                silent = recorder.pulses > 0 and pulses.age(recorder.pulses, now) > PULSELESS_SECONDS
                suspended = pid is not None and _is_suspended(pid)
                flight = recorder.read(rank, frozen=suspended or (pid is not None and silent))
                self.flights.append(replace(flight, suspended=suspended))
        self.team.signal(signal.SIGSTOP, signal.SIGKILL)  # Stopped first, so that none sees another die and complains.
        self.team.server.wake()

    def ask_to_stop(self) -> None:
        self.team.signal(signal.SIGTERM, signal.SIGCONT)


def _is_suspended(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
