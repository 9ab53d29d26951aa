"""The real coordinator and members on a virtual clock, with models of the agents, the ranks and the repair shop.

Every node reports once a round, at the pace that the coordinator would set at full size. When a round changes
nothing, the clock jumps to the next thing that is due.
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
from phalanx.runtime.agent.state import AgentState
from phalanx.runtime.coordinator.coordinator import Coordinator
from phalanx.runtime.coordinator.event_buffer import LogEvent
from phalanx.runtime.coordinator.membership import partner_place
from phalanx.runtime.coordinator.rendezvous_timer import FIRST_ROLL_CALL_SECONDS, SETTLE_SECONDS, ElasticConfig
from phalanx.runtime.protocol import LOST_SECONDS, Address, Failure, Heartbeat, HeartbeatReply, SnapshotShardId, Start
from phalanx.spec.job import Job
from phalanx.spec.model.parameters import parameter_count
from phalanx.tools.drill.costs import Costs
from phalanx.tools.drill.script import Cause
from phalanx.tools.drill.simulated_run import Event, Intervals, SimulatedRun

SLOW_STEPS, SLOWDOWN = 32, 1.5
"""Assumed: a straggler is accused after this many steps, each so many times too long."""
DRAIN_SECONDS = 600.0
"""Assumed: an operator drains a slow node that the coordinator has kept for this long."""


@dataclass(eq=False)
class SimulatedAgent:
    """Its ranks appear to the coordinator as one."""

    name: str
    member: AgentState = field(default_factory=AgentState)
    running: bool = False
    dead_at: float | None = None
    """When the ranks that it has killed are gone."""
    broken: str | None = None
    """The kind of fault that stays with it."""
    silent: bool = False
    leaving: str | None = None
    result: Any = None
    failures: list[Failure] = field(default_factory=list)
    flights: list[FlightRecord] = field(default_factory=list)
    unreachable: list[Address] = field(default_factory=list)
    held: list[SnapshotShardId] = field(default_factory=list)

    def status(self, now: float, overdue: bool, events: list[Event]) -> Heartbeat:
        evidence = self.member.judged < self.member.generation
        return Heartbeat(
            name=self.name,
            incarnation="",
            sent=now,
            address=(self.name, 0),
            leaving=self.leaving,
            overdue=overdue,
            result=self.result,
            failures=self.failures if evidence else [],
            flights=self.flights if evidence else [],
            unreachable=self.unreachable,
            held=[] if self.running else self.held,
            events=events,
            **self.member.fields(self.running),
        )


class SimulatedCluster:
    def __init__(
        self, jobs: dict[int, Job], costs: Costs, intervals: Intervals, chance: Random, cold: bool = False
    ) -> None:
        """`jobs` is by the number of nodes. A `cold` restart's health check finds a broken node at the first try."""
        self.records: list[dict[str, Any]] = []
        self.jobs_ended = 0
        self.dealt: list[tuple[float, str]] = []
        self._jobs, self._costs, self._intervals, self._chance, self._cold = jobs, costs, intervals, chance, cold
        self._full = max(jobs)
        self._hidden = max(0, min(jobs) - int(costs.driven_nodes))
        """Members that never fail, and are not heard."""
        cluster = jobs[self._full].run.cluster
        sizes = tuple(nodes - self._hidden for nodes in jobs)
        self._rules = ElasticConfig(sizes, cluster.spares, 1, cluster.wait_seconds)
        self._pause = 0.1 + (self._full + cluster.spares) / 2000
        self._names = [f"node{number:05}" for number in range(max(sizes) + cluster.spares)]
        self._agents = {name: SimulatedAgent(name) for name in self._names}
        self._timers: list[tuple[float, int, int | None, Callable[[], None]]] = []
        self._order = itertools.count()
        self._due: deque[Cause] = deque()
        self._coordinator: Coordinator | None = None
        self._workers: dict[int, SimulatedAgent] = {}
        self._simulated_run: SimulatedRun | None = None
        self._events: list[Event] = []
        self._now, self._number, self._saved, self._generation = 0.0, 0, 0, 0
        self._stirred = self._overdue = self._stopping = self._troubled = False

    def run(self, seconds: float, faults: Iterable[tuple[float, Cause]]) -> None:
        for time, cause in faults:
            self._after(time, partial(self._due.append, cause))
        calm = 0
        while self._now < seconds:
            self._stirred = False
            self._round()
            while self._timers and self._timers[0][0] <= self._now:
                _, _, generation, act = heapq.heappop(self._timers)
                if generation in (None, self._generation):
                    act()
                    self._stirred = True
            if (
                self._due
                and self._simulated_run
                and self._simulated_run.step > self._simulated_run.first
                and not self._troubled
            ):
                self._strike(self._due.popleft())
            calm = 0 if self._stirred else calm + 1
            waits = [self._pause, self._pause, SETTLE_SECONDS]  # What the coordinator itself may be waiting out.
            if not self._workers:
                waits += [LOST_SECONDS, FIRST_ROLL_CALL_SECONDS, self._rules.wait_seconds]
            wait = waits[calm] if calm < len(waits) else math.inf
            due = min(self._now + wait, self._timers[0][0] if self._timers else math.inf, seconds)
            self._now = max(due, self._now + self._pause)
        self._round()
        if self._simulated_run:
            self._write("stopped", {"step": self._simulated_run.step})
        self._write("notice", {"text": "The simulation ends here."})

    def _after(self, seconds: float, act: Callable[[], None] = lambda: None, of_these_ranks: bool = False) -> None:
        timer = self._now + seconds, next(self._order), self._generation if of_these_ranks else None, act
        heapq.heappush(self._timers, timer)

    def _write(self, event: str, fields: dict[str, Any]) -> None:
        self.records.append({"time": self._now, "event": event, **fields})

    # The agents.

    def _round(self) -> None:
        if not (coordinator := self._coordinator or self._launch()):
            return
        if self._simulated_run:
            self._events += self._simulated_run.advance(self._now)
            self._saved = max(self._saved, self._simulated_run.saved_at(self._now) or 0)
        events, self._events = self._events, []
        awake = [agent for agent in self._agents.values() if not agent.silent]
        speaker = next((agent for agent in self._workers.values() if agent in awake), None)
        for event in () if speaker else events:
            self._write(*event)
        for agent in awake:
            coordinator.hear(agent.status(self._now, self._overdue, events * (agent is speaker)), self._now)
        if speaker and speaker.result:
            self._halt()
        for command in coordinator.tick(self._now):
            if isinstance(command, LogEvent):
                self._write(command.event, command.fields)
            else:
                self._stirred = True
        for agent in awake:
            self._obey(agent, coordinator.order(agent.name))
        if coordinator.outcome or coordinator.name not in self._agents or self._agents[coordinator.name].silent:
            self._end_job(coordinator)

    def _launch(self) -> Coordinator | None:
        """As a scheduler would, once there are nodes enough."""
        if len(self._agents) >= min(self._rules.sizes):
            self._write("launch", {"simulated": True})
            rules = replace(self._rules, saved_step=self._saved)
            self._coordinator = Coordinator(rules, min(self._agents), self._number, self._now)
        return self._coordinator

    def _end_job(self, coordinator: Coordinator) -> None:
        self._halt()
        self._coordinator, self._number, self._stirred = None, coordinator.number + 1, True
        for agent in list(self._agents.values()):
            self._agents[agent.name] = SimulatedAgent(agent.name)
            if agent.broken or agent.leaving or agent.silent:
                self._send_for_repair(agent)
        self.jobs_ended += 1
        absent = [name for name in self._names if name not in self._agents]
        for name in absent[: max(0, min(self._rules.sizes) - len(self._agents))]:  # A new job gets other nodes.
            self._after(self._costs.cold_restart_seconds, partial(self._add, name))

    def _add(self, name: str) -> None:
        self._agents.setdefault(name, SimulatedAgent(name))

    def _obey(self, agent: SimulatedAgent, order: HeartbeatReply) -> None:
        agent.member.hear(order)
        if agent.running and not agent.member.may_run(self._now):
            if agent.dead_at is None:
                agent.dead_at, self._stirred = self._now + self._costs.kill_seconds, True
                if self._workers:
                    self._halt()
            elif self._now >= agent.dead_at:
                agent.running, self._stirred = False, True
        dismissed = order.end and self._coordinator and not self._coordinator.outcome
        if dismissed or (agent.broken and (order.standing_by or (self._cold and not agent.running))):
            self._send_for_repair(agent)
        elif order.start and not agent.running and agent.member.begin(order.start, self._now):
            self._begin(agent, order.start)
        elif order.stop and self._simulated_run and not self._stopping:
            self._stopping = self._troubled = True
            self._after(self._simulated_run.end_of(self._simulated_run.step + 1) - self._now, self._save_and_stop, True)

    def _send_for_repair(self, agent: SimulatedAgent) -> None:
        if self._agents.pop(agent.name, None):
            if self._coordinator and not agent.silent:
                self._coordinator.lose(agent.name, "closed its connection")
            back = partial(self._add, agent.name)
            self._after(max(self._costs.repair_hours * 3600, 2 * LOST_SECONDS), back)
            self._stirred = True

    # The ranks.

    def _begin(self, agent: SimulatedAgent, start: Start) -> None:
        agent.running, agent.dead_at, agent.result, agent.failures, agent.flights = True, None, None, [], []
        agent.unreachable = start.probe if agent.broken == "hang" else []
        self._workers[start.place], self._stirred = agent, True
        if len(self._workers) == start.nodes:
            self._after(self._costs.regroup_seconds + self._costs.join_seconds, partial(self._join, start), True)

    def _join(self, start: Start) -> None:
        costs = self._costs
        if broken := next((agent for agent in self._workers.values() if agent.broken not in (None, "slow")), None):
            if broken.broken == "hang":
                self._hang(broken, joining_seconds(self._jobs[self._full].layout.ranks))
            else:
                self._fail(broken, "error")
        elif start.snapshots and start.snapshots[0].step >= self._saved:
            self._after(costs.copy_seconds, partial(self._train, start, start.snapshots[0].step, "peer"), True)
        else:
            self._after(costs.read_seconds * bool(self._saved), partial(self._train, start, self._saved, "disk"), True)

    def _train(self, start: Start, step: int, source: str) -> None:
        nodes, costs = start.nodes + self._hidden, self._costs
        job = self._jobs.get(nodes) or self._jobs[self._full]  # Any number of nodes can save.
        self._simulated_run = simulated_run = SimulatedRun(
            job, costs, self._intervals, nodes / self._full, step, self._now
        )
        if start.save_only:
            self._save_and_stop()
            return
        stride = math.gcd(*self._jobs) * job.layout.ranks // nodes  # The list keeps in proportion to the job's size.
        workers = [{"rank": rank, "node": "simulated", "pid": None} for rank in range(0, job.layout.ranks, stride)]
        fields = {"step": step, "layout": asdict(job.layout), "workers": workers, "saved_step": self._saved}
        fields |= {"parameters": parameter_count(job.shape), "total_steps": job.timeline.total_steps, "simulated": True}
        loading = costs.copy_seconds if source == "peer" else costs.read_seconds * bool(step)
        self._events.append(
            ("start", fields | {"time": self._now, "restored_from": source, "loading_seconds": loading})
        )
        self._after(simulated_run.end_of(step + 1) - self._now, of_these_ranks=True)

    def _save_and_stop(self) -> None:
        def stop(simulated_run: SimulatedRun) -> None:
            self._saved = simulated_run.step
            self._events += [
                ("checkpoint", simulated_run.checkpoint(simulated_run.step, self._now)),
                ("stopped", {"step": simulated_run.step}),
            ]
            for agent in self._workers.values():
                agent.running, agent.result = False, "stopped"

        if simulated_run := self._stand_still(stopping=True):
            self._after(self._costs.stall_seconds + self._costs.write_seconds, partial(stop, simulated_run), True)

    def _stand_still(self, stopping: bool = False) -> SimulatedRun | None:
        """Leaves the newest whole snapshot with each member and its partner. Ranks that stop take one more."""
        simulated_run, self._simulated_run, self._troubled, nodes = self._simulated_run, None, True, len(self._workers)
        if simulated_run and (step := simulated_run.snapshot_at(self._now)) is not None:
            step = simulated_run.step if stopping and self._costs.copy_seconds <= simulated_run.step_seconds else step
            for agent in self._workers.values():
                agent.held = []
            for place, agent in self._workers.items():
                agent.held.append(part := SnapshotShardId(agent.member.generation, step, nodes, place))
                self._workers[partner_place(place, nodes)].held.append(part)
        return simulated_run

    def _halt(self) -> None:
        self._stand_still()
        self._workers, self._generation = {}, self._generation + 1
        self._overdue = self._stopping = self._troubled = False
        self._after(self._costs.kill_seconds)

    # The faults.

    def _strike(self, cause: Cause) -> None:
        assert self._simulated_run and self._coordinator
        self._stirred, simulated_run = True, self._simulated_run
        kind = "node_lost" if cause.kind == "storage" else cause.kind  # Llama 3's were the hosts' own disks.
        self.dealt.append((self._now, kind))
        others = [agent for agent in self._workers.values() if agent.name != self._coordinator.name]
        victim = self._chance.choice(others or list(self._workers.values()))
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
            self._after(SLOW_STEPS * simulated_run.step_seconds, partial(self._accuse, victim), True)
        elif kind == "bitflip":  # It is wrong every time from now on, which the next inspection shows.
            self._after(
                simulated_run.end_of(simulated_run.next_save()) - self._now, partial(self._convict, victim), True
            )
        else:
            self._stand_still()
            victim.silent = kind == "node_silent"
            self._send_for_repair(victim)
            self._after(LOST_SECONDS + self._pause)

    def _fail(self, agent: SimulatedAgent, kind: Any) -> None:
        self._stand_still()
        agent.failures = [Failure(agent.member.place, f"A simulated fault on {agent.name}.", kind)]

    def _hang(self, agent: SimulatedAgent, limit: float) -> None:
        self._stand_still()
        agent.flights = [FlightRecord(agent.member.place, "training", False, "", {}, ())]
        self._after(limit, partial(setattr, self, "_overdue", True), True)

    def _convict(self, agent: SimulatedAgent) -> None:
        """The snapshots are void, so the run goes back to its last checkpoint."""
        self._fail(agent, "bad device")
        for each in self._agents.values():
            each.held = []

    def _accuse(self, agent: SimulatedAgent) -> None:
        if self._simulated_run:
            self._simulated_run.pause(SLOW_STEPS * self._simulated_run.step_seconds * (SLOWDOWN - 1))
        incident = {"cause": "straggler", "kind": "device", "rank": agent.member.place, "evidence": "It is simulated."}
        self._events.append(("incident", incident | {"lost_share": 1 - 1 / SLOWDOWN, "seconds_left": 86400.0}))
        self._after(DRAIN_SECONDS, partial(setattr, agent, "leaving", "SIGTERM"))
