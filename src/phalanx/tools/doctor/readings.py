"""What the launcher asks of each rank, and what comes back. Neither side of it needs PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import harmonic_mean, median

from phalanx.health.scans import Scan

Key = tuple[str | int, ...]
"""What was timed and its sizes, such as ("matmul", "bf16", rows, inner, columns) or ("latency",)."""
Task = tuple[Key, float, Callable[[], object]]
"""What is timed, the work in one call, and the call."""


@dataclass
class DoctorReadings:
    rates: dict[Key, float] = field(default_factory=dict)
    """Work a second: FLOPs, bytes, operators or messages."""
    faults: list[str] = field(default_factory=list)
    scan: Scan = field(default_factory=Scan)
    notes: list[str] = field(default_factory=list)


def sustained(rates: list[float]) -> float:
    """The rate of a long job. A shared core flips between two speeds, and the median would pick one of them.

    No timing counts as less than half the median, so that one stall spoils nothing.
    """
    return harmonic_mean([max(rate, median(rates) / 2) for rate in rates])
