"""Runs one function on several ranks of this node, and watches them until all return or one fails."""

import pickle
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from phalanx.errors import InputError, RunError
from phalanx.events.log import ENDED_THE_JOB
from phalanx.runtime.process.fork_server import POLL_SECONDS, ForkServer
from phalanx.runtime.process.rank import RankContext, discard_report, run_rank
from phalanx.runtime.process.threads import choose_threads
from phalanx.runtime.process.worker_group import WorkerGroup
from phalanx.runtime.protocol import Failure

BLAME_SECONDS = 3
"""How long a rank's complaint of a lost peer waits for that peer's own story."""


def launch(
    ranks: int,
    entry: str,
    argument: Any = None,
    *,
    device_type: str = "cpu",
    threads: int | str = "auto",
    report: Callable[..., None] = discard_report,
    server: ForkServer | None = None,
) -> list[Any]:
    """Calls `entry` ("module:function") as `function(argument, seat)` on every rank, and returns the values by rank.

    The argument and the values are pickled. What ranks report reaches `report` here. The first rank to
    fail ends all the others, and its error is raised as an `InputError` or a `RunError`. A `server` that is passed in
    serves further launches, unless this one fails.
    """
    with ExitStack() as stack:
        server = server or stack.enter_context(ForkServer())
        server.preload(entry.partition(":")[0])
        worker_group = WorkerGroup(server, report)
        stack.callback(worker_group.close)
        stack.callback(lambda: server.close() if worker_group.running() or worker_group.failures else None)
        # The socket is bound here and handed to rank 0, so no other program can take the port in between.
        with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as store:
            pickled = pickle.dumps(argument)
            for rank in range(ranks):
                rank_context = RankContext(
                    rank=rank,
                    world_size=ranks,
                    local_rank=rank,
                    local_world_size=ranks,
                    node=socket.gethostname(),
                    device_type=device_type,
                    threads=choose_threads(threads, device_type, ranks),
                    store_address=store.getsockname(),
                )
                worker_group.add(
                    rank, partial(run_rank, entry, pickled, rank_context), [store.fileno()] if rank == 0 else []
                )
        if failure := _watch(worker_group):
            report("incident", cause="crash", rank=failure.rank, evidence=failure.message, action=ENDED_THE_JOB)
            raise (InputError if failure.kind == "input" else RunError)(failure.message)
        return [worker_group.results[rank] for rank in range(ranks)]


def _watch(worker_group: WorkerGroup) -> Failure | None:
    """Returns when every rank has ended well, or with the failure that is to blame."""
    while True:
        wait([*worker_group.lines, worker_group.server.connection], POLL_SECONDS)
        worker_group.listen()
        if failure := worker_group.failure_to_blame(time.monotonic(), BLAME_SECONDS):
            return failure
        if not (worker_group.failures or worker_group.running()):
            return None
