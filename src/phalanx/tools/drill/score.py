"""From the event log: whether each fault was noticed, who was blamed, and what it cost."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from phalanx.events.log import Record
from phalanx.tools.drill.script import KINDS, ScriptedFault
from phalanx.tools.report.goodput import GoodputTracker

ROUTINE = ("checkpoints", "snapshots", "evaluation", "data", "stragglers", "other")
"""Time that an undisturbed run loses too."""


def score(
    script: Sequence[ScriptedFault], records: Sequence[Record], usual: float
) -> tuple[list[dict[str, Any]], list[Record]]:
    """A row for each fault, and the incidents that none explains. An undisturbed step takes `usual` seconds."""
    incidents = [record for record in records if record["event"] == "incident"]
    rows = []
    costs = iter(losses(records, [scripted.time for scripted in script if scripted.time is not None]))
    for at, scripted in enumerate(script):
        kind, incident, lost = KINDS[scripted.kind], None, {} if scripted.time is None else next(costs)
        if scripted.time is not None:
            alike = (each.time for each in script[at + 1 :] if KINDS[each.kind].incident == kind.incident)
            end = next(filter(None, alike), math.inf)
            fitting = [
                each for each in incidents if each["cause"] == kind.incident and scripted.time <= each["time"] < end
            ]
            right = (each for each in fitting if _blames(each, scripted))
            if incident := next(right, fitting[0] if fitting else None):
                incidents.remove(incident)
        if (
            scripted.kind == "slow" and scripted.time is not None
        ):  # The twin tells the usual pace better than the ledger can.
            slowed = range(scripted.step, scripted.step + scripted.steps)
            taken = {each["step"]: each["seconds"] for each in records if each["event"] == "step"}
            lost["slowness"] = max(0.0, sum(taken.get(step, usual) - usual for step in slowed))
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


def losses(records: Sequence[Record], times: Sequence[float]) -> list[dict[str, float]]:
    """What the ledger lost from the last step before each of these moments to the last step before the next."""
    steps = [at for at, record in enumerate(records) if record["event"] == "step"]
    moments = [records[at]["time"] for at in steps]
    ends = [steps[before - 1] + 1 if (before := bisect_right(moments, time)) else 0 for time in times]
    keeper, marks, read = GoodputTracker(), [], 0
    for end in [*ends, len(records)]:
        for record in records[read:end]:
            keeper.add(record)
        read = max(read, end)
        marks.append(keeper.ledger().lost)
    return [
        {cause: lost for cause in after if cause not in ROUTINE and (lost := after[cause] - before.get(cause, 0)) > 0}
        for before, after in pairwise(marks)
    ]
