"""The agent: one process a node, which holds no device and outlives every generation of its ranks.

Time in which this process was awake.
"""

import socket
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol

from phalanx.errors import RunError
from phalanx.runtime.agent.scans import Scanner, ScanSpec
from phalanx.runtime.agent.state import AgentState
from phalanx.runtime.agent.telemetry import TelemetryReader
from phalanx.runtime.agent.workers import GenerationWorkers
from phalanx.runtime.coordinator.link_probe import LinkProbe
from phalanx.runtime.process.environment import agent_environment
from phalanx.runtime.process.fork_server import POLL_SECONDS, ForkServer
from phalanx.runtime.process.rank import AgentResources, RankContext
from phalanx.runtime.process.signals import StopRequest
from phalanx.runtime.protocol import (
    Address,
    Failure,
    Heartbeat,
    HeartbeatReply,
    Inputs,
    JobOutcome,
    SnapshotShardId,
    Start,
)
from phalanx.runtime.snapshots import SnapshotStore
from phalanx.storage.claim import Claim

LONGEST_BLINK = 1.0


class AwakeClock:
    """Skips any long gap between readings, so that a job that was suspended as a whole accuses nobody on waking."""

    def __init__(self) -> None:
        self._now, self._read_at = 0.0, time.monotonic()
        self._lock = threading.Lock()

    def __call__(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._now += min(now - self._read_at, LONGEST_BLINK)
            self._read_at = now
            return self._now


DYING_SECONDS = 60.0
"""Ranks that outlast SIGKILL for this long are caught in a driver, and this node is of no more use."""
SERVER_DEATHS = 3
UNHEARD_LEAVE_SECONDS = 3.0


class CoordinatorClient(Protocol):
    """The way to the coordinator, wherever it is."""

    address: Address
    secret: bytes
    environment: dict[str, str]
    doorbells: list[Connection]
    """Readable when there is news."""

    def post(self, status: Heartbeat) -> None:
        """Never waits for the network."""

    def collect(self) -> list[HeartbeatReply | JobOutcome | None]:
        """What has come, in order. None says that the coordinator has gone."""

    def fence(self, generation: int) -> Path | None: ...


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What this node is to run."""

    name: str
    entry: str
    argument_for: Callable[[int], Any]
    """Given the number of nodes."""
    inputs: Callable[[], Inputs | None]
    """None while they are being opened."""
    ranks: int
    device_type: str
    threads: int
    snapshot_room: int
    frozen_seconds: float
    say: Callable[[str], None]
    scan: ScanSpec | None = None
    telemetry_reader: TelemetryReader | None = None
    hardware: str = ""
    claim: Claim | None = None


class Agent:
    def __init__(
        self,
        worker_spec: WorkerSpec,
        link: CoordinatorClient,
        snapshot_store: SnapshotStore,
        servers: Callable[[], ForkServer],
        stop: StopRequest,
        clock: Callable[[], float],
    ) -> None:
        """`servers` gives the fork server, and a new one if that has been closed."""
        self._worker_spec, self._link, self._snapshot_store, self._servers = worker_spec, link, snapshot_store, servers
        self._stop, self._clock = stop, clock
        self._incarnation = uuid.uuid4().hex
        self._member, self._scanner = AgentState(), Scanner(worker_spec.scan)
        self._workers = self._new_workers()
        self._store = self._new_store()
        self._probe: LinkProbe | None = None
        self._events: list[tuple[str, dict[str, Any]]] = []
        self._floor = self._server_deaths = 0
        self._stopping = self._told_of_signal = self._idle = self._standing_by = False
        self._heard_at = clock()
        self._trouble: str | None = None

    def run(self) -> JobOutcome:
        # A node that has lost one of its threads must leave, so that the others can go on without it.
        errors: list[BaseException | None] = []
        threading.excepthook = lambda failed: errors.append(failed.exc_value)
        while True:
            if errors and errors[0]:
                raise errors[0]
            worker_group = self._workers.worker_group
            wait(
                [*worker_group.lines, *self._scanner.lines, worker_group.server.connection, *self._link.doorbells],
                POLL_SECONDS,
            )
            try:
                if outcome := self._turn():
                    return outcome
            except RunError as error:
                if worker_group.server.alive:
                    raise
                self._replace_server(error)

    def _turn(self) -> JobOutcome | None:
        self._mind_ranks()
        self._link.post(self._status())
        for news in self._link.collect():
            if isinstance(news, JobOutcome):
                return news
            if news is None:
                self._member.give_up()  # A coordinator takes a closed connection to mean that its ranks are dead.
            elif self._member.hear(news):
                self._heard_at = self._clock()
                if news.end:
                    return news.end
                self._obey(news)
        if self._stop() and not self._running() and self._clock() - self._heard_at > UNHEARD_LEAVE_SECONDS:
            return JobOutcome("stopped")
        return None

    def _mind_ranks(self) -> None:
        now, workers = self._clock(), self._workers
        if workers.watch(now):
            self._member.give_up()
        if not self._member.may_run(now) and workers.halted_at is None:
            workers.halt(now)
            self._scanner.note_failures(workers.failures, now)
        if not self._running():
            self._scanner.tend(workers.worker_group.server, self._standing_by, now)
        if self._member.floor > self._floor:
            self._floor = self._member.floor
            self._snapshot_store.raise_floor(self._floor)
            # Ranks of a generation that never began here may be queueing at the old one.
            self._store.close()
            self._store = self._new_store()
        if self._running() and workers.halted_at is not None and now - workers.halted_at > DYING_SECONDS:
            raise RunError(f"The ranks of node {self._worker_spec.name} do not die when killed. Reset its devices.")
        if self._snapshot_store.trouble != self._trouble:
            self._trouble = self._snapshot_store.trouble
            if self._trouble:
                fields = {"node": self._worker_spec.name, "evidence": self._trouble, "action": "went on trying"}
                self._events.append(("incident", {"cause": "storage", **fields}))
        if self._stop() and not self._told_of_signal:
            self._told_of_signal = True
            saving = "saving, then " * self._running()
            self._worker_spec.say(f"{self._stop.signal_name}: {saving}stopping. Ctrl-C now kills at once.")
            workers.ask_to_stop()

    def _obey(self, order: HeartbeatReply) -> None:
        self._snapshot_store.partner, self._standing_by = order.partner, order.standing_by
        self._scanner.note_hang(order.scan_after)
        self._mind_ranks()
        if order.start and not self._running() and self._member.begin(order.start, self._clock()):
            self._begin(order.start)
        if order.standing_by and self._warm() and not self._idle:
            self._idle = True
            self._worker_spec.say(f"Node {self._worker_spec.name} stands by, warm, while others train.")
        if order.stop and not self._stopping:
            self._stopping = True
            self._workers.ask_to_stop()

    def _begin(self, start: Start) -> None:
        worker_spec, link = self._worker_spec, self._link
        self._scanner.make_way()
        self._workers.worker_group.close()
        self._workers, self._events = self._new_workers(), []
        self._stopping = self._idle = False
        self._probe = LinkProbe(start.probe, link.secret, lambda: self._member.floor < start.generation)
        agent_resources = AgentResources(
            start=start,
            fence=link.fence(start.generation),
            address=link.address,
            secret=link.secret,
            snapshot_capacity=worker_spec.snapshot_room,
            environment=link.environment | agent_environment(worker_spec.name),
        )
        first = RankContext(
            rank=start.place * worker_spec.ranks,
            world_size=start.nodes * worker_spec.ranks,
            local_rank=0,
            local_world_size=worker_spec.ranks,
            node=worker_spec.name,
            device_type=worker_spec.device_type,
            threads=worker_spec.threads,
            store_address=start.store,
            agent_resources=agent_resources,
            claim=worker_spec.claim,
        )
        self._workers.start(
            worker_spec.entry,
            worker_spec.argument_for(start.nodes),
            first,
            self._snapshot_store,
            self._store,
            self._clock(),
        )
        self._store.close()

    def _status(self) -> Heartbeat:
        workers, running = self._workers, self._running()
        events, self._events = self._events, []
        evidence = not running and self._member.judged < self._member.generation
        return Heartbeat(
            name=self._worker_spec.name,
            incarnation=self._incarnation,
            hardware=self._worker_spec.hardware,
            sent=self._clock(),
            address=self._link.address,
            store_port=self._store.getsockname()[1] if self._store.fileno() >= 0 else 0,
            warm=self._warm(),
            inputs=self._worker_spec.inputs(),
            leaving=self._stop.signal_name,
            overdue=workers.overdue,
            frozen=workers.frozen,
            result=workers.result,  # type: ignore[arg-type]
            failures=workers.failures if evidence or running else [],
            flights=workers.flights if evidence else [],
            unreachable=self._probe.unreachable if self._probe else [],
            held=[] if running else self._snapshot_store.held(),
            events=events,
            scan=None if running else self._scanner.result,
            scanning=self._scanner.doubted,
            telemetry=self._worker_spec.telemetry_reader.read(running, self._clock())
            if self._worker_spec.telemetry_reader
            else None,
            **self._member.fields(running),
        )

    def _hear_rank(self, event: str, **fields: Any) -> None:
        if event == "snapshot":
            self._snapshot_store.replicate(SnapshotShardId(**fields["held"]), fields["keep"] and tuple(fields["keep"]))
        else:
            self._events.append((event, fields))
            self._server_deaths = 0

    def _replace_server(self, error: RunError) -> None:
        """Its ranks died with it."""
        self._server_deaths += 1
        if self._server_deaths >= SERVER_DEATHS:
            raise error
        self._scanner.make_way()
        self._workers.worker_group.close()
        self._workers.worker_group.server.close()
        self._workers = self._new_workers()
        if self._member.generation > self._member.floor:
            rank = self._member.place * self._worker_spec.ranks
            self._workers.worker_group.failures[rank] = Failure(rank, str(error), "death")
        self._member.give_up()

    def _warm(self) -> bool:
        inputs = self._worker_spec.inputs()
        return self._workers.worker_group.server.warm and self._scanner.admitted and bool(inputs and inputs.contents)

    def _running(self) -> bool:
        return bool(self._workers.worker_group.running())

    def _new_workers(self) -> GenerationWorkers:
        return GenerationWorkers(self._servers(), self._hear_rank, self._worker_spec.frozen_seconds)

    def _new_store(self) -> socket.socket:
        """Bound here and handed to rank 0, so that no other program can take the port in between."""
        host = self._link.address[0]
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
