"""The agent: one process a node, which holds no device and outlives every generation of its ranks."""

import socket
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol

from phalanx.errors import RunError
from phalanx.fleet.crew import Crew
from phalanx.fleet.environment import agent_environment
from phalanx.fleet.gauges import Gauges
from phalanx.fleet.links import Probe
from phalanx.fleet.member import Member
from phalanx.fleet.protocol import Address, Failure, Held, Inputs, Order, Outcome, Start, Status
from phalanx.fleet.scanner import Routine, Scanner
from phalanx.fleet.seat import Care, Seat
from phalanx.fleet.server import POLL_SECONDS, ForkServer
from phalanx.fleet.signals import StopRequest
from phalanx.fleet.vault import Vault
from phalanx.store.claim import Claim

DYING_SECONDS = 60.0
"""Ranks that outlast SIGKILL for this long are caught in a driver, and this node is of no more use."""
SERVER_DEATHS = 3
UNHEARD_LEAVE_SECONDS = 3.0


class Link(Protocol):
    """The way to the coordinator, wherever it is."""

    address: Address
    secret: bytes
    environment: dict[str, str]
    doorbells: list[Connection]
    """Readable when there is news."""

    def post(self, status: Status) -> None:
        """Never waits for the network."""

    def collect(self) -> list[Order | Outcome | None]:
        """What has come, in order. None says that the coordinator has gone."""

    def fence(self, generation: int) -> Path | None: ...


@dataclass(frozen=True, kw_only=True)
class Duty:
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
    scan: Routine | None = None
    gauges: Gauges | None = None
    hardware: str = ""
    claim: Claim | None = None


class Agent:
    def __init__(
        self,
        duty: Duty,
        link: Link,
        vault: Vault,
        servers: Callable[[], ForkServer],
        stop: StopRequest,
        clock: Callable[[], float],
    ) -> None:
        """`servers` gives the fork server, and a new one if that has been closed."""
        self._duty, self._link, self._vault, self._servers = duty, link, vault, servers
        self._stop, self._clock = stop, clock
        self._incarnation = uuid.uuid4().hex
        self._member, self._scanner = Member(), Scanner(duty.scan)
        self._crew = self._new_crew()
        self._store = self._new_store()
        self._probe: Probe | None = None
        self._events: list[tuple[str, dict[str, Any]]] = []
        self._floor = self._server_deaths = 0
        self._stopping = self._told_of_signal = self._idle = self._standing_by = False
        self._heard_at = clock()
        self._trouble: str | None = None

    def run(self) -> Outcome:
        # A node that has lost one of its threads must leave, so that the others can go on without it.
        errors: list[BaseException | None] = []
        threading.excepthook = lambda failed: errors.append(failed.exc_value)
        while True:
            if errors and errors[0]:
                raise errors[0]
            team = self._crew.team
            wait([*team.lines, *self._scanner.lines, team.server.connection, *self._link.doorbells], POLL_SECONDS)
            try:
                if outcome := self._turn():
                    return outcome
            except RunError as error:
                if team.server.alive:
                    raise
                self._replace_server(error)

    def _turn(self) -> Outcome | None:
        self._mind_ranks()
        self._link.post(self._status())
        for news in self._link.collect():
            if isinstance(news, Outcome):
                return news
            if news is None:
                self._member.give_up()  # A coordinator takes a closed connection to mean that its ranks are dead.
            elif self._member.hear(news):
                self._heard_at = self._clock()
                if news.end:
                    return news.end
                self._obey(news)
        if self._stop() and not self._running() and self._clock() - self._heard_at > UNHEARD_LEAVE_SECONDS:
            return Outcome("stopped")
        return None

    def _mind_ranks(self) -> None:
        now, crew = self._clock(), self._crew
        if crew.watch(now):
            self._member.give_up()
        if not self._member.may_run(now) and crew.halted_at is None:
            crew.halt(now)
            self._scanner.note_failures(crew.failures, now)
        if not self._running():
            self._scanner.tend(crew.team.server, self._standing_by, now)
        if self._member.floor > self._floor:
            self._floor = self._member.floor
            self._vault.raise_floor(self._floor)
            # Ranks of a generation that never began here may be queueing at the old one.
            self._store.close()
            self._store = self._new_store()
        if self._running() and crew.halted_at is not None and now - crew.halted_at > DYING_SECONDS:
            raise RunError(f"The ranks of node {self._duty.name} do not die when killed. Reset its devices.")
        if self._vault.trouble != self._trouble:
            self._trouble = self._vault.trouble
            if self._trouble:
                fields = {"node": self._duty.name, "evidence": self._trouble, "action": "went on trying"}
                self._events.append(("incident", {"cause": "storage", **fields}))
        if self._stop() and not self._told_of_signal:
            self._told_of_signal = True
            saving = "saving, then " * self._running()
            self._duty.say(f"{self._stop.signal_name}: {saving}stopping. Ctrl-C now kills at once.")
            crew.ask_to_stop()

    def _obey(self, order: Order) -> None:
        self._vault.partner, self._standing_by = order.partner, order.standing_by
        self._scanner.note_hang(order.scan_after)
        self._mind_ranks()
        if order.start and not self._running() and self._member.begin(order.start, self._clock()):
            self._begin(order.start)
        if order.standing_by and self._warm() and not self._idle:
            self._idle = True
            self._duty.say(f"Node {self._duty.name} stands by, warm, while others train.")
        if order.stop and not self._stopping:
            self._stopping = True
            self._crew.ask_to_stop()

    def _begin(self, start: Start) -> None:
        duty, link = self._duty, self._link
        self._scanner.make_way()
        self._crew.team.close()
        self._crew, self._events = self._new_crew(), []
        self._stopping = self._idle = False
        self._probe = Probe(start.probe, link.secret, lambda: self._member.floor < start.generation)
        care = Care(
            start=start,
            fence=link.fence(start.generation),
            address=link.address,
            secret=link.secret,
            room=duty.snapshot_room,
            environment=link.environment | agent_environment(duty.name),
        )
        first = Seat(
            rank=start.place * duty.ranks,
            world_size=start.nodes * duty.ranks,
            local_rank=0,
            local_world_size=duty.ranks,
            node=duty.name,
            device_type=duty.device_type,
            threads=duty.threads,
            store_address=start.store,
            care=care,
            claim=duty.claim,
        )
        self._crew.start(duty.entry, duty.argument_for(start.nodes), first, self._vault, self._store, self._clock())
        self._store.close()

    def _status(self) -> Status:
        crew, running = self._crew, self._running()
        events, self._events = self._events, []
        evidence = not running and self._member.judged < self._member.generation
        return Status(
            name=self._duty.name,
            incarnation=self._incarnation,
            hardware=self._duty.hardware,
            sent=self._clock(),
            address=self._link.address,
            store_port=self._store.getsockname()[1] if self._store.fileno() >= 0 else 0,
            warm=self._warm(),
            inputs=self._duty.inputs(),
            leaving=self._stop.signal_name,
            overdue=crew.overdue,
            frozen=crew.frozen,
            result=crew.result,  # type: ignore[arg-type]
            failures=crew.failures if evidence or running else [],
            flights=crew.flights if evidence else [],
            unreachable=self._probe.unreachable if self._probe else [],
            held=[] if running else self._vault.held(),
            events=events,
            scan=None if running else self._scanner.result,
            scanning=self._scanner.doubted,
            vitals=self._duty.gauges.read(running, self._clock()) if self._duty.gauges else None,
            **self._member.fields(running),
        )

    def _hear_rank(self, event: str, **fields: Any) -> None:
        if event == "snapshot":
            self._vault.replicate(Held(**fields["held"]), fields["keep"] and tuple(fields["keep"]))
        else:
            self._events.append((event, fields))
            self._server_deaths = 0

    def _replace_server(self, error: RunError) -> None:
        """Its ranks died with it."""
        self._server_deaths += 1
        if self._server_deaths >= SERVER_DEATHS:
            raise error
        self._scanner.make_way()
        self._crew.team.close()
        self._crew.team.server.close()
        self._crew = self._new_crew()
        if self._member.generation > self._member.floor:
            rank = self._member.place * self._duty.ranks
            self._crew.team.failures[rank] = Failure(rank, str(error), "death")
        self._member.give_up()

    def _warm(self) -> bool:
        inputs = self._duty.inputs()
        return self._crew.team.server.warm and self._scanner.admitted and bool(inputs and inputs.contents)

    def _running(self) -> bool:
        return bool(self._crew.team.running())

    def _new_crew(self) -> Crew:
        return Crew(self._servers(), self._hear_rank, self._duty.frozen_seconds)

    def _new_store(self) -> socket.socket:
        """Bound here and handed to rank 0, so that no other program can take the port in between."""
        host = self._link.address[0]
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
