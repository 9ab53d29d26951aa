"""Defines the records of a check: what the ranks are asked to do, the numbers that they send back, and what is found
wrong.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from phalanx.spec.job import Job
from phalanx.spec.model.attention import AttentionKernel

LEARNING_RATE = 1e-3
"""This replaces the run's rate, which a warm-up may make too small to see."""


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong."""

    check: str
    """Holds a condition on the placements, a quantity such as `gradient`, or `run` for a rank that failed."""
    tensor: str
    problem: str
    axis: str | None = None
    """Holds the axis to blame, where the evidence itself points at one."""
    step: int | None = None
    error: float | None = None
    """Holds the norm of the difference, as a share of the tensor's norm."""
    ratio: float | None = None
    """Holds the factor by which the values are off, where they are right but for that."""

    def __str__(self) -> str:
        what = self.tensor if self.check in (self.tensor, "run") else f"{self.check} of {self.tensor}"
        when = f" at step {self.step}" if self.step else ""
        return f"{what}{when}: {self.problem}"


@dataclass(frozen=True)
class Trial:
    """A few training steps of a job, either on one device as the reference or on a layout that is compared with it."""

    job: Job
    batches: tuple[int, ...]
    """Holds the number of sequences in each step."""
    folder: Path
    """Holds the folder where the reference writes its tensors, and a layout's ranks read them."""
    timeout: float
    """Holds the seconds that a rank may spend on one part of a step."""
    is_reference: bool = False
    real: Job | None = None
    """If a job is given, attention runs on the kernel that this job would train with."""
    fixed_routing: bool = False
    """Says whether every token takes the same experts, so that rounding cannot send one elsewhere."""


@dataclass(frozen=True)
class Reading:
    """One rank's shard of a tensor, compared with the same box of the reference's tensor."""

    step: int
    name: str
    """The name is `quantity/tensor`, or a figure such as `loss`."""
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    primary: bool
    """Says whether this copy of the box is the one that counts."""
    digest: str
    """Holds a hash of the shard's bytes, by which its copies are compared bitwise."""
    squared_error: float
    """Holds the sum of the squared differences."""
    dot_product: float
    """Holds the dot product with the reference's values."""
    reference_squares: float
    """Holds the sum of the squares of the reference's values."""
    wrong_rows: tuple[int, int]
    """Holds the first and the last row of the whole tensor in which this shard differs."""


@dataclass
class TrialReadings:
    """What one rank sends back from a trial."""

    precision: str
    compiled: bool
    tensor_shards: list[Reading] = field(default_factory=list)
    shapes: dict[tuple[int, str], tuple[int, ...]] = field(default_factory=dict)
    """Holds the shape of each tensor that the reference wrote, by step and name. Other ranks leave it empty."""
    attention: Literal["auto", AttentionKernel] = "auto"
