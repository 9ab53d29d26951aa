"""What a check has to say."""

from dataclasses import dataclass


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
