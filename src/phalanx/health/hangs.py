"""Names the cause of a hang from every rank's flight record. The rank that complains first is usually a victim."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from phalanx.health.flight_recorder import CollectiveCall, FlightRecord

_MESSAGES = ("send", "recv")


@dataclass(frozen=True)
class HangDiagnosis:
    """The kind of a hang, the rank that caused it if one stands out, and the evidence in words."""

    kind: Literal["frozen", "stuck", "device", "mismatch", "link"]
    rank: int | None
    evidence: str


@dataclass
class _Wait:
    """All the ranks that wait in one call. Taking them together keeps the diagnosis linear in the ranks."""

    call: CollectiveCall
    waiters: list[int]
    absent: list[int]
    """These members have not reached the call."""


def diagnose(records: Sequence[FlightRecord], ranks_per_node: int = 1) -> HangDiagnosis:
    """Tries the causes from the surest to the least sure, and returns the first that fits."""
    waits = _waits(records)
    awaited = {rank: wait for wait in reversed(waits) for rank in wait.absent}

    def blame(kind: Literal["frozen", "stuck"], rank: int, evidence: str, record: FlightRecord | None) -> HangDiagnosis:
        if record and record.blocked_in:
            evidence += f" It is inside {record.blocked_in[0]}."
        elif wait := awaited.get(rank):
            evidence += f" Rank {wait.waiters[0]} waits for it to join {wait.call}."
        if record:
            evidence += f" Its stack:\n{record.stack}"
        return HangDiagnosis(kind, rank, f"Rank {rank} {evidence}")

    def blame_frozen(record: FlightRecord) -> HangDiagnosis:
        return blame("frozen", record.rank, f"is frozen while {record.phase}: its process runs no code.", record)

    # A victim can freeze too. Its device's queue fills up behind the wait, and a launch then blocks with the GIL held.
    frozen = [record for record in records if record.frozen]
    running = [record for record in records if not record.frozen]
    for record in frozen:
        if record.suspended or not record.blocked_in:
            return blame_frozen(record)
    if mismatch := find_mismatch(records):
        return mismatch
    for record in running:
        idle = not (record.blocked_in or record.device_computing)
        if idle and (record.rank in awaited or (len(records) == 1 and not waits)):
            return blame("stuck", record.rank, f"is stuck while {record.phase}, and waits for no other rank.", record)
    if computing := [record for record in running if record.device_computing]:
        return _stuck_in_a_kernel(computing, len(records), ranks_per_node)
    if len({record.rank // ranks_per_node for record in frozen}) > 1:
        evidence = f"Ranks {_listed(record.rank for record in frozen)} are all frozen behind a collective."
        return HangDiagnosis("frozen", None, f"{evidence} The stack of rank {frozen[0].rank}:\n{frozen[0].stack}")
    if frozen:
        return blame_frozen(frozen[0])
    if gone := awaited.keys() - {record.rank for record in records}:
        return blame("stuck", min(gone), "left no flight record: it has ended, or never began.", None)
    for wait in waits:
        if not wait.absent:
            ranks = _listed(range(*wait.call.members))
            evidence = f"Ranks {ranks} all began {wait.call}, and it never ended: a link between them is dead."
            return HangDiagnosis("link", None, evidence)
    if waits:
        return _out_of_order(records, waits)
    return _stuck_together(records) if records else HangDiagnosis("stuck", None, "No rank left a flight record.")


def find_mismatch(records: Sequence[FlightRecord]) -> HangDiagnosis | None:
    """Finds a call that is waited for, and that its members made with different operations, types or sizes."""
    awaited = {(call.channel, call.number) for record in records for call in record.blocked_in}
    variants: dict[tuple[str, int], dict[tuple[str, str], list[tuple[FlightRecord, CollectiveCall]]]] = defaultdict(
        dict
    )
    for record in records:
        for call in record.calls:
            key = (call.channel, call.number)
            if key in awaited:
                operation = "message" if call.operation in _MESSAGES else call.operation
                variants[key].setdefault((operation, call.payload), []).append((record, call))
    for key in sorted(variants, key=lambda key: key[1]):
        if len(variants[key]) > 1:
            fewest, *_, most = sorted(variants[key].values(), key=len)
            (odd, call), (_, usual_call) = fewest[0], most[0]
            others = _listed(record.rank for record, _ in most)
            evidence = f"Mismatched collective: rank {odd.rank} made {call}, where ranks {others} made {usual_call}."
            # Between two equal groups nobody can say which is right.
            return HangDiagnosis("mismatch", odd.rank if len(fewest) < len(most) else None, f"{evidence}\n{odd.stack}")
    return None


def _waits(records: Sequence[FlightRecord]) -> list[_Wait]:
    reached = {record.rank: _reached(record) for record in records}
    waits: dict[tuple[str, int], _Wait] = {}
    for record in records:
        for call in _current_calls(record):
            key = (call.channel, call.number)
            if key not in waits:
                members = range(*call.members)
                absent = [rank for rank in members if reached.get(rank, {}).get(call.channel, 0) < call.number]
                waits[key] = _Wait(call, [], absent)
            waits[key].waiters.append(record.rank)
    return list(waits.values())


def _current_calls(record: FlightRecord) -> list[CollectiveCall]:
    """Returns the calls that a rank is in. Sends and receives are launched in batches, so there may be several."""
    blocked = record.blocked_in
    batch = [call for call in blocked if call.operation in _MESSAGES]
    return batch if batch and batch[0] is blocked[0] else blocked[:1]


def _reached(record: FlightRecord) -> dict[str, int]:
    """Gives the last call on each channel that the rank has begun. What is queued behind a wait has not begun."""
    current = _current_calls(record)
    queued = {call.channel: call.number - 1 for call in record.blocked_in if call not in current}
    return record.issued | queued | {call.channel: call.number for call in current}


def _stuck_in_a_kernel(stuck: Sequence[FlightRecord], ranks: int, ranks_per_node: int) -> HangDiagnosis:
    """Diagnoses devices that are stuck in a kernel. Devices of several nodes, or all of a job's, do not fail at once.
    They share a kernel that never ends.
    """
    first, numbers = stuck[0], [record.rank for record in stuck]
    where = f"It never reached {first.unreached}." if first.unreached else "No collective is queued behind it."
    evidence = f"The device of rank {first.rank} is stuck in a kernel while {first.phase}. {where}"
    if len(stuck) > 1:
        evidence += f" So are those of ranks {_listed(numbers[1:])}."
    stands_out = len({rank // ranks_per_node for rank in numbers}) == 1 and (ranks == 1 or len(stuck) < ranks)
    return HangDiagnosis("device", first.rank if stands_out else None, f"{evidence} Its host's stack:\n{first.stack}")


def _stuck_together(records: Sequence[FlightRecord]) -> HangDiagnosis:
    """Diagnoses a hang in which no rank is in a recorded call, as while the ranks connect. The odd one out is the one
    that stands elsewhere.
    """
    stacks = Counter(record.stack for record in records)
    odd = min(records, key=lambda record: stacks[record.stack])
    alone = stacks[odd.stack] < max(stacks.values())
    evidence = f"No rank is in a collective. Rank {odd.rank} is stuck while {odd.phase}. Its stack:\n{odd.stack}"
    return HangDiagnosis("stuck", odd.rank if alone else None, evidence)


def _out_of_order(records: Sequence[FlightRecord], waits: Sequence[_Wait]) -> HangDiagnosis:
    """Diagnoses ranks that wait for each other in different calls. Blames the one that waits where fewest do, if there
    is one.
    """
    waiting = {rank: wait for wait in reversed(waits) for rank in wait.waiters}
    path: dict[int, CollectiveCall] = {}
    rank = min(waiting)
    while rank not in path:  # From any victim, the waits lead into the cycle.
        path[rank], rank = waiting[rank].call, waiting[rank].absent[0]
    cycle = list(path)[list(path).index(rank) :]
    ranks_at_site = Counter(wait.call.site for wait in waiting.values())
    odd, *_, other = sorted(cycle, key=lambda rank: ranks_at_site[path[rank].site])
    stack = next(record.stack for record in records if record.rank == odd)
    evidence = f"Mismatched order of collectives: rank {odd} waits in {path[odd]}, and rank {other} in {path[other]}."
    alone = ranks_at_site[path[odd].site] < ranks_at_site[path[other].site]
    return HangDiagnosis("mismatch", odd if alone else None, f"{evidence}\n{stack}")


def _listed(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    first = ", ".join(map(str, numbers[:8]))
    return f"{first} and {len(numbers) - 8} more" if len(numbers) > 8 else first
