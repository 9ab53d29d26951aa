"""Runs one function on several ranks of this node, and watches them until all return or one fails."""

import pickle
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from phalanx.errors import InputError, RunError
from phalanx.fleet.environment import choose_threads
from phalanx.fleet.protocol import ENDED_THE_JOB, Failure
from phalanx.fleet.rank import run_rank
from phalanx.fleet.seat import Seat, tell_nobody
from phalanx.fleet.server import POLL_SECONDS, ForkServer
from phalanx.fleet.signals import StopRequest
from phalanx.fleet.team import Team

BLAME_SECONDS = 3
"""How long a rank's complaint of a lost peer waits for that peer's own story."""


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
        team = Team(server, report)
        stack.callback(team.close)
        stack.callback(lambda: server.close() if team.running() or team.failures else None)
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
                team.add(rank, partial(run_rank, entry, pickled, seat), [store.fileno()] if rank == 0 else [])
        if stop:
            stop.patient = True
        if failure := _watch(team, stop or StopRequest()):
            report("incident", cause="crash", rank=failure.rank, evidence=failure.message, action=ENDED_THE_JOB)
            raise (InputError if failure.kind == "input" else RunError)(failure.message)
        return [team.results[rank] for rank in range(ranks)]


def _watch(team: Team, stop: StopRequest) -> Failure | None:
    """Returns when every rank has ended well, or with the failure that is to blame."""
    give_up_at = float("inf")
    while True:
        if stop():
            team.signal(signal.SIGTERM, signal.SIGCONT)
        wait([*team.lines, team.server.connection], POLL_SECONDS)
        team.listen()
        if causes := [failure for failure in team.failures.values() if failure.kind != "lost peer"]:
            return causes[0]
        if team.failures:
            give_up_at = min(give_up_at, time.monotonic() + BLAME_SECONDS)
            if time.monotonic() >= give_up_at:
                return next(iter(team.failures.values()))
        elif not team.running():
            return None
