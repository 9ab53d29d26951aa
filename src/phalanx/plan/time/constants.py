"""Holds the few constants of the time model that are fitted to measured runs, by `python -m benchmarks.planner
--refit`.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean, geometric_mean

FORMAT_VERSION = 1
FITTED_FILE = Path(__file__).with_name("fitted.json")


@dataclass(frozen=True, eq=False)
class Constants:
    """Efficiencies and overheads. The defaults are first guesses, from which a fit starts and to which it leans."""

    matmul_ampere: float = 0.9
    """Holds the share of the best measured matmul rate that a long run of large matmuls keeps up."""
    matmul_hopper: float = 0.9
    matmul_blackwell: float = 0.9
    attention_ampere: float = 0.7
    """Holds the share of the same rate that the Triton attention kernel of 2023 reaches on long sequences."""
    attention_hopper: float = 0.55
    attention_tuned: float = 0.55
    """Holds the same share for the device maker's own kernel, which is the only one measured on Blackwell."""
    grouped: float = 0.85
    """Holds the speed of the experts' grouped matmuls, beside plain ones of their shape."""
    tail_outputs: float = 1e6
    """Holds a kernel's last wave leaves part of the device idle, which costs as much as this many more outputs."""
    matmul_traffic: float = 0.3
    """Holds the share of a matmul's memory traffic that its arithmetic does not hide."""
    attention_ramp: float = 200.0
    """Holds what the diagonal's half-empty blocks and the kernel's start cost each query, in keys."""
    memory: float = 0.75
    """Holds the share of the memory bandwidth that elementwise kernels reach."""
    op_seconds: float = 20e-6
    """Holds the host's time to launch one operator."""
    node_link: float = 0.7
    """Holds the share of the stated bandwidth that collectives reach within a node."""
    rail_link: float = 0.8
    node_latency: float = 1.5
    """Holds the factor on the stated latency of each hop."""
    rail_latency: float = 1.5
    overlap: float = 0.15
    """This share of the time of communication is still paid beside compute, from which it takes cores and memory
    bandwidth."""
    stragglers: float = 0.01
    """Holds what each doubling of the data-parallel nodes adds, as every step waits for the slowest."""

    def matmul_share(self, generation: str) -> float:
        """Returns the share of the peak that matmuls reach.

        A generation without measured runs takes the mean of the others.
        """
        shares = {"ampere": self.matmul_ampere, "hopper": self.matmul_hopper, "blackwell": self.matmul_blackwell}
        return shares.get(generation, fmean(shares.values()))

    def attention_share(self, generation: str, kernel: str) -> float:
        """Returns the share of the peak that an attention kernel reaches.

        No fitted run used PyTorch's kernel. It is taken to lie midway, by ratio, between the two that were used.
        """
        if kernel == "tuned" or generation == "blackwell":
            return self.attention_tuned
        shares = {"ampere": self.attention_ampere, "hopper": self.attention_hopper}
        triton = shares.get(generation, fmean(shares.values()))
        return triton if kernel == "triton" else geometric_mean((triton, self.attention_tuned))


@cache
def fitted() -> Constants:
    """Returns the constants that ship with the package."""
    return read_constants(FITTED_FILE)


def read_constants(path: Path) -> Constants:
    values = json.loads(path.read_text(encoding="utf-8"))
    return Constants(**{name: value for name, value in values.items() if name != "version"})
