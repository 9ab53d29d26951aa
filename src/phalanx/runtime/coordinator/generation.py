"""One set of ranks as the coordinator sees it: who is in it, what each is told, and how it is doing."""

from collections.abc import Sequence
from dataclasses import replace

from phalanx.runtime.coordinator.link_probe import find_dead_link, places_to_probe
from phalanx.runtime.coordinator.membership import Node, needed_by, partner_place
from phalanx.runtime.coordinator.restart_policy import LIKE_A_DEAD_LINK
from phalanx.runtime.faults import Fault, find_faults
from phalanx.runtime.protocol import Address, Heartbeat, Start

ASSUMED_SWAP_SECONDS = 120.0


class Generation:
    def __init__(self, members: Sequence[Node], start: Start, ranks_per_node: int, probing: bool, now: float) -> None:
        """`start` is the first member's, with every holder of its snapshots."""
        self.members, self.number, self.save_only = members, start.generation, start.save_only
        self.places = {member: place for place, member in enumerate(members)}
        self.spare: Node | None = None
        """Keeps the copies of a job that runs on one node."""
        self.stepped = self.stopping = self.halting = False
        self.purpose: str | None = None
        """Why it is stopped, if that is to start again on other nodes."""
        self.swap_seconds = ASSUMED_SWAP_SECONDS
        self._launched = now
        self.ended: str | None = None
        """Rank 0's last event, `done` or `stopped`."""
        self.severed: Fault | None = None
        """The dead link for which it was halted."""
        self._start, self._ranks_per_node, self._probing = start, ranks_per_node, probing
        self._hung = False
        self._gave_up: list[str] = []

    def start_for(self, member: Node) -> Start | None:
        if member.status.generation == self.number:
            return None
        place, each = self.places[member], self._ranks_per_node
        ranks, world_size = range(place * each, (place + 1) * each), len(self.members) * each
        snapshots = [needed_by(snapshot, ranks, world_size) for snapshot in self._start.snapshots]
        if self.save_only and place == 0:
            snapshots = self._start.snapshots
        others = places_to_probe(place, len(self.members), self.number) if self._probing else []
        probe = [self.members[other].status.address for other in others]
        return replace(self._start, place=place, snapshots=snapshots, probe=probe)

    def partner_of(self, member: Node) -> Address | None:
        nodes = len(self.members)
        partner = self.members[partner_place(self.places[member], nodes)] if nodes > 1 else self.spare
        return partner.status.address if partner else None

    def note_step(self, now: float) -> None:
        """A swap is a save and a start. This generation's start is measured, and a save is taken to last as long."""
        if not self.stepped:
            self.stepped, self.swap_seconds = True, 2 * (now - self._launched)

    def watch(self) -> None:
        """Begins to halt if the ranks have ended, failed or hung, or a member has gone."""
        begun = [member.status for member in self.members if member.status.generation == self.number]
        everyone = len(begun) == len(self.members)
        halted = [each for each in begun if each.floor >= self.number]
        self._gave_up = [each.name for each in halted if not (each.failures or each.result)]
        ended = everyone and all(each.result for each in begun)
        if ended or self._gave_up or any(each.failures for each in begun) or any(each.lost for each in self.members):
            self.halting = True
        elif any(each.frozen for each in begun) or (everyone and all(each.overdue for each in begun)):
            # A hang reaches every rank in the end, while one that compiles or saves keeps the others waiting rightly.
            self.halting = self._hung = True

    def dead_link(self) -> Fault | None:
        """Only until its first step, which shows that the ranks reach each other."""
        if self.stepped or not self._probing:
            return None
        return find_dead_link([member.status for member in self.members if member.status.generation == self.number])

    @property
    def halted(self) -> bool:
        return all(member.lost or member.is_past(self.number) for member in self.members)

    @property
    def stopped_unasked(self) -> bool:
        """A rank was signalled and not its agent, which speaks for the whole job."""
        asked = self.stopping or self.save_only or any(member.status.leaving for member in self.members)
        return self.ended == "stopped" and not asked

    def faults(self) -> list[Fault]:
        lost = dict.fromkeys(self._gave_up, "lost touch with the coordinator")
        lost |= {member.name: member.lost for member in self.members if member.lost}
        evidence = [self._evidence(member) for member in self.members]
        faults = find_faults(evidence, lost, self._ranks_per_node, self._hung)
        if not faults:
            return [self.severed] if self.severed else []
        if faults[0].kind in LIKE_A_DEAD_LINK and (link := self.dead_link()):
            return [replace(link, cause=faults[0].cause, evidence=f"{link.evidence} {faults[0].evidence}")]
        return faults

    def _evidence(self, member: Node) -> Heartbeat:
        """A member that never began may still be telling of the generation before."""
        status = member.status
        return status if status.generation == self.number else replace(status, failures=[], flights=[])
