"""Runs one function on several ranks of this node, and watches them until all return or one fails."""

import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

from phalanx.errors import InputError, RunError
from phalanx.fleet.environment import choose_threads
from phalanx.fleet.rank import Failure, Report, Result, run_rank
from phalanx.fleet.seat import Seat, tell_nobody
from phalanx.fleet.server import POLL_SECONDS, ForkServer, describe_exit
from phalanx.fleet.signals import StopRequest

BLAME_SECONDS = 3
"""How long a rank's complaint of a lost peer waits for that peer's own story."""
ENDED_THE_JOB = "ended the job"


def launch(
    ranks: int,
    entry: str,
    argument: Any = None,
    *,
    device_type: str = "cpu",
    threads: int | str = "auto",
    node: str | None = None,
    report: Callable[..., None] = tell_nobody,
    stop: StopRequest | None = None,
    server: ForkServer | None = None,
) -> list[Any]:
    """Calls `entry` ("module:function") as `function(argument, seat)` on every rank, and returns the values by rank.

    The argument and the values are pickled. What ranks pass to `seat.report` reaches `report` here, and `stop` reaches
    `seat.stop_requested`. The first rank to fail ends all the others, and its error is raised as an `InputError` or a
    `RunError`. A `server` that is passed in serves further launches, unless this one fails.
    """
    with ExitStack() as stack:
        server = server or stack.enter_context(ForkServer())
        server.preload(entry.partition(":")[0])
        team = _Team(server, report)
        stack.callback(team.close)
        # The socket is bound here and handed to rank 0, so no other program can take the port in between.
        with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as store:
            pickled = pickle.dumps(argument)
            for rank in range(ranks):
                seat = Seat(
                    rank=rank,
                    world_size=ranks,
                    local_rank=rank,
                    local_world_size=ranks,
                    node=node or socket.gethostname(),
                    device_type=device_type,
                    threads=choose_threads(threads, device_type, ranks),
                    store_address=store.getsockname(),
                )
                team.add(partial(run_rank, entry, pickled, seat), [store.fileno()] if rank == 0 else [])
        if stop:
            stop.patient = True
        if failure := team.watch(stop or StopRequest()):
            report("incident", cause="crash", rank=failure.rank, evidence=failure.message, action=ENDED_THE_JOB)
            raise (InputError if failure.bad_input else RunError)(failure.message)
        return [team.results[rank] for rank in range(ranks)]


class _Team:
    def __init__(self, server: ForkServer, report: Callable[..., None]) -> None:
        self.server = server
        self.report = report
        self.pids: list[int] = []
        self.lines: dict[Connection, int] = {}
        self.results: dict[int, Any] = {}
        self.failures: dict[int, Failure] = {}
        self.finished = False

    def add(self, work: Callable[..., None], fds: list[int]) -> None:
        ours, theirs = Pipe()
        self.lines[ours] = len(self.pids)
        with theirs:
            self.pids.append(self.server.fork(work, [theirs.fileno(), *fds]))

    def watch(self, stop: StopRequest) -> Failure | None:
        """Returns when every rank has ended well, or with the failure that is to blame."""
        told_to_stop = False
        give_up_at = float("inf")
        while True:
            if stop() and not told_to_stop:
                told_to_stop = True
                self.report("notice", text=f"{stop.signal_name}: saving, then stopping. Ctrl-C now kills at once.")
                self._signal(signal.SIGTERM, signal.SIGCONT)
            self._listen()
            if causes := [failure for failure in self.failures.values() if not failure.lost_peer]:
                return causes[0]
            if self.failures:
                give_up_at = min(give_up_at, time.monotonic() + BLAME_SECONDS)
                if time.monotonic() >= give_up_at:
                    return next(iter(self.failures.values()))
            elif not self._running():
                self.finished = True
                return None

    def close(self) -> None:
        if not self.finished:
            self.server.close()
        for line in self.lines:
            line.close()

    def _listen(self) -> None:
        wait([*self.lines, self.server.connection], POLL_SECONDS)
        while self.server.connection.poll():
            self.server.collect()
        # Read after the exits, so that a rank's last words are in hand when its exit is judged.
        for line, rank in list(self.lines.items()):
            self._read(line, rank)
        for rank, pid in enumerate(self.pids):
            code = self.server.exit_codes[pid]
            if code is not None and rank not in self.results:
                self.failures.setdefault(rank, Failure(rank, f"Rank {rank} (pid {pid}) {describe_exit(code)}."))

    def _read(self, line: Connection, rank: int) -> None:
        while line.poll():
            try:
                message = line.recv()
            except (EOFError, OSError):
                del self.lines[line]
                line.close()
                return
            match message:
                case Report(event, fields):
                    self.report(event, **fields)
                case Result(value):
                    self.results[rank] = value
                case Failure():
                    self.failures[rank] = message

    def _running(self) -> list[int]:
        return [pid for pid in self.pids if self.server.exit_codes[pid] is None]

    def _signal(self, *numbers: int) -> None:
        for pid in self._running():
            for number in numbers:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
