"""Scores a drill from its event log: whether each fault was noticed, who was blamed, and what it cost."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from phalanx.events.log import Record
from phalanx.tools.drill.script import KINDS, ScriptedFault
from phalanx.tools.report.goodput import GoodputTracker

ROUTINE = ("checkpoints", "snapshots", "evaluation", "data", "stragglers", "other")
"""An undisturbed run loses time to these too."""


def score(
    script: Sequence[ScriptedFault], records: Sequence[Record], usual: float
) -> tuple[list[dict[str, Any]], list[Record]]:
    """Returns a row for each fault, and the incidents that none explains. An undisturbed step takes `usual` s."""
    incidents = [record for record in records if record["event"] == "incident"]
    rows = []
    costs = iter(losses(records, [scripted.time for scripted in script if scripted.time is not None]))
    for at, scripted in enumerate(script):
        kind, incident, lost = KINDS[scripted.kind], None, {}
        if scripted.time is not None:
            lost = next(costs)
            incident = _incident_for(scripted, scripted.time, script[at + 1 :], incidents)
            if incident:
                incidents.remove(incident)
            if scripted.kind == "slow":
                lost["slowness"] = _lost_to_slowness(scripted, records, usual)
        rows.append(
            {
                "kind": scripted.kind,
                "stands_for": scripted.cause.name,
                "step": scripted.step,
                "rank": scripted.rank if kind.blames == "rank" else None,
                "node": scripted.node if scripted.kind != "storage" else None,
                "dealt": scripted.time is not None,
                "detected": incident is not None or scripted.obeyed,
                "blamed_rightly": _blames(incident, scripted) if incident and kind.blames else None,
                "cost_seconds": sum(lost.values()),
                "lost_seconds": lost,
                "incident": incident,
            }
        )
    return rows, incidents


def _blames(incident: Record, scripted: ScriptedFault) -> bool:
    field = KINDS[scripted.kind].blames
    return field is None or incident.get(field) == getattr(scripted, field)


def _incident_for(
    scripted: ScriptedFault, began: float, later: Sequence[ScriptedFault], incidents: Sequence[Record]
) -> Record | None:
    """Looks between the fault and the next one of the same cause, and prefers an incident that blames the victim."""
    cause = KINDS[scripted.kind].incident
    end = next((each.time for each in later if each.time and KINDS[each.kind].incident == cause), math.inf)
    fitting = [each for each in incidents if each["cause"] == cause and began <= each["time"] < end]
    right = [each for each in fitting if _blames(each, scripted)]
    return next(iter(right or fitting), None)


def _lost_to_slowness(scripted: ScriptedFault, records: Sequence[Record], usual: float) -> float:
    """Measures the time lost to a straggler against the undisturbed run, which knows the usual step time best."""
    taken = {each["step"]: each["seconds"] for each in records if each["event"] == "step"}
    slowed = range(scripted.step, scripted.step + scripted.steps)
    return max(0.0, sum(taken.get(step, usual) - usual for step in slowed))


def losses(records: Sequence[Record], times: Sequence[float]) -> list[dict[str, float]]:
    """Returns the time lost, by cause, from the last step before each of these moments to the last before the next."""
    steps = [at for at, record in enumerate(records) if record["event"] == "step"]
    moments = [records[at]["time"] for at in steps]
    ends = []
    for time in times:
        steps_before = bisect_right(moments, time)
        ends.append(steps[steps_before - 1] + 1 if steps_before else 0)
    tracker, totals, read = GoodputTracker(), [], 0
    for end in [*ends, len(records)]:
        for record in records[read:end]:
            tracker.add(record)
        read = max(read, end)
        totals.append(tracker.ledger().lost)
    return [_growth(before, after) for before, after in pairwise(totals)]


def _growth(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    growth = {cause: after[cause] - before.get(cause, 0) for cause in after if cause not in ROUTINE}
    return {cause: seconds for cause, seconds in growth.items() if seconds > 0}
