"""The coordinator's verdicts on nodes that still run: which must go, and which give way to a spare.

A barred node computes wrongly, and never trains again in this job. A benched one runs only for want of another.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from phalanx.health import scans
from phalanx.health.telemetry import TelemetryAnomaly, against_peers, totals
from phalanx.runtime.coordinator.event_buffer import EventBuffer
from phalanx.runtime.coordinator.membership import Node
from phalanx.runtime.faults import Fault
from phalanx.runtime.protocol import CoordinatorHistory

MOST_FLIPS = 2
ROUND_SECONDS = 60.0
DEPRIORITISED = "kept the node as a last resort"


class NodeHealth:
    def __init__(self, event_buffer: EventBuffer) -> None:
        self.bars: dict[str, str] = {}
        """The barred hardware, with the evidence unless an earlier coordinator found it."""
        self.barred: dict[str, str] = {}
        """The same by the names of the nodes that have it."""
        self._hardware: dict[str, str] = {}
        self.deprioritised: set[str] = set()
        self.verdict: Fault | None = None
        """The last bar, until the job has gone on from it."""
        self._event_buffer = event_buffer
        self._flips: Counter[str] = Counter()
        self._swapped_place: int | None = None
        self._new_scans = False
        self._told: set[tuple[str, str, str, bool]] = set()
        self._odd: dict[str, list[TelemetryAnomaly]] = {}
        self._round_due = 0.0

    def inherit(self, history: CoordinatorHistory) -> None:
        self.deprioritised |= set(history.deprioritised)
        self._flips, self._swapped_place = Counter(history.flips), history.swapped_place

    def added_to(self, history: CoordinatorHistory) -> CoordinatorHistory:
        return replace(
            history,
            deprioritised=sorted(self.deprioritised),
            flips=dict(self._flips),
            swapped_place=self._swapped_place,
        )

    def bar(self, fault: Fault) -> None:
        assert fault.node is not None
        self.barred[fault.node], self.verdict = fault.evidence, fault
        self.bars[self._hardware.get(fault.node, fault.node)] = fault.evidence

    def hear(self, node: Node) -> None:
        status = node.status
        hardware, before = status.hardware or node.name, self._hardware.get(node.name)
        self._hardware[node.name] = hardware
        if before not in (None, hardware):  # Another machine has taken the name, and has no record yet.
            self.deprioritised.discard(node.name)
            del self._flips[node.name]
        if (news := set(status.barred) - self.bars.keys()) or (self.bars and before != hardware):
            self.bars |= dict.fromkeys(news, "The event log has the evidence.")
            self.barred = {name: self.bars[each] for name, each in self._hardware.items() if each in self.bars}
        if status.scan and status.scan != node.scan:
            node.scan, self._new_scans = status.scan, True
        for symptom in status.telemetry.anomalies if status.telemetry else ():
            self._tell(node.name, symptom)

    def review_scans(self, nodes: Collection[Node]) -> None:
        if not self._new_scans:
            return
        self._new_scans = False
        results = {node.name: node.scan for node in nodes if node.scan and node.name not in self.barred}
        for name, why in scans.wrong(results).items():
            self.bar(fault := Fault("corruption", "scan", f"Node {name} failed its scan: {why}.", node=name))
            self._event_buffer.incident(fault, f"barred node {name}")
        for name, why in scans.slow(results).items():
            self._bench(Fault("straggler", "scan", f"Node {name} is slow in its scan: {why}.", node=name))
        for name, scan in results.items():
            if scan.trouble:
                cause = "hang" if scan.trouble.startswith("hung") else "crash"
                self._bench(Fault(cause, "scan", f"The scan of node {name} {scan.trouble}", node=name))

    def review_telemetry(self, members: Collection[Node], now: float) -> None:
        """A node must differ from its peers in two rounds running."""
        if now < self._round_due:
            return
        telemetry = {node.name: node.status.telemetry for node in members if node.status.telemetry}
        fields = totals(telemetry)
        self._round_due = now + (ROUND_SECONDS if fields else 1.0)
        if fields:
            self._event_buffer.write("telemetry", fields)
        before, self._odd = self._odd, {}
        for name, symptom in against_peers(telemetry):
            self._odd.setdefault(name, []).append(symptom)
            if any(each.part == symptom.part for each in before.get(name, ())):
                self._tell(name, symptom)

    def note_flip(self, name: str, incident: dict[str, Any], spare_ready: bool) -> dict[str, Any]:
        """Returns what to add to the incident or change in it, as `note_straggler` does."""
        self._flips[name] += 1
        if self._flips[name] < MOST_FLIPS or name in self.deprioritised:
            return {}
        self.deprioritised.add(name)
        then = f"replaced node {name} with a spare" if spare_ready else f"node {name} gives way when a spare is ready"
        return {"action": f"{incident.get('action', 'went on')}; {then}, after {self._flips[name]} such faults"}

    def note_straggler(
        self, node: Node, place: int, incident: dict[str, Any], spare_ready: bool, swap_seconds: float
    ) -> dict[str, Any]:
        gain = (incident.get("lost_share") or 0) * (incident.get("seconds_left") or 0)
        if incident.get("kind") not in ("device", "link"):
            return {}
        if not spare_ready:
            return {"action": "went on, since no spare is ready"}
        if place == self._swapped_place:
            return {"action": "went on, since another node was slow in this place too"}
        if gain <= swap_seconds:
            return {"action": f"went on, since a swap would cost about {swap_seconds:.0f} s and save {gain:.0f} s"}
        self.deprioritised.add(node.name)
        self._swapped_place = place
        return {"action": f"replaced node {node.name} with a spare, to save about {gain - swap_seconds:.0f} s"}

    def explain(self, node: Node, local_rank: int, incident: dict[str, Any]) -> dict[str, Any]:
        """Clean sensors clear nobody, so without a symptom the verdict stands as it is."""
        symptoms = [*(node.status.telemetry.anomalies if node.status.telemetry else ()), *self._odd.get(node.name, ())]
        causes = [each for each in symptoms if each.kind != "memory" and each.bears_on(local_rank)]
        if not causes or incident.get("kind") != "device":
            return {}
        kind = "thermal" if any(each.kind == "thermal" for each in causes) else causes[0].kind
        words = " ".join(each.text for each in causes)
        evidence = incident.get("evidence", "").rstrip(".")
        return {"explanation": kind, "evidence": f"{evidence}. The likely cause is {kind}: {words}"}

    def _tell(self, name: str, symptom: TelemetryAnomaly) -> None:
        if (key := (name, symptom.part, symptom.kind, symptom.severe)) in self._told:
            return
        self._told.add(key)
        text = f"Node {name}: {symptom.text}"
        if symptom.severe:
            self.deprioritised.add(name)
            self._event_buffer.incident(Fault("corruption", "memory", text, node=name), DEPRIORITISED)
        else:
            self._event_buffer.write("notice", {"text": text, "node": name, "explanation": symptom.kind})

    def _bench(self, fault: Fault) -> None:
        if fault.node and fault.node not in self.deprioritised and fault.node not in self.barred:
            self.deprioritised.add(fault.node)
            self._event_buffer.incident(fault, DEPRIORITISED)
