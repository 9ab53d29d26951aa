"""What the launcher asks of each rank, and what comes back. Neither side of it needs PyTorch."""

from dataclasses import dataclass, field

Key = tuple[str | int, ...]
"""What was timed and its sizes, such as ("matmul", "bf16", rows, inner, columns) or ("latency",)."""


@dataclass
class Readings:
    rates: dict[Key, float] = field(default_factory=dict)
    """Work a second: FLOPs, bytes, operators or messages."""
    faults: list[str] = field(default_factory=list)
