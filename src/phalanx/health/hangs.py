"""Names the cause of a hang from every rank's flight record. The rank that complains first is usually a victim."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from phalanx.health.flight_recorder import CollectiveCall, FlightRecord

_MESSAGES = ("send", "recv")


@dataclass(frozen=True)
class HangDiagnosis:
    kind: Literal["frozen", "stuck", "device", "mismatch", "link"]
    rank: int | None
    evidence: str


@dataclass
class _Wait:
    """All who wait in one call. Taking them together keeps the diagnosis linear in the ranks."""

    call: CollectiveCall
    waiters: list[int]
    absent: list[int]
    """Members that have not reached it."""


def diagnose(flights: Sequence[FlightRecord], ranks_per_node: int = 1) -> HangDiagnosis:
    waits = _waits(flights)
    awaited = {rank: wait for wait in reversed(waits) for rank in wait.absent}

    def blame(kind: Literal["frozen", "stuck"], rank: int, words: str, flight: FlightRecord | None) -> HangDiagnosis:
        if flight and flight.blocked_in:
            words += f" It is inside {flight.blocked_in[0]}."
        elif wait := awaited.get(rank):
            words += f" Rank {wait.waiters[0]} waits for it to join {wait.call}."
        return HangDiagnosis(kind, rank, f"Rank {rank} {words}" + (f" Its stack:\n{flight.stack}" if flight else ""))

    def blame_frozen(flight: FlightRecord) -> HangDiagnosis:
        return blame("frozen", flight.rank, f"is frozen while {flight.phase}: its process runs no code.", flight)

    # A victim can freeze too. Its device's queue fills up behind the wait, and a launch then blocks with the GIL held.
    frozen, running = [each for each in flights if each.frozen], [each for each in flights if not each.frozen]
    for flight in frozen:
        if flight.suspended or not flight.blocked_in:
            return blame_frozen(flight)
    if mismatch := find_mismatch(flights):
        return mismatch
    for flight in running:
        idle = not (flight.blocked_in or flight.device_computing)
        if idle and (flight.rank in awaited or (len(flights) == 1 and not waits)):
            return blame("stuck", flight.rank, f"is stuck while {flight.phase}, and waits for no other rank.", flight)
    if computing := [flight for flight in running if flight.device_computing]:
        return _stuck_in_a_kernel(computing, len(flights), ranks_per_node)
    if len({flight.rank // ranks_per_node for flight in frozen}) > 1:
        words = f"Ranks {_listed(flight.rank for flight in frozen)} are all frozen behind a collective."
        return HangDiagnosis("frozen", None, f"{words} The stack of rank {frozen[0].rank}:\n{frozen[0].stack}")
    if frozen:
        return blame_frozen(frozen[0])
    if gone := awaited.keys() - {flight.rank for flight in flights}:
        return blame("stuck", min(gone), "left no flight record: it has ended, or never began.", None)
    for wait in waits:
        if not wait.absent:
            ranks = _listed(range(*wait.call.members))
            words = f"Ranks {ranks} all began {wait.call}, and it never ended: a link between them is dead."
            return HangDiagnosis("link", None, words)
    if waits:
        return _out_of_order(flights, waits)
    return _stuck_together(flights) if flights else HangDiagnosis("stuck", None, "No rank left a flight record.")


def find_mismatch(flights: Sequence[FlightRecord]) -> HangDiagnosis | None:
    """A call that is waited for, and that its members made with different operations, types or sizes."""
    awaited = {(call.channel, call.number) for flight in flights for call in flight.blocked_in}
    camps: dict[tuple[str, int], dict[tuple[str, str], list[tuple[FlightRecord, CollectiveCall]]]] = defaultdict(dict)
    for flight in flights:
        for call in flight.calls:
            if (key := (call.channel, call.number)) in awaited:
                operation = "message" if call.operation in _MESSAGES else call.operation
                camps[key].setdefault((operation, call.payload), []).append((flight, call))
    for key in sorted(camps, key=lambda key: key[1]):
        if len(camps[key]) > 1:
            fewest, *_, most = sorted(camps[key].values(), key=len)
            odd, call = fewest[0]
            others = _listed(flight.rank for flight, _ in most)
            words = f"Mismatched collective: rank {odd.rank} made {call}, where ranks {others} made {most[0][1]}."
            # Between two equal camps nobody can say which is right.
            return HangDiagnosis("mismatch", odd.rank if len(fewest) < len(most) else None, f"{words}\n{odd.stack}")
    return None


def _waits(flights: Sequence[FlightRecord]) -> list[_Wait]:
    reached = {flight.rank: _reached(flight) for flight in flights}
    waits: dict[tuple[str, int], _Wait] = {}
    for flight in flights:
        for call in _stands_in(flight):
            if (key := (call.channel, call.number)) not in waits:
                absent = [rank for rank in range(*call.members) if reached.get(rank, {}).get(key[0], 0) < key[1]]
                waits[key] = _Wait(call, [], absent)
            waits[key].waiters.append(flight.rank)
    return list(waits.values())


def _stands_in(flight: FlightRecord) -> list[CollectiveCall]:
    """Sends and receives are launched in batches, so a rank may stand in several."""
    blocked = flight.blocked_in
    batch = [call for call in blocked if call.operation in _MESSAGES]
    return batch if batch and batch[0] is blocked[0] else blocked[:1]


def _reached(flight: FlightRecord) -> dict[str, int]:
    """The last call on each channel that the rank has begun. A device has not begun what is queued behind a wait."""
    standing = _stands_in(flight)
    queued = {call.channel: call.number - 1 for call in flight.blocked_in if call not in standing}
    return flight.issued | queued | {call.channel: call.number for call in standing}


def _stuck_in_a_kernel(stuck: Sequence[FlightRecord], ranks: int, ranks_per_node: int) -> HangDiagnosis:
    """Devices of several nodes, or all of a job's, do not fail at once. They share a kernel that never ends."""
    first, numbers = stuck[0], [flight.rank for flight in stuck]
    where = f"It never reached {first.unreached}." if first.unreached else "No collective is queued behind it."
    words = f"The device of rank {first.rank} is stuck in a kernel while {first.phase}. {where}"
    if len(stuck) > 1:
        words += f" So are those of ranks {_listed(numbers[1:])}."
    stands_out = len({rank // ranks_per_node for rank in numbers}) == 1 and (ranks == 1 or len(stuck) < ranks)
    return HangDiagnosis("device", first.rank if stands_out else None, f"{words} Its host's stack:\n{first.stack}")


def _stuck_together(flights: Sequence[FlightRecord]) -> HangDiagnosis:
    """Nobody is in a recorded call, as while the ranks connect. The odd one out is the one that stands elsewhere."""
    stacks = Counter(flight.stack for flight in flights)
    odd = min(flights, key=lambda flight: stacks[flight.stack])
    alone = stacks[odd.stack] < max(stacks.values())
    words = f"No rank is in a collective. Rank {odd.rank} is stuck while {odd.phase}. Its stack:\n{odd.stack}"
    return HangDiagnosis("stuck", odd.rank if alone else None, words)


def _out_of_order(flights: Sequence[FlightRecord], waits: Sequence[_Wait]) -> HangDiagnosis:
    """Some wait for each other, in different calls. Blames the one that waits where fewest do, if there is one."""
    waiting = {rank: wait for wait in reversed(waits) for rank in wait.waiters}
    path: dict[int, CollectiveCall] = {}
    rank = min(waiting)
    while rank not in path:  # From any victim, the waits lead into the circle.
        path[rank], rank = waiting[rank].call, waiting[rank].absent[0]
    circle = list(path)[list(path).index(rank) :]
    company = Counter(wait.call.site for wait in waiting.values())
    odd, *_, other = sorted(circle, key=lambda rank: company[path[rank].site])
    stack = next(flight.stack for flight in flights if flight.rank == odd)
    words = f"Mismatched order of collectives: rank {odd} waits in {path[odd]}, and rank {other} in {path[other]}."
    alone = company[path[odd].site] < company[path[other].site]
    return HangDiagnosis("mismatch", odd if alone else None, f"{words}\n{stack}")


def _listed(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return ", ".join(map(str, numbers[:8])) + (f" and {len(numbers) - 8} more" if len(numbers) > 8 else "")
