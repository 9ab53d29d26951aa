"""Runs the real coordinator and agents' state machines on a virtual clock, with models of the ranks, faults and
repairs.

Every node sends one heartbeat a round, at the pace that the coordinator would set at full size. When a round changes
nothing, the clock jumps to the next thing that is due. A node's ranks appear to the coordinator as one.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from random import Random
from typing import Any

from phalanx.health.flight_recorder import FlightRecord
from phalanx.health.timeouts import joining_seconds
from phalanx.runtime.coordinator.coordinator import HEARTBEATS_PER_SECOND, RUNNING_INTERVAL, Coordinator
from phalanx.runtime.coordinator.event_buffer import LogEvent
from phalanx.runtime.coordinator.rank_assignment import partner_node_rank
from phalanx.runtime.coordinator.rendezvous_timer import FIRST_RENDEZVOUS_SECONDS, SETTLE_SECONDS, ElasticConfig
from phalanx.runtime.protocol import LOST_SECONDS, Address, Event, FailureKind, SnapshotShardId, Start
from phalanx.spec.job import Job
from phalanx.spec.model.parameters import parameter_count
from phalanx.tools.drill.costs import Costs
from phalanx.tools.drill.script import Cause
from phalanx.tools.drill.simulated_node import SimulatedNode, SimulatedWorkers
from phalanx.tools.drill.simulated_run import Intervals, SimulatedRun

SLOW_STEPS, SLOWDOWN = 32, 1.5
"""It is assumed that a straggler is reported after this many steps, each so many times too long."""
DRAIN_SECONDS = 600.0
"""It is assumed that an operator drains a slow node that the coordinator has kept for this long."""


@dataclass(order=True, frozen=True)
class _Timer:
    due: float
    serial: int
    generation: int | None = field(compare=False)
    """If it is set, the timer lapses when the ranks that ran at its making are halted."""
    action: Callable[[], None] = field(compare=False)


class _Workers(SimulatedWorkers):
    """Ranks that take a while to die, and that tell the cluster what happens to them."""

    def __init__(self, cluster: "SimulatedCluster") -> None:
        super().__init__()
        self._cluster = cluster
        self._dead_at: float | None = None

    def poll(self, now: float) -> bool:
        if self.running and self._dead_at is not None and now >= self._dead_at:
            self.running = False
            self._cluster.note_change()
        return super().poll(now)

    def halt(self, now: float) -> None:
        if self.running and self._dead_at is None:
            self._dead_at = now + self._cluster.kill_ranks()

    def request_stop(self) -> None:
        self._cluster.stop_after_this_step()


class _Node(SimulatedNode):
    def __init__(self, name: str, cluster: "SimulatedCluster", now: float) -> None:
        super().__init__(name, (name, 0), partial(cluster.start_ranks, self), now)
        self.broken: str | None = None
        """Holds the kind of fault that stays with it until it is repaired."""
        self.silent = False
        self.unreachable: list[Address] = []
        self.snapshot_shards: list[SnapshotShardId] = []


class SimulatedCluster:
    """Runs a job under a list of faults, and writes its event log into `records`."""

    def __init__(
        self, jobs: dict[int, Job], costs: Costs, intervals: Intervals, chance: Random, cold: bool = False
    ) -> None:
        """Sets up the cluster. `jobs` is by the number of nodes. A `cold` restart's health check finds a broken node at
        the first try.
        """
        self.records: list[dict[str, Any]] = []
        self.jobs_ended = 0
        self.injected: list[tuple[float, str]] = []
        """Holds the time and the kind of each fault."""
        self._jobs = jobs
        self._costs = costs
        self._intervals = intervals
        self._chance = chance
        self._cold = cold
        self._full_size = max(jobs)
        self._hidden = max(0, min(jobs) - int(costs.driven_nodes))
        """This many members never fail, and send no heartbeats."""
        cluster = jobs[self._full_size].run.cluster
        sizes = tuple(nodes - self._hidden for nodes in jobs)
        self._config = ElasticConfig(sizes, cluster.spares, 1, cluster.wait_seconds)
        self._round_seconds = RUNNING_INTERVAL + (self._full_size + cluster.spares) / HEARTBEATS_PER_SECOND

        self._now = 0.0
        self._timers: list[_Timer] = []
        self._serials = itertools.count()
        self._changed = False
        self._faults_due: deque[Cause] = deque()

        self._names = [f"node{number:05}" for number in range(self._config.all_nodes)]
        self._nodes = {name: _Node(name, self, self._now) for name in self._names}
        self._coordinator: Coordinator | None = None
        self._lease_number = 0
        self._saved_step = 0

        self._generation = 0
        self._members: dict[int, _Node] = {}
        self._training: SimulatedRun | None = None
        self._events: list[Event] = []
        self._stopping = False

    def run(self, seconds: float, faults: Iterable[tuple[float, Cause]]) -> None:
        for time, cause in faults:
            self._after(time, partial(self._faults_due.append, cause))
        quiet_rounds = 0
        while self._now < seconds:
            self._changed = False
            self._round()
            self._run_timers()
            # Faults come one at a time, each once the job has taken a step and is not about to stop.
            has_stepped = self._training is not None and self._training.step > self._training.first
            if self._faults_due and has_stepped and not self._stopping:
                self._inject(self._faults_due.popleft())
            quiet_rounds = 0 if self._changed else quiet_rounds + 1
            next_timer = self._timers[0].due if self._timers else math.inf
            due = min(self._now + self._longest_wait(quiet_rounds), next_timer, seconds)
            self._now = max(due, self._now + self._round_seconds)
        self._round()
        if self._training:
            self._write("stopped", {"step": self._training.step})
        self._write("notice", {"text": "The simulation ends here."})

    # What the nodes' workers call.

    def note_change(self) -> None:
        self._changed = True

    def start_ranks(self, node: _Node, start: Start) -> _Workers:
        node.unreachable = start.probe if node.broken == "hang" else []
        self._members[start.node_rank] = node
        self._changed = True
        if len(self._members) == start.nodes:
            self._after_unless_halted(
                self._costs.regroup_seconds + self._costs.join_seconds, partial(self._join, start)
            )
        return _Workers(self)

    def stop_after_this_step(self) -> None:
        if self._training and not self._stopping:
            self._stopping = True
            self._after_unless_halted(self._training.end_of(self._training.step + 1) - self._now, self._save_and_stop)

    def kill_ranks(self) -> float:
        """Ends the generation, at the first node that kills its ranks. Returns how long they take to die."""
        self._changed = True
        if self._members:
            self._end_generation()
        return self._costs.kill_seconds

    # The clock.

    def _after(self, seconds: float, action: Callable[[], None] = lambda: None) -> None:
        """Sets a timer. Without an action, the timer only keeps the clock from jumping past that moment."""
        heapq.heappush(self._timers, _Timer(self._now + seconds, next(self._serials), None, action))

    def _after_unless_halted(self, seconds: float, action: Callable[[], None] = lambda: None) -> None:
        heapq.heappush(self._timers, _Timer(self._now + seconds, next(self._serials), self._generation, action))

    def _run_timers(self) -> None:
        while self._timers and self._timers[0].due <= self._now:
            timer = heapq.heappop(self._timers)
            if timer.generation in (None, self._generation):
                timer.action()
                self._changed = True

    def _longest_wait(self, quiet_rounds: int) -> float:
        """Returns how far the clock may jump. Each quiet round passes the next of the times that the coordinator itself
        may be waiting out.
        """
        waits = [self._round_seconds, self._round_seconds, SETTLE_SECONDS]
        if not self._members:
            waits += [LOST_SECONDS, FIRST_RENDEZVOUS_SECONDS, self._config.wait_seconds]
        return waits[quiet_rounds] if quiet_rounds < len(waits) else math.inf

    def _write(self, event: str, fields: dict[str, Any]) -> None:
        self.records.append({"time": self._now, "event": event, **fields})

    # The nodes and the scheduler.

    def _round(self) -> None:
        coordinator = self._coordinator or self._submit_job()
        if coordinator is None:
            return
        if self._training:
            self._events += self._training.advance(self._now)
            self._saved_step = max(self._saved_step, self._training.saved_at(self._now) or 0)
        awake = [node for node in self._nodes.values() if not node.silent]
        reporter = next((node for node in self._members.values() if node in awake), None)
        log = reporter.state.log if reporter else self._write
        for event, fields in self._events:
            log(event, fields)
        self._events = []

        for node in awake:
            heartbeat = node.heartbeat(self._now, node.snapshot_shards, unreachable=node.unreachable)
            coordinator.receive(heartbeat, self._now)
        if reporter and reporter.workers.result:
            self._end_generation()
        for command in coordinator.tick(self._now):
            if isinstance(command, LogEvent):
                self._write(command.event, command.fields)
            else:
                self._changed = True
        for node in awake:
            self._answer(node, coordinator)
        if coordinator.outcome or coordinator.name not in self._nodes or self._nodes[coordinator.name].silent:
            self._end_job(coordinator)

    def _answer(self, node: _Node, coordinator: Coordinator) -> None:
        reply = coordinator.reply(node.name)
        end = node.state.receive(reply, self._now)
        dismissed = end and not coordinator.outcome
        found_broken = node.broken and (reply.standing_by or (self._cold and not node.running))
        if dismissed or found_broken:
            self._send_for_repair(node)

    def _submit_job(self) -> Coordinator | None:
        """Starts the job as a scheduler would, once there are nodes enough."""
        if len(self._nodes) >= min(self._config.sizes):
            self._write("launch", {"simulated": True})
            config = replace(self._config, saved_step=self._saved_step)
            self._coordinator = Coordinator(config, min(self._nodes), self._lease_number, self._now)
        return self._coordinator

    def _end_job(self, coordinator: Coordinator) -> None:
        self._end_generation()
        self._coordinator, self._lease_number = None, coordinator.number + 1
        self._changed = True
        for node in list(self._nodes.values()):
            self._nodes[node.name] = _Node(node.name, self, self._now)
            if node.broken or node.leaving or node.silent:
                self._send_for_repair(node)
        self.jobs_ended += 1
        absent = [name for name in self._names if name not in self._nodes]
        for name in absent[: max(0, min(self._config.sizes) - len(self._nodes))]:  # A new job gets other nodes.
            self._after(self._costs.cold_restart_seconds, partial(self._add_node, name))

    def _add_node(self, name: str) -> None:
        self._nodes.setdefault(name, _Node(name, self, self._now))

    def _send_for_repair(self, node: _Node) -> None:
        if self._nodes.pop(node.name, None):
            if self._coordinator and not node.silent:
                self._coordinator.lose_node(node.name, "closed its connection")
            self._after(max(self._costs.repair_hours * 3600, 2 * LOST_SECONDS), partial(self._add_node, node.name))
            self._changed = True

    # The ranks.

    def _join(self, start: Start) -> None:
        broken = next((node for node in self._members.values() if node.broken not in (None, "slow")), None)
        if broken and broken.broken == "hang":
            self._hang(broken, joining_seconds(self._jobs[self._full_size].layout.ranks))
        elif broken:
            self._fail(broken, "error")
        elif start.snapshots and start.snapshots[0].step >= self._saved_step:
            self._load(start, start.snapshots[0].step, "peer", self._costs.copy_seconds)
        else:
            self._load(start, self._saved_step, "disk", self._costs.read_seconds if self._saved_step else 0.0)

    def _load(self, start: Start, step: int, source: str, seconds: float) -> None:
        self._after_unless_halted(seconds, partial(self._train, start, step, source, seconds))

    def _train(self, start: Start, step: int, source: str, loading_seconds: float) -> None:
        nodes = start.nodes + self._hidden
        job = self._jobs.get(nodes) or self._jobs[self._full_size]  # Any number of nodes can save.
        self._training = SimulatedRun(job, self._costs, self._intervals, nodes / self._full_size, step, self._now)
        if start.save_only:
            self._save_and_stop()
            return
        stride = math.gcd(*self._jobs) * job.layout.ranks // nodes  # The list keeps in proportion to the job's size.
        fields = {
            "step": step,
            "layout": asdict(job.layout),
            "workers": [
                {"rank": rank, "node": "simulated", "pid": None} for rank in range(0, job.layout.ranks, stride)
            ],
            "saved_step": self._saved_step,
            "parameters": parameter_count(job.shape),
            "total_steps": job.timeline.total_steps,
            "simulated": True,
            "time": self._now,
            "restored_from": source,
            "loading_seconds": loading_seconds,
        }
        self._events.append(("start", fields))
        self._after_unless_halted(self._training.end_of(step + 1) - self._now)

    def _save_and_stop(self) -> None:
        if training := self._stop_training(last_snapshot=True):
            seconds = self._costs.stall_seconds + self._costs.write_seconds
            self._after_unless_halted(seconds, partial(self._finish_saving, training))

    def _finish_saving(self, training: SimulatedRun) -> None:
        self._saved_step = training.step
        self._events.append(("checkpoint", training.checkpoint(training.step, self._now)))
        self._events.append(("stopped", {"step": training.step}))
        for node in self._members.values():
            node.workers.finish("stopped")

    def _stop_training(self, last_snapshot: bool = False) -> SimulatedRun | None:
        """Leaves the newest complete snapshot with each member and its partner. Ranks that stop take one more."""
        training, self._training = self._training, None
        step = training.snapshot_at(self._now) if training else None
        if training is None or step is None:
            return training
        if last_snapshot and self._costs.copy_seconds <= training.step_seconds:
            step = training.step
        nodes = len(self._members)
        for node in self._members.values():
            node.snapshot_shards = []
        for node_rank, node in self._members.items():
            shard = SnapshotShardId(node.state.generation, step, nodes, node_rank)
            node.snapshot_shards.append(shard)
            self._members[partner_node_rank(node_rank, nodes)].snapshot_shards.append(shard)
        return training

    def _end_generation(self) -> None:
        self._stop_training()
        self._members, self._stopping = {}, False
        self._generation += 1
        self._after(self._costs.kill_seconds)

    # The faults.

    def _inject(self, cause: Cause) -> None:
        assert self._training and self._coordinator
        training, self._changed = self._training, True
        kind = "node_lost" if cause.kind == "storage" else cause.kind  # Llama 3's were the hosts' own disks.
        self.injected.append((self._now, kind))
        followers = [node for node in self._members.values() if node.name != self._coordinator.name]
        victim = self._chance.choice(followers or list(self._members.values()))
        if kind in ("bitflip", "slow") or (cause.hardware and self._chance.random() < self._costs.lasting_share):
            victim.broken = kind
        if self._cold:
            kind = "hang" if kind in ("hang", "freeze", "node_silent") else "crash"

        if kind == "crash":
            self._fail(victim, "error")
        elif kind in ("hang", "freeze"):
            self._hang(victim, self._costs.hang_seconds)
        elif kind == "preempt":
            victim.leaving, victim.broken = "SIGTERM", None
        elif kind == "slow":
            self._after_unless_halted(SLOW_STEPS * training.step_seconds, partial(self._report_straggler, victim))
        elif kind == "bitflip":  # It is wrong every time from now on, which the check before the next save shows.
            until_save = training.end_of(training.next_save()) - self._now
            self._after_unless_halted(until_save, partial(self._report_corruption, victim))
        else:
            self._stop_training()
            victim.silent = kind == "node_silent"
            self._send_for_repair(victim)
            self._after(LOST_SECONDS + self._round_seconds)

    def _fail(self, node: _Node, kind: FailureKind) -> None:
        self._stop_training()
        node.workers.fail(node.state.node_rank, kind, f"A simulated fault on {node.name}.")

    def _hang(self, node: _Node, timeout: float) -> None:
        self._stop_training()
        node.workers.flight_records = [FlightRecord(node.state.node_rank, "training", False, "", {}, ())]
        self._after_unless_halted(timeout, self._time_out)

    def _time_out(self) -> None:
        for node in self._members.values():
            node.workers.overdue = True

    def _report_corruption(self, node: _Node) -> None:
        """Fails a node as a bad device. The snapshots are void, so the run goes back to its last checkpoint."""
        self._fail(node, "bad device")
        for each in self._nodes.values():
            each.snapshot_shards = []

    def _report_straggler(self, node: _Node) -> None:
        if self._training:
            self._training.pause(SLOW_STEPS * self._training.step_seconds * (SLOWDOWN - 1))
        incident = {
            "cause": "straggler",
            "kind": "device",
            "rank": node.state.node_rank,
            "evidence": "It is simulated.",
            "lost_share": 1 - 1 / SLOWDOWN,
            "seconds_left": 86400.0,
        }
        self._events.append(("incident", incident))
        self._after(DRAIN_SECONDS, partial(setattr, node, "leaving", "SIGTERM"))
