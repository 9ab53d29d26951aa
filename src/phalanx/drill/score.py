"""From the event log: whether each fault was noticed, who was blamed, and what it cost."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from phalanx.drill.mix import KINDS
from phalanx.drill.script import Blow
from phalanx.events.records import Record
from phalanx.report.ledger import Bookkeeper

ROUTINE = ("checkpoints", "snapshots", "evaluation", "data", "stragglers", "other")
"""Time that an undisturbed run loses too."""


def score(blows: Sequence[Blow], records: Sequence[Record], usual: float) -> tuple[list[dict[str, Any]], list[Record]]:
    """A row for each fault, and the incidents that none explains. An undisturbed step takes `usual` seconds."""
    incidents = [record for record in records if record["event"] == "incident"]
    rows = []
    costs = iter(losses(records, [blow.time for blow in blows if blow.time is not None]))
    for at, blow in enumerate(blows):
        kind, incident, lost = KINDS[blow.kind], None, {} if blow.time is None else next(costs)
        if blow.time is not None:
            alike = (each.time for each in blows[at + 1 :] if KINDS[each.kind].incident == kind.incident)
            end = next(filter(None, alike), math.inf)
            fitting = [each for each in incidents if each["cause"] == kind.incident and blow.time <= each["time"] < end]
            right = (each for each in fitting if _blames(each, blow))
            if incident := next(right, fitting[0] if fitting else None):
                incidents.remove(incident)
        if blow.kind == "slow" and blow.time is not None:  # The twin tells the usual pace better than the ledger can.
            slowed = range(blow.step, blow.step + blow.steps)
            taken = {each["step"]: each["seconds"] for each in records if each["event"] == "step"}
            lost["slowness"] = max(0.0, sum(taken.get(step, usual) - usual for step in slowed))
        rows.append(
            {
                "kind": blow.kind,
                "stands_for": blow.cause.name,
                "step": blow.step,
                "rank": blow.rank if kind.blames == "rank" else None,
                "node": blow.node if blow.kind != "storage" else None,
                "dealt": blow.time is not None,
                "detected": incident is not None or blow.obeyed,
                "blamed_rightly": _blames(incident, blow) if incident and kind.blames else None,
                "cost_seconds": sum(lost.values()),
                "lost_seconds": lost,
                "incident": incident,
            }
        )
    return rows, incidents


def _blames(incident: Record, blow: Blow) -> bool:
    field = KINDS[blow.kind].blames
    return field is None or incident.get(field) == getattr(blow, field)


def losses(records: Sequence[Record], times: Sequence[float]) -> list[dict[str, float]]:
    """What the ledger lost from the last step before each of these moments to the last step before the next."""
    steps = [at for at, record in enumerate(records) if record["event"] == "step"]
    moments = [records[at]["time"] for at in steps]
    ends = [steps[before - 1] + 1 if (before := bisect_right(moments, time)) else 0 for time in times]
    keeper, marks, read = Bookkeeper(), [], 0
    for end in [*ends, len(records)]:
        for record in records[read:end]:
            keeper.add(record)
        read = max(read, end)
        marks.append(keeper.ledger().lost)
    return [
        {cause: lost for cause in after if cause not in ROUTINE and (lost := after[cause] - before.get(cause, 0)) > 0}
        for before, after in pairwise(marks)
    ]
