"""What the coordinator puts in the event log. A fault is held back until it is known what was done about it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from phalanx.events.log import ENDED_THE_JOB
from phalanx.runtime.faults import PERSISTENT, Fault
from phalanx.runtime.protocol import Heartbeat

NODES_NAMED = 8


@dataclass(frozen=True)
class LogEvent:
    event: str
    fields: dict[str, Any]


class EventBuffer:
    def __init__(self) -> None:
        self.unanswered: list[Fault] = []
        self._records: list[LogEvent] = []
        self._noticed: float | None = None
        self._now = 0.0

    def keep_time(self, now: float, training: bool) -> None:
        """For the goodput ledger, which tells detecting a fault from recovering."""
        self._now, self._noticed = now, None if training else now if self._noticed is None else self._noticed

    def write(self, event: str, fields: dict[str, Any]) -> None:
        self._records.append(LogEvent(event, fields))

    def notice(self, text: str) -> None:
        self.write("notice", {"text": text})

    def incident(self, fault: Fault, action: str, **more: float) -> None:
        blame = {name: value for name in ("rank", "node") if (value := getattr(fault, name)) is not None}
        fields = {"cause": fault.cause, "kind": fault.kind, **blame, "evidence": fault.evidence, "action": action}
        self.write("incident", fields | more)

    def answer_faults(self, action: str) -> None:
        waited = 0.0 if self._noticed is None else self._now - self._noticed
        for fault in self.unanswered:
            barred = fault.kind == PERSISTENT and action != ENDED_THE_JOB
            self.incident(fault, f"barred node {fault.node}; " * barred + action, since_noticed=waited)
        self.unanswered = []

    def take(self) -> list[LogEvent]:
        records, self._records = self._records, []
        return records


def describe_restart(members: Sequence[Heartbeat], suspects: Collection[str], newest: int, full: int) -> str:
    """`newest` is the generation before, and `full` the most nodes that the job can use."""
    left_out = sorted(set(suspects) - {member.name for member in members})
    changes = [f"left out node {name}, which keeps failing" for name in left_out]
    changes += [f"node {member.name} took over" for member in members if member.generation < newest]
    smaller = f" on {len(members)} of {full} nodes" * (len(members) < full)
    return "; ".join([*changes[:NODES_NAMED], f"restarted the ranks{smaller}"])
