"""What the flight recorder says of one rank at the moment that it is read.

How long a rank may go without beginning or ending a collective before it counts as hung.
"""

from collections import deque
from dataclasses import dataclass


@dataclass(frozen=True)
class CollectiveCall:
    channel: str
    """A process group, or one direction between two of its ranks. Every member numbers a channel's calls alike."""
    members: tuple[int, int, int]
    """The ranks on the channel, as the arguments of `range`."""
    number: int
    operation: str
    payload: str
    """The type and, where the members must agree on it, the size."""
    site: str
    waiting: bool

    def __str__(self) -> str:
        return f"{self.operation} of {self.payload} (call {self.number} on {self.channel}, from {self.site})"


@dataclass(frozen=True)
class FlightRecord:
    rank: int
    phase: str
    frozen: bool
    """The process runs no Python at all, so its calls tell only where it stopped."""
    stack: str
    issued: dict[str, int]
    calls: tuple[CollectiveCall, ...]
    """The latest calls and any that are still waited for, oldest first."""
    device_computing: bool = False
    """Its accelerator has finished every wait for another rank that it has reached, and is busy with a kernel."""
    unreached: CollectiveCall | None = None
    """The first call that is queued behind that kernel, if the host got so far."""
    suspended: bool = False
    """It is frozen because a signal or a debugger has stopped it."""

    @property
    def blocked_in(self) -> list[CollectiveCall]:
        """The oldest call waited for on each channel. A host that runs ahead of its device has several."""
        oldest: dict[str, CollectiveCall] = {}
        for call in self.calls:
            if call.waiting:
                oldest.setdefault(call.channel, call)
        return list(oldest.values())


LEAST_SECONDS = 15.0
SAFETY = 5
UNLEARNT_SECONDS = 600.0
WARMING_SECONDS = 30.0
"""The first step of a process also pays for lazy set-up."""
COMPILING_SECONDS = 3600.0
STORAGE_SECONDS = 7200.0


def joining_seconds(ranks: int) -> float:
    return 120 + ranks / 10


class HangTimeout:
    """Learns the time of one round of micro-batches, so that a ramp or a smaller job needs no new lesson."""

    def __init__(self, fixed: float | None, longest_round: float | None = None) -> None:
        self._fixed = fixed
        self._rounds = deque([longest_round] if longest_round else [], maxlen=200)
        self._warm = False

    @property
    def longest_round(self) -> float | None:
        return max(self._rounds, default=None)

    def learn(self, seconds: float, rounds: int) -> None:
        if self._warm:
            self._rounds.append(seconds / rounds)
        self._warm = True

    def limit(self, rounds: int) -> float:
        longest = self.longest_round
        if self._fixed is not None:
            limit = self._fixed
        else:
            limit = UNLEARNT_SECONDS if longest is None else max(LEAST_SECONDS, SAFETY * longest * rounds)
        return limit if self._warm else limit + WARMING_SECONDS
