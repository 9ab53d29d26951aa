"""Defines what each rank of `phalanx doctor` times, and what it sends back to the launcher. Nothing here imports
PyTorch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import harmonic_mean, median
from typing import Literal, NamedTuple

from phalanx.health.scans import Scan
from phalanx.plan.cluster.hardware import PrecisionName
from phalanx.spec.model.attention import AttentionKernel


class MatmulCase(NamedTuple):
    """A product of `rows x inner` by `inner x columns`, with its two gradients."""

    precision: PrecisionName
    rows: int
    inner: int
    columns: int

    @property
    def flops(self) -> int:
        return 6 * self.rows * self.inner * self.columns


class AttentionCase(NamedTuple):
    """Causal attention, forward and backward."""

    precision: PrecisionName
    seq_len: int
    head_dim: int
    kernel: AttentionKernel = "sdpa"
    deterministic: bool = False


Case = MatmulCase | AttentionCase | Literal["memory", "operators", "latency", "bandwidth"]


class TimedTask(NamedTuple):
    """Something to time."""

    case: Case
    amount: float
    """Holds the work in one call: FLOPs, bytes, operators or messages."""
    call: Callable[[], object]


@dataclass
class DoctorReadings:
    """All that one rank measured and found."""

    rates: dict[Case, float] = field(default_factory=dict)
    """Holds, for each case, the amount of its work that was done in a second."""
    faults: list[str] = field(default_factory=list)
    scan: Scan = field(default_factory=Scan)
    notes: list[str] = field(default_factory=list)


def sustained(rates: list[float]) -> float:
    """Returns the rate of a long job. A shared core flips between two speeds, and the median would pick one of them.

    No timing counts as less than half the median, so that one stall spoils nothing.
    """
    return harmonic_mean([max(rate, median(rates) / 2) for rate in rates])
