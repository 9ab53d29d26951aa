import os
import signal
import time

from phalanx.fleet.crew import Crew
from phalanx.fleet.server import ForkServer


def idle(line):
    time.sleep(60)


def test_ranks_that_were_suspended_with_their_server_are_seen_to_die(monkeypatch):
    monkeypatch.setattr(ForkServer, "preload", lambda *arguments: None)
    with ForkServer() as server:
        crew = Crew(server, print, frozen_seconds=15)
        crew.team.add(0, idle, [])
        os.killpg(os.getpgid(crew.team.pids[0]), signal.SIGSTOP)
        crew.halt(now=0)
        deadline = time.monotonic() + 30
        while crew.team.running():
            assert time.monotonic() < deadline
            time.sleep(0.01)
            crew.team.listen()
        crew.team.close()
