"""Defines what the flight recorder says of one rank when it is read. `phalanx.health.hangs` compares the ranks'
records.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CollectiveCall:
    """One collective, send or receive that a rank has issued."""

    channel: str
    """Holds a process group, or one direction between two of its ranks. Every member numbers a channel's calls
    alike."""
    members: tuple[int, int, int]
    """Holds the ranks on the channel, as the arguments of `range`."""
    number: int
    operation: str
    payload: str
    """Holds the type and, where the members must agree on it, the size."""
    site: str
    waiting: bool

    def __str__(self) -> str:
        return f"{self.operation} of {self.payload} (call {self.number} on {self.channel}, from {self.site})"


@dataclass(frozen=True)
class FlightRecord:
    """One rank's latest collectives and its stack, from which a hang is diagnosed."""

    rank: int
    phase: str
    frozen: bool
    """Says whether the process runs no Python at all, so that its calls tell only where it stopped."""
    stack: str
    issued: dict[str, int]
    calls: tuple[CollectiveCall, ...]
    """Holds the latest calls and any that are still waited for, oldest first."""
    device_computing: bool = False
    """Says whether the accelerator has finished every wait for another rank that it has reached, and runs a kernel."""
    unreached: CollectiveCall | None = None
    """Holds the first call that is queued behind that kernel, if the host got so far."""
    suspended: bool = False
    """Says whether the rank is frozen because a signal or a debugger has stopped it."""

    @property
    def blocked_in(self) -> list[CollectiveCall]:
        """Returns the oldest call that it waits for on each channel. A host that runs ahead of its
        device has several.
        """
        oldest: dict[str, CollectiveCall] = {}
        for call in self.calls:
            if call.waiting:
                oldest.setdefault(call.channel, call)
        return list(oldest.values())
