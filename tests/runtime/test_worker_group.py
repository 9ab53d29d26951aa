import os
import signal
import time

from phalanx.runtime.agent.workers import GenerationWorkers
from phalanx.runtime.process.fork_server import ForkServer


def idle(line):
    time.sleep(60)


def test_ranks_that_were_suspended_with_their_server_are_seen_to_die(monkeypatch):
    monkeypatch.setattr(ForkServer, "preload", lambda *arguments: None)
    with ForkServer() as server:
        workers = GenerationWorkers(server, print, frozen_seconds=15)
        workers.worker_group.add(0, idle, [])
        os.killpg(os.getpgid(workers.worker_group.pids[0]), signal.SIGSTOP)
        workers.halt(now=0)
        deadline = time.monotonic() + 30
        while workers.worker_group.running():
            assert time.monotonic() < deadline
            time.sleep(0.01)
            workers.worker_group.listen()
        workers.worker_group.close()
