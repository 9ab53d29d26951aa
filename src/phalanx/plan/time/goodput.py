"""What failures and checkpoints take from a run, and so how long a token budget lasts and what it costs.

How often to save.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.memory.sizes import widths
from phalanx.plan.workload import PHALANX, Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.model.parameters import parameter_count

DAY = 86400
LONGEST_INTERVAL = DAY
"""Even where failures are very rare, nobody wants to lose more than this."""
MOST_STORAGE_BANDWIDTH = 2e12
"""What Llama 3's storage sustained (arXiv 2407.21783)."""
LEAST_STALL = 1.0
"""Assumed: the queue of kernels drains, and the writer's thread competes with the training loop."""
LEAST_GOODPUT = 1e-6

Range = tuple[float, float]


class _Luck(NamedTuple):
    """Assumed, at each end of the range."""

    restart_seconds: float
    """To notice a failure and start again, apart from reading the checkpoint."""
    node_storage_bandwidth: float


_GOOD, _BAD = _Luck(120, 2e9), _Luck(900, 0.5e9)


@dataclass(frozen=True)
class Forecast:
    """Each pair is low, then high."""

    checkpoint_bytes: int
    stall_seconds: float
    failures_per_day: Range
    interval_seconds: Range
    goodput: Range
    days: Range | None
    """None without a token budget."""
    dollars: Range | None
    """None without a token budget or a price."""


def goodput(interval: float, stall: float, restart: float, between_failures: float) -> float:
    """The share of time that goes to work which is kept. Exact for failures that come at random."""
    if math.isinf(between_failures):
        return interval / (interval + stall)
    exposure = (interval + stall) / between_failures
    kept = math.exp(-exposure - restart / between_failures) / -math.expm1(-exposure)
    return interval / between_failures * kept


def forecast(
    workload: Workload, layout: Layout, hardware: Hardware, step_seconds: float, error: float, tokens: int | None
) -> Forecast:
    """`error` is the relative doubt about `step_seconds`, which widens the days and the cost."""
    nodes = -(-layout.ranks // hardware.ranks_per_node(layout.ranks))
    size = round((1 + workload.optimizer_states) * widths(workload, PHALANX).master * parameter_count(workload.shape))
    # Only one copy of the state is saved, by the ranks that hold it. Training waits while they copy it to the host.
    writers = layout.dense_shards * layout.tp * layout.pp
    stall = LEAST_STALL + size / writers / (
        hardware.memory_bandwidth / 2 if hardware.on_cpu else hardware.host_bandwidth
    )
    failures = [nodes * rate / 1000 for rate in hardware.failures_per_1000_node_days]

    intervals, shares = [], []
    for per_day, luck in zip(failures, (_GOOD, _BAD), strict=True):
        between = DAY / per_day if per_day else math.inf
        write = size / min(
            luck.node_storage_bandwidth * math.ceil(nodes * writers / layout.ranks), MOST_STORAGE_BANDWIDTH
        )
        read = size / min(luck.node_storage_bandwidth * nodes, MOST_STORAGE_BANDWIDTH)
        intervals.append(max(min(young_daly_seconds(stall, between), LONGEST_INTERVAL), write, step_seconds))
        # A failure while a save is still being written falls back to the one before.
        shares.append(max(goodput(intervals[-1], stall, luck.restart_seconds + read + write, between), LEAST_GOODPUT))

    days = dollars = None
    if tokens:
        ideal = -(-tokens // workload.step_tokens) * step_seconds / DAY
        days = (ideal / (1 + error) / max(shares), ideal * (1 + error) / min(shares))
        low, high = (24 * layout.ranks * price for price in hardware.price_per_hour)
        dollars = (days[0] * low, days[1] * high) if high else None
    return Forecast(size, stall, _span(failures), _span(intervals), _span(shares), days, dollars)


def _span(values: list[float]) -> Range:
    return min(values), max(values)


DISK_SHARE = 0.05
"""Assumed: the failures that snapshots cannot mend. Of Llama 3's, 1.4% were corruption, which voids them."""
LONGEST_COVERED_SECONDS = 1800.0
"""A power cut takes every snapshot at once, however rarely single nodes fail."""


def save_interval(stall_seconds: float, seconds_between_failures: float, covered: bool) -> float:
    """`covered`: snapshots outlive a node, and the job can go on without it."""
    uncovered = young_daly_seconds(stall_seconds, seconds_between_failures)
    stretched = young_daly_seconds(stall_seconds, seconds_between_failures / DISK_SHARE)
    return max(uncovered, min(stretched, LONGEST_COVERED_SECONDS)) if covered else uncovered


def young_daly_seconds(stall_seconds: float, seconds_between_failures: float) -> float:
    """The work between checkpoints that loses least to stalls and failures together: Daly's form of Young's rule."""
    if stall_seconds >= 2 * seconds_between_failures or math.isinf(seconds_between_failures):
        return seconds_between_failures
    ratio = stall_seconds / (2 * seconds_between_failures)
    young = math.sqrt(2 * stall_seconds * seconds_between_failures)
    return young * (1 + math.sqrt(ratio) / 3 + ratio / 9) - stall_seconds
