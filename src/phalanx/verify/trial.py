"""What the ranks are asked to do, and the few numbers that they send back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from phalanx.spec.attention import AttentionKernel
from phalanx.spec.job import Job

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
class Readings:
    precision: str
    compiled: bool
    pieces: list[Reading] = field(default_factory=list)
    shapes: dict[tuple[int, str], tuple[int, ...]] = field(default_factory=dict)
    """From one device only: what it wrote, by step and name."""
    attention: Literal["auto", AttentionKernel] = "auto"
