"""Forked ranks on this node, and what they have said."""

import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from signal import SIGKILL
from typing import Any

from phalanx.runtime.process.fork_server import ForkServer, describe_exit
from phalanx.runtime.process.rank import RankReport, RankResult
from phalanx.runtime.protocol import Failure

VMSTAT = Path("/proc/vmstat")


class WorkerGroup:
    def __init__(self, server: ForkServer, report: Callable[..., None]) -> None:
        self.server = server
        self.report = report
        self.pids: dict[int, int] = {}
        self.lines: dict[Connection, int] = {}
        self.results: dict[int, Any] = {}
        self.failures: dict[int, Failure] = {}
        self._killed: set[int] = set()
        self._give_up_at = math.inf
        self._oom_kills = _count_oom_kills()

    def add(self, rank: int, work: Callable[..., None], fds: Sequence[int]) -> None:
        ours, theirs = Pipe()
        self.lines[ours] = rank
        with theirs:
            self.pids[rank] = self.server.fork(work, [theirs.fileno(), *fds])

    def listen(self) -> None:
        """Takes in whatever has arrived, without waiting."""
        self.server.collect_all()
        # Read after the exits, so that a rank's last words are in hand when its exit is judged.
        for line, rank in list(self.lines.items()):
            self._read(line, rank)
        for rank, pid in self.pids.items():
            code = self.server.exit_codes[pid]
            if code is not None and rank not in self.results and rank not in self._killed:
                self.failures.setdefault(rank, self._death(rank, pid, code))

    def failure_to_blame(self, now: float, hang_timeout: float) -> Failure | None:
        """A complaint of a lost peer waits `hang_timeout` seconds for that peer's own story."""
        if not self.failures:
            return None
        self._give_up_at = min(self._give_up_at, now + hang_timeout)
        causes = (failure for failure in self.failures.values() if failure.kind != "lost peer")
        return next(causes, next(iter(self.failures.values())) if now >= self._give_up_at else None)

    def running(self) -> dict[int, int]:
        return {rank: pid for rank, pid in self.pids.items() if self.server.exit_codes[pid] is None}

    def signal(self, *numbers: int) -> None:
        # Rank 0 goes last: it hosts the store, and the others would complain of its loss.
        for number in numbers:
            for pid in reversed(self.running().values()):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def disown(self) -> None:
        """The deaths of ranks that are alive now will be our doing, and no failure."""
        self.listen()
        self._killed.update(self.lines.values())

    def close(self) -> None:
        for line in self.lines:
            line.close()
        self.lines.clear()

    def _death(self, rank: int, pid: int, code: int) -> Failure:
        if code == -SIGKILL and _count_oom_kills() > self._oom_kills:
            return Failure(rank, f"Rank {rank} (pid {pid}) got SIGKILL for lack of host memory.", "oom kill")
        return Failure(rank, f"Rank {rank} (pid {pid}) {describe_exit(code)}.", "death")

    def _read(self, line: Connection, rank: int) -> None:
        while line.poll():
            try:
                message = line.recv()
            except (EOFError, OSError):
                del self.lines[line]
                line.close()
                return
            match message:
                case RankReport(event, fields):
                    self.report(event, **fields)
                case RankResult(value):
                    self.results[rank] = value
                case Failure() if rank not in self._killed:
                    self.failures[rank] = message


def _count_oom_kills() -> int:
    """How many processes the kernel has killed for memory on this host, at a control group's limit too."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", VMSTAT.read_text(), re.MULTILINE):
            return int(found[1])
    return 0
