"""What the ranks are asked to do, and the few numbers that they send back.

What a check has to say.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from phalanx.spec.job import Job
from phalanx.spec.model.attention import AttentionKernel


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong."""

    check: str
    """A condition on the placements, a quantity such as `gradient`, or `run` for a rank that failed."""
    tensor: str
    problem: str
    axis: str | None = None
    """Set where the evidence itself points at one."""
    step: int | None = None
    error: float | None = None
    ratio: float | None = None
    """Set where the values are right but for this factor."""

    def __str__(self) -> str:
        what = self.tensor if self.check in (self.tensor, "run") else f"{self.check} of {self.tensor}"
        return f"{what}{f' at step {self.step}' if self.step else ''}: {self.problem}"


LEARNING_RATE = 1e-3
"""In place of the run's, which a warm-up may make too small to see."""


@dataclass(frozen=True)
class Trial:
    job: Job
    batches: tuple[int, ...]
    """Sequences in each step."""
    folder: Path
    """Where one device writes its tensors, and a layout's ranks read them."""
    patience: float
    """Seconds that a rank may spend on one part of a step."""
    is_reference: bool = False
    real: Job | None = None
    """If given, attention runs on the kernel that this job would train with."""
    fixed_routing: bool = False
    """Whether every token takes the same experts, so that rounding cannot send one elsewhere."""


@dataclass(frozen=True)
class Reading:
    """One rank's piece of a tensor, set against the same box of one device's."""

    step: int
    name: str
    """`quantity/tensor`, or a figure such as `loss`."""
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    primary: bool
    digest: str
    missed: float
    """The sum of the squared differences."""
    product: float
    """The dot product with one device's values."""
    expected: float
    """The sum of the squares of one device's values."""
    rows: tuple[int, int]
    """The first and the last row of the whole tensor in which this piece misses."""


@dataclass
class TrialReadings:
    precision: str
    compiled: bool
    tensor_shards: list[Reading] = field(default_factory=list)
    shapes: dict[tuple[int, str], tuple[int, ...]] = field(default_factory=dict)
    """From one device only: what it wrote, by step and name."""
    attention: Literal["auto", AttentionKernel] = "auto"
