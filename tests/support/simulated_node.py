"""A node of the simulated fleet: the real Member and Coordinator, wired as in agent.py, peers.py and office.py."""

from dataclasses import dataclass, replace

from support.simulated_ranks import Crew, Memory

from phalanx.runtime.agent.agent import UNHEARD_LEAVE_SECONDS
from phalanx.runtime.agent.state import AgentState
from phalanx.runtime.coordinator.coordinator import Coordinator, Fence, Resign
from phalanx.runtime.coordinator.event_buffer import LogEvent
from phalanx.runtime.protocol import LOST_SECONDS, Heartbeat
from phalanx.runtime.rendezvous.client import DEAD_SECONDS
from phalanx.runtime.rendezvous.lease import ABANDONED, FREE, LeaseRecord
from phalanx.runtime.rendezvous.server import STRANDED_SECONDS


@dataclass(eq=False)
class Line:
    """A connection from a node to a coordinator."""

    caller: "Machine"
    coordinator_server: "Office"
    last: Heartbeat | None = None


class Office:
    def __init__(self, machine, seen):
        self.machine, self.fleet, self.lines = machine, machine.fleet, []
        self.held = self.fleet.lease = LeaseRecord(seen.number + 1, ":".join(map(str, machine.address)))
        usurped = seen.holder != FREE and not seen.ended
        rules = replace(self.fleet.rules, saved_step=self.fleet.saved_step)
        self.coordinator = Coordinator(rules, machine.name, self.held.number, machine.clock, usurped)
        self.stranded = {}

    def keep(self):
        now = self.machine.clock
        heard = sum(now - node.heard < STRANDED_SECONDS for node in self.coordinator.nodes.values())
        if sum(now - when < STRANDED_SECONDS for when in self.stranded.values()) > max(1, heard):
            self.close(ABANDONED)
        elif self._rename(renewed=self.held.renewed + 1):
            self.stranded |= dict.fromkeys(self.fleet.stranded, now)
            self.fleet.stranded.clear()
            self._tick()
        else:
            self.close()

    def answer(self, line, status):
        if self.machine.coordinator_server is self and self.coordinator.hear(status, self.machine.clock):
            line.last = status
            if line.caller is self.machine:  # The host ticks less often than it hears.
                self._tick()
            if self.machine.coordinator_server is self and status.name in self.coordinator.nodes:
                self.fleet.send(self.machine, line.caller, line.caller.hear, line, self.coordinator.order(status.name))

    def lose(self, line):
        if (node := self.coordinator.nodes.get(line.caller.name)) and node.status is line.last:
            self.coordinator.lose(line.caller.name, "closed its connection")

    def close(self, word=FREE):
        outcome = self.coordinator.outcome
        if self._rename(holder=outcome.status if outcome else word) and outcome:
            self.fleet.outcomes.append(outcome)
        self.machine.coordinator_server, self.machine.abstain_until = None, self.machine.clock + LOST_SECONDS
        self.hang_up()

    def hang_up(self):
        for line in self.lines:
            self.fleet.send(self.machine, line.caller, line.caller.hang_up, line)

    def _tick(self):
        for command in self.coordinator.tick(self.machine.clock):
            match command:
                case LogEvent(event, fields) if self.fleet.lease == self.held:
                    self.fleet.log.append({"event": event, "time": self.fleet.now, **fields})
                case Fence(number) if self._rename(number=number):
                    self.fleet.note_launch(number, self.machine)
                case Fence() | Resign():
                    self.close()

    def _rename(self, **changes):
        if ours := self.fleet.lease == self.held:
            self.held = self.fleet.lease = replace(self.held, **changes)
        return ours


class Machine:
    """One life of an agent. Its clock stands while it is frozen."""

    def __init__(self, fleet, name, port):
        self.fleet, self.name, self.address = fleet, name, (name, port)
        self.member, self.memory, self.events = AgentState(), Memory(), []
        self.workers = self.coordinator_server = self.line = self.partner = self.leaving = self.seen = None
        self.scan, self.telemetry, self.end = fleet.setting.scans.get(name), None, None
        self.alive, self.powered, self.joined = True, True, False
        self.hardware = ""
        self.clock = self.heard = self.unanswered_since = self.still_since = fleet.random.uniform(0, 1000)
        self.warm_at, self.abstain_until = self.clock + fleet.random.uniform(0, 3), 0
        self.frozen_until = self.troubled_until = float("-inf")

    @property
    def awake(self):
        return self.alive and self.fleet.now >= self.frozen_until

    @property
    def running(self):
        return self.workers is not None and self.workers.alive

    def hears_of(self, other):
        """Whether it would see the other's sockets close."""
        return other.powered and self.fleet.connected(self, other)

    def reaches(self, other):
        return self.awake and other.awake and self.fleet.connected(self, other)

    def turn(self):
        if self.coordinator_server:
            self.coordinator_server.keep()
        self._mind_ranks()
        if self.running:
            self.workers.work(self.fleet.random)
        self._keep_in_touch()
        if self.line:
            self.fleet.send(
                self,
                self.line.coordinator_server.machine,
                self.line.coordinator_server.answer,
                self.line,
                self._status(),
            )
        if self.alive and self.leaving and not self.running and self.clock - self.heard > UNHEARD_LEAVE_SECONDS:
            self._exit()

    def hear(self, line, order):
        self._mind_ranks()
        if line is not self.line or not self.member.hear(order):
            return
        self.joined, self.partner = True, order.partner
        self.heard = self.unanswered_since = self.still_since = self.clock
        if order.end:
            self.end = order.end
            self._exit()
            return
        self._mind_ranks()
        if order.start and not self.running and self.member.begin(order.start, self.clock):
            self.workers, self.events = Crew(self, order.start, self.clock), []
            self.fleet.note_workers(self.workers)
        if order.stop and self.workers:
            self.workers.asked_to_stop = True

    def hang_up(self, line):
        if line and line is self.line:
            self.line = None
            self.member.give_up()
            self._mind_ranks()
            self.fleet.send(self, line.coordinator_server.machine, line.coordinator_server.lose, line)

    def signal(self):
        self.leaving = "SIGTERM"
        if self.workers:
            self.workers.asked_to_stop = True

    def die(self, powered=True):
        """Without power, nobody is told."""
        self.powered = powered
        self.hang_up(self.line)
        if self.coordinator_server:
            self.coordinator_server.hang_up()
        if self.workers:
            self.workers.halt()
        self.alive, self.coordinator_server = False, None
        self.fleet.note_trouble(self, float("inf"))

    def _exit(self):
        if self.coordinator_server:
            self.coordinator_server.close()
        self.die()

    def _mind_ranks(self):
        if self.running and self.workers.failures:
            self.member.give_up()
        if not self.member.may_run(self.clock) and self.workers:
            self.workers.halt()

    def _keep_in_touch(self):
        fleet, seen, now = self.fleet, self.fleet.lease, self.clock
        if seen != self.seen:
            self.seen, self.still_since = seen, now
        holder, silent = fleet.by_address.get(seen.address), now - self.unanswered_since
        if self.line and (
            silent > fleet.setting.link_seconds or (silent > 0.5 and holder != self.line.coordinator_server.machine)
        ):
            self.hang_up(self.line)
        if not self.line and holder and holder.coordinator_server and self.reaches(holder):
            self.line, self.unanswered_since = Line(self, holder.coordinator_server), now
            holder.coordinator_server.lines.append(self.line)
        elif not self.line and seen.ended and self.joined:
            self._exit()
        elif not self.line and self._may_take(holder):
            if now >= self.abstain_until and not self.coordinator_server:
                self.coordinator_server = Office(self, seen)
                if self.leaving:
                    self._exit()
        elif silent > STRANDED_SECONDS:
            fleet.stranded.add(self)

    def _may_take(self, holder):
        refused = holder and not holder.alive and self.hears_of(holder)
        return holder is None or self.clock - self.still_since > (DEAD_SECONDS if refused else LOST_SECONDS)

    def _connected_to(self, address):
        return self.fleet.connected(self, self.fleet.by_address[address])

    def _status(self):
        workers, running, member = self.workers, self.running, self.member
        evidence = workers and not running and member.judged < member.generation
        events, self.events = self.events, []
        return Heartbeat(
            name=self.name,
            incarnation=str(self.address),
            hardware=self.hardware,
            sent=self.clock,
            address=self.address,
            warm=self.clock >= self.warm_at,
            leaving=self.leaving,
            overdue=workers is None or workers.overdue,
            result=workers and workers.result,
            failures=workers.failures if evidence else [],
            flights=workers.flights if evidence else [],
            unreachable=[far for far in workers.start.probe if not self._connected_to(far)] if workers else [],
            held=[] if running else self.memory.held(),
            events=events,
            scan=None if running else self.scan,
            telemetry=self.telemetry,
            **member.fields(running),
        )
