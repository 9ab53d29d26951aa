"""Failure attribution."""

from collections.abc import Sequence
from dataclasses import dataclass

from phalanx.health.hangs import diagnose, find_mismatch
from phalanx.runtime.protocol import OUT_OF_MEMORY, Failure, Heartbeat

PERSISTENT = "persistent"
"""The kind of a corruption that the ranks have proven to be a device's."""


@dataclass(frozen=True)
class Fault:
    cause: str
    """As the event log names it."""
    kind: str
    evidence: str
    rank: int | None = None
    node: str | None = None


def find_faults(members: Sequence[Heartbeat], lost: dict[str, str], ranks_per_node: int, hung: bool) -> list[Fault]:
    """From the last word of each member, in order of place, and the reason for each that was lost."""

    def on_rank(cause: str, kind: str, evidence: str, rank: int | None) -> Fault:
        return Fault(cause, kind, evidence, rank, None if rank is None else members[rank // ranks_per_node].name)

    faults = [
        Fault("node_lost", "lost", f"Node {member.name} {lost[member.name]}.", place * ranks_per_node, member.name)
        for place, member in enumerate(members)
        if member.name in lost
    ]
    failures = [failure for member in members for failure in member.failures]
    flights = [flight for member in members for flight in member.flights]
    deaths = [failure for failure in failures if failure.kind == "death"]
    if verdict := next((failure for failure in failures if failure.kind == "bad device"), None):
        return [on_rank("corruption", PERSISTENT, verdict.message, verdict.rank), *faults]
    if hung and not faults:
        found = diagnose(flights, ranks_per_node)
        return [on_rank("hang", found.kind, found.evidence, found.rank)]
    cause = _first_cause(failures)
    # NCCL's watchdog aborts a rank whose peer has failed, so an abort counts only if no rank has an error of its own.
    if cause and not _is_nccls(cause):
        deaths = [death for death in deaths if "SIGABRT" not in death.message]
    # Gloo answers a mismatched collective by aborting one of the ranks in it, and not always the one that is wrong.
    if deaths and not faults and (mismatch := find_mismatch(flights)):
        return [on_rank("crash", mismatch.kind, f"{deaths[0].message} {mismatch.evidence}", mismatch.rank)]
    if faults := faults + [on_rank("crash", death.kind, death.message, death.rank) for death in deaths]:
        return faults
    if cause and cause.kind in OUT_OF_MEMORY:  # The run asked for too much, and any node would have refused.
        return [Fault("crash", cause.kind, cause.message, cause.rank)]
    if cause:
        return [on_rank("crash", cause.kind, cause.message, cause.rank)]
    if failures:
        return [Fault("crash", "link", f"A link between ranks broke. {failures[0].message}")]
    return []


def _first_cause(failures: Sequence[Failure]) -> Failure | None:
    kinds = ("unsound", "input", "run", *OUT_OF_MEMORY, "error")
    causes = [failure for failure in failures if failure.kind in kinds]
    return min(causes, key=lambda failure: (kinds.index(failure.kind), _is_nccls(failure)), default=None)


def _is_nccls(failure: Failure) -> bool:
    """Whether it is an error of communication, which may be the mere result of another rank's."""
    return failure.kind == "error" and "DistBackendError" in failure.message and "Cuda failure" not in failure.message
