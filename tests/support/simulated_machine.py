"""Models a node of the simulated fleet.

The agent's state machine, the election and the coordinator are the real ones. This file stands in for the sockets,
threads and lease file of `runtime/rendezvous/client.py` and `server.py`.
"""

from dataclasses import dataclass, replace

from support.simulated_ranks import NodeRanks, SnapshotMemory

from phalanx.runtime.coordinator.coordinator import Coordinator, Fence, Resign
from phalanx.runtime.coordinator.event_buffer import LogEvent
from phalanx.runtime.protocol import Heartbeat, JobOutcome
from phalanx.runtime.rendezvous.election import STRANDED_SECONDS, Election, MarkStranded, StrandedNodes, TakeLease
from phalanx.runtime.rendezvous.lease import ABANDONED, FREE, LeaseRecord
from phalanx.tools.drill.simulated_node import SimulatedNode


@dataclass(eq=False)
class Connection:
    caller: "Machine"
    server: "Server"
    last: Heartbeat | None = None


class Server:
    """One machine's term as the leader."""

    def __init__(self, machine, take):
        self.machine, self.fleet, self.connections = machine, machine.fleet, []
        self.lease = self.fleet.lease = LeaseRecord(take.record.number + 1, ":".join(map(str, machine.address)))
        config = replace(self.fleet.config, saved_step=self.fleet.saved_step)
        self.coordinator = Coordinator(config, machine.name, self.lease.number, machine.clock, take.failover)
        self.stranded = StrandedNodes()
        self.fleet.stranded.clear()  # Those marks were meant for the last leader.

    def renew(self):
        now = self.machine.clock
        if self.fleet.lease == self.lease:
            self.stranded.note(self.fleet.stranded, now)
            self.fleet.stranded.clear()
        if self.stranded.outnumber(self.coordinator.nodes_heard_since(now - STRANDED_SECONDS), now):
            self.close(ABANDONED)
        elif self._change_lease(renewed=self.lease.renewed + 1):
            self._tick()
        else:
            self.close()

    def answer(self, connection, heartbeat):
        caller = connection.caller
        if self.machine.server is self and self.coordinator.receive(heartbeat, self.machine.clock):
            connection.last = heartbeat
            if caller is self.machine:  # The real one also ticks less often than it hears.
                self._tick()
            if self.machine.server is self and caller.name in self.coordinator.nodes:
                self.fleet.send(self.machine, caller, caller.receive, connection, self.coordinator.reply(caller.name))

    def note_closed(self, connection):
        if connection.last:
            self.coordinator.note_closed_connection(connection.last)

    def close(self, holder=FREE):
        outcome = self.coordinator.outcome
        if self._change_lease(holder=outcome.status if outcome else holder) and outcome:
            self.fleet.outcomes.append(outcome)
        self.machine.server = None
        self.machine.election.note_resigned(self.machine.clock)
        self.hang_up()

    def hang_up(self):
        for connection in self.connections:
            self.fleet.send(self.machine, connection.caller, connection.caller.hang_up, connection)

    def _tick(self):
        for command in self.coordinator.tick(self.machine.clock):
            match command:
                case LogEvent(event, fields) if self.fleet.lease == self.lease:
                    self.fleet.log.append({"event": event, "time": self.fleet.now, **fields})
                case Fence(number) if self._change_lease(number=number):
                    self.fleet.note_launch(number, self)
                case Fence() | Resign():
                    self.close()

    def _change_lease(self, **changes):
        ours = self.fleet.lease == self.lease
        if ours:
            self.lease = self.fleet.lease = replace(self.lease, **changes)
        return ours


class Machine(SimulatedNode):
    """One life of an agent. Its clock stands while it is frozen."""

    def __init__(self, fleet, name, port):
        self.fleet, self.clock = fleet, fleet.random.uniform(0, 1000)
        super().__init__(name, (name, port), self._start_ranks, self.clock)
        self.election = Election(self.address, fleet.setting.wait_seconds, self.clock)
        self.memory, self.probe = SnapshotMemory(), []
        self.server = self.connection = self.end = None
        self.hardware, self.scan, self.telemetry = "", fleet.setting.scans.get(name), None
        self.alive = self.powered = True
        self.warm_at = self.clock + fleet.random.uniform(0, 3)
        self.frozen_until = self.troubled_until = float("-inf")

    @property
    def awake(self):
        return self.alive and self.fleet.now >= self.frozen_until

    def hears_of(self, other):
        """Returns whether it would see the other's sockets close."""
        return other.powered and self.fleet.connected(self, other)

    def reaches(self, other):
        return self.awake and other.awake and self.fleet.connected(self, other)

    def turn(self):
        if self.server:
            self.server.renew()
        self.state.supervise(self.clock)
        if self.running:
            self.workers.work(self.fleet.random)
        self._keep_in_touch()
        if self.connection:
            server = self.connection.server
            self.fleet.send(self, server.machine, server.answer, self.connection, self._heartbeat())
        if self.alive and self.leaving and self.state.may_leave_unanswered(self.clock):
            self._exit()

    def receive(self, connection, reply):
        self.state.supervise(self.clock)
        if connection is not self.connection:
            return
        self.election.note_answer(self.clock)
        self.election.note_accepted()
        self.end = self.state.receive(reply, self.clock)
        if self.end:
            self._exit()

    def hang_up(self, connection):
        if connection and connection is self.connection:
            self.connection = None
            self.state.fence_own_generation()
            self.state.supervise(self.clock)
            self.fleet.send(self, connection.server.machine, connection.server.note_closed, connection)

    def signal(self):
        self.leaving = "SIGTERM"
        self.workers.request_stop()

    def die(self, powered=True):
        """Kills the machine. Without power, nobody is told."""
        self.powered = powered
        self.hang_up(self.connection)
        if self.server:
            self.server.hang_up()
        self.workers.halt(self.clock)
        self.alive, self.server = False, None
        self.fleet.note_trouble(self, float("inf"))

    def _exit(self):
        if self.server:
            self.server.close()
        self.die()

    def _start_ranks(self, start):
        self.workers, self.probe = NodeRanks(self, start), start.probe
        self.fleet.note_workers(self.workers)
        return self.workers

    def _keep_in_touch(self):
        fleet, lease, now = self.fleet, self.fleet.lease, self.clock
        self.election.note_record(lease, now)
        holder, silent = fleet.by_address.get(lease.address), self.election.unanswered_seconds(now)
        if self.connection:
            superseded = silent > 0.5 and holder is not self.connection.server.machine
            if superseded or silent > fleet.setting.link_seconds:
                self.hang_up(self.connection)
        if self.connection:
            if silent > STRANDED_SECONDS:
                fleet.stranded.add(self.address)
        elif holder and holder.server and self.reaches(holder):
            self.connection = Connection(self, holder.server)
            holder.server.connections.append(self.connection)
            self.election.note_request(now)
        else:
            refused = bool(holder and not holder.alive and self.hears_of(holder))
            self._follow(self.election.decide(lease, refused, leading=self.server is not None, now=now))

    def _follow(self, decision):
        match decision:
            case JobOutcome():
                self._exit()
            case MarkStranded():
                self.fleet.stranded.add(self.address)
            case TakeLease() if not self.server:
                self.server = Server(self, decision)
                if self.leaving:
                    self._exit()

    def _heartbeat(self):
        return self.heartbeat(
            self.clock,
            self.memory.shard_ids(),
            hardware=self.hardware,
            warm=self.clock >= self.warm_at,
            unreachable=[far for far in self.probe if not self.fleet.connected(self, self.fleet.by_address[far])],
            scan=None if self.running else self.scan,
            telemetry=self.telemetry,
        )
