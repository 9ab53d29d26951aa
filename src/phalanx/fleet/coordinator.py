"""The coordinator, as a pure state machine: statuses and the time go in; orders and commands come out.

A generation is one set of ranks. It is gathered, it runs, and it is halted everywhere before the next one is numbered.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from phalanx.fleet.judgement import Fault, Judge, find_faults
from phalanx.fleet.lineup import largest_size, line_up, needed_by, partner_place, whole_snapshots
from phalanx.fleet.protocol import (
    ENDED_THE_JOB,
    LOST_SECONDS,
    Address,
    History,
    Order,
    Outcome,
    Snapshot,
    Start,
    Status,
)

FIRST_ROLL_CALL_SECONDS = 30.0
"""A job that may run smaller waits this long for all its nodes before its first start."""
SETTLE_SECONDS = 2.0
"""Nodes and signals come in bunches. This is how long the last of a bunch is waited for."""
MOST_RESCUES = 2


@dataclass(frozen=True)
class Rules:
    sizes: tuple[int, ...]
    """The node counts that the job can run on."""
    spares: int
    ranks_per_node: int
    wait_seconds: float
    failures: int = 0
    watched_seconds: float = 0.0
    """The run's record before this coordinator."""


@dataclass(frozen=True)
class Log:
    event: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Fence:
    """Shut all earlier generations out of the run's folder. No order may go out until that is done."""

    generation: int


@dataclass(frozen=True)
class Resign:
    """The coordinator's node is leaving a job that goes on."""


Command = Log | Fence | Resign


@dataclass(eq=False)
class Node:
    status: Status
    heard: float
    greeting: Status
    """Its first status, which tells of the coordinator before."""
    lost: str | None = None
    dismissed: bool = False


@dataclass
class Generation:
    members: list[Node] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    history: History = field(default_factory=History)
    save_only: bool = False
    stepped: bool = False
    stopping: bool = False
    growing: bool = False
    hung: bool = False
    ended: str | None = None
    """Rank 0's last event, `done` or `stopped`."""
    gave_up: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.places = {member: place for place, member in enumerate(self.members)}
        self.store: Address = ("", 0)
        if self.members:
            self.store = self.members[0].status.address[0], self.members[0].status.store_port


class Coordinator:
    def __init__(self, rules: Rules, name: str, number: int, now: float, usurped: bool = False) -> None:
        """`number` is the fence that made `name` the coordinator. `usurped`: the one before did not hand over."""
        self.rules, self.name, self.number = rules, name, number
        self.nodes: dict[str, Node] = {}
        self.outcome: Outcome | None = None
        self._failures, self._born = rules.failures, now
        self._phase: Literal["roll call", "gathering", "running", "halting"] = "roll call"
        self._usurped, self._since = usurped, now
        self._generation = Generation()
        self._judge = Judge(History(), now)
        self._faults: list[Fault] = []
        self._ending: Outcome | None = None
        self._saved_step = self._rescues = 0
        self._inherited = False
        self._settled_at: float | None = None
        self._spare: Node | None = None
        self._said_waiting = False
        self._commands: list[Command] = []

    def hear(self, status: Status, now: float) -> bool:
        """Returns False if a live node has this one's name."""
        node = self.nodes.get(status.name)
        if node is None:
            node = self.nodes[status.name] = Node(status, now, status)
        elif node.status.incarnation != status.incarnation:
            return False
        elif status.sent <= node.status.sent:
            return True
        node.status, node.heard = status, now
        if node in self._generation.places and status.generation == self.number:
            for event, fields in status.events:
                self._relay(event, fields)
        return True

    def lose(self, name: str, why: str) -> None:
        if node := self.nodes.pop(name, None):
            node.lost = why
            if node not in self._generation.places and not (node.status.leaving or self.outcome):
                self._log_incident(Fault("node_lost", "lost", f"Node {name} {why}.", node=name), "went on without it")

    def order(self, name: str) -> Order:
        node, generation = self.nodes[name], self._generation
        running = self._phase == "running" and not self.outcome
        place = generation.places.get(node) if running else None
        return Order(
            coordinator=self.name,
            answers=node.status.sent,
            floor=self.number - running,
            judged=self.number - (self._phase in ("running", "halting")),
            roster=len(self.nodes),
            start=self._start(place) if place is not None and node.status.generation < self.number else None,
            partner=None if place is None else self._partner(place),
            stop=place is not None and generation.stopping,
            standing_by=running and place is None,
            end=self.outcome or (Outcome("stopped") if node.dismissed else None),
            pause=(0.1 if running else 0.02) + len(self.nodes) / 2000,
        )

    def tick(self, now: float) -> list[Command]:
        for name in [name for name, node in self.nodes.items() if now - node.heard > LOST_SECONDS]:
            self.lose(name, f"was silent for {LOST_SECONDS:g} s")
        steps = {"roll call": self._call_roll, "running": self._watch, "halting": self._halt, "gathering": self._gather}
        for phase, step in steps.items():
            if self._phase == phase and not self.outcome:
                step(now)
        commands, self._commands = self._commands, []
        return commands

    def _call_roll(self, now: float) -> None:
        """After a change of coordinator the old ranks may live on, and the nodes that hold the state may be late."""
        if self.name not in self.nodes:
            return
        succeeds = self._usurped or self.nodes[self.name].greeting.roster
        veterans = [node for node in self.nodes.values() if node.greeting.roster and self._idle(node)]
        last = [node.status for node in veterans if node.status.generation == self.number - 1]
        all_back = last and len(veterans) >= max(node.greeting.roster for node in veterans) - 1
        if succeeds and not all_back and now - self._since < LOST_SECONDS:
            return
        if self._usurped and veterans:
            missing = set(range(last[0].nodes)) - {status.place for status in last} if last else set()
            rank = missing.pop() * self.rules.ranks_per_node if len(missing) == 1 else None
            name = veterans[0].greeting.coordinator
            evidence = f"Node {name}, the coordinator, stopped answering. Node {self.name} took its place."
            self._faults = [Fault("node_lost", "lost", evidence, rank, name)]
        self._enter("gathering", now)

    def _watch(self, now: float) -> None:
        generation = self._generation
        statuses = [member.status for member in generation.members]
        begun = [status for status in statuses if status.generation == self.number]
        if len(begun) == len(statuses) and all(status.result for status in begun):
            self._enter("halting", now)
            return
        for member in generation.members:
            if member.status.floor >= self.number and not (member.status.failures or member.status.result):
                generation.gave_up.add(member.status.name)
        if generation.gave_up or any(m.lost for m in generation.members) or any(each.failures for each in begun):
            self._enter("halting", now)
        elif any(status.frozen for status in begun) or sum(status.overdue for status in begun) == len(statuses):
            # A hang reaches every rank in the end, while one that compiles or saves keeps the others waiting rightly.
            generation.hung = True
            self._enter("halting", now)
        elif any(node.status.leaving for node in self.nodes.values()):
            self._let_leave(now)
        elif generation.stepped and not generation.stopping:
            self._consider_growing(now)
        if self._spare is None or self._spare.lost:
            self._spare = next((node for node in self.nodes.values() if node not in generation.places), None)

    def _let_leave(self, now: float) -> None:
        generation = self._generation
        for node in self.nodes.values():
            if node.status.leaving and (node in generation.places or node.status.name == self.name):
                generation.stopping = True
            elif node.status.leaving:
                node.dismissed = True
        if generation.stopping and not (generation.stepped or generation.save_only):
            self._enter("halting", now)  # It has done nothing that is worth waiting for a compiler to save.

    def _consider_growing(self, now: float) -> None:
        generation = self._generation
        able = sum(
            node in generation.places or (self._ready(node) and not self._judge.distrusts(name, now))
            for name, node in self.nodes.items()
        )
        if self._settled(largest_size(self.rules.sizes, able) > len(generation.members), now):
            generation.stopping = generation.growing = True

    def _halt(self, now: float) -> None:
        generation = self._generation
        if not all(member.lost or self._idle(member) for member in generation.members):
            return
        self._enter("gathering", now)
        self._generation = Generation()
        begun = [
            member.status
            if member.status.generation == self.number
            else replace(member.status, failures=[], flights=[])
            for member in generation.members
        ]
        lost = dict.fromkeys(generation.gave_up, "lost touch with the coordinator")
        lost |= {member.status.name: member.lost for member in generation.members if member.lost}
        faults = find_faults(begun, lost, self.rules.ranks_per_node, generation.hung)
        if generation.ended == "done":
            self.outcome = Outcome("finished")
        elif self._ending:
            self.outcome = self._ending
        elif generation.ended == "stopped" and not (generation.stopping or generation.save_only):
            self.outcome = Outcome("stopped")  # A rank was signalled, which speaks for the whole job.
        elif faults:
            self._sentence(faults, now)

    def _sentence(self, faults: list[Fault], now: float) -> None:
        tries, first = self._judge.note_faults(faults, now), faults[0]
        if tries is None:
            self._faults += faults
            self._failures += 1
            return
        self._log_incident(first, ENDED_THE_JOB)
        again = f"The run failed {tries} times without passing step {self._judge.furthest_step}. " * (tries > 1)
        self._ending = Outcome("refused" if first.kind == "input" else "failed", again + first.evidence)
        if first.kind == "run":  # It has diverged or cannot write, so there is nothing to gain from saving.
            self.outcome = self._ending

    def _gather(self, now: float) -> None:
        nodes = list(self.nodes.values())
        if not all(map(self._idle, nodes)):
            return
        self._inherit_history(now)
        staying = [node for node in nodes if not node.status.leaving]
        snapshots = whole_snapshots(node.status for node in nodes)
        if self._ending or len(staying) < len(nodes):
            if not self._rescue(snapshots, now):
                self._part(staying, now)
            return
        members = self._line_up(staying, now)
        if members and not self._awaits_more(nodes, now):
            self._launch(Generation(members, snapshots), now)
        elif len(nodes) < min(self.rules.sizes):
            self._wait_for_nodes(now)

    def _rescue(self, snapshots: list[Snapshot], now: float) -> bool:
        """Before nodes leave, starts ranks that only write to disk what memory alone holds."""
        if not snapshots or snapshots[0].step <= self._saved_step or self._rescues >= MOST_RESCUES:
            return False
        if members := self._line_up(list(self.nodes.values()), now):
            self._rescues += 1
            self._launch(Generation(members, snapshots, save_only=True), now)
        return bool(members)

    def _part(self, staying: list[Node], now: float) -> None:
        self._log_faults("stopped")
        begun = any(node.status.generation for node in self.nodes.values())
        if self._ending or not staying or (begun and len(staying) < min(self.rules.sizes)):
            self.outcome = self._ending or Outcome("stopped")
        elif self._settled(True, now):
            for name, node in self.nodes.items():
                node.dismissed = bool(node.status.leaving)
                if node.dismissed and name == self.name:
                    self._commands.append(Resign())

    def _awaits_more(self, nodes: list[Node], now: float) -> bool:
        """Before the first start, waits a while for the rest of the job. Afterwards, runs on whatever is at hand."""
        ready, full = sum(map(self._ready, nodes)), max(self.rules.sizes)
        if any(node.status.generation for node in nodes) or ready >= full + self.rules.spares:
            return False
        if ready < len(nodes):
            return True
        return now - self._since < FIRST_ROLL_CALL_SECONDS if ready < full else not self._settled(True, now)

    def _wait_for_nodes(self, now: float) -> None:
        self._log_faults("waiting for nodes")
        here = f"{len(self.nodes)} of the {min(self.rules.sizes)} nodes that the job needs"
        if now - self._since > self.rules.wait_seconds:
            self.outcome = Outcome(
                "failed",
                f"Only {here} came within cluster.wait_seconds ({self.rules.wait_seconds:g}). Every node must run the "
                "same command, see the same run_dir and reach the others. That command resumes the run.",
            )
        elif not self._said_waiting and now - self._since > SETTLE_SECONDS:
            self._said_waiting = True
            self._commands.append(Log("notice", {"text": f"Waiting, with {here}."}))

    def _line_up(self, nodes: list[Node], now: float) -> list[Node]:
        ready = [node.status for node in nodes if self._ready(node)]
        trusted = [status for status in ready if not self._judge.distrusts(status.name, now)]
        distrusted = [status for status in ready if self._judge.distrusts(status.name, now)]
        return [self.nodes[status.name] for status in line_up(self.rules.sizes, trusted, distrusted)]

    def _launch(self, generation: Generation, now: float) -> None:
        members = [member.status for member in generation.members]
        names = {member.name for member in members}
        newest = max(node.status.generation for node in self.nodes.values())
        actions = [
            f"left out node {name}, which keeps failing" for name in self.nodes if self._benched(name, names, now)
        ]
        actions += [f"node {member.name} took over" for member in members if member.generation < newest or not newest]
        smaller = f" on {len(members)} of {max(self.rules.sizes)} nodes" * (len(members) < max(self.rules.sizes))
        self._log_faults("; ".join([*actions[:8], f"restarted the ranks{smaller}"]))
        self.number += 1
        generation.history = self._judge.history(now)
        self._generation, self._spare = generation, None
        self._commands.append(Fence(self.number))
        self._enter("running", now)

    def _benched(self, name: str, members: set[str], now: float) -> bool:
        return name not in members and self._judge.distrusts(name, now)

    def _inherit_history(self, now: float) -> None:
        if self._inherited:
            return
        self._inherited = True
        latest = max((node.status for node in self.nodes.values()), key=lambda status: status.generation, default=None)
        self._judge = Judge((latest and latest.history) or History(), now)
        if self._faults:
            self._judge.note_faults(self._faults, now)

    def _relay(self, event: str, fields: dict[str, Any]) -> None:
        generation = self._generation
        if event == "step":
            generation.stepped, self._rescues = True, 0
            self._judge.note_step(fields["step"])
        elif event in ("start", "checkpoint"):
            self._saved_step = fields.get("saved_step", fields["step"])
        elif event in ("done", "stopped"):
            generation.ended, self._saved_step = event, fields["step"]
        if event == "stopped":
            signal = next((node.status.leaving for node in self.nodes.values() if node.status.leaving), None)
            fields = fields | {"signal": signal}
            if self._ending:
                return
            if generation.growing and not signal:
                event, fields = "notice", {"text": f"Saved step {fields['step']}, to grow onto the nodes that came."}
        self._commands.append(Log(event, fields))

    def _start(self, place: int) -> Start:
        generation, per_node = self._generation, self.rules.ranks_per_node
        ranks, nodes = range(place * per_node, (place + 1) * per_node), len(generation.members)
        return Start(
            generation=self.number,
            nodes=nodes,
            place=place,
            store=generation.store,
            snapshots=[needed_by(snapshot, ranks, nodes * per_node) for snapshot in generation.snapshots],
            save_only=generation.save_only,
            history=generation.history,
            failures=self._failures,
            watched_seconds=self.rules.watched_seconds + self._since - self._born,
        )

    def _partner(self, place: int) -> Address | None:
        members = self._generation.members
        partner = members[partner_place(place, len(members))] if len(members) > 1 else self._spare
        return partner.status.address if partner else None

    def _idle(self, node: Node) -> bool:
        return not node.status.running and node.status.floor >= self.number

    def _ready(self, node: Node) -> bool:
        return node.status.warm and not node.status.running

    def _settled(self, holds: bool, now: float) -> bool:
        """Whether something has held for a moment."""
        self._settled_at = (self._settled_at or now + SETTLE_SECONDS) if holds else None
        return self._settled_at is not None and now >= self._settled_at

    def _enter(self, phase: Literal["gathering", "running", "halting"], now: float) -> None:
        self._phase, self._since, self._settled_at, self._said_waiting = phase, now, None, False

    def _log_faults(self, action: str) -> None:
        for fault in self._faults:
            self._log_incident(fault, action)
        self._faults = []

    def _log_incident(self, fault: Fault, action: str) -> None:
        blame = {name: value for name in ("rank", "node") if (value := getattr(fault, name)) is not None}
        fields = {"cause": fault.cause, "kind": fault.kind, **blame, "evidence": fault.evidence, "action": action}
        self._commands.append(Log("incident", fields))
