"""Names the cause of a hang from every rank's flight record. The rank that complains first is usually a victim."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from phalanx.health.flight import Call, Flight


@dataclass(frozen=True)
class Diagnosis:
    kind: Literal["frozen", "stuck", "mismatch", "link"]
    rank: int | None
    evidence: str


def diagnose(flights: Sequence[Flight]) -> Diagnosis:
    by_rank = {flight.rank: flight for flight in flights}
    # One waiter stands for all who wait in the same call, which keeps this linear in the ranks.
    waits = {(call.channel, call.number): (flight.rank, call) for flight in flights for call in flight.blocked_in[:1]}
    awaited: dict[int, tuple[int, Call]] = {}
    for waiter, call in waits.values():
        for member in range(*call.members):
            if member in by_rank and by_rank[member].issued.get(call.channel, 0) < call.number:
                awaited.setdefault(member, (waiter, call))

    def blame(kind: Literal["frozen", "stuck"], culprit: Flight, words: str) -> Diagnosis:
        if culprit.rank in awaited:
            waiter, call = awaited[culprit.rank]
            words += f" Rank {waiter} waits for it to join {call}."
        elif culprit.blocked_in:
            words += f" It is inside {culprit.blocked_in[0]}."
        return Diagnosis(kind, culprit.rank, f"Rank {culprit.rank} {words} Its stack:\n{culprit.stack}")

    for flight in flights:
        if flight.frozen:
            return blame("frozen", flight, f"is frozen while {flight.phase}: its process runs no code.")
    if mismatch := find_mismatch(flights):
        return mismatch
    idle = [flight for flight in flights if not flight.blocked_in]
    if flights and len(idle) == len(flights) > 1:
        return _stuck_together(idle)
    for flight in idle:
        if flight.rank in awaited or len(flights) == 1:
            return blame("stuck", flight, f"is stuck while {flight.phase}, and waits for no other rank.")
    for _, call in waits.values():
        members = [by_rank[member] for member in range(*call.members) if member in by_rank]
        if all(member.issued.get(call.channel, 0) >= call.number for member in members):
            ranks = _listed(member.rank for member in members)
            words = f"Ranks {ranks} all began {call}, and it never ended: a link between them is dead."
            return Diagnosis("link", None, words)
    return _out_of_order(flights) if waits else Diagnosis("stuck", None, "No rank left a flight record.")


def find_mismatch(flights: Sequence[Flight]) -> Diagnosis | None:
    """A call that is waited for, and that its members made with different operations, types or sizes."""
    awaited = {(call.channel, call.number) for flight in flights for call in flight.blocked_in}
    camps: dict[tuple[str, int], dict[tuple[str, str], list[tuple[Flight, Call]]]] = defaultdict(dict)
    for flight in flights:
        for call in flight.calls:
            if (key := (call.channel, call.number)) in awaited:
                operation = "message" if call.operation in ("send", "recv") else call.operation
                camps[key].setdefault((operation, call.payload), []).append((flight, call))
    for key in sorted(camps, key=lambda key: key[1]):
        if len(camps[key]) > 1:
            fewest, *_, most = sorted(camps[key].values(), key=len)
            odd, call = fewest[0]
            others = _listed(flight.rank for flight, _ in most)
            words = f"Mismatched collective: rank {odd.rank} made {call}, where ranks {others} made {most[0][1]}."
            # Between two equal camps nobody can say which is right.
            return Diagnosis("mismatch", odd.rank if len(fewest) < len(most) else None, f"{words}\n{odd.stack}")
    return None


def _stuck_together(flights: Sequence[Flight]) -> Diagnosis:
    """Nobody is in a recorded call, as while the ranks connect. The odd one out is the one that stands elsewhere."""
    stacks = Counter(flight.stack for flight in flights)
    odd = min(flights, key=lambda flight: stacks[flight.stack])
    alone = stacks[odd.stack] < max(stacks.values())
    words = f"No rank is in a collective. Rank {odd.rank} is stuck while {odd.phase}. Its stack:\n{odd.stack}"
    return Diagnosis("stuck", odd.rank if alone else None, words)


def _out_of_order(flights: Sequence[Flight]) -> Diagnosis:
    """All wait for each other, in different calls. Blames the rank that waits where no other does, if it is one."""
    blocked = [(flight, flight.blocked_in[0]) for flight in flights if flight.blocked_in]
    company = Counter(call.site for _, call in blocked)
    odd, call = min(blocked, key=lambda both: company[both[1].site])
    other, other_call = max(reversed(blocked), key=lambda both: company[both[1].site])
    words = f"Mismatched order of collectives: rank {odd.rank} waits in {call}, and rank {other.rank} in {other_call}."
    return Diagnosis("mismatch", odd.rank if company[call.site] < company[other_call.site] else None, words)


def _listed(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return ", ".join(map(str, numbers[:8])) + (f" and {len(numbers) - 8} more" if len(numbers) > 8 else "")
