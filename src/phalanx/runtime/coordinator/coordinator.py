"""The coordinator, as a pure state machine: statuses and the time go in; orders and commands come out.

A generation is one set of ranks. It is gathered, it runs, and it is halted everywhere before the next one is numbered.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from phalanx.events.log import ENDED_THE_JOB
from phalanx.runtime.coordinator.admission import Admission
from phalanx.runtime.coordinator.event_buffer import EventBuffer, LogEvent, describe_restart
from phalanx.runtime.coordinator.generation import Generation
from phalanx.runtime.coordinator.membership import (
    Node,
    all_back,
    have_begun,
    inherited_history,
    largest_size,
    line_up,
    lost_coordinator,
    parts_are_missing,
    whole_snapshots,
)
from phalanx.runtime.coordinator.node_health import NodeHealth
from phalanx.runtime.coordinator.rendezvous_timer import ElasticConfig, RendezvousTimer
from phalanx.runtime.coordinator.restart_policy import RestartPolicy
from phalanx.runtime.faults import PERSISTENT, Fault
from phalanx.runtime.protocol import (
    LOST_SECONDS,
    OUT_OF_MEMORY,
    CompleteSnapshot,
    CoordinatorHistory,
    Heartbeat,
    HeartbeatReply,
    JobOutcome,
    Start,
)

MOST_RESCUES = 2


@dataclass(frozen=True)
class Fence:
    """Shut all earlier generations out of the run's folder. No order may go out until that is done."""

    generation: int


@dataclass(frozen=True)
class Resign:
    """The coordinator's node is leaving a job that goes on."""


Command = LogEvent | Fence | Resign


class Coordinator:
    def __init__(self, rules: ElasticConfig, name: str, number: int, now: float, usurped: bool = False) -> None:
        """`number` is the fence that made `name` the coordinator. `usurped`: the one before did not hand over."""
        self.rules, self.name, self.number = rules, name, number
        self.nodes: dict[str, Node] = {}
        self.outcome: JobOutcome | None = None
        self._generation: Generation | None = None
        self._restart_policy, self._event_buffer = RestartPolicy(CoordinatorHistory(), now), EventBuffer()
        self._rendezvous_timer, self._node_health = (
            RendezvousTimer(rules, self._event_buffer, now),
            NodeHealth(self._event_buffer),
        )
        self._admission = Admission(rules, self._event_buffer, name)
        self._commands: list[Command] = []
        self._usurped, self._newly_elected = usurped, True
        self._failures, self._saved_step, self._rescues = rules.failures, rules.saved_step, 0
        self._rolled_back_in = 0
        self._folder_lost = False
        self._to_scan: set[Node] = set()
        """The members of a generation that hung with no suspect, until the next one begins."""
        self._ending: JobOutcome | None = None
        """The outcome, once what memory holds is on disk."""
        self._unsaved: Fault | None = None
        """Why the last rescue failed, until the job trains again."""
        self._born = self._holders_due = self._retry_at = now

    def hear(self, status: Heartbeat, now: float) -> bool:
        """Returns False if a live node has this one's name."""
        node = self.nodes.get(status.name)
        if node is None:
            node = self.nodes[status.name] = Node(status, now, status)
        elif node.status.incarnation != status.incarnation:
            return False
        elif status.sent <= node.status.sent:
            return True
        node.status, node.heard = status, now
        self._node_health.hear(node)
        self._admission.hear(node, now)
        if (generation := self._generation) and node in generation.places and status.generation == self.number:
            for event, fields in status.events:
                self._relay(generation, event, fields, now)
        return True

    def lose(self, name: str, why: str) -> None:
        if node := self.nodes.pop(name, None):
            node.lost = why
            expected = node.status.leaving or self.outcome or name in self._node_health.barred | self._admission.refused
            if not (expected or (self._generation and node in self._generation.places)):
                fault = Fault("node_lost", "lost", f"Node {name} {why}.", node=name)
                self._event_buffer.incident(fault, "went on without it")

    def lose_folder(self) -> None:
        """The ranks save in the rescue folder, and the job ends. No earlier checkpoint counts any more."""
        self._folder_lost, self._ending = True, self._ending or JobOutcome("failed")
        if self._generation and not self._generation.save_only:
            self._generation.stopping = True

    def order(self, name: str) -> HeartbeatReply:
        node, generation = self.nodes[name], self._generation
        running = generation is not None and not generation.halting
        seated = generation if generation and running and node in generation.places else None
        barred, bars = self._node_health.barred, self._node_health.bars
        return HeartbeatReply(
            coordinator=self.name,
            answers=node.status.sent,
            floor=self.number - running,
            judged=self.number - (generation is not None),
            membership=len(self.nodes),
            start=seated.start_for(node) if seated else None,
            partner=seated.partner_of(node) if seated else None,
            stop=seated is not None and seated.stopping,
            standing_by=running and seated is None and name not in barred,
            end=self._end_for(node),
            pause=(0.1 if running else 0.02) + len(self.nodes) / 2000,
            barred=[] if node.status.running or len(node.status.barred) == len(bars) else list(bars),
            scan_after=self.number if node in self._to_scan else 0,
        )

    def tick(self, now: float) -> list[Command]:
        for name in [name for name, node in self.nodes.items() if now - node.heard > LOST_SECONDS]:
            self.lose(name, f"was silent for {LOST_SECONDS:g} s")
        if not self.outcome:
            self._node_health.review_scans(self.nodes.values())
        if (generation := self._generation) and not generation.halting:
            self._mind(generation, now)
        self._event_buffer.keep_time(now, training=generation is not None and not generation.halting)
        if generation and generation.halting and generation.halted:
            self._close(generation, now)
        if not (self._generation or self.outcome):
            self._gather(now)
        commands, self._commands = self._commands, []
        return [*self._event_buffer.take(), *commands]

    def _end_for(self, node: Node) -> JobOutcome | None:
        """A barred node stays until the job has no more need of its snapshots, or of it as the coordinator."""
        if refusal := self._admission.refused.get(node.name):
            return JobOutcome("refused", refusal)
        evidence, generation = self._node_health.barred.get(node.name), self._generation
        replaced = generation and generation.stepped and node not in generation.places and node.name != self.name
        if evidence and (replaced or (self.outcome and self.outcome.status == "finished")):
            words = f"Node {node.name} computes wrongly, and the job went on without it. {evidence}"
            return JobOutcome("failed", f"{words} Have the node repaired; `phalanx doctor` tests it.", excluded=True)
        return self.outcome or (
            JobOutcome("stopped", f"Node {node.name} has left the job.") if node.dismissed else None
        )

    # While a generation runs.

    def _relay(self, generation: Generation, event: str, fields: dict[str, Any], now: float) -> None:
        if event == "step":
            self._rescues, self._unsaved = 0, None
            generation.note_step(now)
            self._restart_policy.note_step(fields["step"])
        elif event == "rollback":
            self._saved_step, self._rolled_back_in = fields["step"], self.number
            self._restart_policy.note_rollback(fields["step"])
        elif event == "incident" and fields.get("rank") in range(len(generation.members) * self.rules.ranks_per_node):
            fields = fields | self._answer(generation, fields, now)
        elif event in ("start", "checkpoint"):
            self._saved_step = fields.get("saved_step", fields["step"])
        elif event in ("done", "stopped"):
            generation.ended, self._saved_step = event, fields["step"]
        if event != "stopped":
            self._event_buffer.write(event, fields)
        elif not self._ending:
            signal = next((node.status.leaving for node in self.nodes.values() if node.status.leaving), None)
            if generation.purpose and not signal:
                self._event_buffer.notice(f"Saved step {fields['step']}, to {generation.purpose}.")
            else:
                self._event_buffer.write(event, fields | {"signal": signal})

    def _answer(self, generation: Generation, incident: dict[str, Any], now: float) -> dict[str, Any]:
        """What the coordinator knows of an incident that the ranks found, and does about it."""
        place, local_rank = divmod(incident["rank"], self.rules.ranks_per_node)
        node, node_health = generation.members[place], self._node_health
        spare_ready = self._spares(generation, now) > len(
            self._among(generation, node_health.deprioritised - {node.name})
        )
        answer = {"node": node.name}
        if incident.get("cause") == "corruption":
            answer |= node_health.note_flip(node.name, incident, spare_ready)
        elif incident.get("cause") == "straggler":
            answer |= node_health.explain(node, local_rank, incident)
            answer |= node_health.note_straggler(node, place, incident, spare_ready, generation.swap_seconds)
        return answer

    def _mind(self, generation: Generation, now: float) -> None:
        generation.watch()
        self._admission.review(self.nodes.values(), now)
        generation.halting |= bool(self._among(generation, self._node_health.barred)) and not generation.save_only
        if generation.halting:
            return
        self._node_health.verdict = None
        if leaving := [node for node in self.nodes.values() if node.status.leaving]:
            for node in leaving:
                node.dismissed = node not in generation.places and node.name != self.name
                generation.stopping |= not node.dismissed
            # Before its first step it has done nothing that is worth waiting for a compiler to save.
            generation.halting = generation.stopping and not (generation.stepped or generation.save_only)
        elif generation.stepped and not generation.stopping:
            self._node_health.review_telemetry(generation.members, now)
            if (deprioritised := self._among(generation, self._node_health.deprioritised)) and self._spares(
                generation, now
            ):
                generation.purpose = f"put a spare in the place of node {deprioritised[0]}"
            elif self._rendezvous_timer.settled(self._can_grow(generation, now), now):
                generation.purpose = "grow onto the nodes that came"
            generation.stopping = generation.purpose is not None
        elif not generation.stepped:
            link = generation.dead_link()  # With no node to turn to, the ranks may as well wait for it to mend.
            if self._rendezvous_timer.settled(
                link is not None and self._most_nodes(generation, now, link.node) > 0, now
            ):
                generation.severed, generation.halting = link, True
        if generation.spare is None or generation.spare.lost:
            generation.spare = next((node for node in self._unbarred() if node not in generation.places), None)

    def _among(self, generation: Generation, names: Collection[str]) -> list[str]:
        return sorted(name for name in names if self.nodes.get(name) in generation.places)

    def _unbarred(self) -> list[Node]:
        unfit = self._node_health.barred | self._admission.refused
        return [node for node in self.nodes.values() if node.name not in unfit]

    def _spares(self, generation: Generation, now: float) -> int:
        """Those that are ready, and have nothing against them."""
        idle = {node.name for node in self._unbarred() if node not in generation.places and node.ready}
        return len(idle and idle - self._node_health.deprioritised - self._restart_policy.suspects(self.nodes, now))

    def _can_grow(self, generation: Generation, now: float) -> bool:
        size = len(generation.members)
        return len(self.nodes) > size and self._most_nodes(generation, now) > size

    def _most_nodes(self, generation: Generation, now: float, without: str | None = None) -> int:
        able = {node.name for node in self._unbarred() if node.ready or node in generation.places}
        return largest_size(self.rules.sizes, len(able - self._restart_policy.suspects(self.nodes, now) - {without}))

    def _close(self, generation: Generation, now: float) -> None:
        self._generation = None
        if not generation.save_only:
            self._rendezvous_timer = RendezvousTimer(self.rules, self._event_buffer, now)
        if generation.ended == "done":
            self.outcome = JobOutcome("finished")
        elif generation.save_only:
            self._review_rescue(generation)
        elif generation.stopped_unasked:
            self.outcome = JobOutcome("stopped")
        elif faults := generation.faults():
            self._sentence(generation, faults, now)

    def _sentence(self, generation: Generation, faults: list[Fault], now: float) -> None:
        tries, first = self._restart_policy.note_faults(faults, now), faults[0]
        if first.kind == PERSISTENT:
            self._node_health.bar(first)
            self._restart_policy.note_rollback(0)  # The ranks may go back to before the device went wrong.
        if any(fault.kind == "lost" for fault in faults):
            self._holders_due = now + LOST_SECONDS
        if tries is None:
            if first.cause == "hang" and first.node is None:
                self._to_scan = set(generation.members)
            self._event_buffer.unanswered += faults
            self._failures, self._retry_at = (
                self._failures + 1,
                now + self._restart_policy.pause() * (first.kind == "link"),
            )
            return
        self._event_buffer.incident(first, ENDED_THE_JOB)
        again = f"The run failed {tries} times without passing step {self._restart_policy.furthest_step}. " * (
            tries > 1
        )
        self._ending = JobOutcome("refused" if first.kind == "input" else "failed", again + first.evidence)
        if first.kind in OUT_OF_MEMORY:
            self._ending = replace(self._ending, out_of_memory=first.kind, nodes=len(generation.members))
        if first.kind == "unsound":
            self.outcome = self._ending

    def _review_rescue(self, generation: Generation) -> None:
        """One that lost a node or a rank is tried again. One that the disk refused has used its own tries."""
        faults = [] if generation.ended else generation.faults()
        if generation.ended or any(fault.kind == "run" for fault in faults):
            self._rescues = MOST_RESCUES
        self._unsaved = faults[0] if faults else None
        if faults:
            fault = replace(faults[0], cause="storage") if faults[0].kind == "run" else faults[0]
            self._event_buffer.incident(fault, "kept the snapshot in memory")

    # Between generations.

    def _gather(self, now: float) -> None:
        nodes = list(self.nodes.values())
        if not all(node.is_past(self.number) for node in nodes) or (self._newly_elected and not self._take_over(now)):
            return
        statuses = [node.status for node in nodes]
        if self._rolled_back_in:  # A node that has sat out since then holds snapshots that look further on.
            statuses = [self._without_stale_parts(status) for status in statuses]
        snapshots = whole_snapshots(statuses)
        if now < self._holders_due and parts_are_missing(statuses, snapshots, self._saved_step):
            return  # A network that blinks takes many nodes at once, and the next generation would overwrite the rest.
        if not (self._admission.review(nodes, now) or any(status.leaving for status in statuses)):
            return
        able = len(self._unbarred())
        if able < min(self.rules.sizes) and not self._ending:
            self._give_up_for_a_bar(nodes)
            self._give_up_for_a_refusal(nodes, able)
        if self._ending or any(status.leaving for status in statuses):
            if not self._rescue(snapshots, now):
                self._part(now)
        elif able < min(self.rules.sizes):
            self._wait_for_nodes(able, snapshots, now)
        elif any(map(self._is_scanning, nodes)):
            return
        elif (
            now >= self._retry_at
            and not self._rendezvous_timer.awaits_more(nodes, now)
            and (members := self._line_up(now))
        ):
            self._launch(members, snapshots, now)

    def _wait_for_nodes(self, able: int, snapshots: list[CompleteSnapshot], now: float) -> None:
        """Saves meanwhile, since a scheduler may end the other nodes at any moment."""
        self._ending = self._rendezvous_timer.wait_with_too_few(able, now)
        if self._ending:
            self._rescues = 0
        elif self._rendezvous_timer.has_waited(now) and self._rescue(snapshots, now) and self._generation:
            self._generation.purpose = "wait for more nodes"

    def _is_scanning(self, node: Node) -> bool:
        return node.status.scanning or (node in self._to_scan and node.status.scan_after < self.number)

    def _without_stale_parts(self, status: Heartbeat) -> Heartbeat:
        return replace(status, held=[part for part in status.held if part.generation >= self._rolled_back_in])

    def _give_up_for_a_bar(self, nodes: list[Node]) -> None:
        """Unless the job has yet to begin, and more of its nodes are on their way."""
        verdict, everyone = self._node_health.verdict, len(nodes) >= max(self.rules.sizes) + self.rules.spares
        if verdict and (everyone or have_begun(nodes)):
            self._event_buffer.answer_faults(ENDED_THE_JOB)
            self._ending = JobOutcome(
                "failed",
                f"{verdict.evidence} The job cannot go on without node {verdict.node}, and has no spare for it. "
                "Repair or replace that node; the same command then resumes from the last checkpoint.",
            )

    def _give_up_for_a_refusal(self, nodes: list[Node], able: int) -> None:
        """At its start, once all its nodes have come. A job that has trained waits for a node to be mended."""
        refused, everyone = self._admission.refused, self._admission.everyone
        if refused and able + len(refused) >= everyone and not have_begun(nodes):
            self._ending = JobOutcome("refused", next(iter(refused.values())))

    def _take_over(self, now: float) -> bool:
        """The last coordinator's ranks may live until their leases end, and the nodes with the state may be late."""
        nodes = self.nodes.values()
        if self.name not in self.nodes:
            return False
        if not (self._usurped or self.nodes[self.name].greeting.membership or have_begun(nodes)):
            return True
        if not all_back(nodes, self.number - 1) and now - self._born < LOST_SECONDS:
            return False
        self._newly_elected, self._holders_due = False, self._born + LOST_SECONDS
        history = inherited_history(nodes)
        self._restart_policy, self._rendezvous_timer = (
            RestartPolicy(history, now),
            RendezvousTimer(self.rules, self._event_buffer, now),
        )
        self._node_health.inherit(history)
        if self._usurped and (faults := lost_coordinator(nodes, self.name, self.rules.ranks_per_node)):
            self._restart_policy.note_faults(faults, now)
            self._event_buffer.unanswered += faults
            self._failures += 1
        return True

    def _rescue(self, snapshots: list[CompleteSnapshot], now: float) -> bool:
        """Before nodes leave, starts ranks that only write to disk what memory alone holds."""
        saved_step = 0 if self._folder_lost else self._saved_step
        if not snapshots or snapshots[0].step <= saved_step or self._rescues >= MOST_RESCUES:
            return False
        # Saving touches no device, so barred nodes can do it. In a full line-up the nodes keep their places.
        ready = sorted((node for node in self.nodes.values() if node.ready), key=lambda node: node.status.place)
        if members := self._line_up(now, barred_too=True) or ready:
            self._rescues += 1
            self._launch(members, snapshots, now, save_only=True)
        return bool(members)

    def _part(self, now: float) -> None:
        """Lets the signalled nodes go, or ends the job if it cannot do without them."""
        self._event_buffer.answer_faults("stopped")
        staying = sum(not node.status.leaving for node in self._unbarred())
        if self._ending or not staying or (have_begun(self.nodes.values()) and staying < min(self.rules.sizes)):
            self.outcome = self._with_unsaved(self._ending or JobOutcome("stopped"))
        elif self._rendezvous_timer.settled(True, now):
            for node in self.nodes.values():
                node.dismissed = bool(node.status.leaving)
                if node.dismissed and node.name == self.name:
                    self._commands.append(Resign())

    def _with_unsaved(self, outcome: JobOutcome) -> JobOutcome:
        """A stop that the disk would not take has failed. One whose nodes were taken away meanwhile is still a stop."""
        if self._unsaved is None:
            return outcome
        if self._unsaved.kind != "run":
            words = f"The steps after {self._saved_step} could not be saved. {self._unsaved.evidence}"
            return replace(outcome, message=f"{outcome.message} {words}".lstrip())
        status = "failed" if outcome.status == "stopped" else outcome.status
        return replace(outcome, status=status, message=f"{outcome.message} {self._unsaved.evidence}".lstrip())

    def _line_up(self, now: float, barred_too: bool = False) -> list[Node]:
        ready = [node.status for node in (self.nodes.values() if barred_too else self._unbarred()) if node.ready]
        suspects = self._restart_policy.suspects(self.nodes, now) | self._node_health.barred.keys()
        chosen = line_up(self.rules.sizes, ready, suspects, self._node_health.deprioritised)
        return [self.nodes[status.name] for status in chosen]

    def _launch(
        self, members: list[Node], snapshots: list[CompleteSnapshot], now: float, save_only: bool = False
    ) -> None:
        statuses, suspects = [member.status for member in members], self._restart_policy.suspects(self.nodes, now)
        newest = max([each.generation for each in snapshots] + [each.status.generation for each in self.nodes.values()])
        suspects -= self._node_health.barred.keys()
        restart = describe_restart(statuses, suspects, newest, max(self.rules.sizes))
        self._event_buffer.answer_faults("saved the snapshot" if save_only else restart)
        self.number, self._to_scan = self.number + 1, set()
        start = Start(
            generation=self.number,
            nodes=len(members),
            place=0,
            store=(statuses[0].address[0], statuses[0].store_port),
            snapshots=snapshots,
            save_only=save_only,
            history=self._node_health.added_to(self._restart_policy.history(now)),
            failures=self._failures,
            watched_seconds=self.rules.watched_seconds + now - self._born,
        )
        self._generation = Generation(members, start, self.rules.ranks_per_node, self._restart_policy.doubts_links, now)
        self._newly_elected = False
        if not save_only:  # A wait for nodes runs on through a rescue.
            self._rendezvous_timer = RendezvousTimer(self.rules, self._event_buffer, now)
        self._commands.append(Fence(self.number))
